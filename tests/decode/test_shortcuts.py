"""What decoding spares itself: the Python of a step, and the start that prompts share."""

import gc
import weakref

import numpy as np
import pytest

from mpitrain.batch import Lengths
from mpitrain.config import Layout
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.sequences import OpenSequences
from mpitrain.kernels import host_kernels
from mpitrain.model import decode_state
from mpitrain.parallel.engine import Engine
from tests import tiny
from tests.kernels.test_cpu_narrow import published

FAMILIES = tiny.FAMILIES | tiny.RELATIVES
TEXTS = [[1, 9, 22, 4, 5], [2, 0], [1, 9, 22, 4, 5], [1, 9, 7], [1], [1, 9, 22, 4, 6, 8]]


def loaded(comm, family, precision):
    layout = Layout(tp=2 if comm.size % 2 == 0 else 1)
    engine = Engine(comm, tiny.model_config(family), layout, host_kernels(precision), Lengths(3, 3), training=None)
    engine.load(published)
    return engine


def begun(engine, count):
    decoder = Decoder(engine)
    decoder.begin([[4, 5 + each] if engine.model.config.is_encoder_decoder else [] for each in range(count)])
    return decoder


@pytest.mark.parametrize("family", FAMILIES)
def test_replayed_steps_give_the_same_bits(comm, family, monkeypatch):
    """The cache grows on the way, and the batch shrinks."""
    monkeypatch.setattr(decode_state, "FEWEST_ROWS", 1)
    engine = loaded(comm, family, "float32")
    calls, run = [], engine.kernels.run
    engine.kernels.run = lambda name, *arguments: (calls.append(name), run(name, *arguments))

    def decoded(replays):
        decoder, logits = begun(engine, 2), []
        decoder.replays &= replays
        for step in range(15):
            if step == 7:
                decoder.select(np.array([1]))
            calls.clear()
            logits.append(decoder.logits([[step], [20 - step]][step >= 7 :]))
        return np.vstack(logits), decoder.replays

    found, was_replayed = decoded(True)
    assert ("norm" not in calls) == was_replayed
    np.testing.assert_array_equal(found, decoded(False)[0])
    engine.close()


def test_recordings_end_with_their_decoder(solo):
    engine = loaded(solo, "llama", "float32")
    decoder = begun(engine, 1)
    for token in range(8):
        decoder.logits([[token]])
    cache = weakref.ref(next(iter(decoder.states.values())).buffer.base)
    del decoder
    gc.collect()
    assert cache() is None


def test_a_shared_start_is_left_to_one_sequence():
    left = OpenSequences([[]] * len(TEXTS), has_encoder=False).share_prefixes(TEXTS, np.ones(len(TEXTS), int))
    assert left == [[22, 4, 5], [2, 0], [5], [9, 7], [1], [6, 8]]


@pytest.mark.parametrize("family", FAMILIES)
def test_sharing_changes_no_result(comm, family):
    engine = loaded(comm, family, "float64")

    def results(shares):
        drawing, scoring = begun(engine, len(TEXTS)), begun(engine, len(TEXTS))
        drawing.shares_prefixes = scoring.shares_prefixes = shares and drawing.shares_prefixes
        logits = drawing.logits(TEXTS), drawing.logits([[3]] * len(TEXTS))
        return np.append(logits, scoring.score(TEXTS, [text[-2:] for text in TEXTS]).logprobs)

    np.testing.assert_allclose(results(True), results(False), rtol=0, atol=1e-11)
    engine.close()
