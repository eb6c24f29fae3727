"""The weights that a run starts or resumes from, where some may be frozen or have LoRA's adapters."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config
from mpitrain.console import Console
from mpitrain.errors import InputError
from mpitrain.model import Parameter, Transformer, extensions, lora
from mpitrain.model.parameters import Box
from mpitrain.model.spec import NEW_ROWS, is_adapter
from mpitrain.weights.checkpoint import Checkpoint
from mpitrain.weights.huggingface.families import family_of, nearest_family
from mpitrain.weights.opening import BaseRecord, base_of, digest_of, is_partial
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.tuned import Reader, Tuned, starting_reader

ADAPTER_SETTINGS = ("lora_rank", "lora_alpha", "lora_dropout", "lora_targets", "first_new_token")


def inherited_settings(origin: SavedModel, changes: Changes, vocabulary_size: int = 0) -> dict[str, Any]:
    """The defaults that --init brings. Adapters go on training, unless `--lora 0` asks to merge them.

    The tokens that a corpus's vocabulary has beyond the model's are learnt, whatever is frozen.
    """
    defaults: dict[str, Any] = {}
    if isinstance(origin, Tuned) and origin.factors and changes.get("train.lora_rank") != 0:
        defaults = {f"train.{name}": getattr(origin.config.train, name) for name in ADAPTER_SETTINGS}
    elif changes.get("train.lora_rank") and nearest_family(origin.model).model_type == "gpt2":
        defaults = {"train.lora_targets": (lora.QKV, "output", "up", "down")}  # the only ones that PEFT can load
    if vocabulary_size and vocabulary_size > origin.vocabulary.size and not defaults.get("train.first_new_token"):
        defaults["train.first_new_token"] = origin.vocabulary.size
    return defaults


def examples(near: str, names: Iterable[str]) -> str:
    return ", ".join(difflib.get_close_matches(near, names, n=3, cutoff=0))


def check_settings(config: Config, model: Transformer) -> None:
    """A setting that applies to nothing would train something else than the user meant."""
    train = config.train
    shape = config.model
    if shape.family:
        family_of({"model_type": shape.family})
    if (shape.full_attention_layers or shape.sliding_rotary_base) and not shape.sliding_window:
        raise InputError("model.full_attention_layers and model.sliding_rotary_base need a model.sliding_window")
    for key in ("full_attention_layers", "delta_layers"):
        if max(getattr(shape, key), default=0) >= shape.decoder_layers:
            raise InputError(f"model.{key} counts from 0, so it ends at {shape.decoder_layers - 1}")
    for pattern in train.freeze:
        if not any(fnmatchcase(name, pattern) for name in model.parameters):
            raise InputError(
                f"train.freeze: {pattern!r} matches no parameter's whole name; "
                f"the nearest are {examples(pattern, model.parameters)}"
            )
    if not train.lora_rank and (train.lora_targets or train.lora_alpha or train.lora_dropout):
        raise InputError("train.lora_targets, lora_alpha and lora_dropout need a rank: give --lora RANK")
    if train.lora_dropout and any(".experts." in name for name in lora.factors(model.parameters)):
        raise InputError("adapters of experts have no train.lora_dropout, as in PEFT; name other train.lora_targets")
    if shape.experts > 1 and shape.experts_per_token == 1 and shape.gates_sum_to_one and not train.init:
        raise InputError("with one expert a token, the router learns only under model.gates_sum_to_one = false")
    matrices = [name.removesuffix(".weight") for name, p in model.parameters.items() if p.is_projection]
    projections = [name for name in lora.adaptable(matrices) if not name.endswith(f".cross_attention.{lora.QKV}")]
    for target in train.lora_targets:
        if not any(lora.matches(target, projection) for projection in projections):
            kinds = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in projections))
            raise InputError(f"train.lora_targets: {target!r} names no projection; this model has {kinds}")
    if config.model.is_encoder_decoder and train.eval_every and train.eval_sentences:
        extensions.check_decoding(config.model)  # now, and not at the first validation
    if train.first_new_token >= shape.vocab_size:
        raise InputError(f"train.first_new_token counts from 0, so it ends at {shape.vocab_size - 1}")
    if not model.trained_shapes:
        raise InputError("train.freeze leaves no parameter to train")


def continue_adapters(config: Config, model: Transformer, origin: Tuned) -> Reader:
    def adapters(parameters: dict) -> dict[str, tuple]:
        return {name: (a.name, a.shape) for name, (a, _) in lora.factors(parameters).items()}

    same_scale = lora.scale_of(config.train) == lora.scale_of(origin.config.train)
    if adapters(model.parameters) != adapters(origin.parameters) or not same_scale:
        raise InputError(
            f"--init goes on training the adapters of {origin.description}, so their rank "
            f"({origin.config.train.lora_rank}), alpha and targets stay. For new ones, start from its merged export."
        )
    learnt = {name: p.shape for name, p in origin.parameters.items() if name.endswith(NEW_ROWS)}
    if origin.base is None or origin.base.model != origin.model or not learnt.items() <= model.shapes.items():
        raise InputError(f"{origin.description} has weights that its base lacks; export it, and start there")
    read_rest = starting_reader(origin.base, config.train.seed)

    def read(parameter: Parameter, box: Box) -> np.ndarray:
        goes_on = is_adapter(parameter.name) and parameter.name in origin.parameters
        return origin.read_unmerged(parameter, box) if goes_on else read_rest(parameter, box)

    return read


def starting_weights(
    comm: Communicator, config: Config, origin: SavedModel | None, console: Console
) -> tuple[Reader, BaseRecord | None]:
    """A new run's weights; and, if its checkpoints will lack some, where those are. Collective."""
    train = config.train
    model = Transformer(config.model, train=train)
    check_settings(config, model)
    base = origin
    read = starting_reader(origin, train.seed)
    if train.lora_rank and isinstance(origin, Tuned) and origin.factors:
        if any(parameter.frozen and is_adapter(name) for name, parameter in model.parameters.items()):
            raise InputError("train.freeze cannot freeze adapters that come from --init; export them merged first")
        base = origin.base
        read = continue_adapters(config, model, origin)
    if train.lora_rank and base is None:
        raise InputError("--lora adapts a trained model; name it with --init")
    if base is None or not (train.lora_rank or train.freeze):
        return read, None
    held = Transformer(base.model).shapes
    frozen = [p for name, p in model.parameters.items() if p.frozen and not is_adapter(name)]
    if added := [p.name for p in frozen if p.name not in held]:
        raise InputError(
            f"{added[0]} is new and would be frozen, so it would never learn. "
            "Leave it out of train.freeze; with --lora, name the other weights in train.freeze instead."
        )
    console.say(f"Checkpoints will hold only what trains. The rest is read from {base.source}.")
    return read, BaseRecord(source=base.source, digest=digest_of(comm, base))


def resumed_weights(
    comm: Communicator, checkpoint: Checkpoint, config: Config, console: Console
) -> tuple[Reader, BaseRecord | None]:
    """The same for a run that goes on. A new `train.init` says where its base has moved to. Collective."""
    if not is_partial(checkpoint):
        return checkpoint.read, None
    moved = [config.train.init] if config.train.init != checkpoint.config.train.init else []
    base = base_of(comm, checkpoint, console, moved)
    record = BaseRecord(source=base.source, digest=checkpoint.progress["base"]["digest"]) if base else None
    return Tuned(checkpoint, base).read_unmerged, record
