"""The commands as a user runs them."""

import json
import os
import pty
import runpy

import pytest

from mpitrain.cli import COMMANDS, parse
from mpitrain.errors import InputError
from tests import tiny
from tests.launch import ROOT

SMALL = tiny.as_flags(tiny.settings(eval_every=2))


@pytest.fixture(scope="module")
def run(launch, corpora, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli") / "a run"
    done = launch.mpitrain(2, "train", "--data", corpora.pairs, "--out", folder, *SMALL)
    assert done.stdout == ""
    assert done.stderr.count("step 2: validation loss") == 1
    assert "\r" not in done.stderr
    return folder


def test_metrics_hold_each_step_and_validation(run):
    assert [record["step"] for record in tiny.records(run)] == [1, 2, 3]
    assert {"loss", "grad_norm", "lr", "tokens", "seconds"} < tiny.records(run)[0].keys()
    assert [record["step"] for record in tiny.records(run, "valid_bleu")] == [2, 3]


def test_translate_keeps_the_order_on_any_ranks(launch, run, tmp_path):
    text, exact = "The dog sleeps.\n\nA cat\u0085eats.\r\nHello", ["--precision", "float64"]
    (tmp_path / "in").write_text(text, "utf-8")
    piped = launch.mpitrain(0, "translate", run, *exact, input=text).stdout
    launch.mpitrain(3, "translate", run, "--input", tmp_path / "in", "--output", tmp_path / "out", *exact)
    assert (tmp_path / "out").read_text("utf-8") == piped
    assert [bool(line) for line in piped.split("\n")] == [True, False, True, True, False]


def test_evaluate_and_inspect_print_json(launch, run, corpora):
    files = "--source", corpora.pairs.with_name("valid.en"), "--reference", corpora.pairs.with_name("valid.de")
    assert json.loads(launch.mpitrain(2, "evaluate", run, *files, "--json").stdout).keys() >= {
        "bleu",
        "chrf",
        "signature",
        "step",
        "sentences",
    }
    facts = json.loads(launch.mpitrain(0, "inspect", run, "--json").stdout)
    assert (facts["format"], facts["step"], facts["parameters"]) == (3, 3, len(tiny.tensors(run)))


@pytest.mark.parametrize("ranks", [0, 2])
def test_a_terminal_gets_a_progress_bar(launch, corpora, tmp_path, ranks):
    ours, theirs = pty.openpty()
    flags = *SMALL, "--set", "train.steps=25", "--precision", "float64", "--set", "train.eval_every=0"
    launch.mpitrain(ranks, "train", "--data", corpora.pairs, "--out", tmp_path, *flags, stderr=theirs)
    os.close(theirs)
    screen = b""
    with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:  # a drained terminal reads as an error
        while True:
            screen += terminal.read(4096)
    assert all(word in screen for word in (b"\rstep ", b" left", b"loss ", b"tokens/s"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train --data missing.h5 --out new", "missing.h5 does not exist"),
        ("train --data notes --out new", "notes is not an mpitrain corpus"),
        ("train --data CORPUS --out new --stesp 3", "--stesp"),
        ("train --data CORPUS --out new --tp 3", "The nearest that can: --tp 2"),
        ("translate new --input notes --output notes", "would overwrite the input"),
        ("evaluate new --source notes --reference empty", "notes has 1 lines, but empty has 0"),
    ],
)
def test_bad_input_gets_one_message_and_status_2(launch, corpora, tmp_path, arguments, message):
    files = {"notes": "mine\n", "empty": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    words = [corpora.pairs if word == "CORPUS" else word for word in arguments.split()]
    done = launch.mpitrain(2, *words, status=2, cwd=tmp_path)
    assert done.stderr.count(message) == 1
    assert "Traceback" not in done.stderr
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


def test_help_and_import_start_nothing_heavy(launch):
    program = f"""
import contextlib, sys, mpitrain.cli
for command in {list(COMMANDS)}:
    with contextlib.suppress(SystemExit):
        mpitrain.cli.main([command, "--help"])
assert not {{"numpy", "mpi4py"}} & set(sys.modules)
mpitrain.train, mpitrain.load, mpitrain.prepare
import mpitrain.report.page
assert not {{"mpi4py.MPI", "torch", "numba", "cupy", "ml_dtypes"}} & set(sys.modules)
"""
    assert launch.python(0, "-c", program).stdout.count("usage: mpitrain") == len(COMMANDS)


def test_evaluate_takes_one_kind_of_input():
    args = parse(["evaluate", "model", "--source", "a", "--text", "b"])
    with pytest.raises(InputError, match="--source and --reference"):
        args.run(args)


def test_the_settings_page_is_current():
    maker = runpy.run_path(ROOT / "docs/make_settings.py")
    assert maker["PAGE"].read_text() == maker["page"](), "run python docs/make_settings.py"


@pytest.mark.slow
def test_the_demo_learns_its_grammar(launch, tmp_path):
    done = launch.mpitrain(2, "demo", cwd=tmp_path, timeout=280)
    assert "synthetic" in done.stderr
    assert float(done.stdout.splitlines()[-1].split()[1]) > 90
