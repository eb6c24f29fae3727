"""Other libraries' arrays."""

import ml_dtypes
import numpy as np
import pytest

from mpitrain.comm import CommError


class Foreign:
    """Offers nothing but DLPack."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__
        self.__dlpack_device__ = array.__dlpack_device__


class FromBeforeVersion1(Foreign):
    def __init__(self, array):
        super().__init__(array)
        self.__dlpack__ = lambda stream=None: array.__dlpack__()


@pytest.mark.parametrize("kind", [Foreign, FromBeforeVersion1])
def test_any_producer_is_used_in_place(comm, kind):
    arrays = [np.ones(shape, dtype) for shape in [(), (0, 2), (2, 3)] for dtype in "bHlefD"]
    comm.all_reduce(list(map(kind, arrays)))
    assert all((x == comm.size).all() for x in arrays)
    out = np.zeros(comm.size + 2, bool)
    comm.all_gather(kind(out[2:]), kind(np.array([True])))
    assert out.tolist() == [False] * 2 + [True] * comm.size


@pytest.mark.parametrize(
    ("array", "complaint"), [(np.frombuffer(bytes(8)), "read-only"), (np.ones((2, 3)).T, "not contiguous")]
)
def test_what_cannot_be_written_in_place_is_refused(comm, array, complaint):
    with pytest.raises(CommError, match=complaint):
        comm.all_reduce(Foreign(array))


def test_pytorchs_tensors(comm):
    torch = pytest.importorskip("torch", reason="oracle: needs PyTorch")
    halves = torch.full((2, 3), 2.0**-8 if comm.rank else 1.0, dtype=torch.bfloat16)
    counts = torch.arange(5)[2:]
    comm.all_reduce([halves, counts, torch.empty(0), torch.ones(9)], wait=False).wait()
    assert (halves == float(ml_dtypes.bfloat16(1 + 2**-8 * (comm.size - 1)))).all()
    assert counts.tolist() == [2 * comm.size, 3 * comm.size, 4 * comm.size]
    with pytest.raises(CommError, match=r"cannot use this Tensor in place: .*detach"):
        comm.broadcast(torch.ones(2, requires_grad=True))
    with pytest.raises(CommError, match="NumPy does not have its type"):
        comm.broadcast(torch.zeros(2, dtype=torch.float8_e5m2))
