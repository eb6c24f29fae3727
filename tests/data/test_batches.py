import itertools
import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.data.batches import Batches, validation, windows
from mpitrain.data.shuffle import shuffled
from mpitrain.errors import InputError
from mpitrain.system.hashing import stable_keys
from tests.data.files import EVERY_CHARACTER, aligned, prepared, write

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
        ([pairs], [1, 1], "one positive weight"),
        ([pairs, pairs], [1, 0], "one positive weight"),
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
    assert [pair for batch in validation(corpus, 0, budget) for pair in decoded(batch)] == pairs
    path, tokens = write(tmp_path / "text", TEXT), [0, *EVERY_CHARACTER.encode([TEXT])[0], 0]
    corpus = prepared(solo, tmp_path, text=path, valid_text=path)
    for found in (list(validation(corpus, 8, budget)), list(windows(tokens, 8, budget))):
        assert np.concatenate([batch.inputs for batch in found]).tolist() == tokens[:-1]
        assert np.concatenate([batch.labels for batch in found]).tolist() == tokens[1:]
        assert np.concatenate([np.diff(batch.target_offsets) for batch in found]).tolist() == [8] * 11 + [7]
    assert list(validation(prepared(solo, tmp_path, text=path), 8, budget)) == []
