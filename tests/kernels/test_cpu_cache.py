"""The cache of compiled kernels, with a stand-in for the compiler."""

import errno
import fcntl
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from mpitrain.errors import MpitrainError
from mpitrain.kernels.cpu import cache, library
from mpitrain.kernels.cpu.target import Target

CONTENT = b"machine code" * 100


class Compiler:
    runs = 0

    def __call__(self):
        self.runs += 1
        time.sleep(0.02)
        return CONTENT

    def serves(self, name="a.bin"):
        return cache.cached(name, self) == CONTENT


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "node"))
    return Compiler()


def failing(code):
    def fail(*_):
        raise OSError(code, os.strerror(code))

    return fail


def test_many_ranks_compile_once(compiler):
    with ThreadPoolExecutor(16) as ranks:  # each opens the lock file itself, as a process would
        assert all(ranks.map(lambda _: compiler.serves(), range(16)))
    assert compiler.runs == 1


@pytest.mark.parametrize(
    "damage",
    [lambda x: b"", lambda x: x[:32], lambda x: x[:-1], lambda x: x[:99] + b"?" + x[100:], lambda x: bytes(len(x))],
)
def test_a_damaged_entry_is_made_again(compiler, tmp_path, damage):
    compiler.serves()
    path = tmp_path / "home/mpitrain/a.bin"
    path.write_bytes(damage(path.read_bytes()))
    assert compiler.serves() and compiler.serves()
    assert compiler.runs == 2


def test_an_entry_under_another_name_is_not_used(compiler, tmp_path):
    compiler.serves()
    shutil.copy(tmp_path / "home/mpitrain/a.bin", tmp_path / "home/mpitrain/b.bin")
    assert compiler.serves("b.bin") and compiler.runs == 2


def test_without_a_usable_home_the_node_keeps_it(compiler, tmp_path):
    (tmp_path / "home").write_text("not a folder")
    assert compiler.serves() and compiler.serves()
    assert compiler.runs == 1


def test_it_works_with_nowhere_to_write(compiler, tmp_path):
    for name in "home", "node":
        (tmp_path / name).write_text("not a folder")
    assert compiler.serves()


def test_a_full_disk_leaves_no_part_behind(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "fsync", failing(errno.ENOSPC))
    assert compiler.serves()
    assert {path.suffix for path in tmp_path.rglob("*.*")} <= {".lock"}


@pytest.mark.filterwarnings("ignore:.*flock")
@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_it_works_without_file_locks(compiler, monkeypatch, code):
    monkeypatch.setattr(fcntl, "flock", failing(code))
    assert compiler.serves() and compiler.serves()
    assert compiler.runs == 1


def test_a_suspended_compiler_is_not_waited_for_without_end(compiler, monkeypatch):
    monkeypatch.setattr(cache, "PATIENCE", 0.2)
    with (next(cache.folders()) / "a.lock").open("w") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert compiler.serves()


def test_another_users_folder_is_left_alone(compiler, tmp_path, monkeypatch):
    compiler.serves()
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert compiler.serves() and compiler.runs == 2


def test_the_name_changes_with_the_processor_and_with_every_source(tmp_path):
    host, copy = Target.host(), tmp_path / "cpu"
    shutil.copytree(library.FOLDER, copy)
    sources = [Path(shutil.copy(library.FOLDER.parent / name, tmp_path)) for name in ("random.py", "fixed_point.py")]
    sources += [copy / "target.py", *copy.glob("native/*.py")]
    names = {library.fingerprint(target, copy) for target in (host, host._replace(features="+other"))}
    assert library.fingerprint(host) in names
    for source in sources:
        source.write_text(source.read_text() + "\n")
        names.add(library.fingerprint(host, copy))
    assert len(names) == 2 + len(sources)


def test_a_failed_compiler_is_reported(monkeypatch):
    monkeypatch.setattr("sys.executable", shutil.which("false"))
    with pytest.raises(MpitrainError, match="compiling the CPU kernels failed with status 1"):
        library.compile_kernels(Target.host())
