"""BLEU, chrF, TER and paired significance, as the `sacrebleu` command computes them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mpitrain.console import Console
from mpitrain.errors import InputError

TOKENIZERS = ("13a", "none", "intl", "char", "zh", "ja-mecab", "ko-mecab")
"""sacreBLEU's others download a model, which a compute node cannot."""
HAN = re.compile("[\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff]")
OTHER_UNSPACED = re.compile("[\u3040-\u30ff\u0e00-\u109f\u1780-\u17ff]")
"""Kana, Thai, Lao, Tibetan, Myanmar and Khmer, which like Han put no spaces between words."""
TITLES = {"bleu": "BLEU", "chrf": "chrF", "chrf++": "chrF++", "ter": "TER"}
DEFAULT_METRICS = ("bleu", "chrf")
References = Sequence[Sequence[str]]
"""One list of lines for each reference translation."""


def tokenizer_for(references: Iterable[str]) -> str:
    """The tokenizer that suits the script: `13a` would take a sentence without spaces for one word.

    Japanese gets `char`, not `ja-mecab`, so that a score does not depend on what is installed.
    """
    text = "".join(references)
    han = len(HAN.findall(text))
    other = len(OTHER_UNSPACED.findall(text))
    if han + other <= 0.3 * sum(map(str.isalpha, text)):
        return "13a"
    return "zh" if other < 0.1 * han else "char"


def bleu_metric(tokenize: str = "13a") -> Any:
    from sacrebleu.metrics import BLEU

    if tokenize not in TOKENIZERS:
        raise InputError(f"there is no tokenizer {tokenize!r}; choose from {', '.join(TOKENIZERS)}")
    try:
        return BLEU(tokenize=tokenize, force=True)  # `doubts` warns of tokenized text, on one rank only
    except RuntimeError as error:  # the Japanese and Korean ones need an extra of sacreBLEU's
        raise InputError(" ".join(str(error).split())) from None


def doubts(tokenize: str, references: Sequence[str]) -> list[str]:
    """Why a BLEU on these references may mislead."""
    found = []
    suitable = tokenizer_for(references)
    if suitable != "13a" and tokenize in ("13a", "intl"):
        found.append(
            f"The references have no spaces between words, so the tokenizer {tokenize} takes whole phrases for words. "
            f"--tokenize {suitable} suits them."
        )
    tokenized = sum(line.endswith(" .") for line in references)
    if tokenize != "none" and tokenized >= min(100, len(references) / 2):
        found.append(
            f"{tokenized:,} of {len(references):,} references end in a tokenized period (' .'). BLEU on tokenized text "
            "cannot be compared with published sacreBLEU scores: detokenize it, or give --tokenize none."
        )
    return found


class Metric:
    """Made before translating, so that a fault in the references or the tokenizer costs no work."""

    def __init__(
        self, sources: int, references: References, tokenize: str | None, console: Console, names: Sequence[str] = ()
    ) -> None:
        from sacrebleu.metrics import CHRF, TER

        for lines in references or [[]]:
            if len(lines) != sources or not sources:
                raise InputError(f"there are {sources:,} source lines and {len(lines):,} references")
        if unknown := [name for name in names if name not in TITLES]:
            raise InputError(f"there is no metric {unknown[0]!r}; choose from {', '.join(TITLES)}")
        self.references = references
        suitable = tokenizer_for(references[0])
        unspaced = suitable != "13a"
        known = {
            "bleu": bleu_metric(tokenize or suitable),
            "chrf": CHRF(),
            "chrf++": CHRF(word_order=2),
            "ter": TER(normalized=unspaced, asian_support=unspaced),
        }
        self.metrics = {name: known[name] for name in TITLES if name in (names or DEFAULT_METRICS)}
        if "bleu" not in self.metrics:
            return
        if unspaced and not tokenize:
            console.say(f"The references have no spaces between words, so BLEU uses {suitable}.")
        for doubt in doubts(tokenize or suitable, references[0]):
            console.say(doubt)

    def score(self, translations: Sequence[str]) -> dict[str, Any]:
        """The signature is the first metric's."""
        scores = {name: each.corpus_score(translations, self.references).score for name, each in self.metrics.items()}
        return scores | {"signature": str(next(iter(self.metrics.values())).get_signature())}

    def compare(self, translations: Sequence[str], baseline: Sequence[str]) -> dict[str, Any]:
        """The baseline's scores, and the p-values of the differences by paired bootstrap resampling (Koehn 2004)."""
        from sacrebleu.significance import PairedTest

        systems = [("baseline", baseline), ("system", translations)]
        results: Any = PairedTest(systems, self.metrics, self.references, test_type="bs")()[1]
        del results["System"]
        found: dict[str, Any] = {}
        for name, (theirs, ours) in zip(self.metrics, results.values(), strict=True):
            # sacreBLEU counts the resamples that differ by more than the systems do, and 0 is never more than 0.
            p_value = 1.0 if ours.score == theirs.score else ours.p_value
            found |= {f"against_{name}": theirs.score, p_value_key(name): p_value}
        return found

    def summary(self, result: Mapping[str, Any]) -> str:
        """Of what `score` gave, and perhaps `compare`."""
        text = ", ".join(f"{TITLES[name]} {result[name]:.2f}" for name in self.metrics) + f" ({result['signature']})"
        if "against" not in result:
            return text
        theirs = (
            f"{TITLES[name]} {result[f'against_{name}']:.2f} (p = {result[p_value_key(name)]:.4f})"
            for name in self.metrics
        )
        return f"{text}\nagainst {result['against']}: {', '.join(theirs)}, by paired bootstrap"


def p_value_key(metric: str) -> str:
    return "p_value" if metric == "bleu" else f"{metric}_p_value"
