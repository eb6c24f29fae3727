"""Settles what a run is: from its preset or checkpoint, the user's changes and the corpora."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Layout, changed, checked, differences, preset_named, to_changes
from mpitrain.console import Console
from mpitrain.cost.limits import node_bytes
from mpitrain.data.batches import Batches, training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.parallel.engine import typical_lengths
from mpitrain.parallel.loading import Reader
from mpitrain.parallel.partition import Lengths
from mpitrain.resolve import resuming
from mpitrain.resolve.epochs import steps_until
from mpitrain.storage import wait_until_visible
from mpitrain.version import __version__
from mpitrain.weights import tuning
from mpitrain.weights.checkpoint import GROUPS, Checkpoint
from mpitrain.weights.opening import BaseRecord, open_model
from mpitrain.weights.saved import SavedModel

FINE_TUNING = {"train.lr": 1e-4, "train.warmup": 100, "train.steps": 2000, "train.batch_tokens": 4096}
FIXED = (
    "model.",
    "data.window",
    "train.seed",
    "train.optimizer",
    "train.freeze",
    "train.lora_rank",
    "train.lora_alpha",
    "train.lora_targets",
)
"""What a resumed run cannot change."""
PACE = ("train.epochs", "train.batch_tokens", "data.weights", "data.temperature")
"""What decides how many steps `train.epochs` takes."""
START_ANEW = "Start a new run in another --out, with --init to keep the weights."


@dataclass(frozen=True)
class Setup:
    config: Config
    corpora: list[Corpus]
    readers: list[Reader]
    """For the starting weights; on resuming, for the optimizer's state too."""
    origin: SavedModel | None = None
    """The model of --init, or the checkpoint that the run resumes from."""
    base: BaseRecord | None = None
    """Where the frozen weights are, if checkpoints leave them out."""

    @property
    def vocabulary(self) -> Vocabulary:
        """For checkpoints. The origin's may know more, such as its stop tokens, unless a corpus has added to it."""
        own = largest_vocabulary(self.corpora)
        if self.origin is None:
            return own
        theirs = self.origin.vocabulary
        return own if own.size > theirs.size or (own.size == theirs.size and own.extras) else theirs

    def with_changes(self, changes: Changes) -> Setup:
        return dataclasses.replace(self, config=changed(self.config, changes))

    def with_layout(self, layout: Layout) -> Setup:
        return dataclasses.replace(self, config=dataclasses.replace(self.config, layout=layout))

    def named_corpora(self) -> dict[str, Corpus]:
        """A corpus is named after its file, without the ending; where two would share a name, by its path."""
        stems = [corpus.path.stem for corpus in self.corpora]
        return {
            stem if stems.count(stem) == 1 else str(corpus.path): corpus
            for stem, corpus in zip(stems, self.corpora, strict=True)
        }

    def validated_corpora(self) -> dict[str, Corpus]:
        return {name: corpus for name, corpus in self.named_corpora().items() if corpus.count("valid")}

    @cached_property
    def _batches(self) -> Batches:
        return training_batches(self.corpora, self.config)

    def batches(self) -> Batches:
        return self._batches

    def lengths(self) -> Lengths:
        """Of a typical example."""
        return typical_lengths(self.batches().unread_sample(self.config.train.batch_tokens))

    def loss_share(self) -> float:
        """The part of the decoder's rows that carry loss, which in conversations is below 1."""
        batch_tokens = self.config.train.batch_tokens
        return batch_tokens / self.batches().rows(batch_tokens)


def largest_vocabulary(corpora: Sequence[Corpus]) -> Vocabulary:
    """`prepare --symbols` may have appended tokens to some."""
    return max((corpus.vocabulary for corpus in corpora), key=lambda vocabulary: vocabulary.size)


def preset_config(name: str, corpus: Corpus) -> Config:
    if corpus.kind == "pairs":
        return preset_named(name or "tiny")
    # A translator's shape serves as a language model's too.
    return changed(preset_named(name or "gpt2"), {"model.encoder_layers": 0, "train.label_smoothing": 0})


