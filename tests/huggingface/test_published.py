"""Published weights, the best outside check of the arithmetic. The first run downloads 2.8 GB."""

import numpy as np
import pytest

from mpitrain.data.direction import Direction, Framing
from mpitrain.errors import MpitrainError
from mpitrain.weights.huggingface import hub, open_pretrained
from tests.huggingface import peer
from tests.huggingface.ours import SILENT
from tests.huggingface.peer import transformers

pytestmark = pytest.mark.slow
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SOURCE = "translate English to German: The 12 painters walked along the river, and nobody's dog followed them home."
TEXT = "Die 12 Maler gingen am Fluss entlang, and the dog stayed where it was, under the old bridge."
LOGITS_ON_RANKS = """
import json, sys
import numpy as np
from mpitrain.comm import world
from mpitrain.console import Console
from mpitrain.weights.huggingface import open_pretrained
from tests.huggingface.ours import our_logits

comm, (name, inputs, out) = world(), sys.argv[1:]
saved = open_pretrained(comm, name, Console(False))
logits = our_logits(comm, saved, [], json.loads(inputs), precision="float32", tp=comm.size)
comm.on_root(lambda: np.save(out, logits))
"""


def fetched(name):
    try:
        return hub.locate(name, SILENT)
    except MpitrainError as error:
        pytest.skip(f"oracle: needs a download: {error}")


@pytest.mark.parametrize(
    "name", ["distilbert/distilgpt2", SMOL, "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"]
)
def test_logits_and_ids_match(solo, name):
    folder = fetched(name)
    saved, tokenizer = open_pretrained(solo, name, SILENT), transformers.AutoTokenizer.from_pretrained(folder)
    source, inputs = saved.vocabulary.encode([SOURCE, TEXT])
    if saved.model.is_encoder_decoder:
        source = Framing(saved.vocabulary, Direction()).source(source)
    assert source == tokenizer(SOURCE).input_ids
    inputs = [saved.vocabulary.start_id, *inputs]
    error = peer.logit_error(solo, saved, peer.load(folder), source, inputs, precision="float32")
    print(f"{name}: {error:.1e} of the range")
    assert error < 1e-4


def test_logits_match_on_three_tensor_ranks(launch, tmp_path):
    folder = fetched(SMOL)
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(TEXT).input_ids[:12]
    launch.python(3, "-c", LOGITS_ON_RANKS, SMOL, inputs, tmp_path / "logits.npy")
    theirs = peer.their_logits(peer.load(folder), [], inputs).detach().numpy()
    error = np.abs(np.load(tmp_path / "logits.npy") - theirs).max() / np.ptp(theirs)
    print(f"{SMOL} at tp 3: {error:.1e} of the range")
    assert error < 1e-4
