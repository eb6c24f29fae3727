"""Validation loss and BLEU on each corpus. It changes nothing that training depends on."""

from __future__ import annotations

import math
import statistics
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

from mpitrain.console import Console
from mpitrain.data.batches import UnreadBatch, validation
from mpitrain.data.corpus import Corpus
from mpitrain.decode.scores import bleu_metric, doubts, tokenizer_for
from mpitrain.decode.translator import translate_lines
from mpitrain.parallel.engine import Engine
from mpitrain.resolve.setup import Setup
from mpitrain.run.records import Record
from mpitrain.training.rollouts import Rollouts

SAMPLES = 3
HOST_SENTENCES = 256
"""What a replica translates between two chances to stop."""
SHOWN = {"loss": "loss {:.3f}", "accuracy": "accuracy {:.1%}", "reward": "reward {:.3f}", "bleu": "BLEU {:.1f}"}
"""The scores that a record also has as `valid_NAME`, of the first corpus, and as `mean_NAME`."""
Check = Callable[[], None]
"""Is called between parts of the work, and may raise to abandon it."""


def even_sample(total: int, most: int) -> list[int]:
    """Spread over the whole set, which is often sorted by domain, language or length."""
    count = min(total, most)
    return [index * total // count for index in range(count)]


class BleuSet:
    """The sentences of one corpus that are translated."""

    def __init__(self, corpus: Corpus, most: int, tokenizer: str) -> None:
        sources, references = corpus.valid_texts()
        self.total = len(sources)
        sample = even_sample(self.total, most)
        self.sources = [sources[number] for number in sample]
        self.references = [references[number] for number in sample]
        self.tokenizer = tokenizer or tokenizer_for(self.references)
        bleu_metric(self.tokenizer)  # One that is missing is refused now, and not at the first validation.
        self.direction = corpus.direction
        self.mean_length = corpus.token_count("valid") / 2 / self.total

    def scores(self, translations: list[str]) -> Record:
        bleu = bleu_metric(self.tokenizer).corpus_score(translations, [self.references]).score
        return {"bleu": bleu, "sentences": len(self.sources), "of": self.total, "tokenizer": self.tokenizer}

    def samples(self, translations: list[str]) -> list[Record]:
        rows = zip(self.sources[:SAMPLES], translations, self.references, strict=False)
        return [dict(zip(("source", "translation", "reference"), row, strict=True)) for row in rows]

    def label(self) -> str:
        if len(self.sources) == self.total:
            return f"all {self.total:,} sentences"
        return f"an even sample of {len(self.sources):,} of {self.total:,} sentences"


class Validator:
    """Making one is collective."""

    def __init__(self, engine: Engine, setup: Setup, console: Console, rollouts: Rollouts | None = None) -> None:
        self.rollouts = rollouts
        self.engine = engine
        self.config = setup.config
        self.console = console
        self.vocabulary = setup.vocabulary
        self.window = setup.spec.window
        self.corpora = setup.validated_corpora() if setup.config.train.eval_every else {}
        self.bleu_sets = engine.comm.ask_root(self.read_bleu_sets)

    @cached_property
    def sizes(self) -> dict[str, int]:
        """Collective. The bytes of each validation set."""
        return self.engine.comm.ask_root(lambda: {name: corpus.valid_bytes for name, corpus in self.corpora.items()})

    def read_bleu_sets(self) -> dict[str, BleuSet]:
        train = self.config.train
        return {
            name: BleuSet(corpus, train.eval_sentences, train.bleu_tokenizer)
            for name, corpus in self.corpora.items()
            if corpus.traits.translates and train.eval_sentences and not train.samples
        }

    def announce(self) -> None:
        for name, sentences in self.bleu_sets.items():
            self.console.say(
                f"Validation BLEU of {name}: {sentences.label()}, beam {self.config.train.eval_beam}, "
                f"tokenizer {sentences.tokenizer}."
            )
            for doubt in doubts(sentences.tokenizer, sentences.references):
                self.console.warn(f"{name}: {doubt.replace('--tokenize ', '--set train.bleu_tokenizer=')}")

    def translate(self, sentences: BleuSet, check: Check) -> list[str]:
        """In parts no larger than the replicas' micro-batches, so that it fits wherever training does."""
        train = self.config.train
        replicas = self.engine.mesh.replicas
        size = max(int(train.batch_tokens / self.config.layout.micro_batches / sentences.mean_length), replicas)
        if not self.engine.kernels.on_device:
            size = min(size, HOST_SENTENCES * replicas)
        # The bits of a sentence's logits depend on its batch, so under --bitwise no layout may choose that.
        piece = min(math.ceil(self.engine.piece_tokens / sentences.mean_length), HOST_SENTENCES)
        size = piece * replicas or size
        translations: list[str] = []
        with self.console.progress("validation sentence", len(sentences.sources)) as advance:
            for start in range(0, len(sentences.sources), size):
                check()
                translations += translate_lines(
                    engine=self.engine,
                    vocabulary=self.vocabulary,
                    window=self.window,
                    direction=sentences.direction,
                    lines=sentences.sources[start : start + size],
                    beam=train.eval_beam,
                    console=self.console,
                    piece=piece,
                )
                advance(len(translations))
        return translations

    def batches(self, corpus: Corpus, check: Check) -> Iterator[UnreadBatch]:
        data = self.config.data
        batches = list(validation(corpus, data.window, self.config.train.batch_tokens, data.isolate_documents))
        with self.console.progress("validation batch", len(batches)) as advance:
            for done, batch in enumerate(batches, 1):
                check()
                yield batch
                advance(done)

    def losses(self, name: str, corpus: Corpus, check: Check) -> Record:
        if self.rollouts:
            numbers = even_sample(corpus.count("valid"), self.config.train.eval_sentences)
            return self.rollouts.validate(corpus, numbers, check)
        batches, micro_batches = self.batches(corpus, check), self.config.layout.micro_batches
        if self.engine.loss.validated:
            return self.engine.mean_metrics(batches, micro_batches)
        loss, tokens = self.engine.mean_loss(batches, micro_batches)
        return {"loss": loss, "bits_per_byte": loss * tokens / math.log(2) / max(self.sizes[name], 1)}

    def validate(self, step: int, check: Check) -> Record:
        """Collective. `valid_loss`, `valid_bleu` and `samples` are those of the first corpus that is validated."""
        record: Record = {"step": step}
        valid = {name: self.losses(name, corpus, check) | {"bleu": None} for name, corpus in self.corpora.items()}
        for name, sentences in self.bleu_sets.items():
            translations = self.translate(sentences, check)
            valid[name] |= sentences.scores(translations)
            record.setdefault("samples", sentences.samples(translations))
        for scores in valid.values():
            if "samples" in scores:
                record.setdefault("samples", scores.pop("samples"))
        first = next(iter(valid.values()))
        taken = [score for score in SHOWN if score in first]
        record |= {f"valid_{score}": first[score] for score in taken} | {"valid": valid}
        for score in taken:
            values: list[Any] = [scores[score] for scores in valid.values()]
            record[f"mean_{score}"] = None if None in values else statistics.fmean(values)
        self.show(record)
        return record

    def show(self, record: Record) -> None:
        def scores(own: Record, prefix: str = "") -> str:
            values = {form: own.get(prefix + score) for score, form in SHOWN.items()}
            return ", ".join(form.format(value) for form, value in values.items() if value is not None)

        lines = [f"step {record['step']}: validation {scores(record, 'mean_')}"]
        if len(self.corpora) > 1:
            lines += [f"  {name}: {scores(own)}" for name, own in record["valid"].items()]
        for sample in record.get("samples", []):
            lines += [f"    {sample['source']}", f"  → {sample['translation']}"]
        self.console.say(*lines)
