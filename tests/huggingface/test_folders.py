"""Folders, names and what is refused. None of this needs PyTorch."""

import dataclasses
import hashlib
import http.server
import json
import shutil
import socket
import sys
import threading

import numpy as np
import pytest

import mpitrain
from mpitrain.cli import parse
from mpitrain.config import PRESETS, ModelConfig
from mpitrain.console import Console
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError, MpitrainError
from mpitrain.model import Transformer
from mpitrain.weights.huggingface import export, exporting, hub, open_pretrained, tensors
from mpitrain.weights.huggingface.family import plain
from mpitrain.weights.opening import open_model, open_shape, open_vocabulary
from mpitrain.weights.spec import InferenceSpec
from tests import tiny
from tests.huggingface.ours import SILENT

safetensors = pytest.importorskip("safetensors.numpy", reason="needs the extra hf")


class Random:
    """A stored model that costs no training."""

    def __init__(self, family):
        self.vocabulary = Vocabulary.from_characters("abc de")
        shape = {"width": 24, "head_width": 0, "heads": 12, "scale_embeddings": False}
        self.model = dataclasses.replace(tiny.model_config(family, self.vocabulary.size), **shape)
        self.spec = InferenceSpec(window=17, stop_ids=(0,))
        self.digest = family
        self.source = "random"

    def read(self, parameter, box):
        return dataclasses.replace(parameter, initializer=("normal", 0.5)).initial(1, box).astype(np.float32)


def exported(comm, folder, family="gpt2", **options):
    export(comm, Random(family), folder / "model", SILENT, **options)
    return folder / "model"


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def contents(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_rank_reads_its_own_boxes_of_an_export(comm, common_path, family):
    original = Random(family)
    again = open_pretrained(comm, str(exported(comm, common_path, family)), SILENT)
    assert again.model == plain(original.model)
    units = Transformer(again.model, comm.rank % 3, 3, tiles=2).units
    for parameter in (parameter for unit in units for bucket in unit.buckets for parameter in bucket.parameters):
        assert np.array_equal(again.read(parameter, parameter.box), original.read(parameter, parameter.box))


def test_the_command_averages(solo, corpora, tmp_path, monkeypatch):
    monkeypatch.setattr("mpitrain.comm.world", lambda: solo)
    settings = tiny.settings(save_every=1) | {"model.head_width": 0}
    run = mpitrain.train(comm=solo, data=corpora.pairs, out=tmp_path / "run", settings=settings)
    args = parse(["export", str(run), "--out", str(tmp_path / "mean"), "--average", "2"])
    args.run(args)
    last = [open_model(solo, run / f"checkpoints/step-0000000{step}.h5", SILENT).file for step in (2, 3)]
    mean = np.mean([file.read("weights/embedding.weight") for file in last], axis=0)
    assert np.allclose(safetensors.load_file(tmp_path / "mean/model.safetensors")["model.shared.weight"], mean)
    assert json.loads((tmp_path / "mean/config.json").read_text())["attention_dropout"] == 0.1


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_has_a_family(preset):
    model = PRESETS[preset].model
    assert exporting.choose_family(model).model_type == ("pegasus" if model.encoder_layers else "gpt2")
    assert exporting.choose_family(dataclasses.replace(model, encoder_layers=0)).model_type == "gpt2"


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"positions": "rotary"}, "model.positions = rotary"),
        ({"kv_heads": 2}, "model.kv_heads = 2"),
        ({"norm_epsilon": 1e-3}, "model.norm_epsilon = 0.001"),
        ({"encoder_layers": 0, "norm_place": "post"}, "model.norm_place = post"),
        ({"encoder_layers": 0, "head_bias": True}, "model.head_bias = true"),
        ({"encoder_layers": 0, "head_width": 4}, "model.head_width = 4"),
        ({"sliding_window": 9}, "model.sliding_window = 9"),
    ],
)
def test_export_names_the_setting_that_no_family_has(changes, named):
    with pytest.raises(InputError, match=f"it has {named}, where"):
        exporting.choose_family(ModelConfig(**changes))


