"""The settings of each published family give one process's numbers in every layout."""

import pytest

from tests.model.runs import SP, assert_layout_matches, ids

WINDOWS = {"sliding_window": 5, "full_attention_layers": [1]}
LLAMA3 = {"rotary_scaling": "llama3", "rotary_factor": 8, "rotary_original_context": 16, "rotary_base": 50}
GEMMA3 = {"qk_norm": True, "norm_place": "sandwich", "attention_scale_width": 3, "sliding_rotary_base": 20}
GEMMA3 |= {"rotary_scaling": "linear", "rotary_factor": 4, "tied_embeddings": True, **WINDOWS}
FAMILIES = {
    "llama3": ("llama", LLAMA3),
    "mistral": ("llama", {"sliding_window": 5}),
    "qwen2": ("llama", {"biased_projections": ["query", "key", "value"], **WINDOWS}),
    "qwen3": ("llama", {"qk_norm": True}),
    "gemma3": ("llama", GEMMA3),
    "bart": ("marian", {"positions": "learned", "embedding_norm": True}),
    "mbart": ("translator", {"positions": "learned", "embedding_norm": True}),
    "m2m_100": ("translator", {"sinusoids": "fairseq", "first_sinusoid": 2}),
    "mt5": ("t5", {"scale_logits": False, "tied_embeddings": False}),
}
TABLE = [
    ("llama3", 4, {"tp": 2, "cp": 2}),
    ("mistral", 4, {"cp": 2, "pp": 2, "micro_batches": 2}),
    ("qwen2", 4, {"tp": 2, "zero": 2, **SP}),
    ("qwen3", 4, {"tp": 2, "zero": 1}),
    ("gemma3", 1, {"recompute": True, "micro_batches": 2}),
    ("gemma3", 8, {"tp": 2, "cp": 2, "pp": 2, **SP, "schedule": "zero-bubble", "zero": 3, "micro_batches": 2}),
    ("bart", 4, {"tp": 2, **SP, "zero": 3, "recompute": True}),
    ("mbart", 4, {"tp": 2, "pp": 2, "micro_batches": 2}),
    ("m2m_100", 4, {"cp": 2, "pp": 2, "micro_batches": 2}),
    ("mt5", 4, {"tp": 2, "zero": 3}),
]


@pytest.mark.parametrize(("name", "ranks", "layout"), TABLE, ids=ids)
def test_a_family_matches_one_process(comm, solo, corpora, common_path, name, ranks, layout):
    family, shape = FAMILIES[name]
    settings = {f"model.{key}": value for key, value in shape.items()}
    assert_layout_matches(comm, solo, corpora, common_path, family, settings, ranks, layout)
