"""The rows of the table of lives: each kind of run, with the toy task that it learns. A new kind is one entry."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tests import toys
from tests.lives import published, records
from tests.lives.tasks import (
    Chat,
    Continuation,
    PreferredChat,
    PreferredTranslation,
    RewardedChat,
    RewardedTranslation,
    Shards,
    Task,
    Translation,
)

SHAPE = {"model.decoder_layers": 1, "model.width": 32, "model.heads": 4, "model.ffn_width": 32}
TRANSLATOR = SHAPE | {"model.encoder_layers": 1, "model.scale_embeddings": False}
LLAMA = {"model.positions": "rotary", "model.norm": "rms", "model.activation": "silu", "model.gated": True}
SMALL = {"model.heads": 2, "model.rotary_base": 100, "model.initial_weights": "fan-in"}
PACKED = {"data.window": 64, "train.batch_tokens": 192}
LANGUAGE_MODEL = SHAPE | LLAMA | SMALL | PACKED | {"model.biases": False}
MUON = {"train.optimizer": "muon", "train.lr": 0.02}
QWEN3_5 = {"model.delta_layers": [0], "model.gated_attention": True, "model.qk_norm": True, "model.decoder_layers": 2}
LORA = {"train.lora_rank": 4}
BPE = {"vocab_type": "bpe"}
GRPO = {"train.rewards": ["exact"], "train.batch_prompts": 2, "train.group_size": 4, "train.max_new_tokens": 8}
GRPO |= {"train.sample_temperature": 1.5, "train.lr": 3e-4, "train.batch_tokens": None}
TAGS = ["<2de>", "<2en>"]


@dataclass(frozen=True)
class Kind:
    tasks: list[Task]
    """A corpus is made of each."""
    settings: dict = field(default_factory=dict)
    base: str | Callable | None = None
    """What it starts from: another kind's `KIND/run` or `KIND/exported`, or what this function saves in a folder."""
    teacher: str | None = None
    """Another kind, whose run it learns from."""
    anneal: int = 0
    """Above 0, it is a branch of its base, and ends after so many steps."""
    layout: str = "--zero 3"
    """In which it resumes on two ranks."""
    refusals: dict[str, str] = field(default_factory=dict)
    """For a column that cannot be, the words that give the reason."""


KINDS = {
    "pairs": Kind([Translation()], TRANSLATOR, layout="--pp 2"),
    "prefix": Kind([Translation(options={"symbols": TAGS, "prefix": "<2de> "})], TRANSLATOR | MUON),
    "languages": Kind(
        [
            Translation(target="de", options={"symbols": TAGS, "prefix": "<2de> "}, choice=("--prefix", "<2de> ")),
            Translation(target="en", options={"prefix": "<2en> "}, choice=("--prefix", "<2en> ")),
        ],
        TRANSLATOR | MUON,
        layout="--tp 2",
    ),
    "text": Kind([Continuation(options=BPE)], LANGUAGE_MODEL | MUON, layout="--cp 2"),
    "delta": Kind([Continuation(options=BPE)], LANGUAGE_MODEL | MUON | QWEN3_5, layout="--cp 2"),
    "mup": Kind([Continuation(options=BPE)], LANGUAGE_MODEL | MUON | {"model.mup_base_width": 16}, layout="--tp 2"),
    "experts": Kind([Continuation(options=BPE)], LANGUAGE_MODEL | MUON | {"model.experts": 3}, layout="--ep 2"),
    "chat": Kind([Chat()], base=toys.save_chat_model, layout="--tp 2 --sequence-parallel"),
    "lora": Kind([Chat(form="{} eins")], LORA, base="chat/exported"),
    "frozen": Kind(
        [Translation(target="en", options={"target_prefix": "eins "})],
        {"train.freeze": ["encoder.*"]},
        base="pairs/run",
        layout="--zero 2",
    ),
    "published": Kind([Translation(options={"prefix": "translate: "})], MUON, base=published.save_t5),
    "symbols": Kind(
        [Chat(form="{}<de>", options={"symbols": ["<de>"]})],
        LORA,
        base="chat/run",
        layout="--tp 2",
        refusals={"export_adapter": "tokens or sublayers that its base lacks", "start_another": "export it"},
    ),
    "shards": Kind([Shards()], MUON | PACKED | {"data.isolate_documents": True}, base=toys.save_chat_model),
    "mixed": Kind([Chat(), Continuation(source="de")], MUON | PACKED, base=toys.save_chat_model),
    "branch": Kind([Chat(), Chat(source="fr")], base="mixed/run@75", anneal=75, layout="--zero 1"),
    "tools": Kind([Chat(record=records.with_a_tool_call, says="f(n={})")], MUON, base=records.save_agent),
    "reasoning": Kind([Chat(record=records.with_reasoning, says="[{}]!")], MUON, base=records.save_agent),
    "masks": Kind([Chat(record=records.with_a_masked_answer)], MUON, base=toys.save_chat_model),
    "grpo": Kind([RewardedChat()], GRPO | LORA | {"train.beta": 0.1}, base="chat/exported"),
    "grpo-pairs": Kind([RewardedTranslation(options={"prefix": "<2de> "})], GRPO, base="prefix/run", layout="--pp 2"),
    "dpo": Kind([PreferredChat()], {"train.beta": 2.0, "train.lr": 3e-4}, base="chat/exported", layout="--cp 2"),
    "cpo": Kind([PreferredTranslation(target="en")], {"train.loss": "cpo"}, base="pairs/run", layout="--pp 2"),
    "distill": Kind([Translation()], TRANSLATOR, teacher="pairs"),
    "codes": Kind(
        [Translation(source="fr", options={"source_lang": "fra_Latn", "target_lang": "deu_Latn"})],
        MUON,
        base=published.save_nllb,
    ),
}
QUICK = ("pairs", "prefix", "languages", "text", "chat", "lora", "frozen", "symbols")
"""The rows that `make test` runs. The others are marked slow."""
