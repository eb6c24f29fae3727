import os
import subprocess
import sys
import threading
import time

import h5py
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mpitrain import storage
from mpitrain.errors import InputError, MpitrainError
from mpitrain.storage import (
    ChangedError,
    DamagedError,
    boxes,
    visibility,
    wait_until_visible,
    writer,
)
from mpitrain.system.files import machine_tag, write_whole
from mpitrain.system.hashing import splitmix64

ARRAYS = {
    "weights/layer.0": np.arange(7 * 10, dtype=np.float32).reshape(7, 10) + 0.5,
    "weights/wide": np.arange(3 * 5, dtype=np.float64).reshape(3, 5) / 7,
    "tokens": np.arange(9000, dtype=np.uint16),
    "one": np.array([7], np.int64),
    "empty": np.empty((0, 3), np.float32),
}
DATASETS = {name: (array.shape, array.dtype) for name, array in ARRAYS.items()}


def save(comm, path, arrays=ARRAYS):
    """Rank 0 writes everything."""
    datasets = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    with storage.create(
        path,
        datasets,
        comm,
        kind="checkpoint",
        version=1,
        attributes={"step": 3},
        blobs={"config": b"width = 8", "none": b""},
    ) as file:
        file.write_pieces((name, (), 0, array.ravel()) for name, array in arrays.items() if comm.rank == 0)
    return path


