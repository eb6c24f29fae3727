"""Settles what a run is: from its preset or checkpoint, the user's changes and the corpora."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Layout, Mark, changed, changes_to, keys_with, to_changes
from mpitrain.console import Console
from mpitrain.cost.limits import node_bytes
from mpitrain.data.batches import Batches, training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.losses import loss_of
from mpitrain.parallel.loading import Reader
from mpitrain.resolve import resuming
from mpitrain.resolve.defaults import Facts, Origin, resolve, warmup_of
from mpitrain.resolve.epochs import steps_until
from mpitrain.storage import wait_until_visible
from mpitrain.version import __version__
from mpitrain.weights import tuning
from mpitrain.weights.checkpoint import GROUPS, Checkpoint
from mpitrain.weights.opening import BaseRecord, open_model
from mpitrain.weights.saved import SavedModel
from mpitrain.weights.spec import InferenceSpec, spec_for_run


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
    longest_warmup: int | None = None
    """The preset's warm-up, while the user has given none and it follows the run's length."""

    @property
    def vocabulary(self) -> Vocabulary:
        """For checkpoints. The origin's may know more, such as its stop tokens, unless a corpus has added to it."""
        own = largest_vocabulary(self.corpora)
        if self.origin is None:
            return own
        theirs = self.origin.vocabulary
        return own if own.size > theirs.size or (own.size == theirs.size and own.extras) else theirs

    @property
    def spec(self) -> InferenceSpec:
        return spec_for_run(self.config, self.corpora, self.vocabulary, self.origin.spec if self.origin else None)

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


def largest_vocabulary(corpora: Sequence[Corpus]) -> Vocabulary:
    """`prepare --symbols` may have appended tokens to some."""
    return max((corpus.vocabulary for corpus in corpora), key=lambda vocabulary: vocabulary.size)


def facts_of(corpora: Sequence[Corpus], origin: Origin | None) -> Facts:
    kind = corpora[0].kind
    return Facts(kind == "pairs", kind == "text", largest_vocabulary(corpora).size, origin)


def origin_of(model: SavedModel, changes: Changes, corpora: Sequence[Corpus]) -> Origin:
    for corpus in corpora:
        if not model.vocabulary.fits(corpus.vocabulary):
            raise InputError(f"{corpus.path} has another vocabulary than the model; prepare it with --vocab MODEL")
    settings = tuning.inherited_settings(model, changes, largest_vocabulary(corpora).size if corpora else 0)
    return Origin(model.model, model.spec.window, settings)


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
    loss_of(model, train)  # A loss that is missing, or cannot work, is refused before any work.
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


def steps_of_epochs(comm: Communicator | None, setup: Setup, checkpoint: Checkpoint | None) -> int:
    """Collective. The schedule and the run's end go by steps."""
    train = setup.config.train
    if checkpoint and not changes_to(checkpoint.config, setup.config, keys_with(Mark.PACE)):
        return checkpoint.config.train.steps
    batches = setup.batches()
    position = checkpoint.progress["position"] if checkpoint else batches.first
    count = partial(steps_until, batches, position, train.batch_tokens, train.epochs)
    return (comm.ask_root(count) if comm else count()) + (checkpoint.step if checkpoint else 0)


def with_length(comm: Communicator | None, setup: Setup, checkpoint: Checkpoint | None = None) -> Setup:
    """Collective."""
    if setup.config.train.epochs:
        setup = setup.with_changes({"train.steps": steps_of_epochs(comm, setup, checkpoint)})
    if setup.longest_warmup is not None:
        setup = setup.with_changes({"train.warmup": warmup_of(setup.config, setup.longest_warmup)})
    return setup


def settle(comm: Communicator, changes: Changes, checkpoint: Checkpoint | None, console: Console) -> Setup:
    """Collective. `changes` are the settings that were given, as `over_recipe` returns them."""
    check_agreement(comm, {"their version of mpitrain": __version__, **changes})
    if checkpoint:
        changes = resuming.completed(comm, changes, checkpoint)
    if not changes.get("data.corpora"):
        raise InputError("name the corpus with --data; `mpitrain prepare` makes one")
    corpora = open_corpora(comm, changes["data.corpora"])
    origin: SavedModel | None = checkpoint
    if checkpoint:
        config = resuming.resumed_config(changes, corpora, checkpoint)
    else:
        origin = open_model(comm, changes["train.init"], console) if changes.get("train.init") else None
        config = resolve(changes, facts_of(corpora, origin_of(origin, changes, corpora) if origin else None))
    check_agreement(comm, to_changes(config))
    check_fit(config, corpora)
    readers: list[Reader]
    if checkpoint:
        read_weights, base = tuning.resumed_weights(comm, checkpoint, config, console)
        readers = [read_weights, *(partial(checkpoint.read, group=group) for group in GROUPS[1:])]
    else:
        read_weights, base = tuning.starting_weights(comm, config, origin, console)
        readers = [read_weights]
    longest_warmup = checkpoint.progress.get("longest_warmup") if checkpoint else config.train.warmup
    setup = Setup(config, corpora, readers, origin, base, None if "train.warmup" in changes else longest_warmup)
    return with_length(comm, setup, checkpoint)
