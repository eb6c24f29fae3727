"""A text's logits and hidden states, whole, in any layout. Every replica computes the same."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mpitrain.decode.decoder import Decoder
from mpitrain.model import Activations, Unit
from mpitrain.model.stack_end import StackEnd
from mpitrain.parallel.engine import Engine


def logits(engine: Engine, source: Sequence[int], tokens: Sequence[int]) -> np.ndarray:
    """[tokens, vocabulary]: row i predicts the token after token i."""
    decoder = Decoder(engine)
    decoder.begin([source])
    return decoder.logits([tokens], last=len(tokens)).astype(np.float64)


def hidden_states(engine: Engine, source: Sequence[int], tokens: Sequence[int], stack: str) -> np.ndarray:
    """[layers + 1, tokens, width], as in Transformers: the embeddings, then each layer's output, the last normed."""
    config = engine.model.config
    layers = config.encoder_layers if stack == "encoder" else config.decoder_layers
    states: dict[int, np.ndarray] = {}

    def observe(unit: Unit, activations: Activations) -> None:
        if unit.stack != stack:
            return
        output = activations.encoder_output if activations.hidden is None else activations.hidden
        values = engine.kernels.download(output).astype(np.float64)
        if unit is engine.model.head:
            values /= engine.model.head.factor
        states[engine.model.units.index(unit)] = values

    decoder = Decoder(engine, observe)
    decoder.begin([source])
    decoder.logits([tokens])
    for theirs in engine.mesh.pipeline.gather_objects(states):
        states |= theirs

    def depth(unit: Unit) -> int:
        if isinstance(unit, StackEnd):
            return layers
        layer = unit.name.split(".")[1]
        return int(layer) + 1 if layer.isdigit() else 0

    # Of the units at one depth, the last has the layer's output.
    by_depth = {depth(engine.model.units[index]): states[index] for index in sorted(states)}
    return np.stack(list(by_depth.values()))
