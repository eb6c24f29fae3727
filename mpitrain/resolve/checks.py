"""Refuses settings that do not fit the corpora, or that ask for something and can have no effect."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mpitrain.config import Changes, Config, ModelConfig
from mpitrain.config.recipes import is_stored
from mpitrain.data.corpus import Corpus
from mpitrain.data.kinds import KINDS as CORPUS_KINDS
from mpitrain.errors import InputError
from mpitrain.losses import CROSS_ENTROPY, KINDS, USERS, kind_of, loss_of
from mpitrain.model.extensions import LOSSES, check_decoding


def built_in(loss: str) -> str:
    """A loss that no kind of corpus names, such as a user's, takes the place of the cross-entropy."""
    return loss if any(loss in kind.losses for kind in CORPUS_KINDS.values()) else CROSS_ENTROPY


def suits(loss: str, corpus: Corpus) -> bool:
    return built_in(loss) in corpus.traits.losses


def check_loss(config: Config, corpora: Sequence[Corpus]) -> None:
    """A loss that is missing, cannot work or does not suit a corpus is refused before any work."""
    train = config.train
    if kind_of(train.loss) is USERS:
        LOSSES.find(train.loss)  # A misspelt name is not to be blamed on the corpus.
    for corpus in corpora:
        if not suits(train.loss, corpus):
            kinds = [kind for kind in CORPUS_KINDS.values() if built_in(train.loss) in kind.losses]
            flags = ", ".join(f"--{form[0]}" for kind in kinds for form in kind.forms)
            raise InputError(
                f"the loss {train.loss} needs a corpus that was prepared with {flags}; "
                f"{corpus.path} holds {corpus.kind}, which suits --loss {', '.join(corpus.traits.losses)}"
            )
    if train.teacher and train.loss != "distill":
        raise InputError(f"--teacher is for the loss distill, not {train.loss}")
    loss_of(config.model, train)
    for score, loss in (("accuracy", "dpo"), ("reward", "grpo")):
        if train.best_by == score and loss not in corpora[0].traits.losses:
            raise InputError(f"train.best_by = {score} needs a corpus that suits --loss {loss}")


def check_sampling(config: Config, corpora: Sequence[Corpus]) -> None:
    train = config.train
    check_decoding(config.model)
    if (longest := max(corpus.longest for corpus in corpora)) > config.model.context:
        raise InputError(f"prompts have up to {longest} tokens, but model.context is {config.model.context}")
    if validates(config, corpora) and not train.eval_sentences:
        raise InputError("prompts are validated by decoding them: raise train.eval_sentences, or give --eval-every 0")
    if validates(config, corpora) and train.best_by in ("loss", "bleu", "mean_loss", "mean_bleu"):
        raise InputError(f"prompts have no validation {train.best_by}: give --set train.best_by=reward")


def check_fit(config: Config, corpora: Sequence[Corpus]) -> None:
    model = config.model
    train = config.train
    check_loss(config, corpora)
    for corpus in corpora:
        if (corpus.traits.translates) != model.is_encoder_decoder:
            needs = "a corpus of pairs" if model.is_encoder_decoder else "text or conversations (--text, --chat)"
            if CROSS_ENTROPY not in corpus.traits.losses:
                needs = "a corpus that was prepared with --vocab MODEL"
            raise InputError(
                f"a model with {model.encoder_layers} encoder layers needs {needs}; {corpus.path} holds {corpus.kind}"
            )
        if model.vocab_size < corpus.vocabulary.size:
            raise InputError(f"model.vocab_size is {model.vocab_size}, but the vocabulary has {corpus.vocabulary.size}")
    if train.samples:
        check_sampling(config, corpora)
    longest = max(config.data.window, *(corpus.longest for corpus in corpora))
    if model.positions == "learned" and longest > model.context:
        raise InputError(f"examples have up to {longest} tokens, but model.context is {model.context}")
    if train.best_by in ("bleu", "mean_bleu") and not (model.is_encoder_decoder and train.eval_sentences):
        raise InputError(f"train.best_by = {train.best_by} needs a corpus of pairs, and train.eval_sentences above 0")
    if train.patience and not validates(config, corpora):
        raise InputError("train.patience needs a corpus with a validation set, and train.eval_every above 0")
    if bool(train.first_batch_tokens) != bool(train.ramp_steps) or train.first_batch_tokens > train.batch_tokens:
        raise InputError("a growing batch needs train.ramp_steps, and a train.first_batch_tokens up to --batch-tokens")