def test_a_delta_net_is_sent_to_a_family_that_has_them():
    model = dataclasses.replace(tiny.model_config("llama", 50), delta_layers=(0,))
    with pytest.raises(InputError, match=r"gated_attention = false.*Qwen3_5ForCausalLM"):
        exporting.choose_family(model)


def test_export_replaces_only_its_own_work(solo, tmp_path):
    folder = exported(solo, tmp_path)
    assert exported(solo, tmp_path) == folder
    for other in ({"family": "llama"}, {"dtype": "float16"}):
        with pytest.raises(InputError, match=r"holds another export.*--overwrite"):
            exported(solo, tmp_path, **other)
    with pytest.raises(InputError, match="is the model itself"):
        export(solo, open_model(solo, folder, SILENT), folder, SILENT, overwrite=True)
    exported(solo, tmp_path, "llama", overwrite=True)
    assert open_pretrained(solo, str(folder), SILENT).model.positions == "rotary"

    def refused(named):
        before = contents(tmp_path)
        with pytest.raises(InputError, match=named):
            exported(solo, tmp_path, overwrite=True)
        assert contents(tmp_path) == before

    (folder / "README.md").write_text("mine")
    refused("is no export")
    (folder / "README.md").unlink()
    safetensors.save_file(safetensors.load_file(folder / "model.safetensors"), tmp_path / "trained elsewhere")
    (tmp_path / "trained elsewhere").replace(folder / "model.safetensors")
    refused("is no export")
    shutil.rmtree(folder)
    folder.write_text("a file")
    refused("cannot write")


def test_an_export_is_as_private_as_its_source_and_its_folder(solo, tmp_path):
    def others_may(path):
        return path.stat().st_mode & 0o077

    (tmp_path / "model").mkdir(mode=0o700)
    assert not others_may(exported(solo, tmp_path))
    source = exported(solo, tmp_path / "other")
    (source / "model.safetensors").chmod(0o600)
    export(solo, open_model(solo, source, SILENT), tmp_path / "copy", SILENT)
    assert others_may(source) and not any(map(others_may, [tmp_path / "copy", *(tmp_path / "copy").iterdir()]))


@pytest.mark.parametrize(("dtype", "bits"), [("bfloat16", 8), ("float16", 11)])
def test_a_rounded_export_says_how_much_of_the_change_it_lost(solo, tmp_path, capsys, dtype, bits):
    start, tuned = Random("llama"), Random("llama")
    tuned.read = lambda parameter, box: start.read(parameter, box).astype(np.float64) + 0.001
    export(solo, tuned, tmp_path / "rounded", Console(True), dtype=dtype, start=start)
    again = open_pretrained(solo, str(tmp_path / "rounded"), SILENT)
    parameters = Transformer(tuned.model).parameters.values()
    exact, rounded = (np.concatenate([each.read(p, p.box).ravel() for p in parameters]) for each in (tuned, again))
    np.testing.assert_allclose(rounded, exact, rtol=2.0**-bits, atol=1e-7)
    lost = 100 * np.sqrt(np.mean(np.square(rounded - exact))) / 0.001
    assert f"lost {lost:.3g}% of the change from the starting model" in capsys.readouterr().err
    assert json.loads((tmp_path / "rounded/config.json").read_text())["dtype"] == dtype


