import numpy as np
import pytest

from mpitrain.errors import InputError
from mpitrain.system import hashing, text

TEXT = "one\nGrüße 🙂\n"


def single_bytes(data):
    return [data[at : at + 1] for at in range(len(data))]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_mark_tells_the_encoding(encoding):
    data = f"\ufeff{TEXT}".encode(encoding)
    assert text.decode(data, "x") == "".join(text.decode_blocks(single_bytes(data), "x")) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("a\nb\ngrün\n".encode("latin-1"), "x, line 3: byte 0xFC is not UTF-8"),
        ("a\n🙂".encode()[:-1], "x, line 2: byte 0xF0"),
        (TEXT.encode("utf-16")[:-1], "x, line 2: broken UTF-16"),
        ("a\n".encode("utf-16-le"), "x, line 1: a zero byte"),
        ("a\n".encode("utf-32"), "x, line 1: a zero byte.*UTF-32"),
    ],
)
def test_any_other_encoding_is_refused_with_the_line(data, cause):
    for blocks in ([data], single_bytes(data)):
        with pytest.raises(InputError, match=cause):
            list(text.decode_blocks(blocks, "x"))


def test_hashes_keep_their_values():
    published = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    assert hashing.splitmix64(0, np.arange(1, 4)).tolist() == published
    assert hashing.stable_hash(1, "a") == 8415240736594023236
    assert hashing.stable_keys(1, "a")[7] == 2891333860995785810
