"""The settings that have a flag of their own on the command line, and a keyword in Python."""

from collections.abc import Iterable, Mapping
from typing import Any

from mpitrain.config.help import help_of
from mpitrain.config.toml import nearest
from mpitrain.errors import InputError

TRAINING = {
    "data": "data.corpora",
    "preset": "train.preset",
    "init": "train.init",
    "branch": "train.branch",
    "lora": "train.lora_rank",
    "loss": "train.loss",
    "teacher": "train.teacher",
    "reward": "train.rewards",
    "steps": "train.steps",
    "epochs": "train.epochs",
    "total_tokens": "train.total_tokens",
    "anneal": "train.anneal",
    "skip_steps": "train.skip_steps",
    "batch_tokens": "train.batch_tokens",
    "lr": "train.lr",
    "warmup": "train.warmup",
    "dropout": "train.dropout",
    "seed": "train.seed",
    "bitwise": "train.bitwise",
    "save_every": "train.save_every",
    "eval_every": "train.eval_every",
    "time_limit": "train.time_limit",
    "profile": "train.profile",
}
LAYOUT = {
    "device": "layout.device",
    "precision": "layout.precision",
    "threads": "layout.threads",
    "tp": "layout.tp",
    "sequence_parallel": "layout.sequence_parallel",
    "cp": "layout.cp",
    "ep": "layout.ep",
    "pp": "layout.pp",
    "schedule": "layout.schedule",
    "micro_batches": "layout.micro_batches",
    "zero": "layout.zero",
    "recompute": "layout.recompute",
    "offload": "layout.offload",
    "layout": "layout.auto",
}
KEYS = TRAINING | LAYOUT


def key_of(flag: str) -> str:
    if flag not in KEYS:
        raise InputError(f"there is no option {flag!r}; the nearest is {nearest(flag, KEYS)!r}")
    return KEYS[flag]


def as_changes(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A flag that is None was not given."""
    if flags.get("layout") not in (None, "auto"):
        raise InputError(f"the only named layout is 'auto', not {flags['layout']!r}")
    given = {flag: value for flag, value in flags.items() if value is not None}
    return {key_of(flag): True if flag == "layout" else value for flag, value in given.items()}


def keywords_help(flags: Iterable[str]) -> str:
    """Lines for the end of a docstring's list of arguments."""
    return "\n".join(f"        {flag}: {help_of(KEYS[flag])}" for flag in flags)
