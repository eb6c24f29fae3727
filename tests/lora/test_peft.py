"""LoRA here is PEFT's: the same steps from the same start, and adapters that pass both ways."""

import functools
import json
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.data.batches import Batches
from mpitrain.data.corpus import Corpus
from mpitrain.errors import InputError
from mpitrain.weights.huggingface import export, export_adapter
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.huggingface import peer
from tests.huggingface.ours import SILENT
from tests.huggingface.peer import PAIRS, torch
from tests.huggingface.test_folders import edit

peft = pytest.importorskip("peft", reason="oracle: PEFT is not installed")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
TRAINING = {"batch_tokens": 48, "lr": 0.003, "warmup": 0, "decay": "constant", "weight_decay": 0.1, "clip": 1.0}
TRAINING |= {"dropout": 0, "label_smoothing": 0, "eval_every": 0, "beta2": 0.99, "epsilon": 1e-8}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.cache(lambda name: peer.save_random(tmp_path_factory.mktemp(name), name))


def their_adapter(base, out, **settings):
    torch.manual_seed(2)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    model = peft.get_peft_model(peer.load(base), config).eval()
    model.save_pretrained(out)
    return model


def corpus_for(solo, base, folder):
    source, target = tiny.write_pairs(folder, "train", PAIRS[:30])
    translates = json.loads((base / "config.json").read_text()).get("is_encoder_decoder")
    files = {"source": source, "target": target} if translates else {"text": source}
    return mpitrain.prepare(folder / "corpus.h5", comm=solo, vocab=base, **files)


def train(solo, corpus, out, init, window=0, **changes):
    settings = {f"train.{key}": value for key, value in (TRAINING | changes).items()} | {"data.window": window}
    return mpitrain.train(comm=solo, data=corpus, out=out, init=init, settings=settings)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_twenty_steps_follow_peft(solo, folder_of, tmp_path, name):
    base, corpus = folder_of(name), corpus_for(solo, folder_of(name), tmp_path)
    model = their_adapter(base, tmp_path / "start")
    run = train(solo, corpus, tmp_path / "run", tmp_path / "start", window=16, steps=20)

    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.003, betas=(0.9, 0.99), eps=1e-8, weight_decay=0.1)
    batches, losses = Batches([Corpus(corpus)], [1], 1, 16), []
    position = batches.first
    for _ in range(20):
        batch, position = batches.take(position, 48)
        inputs, labels = (
            torch.tensor(ids.astype(np.int64)).split(np.diff(batch.target_offsets).tolist())
            for ids in (batch.inputs, batch.labels)
        )
        logits = torch.cat([model(input_ids=ids[None]).logits[0] for ids in inputs])
        loss = torch.nn.functional.cross_entropy(logits, torch.cat(labels))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    print(f"{name}: {np.abs(tiny.curve(run)[:, 3] - losses).max():.1e}")
    np.testing.assert_allclose(tiny.curve(run)[:, 3], losses, rtol=0, atol=1e-4)
    assert peer.logit_error(solo, open_model(solo, run, SILENT), model) < 1e-4
    assert peer.logit_error(solo, open_model(solo, base, SILENT), model) > 1e-2


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gemma3", []),
        ("gpt2", []),
        ("t5-gated", ["q", "wi_1"]),
        ("bart", ["decoder.1.*.value"]),
        ("qwen3.5", ["in_proj_qkv", "in_proj_b", "q_proj"]),
        ("qwen3.5-moe", []),
        ("mixtral", []),
        ("qwen3_moe", ["q_proj", "down_proj"]),
        ("olmoe", ["gate", "up"]),
        ("granitemoe", []),
    ],
)
def test_peft_and_transformers_load_the_exports(solo, folder_of, tmp_path, name, targets):
    base = folder_of(name)
    corpus = corpus_for(solo, base, tmp_path)
    chosen = {"lora_targets": targets} if targets else {}
    run = train(solo, corpus, tmp_path / "run", base, steps=3, lr=0.05, lora_rank=2, **chosen)
    tuned = open_model(solo, run, SILENT)
    export_adapter(solo, tuned, tmp_path / "adapter", SILENT)
    export(solo, tuned, tmp_path / "merged", SILENT)
    auto = peft.AutoPeftModelForSeq2SeqLM if tuned.model.is_encoder_decoder else peft.AutoPeftModelForCausalLM
    adapted = auto.from_pretrained(tmp_path / "adapter")
    assert sum(p.numel() for key, p in adapted.named_parameters() if "lora_" in key) == tiny.tensors(run).size
    for model in (adapted, peer.load(tmp_path / "merged")):
        assert peer.logit_error(solo, tuned, model) < 1e-5
    assert peer.logit_error(solo, tuned, peer.load(base)) > 1e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen2", {"use_rslora": True}),
        ("mbart", {"target_modules": ["k_proj", "fc2"], "layers_to_transform": [0]}),
        ("qwen3.5", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ["v_proj"], "target_parameters": ["gate_up_proj", "mlp.experts.down_proj"]}),
    ],
)
def test_an_adapter_of_peft_is_a_model(solo, folder_of, tmp_path, name, settings):
    model = their_adapter(folder_of(name), tmp_path / "safe", init_lora_weights=False, **settings)
    model.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    for folder in ("safe", "pickled"):
        assert peer.logit_error(solo, open_model(solo, tmp_path / folder, SILENT), model) < 1e-5


