"""A `prepare` that is stopped or killed goes on from its finished blocks."""

import contextlib
import gzip
import json
import os
import signal
import tracemalloc

import pytest

from mpitrain.console import Console
from mpitrain.data import synthetic
from mpitrain.data.prepare import build, encoding, learning, line_index, pool
from mpitrain.data.prepare.workspace import workspace
from mpitrain.errors import InputError, StoppedEarly
from tests.data.files import aligned, lines, prepared, write


class Killed(BaseException):
    pass


def interrupt(monkeypatch, happenings):
    """Gives the list of the blocks that this rank encodes. Each happening comes at its block's number in that list."""
    encoded = []
    encode = encoding.PairEncoder.encode

    def counted(encoder, records, split):
        encoded.append(records.block.first)
        happenings.get(len(encoded), lambda: None)()
        return encode(encoder, records, split)

    monkeypatch.setattr(line_index, "BLOCK", 128)
    monkeypatch.setattr(encoding.PairEncoder, "encode", counted)
    return encoded


def warn():
    signal.raise_signal(signal.SIGUSR1)


def stop_soon(monkeypatch):
    """The signal stays held while `prepare` runs, and is taken when that ends."""
    return interrupt(monkeypatch, dict.fromkeys([1, pool.ROUND + 1, 2 * pool.ROUND + 1], warn))


def test_it_goes_on_on_other_ranks_and_repeats_no_work(comm, solo, common_path, tmp_path, monkeypatch):
    pairs = synthetic.generate(150 * comm.size + 100, seed=1)
    files = comm.on_root(lambda: aligned(common_path, pairs + pairs[::9]))
    packed = comm.on_root(lambda: write(common_path / "de.gz", gzip.compress(files["target"].read_bytes())))
    options = {"source": files["source"], "target": packed, "deduplicate": True, "vocab_type": "bpe", "vocab_size": 400}
    encoded = interrupt(monkeypatch, {})
    expected = prepared(solo, tmp_path, **options).describe()
    blocks = len(encoded)
    monkeypatch.undo()

    encoded = stop_soon(monkeypatch)
    for start in range(3):
        if start == 1 and comm.rank > 0:
            encoded += [None] * pool.ROUND
        else:
            with pytest.raises(StoppedEarly, match=r"stopped by SIGUSR1\. Run the same command"):
                prepared(solo if start == 1 else comm, common_path, **options)
        monkeypatch.setattr(learning, "_train", None)
        comm.barrier()
    assert prepared(comm, common_path, **options).describe() == expected
    assert sum(comm.gather_objects(sum(first is not None for first in encoded))) == blocks
    comm.barrier()
    assert not [name for name in os.listdir(common_path) if name.startswith(".")]


def test_after_a_kill_it_loses_only_what_was_not_committed(solo, tmp_path, monkeypatch):
    def kill():
        raise Killed

    files = aligned(tmp_path, synthetic.generate(200, seed=1))
    expected = prepared(solo, tmp_path, "expected.h5", **files).digest
    monkeypatch.setattr(build, "SAVE_SECONDS", 1e-9)
    encoded = interrupt(monkeypatch, {2 * pool.ROUND + 3: kill})
    with pytest.raises(Killed):
        prepared(solo, tmp_path, **files)
    assert prepared(solo, tmp_path, **files).digest == expected
    assert len(encoded) == len(set(encoded)) + 3


def test_work_on_other_inputs_is_not_used(solo, tmp_path, monkeypatch):
    files = aligned(tmp_path, synthetic.generate(200, seed=1))
    interrupt(monkeypatch, {1: warn})
    with pytest.raises(StoppedEarly):
        prepared(solo, tmp_path, **files)
    files["source"].write_text(files["source"].read_text().upper())
    assert prepared(solo, tmp_path, **files).digest == prepared(solo, tmp_path, "other.h5", **files).digest


def test_a_live_one_keeps_its_folder(solo, tmp_path, monkeypatch):
    def intrude():
        with pytest.raises(InputError, match="in use"):
            prepared(solo, tmp_path, **files, prefix="a")

    files = aligned(tmp_path, synthetic.generate(20, seed=1))
    monkeypatch.setattr("mpitrain.storage.lock.DYING_SECONDS", 0)
    interrupt(monkeypatch, {2: intrude})
    assert prepared(solo, tmp_path, **files).count("train") == 20


def test_one_with_the_same_job_waits_for_a_live_one(solo, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("mpitrain.storage.lock.DYING_SECONDS", 0)
    job = solo, tmp_path / "corpus.h5", "job", Console(True)
    with contextlib.ExitStack() as first:
        first.enter_context(workspace(*job, check=pytest.fail)).keep("half", 1)
        with workspace(*job, check=first.close) as second:
            assert second.recall("half") is None
    assert "waiting for it" in capsys.readouterr().err
    assert os.listdir(tmp_path) == []


@pytest.mark.slow
def test_the_roots_memory_hardly_grows_with_the_blocks(solo, tmp_path, monkeypatch):
    def peak(blocks):
        path = write(tmp_path / "x.jsonl", lines(json.dumps({"text": f"a {number:017}"}) for number in range(blocks)))
        tracemalloc.start()
        prepared(solo, tmp_path, text=path)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    monkeypatch.setattr(line_index, "BLOCK", 32)
    monkeypatch.setattr("mpitrain.storage.writer.ROUND_BYTES", 1 << 10)
    peak(1)
    assert peak(3000) - peak(300) < 100 * 2700