def fitted(config: Config, corpus: Corpus) -> Config:
    """Fills in the settings that depend on the corpus."""
    window = min(config.model.context, config.train.batch_tokens) if corpus.kind == "text" else 0
    vocab_size = config.model.vocab_size or corpus.vocabulary.size
    return changed(config, {"model.vocab_size": vocab_size, "data.window": config.data.window or window})


def changes_to(old: Config, new: Config, prefixes: tuple[str, ...]) -> str:
    """A phrase for the changes to settings whose keys start so; empty if there is none."""
    return ", ".join(phrase for key, phrase in differences(old, new).items() if key.startswith(prefixes))


def new_config(changes: Changes, corpus: Corpus, origin: SavedModel | None) -> Config:
    """`corpus` is the one with the largest vocabulary."""
    base = preset_config(changes.get("train.preset", ""), corpus)
    if origin is None:
        return fitted(changed(base, changes), corpus)
    if not origin.vocabulary.fits(corpus.vocabulary):
        raise InputError(f"{corpus.path} has another vocabulary than the model; prepare it with --vocab MODEL")
    grown = {"model.vocab_size": max(origin.model.vocab_size, corpus.vocabulary.size)}
    inherited = tuning.inherited_settings(origin, changes, corpus.vocabulary.size)
    base = changed(dataclasses.replace(base, model=origin.model), FINE_TUNING | grown | inherited)
    config = fitted(changed(base, changes), corpus)
    allowed: dict[str, object] = {"model.family": config.model.family}
    if config.model.sublayers[: len(base.model.sublayers)] == base.model.sublayers:  # Sublayers may be added.
        allowed["model.sublayers"] = config.model.sublayers
    if refused := changes_to(changed(base, allowed), config, ("model.",)):
        raise InputError(f"a model from --init keeps its shape, but this changes {refused}")
    return config


def resumed_config(changes: Changes, corpora: list[Corpus], checkpoint: Checkpoint) -> Config:
    """What is not given again stays as it was, but for the layout and the others that belong to one start."""
    old = resuming.lasting_settings(checkpoint)
    if [corpus.digest for corpus in corpora] != checkpoint.progress["corpora"]:
        was = ", ".join(old.data.corpora)
        raise InputError(f"the corpus is not the one that this run was trained on ({was}, as it was). {START_ANEW}")
    base = old
    preset = changes.get("train.preset", old.train.preset)
    if preset != old.train.preset:
        base = dataclasses.replace(old, model=preset_config(preset, corpora[0]).model)
    config = fitted(changed(base, changes), corpora[0])
    # Where frozen weights come from another model, --init says where that has moved to.
    fixed = FIXED if checkpoint.progress.get("base") else (*FIXED, "train.init")
    if refused := changes_to(old, config, fixed):
        raise InputError(f"a resumed run cannot change {refused}. {START_ANEW}")
    return config


def check_fit(config: Config, corpora: list[Corpus]) -> None:
    model, train = config.model, config.train
    first = corpora[0]
    if (first.kind == "pairs") != model.is_encoder_decoder:
        needs = "a corpus of pairs" if model.is_encoder_decoder else "text or conversations (prepare --text, --chat)"
        raise InputError(
            f"a model with {model.encoder_layers} encoder layers needs {needs}; {first.path} holds {first.kind}"
        )
    if model.vocab_size < (size := largest_vocabulary(corpora).size):
        raise InputError(f"model.vocab_size is {model.vocab_size}, but the vocabulary has {size}")
    longest = max(config.data.window, *(corpus.longest for corpus in corpora))
    if model.positions == "learned" and longest > model.context:
        raise InputError(f"examples have up to {longest} tokens, but model.context is {model.context}")
    if train.best_by in ("bleu", "mean_bleu") and not (first.kind == "pairs" and train.eval_sentences):
        raise InputError(f"train.best_by = {train.best_by} needs a corpus of pairs, and train.eval_sentences above 0")
    dropouts = (train.dropout, train.attention_dropout, train.activation_dropout, train.lora_dropout)
    if train.consistency and not any(dropouts):
        raise InputError("train.consistency compares two passes, which are equal without dropout; set --dropout")
    if train.patience and not (train.eval_every and any(corpus.count("valid") for corpus in corpora)):
        raise InputError("train.patience needs a corpus with a validation set, and train.eval_every above 0")