TABLES = ["embed_tokens", "lm_head"]
AMENDMENTS = {
    "saved tables": {"modules_to_save": TABLES},
    "saved head and norms": {"modules_to_save": ["lm_head", "norm"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved and still tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "adapted tables": {"target_modules": ["q_proj", *TABLES]},
    "adapted embedding alone": {"target_modules": ["embed_tokens"]},
    "adapted and still tied": {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
    "some rows": {"trainable_token_indices": [3, 300, 17]},
    "biases": {"bias": "all"},
    "more tokens": {"rows": 320},
    "more tokens, saved": {"rows": 320, "modules_to_save": TABLES},
}


@pytest.mark.parametrize("name", ["llama3", "llama-biases"], ids=["untied", "tied"])
@pytest.mark.parametrize("kind", AMENDMENTS)
def test_an_adapter_with_more_than_projections(solo, folder_of, tmp_path, name, kind):
    settings = {"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM"} | AMENDMENTS[kind]
    torch.manual_seed(2)
    base = peer.load(folder_of(name))
    base.resize_token_embeddings(settings.pop("rows", 307), mean_resizing=False)
    model = peft.get_peft_model(base, peft.LoraConfig(**settings)).eval()
    for weight in (weight for weight in model.parameters() if weight.requires_grad):
        weight.data.normal_(0, 0.3)
    model.save_pretrained(tmp_path)
    assert peer.logit_error(solo, open_model(solo, tmp_path, SILENT), model, inputs=[2, 3, 17, 9, 5]) < 1e-5


def test_a_fine_tune_starts_from_an_adapter_with_a_saved_head(solo, folder_of, tmp_path):
    model = their_adapter(
        folder_of("qwen3"), tmp_path / "adapter", init_lora_weights=False, modules_to_save=["lm_head"]
    )
    corpus = corpus_for(solo, folder_of("qwen3"), tmp_path)
    run = train(solo, corpus, tmp_path / "run", tmp_path / "adapter", window=16, steps=1, lr=1e-9, lora_rank=2)
    export(solo, open_model(solo, run, SILENT), tmp_path / "export", SILENT)
    for folder in (run, tmp_path / "export"):
        assert peer.logit_error(solo, open_model(solo, folder, SILENT), model) < 1e-5


def test_what_an_adapter_cannot_be_is_named(solo, folder_of, tmp_path):
    their_adapter(folder_of("llama"), tmp_path / "good")
    quantised = shutil.copytree(folder_of("llama"), tmp_path / "quantised")
    edit(quantised / "config.json", quantization_config={"load_in_4bit": True})
    for changes, message in [
        ({"use_dora": True}, "use_dora = true is not supported"),
        ({"peft_type": "IA3"}, 'peft_type = "IA3"'),
        ({"init_lora_weights": "pissa"}, 'init_lora_weights = "pissa"'),
        ({"base_model_name_or_path": str(quantised)}, r"base_model_name_or_path.*unquantised original will do"),
        ({"r": 5}, r"has the shape \(4, 24\)"),
        ({"base_model_name_or_path": None}, "does not name its base model"),
        ({"base_model_name_or_path": "/no/such/base"}, "needs its base model /no/such/base"),
        ({"base_model_name_or_path": str(tmp_path / "bad")}, "is its own base"),
        ({"base_model_name_or_path": str(folder_of("gpt2"))}, "no tensor adapts a projection"),
    ]:
        config = shutil.copytree(tmp_path / "good", tmp_path / "bad", dirs_exist_ok=True) / "adapter_config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))
        with pytest.raises(InputError, match=message):
            open_model(solo, tmp_path / "bad", SILENT)
