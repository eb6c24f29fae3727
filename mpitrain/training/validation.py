"""Validation loss and BLEU on each corpus. It changes nothing that training depends on."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

from mpitrain.console import Console
from mpitrain.data.batches import validation
from mpitrain.data.corpus import Corpus
from mpitrain.decode.scores import bleu_metric, doubts, tokenizer_for
from mpitrain.decode.translator import translate_lines
from mpitrain.parallel.engine import Engine
from mpitrain.resolve.setup import Setup
from mpitrain.run.records import Record

SAMPLES = 3
HOST_SENTENCES = 256
"""What a replica translates between two chances to stop."""
T = TypeVar("T")
Check = Callable[[], None]
"""Is called between parts of the work, and may raise to abandon it."""


def checking(parts: Iterable[T], check: Check) -> Iterator[T]:
    for part in parts:
        check()
        yield part


def even_sample(total: int, most: int) -> list[int]:
    """Spread over the whole set, which is often sorted by domain, language or length."""
    count = min(total, most)
    return [index * total // count for index in range(count)]


class BleuSet:
    """The sentences of one corpus that are translated, by their number in its validation set."""

    def __init__(self, corpus: Corpus, most: int, tokenizer: str, with_first: bool) -> None:
        sources, references = corpus.valid_texts()
        self.total = len(sources)
        self.even = even_sample(self.total, most)
        self.first = list(range(len(self.even))) if with_first else []
        """`valid_bleu` is on these, so that it continues the curves of earlier releases."""
        self.sources = {number: sources[number] for number in self.first + self.even}
        self.references = {number: references[number] for number in self.sources}
        self.tokenizer = tokenizer or tokenizer_for(self.references.values())
        bleu_metric(self.tokenizer)  # One that is missing is refused now, and not at the first validation.
        self.target_prefix = corpus.file.attributes["options"].get("target_prefix") or ""
        """It starts each target that the model learnt, but no reference."""
        self.mean_length = corpus.token_count("valid") / 2 / self.total

    def bleu(self, translations: dict[int, str], numbers: list[int]) -> float:
        references = [self.references[number] for number in numbers]
        metric = bleu_metric(self.tokenizer)
        return metric.corpus_score([translations[number] for number in numbers], [references]).score

    def label(self) -> str:
        if len(self.even) == self.total:
            return f"all {self.total:,} sentences"
        return f"an even sample of {len(self.even):,} of {self.total:,} sentences"


class Validator:
    """Making one is collective."""

    def __init__(self, engine: Engine, setup: Setup, console: Console) -> None:
        self.engine = engine
        self.config = setup.config
        self.console = console
        self.vocabulary = setup.vocabulary
        self.corpora = setup.validated_corpora() if setup.config.train.eval_every else {}
        self.bleu_sets = engine.comm.ask_root(self.read_bleu_sets)

    def read_bleu_sets(self) -> dict[str, BleuSet]:
        train = self.config.train
        return {
            name: BleuSet(corpus, train.eval_sentences, train.bleu_tokenizer, with_first=index == 0)
            for index, (name, corpus) in enumerate(self.corpora.items())
            if corpus.kind == "pairs" and train.eval_sentences
        }

    def announce(self) -> None:
        for name, sentences in self.bleu_sets.items():
            self.console.say(
                f"Validation BLEU of {name}: {sentences.label()}, beam {self.config.train.eval_beam}, "
                f"tokenizer {sentences.tokenizer}."
            )
            for doubt in doubts(sentences.tokenizer, list(sentences.references.values())):
                self.console.warn(f"{name}: {doubt.replace('--tokenize ', '--set train.bleu_tokenizer=')}")

    def translate(self, sentences: BleuSet, check: Check) -> dict[int, str]:
        """In parts no larger than the replicas' micro-batches, so that it fits wherever training does."""
        train = self.config.train
        replicas = self.engine.mesh.replicas
        size = max(int(train.batch_tokens / self.config.layout.micro_batches / sentences.mean_length), replicas)
        if not self.engine.kernels.on_device:
            size = min(size, HOST_SENTENCES * replicas)
        sources = list(sentences.sources.values())
        translations: list[str] = []
        for start in checking(range(0, len(sources), size), check):
            texts = translate_lines(
                engine=self.engine,
                vocabulary=self.vocabulary,
                lines=sources[start : start + size],
                beam=train.eval_beam,
                console=self.console,
                target_prefix=sentences.target_prefix,
            )
            translations += [text.removeprefix(sentences.target_prefix.strip()).strip() for text in texts]
        return dict(zip(sentences.sources, translations, strict=True))

    def loss(self, corpus: Corpus, check: Check) -> float:
        data = self.config.data
        batches = validation(corpus, data.window, self.config.train.batch_tokens, data.isolate_documents)
        loss, _ = self.engine.mean_loss(checking(batches, check), self.config.layout.micro_batches)
        return loss

    def validate(self, step: int, check: Check) -> Record:
        """Collective. `valid_loss`, `valid_bleu` and `samples` are those of the first corpus that is validated."""
        valid: dict[str, Record] = {}
        for name, corpus in self.corpora.items():
            valid[name] = {"loss": self.loss(corpus, check), "bleu": None}
        record: Record = {"step": step, "valid_loss": next(iter(valid.values()))["loss"], "valid_bleu": None}
        for name, sentences in self.bleu_sets.items():
            translations = self.translate(sentences, check)
            valid[name] |= {
                "bleu": sentences.bleu(translations, sentences.even),
                "sentences": len(sentences.even),
                "of": sentences.total,
                "tokenizer": sentences.tokenizer,
            }
            if sentences.first:
                record["valid_bleu"] = sentences.bleu(translations, sentences.first)
                record["samples"] = [
                    {
                        "source": sentences.sources[n],
                        "translation": translations[n],
                        "reference": sentences.references[n],
                    }
                    for n in sentences.first[:SAMPLES]
                ]
        record["valid"] = valid
        record["mean_loss"] = statistics.fmean(scores["loss"] for scores in valid.values())
        record["mean_bleu"] = statistics.fmean(scores["bleu"] for scores in valid.values()) if self.bleu_sets else None
        self.show(record)
        return record

    def show(self, record: Record) -> None:
        def scores(loss: float, bleu: float | None) -> str:
            return f"loss {loss:.3f}" + ("" if bleu is None else f", BLEU {bleu:.1f}")

        say = self.console.say
        line = f"step {record['step']}: validation {scores(record['valid_loss'], record['valid_bleu'])}"
        first = next(iter(self.bleu_sets.values()), None)
        if first and first.first != first.even:
            line += f" on the first {len(first.first):,} sentences"
        if len(self.corpora) > 1:
            line += f" ({next(iter(self.corpora))})"
        say(line)
        if len(self.corpora) > 1 or (first and first.first != first.even):
            for name, own in record["valid"].items():
                label = f" on {self.bleu_sets[name].label()}" if self.bleu_sets else ""
                say(f"  {name}: {scores(own['loss'], own['bleu'])}{label}")
        if len(self.corpora) > 1:
            say(f"  mean: {scores(record['mean_loss'], record['mean_bleu'])}")
        for sample in record.get("samples", []):
            say(f"    {sample['source']}\n  → {sample['translation']}")
