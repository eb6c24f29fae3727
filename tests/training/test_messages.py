"""A process that is short of something ends with one message, and not with a traceback."""

import subprocess
import sys

import pytest

from tests.launch import ENVIRONMENT, ROOT

CORPUS = ROOT / "tests/formats/corpus-v1.h5"


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ('"$0" -m mpitrain inspect "$1" >/dev/full', "cannot write the output: No space left"),
        ('"$0" -m mpitrain inspect "$1" >&-', "cannot write the output"),
        ('ulimit -v 400000; "$0" -m mpitrain train --data "$1" --out "$2"', "`ulimit -v` allows 390 MiB"),
    ],
    ids=["full output", "closed output", "address space"],
)
@pytest.mark.slow
@pytest.mark.usefixtures("launch")
def test_one_message(tmp_path, command, words):
    arguments = ["bash", "-c", command, sys.executable, CORPUS, tmp_path]
    done = subprocess.run(arguments, env=ENVIRONMENT, capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and words in done.stderr and "Traceback" not in done.stderr, done.stderr
