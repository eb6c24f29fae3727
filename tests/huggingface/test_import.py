"""Small random models of each family compute here what they compute in Transformers."""

import contextlib
import shutil

import numpy as np
import pytest

import mpitrain
from mpitrain.data.corpus import Corpus
from mpitrain.decode import introspection
from mpitrain.weights.huggingface import open_pretrained
from tests import tiny
from tests.huggingface import peer
from tests.huggingface.ours import SILENT, engine_of, our_gradients
from tests.huggingface.peer import MODELS, PAIRS, SOURCES, TARGETS, torch, transformers


def opened(solo, folder):
    return open_pretrained(solo, str(folder), SILENT)


@pytest.mark.parametrize("name", MODELS)
def test_logits_match(solo, random_folder, name):
    saved, model = opened(solo, random_folder(name)), peer.load(random_folder(name), torch.float64)
    assert peer.logit_error(solo, saved, model) < 1e-6
    assert peer.logit_error(solo, saved, model, precision="float32") < 1e-4


@pytest.mark.parametrize("name", MODELS)
def test_gradients_match(solo, random_folder, tmp_path, name):
    saved, model = opened(solo, random_folder(name)), peer.load(random_folder(name), torch.float64)
    examples = [
        (peer.random_ids(saved, n + 3), ids[1:], ids[:-1]) for n in (4, 17) if (ids := peer.random_ids(saved, n))
    ]
    peer.replace_by_gradients(model, examples)
    model.save_pretrained(shutil.copytree(random_folder(name), tmp_path / "gradients"))
    theirs, ours = opened(solo, tmp_path / "gradients"), our_gradients(solo, saved, examples)
    largest = max(np.abs(gradient).max() for gradient in ours.values())
    for parameter, gradient in ours.items():
        expected = theirs.read(parameter, parameter.box)
        limit = 1e-5 * np.abs(expected).max() + 1e-9 * largest  # a key's bias has no gradient at all
        assert np.abs(gradient - expected).max() < limit, parameter.name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["gpt2", "pegasus"])
def test_half_precision_in_several_files(solo, random_folder, tmp_path, name, dtype):
    peer.load(random_folder(name), dtype).save_pretrained(tmp_path, max_shard_size="10KB")
    peer.save_tokenizer(tmp_path, name)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    rounded_sinusoids = 1e-2 if name == "pegasus" else 0
    assert peer.logit_error(solo, opened(solo, tmp_path), peer.load(tmp_path)) < 1e-5 + rounded_sinusoids


def test_weights_saved_without_the_head_class(solo, random_folder, tmp_path):
    model = peer.load(random_folder("gpt2"))
    model.transformer.save_pretrained(shutil.copytree(random_folder("gpt2"), tmp_path / "bare"))
    assert peer.logit_error(solo, opened(solo, tmp_path / "bare"), model) < 1e-5


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_text_part_of_a_model_that_sees_images(solo, tmp_path, name):
    """As Qwen3.5 is published. The text is longer than two chunks, and goes through the fast kernels at once."""
    model_type, text = MODELS[name]
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 24}
    parts = {"text_config": text, "vision_config": vision, "tie_word_embeddings": True}
    torch.manual_seed(1)
    model = transformers.AutoModelForImageTextToText.from_config(
        transformers.AutoConfig.for_model(model_type.removesuffix("_text"), **parts)
    )
    for key, tensor in model.state_dict().items():
        tensor.normal_(-3 * ("A_log" in key), 0.3)
    model.save_pretrained(tmp_path)
    peer.save_tokenizer(tmp_path, model_type)
    saved = opened(solo, tmp_path)
    ids = peer.random_ids(saved, 150)
    theirs = peer.their_logits(model, [], ids).detach().numpy()
    with contextlib.closing(engine_of(solo, saved, precision="float32")) as engine:
        assert np.abs(introspection.logits(engine, [], ids) - theirs).max() < 1e-5 * np.ptp(theirs)


@pytest.mark.parametrize(
    "name", ["gpt2", "llama", "qwen3.5", "qwen3.5-moe", "mixtral", "qwen3_moe", "olmoe", "granitemoe"]
)
def test_generation_starts_as_the_tokenizer_does(solo, random_folder, name):
    folder = random_folder(name)
    tokenizer, vocabulary = transformers.AutoTokenizer.from_pretrained(folder), opened(solo, folder).vocabulary
    assert (vocabulary.start_id, vocabulary.end_id) == (1 if name == "gpt2" else 2, 1)
    beyond = list(range(vocabulary.size, 307))
    ids = peer.load(folder).generate(
        **tokenizer("A dog", return_tensors="pt"), max_new_tokens=9, suppress_tokens=beyond
    )
    ours = mpitrain.load(folder, comm=solo, precision="float64").generate("A dog", 9, temperature=0)
    assert ours == tokenizer.decode(ids[0], skip_special_tokens=True)


@pytest.mark.filterwarnings("ignore:Recommended")
def test_marian_encodes_each_side_in_its_own_way(solo, random_folder, tmp_path):
    folder, odd = random_folder("marian"), [(SOURCES[0], "ein ☃ <unk> ﬁn"), (TARGETS[0], SOURCES[0])]
    tokenizer, pairs = transformers.AutoTokenizer.from_pretrained(folder), PAIRS[:20] + odd
    source, target = tiny.write_pairs(tmp_path, "train", pairs)
    files = {"source": source, "target": target, "valid_source": source, "valid_target": target}
    corpus = Corpus(mpitrain.prepare(tmp_path / "corpus.h5", comm=solo, vocab=folder, **files))
    encoded = [tokenizer(source, text_target=target) for source, target in pairs]
    assert corpus.file.read("valid/tokens").tolist() == [n for pair in encoded for n in pair.input_ids + pair.labels]
    assert encoded[0].labels != encoded[-1].input_ids
    labels = [pair.labels for pair in encoded]
    assert corpus.vocabulary.decode(labels) == tokenizer.batch_decode(labels, skip_special_tokens=True)
    assert corpus.vocabulary.decode(labels[:20]) == TARGETS[:20]
