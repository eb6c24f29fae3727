"""Small inputs for the tests of this package."""

from mpitrain.data import synthetic
from mpitrain.data.corpus import Corpus
from mpitrain.data.prepare import prepare
from mpitrain.data.vocabulary import Vocabulary

PAIRS = [
    ("Hello, my friend.", "Hallo, mein Freund."),
    ('"Stop", she said; he stopped.', "„Halt“, sagte sie; er hielt an."),
    ("Fish & chips cost < 5 €", "Fisch & Pommes kosten < 5 €"),
    ("Greetings 🙂", "Grüße 🙂"),
]
EVERY_CHARACTER = Vocabulary.from_characters(
    [*map(chr, range(1, 0x100)), *"\u2028", *"".join(side for pair in PAIRS for side in pair)]
)
"""Takes no time to make, and shows exactly what was read."""


def lines(rows, end="\n"):
    return "".join(f"{row}{end}" for row in rows)


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def aligned(folder, pairs, stem="train"):
    return {
        side: write(folder / f"{stem}.{side}", lines(pair[index] for pair in pairs))
        for index, side in enumerate(["source", "target"])
    }


def made_up(folder, count):
    return aligned(folder, synthetic.generate(count, seed=1))


def prepared(comm, folder, name="corpus.h5", **options):
    if not {"vocab", "vocab_size", "vocab_type"} & set(options):
        options["vocab"] = EVERY_CHARACTER
    return Corpus(prepare(comm, folder / name, **{"overwrite": True} | options))


def examples(corpus, split="train"):
    return [tuple(example.values()) for example in corpus.decoded(split)]
