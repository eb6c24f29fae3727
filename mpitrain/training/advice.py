"""What a start says of its settings: what they amount to, and where they cannot do what the user means."""

from __future__ import annotations

import math
from collections.abc import Iterator

from mpitrain.config import Layout, TrainConfig, changes_to
from mpitrain.cost.workload import Workload
from mpitrain.losses import CROSS_ENTROPY
from mpitrain.optim.lr_schedules import learning_rate
from mpitrain.resolve.setup import Setup
from mpitrain.training.milestones import SCORES
from mpitrain.training.start import Start

NOTICEABLE = 0.05
"""A smaller part of a batch or a rate is not worth a warning."""
BLEU_SETTINGS = ("train.eval_sentences", "train.eval_beam", "train.bleu_tokenizer")


def corpus_shares(setup: Setup) -> Iterator[str]:
    if len(setup.corpora) == 1:
        return
    sizes = [corpus.size for corpus in setup.corpora]
    counts = [source.count for source in setup.batches().sources]
    shares = setup.batches().shares
    epoch = sum(count for count, share in zip(counts, shares, strict=True) if share)
    for corpus, share, size, count in zip(setup.corpora, shares, sizes, counts, strict=True):
        unit = "tokens" if corpus.traits.is_stream else f"{corpus.traits.unit}s"
        passes = share * epoch / count
        yield f"{corpus.path}: {size:,} {unit}, {share:.1%} of the examples taken, {passes:.3g} pass(es) an epoch."


def facts(start: Start) -> Iterator[str]:
    train = start.setup.config.train
    if start.setup.origin and not start.earlier:
        yield f"Starting from {start.setup.origin.description}."
    if start.setup.teacher:
        yield f"Learning from {start.setup.teacher.description}."
    elif train.loss != CROSS_ENTROPY and not start.earlier:
        yield f"The loss is {train.loss}" + (f", with beta {train.beta:g}." if train.beta else ".")
    yield from corpus_shares(start.setup)
    names = list(start.setup.validated_corpora())
    if len(start.setup.corpora) > 1 and names and train.eval_every and train.best_by in SCORES:
        yield f"The best checkpoint is chosen by the mean {SCORES[train.best_by]} over {', '.join(names)}."
    if train.bitwise:
        unused = ", so --micro-batches is not used" * bool(start.setup.config.layout.micro_batches)
        yield f"For equal bits, each micro-batch is a piece of about {train.piece_tokens:,} target tokens{unused}."
    if train.samples:
        yield (
            f"A step draws {train.group_size} samples of up to {train.max_new_tokens:,} tokens for each of "
            f"{train.batch_prompts:,} prompts, and rewards them by {' + '.join(train.rewards)}."
        )
    if train.epochs:
        yield f"{train.epochs:g} epoch(s) end at step {train.steps:,}."
    if train.total_tokens:
        yield f"{train.total_tokens:,.0f} tokens end at step {train.steps:,}."
    if train.anneal:
        yield f"The rate falls to {train.final_lr:g} from step {train.steps - train.anneal + 1:,} to {train.steps:,}."
    if not (train.schedule or start.earlier):
        yield f"Learning rate {train.lr:g}, {train.decay} after a warm-up of {train.warmup:,} step(s)."
    if (ramp := start.progress.ramp) and ramp["to_step"] > start.progress.step:
        yield f"The rate climbs from {ramp['from_rate']:.3g} to its new schedule by step {ramp['to_step']:,}."


def schedule_warnings(train: TrainConfig) -> Iterator[str]:
    if train.schedule:
        return
    if train.lr and train.warmup > train.steps:
        yield (
            f"the run ends within its warm-up: after {train.steps:,} of {train.warmup:,} steps, the learning rate is "
            f"{learning_rate(train, train.steps):.3g}, {train.steps / train.warmup:.1%} of the {train.lr:g} "
            "that was asked for. Lower --warmup."
        )
    if train.final_lr > train.lr:
        yield f"train.final_lr ({train.final_lr:g}) is above train.lr ({train.lr:g}), so the rate rises to the end."


