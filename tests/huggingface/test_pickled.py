"""Weights that `torch.save` wrote are read like safetensors, and their code is never run."""

import json
import shutil

import numpy as np
import pytest

from mpitrain.errors import InputError
from mpitrain.model import Transformer
from mpitrain.weights.huggingface import open_pretrained
from mpitrain.weights.huggingface.pickled import open_pickled
from tests.huggingface import peer
from tests.huggingface.ours import SILENT
from tests.huggingface.peer import torch

FORMATS = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "before 1.6"])


def save(tensors, path, zipped):
    torch.save(tensors, path, _use_new_zipfile_serialization=zipped)
    return path


def without_weights(folder, out):
    return shutil.copytree(folder, out, ignore=shutil.ignore_patterns("*.safetensors"))


@FORMATS
@pytest.mark.parametrize(("name", "files"), [("marian", 1), ("gpt2", 1), ("llama", 2)])
def test_every_box_equals_that_of_safetensors(solo, random_folder, tmp_path, name, files, zipped):
    folder, tensors = (
        without_weights(random_folder(name), tmp_path / "bin"),
        peer.load(random_folder(name)).state_dict(),
    )
    if files == 1:
        save(tensors, folder / "pytorch_model.bin", zipped)
    else:
        places = {key: f"part-{index % files}.bin" for index, key in enumerate(tensors)}
        for file in set(places.values()):
            save({key: tensors[key] for key in tensors if places[key] == file}, folder / file, zipped)
        (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": places}))
    pickled, safe = (open_pretrained(solo, str(each), SILENT) for each in (folder, random_folder(name)))
    assert pickled.model == safe.model
    for parameter in Transformer(safe.model, 1, 3).parameters.values():
        assert np.array_equal(pickled.read(parameter, parameter.box), safe.read(parameter, parameter.box))


@FORMATS
def test_types_strides_and_shared_storage(tmp_path, zipped):
    whole = torch.arange(24.0).reshape(4, 6)
    tensors = {"part": whole[1:, 2:5], "turned": whole.T, "parameter": torch.nn.Parameter(whole), "one": whole[2, 3]}
    tensors |= {str(kind): whole.to(kind) for kind in (torch.bfloat16, torch.float16, torch.float64, torch.int64)}
    found = open_pickled(save(tensors, tmp_path / "file.bin", zipped))
    assert {key: array.astype(float).tolist() for key, array in found.items()} == {
        key: tensor.tolist() for key, tensor in tensors.items()
    }


@FORMATS
def test_code_is_refused_and_damage_is_named(solo, random_folder, tmp_path, zipped):
    class Creates:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    folder = without_weights(random_folder("gpt2"), tmp_path / "bin")
    path = save({"weight": Creates()}, folder / "pytorch_model.bin", zipped)
    with pytest.raises(InputError, match=r"pytorch_model\.bin: .* asks to run '_?io\.open', which is refused"):
        open_pretrained(solo, str(folder), SILENT)
    assert not (tmp_path / "ran").exists()
    whole = save(peer.load(random_folder("gpt2")).state_dict(), path, zipped).read_bytes()
    for damaged in (b"", whole[:300], whole[:-9], b"version https://git-lfs.github.com/spec/v1\n"):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match=r"pytorch_model\.bin is damaged"):
            open_pretrained(solo, str(folder), SILENT)