def shards(rank, size):
    """Boxes side by side, each in ranges dealt to the ranks, backwards, out of one reused buffer."""
    buffer = np.empty(9000, np.float64)
    for name, array in ARRAYS.items():
        for part in (np.s_[2:], np.s_[:2]):
            box = (slice(None), part)[-array.ndim :]
            flat = array[box].ravel()
            start, stop = (len(flat) * share**2 // size**2 for share in (rank, rank + 1))
            buffer[: stop - start] = flat[start:stop]
            yield name, box, start, buffer[: stop - start]


@pytest.mark.parametrize("round_bytes", [64, 1 << 20])
def test_the_file_does_not_depend_on_who_wrote_what(comm, solo, common_path, tmp_path, monkeypatch, round_bytes):
    whole = save(solo, tmp_path / "whole.h5")
    monkeypatch.setattr(writer, "ROUND_BYTES", round_bytes)
    monkeypatch.setattr(writer, "STEP_BYTES", round_bytes * 32)
    path = common_path / "new" / "x.h5"
    with storage.create(
        path,
        DATASETS,
        comm,
        kind="checkpoint",
        version=1,
        attributes={"step": 3},
        blobs={"config": b"width = 8", "none": b""},
    ) as file:
        file.write_pieces(shards(comm.rank, comm.size))
        file.write_pieces([])
        assert not path.exists()
    assert storage.open(path).digest() == storage.open(whole).digest()
    assert os.listdir(path.parent) == ["x.h5"]
    storage.open(path).verify(comm)
    with h5py.File(path, locking=False) as plain:
        for name, array in ARRAYS.items():
            np.testing.assert_array_equal(plain[name][:], array, strict=True)


def test_reading_goes_on_after_the_file_is_replaced(solo, tmp_path):
    file = storage.open(save(solo, tmp_path / "x.h5"), kind="checkpoint", newest_version=1)
    save(solo, file.path, {"other": np.zeros(3)})
    assert (file.kind, file.version, file.attributes, file.datasets) == ("checkpoint", 1, {"step": 3}, DATASETS)
    assert (file.blob("config"), file.blob("none")) == (b"width = 8", b"")
    for name, array in ARRAYS.items():
        box = np.s_[1:5000, 2:4][: array.ndim]
        np.testing.assert_array_equal(file.read(name), array, strict=True)
        np.testing.assert_array_equal(file.read(name, box), array[box], strict=True)
    file.verify()


def test_a_file_that_is_copied_over_is_named(solo, tmp_path):
    path, runs = tmp_path / "x.h5", (np.array([0, 8000]), np.array([3, 2]))
    alike = save(solo, tmp_path / "alike.h5", ARRAYS | {"tokens": ARRAYS["tokens"][::-1]}).read_bytes()
    for content in alike, alike[:5000], b"":
        file = storage.open(save(solo, path))
        assert file.gather("tokens", *runs).tolist() == [0, 1, 2, 8000, 8001]
        path.write_bytes(content)
        os.utime(path, (0, 0))
        with pytest.raises(ChangedError, match=r"x\.h5 was overwritten"):
            file.gather("tokens", *runs)
        with pytest.raises(ChangedError, match=r"x\.h5 was overwritten"):
            file.read("tokens")


def test_a_touch_is_told_from_an_edit(solo, tmp_path):
    file = storage.open(path := save(solo, tmp_path / "x.h5"))
    os.utime(path, (0, 0))
    assert file.read("one") == 7 and file.touched
    file.verify_again(solo)
    assert file.read("one") == 7 and not file.touched
    with h5py.File(path, "r+", locking=False) as plain:
        plain["tokens"][5] = 0
    assert file.read("one") == 7 and file.touched
    with pytest.raises(ChangedError):
        file.verify_again(solo)


def test_the_ranks_together_read_a_file_once(comm, common_path):
    def read_so_far():
        with open("/proc/thread-self/io") as counters:
            return int(counters.readline().split()[1])

    path = save(comm, common_path / "x.h5", {f"{index}": np.arange(50_000 * index) for index in range(4)})
    storage.open(path, comm).verify(comm)  # Whatever is imported on first use is read too.
    before = read_so_far()
    storage.open(path, comm).verify(comm)
    assert sum(comm.gather_objects(read_so_far() - before)) == pytest.approx(path.stat().st_size, rel=0.01)


def test_a_rank_with_another_file_of_that_name_is_refused(comm, solo, tmp_path):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    path = save(solo, tmp_path / "x.h5", {"a": np.array([comm.rank])})
    with pytest.raises(InputError, match="the ranks differ in the content"):
        storage.open(path, comm)


def test_a_write_that_the_file_system_lost_is_not_published(comm, common_path, monkeypatch):
    path, finish = save(comm, common_path / "x.h5"), writer.Writer._finish

    def lose_a_page(self, *arguments):
        finish(self, *arguments)
        with self._draft.open("r+b") as file:
            os.pwrite(file.fileno(), bytes(4096), self._offsets["tokens"])

    monkeypatch.setattr(writer.Writer, "_finish", lose_a_page)
    with (
        pytest.raises(MpitrainError, match=r"did not keep what was written .*x\.h5 is damaged: tokens"),
        storage.create(path, DATASETS, comm, kind="corpus", version=1, verify=True) as file,
    ):
        file.write_pieces(shards(comm.rank, comm.size))
    assert storage.open(path).kind == "checkpoint"


def test_thousands_of_datasets(solo, tmp_path):
    arrays = {f"group {index % 900}/wéight.{index}": np.full(2, index) for index in range(4000)}
    file = storage.open(save(solo, tmp_path / "x.h5", arrays))
    assert all(np.array_equal(file.read(name), array) for name, array in arrays.items())


@given(st.integers(1, 9000), st.integers(1, 9000), st.sampled_from([(9000,), (90, 100), (1, 9000)]))
def test_the_checksum_is_as_specified_however_it_is_cut(cut, limit, shape):
    def key(index):
        return int(splitmix64(0, np.array([index + 1]))[0]) | 1

    values, width = np.zeros(9000), shape[1] if shape[1:] else 4096
    values[[0, cut - 1, 8999]] = [-1.5, np.pi, 1e-300]
    words = values.view("<u4")
    expected = sum(
        int(words[at]) * key(2 * (at // (2 * width))) * key(2 * (at % (2 * width)) + 1)
        for at in np.flatnonzero(words).tolist()
    )
    found, at = 0, 0
    for start, count in [(0, cut), (cut, 9000 - cut)]:
        for part in boxes.rectangles(shape, (), start, count, max(limit, 50)):
            found, at = found + int(part.row_sums(values[at : at + part.size]).sum()), at + part.size
    assert found & boxes.MASK == expected & boxes.MASK


def test_the_digest_sees_values_order_signs_and_names_under_its_prefix_alone(solo, tmp_path):
    base = ARRAYS["weights/layer.0"]
    changes = [base, base[::-1], base[:, ::-1], -base, base.reshape(10, 7), np.nextafter(base, 99)]
    variants = [{"weights/a": array} for array in changes] + [{"weights/b": base}]
    digests = [storage.open(save(solo, tmp_path / "x.h5", arrays)).digest("weights/") for arrays in variants]
    assert len(set(digests)) == len(variants)
    assert storage.open(save(solo, tmp_path / "x.h5", variants[0] | {"m": base})).digest("weights/") == digests[0]


def test_a_changed_byte_is_found_on_every_rank(comm, common_path):
    path = save(comm, common_path / "x.h5")

    def spoil():
        with h5py.File(path, "r+", locking=False) as file:
            file["tokens"][-1] = 0

    comm.on_root(spoil)
    storage.open(path).verify(comm, "weights/")
    with pytest.raises(DamagedError, match="tokens fails its checksum"):
        storage.open(path).verify(comm)


def test_damage_anywhere_is_refused_or_harmless(solo, tmp_path):
    path = save(solo, tmp_path / "x.h5", {"a/b": ARRAYS["weights/wide"]})
    whole, original = path.read_bytes(), storage.open(path)
    facts = original.digest(), original.attributes, original.blob("config")
    for size in (0, 5, 60, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:size])
        with pytest.raises(DamagedError):
            storage.open(path)
    for at in np.flatnonzero(np.frombuffer(whole, np.uint8))[::5]:
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0x10]) + whole[at + 1 :])
        try:
            with storage.open(path, kind="checkpoint", newest_version=1) as file:
                file.verify()
                assert (file.digest(), file.attributes, file.blob("config")) == facts
        except DamagedError:
            continue


