"""The maximal update parametrisation (muP; Yang et al., 2022), under which the best rate does not move with the width.

With m the width over `model.mup_base_width`, hidden matrices start with a variance, and learn at a rate, divided by m.
Tables and vectors stay as at the base width, and logits are divided by m. Without muP, m is 1.
"""

from __future__ import annotations

from mpitrain.config import ModelConfig, TrainConfig


def base_width(config: ModelConfig) -> int:
    return config.mup_base_width or config.width


def growth(config: ModelConfig) -> float:
    return config.width / base_width(config)


def matrix_rate(config: ModelConfig, train: TrainConfig) -> float:
    """Muon's update is orthogonal, and its norm grows only with the root of the width."""
    return growth(config) ** (-0.5 if train.optimizer == "muon" else -1)


def table_factor(config: ModelConfig) -> float:
    """An embedding that is multiplied by the root of the width makes up for that in its values and its rate."""
    return growth(config) ** -0.5 if config.scale_embeddings else 1.0


def logit_factor(config: ModelConfig) -> float:
    """On top of what the plain model of this width applies."""
    applied = growth(config) ** -0.5 if config.scale_logits else 1.0
    return 1 / (growth(config) * table_factor(config) * applied)


def score_factor(config: ModelConfig) -> float:
    """Where heads widen with the model, attention's scores fall as 1 / head width."""
    if config.head_width:
        return 1.0
    already_falls = config.scale_attention and not config.attention_scale_width
    return growth(config) ** (-0.5 if already_falls else -1)


def folded_factor(config: ModelConfig, name: str) -> float:
    """Times this, a parameter gives the same logits in the plain model, which is what other libraries run."""
    owner = name.rpartition(".")[0]
    last_layer = f"decoder.{config.decoder_layers - 1}.{('feed_forward', *config.sublayers)[-1]}"
    if owner == (f"{last_layer}.norm" if config.norm_place == "post" else "decoder.norm"):
        return logit_factor(config)
    queries = ".attention.query_norm" if config.qk_norm else ".attention.query"
    return score_factor(config) if owner.endswith((queries, ".cross_attention.query")) else 1.0
