import itertools
import json
import threading
import zlib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.config import Config, changed
from mpitrain.data.batches import Batches, training_batches, validation, windows
from mpitrain.data.corpus import Corpus
from mpitrain.data.shuffle import shuffled
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from mpitrain.storage.reader import StoredFile
from mpitrain.system.hashing import stable_keys
from tests.data.files import EVERY_CHARACTER, aligned, prepared, write
from tests.launch import ROOT
from tests.parallel.steps import Steps

TEXT = "".join(map(chr, range(33, 127)))


def numbered(solo, folder, count, stem="a"):
    pairs = [(f"{stem}{number}", f"{number}" + "x" * (number % 9)) for number in range(count)]
    files = aligned(folder, pairs, stem)
    valid = {f"valid_{side}": path for side, path in files.items()}
    return pairs, prepared(solo, folder, f"{stem}.h5", **files, **valid)


def decoded(batch):
    """Checks the marks on the way."""
    found = []
    for one in (batch.cut(index, index + 1) for index in range(len(batch))):
        assert one.source[-1] == one.labels[-1] == one.inputs[0] == 0
        assert one.inputs[1:].tolist() == one.labels[:-1].tolist()
        found.append(tuple(EVERY_CHARACTER.decode([one.source, one.labels])))
    assert (batch.source.dtype, batch.inputs.dtype, batch.labels.dtype) == (np.int32,) * 3
    return found


def whole_of(unread):
    return unread.cut(0, len(unread))


def epoch(batches, position, budget):
    number, found = position[0][0], []
    while position[0][0] == number:
        batch, position = batches.take(json.loads(json.dumps(position)), budget)
        found.append(batch)
    return found, position


@given(st.integers(1, 3000), st.integers())
def test_the_shuffle_is_a_permutation(count, seed):
    assert sorted(shuffled(np.arange(count), count, stable_keys(seed))) == list(range(count))