def test_other_files_are_named_for_what_they_are(solo, tmp_path):
    path = save(solo, tmp_path / "x.h5")
    (tmp_path / "text").write_text("hello")
    h5py.File(tmp_path / "foreign.h5", "w").close()
    for other, wanted, cause in [
        (tmp_path / "absent", {}, "does not exist"),
        (tmp_path, {}, "it is not a file"),
        (tmp_path / "text", {"kind": "corpus"}, "is not an mpitrain corpus"),
        (tmp_path / "foreign.h5", {}, "is not an mpitrain"),
        (path, {"kind": "corpus"}, "is a checkpoint, not a corpus"),
        (path, {"newest_version": 0}, "version 1.*upgrade"),
    ]:
        with pytest.raises(InputError, match=cause) as caught:
            storage.open(other, **wanted)
        assert not isinstance(caught.value, DamagedError)


def test_a_failed_save_leaves_the_old_file_and_no_draft(comm, common_path):
    path = save(comm, common_path / "x.h5")
    before = path.read_bytes()

    def failing():
        if comm.rank == comm.size - 1:
            raise InputError("no more values")
        yield from ()

    for pieces, cause in [([], "one got 0 of 1 values"), (failing(), "no more values")]:
        with (
            pytest.raises(MpitrainError, match=cause),
            storage.create(path, {"one": ((1,), "i4")}, comm, kind="corpus", version=1) as file,
        ):
            file.write_pieces(pieces)
    comm.barrier()
    assert (path.read_bytes(), os.listdir(common_path)) == (before, ["x.h5"])
    with pytest.raises(InputError, match=r"cannot write .*y\.h5: .*x\.h5 is not a folder"):
        save(comm, path / "y.h5")


def test_two_jobs_at_once_both_succeed(solo, tmp_path):
    path = tmp_path / "x.h5"
    with storage.create(path, {"a": ((2,), "i4")}, solo, kind="corpus", version=1) as file:
        file.write_pieces([("a", (), 0, [1])])
        second = storage.open(save(solo, path))
        file.write_pieces([("a", (), 1, [2])])
    second.verify()
    assert storage.open(path).read("a").tolist() == [1, 2]


def test_only_abandoned_drafts_are_cleared(tmp_path):
    with subprocess.Popen([sys.executable, "-S", "-c", ""]) as ended:
        pass
    here, elsewhere = machine_tag(), "0" * 8
    owners = {"dead": (here, ended.pid), "live": (here, os.getpid()), "old": (elsewhere, 1), "new": (elsewhere, 1)}
    drafts = {name: tmp_path / f".{name}.{host}-{pid}-00000000.partial" for name, (host, pid) in owners.items()}
    drafts["its lock"] = tmp_path / f"{drafts['dead'].name}-1-2.lock"
    drafts["its pointers"] = tmp_path / f"{drafts['dead'].name}.metadata.0"
    drafts["users"] = tmp_path / ".notes.partial"
    for name, draft in drafts.items():
        draft.touch()
        if name != "new":
            os.utime(draft, (0, 0))
    write_whole(tmp_path / "x", b"")
    assert [name for name, draft in drafts.items() if draft.exists()] == ["live", "new", "users"]


def test_small_files_follow_links_keep_modes_and_pass_through_streams(tmp_path, capfd):
    real, link, pipe = tmp_path / "real", tmp_path / "link", tmp_path / "pipe"
    real.touch(0o600)
    link.symlink_to(real)
    write_whole(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)
    os.mkfifo(pipe)
    threading.Thread(target=write_whole, args=(pipe, b"piped"), daemon=True).start()
    assert pipe.read_bytes() == b"piped"
    write_whole("/dev/stdout", b"printed")
    assert capfd.readouterr().out == "printed"
    with pytest.raises(MpitrainError, match="cannot write /dev/full: No space"):
        write_whole("/dev/full", b"x")


def test_a_late_file_is_waited_for_and_a_local_one_refused(comm, tmp_path, monkeypatch):
    """Each rank has its own `tmp_path`, as each node has its own disk."""
    late, local = tmp_path / "late", tmp_path / "local"
    with pytest.raises(InputError, match="does not exist"):
        wait_until_visible(comm, late)
    if comm.rank == 0:
        late.touch()
        local.touch()
    else:
        threading.Thread(target=lambda: (time.sleep(0.3), late.touch())).start()
    wait_until_visible(comm, late)
    assert late.exists()
    monkeypatch.setattr(visibility, "VISIBLE_SECONDS", 0.1)
    if comm.size > 1:
        with pytest.raises(InputError, match=r"cannot see .*shared storage"):
            wait_until_visible(comm, local)