def test_a_file_is_hashed_once_for_each_version(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(tensors, "WORTH_CACHING", 0)
    monkeypatch.setattr(tensors, "SETTLED_SECONDS", -1)
    reads, real = [], hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", lambda *arguments: reads.append(1) or real(*arguments))
    for content in (b"one", b"another"):
        (tmp_path / "weights").write_bytes(content)
        assert {tensors.file_digest(tmp_path / "weights") for _ in range(3)} == {hashlib.sha256(content).hexdigest()}
    (tmp_path / "blobs").mkdir()
    (tmp_path / "blobs" / ("a" * 64)).symlink_to(tmp_path / "weights")
    (tmp_path / "in the hub's cache").symlink_to(tmp_path / "blobs" / ("a" * 64))
    assert (tensors.file_digest(tmp_path / "in the hub's cache"), len(reads)) == ("a" * 64, 2)


@pytest.mark.parametrize("failing", ["write_whole", "publish"])
def test_a_failed_export_leaves_the_earlier_one(solo, tmp_path, monkeypatch, failing):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    exported(solo, tmp_path)
    before = contents(tmp_path)
    monkeypatch.setattr(exporting, failing, full)
    with pytest.raises(MpitrainError, match="model: No space left"):
        exported(solo, tmp_path, "llama", overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("gpt2", {"model_type": "bert"}, "model_type = 'bert' is not supported"),
        ("gpt2", {"activation_function": "mish"}, 'activation_function = "mish"'),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = true"),
        ("gpt2", {"quantization_config": {"bits": 4}}, "quantization_config"),
        ("gpt2", {"n_embd": None}, "n_embd is missing"),
        ("gpt2", {"n_head": "many"}, "must be a whole number"),
        ("gpt2", {"n_layer": 3}, "lack transformer.h.2"),
        ("gpt2", {"n_layer": 1}, "hold h.1"),
        ("gpt2", {"n_inner": 8}, r"has the shape \(22,\), but .* config.json implies \(8,\)"),
        ("gpt2", {"tie_word_embeddings": False}, "lack lm_head.weight"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, 'rope_type = "yarn"'),
        ("llama", {"rope_parameters": {"rope_type": "llama3"}}, "factor is missing"),
        ("llama", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ("llama", {"mlp_bias": True}, "lack model.layers.0.mlp.down_proj.bias"),
        ("llama", {"model_type": "qwen2", "layer_types": ["chunked_attention"] * 2}, "layer_types must list"),
        ("llama", {"model_type": "qwen3", "num_hidden_layers": 10**12}, "num_hidden_layers must be"),
        ("llama", {"model_type": "gemma3_text", "final_logit_softcapping": 30.0}, "final_logit_softcapping = 30"),
        ("marian", {"decoder_ffn_dim": 8}, "decoder_ffn_dim must equal encoder_ffn_dim"),
        ("marian", {"share_encoder_decoder_embeddings": False}, "share_encoder_decoder_embeddings = false"),
    ],
)
def test_import_names_what_it_does_not_support(solo, tmp_path, family, changes, message):
    folder = exported(solo, tmp_path, family)
    edit(folder / "config.json", **changes)
    with pytest.raises(InputError, match=message):
        open_pretrained(solo, str(folder), SILENT)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("model.encoder.embed_positions.weight", np.flip, "not the usual table"),
        ("model.decoder.embed_tokens.weight", lambda table: table + 1, "only one shared embedding"),
        ("model.encoder.layers.0.fc1.weight", lambda values: values.astype(np.int8), "I8; quantised"),
    ],
)
def test_import_names_a_tensor_that_it_would_misread(solo, tmp_path, name, change, message):
    path = exported(solo, tmp_path, "marian") / "model.safetensors"
    stored = safetensors.load_file(path)
    stored[name] = np.ascontiguousarray(change(stored.get(name, stored["model.shared.weight"])))
    safetensors.save_file(stored, path)
    with pytest.raises(InputError, match=message):
        open_pretrained(solo, str(path.parent), SILENT)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"])
def test_a_cut_file_is_named_on_every_rank(comm, common_path, name):
    path = exported(comm, common_path) / name
    comm.on_root(lambda: path.write_bytes(path.read_bytes()[:-9]))
    with pytest.raises(InputError, match=f"{name} is damaged"):
        open_pretrained(comm, str(path.parent), SILENT)


def test_missing_files_come_with_their_cure(solo, tmp_path):
    folder = exported(solo, tmp_path)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(InputError, match=r"no tokenizer\.json.*save_pretrained"):
        open_pretrained(solo, str(folder), SILENT)
    (folder / "model.safetensors").unlink()
    with pytest.raises(InputError, match=r"no weights: none of model\.safetensors"):
        open_pretrained(solo, str(folder), SILENT)


