"""Settles what a run is: from its preset or checkpoint, the user's changes and the corpora."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from mpitrain.batch import Lengths
from mpitrain.comm import Communicator
from mpitrain.config import Changes, Config, Layout, Mark, changed, changes_to, keys_with, to_changes
from mpitrain.console import Console
from mpitrain.cost.limits import node_bytes
from mpitrain.data.batches import Batches, Place, Position, training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.decode import rewards
from mpitrain.errors import InputError
from mpitrain.model.parameter_groups import STORED
from mpitrain.parallel.loading import Reader
from mpitrain.resolve import companions, resuming
from mpitrain.resolve.checks import check_effects, check_fit
from mpitrain.resolve.defaults import Facts, Origin, resolve, warmup_of
from mpitrain.resolve.length import last_step
from mpitrain.resolve.places import Places, continued, inherited_places, keys_of, stored_places
from mpitrain.storage import wait_until_visible
from mpitrain.version import __version__
from mpitrain.weights import tuning
from mpitrain.weights.checkpoint import Checkpoint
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
    earlier_places: Places = dataclasses.field(default_factory=dict)
    """Where the run that it resumes or starts from was in its corpora."""
    teacher: SavedModel | None = None
    reference: BaseRecord | None = None
    """The model that the run started from, if its loss needs that."""

    @property
    def digests(self) -> list[str]:
        return [corpus.digest for corpus in self.corpora]

    @property
    def all_places(self) -> Places:
        return continued(self.earlier_places, self.corpora, self.config.data.window)

    @property
    def places(self) -> list[Place]:
        """One for each corpus."""
        return list(map(self.all_places.__getitem__, keys_of(self.digests)))

    def places_to_store(self) -> Places:
        """A checkpoint has the positions in its own corpora apart, so they are not stored twice."""
        own = keys_of(self.digests)
        return {key: place._replace(position=(0, 0)) if key in own else place for key, place in self.all_places.items()}

    @property
    def position(self) -> Position:
        return [list(place.position) for place in self.places]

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

    @property
    def vocabulary_bytes(self) -> int:
        """What the tokenizers take in each rank. Equal vocabularies are one object."""
        held = [*(corpus.vocabulary for corpus in self.corpora), self.vocabulary]
        return sum(vocabulary.memory_bytes for vocabulary in {id(one): one for one in held}.values())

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
        return training_batches(self.corpora, self.config, self.places)

    def batches(self) -> Batches:
        return self._batches

    def lengths(self) -> Lengths:
        """Nobody knows how long samples will be, so they are planned at their limit."""
        if not self.config.train.samples:
            return self.batches().lengths()
        means = [corpus.token_count("train") / corpus.count("train") for corpus in self.corpora]
        longest = max(corpus.longest for corpus in self.corpora)
        return sample_lengths(self.config, float(self.batches().shares @ means), longest)


def sample_lengths(config: Config, prompt: float, longest_prompt: int) -> Lengths:
    new = config.train.max_new_tokens
    source, first = (prompt, 1.0) if config.model.is_encoder_decoder else (0.0, prompt)
    target = min(first + new - 1, config.model.context)
    written = max(target - first + 1, 1)
    # A step's budget counts each sample at its limit, even where the context cuts it shorter.
    return Lengths(source, target, written / target, growth=written / new, longest=longest_prompt + math.ceil(written))


def largest_vocabulary(corpora: Sequence[Corpus]) -> Vocabulary:
    """`prepare --symbols` may have appended tokens to some."""
    return max((corpus.vocabulary for corpus in corpora), key=lambda vocabulary: vocabulary.size)


def facts_of(corpora: Sequence[Corpus], origin: Origin | None) -> Facts:
    tokens = sum(corpus.attributes["target_tokens"]["train"] for corpus in corpora)
    has_text = any(corpus.traits.is_stream for corpus in corpora)
    first = corpora[0].traits
    return Facts(first.translates, has_text, largest_vocabulary(corpora).size, origin, tokens, first.losses[0])


def origin_of(model: SavedModel, changes: Changes, corpora: Sequence[Corpus]) -> Origin:
    for corpus in corpora:
        if not model.vocabulary.fits(corpus.vocabulary):
            raise InputError(f"{corpus.path} has another vocabulary than the model; prepare it with --vocab MODEL")
    settings = tuning.inherited_settings(model, changes, largest_vocabulary(corpora).size if corpora else 0)
    trained = getattr(model, "config", None)
    if trained and trained.data.isolate_documents and all(corpus.traits.is_stream for corpus in corpora):
        settings["data.isolate_documents"] = True  # It has never attended across documents.
    return Origin(model.model, model.spec.window, settings)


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
    """Collective. A large corpus is verified as it is read, so a start costs the same for any size."""
    for path in paths:
        wait_until_visible(comm, path)
    corpora = [Corpus(path, comm) for path in paths]
    for corpus in corpora:
        corpus.file.verify_for_reading(comm)
        if comm.local_rank == 0:
            corpus.file.read_ahead(node_bytes() // len(corpora))
    return corpora


def counted_steps(comm: Communicator | None, setup: Setup, checkpoint: Checkpoint | None) -> int:
    """Collective. The schedule and the run's end go by steps."""
    count = partial(last_step, setup.batches(), setup.config.train, setup.position)
    if checkpoint:
        same_pace = not changes_to(checkpoint.config, setup.config, keys_with(Mark.PACE))
        if same_pace and setup.digests == checkpoint.progress["corpora"]:
            return checkpoint.config.train.steps
        count = partial(count, checkpoint.step, checkpoint.progress.get("tokens_seen", 0))
    return comm.ask_root(count) if comm else count()


