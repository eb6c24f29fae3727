"""The run folder's records, and what writing them costs."""

import json
import os
import threading
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain.comm import Communicator
from mpitrain.errors import MpitrainError, StoppedEarly
from mpitrain.run import records
from mpitrain.run.metrics_log import MetricsLog
from mpitrain.run.migration import read_ending
from tests import tiny
from tests.launch import ROOT
from tests.training import runs

LINES = st.one_of(
    st.builds(
        lambda step, text: json.dumps({"step": step, "text": text}).encode(), st.integers(), st.text(max_size=30)
    ),
    st.sampled_from([b"", b'{"step": 7, "lo', b"\0\xff", b"17", b"[" * 5000]),
)


@given(st.lists(LINES, max_size=8), st.sampled_from([b"", b"\n"]))
def test_records_read_alike_from_both_ends(tmp_path_factory, lines, end):
    path = tmp_path_factory.getbasetemp() / "both-ends.jsonl"
    path.write_bytes(b"\n".join(lines) + end)
    whole = [json.loads(line) for line in lines if line.endswith(b"}")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "BLOCK_BYTES", 16)
        assert list(records.read_records(path)) == whole == list(records.last_records(path))[::-1]


@given(st.lists(LINES, max_size=8), st.sampled_from([b"", b"\n"]), st.integers())
def test_a_log_is_cut_after_its_last_record_that_is_kept(tmp_path_factory, lines, end, step):
    path = tmp_path_factory.getbasetemp() / "cut.jsonl"
    path.write_bytes(b"\n".join(lines) + end)
    records.cut_after(path, lambda record: record["step"] <= step)
    while lines and not (lines[-1].endswith(b"}") and json.loads(lines[-1])["step"] <= step):
        lines.pop()
    assert path.read_bytes() == b"".join(line + b"\n" for line in lines)


def test_steps_go_on_while_the_file_system_stalls(comm, corpora, common_path, monkeypatch):
    write, thawed, stalled = MetricsLog._write, threading.Event(), []

    def stalling(self, item):
        stalled.append(not thawed.wait(20))
        write(self, item)

    monkeypatch.setattr(MetricsLog, "_write", stalling)
    thaw = SimpleNamespace(on_step=lambda run, metrics: run.step == 5 and thawed.set())
    runs.train(comm, comm.broadcast_object(corpora.pairs), common_path, [thaw], steps=5)
    assert not any(stalled) and len(tiny.records(common_path)) == 5


def test_a_steady_step_sends_no_pickle(comm, corpora, common_path, monkeypatch):
    calls, after_step = [], {}
    for name in "gather_objects", "broadcast_object", "together":
        original = getattr(Communicator, name)
        monkeypatch.setattr(Communicator, name, lambda *given, original=original: calls.append(1) or original(*given))
    count = SimpleNamespace(on_step=lambda run, metrics: after_step.update({run.step: len(calls)}))
    runs.train(comm, comm.broadcast_object(corpora.pairs), common_path, [count], steps=5)
    assert 0 < after_step[2] == after_step[5]


def test_each_end_is_recorded_and_the_next_start_clears_it(solo, corpora, tmp_path):
    def ending():
        end = read_ending(tmp_path)
        return end and (end["state"], end["step"], end["cause"])

    with pytest.raises(StoppedEarly):
        runs.train(solo, corpora.pairs, tmp_path, time_limit="0")
    assert ending()[:2] == ("stopped", 0) and "the time limit" in ending()[2]
    with pytest.raises(MpitrainError):
        runs.train(solo, corpora.pairs, tmp_path, lr=1e30)
    assert ending()[0] == "failed" and f"step {ending()[1] + 1} is not finite" in ending()[2]
    during = []
    runs.train(solo, corpora.pairs, tmp_path, [SimpleNamespace(on_step=lambda run, metrics: during.append(ending()))])
    assert during == [None] * 3 and ending() == ("finished", 3, "")
    assert read_ending(tmp_path).keys() >= json.loads((ROOT / "tests/formats/end-v1.json").read_text()).keys()


def test_a_run_folder_whose_name_is_not_utf_8(solo, corpora, tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    for steps in 1, 2:
        runs.train(solo, corpora.pairs, out, steps=steps)
    assert len(tiny.records(out)) == 2
