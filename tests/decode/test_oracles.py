"""Inference against Transformers and lm-evaluation-harness."""

import numpy as np
import pytest

import mpitrain
from mpitrain.console import Console
from mpitrain.errors import MpitrainError
from mpitrain.weights.huggingface import hub
from tests.huggingface import peer
from tests.huggingface.peer import torch, transformers

PROMPTS = ["The dog sees", "A", "The old cat and the <s> small dog sleep in the garden"]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return peer.save_random(tmp_path_factory.mktemp("llama"), "llama")


def both(solo, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return mpitrain.load(folder, comm=solo, precision="float64"), peer.load(folder, torch.float64), tokenizer


def their_logprob(model, source, inputs, labels):
    logprobs = peer.their_logits(model, source, inputs).log_softmax(-1)[-len(labels) :]
    return logprobs[range(len(labels)), labels].sum().item()


def test_a_language_model_generates_and_scores_as_in_transformers(solo, llama):
    ours, theirs, tokenizer = both(solo, llama)
    for prompt, text in zip(PROMPTS, ours.generate(PROMPTS, 8, temperature=0), strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        whole = theirs.generate(ids, max_new_tokens=8, do_sample=False)[0, ids.shape[1] :]
        assert text == prompt + tokenizer.decode(whole, skip_special_tokens=True)
    for prompt, score in zip(PROMPTS, ours.score(PROMPTS, [" the cat."] * 3), strict=True):
        labels = tokenizer(" the cat.", add_special_tokens=False).input_ids
        expected = their_logprob(theirs, [], tokenizer(prompt).input_ids + labels[:-1], labels)
        assert score == pytest.approx({"logprob": expected, "tokens": len(labels)}, rel=1e-5)


@pytest.mark.parametrize("name", ["llama", "t5", "marian"])
def test_hidden_states_and_logits_are_those_of_transformers(solo, tmp_path, name):
    ours, theirs, tokenizer = both(solo, peer.save_random(tmp_path, name))
    inputs, target = {"input_ids": tokenizer(PROMPTS[0], return_tensors="pt").input_ids}, None
    if theirs.config.is_encoder_decoder:
        target = "Der Hund"
        inputs["labels"] = tokenizer(text_target=target, return_tensors="pt").input_ids
    with torch.no_grad():
        found = theirs(**inputs, output_hidden_states=True)
    pairs = [(ours.logits(PROMPTS[0], target), found.logits[0])]
    pairs += [
        (
            ours.hidden_states(PROMPTS[0], target),
            torch.cat(found.decoder_hidden_states if target else found.hidden_states),
        )
    ]
    if target:
        pairs += [(ours.hidden_states(PROMPTS[0]), torch.cat(found.encoder_hidden_states))]
    for our_values, their_values in pairs:
        np.testing.assert_allclose(our_values, their_values, atol=1e-4)


@pytest.mark.slow
def test_n_best_lists_and_scores_of_t5_agree_with_transformers(solo):
    try:
        folder = hub.locate("google-t5/t5-small", Console(False))
    except MpitrainError as error:
        pytest.skip(f"oracle: needs a download: {error}")
    ours, theirs = mpitrain.load(folder, comm=solo), peer.load(folder)
    tokenizer, prefix = transformers.AutoTokenizer.from_pretrained(folder), "translate English to German: "
    lines = [
        "The twelve painters walked along the river.",
        "Nobody knew where the key was.",
        "She wrote a long letter to her brother.",
    ]
    worst = 0
    for line, hypotheses in zip(lines, ours.translate(lines, 8, 0.0, prefix, nbest=3), strict=True):
        source = tokenizer(prefix + line, return_tensors="pt").input_ids
        search = {"num_beams": 8, "num_return_sequences": 3, "length_penalty": 0.0, "early_stopping": "never"}
        found = theirs.generate(source, **search, max_new_tokens=40, output_scores=True, return_dict_in_generate=True)
        texts = [each["text"] for each in hypotheses]
        assert texts == tokenizer.batch_decode(found.sequences, skip_special_tokens=True)
        errors = [
            each["score"] - score for each, score in zip(hypotheses, found.sequences_scores.tolist(), strict=True)
        ]
        for text, score in zip(texts, ours.score([line] * 3, texts, prefix), strict=True):
            labels = tokenizer(text).input_ids
            errors.append(score["logprob"] - their_logprob(theirs, source[0].tolist(), [0, *labels[:-1]], labels))
        worst = max(worst, *np.abs(errors))
    print(f"t5-small: log-probabilities differ by at most {worst:.1e}")
    assert worst < 1e-4


@pytest.mark.slow
def test_the_harness_gets_what_its_own_model_gives(solo, llama):
    pytest.importorskip("lm_eval", reason="oracle: needs lm-evaluation-harness")
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import get_model
    from lm_eval.models.huggingface import HFLM

    import mpitrain.harness

    assert get_model("mpitrain") is mpitrain.harness.HarnessModel
    ours = get_model("mpitrain").create_from_arg_string(
        f"model={llama}", {"batch_size": 1, "device": "cuda:0", "comm": solo}
    )
    theirs = HFLM(str(llama), device="cpu", dtype="float32", add_bos_token=True)
    greedy = ours.generate_until([Instance("generate_until", {}, (PROMPTS[0], {"max_gen_toks": 1}), 0)])[0]
    requests = {
        "loglikelihood": [(PROMPTS[0], " the cat"), ("", "The dog"), ("A cat ", "sleeps"), (PROMPTS[0], greedy)],
        "loglikelihood_rolling": [(PROMPTS[0],), (" ".join(PROMPTS * 8),)],
        "generate_until": [(prompt, {"until": ["e"], "max_gen_toks": 5 + len(prompt) % 2}) for prompt in PROMPTS],
    }
    for kind, arguments in requests.items():
        instances = [Instance(kind, {}, each, 0) for each in arguments]
        for our_result, their_result in zip(
            getattr(ours, kind)(instances), getattr(theirs, kind)(instances), strict=True
        ):
            assert our_result == (their_result if kind == "generate_until" else pytest.approx(their_result, rel=1e-4))
