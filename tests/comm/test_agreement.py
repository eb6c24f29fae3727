"""Ranks that disagree all get an error, and bad arguments are refused."""

import numpy as np
import pytest

from mpitrain.comm import CommError

DIFFERENCES = {
    "count": (lambda c, odd: c.all_reduce(np.ones(5 if odd else 4)), "of 4 float64", "of 5 float64"),
    "empty": (lambda c, odd: c.all_reduce(np.ones(0 if odd else 4)), "of 4 float64", "of 0 float64"),
    "type": (lambda c, odd: c.all_reduce(np.ones(4, "i8" if odd else "f8")), "float64", "int64"),
    "reduction": (lambda c, odd: c.all_reduce(np.ones(4), "max" if odd else "sum"), "(sum)", "(max)"),
    "root": (lambda c, odd: c.broadcast(np.ones(4), root=int(odd)), "root 0", "root 1"),
    "operation": (lambda c, odd: c.barrier() if odd else c.all_reduce(np.ones(4)), "all_reduce", "barrier"),
    "objects": (lambda c, odd: c.split(0) if odd else c.gather_objects(1), "gather_objects", "split"),
    "later": (lambda c, odd: c.all_reduce(np.ones(4 + odd), wait=False).wait(), "of 4 ", "of 5 "),
    "shape": (lambda c, odd: c.all_reduce(np.ones((4, 3) if odd else (3, 4))), "of 3 x 4 ", "of 4 x 3 "),
    "list": (lambda c, odd: c.all_reduce([np.ones(2 + odd), np.ones(3 - odd)]), "[2 float64, 3", "[3 float64, 2"),
    "share's shape": (
        lambda c, odd: c.all_gather(np.ones(6 * c.size), np.ones((3, 2) if odd else (2, 3))),
        "shares of 2 x 3",
        "shares of 3 x 2",
    ),
    "counts": (lambda c, odd: c.all_to_all(np.ones(1), np.ones(1), [1 + odd] + [0] * (c.size - 1)), "uneven", "[2, 0"),
    "share": (
        lambda c, odd: c.all_gather(np.ones(c.size), np.ones(1 + odd)),
        "all_gather of",
        "a share of 2",
    ),
}


@pytest.mark.parametrize("difference", DIFFERENCES)
def test_all_get_an_error_that_names_both_sides_and_can_go_on(each, several, difference):
    call, usual, unusual = DIFFERENCES[difference]
    with pytest.raises(CommError) as caught:
        call(each, each.rank == each.size - 1)
    first, second = str(caught.value).split(", but ")
    assert usual in first
    assert unusual in second
    assert f"rank {each.size - 1} on {each.hosts[-1]}" in second
    x = np.ones(4)
    each.all_reduce(x)
    assert (x == each.size).all()


def test_a_late_call_is_checked_like_the_first_and_its_buffer_is_untouched(several):
    for _ in range(200):
        several.all_reduce(np.ones(2))
    x = np.ones(2 + several.rank)
    with pytest.raises(CommError, match="collective 201"):
        several.all_reduce(x)
    assert (x == 1).all()


def test_different_counts_or_algorithms_disagree(several):
    counts = np.roll([2, 0] + [1] * (several.size - 2), several.rank)
    with pytest.raises(CommError, match=r"disagree.*counts \["):
        several.reduce_scatter(np.ones(2), np.ones(several.size), counts=counts)
    several.algorithm = "ring" if several.rank else "mpi"
    with pytest.raises(CommError, match=r"by mpi.*by ring"):
        several.all_reduce(np.ones(2))


def test_blocks_that_their_two_ends_count_differently_fail_on_all_before_any_is_written(each, several):
    last = each.rank == each.size - 1
    ones = [1] * each.size
    x = np.ones(each.size)
    out = np.zeros(each.size + 1)
    calls = {
        "rank 0 on .* sends 1 elements, but rank . on .* expects 0": (
            each.all_to_all,
            out[:-1],
            x,
            ones,
            [0, 2, *ones[2:]] if last else ones,
        ),
        "is sent . elements, but has room for": (each.all_to_all, out[: each.size + last], x, ones),
        "gather.* sends 2 elements, but rank 0 on .* expects 1": (each.gather, out[:-1], x[: 1 + last]),
        "scatter.* sends 1 elements, but .* expects 2": (each.scatter, out[: 1 + last], x),
    }
    for complaint, (call, *arguments) in calls.items():
        with pytest.raises(CommError, match=complaint):
            call(*arguments)
        assert not out.any()


def test_a_transfer_into_another_shape_is_refused_unless_one_end_is_flat(comm):
    to, source = (comm.rank + 1) % comm.size, (comm.rank - 1) % comm.size
    sent = comm.send(np.ones((3, 4)), to, wait=False)
    comm.receive(out := np.zeros(12), source)
    sent.wait()
    assert out.all()
    posted = comm.post(0, np.ones((3, 4)), to)
    for finish in (lambda: comm.fetch(0, np.ones((4, 3)), source).wait(), posted.wait):
        with pytest.raises(CommError, match=r"offers 3 x 4 float64, .* expects 4 x 3"):
            finish()


def test_collectives_work_without_agreement(each, monkeypatch):
    monkeypatch.setattr(each, "agreement", False)
    x = each.allocate(100_000, np.float32)
    x += 1
    each.all_reduce(x)
    assert (x == each.size).all()


BAD_CALLS = {
    "not contiguous": lambda c: c.all_reduce(np.ones((4, 4))[:, ::2]),
    "read-only": lambda c: c.all_reduce(np.frombuffer(bytes(8))),
    "not NoneType": lambda c: c.all_reduce([np.ones(1), None]),
    "arrays 0 and 1 of the list share memory": lambda c: c.all_reduce([(x := np.ones(3))[:2], x[1:]]),
    "Python objects": lambda c: c.broadcast(np.array([None])),
    "no reduction 'product'": lambda c: c.all_reduce(np.ones(1), "product"),
    "mean of int64": lambda c: c.all_reduce(np.ones(1, np.int64), "mean"),
    "sum of >f4": lambda c: c.all_reduce(np.ones(1, ">f4")),
    "no rank -1": lambda c: c.broadcast(np.ones(1), root=-1),
    "no rank 99": lambda c: c.post("key", np.ones(1), to=99),
    "one type": lambda c: c.all_gather(np.ones(c.size), np.ones(1, np.float32)),
    "add up to 3": lambda c: c.all_gather(np.ones(3), np.ones(1), counts=[0] * c.size),
    "equal blocks": lambda c: c.all_to_all(np.ones(c.size), np.ones(2 * c.size)),
    "lie apart": lambda c: c.reduce_scatter((x := np.ones(2 * c.size + 2))[2 * c.rank :][:2], x[1:-1]),
    "cannot allocate": lambda c: c.allocate(-1, np.float32),
}


@pytest.mark.parametrize("complaint", BAD_CALLS)
def test_bad_arguments_are_refused(comm, complaint):
    with pytest.raises(CommError, match=complaint):
        BAD_CALLS[complaint](comm)