def check_agreement(comm: Communicator, facts: Mapping[str, object]) -> None:
    """Collective. Each rank compares its facts with rank 0's."""
    roots = comm.broadcast_object(facts)
    with comm.together():
        for name in {**roots, **facts}:
            if roots.get(name) != facts.get(name):
                raise InputError(
                    f"the ranks differ in {name}: rank 0 on {comm.hosts[0]} has {roots.get(name)!r}, "
                    f"rank {comm.rank} on {comm.hosts[comm.rank]} has {facts.get(name)!r}"
                )


def open_corpora(comm: Communicator, paths: Sequence[str]) -> list[Corpus]:
    """Collective. All ranks together read each corpus once, to verify it."""
    for path in paths:
        wait_until_visible(comm, path)
    corpora = [Corpus(path, comm) for path in paths]
    for corpus in corpora:
        corpus.file.verify(comm)
        if comm.local_rank == 0 and comm.local_size < comm.size:  # One node alone has just read all of it.
            corpus.file.read_ahead(node_bytes() // len(corpora))
    return corpora


def with_steps_of_epochs(comm: Communicator | None, setup: Setup, checkpoint: Checkpoint | None = None) -> Setup:
    """Collective. Turns `train.epochs` into `train.steps`, which the schedule and the run's end go by."""
    train = setup.config.train
    if not train.epochs:
        return setup
    if checkpoint and not changes_to(checkpoint.config, setup.config, PACE):
        return setup.with_changes({"train.steps": checkpoint.config.train.steps})
    batches = setup.batches()
    position = checkpoint.progress["position"] if checkpoint else batches.first
    count = partial(steps_until, batches, position, train.batch_tokens, train.epochs)
    remaining = comm.ask_root(count) if comm else count()
    return setup.with_changes({"train.steps": remaining + (checkpoint.step if checkpoint else 0)})


def settle(comm: Communicator, changes: Changes, checkpoint: Checkpoint | None, console: Console) -> Setup:
    """Collective."""
    with comm.together():
        changes = checked(changes)
    check_agreement(comm, {"their version of mpitrain": __version__} | changes)
    if changes.get("train.init") and changes.get("train.preset"):
        raise InputError("give a preset or a model to start from (--init), not both")
    if checkpoint:
        changes = resuming.completed(comm, changes, checkpoint)
    if not changes.get("data.corpora"):
        raise InputError("name the corpus with --data; `mpitrain prepare` makes one")
    corpora = open_corpora(comm, changes["data.corpora"])
    origin: SavedModel | None = checkpoint
    if checkpoint:
        config = resumed_config(changes, corpora, checkpoint)
    else:
        origin = open_model(comm, changes["train.init"], console) if changes.get("train.init") else None
        config = new_config(changes, max(corpora, key=lambda corpus: corpus.vocabulary.size), origin)
    check_agreement(comm, to_changes(config))
    check_fit(config, corpora)
    readers: list[Reader]
    if checkpoint:
        read_weights, base = tuning.resumed_weights(comm, checkpoint, config, console)
        readers = [read_weights, *(partial(checkpoint.read, group=group) for group in GROUPS[1:])]
    else:
        read_weights, base = tuning.starting_weights(comm, config, origin, console)
        readers = [read_weights]
    return with_steps_of_epochs(comm, Setup(config, corpora, readers, origin, base), checkpoint)