def batch_warnings(setup: Setup) -> Iterator[str]:
    data, train = setup.config.data, setup.config.train
    first = setup.corpora[0]
    if first.traits.is_stream:
        window = min(data.window, max(corpus.size for corpus in setup.corpora))
        real = max(train.batch_tokens // window, 1) * window
        if not math.isclose(real, train.batch_tokens, rel_tol=NOTICEABLE):
            yield (
                f"a batch is made of whole sequences of {window:,} tokens, so a step trains on {real:,} tokens, not "
                f"{train.batch_tokens:,}. Make --batch-tokens a multiple of {window:,}, or change data.window."
            )
    if len(setup.corpora) == 1 and not train.samples:
        tokens = (
            first.token_count("train") if first.traits.is_stream else first.file.attributes["target_tokens"]["train"]
        )
        if tokens < (1 - NOTICEABLE) * train.batch_tokens:
            yield (
                f"{first.path} has only {tokens:,} target tokens, so each step trains on all of them, "
                f"and not on {train.batch_tokens:,}."
            )


def validation_warnings(setup: Setup) -> Iterator[str]:
    train = setup.config.train
    if not (train.eval_every and setup.validated_corpora()):
        return
    validations = math.ceil(train.steps / train.eval_every)
    if train.patience >= validations:
        yield f"train.patience ({train.patience}) cannot end this run, which has only {validations} validation(s)."


def changed_scoring(start: Start) -> Iterator[str]:
    config, best = start.setup.config, start.progress.best
    if not (start.earlier and best and config.train.best_by in ("bleu", "mean_bleu")):
        return
    if change := changes_to(start.earlier, config, BLEU_SETTINGS):
        yield f"BLEU after changing {change} is still compared with that of step {best['step']:,}, the best so far."


def warnings(start: Start) -> Iterator[str]:
    yield from schedule_warnings(start.setup.config.train)
    yield from batch_warnings(start.setup)
    yield from validation_warnings(start.setup)
    yield from changed_scoring(start)


def uneven_pieces(workload: Workload, layout: Layout) -> str | None:
    """Under `--bitwise`, says if replicas wait much, where smaller pieces would help."""
    pieces, replicas = workload.pieces, workload.replicas(layout)
    waiting = 1 - pieces / (workload.replica_pieces(layout) * replicas) if 0 < pieces < workload.examples else 0
    if waiting < 1 / 7:  # as in `uneven_shares`
        return None
    return (
        f"a step has only {pieces} piece(s), so the {replicas} data-parallel replicas wait {waiting:.0%} of the time. "
        "Take a number that divides them, or a smaller train.piece_tokens, which gives other bits."
    )


def uneven_shares(setup: Setup, replicas: int) -> str | None:
    """Says why, if a step has so few examples that some data-parallel replicas have far less to do than others."""
    config = setup.config
    tokens_an_example = setup.batches().typical
    examples = max(int(config.train.batch_tokens / tokens_an_example + 1e-6), 1)
    most = math.ceil(examples / replicas)
    if examples % replicas == 0 or most > 6:  # One example more than 6 is within what a profile calls slow.
        return None
    effect = f"some of the {replicas} data-parallel replicas get {most} and others {most - 1}"
    if examples < replicas:
        effect = f"{replicas - examples} of the {replicas} data-parallel replicas are idle"
    fix = f"Raise --batch-tokens to {math.ceil(most * replicas * tokens_an_example)}"
    if config.train.samples:
        return f"a step has only {examples} prompt(s), so {effect}. Raise train.batch_prompts to {most * replicas}."
    if setup.corpora[0].traits.is_stream and config.train.batch_tokens >= replicas:
        fix += f", or start with shorter sequences: --set data.window={config.train.batch_tokens // (most * replicas)}"
    return f"a step has only {examples} example(s) of {tokens_an_example:,.0f} tokens, so {effect}. {fix}."
