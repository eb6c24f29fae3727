"""What each step read, over branches whose corpora come and go."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mpitrain
from mpitrain.data.batches import Batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.synthetic import generate
from mpitrain.resolve.batch_of_step import examples_of
from tests import commands, tiny
from tests.training import runs


@pytest.fixture(scope="module")
def three(solo, corpora, tmp_path_factory):
    """Corpora of pairs whose sources all differ, and the number of each source's corpus and line."""
    folder = tmp_path_factory.mktemp("three")
    pairs = list(dict(generate(60, seed=11)).items())
    parts = [pairs[:7], pairs[7:18], pairs[18:23]]
    paths = []
    for number, part in enumerate(parts):
        source, target = tiny.write_pairs(folder, str(number), part)
        paths.append(
            mpitrain.prepare(folder / f"{number}.h5", comm=solo, source=source, target=target, vocab=corpora.pairs)
        )
    return paths, {source: (n, line) for n, part in enumerate(parts) for line, (source, _) in enumerate(part, 1)}


STAGES = st.tuples(
    st.lists(st.integers(0, 2), min_size=1, max_size=3, unique=True),
    st.lists(st.integers(0, 3), min_size=2, max_size=2),
    st.integers(20, 200),
)


@settings(max_examples=6)
@given(st.lists(STAGES, min_size=3, max_size=4))
def test_over_branches_no_example_is_repeated_or_missed_and_each_is_named(
    solo, corpora, three, tmp_path_factory, stages
):
    paths, origins = three
    vocabulary = Corpus(corpora.pairs).vocabulary
    read = {}

    def noting(self, position, *others):
        shard = take_shard(self, position, *others)
        sources = [np.split(part.source, part.source_offsets[1:-1]) for part in shard.micro_batches if len(part)]
        read[str(position)] = vocabulary.decode([one.tolist() for part in sources for one in part])
        return shard

    take_shard = Batches.take_shard
    run = None
    sources = []
    for stage, (chosen, weights, budget) in enumerate(stages, 1):
        read.clear()
        more = {"data.weights": [1, *weights][: len(chosen)]} | ({"train.branch": str(run)} if run else {})
        data = [paths[number] for number in chosen]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Batches, "take_shard", noting)
            out = tmp_path_factory.mktemp("stage")
            run = runs.train(solo, data, out, more=more, steps=3 * stage, batch_tokens=budget)
        sources += list(read.values())[:3]

    for step, expected in enumerate(sources, 1):
        examples = list(examples_of(run, step))
        assert [example["source"] for example in examples] == expected
        for example in examples:
            number, line = origins[example["source"]]
            assert example["corpus"] == str(paths[number])
            assert example["documents"] == [{"file": str(paths[number].with_suffix(".en")), "record": line}]
    seen = [origins[source] for batch in sources for source in batch]
    for number, size in Counter(number for number, _ in origins.values()).items():
        lines = [line for corpus, line in seen if corpus == number]
        epochs = [lines[first : first + size] for first in range(0, len(lines), size)]
        assert all(len(set(epoch)) == len(epoch) for epoch in epochs)


def test_a_late_step_of_packed_text_names_every_document_in_it(solo, tmp_path, monkeypatch):
    monkeypatch.setattr("mpitrain.training.step.STEPS_BETWEEN_POSITIONS", 4)
    letters = "abcdefghij"
    documents = [json.dumps({"text": letter * (3 + number)}) for number, letter in enumerate(letters)]
    (tmp_path / "train.jsonl").write_text("\n".join(documents))
    (tmp_path / "valid.jsonl").write_text(json.dumps({"text": "abcabc"}))
    files = {"text": tmp_path / "train.jsonl", "valid_text": tmp_path / "valid.jsonl"}
    corpus = mpitrain.prepare(tmp_path / "text.h5", comm=solo, vocab_type="char", **files)
    run = runs.train(solo, corpus, tmp_path / "run", family="gpt2", steps=9, batch_tokens=34, eval_every=9)
    epoch = [
        json.loads(line) for step in (7, 8, 9) for line in commands.run("inspect", run, "--batch", step).splitlines()
    ]
    assert len(epoch) == 5 and set("".join(example["text"] for example in epoch)) >= set(letters)
    for example in epoch:
        named = {letters[document["record"] - 1] for document in example["documents"]}
        shown = set(example["text"]) & set(letters)
        assert shown <= named and len(named - shown) <= 1  # It may begin with a document's end token.
    (scores,) = tiny.records(run, "valid")[0]["valid"].values()
    assert scores["bits_per_byte"] == pytest.approx(scores["loss"] * 7 / 6 / np.log(2))
