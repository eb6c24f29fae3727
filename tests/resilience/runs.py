"""Small runs that are disturbed, and what they are compared with."""

import json
import time

import mpitrain
from mpitrain.run.records import read_records
from mpitrain.weights.choosing import open_checkpoint
from tests import tiny

SMALL = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.heads": 2, "layout.threads": 1}


def settings(**train):
    return tiny.settings(**{"eval_sentences": 0} | train) | SMALL


def train(comm, corpora, out, **changes):
    return mpitrain.train(comm=comm, data=comm.broadcast_object(corpora.pairs), out=out, settings=settings(**changes))


def arguments(corpora, out, **changes):
    """Of `mpitrain train`."""
    return ["--data", corpora.pairs, "--out", out, *tiny.as_flags(settings(**changes))]


def history(run):
    """Every line of the metrics, but for the timings."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return [{key: value for key, value in json.loads(line).items() if key != "seconds"} for line in lines]


def outcome(run):
    """All that is the same however often the run was stopped or extended. What it spares from pruning is not."""
    checkpoint = open_checkpoint(run)
    return checkpoint.file.digest(), checkpoint.progress | {"finished_steps": []}, history(run)


def last_step(run):
    return max((record["step"] for record in read_records(run / "metrics.jsonl")), default=0)


def starts(run):
    return list(read_records(run / "starts.jsonl"))


def has_signal(process, mask, number):
    """`mask` is SigBlk for the signals that a process holds back, or ShdPnd for those that wait."""
    with open(f"/proc/{process}/status") as status:
        return any(line.startswith(mask) and int(line[7:], 16) >> (number - 1) & 1 for line in status)


def contents(folder):
    """Enough to show any change in a folder."""
    return {path: (path.stat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in folder.rglob("*")}


def wait_for(condition, seconds=100, pause=0.02, explain=str):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s in vain\n{explain()}"
        time.sleep(pause)
    return result
