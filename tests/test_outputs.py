import gzip
import os

import pytest

from mpitrain.errors import InputError
from mpitrain.system import outputs
from mpitrain.system.files import write_whole


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = os.umask(0o022)
    for name in ("parts/1.txt", "run/starts.jsonl", "run/metrics.jsonl", "run/test.out", "model/config.json"):
        write_whole(name, b"words\n")
    write_whole("corpus.h5", b"\x89HDF\r\n\x1a\n\0\0")
    write_whole("earlier.gz", gzip.compress(b"words\n"))
    os.symlink("parts/1.txt", "link")
    yield
    os.umask(before)


@pytest.mark.parametrize(
    ("output", "inputs", "cause"),
    [
        ("parts/1.txt", ["parts/*.txt"], "the input"),
        ("parts/1.txt", ["parts"], "the input"),
        ("link", ["parts/1.txt"], "the input"),
        ("corpus.h5", [], "is no text"),
        ("run/metrics.jsonl", [], "part of the run"),
        ("model/config.json", [], "part of the run or model"),
        ("parts", [], "is a folder"),
    ],
)
def test_nothing_replaces_an_input_or_another_kind(output, inputs, cause):
    with pytest.raises(InputError, match=cause):
        outputs.check(output, outputs.TEXT, inputs)


@pytest.mark.parametrize("output", ["new/file.txt", "run/test.out", "earlier.gz", "-", "/dev/null"])
def test_text_replaces_text(output):
    assert outputs.check(output, outputs.TEXT, ["parts", "run", "publisher/model", "-"]) == 0


@pytest.mark.parametrize(
    ("closed", "mode", "output", "expected"),
    [
        ("parts/1.txt", 0o600, "new.txt", 0o600),
        ("parts/1.txt", 0o640, "new.txt", 0o640),
        ("parts/1.txt", 0o600, "run/test.out", 0o600),
        ("parts", 0o700, "new.txt", 0o600),
        ("parts", 0o700, "parts/new.txt", 0o644),
        ("run/metrics.jsonl", 0o600, "new.txt", 0o600),
    ],
)
def test_an_output_is_no_more_readable_than_its_inputs(closed, mode, output, expected):
    os.chmod(closed, mode)
    with outputs.withholding(outputs.check(output, outputs.TEXT, ["link", "run"])):
        write_whole(output, b"secret\n")
    assert os.stat(output).st_mode & 0o777 == expected
    assert os.umask(0o022) == 0o022


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file to any group")
def test_a_file_that_one_group_may_read_is_not_opened_to_another():
    os.chown("parts/1.txt", -1, os.getegid() + 1)
    os.chmod("parts/1.txt", 0o640)
    assert outputs.check("new.txt", outputs.TEXT, ["parts"]) == 0o077