def test_a_tokenizer_that_was_changed_after_the_export_counts(solo, tmp_path):
    path = exported(solo, tmp_path) / "tokenizer.json"
    edit(path, normalizer={"type": "Lowercase"})
    vocabulary = open_pretrained(solo, str(path.parent), SILENT).vocabulary
    assert vocabulary.encode(["AB"]) == Random("gpt2").vocabulary.encode(["ab"])


def test_a_vocabulary_needs_only_the_tokenizer(solo, tmp_path):
    folder = exported(solo, tmp_path, "llama")
    (folder / "original-vocabulary.model").unlink()
    expected = open_model(solo, folder, SILENT).vocabulary.digest
    (folder / "model.safetensors").unlink()
    edit(folder / "config.json", model_type="mamba")
    vocabulary, context, _ = open_vocabulary(solo, folder, SILENT)
    assert (vocabulary.digest, context) == (expected, 64)
    for name in ("config.json", "generation_config.json"):
        (folder / name).unlink()
    vocabulary, context, _ = open_vocabulary(solo, folder, SILENT)
    assert (vocabulary.digest, context) == (expected, None)


def test_without_the_extra(solo, tmp_path, monkeypatch):
    folder = exported(solo, tmp_path)
    for name in ("safetensors", "huggingface_hub", "tokenizers"):
        monkeypatch.setitem(sys.modules, name, None)
    for attempt, message in {str(folder): "", "someone/mistyped": "no folder someone/mistyped"}.items():
        with pytest.raises(InputError, match=rf"{message}.*mpitrain\[hf\]"):
            open_pretrained(solo, attempt, SILENT)


@pytest.fixture
def silent_hub(tmp_path, monkeypatch):
    """An empty cache, and a hub that takes connections and never answers."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(hub, "ANSWER_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", f"http://127.0.0.1:{server.getsockname()[1]}")
        yield server


@pytest.mark.parametrize(
    "name", ["", "./run", "/no/such/run", "runs/a/b", "my run", "run/", "runs/mistyped", "runs/gone@3"]
)
def test_a_path_is_not_taken_for_a_name(solo, silent_hub, tmp_path, monkeypatch, name):
    (tmp_path / "runs").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="there is no run, checkpoint or model folder"):
        open_pretrained(solo, name, SILENT)


def test_a_name_that_the_hub_does_not_know(solo, silent_hub):
    class NotFound(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(404)

    threading.Thread(target=lambda: NotFound(*silent_hub.accept(), None), daemon=True).start()
    with pytest.raises(InputError, match=r"no folder someone/mistyped, and .* no such model \(HTTP 404"):
        open_pretrained(solo, "someone/mistyped", SILENT)


def test_a_node_without_a_network_uses_the_cache(solo, silent_hub, tmp_path):
    repository, commit = tmp_path / "cache/models--someone--model", "0" * 40
    folder = shutil.copytree(exported(solo, tmp_path), repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    assert open_pretrained(solo, "someone/model", SILENT).model == Random("gpt2").model
    (folder / "model.safetensors").unlink()
    assert open_shape(solo, "someone/model", SILENT) == Random("gpt2").model
    with pytest.raises(InputError, match="run `hf download someone/model` on a node with a network"):
        open_pretrained(solo, "someone/model", SILENT)


def test_a_revision_is_taken_by_name_and_pinned(solo, silent_hub, tmp_path):
    repository = tmp_path / "cache/models--someone--model"
    for revision, family, commit in [("main", "gpt2", "0" * 40), ("step-1000", "llama", "1" * 40)]:
        shutil.copytree(exported(solo, tmp_path, family, overwrite=True), repository / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        saved = open_model(solo, f"someone/model@{revision}", SILENT)
        assert (saved.model, saved.source) == (Random(family).model, f"someone/model@{commit}")
        assert open_model(solo, saved.source, SILENT).digest == saved.digest
    assert open_model(solo, "someone/model", SILENT).digest != saved.digest
    with pytest.raises(InputError, match="`hf download someone/model --revision v2`"):
        open_model(solo, "someone/model@v2", SILENT)