def check_teacher(config: Config, teacher: ModelConfig, corpora: Sequence[Corpus]) -> None:
    name = f"the teacher {config.train.teacher}"
    if teacher.is_encoder_decoder != config.model.is_encoder_decoder:
        raise InputError(f"{name} and its student must both be translators, or both language models")
    if teacher.vocab_size != config.model.vocab_size:
        raise InputError(
            f"{name} has logits for {teacher.vocab_size:,} tokens, and its student for {config.model.vocab_size:,}. "
            f"A student without --init takes --set model.vocab_size={teacher.vocab_size}"
        )
    longest = max([config.data.window, *(corpus.longest for corpus in corpora)])
    if teacher.positions == "learned" and longest > teacher.context:
        raise InputError(f"examples have up to {longest} tokens, but {name} has learned {teacher.context} positions")


def validates(config: Config, corpora: Sequence[Corpus]) -> bool:
    return bool(config.train.eval_every) and any(corpus.count("valid") for corpus in corpora)


def without_effect(config: Config, corpora: Sequence[Corpus]) -> Iterator[tuple[str, str]]:
    """Settings that nothing would read, each with what it needs."""
    train = config.train
    for key in sorted({key for kind in KINDS.values() for key in kind.settings} - {*kind_of(train.loss).settings}):
        yield key, "--loss " + " or ".join(name for name, kind in KINDS.items() if key in kind.settings)
    if not config.model.delta_layers:
        for key in ("heads", "key_heads", "key_width", "value_width", "taps"):
            yield f"model.delta_{key}", "model.delta_layers"
    if train.samples:
        for key in ("train.batch_tokens", "train.first_batch_tokens", "train.total_tokens", "data.subword_dropout"):
            yield key, "a corpus that holds the answers. GRPO takes train.batch_prompts, and --steps or --epochs"
    if train.decay != "wsd":
        yield "train.cooldown", "train.decay = wsd; --anneal N cools any run down"
    if train.decay in ("inverse-sqrt", "constant") and not (train.anneal or train.schedule):
        yield "train.final_lr", "--anneal, or a train.decay that ends: cosine, linear or wsd"
    if not any(corpus.traits.is_stream for corpus in corpora):
        yield "data.window", "a corpus of text, since no other is cut into sequences"
        yield "data.isolate_documents", "a corpus of text, since no other has several documents in a sequence"
    if not train.bitwise:
        yield "train.piece_tokens", "--bitwise"
    if not config.model.experts:
        for key in ("experts_per_token", "expert_width", "shared_expert_width"):
            yield f"model.{key}", "model.experts"
        yield "train.balance", "model.experts"
    else:
        yield "train.activation_dropout", "plain feed-forward layers, since experts have no dropout"
    if len(corpora) == 1 and config.data.temperature != 1:
        yield "data.temperature", "several corpora"
    if train.best_by != "loss" and not validates(config, corpora):
        yield "train.best_by", "a corpus with a validation set, and train.eval_every above 0"


def check_effects(config: Config, corpora: Sequence[Corpus], changes: Changes) -> None:
    if is_stored(changes):  # A run's own config.toml names every setting, and so asks for none.
        return
    for key, needs in without_effect(config, corpora):
        if changes.get(key):
            raise InputError(f"{key} would have no effect: it needs {needs}")
