"""What is trained or fine-tuned here loads in stock Transformers, and computes the same there."""

import pytest

import mpitrain
from mpitrain.weights.huggingface import export
from mpitrain.weights.opening import open_model
from tests import tiny
from tests.huggingface import peer
from tests.huggingface.ours import SILENT
from tests.huggingface.peer import MODELS, PAIRS, SOURCES, torch, transformers

SMALL = {"decoder_layers": 2, "width": 16, "heads": 4, "ffn_width": 24, "context": 256}
TRAINED = {
    "pre-norm": ("PegasusForConditionalGeneration", "pairs", "tiny", {"encoder_layers": 1}),
    "untied": ("PegasusForConditionalGeneration", "pairs", "tiny", {"tied_embeddings": False, "biases": False}),
    "post-norm": ("MarianMTModel", "pairs", "tiny", tiny.FAMILIES["marian"]),
    "t5": ("T5ForConditionalGeneration", "pairs", "tiny", tiny.FAMILIES["t5"]),
    "gpt2": ("GPT2LMHeadModel", "text", "gpt2", {}),
    "no biases": ("GPT2LMHeadModel", "text", "gpt2", {"biases": False, "activation": "gelu"}),
    "sinusoidal": ("GPT2LMHeadModel", "text", "tiny", {}),
    "muP": ("GPT2LMHeadModel", "text", "gpt2", {"mup_base_width": 4}),
    "muP translator": ("PegasusForConditionalGeneration", "pairs", "tiny", {"mup_base_width": 4}),
    "delta": ("Qwen3_5ForCausalLM", "text", "gpt2", tiny.QWEN3_5 | {"kv_heads": 2, "delta_key_heads": 2}),
    "llama": ("LlamaForCausalLM", "text", "gpt2", tiny.FAMILIES["llama"] | {"kv_heads": 2, "head_width": 6}),
}


def train(solo, corpus, out, settings, **flags):
    flags |= {"steps": 3, "batch_tokens": 60, "lr": 0.1, "warmup": 1, "eval_every": 0, "precision": "float64"}
    return open_model(solo, mpitrain.train(comm=solo, data=corpus, out=out, settings=settings, **flags), SILENT)


@pytest.mark.parametrize("name", TRAINED)
def test_a_model_trained_here(solo, corpora, tmp_path, name):
    architecture, kind, preset, shape = TRAINED[name]
    settings = {f"model.{key}": value for key, value in (SMALL | shape).items()}
    saved, out = train(solo, getattr(corpora, kind), tmp_path / "run", settings, preset=preset), tmp_path / "export"
    export(solo, saved, out, SILENT)
    model, tokenizer = peer.load(out, torch.float64), transformers.AutoTokenizer.from_pretrained(out)
    assert type(model).__name__ == architecture
    assert peer.logit_error(solo, saved, model) < 1e-5

    again = open_model(solo, out, SILENT)
    assert (again.vocabulary.digest, again.spec.window) == (saved.vocabulary.digest, saved.spec.window)
    assert peer.logit_error(solo, again, model) < 1e-5

    prompt = SOURCES[0][:8]
    ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=12)
    theirs, ours = tokenizer.decode(ids[0], skip_special_tokens=True), mpitrain.load(out, comm=solo)
    if kind == "text":
        assert theirs == ours.generate(prompt, 12, temperature=0)


@pytest.mark.filterwarnings("ignore:Recommended")
@pytest.mark.parametrize("name", MODELS)
def test_a_fine_tuned_import_needs_only_its_checkpoint(solo, random_folder, tmp_path, name):
    folder, (source, target) = random_folder(name), tiny.write_pairs(tmp_path, "train", PAIRS[:20])
    original = open_model(solo, folder, SILENT)
    files = {"source": source, "target": target} if original.model.is_encoder_decoder else {"text": source}
    corpus = mpitrain.prepare(tmp_path / "corpus.h5", comm=solo, vocab=folder, **files)
    saved, out = train(solo, corpus, tmp_path / "run", {}, init=folder), tmp_path / "export"
    export(solo, saved, out, SILENT)
    model = peer.load(out, torch.float64)
    assert type(model) is type(peer.load(folder))
    assert peer.logit_error(solo, saved, model) < 1e-5 < 1e-2 < peer.logit_error(solo, original, model)

    again = open_model(solo, out, SILENT)
    assert (again.model, again.vocabulary.digest) == (original.model, original.vocabulary.digest)
    before, after = map(transformers.AutoTokenizer.from_pretrained, (folder, out))
    assert after(SOURCES[0], text_target=PAIRS[0][1]) == before(SOURCES[0], text_target=PAIRS[0][1])
    assert (after.special_tokens_map, after.chat_template) == (before.special_tokens_map, before.chat_template)


def test_a_translator_says_the_same_with_no_arguments(solo, tmp_path):
    """It has learnt four sentences, so that its translations end by themselves."""
    source, target = tiny.write_pairs(tmp_path, "train", PAIRS[:4])
    files = {"source": source, "target": target, "valid_source": source, "valid_target": target}
    corpus = mpitrain.prepare(tmp_path / "corpus.h5", comm=solo, vocab_type="bpe", **files)
    shape = {"model.encoder_layers": 1, "model.decoder_layers": 1, "model.width": 32, "model.ffn_width": 64}
    flags = {"steps": 80, "batch_tokens": 100, "lr": 0.02, "warmup": 10, "dropout": 0, "eval_every": 0, "threads": 1}
    run = mpitrain.train(comm=solo, data=corpus, out=tmp_path / "run", settings=shape, **flags)
    export(solo, open_model(solo, run, SILENT), tmp_path / "export", SILENT)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    ids = peer.load(tmp_path / "export").generate(**tokenizer(SOURCES[:4], padding=True, return_tensors="pt"))
    ours = mpitrain.load(run, comm=solo).translate(SOURCES[:4], beam=1)
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == ours == peer.TARGETS[:4]