def with_length(comm: Communicator | None, setup: Setup, checkpoint: Checkpoint | None = None) -> Setup:
    """Collective."""
    if setup.config.train.epochs or setup.config.train.total_tokens:
        setup = setup.with_changes({"train.steps": counted_steps(comm, setup, checkpoint)})
    if setup.longest_warmup is not None and not (checkpoint and setup.config.train.anneal):
        setup = setup.with_changes({"train.warmup": warmup_of(setup.config, setup.longest_warmup)})
    return setup


def new_setup(comm: Communicator, changes: Changes, console: Console) -> Setup:
    if not changes.get("data.corpora"):
        raise InputError("name the corpus with --data; `mpitrain prepare` makes one")
    corpora = open_corpora(comm, changes["data.corpora"])
    origin = open_model(comm, changes["train.init"], console) if changes.get("train.init") else None
    config = resolve(changes, facts_of(corpora, origin_of(origin, changes, corpora) if origin else None))
    check_agreement(comm, to_changes(config))
    read_weights, base = tuning.starting_weights(comm, config, origin, console)
    places = inherited_places(origin, config.train.seed)
    return Setup(config, corpora, [read_weights], origin, base, config.train.warmup, places)


def resumed_setup(
    comm: Communicator, changes: Changes, checkpoint: Checkpoint, is_branch: bool, console: Console
) -> Setup:
    changes = resuming.completed(comm, changes, checkpoint)
    corpora = open_corpora(comm, changes["data.corpora"])
    config = resuming.resumed_config(changes, corpora, checkpoint, is_branch)
    check_agreement(comm, to_changes(config))
    read_weights, base = tuning.resumed_weights(comm, checkpoint, config, console)
    readers: list[Reader] = [read_weights, *(partial(checkpoint.read, group=group) for group in STORED[1:])]
    places = stored_places(checkpoint.progress, checkpoint.config)
    return Setup(config, corpora, readers, checkpoint, base, checkpoint.progress.get("longest_warmup"), places)


def settle(
    comm: Communicator, changes: Changes, checkpoint: Checkpoint | None, console: Console, is_branch: bool = False
) -> Setup:
    """Collective. `changes` are the settings that were given, as `over_recipe` returns them."""
    check_agreement(comm, {"their version of mpitrain": __version__, **changes})
    if checkpoint:
        setup = resumed_setup(comm, changes, checkpoint, is_branch, console)
    else:
        setup = new_setup(comm, changes, console)
    if "train.warmup" in changes:
        setup = dataclasses.replace(setup, longest_warmup=None)
    check_fit(setup.config, setup.corpora)
    check_effects(setup.config, setup.corpora, changes)
    if setup.config.train.samples:
        rewards.check_names(setup.config.train.rewards)
    setup = dataclasses.replace(
        setup,
        teacher=companions.open_teacher(comm, setup.config, setup.corpora, checkpoint, console),
        reference=companions.reference_record(comm, setup.config, setup.origin, checkpoint),
    )
    setup = with_length(comm, setup, checkpoint)
    if setup.config.train.anneal > setup.config.train.steps:
        raise InputError(f"--anneal is longer than the run, which has {setup.config.train.steps:,} steps")
    return setup