def test_the_shuffle_is_global_and_never_changes():
    first = shuffled(np.arange(10_000), 5 * 10**9, stable_keys(1))
    assert np.bincount(first // (5 * 10**8)) == pytest.approx(1000, rel=0.12)
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.03
    assert shuffled(np.arange(10), 10, stable_keys(1)).tolist() == [8, 7, 0, 4, 3, 1, 9, 6, 5, 2]


@pytest.mark.parametrize("count", [1, 7, 101])
def test_an_epoch_has_each_example_once_in_full_batches(solo, tmp_path, count):
    pairs, corpus = numbered(solo, tmp_path, count)
    batches, orders = Batches([corpus], [1], seed=1, context=0), []
    for budget in (1, 30, 10**6):
        found, position = epoch(batches, batches.first, budget)
        orders.append([pair for batch in found for pair in decoded(batch)])
        assert position == [[1, 0]]
        assert all(len(batch.labels) <= budget or len(batch) == 1 for batch in found)
        assert all(len(one.labels) + after.target_offsets[1] > budget for one, after in itertools.pairwise(found))
    assert orders[0] == orders[1] == orders[2]
    assert sorted(orders[0]) == sorted(pairs)
    assert batches.epochs(position) == 1
    if count > 100:
        other_seed = Batches([corpus], [1], seed=2, context=0).take(batches.first, 10**6)[0]
        assert decoded(batches.take(position, 10**6)[0]) != orders[0] != decoded(other_seed)


def test_corpora_mix_by_weight_whatever_the_budget(solo, tmp_path):
    (small, first), (large, second) = numbered(solo, tmp_path, 10), numbered(solo, tmp_path, 100, "b")
    batches, streams = Batches([first, second], [3, 1], seed=1, context=0), []
    for budget in (25, 700):
        position, stream = batches.first, []
        while len(stream) < 420:
            batch, position = batches.take(position, budget)
            stream += decoded(batch)
        streams.append(stream[:420])
    assert streams[0] == streams[1]
    assert sum(pair in small for pair in stream[:40]) == pytest.approx(30, abs=2)
    assert sorted([pair for pair in stream if pair in large][:100]) == sorted(large)
    assert set(Counter([pair for pair in stream if pair in small][:300]).values()) == {30}


def test_corpora_that_cannot_mix_are_refused(solo, tmp_path):
    pairs, path = numbered(solo, tmp_path, 3)[1], write(tmp_path / "text", TEXT)
    text, other = (
        prepared(solo, tmp_path, text=path),
        prepared(solo, tmp_path, "o.h5", text=path, vocab_type="char"),
    )
    for corpora, weights, cause in [
        ([pairs, text], [1, 1], "cannot mix"),
        ([text, other], [1, 1], "different vocabularies.*--vocab"),
        ([pairs], [1, 1], "a weight for each of 1"),
        ([pairs, pairs], [0, 0], "one positive"),
    ]:
        with pytest.raises(InputError, match=cause):
            Batches(corpora, weights, seed=1, context=8)


@pytest.mark.parametrize("context", [1, 5, 8, 200])
def test_windows_cover_the_text_and_shift_with_the_epoch(solo, tmp_path, context):
    corpus = prepared(solo, tmp_path, text=write(tmp_path / "text", TEXT))
    ring = [*EVERY_CHARACTER.encode([TEXT])[0], 0]
    following = dict(zip(ring, np.roll(ring, -1), strict=True))
    batches, starts = Batches([corpus], [1], seed=1, context=context), set()
    position = batches.first
    for _ in range(4):
        found, position = epoch(batches, position, 20)
        for batch in found:
            assert set(np.diff(batch.target_offsets)) == {min(context, len(ring))}
            assert batch.labels.tolist() == [following[token] for token in batch.inputs]
            assert not len(batch.source) and not batch.source_offsets.any()
        labels = np.concatenate([batch.labels for batch in found])
        assert set(labels) == set(ring) and len(labels) < len(ring) + context
        starts.add(frozenset(token for batch in found for token in batch.inputs[::context]))
    assert len(starts) > 1 or context == 1


@pytest.mark.parametrize("budget", [1, 20, 10**6])
def test_validation_has_each_token_once_in_order(solo, tmp_path, budget):
    pairs, corpus = numbered(solo, tmp_path, 30)
    assert [pair for batch in validation(corpus, 0, budget) for pair in decoded(whole_of(batch))] == pairs
    path, tokens = write(tmp_path / "text", TEXT), [0, *EVERY_CHARACTER.encode([TEXT])[0], 0]
    corpus = prepared(solo, tmp_path, text=path, valid_text=path)
    for found in ([whole_of(batch) for batch in validation(corpus, 8, budget)], list(windows(tokens, 8, budget))):
        assert np.concatenate([batch.inputs for batch in found]).tolist() == tokens[:-1]
        assert np.concatenate([batch.labels for batch in found]).tolist() == tokens[1:]
        assert np.concatenate([np.diff(batch.target_offsets) for batch in found]).tolist() == [8] * 11 + [7]
    assert list(validation(prepared(solo, tmp_path, text=path), 8, budget)) == []


def configured(corpora, **data):
    return training_batches(corpora, changed(Config(), {f"data.{key}": value for key, value in data.items()}))


def on_replicas(count, function):
    """Calls `function(replicas)` on that many threads, which stand in for ranks."""
    barrier, offered = threading.Barrier(count, timeout=60), [None] * count

    def run(rank):
        def all_gather(out, own):
            offered[rank] = own
            barrier.wait()
            out[:] = offered
            barrier.wait()

        return function(SimpleNamespace(rank=rank, size=count, all_gather=all_gather))

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


def rows_of(batches):
    """Every source and target row with its global token index, and each sequence's lengths."""
    sources = [(batch.first_source_index + row, token) for batch in batches for row, token in enumerate(batch.source)]
    targets = [
        (batch.first_target_index + row, *tokens)
        for batch in batches
        for row, tokens in enumerate(zip(batch.inputs, batch.labels, strict=True))
    ]
    lengths = [pair for batch in batches for pair in np.diff([batch.source_offsets, batch.target_offsets]).T.tolist()]
    return sources, targets, lengths


@pytest.fixture(scope="module")
def kinds(solo, corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    small, large = numbered(solo, folder, 10)[1], numbered(solo, folder, 500, "b")[1]
    documents = [write(folder / f"{number}.txt", TEXT[number : 4 * number]) for number in range(1, 20)]
    text = prepared(solo, folder, text=documents)
    subwords = Corpus(corpora.pairs)
    words = prepared(solo, folder, "words.h5", text=corpora.pairs.with_name("train.en"), vocab=subwords.vocabulary)
    return {
        "pairs": configured([large]),
        "mixed": configured([small, large], weights=[1, 3]),
        "text": configured([text], window=7),
        "isolated": configured([text], window=30, isolate_documents=True),
        "chat": configured([Corpus(ROOT / "tests/formats/corpus-v2.h5")]),
        "sampled pairs": configured([subwords], subword_dropout=0.3),
        "sampled text": configured([words], window=9, subword_dropout=0.3),
    }


@given(st.data(), st.integers(1, 9), st.integers(1, 3), st.integers(1, 400), st.integers(0, 10**4))
def test_the_replicas_shards_make_up_the_batch(kinds, data, replicas, micro_batches, budget, taken):
    batches = kinds[data.draw(st.sampled_from(list(kinds)))]
    position = [list(divmod(taken, source.count)) for source in batches.sources]
    whole, after = batches.take(position, budget)
    shards = on_replicas(replicas, lambda group: batches.take_shard(position, budget, micro_batches, group))
    assert rows_of([part for shard in shards for part in shard.micro_batches]) == rows_of([whole])
    assert all((len(parts), rows[-1], end) == (micro_batches, whole.tokens, after) for parts, rows, end, _ in shards)
    assert batches.advance(position, budget)[0] == after


@pytest.mark.parametrize(("kind", "checksum"), [("pairs", 2284325208), ("mixed", 2707192966), ("text", 2985768144)])
def test_batches_are_those_of_the_first_release(kinds, kind, checksum):
    position, found = kinds[kind].first, 0
    for budget in [1, 50, 700, 3000] * 3:
        batch, position = kinds[kind].take(position, budget)
        for array in (batch.source, batch.source_offsets, batch.inputs, batch.labels, batch.target_offsets):
            found = zlib.crc32(array.tobytes(), found)
    assert found == checksum


@pytest.mark.parametrize("kind", ["pairs", "mixed", "text"])
def test_what_a_replica_reads_does_not_grow_with_the_job(kinds, monkeypatch, kind):
    batches, gather, own = kinds[kind], StoredFile.gather, threading.local()

    def counted(file, name, starts, lengths):
        own.counts[name] += len(starts)
        return gather(file, name, starts, lengths)

    def examples_read(group):
        own.counts = Counter()
        shard = batches.take_shard(batches.first, 21 * group.size, 1, group)
        assert own.counts["train/tokens"] <= len(shard.micro_batches[0]) + 1  # the text may wrap round
        return own.counts.total()

    monkeypatch.setattr(StoredFile, "gather", counted)
    assert max(on_replicas(32, examples_read)) <= 1.5 * max(on_replicas(4, examples_read))


def test_temperature_evens_out_the_shares(solo, tmp_path):
    corpora = [numbered(solo, tmp_path, 4)[1], numbered(solo, tmp_path, 64, "b")[1]]
    assert configured(corpora).shares == pytest.approx([1 / 17, 16 / 17])
    assert configured(corpora, temperature=4).shares == pytest.approx([1 / 3, 2 / 3])
    assert configured(corpora, temperature=2, weights=[9, 1]).shares == pytest.approx([3 / 4, 1 / 4])


def test_a_batch_of_conversations_counts_and_trains_only_the_marked_tokens():
    corpus = Corpus(ROOT / "tests/formats/corpus-v2.h5")
    tokens, trained, offsets = (corpus.file.read(f"train/{name}") for name in ("tokens", "trained", "offsets"))
    labels = np.where(trained, tokens.astype(int), -1)
    expected = [(tokens[a : b - 1].tolist(), labels[a + 1 : b].tolist()) for a, b in itertools.pairwise(offsets)]
    batches, budget = configured([corpus]), int(trained.sum())
    whole, position = batches.take(batches.first, budget)
    found = [whole.cut(index, index + 1) for index in range(len(whole))]
    assert sorted((one.inputs.tolist(), one.labels.tolist()) for one in found) == sorted(expected)
    assert (whole.tokens, batches.epochs(position)) == (budget, 1)
    assert batches.lengths().loss_share == pytest.approx(budget / (len(tokens) - len(whole)))
    assert len(batches.take(batches.first, budget - 1)[0]) == len(whole) - 1
    with pytest.raises(InputError, match="holds conversations"):
        configured([corpus], subword_dropout=0.1)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_an_isolated_document_s_loss_does_not_depend_on_its_neighbours(solo, tmp_path, family):
    def summed_loss(run, documents, isolate):
        paths = [write(tmp_path / f"{number}.txt", text) for number, text in enumerate(documents)]
        corpus = prepared(solo, tmp_path, text=paths, valid_text=paths, vocab=Vocabulary.from_characters("abcdef"))
        mean, tokens = run.engine.mean_loss(validation(corpus, 64, 64, isolate), 2)
        return mean * tokens

    documents = ["abc", "fedcba", "ddeef"]
    with Steps(solo, family) as run:
        alone = sum(summed_loss(run, [text], isolate=False) for text in documents)
        assert summed_loss(run, documents, isolate=True) == pytest.approx(alone, rel=1e-12)
        assert summed_loss(run, documents, isolate=False) != pytest.approx(alone, rel=1e-6)


def test_training_isolates_each_document(kinds):
    batch, _ = kinds["isolated"].take([[0, 0]], 300)
    assert len(batch) > 10 and batch.tokens == 300
    assert set(np.flatnonzero(batch.inputs == 0)) | set(range(0, 301, 30)) == set(batch.target_offsets)


@pytest.mark.parametrize("kind", ["sampled pairs", "sampled text"])
def test_subword_dropout_splits_tokens_and_keeps_the_text(kinds, corpora, kind):
    batches, decode = kinds[kind], Corpus(corpora.pairs).vocabulary.decode
    stored, (sampled, _) = batches.sample(200), batches.take(batches.first, 200)
    assert len(sampled) == len(stored) and sampled.labels.tolist() != stored.labels.tolist()
    for before, after in ((stored.cut(n, n + 1), sampled.cut(n, n + 1)) for n in range(len(stored))):
        assert after.inputs.tolist() == [before.inputs[0], *after.labels[:-1]]
        assert decode([after.source]) == decode([before.source])
        was, now = decode([before.labels, after.labels])
        assert now == was if kind == "sampled pairs" else was.startswith(now) and len(after.labels) == 9
