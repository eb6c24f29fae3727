"""What decoding asks of a GPU, counted; and that its replayed steps and its draws give the CPU's text."""

import heapq

import numpy as np
import pytest

import mpitrain
from mpitrain.batch import Lengths
from mpitrain.config import Layout
from mpitrain.decode import limits
from mpitrain.decode.beam import BeamSearch
from mpitrain.decode.constraints import Constraints
from mpitrain.decode.decoder import Decoder
from mpitrain.decode.sampling import Drawer, Sample, Sampler
from mpitrain.decode.search import Search
from mpitrain.kernels import Attention, Segments
from mpitrain.kernels.cuda.attention import SPAN, AttentionLaunch
from mpitrain.kernels.cuda.kernels import DeviceKernels
from mpitrain.parallel.engine import Engine
from tests import tiny
from tests.kernels.bench import Bench
from tests.kernels.emulator import emulated_kernels
from tests.kernels.emulator.counting import CountingDevice
from tests.kernels.test_cuda_steps import MODELS

SEQUENCES, TOKENS = 5, 40
NO_IDS = np.array([], int)


class CountedDecoder(Decoder):
    """Notes the device's counts after each token."""

    def __init__(self, solo, name, memory_bytes=CountingDevice.memory_bytes):
        self.device, self.counts = CountingDevice(), []
        self.device.memory_bytes = memory_bytes
        kernels = DeviceKernels("bfloat16", self.device)
        super().__init__(Engine(solo, MODELS[name].model, Layout(), kernels, Lengths(20, 20), None))

    def select(self, parents):
        counts = self.device.counts
        self.counts.append((counts.launches + counts.graph_launches, counts.downloaded))
        super().select(parents)

    def check(self):
        """A step in a new shape runs plainly, as the first does: shapes change whenever a length has doubled."""
        launches, downloaded = np.diff(self.counts, axis=0).T
        assert len(launches) == TOKENS - 1 and (launches > 5).sum() <= 6
        assert downloaded.max() < 64 * 4 * SEQUENCES


@pytest.mark.parametrize(
    "sampler, constraints",
    [
        (Sampler(temperature=0), Constraints()),
        (Sampler(), Constraints()),
        (Sampler(0.7, top_k=20, top_p=0.8), Constraints(repetition_penalty=1.1, no_repeat_ngram_size=3)),
    ],
)
def test_a_token_takes_five_launches_and_downloads_no_distribution(solo, sampler, constraints):
    decoder = CountedDecoder(solo, "gpt2")
    samples = [Sample((), [7] * (70 + number), number, TOKENS, end_ids=()) for number in range(SEQUENCES)]
    Drawer(decoder, sampler, NO_IDS, constraints).draw(samples)
    decoder.check()


def test_so_does_a_step_of_beam_search(solo):
    decoder = CountedDecoder(solo, "base")
    search = BeamSearch(Search(beam=4), forced_ids=[0] * 70, end_id=2, banned_ids=NO_IDS, blank_ids=NO_IDS)
    search.run(decoder, [[7] * 20] * SEQUENCES, np.full(SEQUENCES, TOKENS))
    decoder.check()


@pytest.mark.parametrize("gibibytes", [4, 80])
def test_a_full_batch_of_prompts_fills_a_good_part_of_the_card(solo, gibibytes):
    decoder = CountedDecoder(solo, "gpt2", gibibytes << 30)
    prompts = [np.full(1000, number) for number in range(limits.device_rows(decoder.engines) // 1003)]
    decoder.begin([()] * len(prompts))
    for tokens in np.array(prompts), *np.ones((3, len(prompts), 1), int):
        decoder.best(tokens, 1)
    assert 0.4 < decoder.device.peak_bytes / decoder.device.memory_bytes < 0.8


def listed_tiles(monkeypatch, queries, keys):
    """For each block of a head in the forward pass, its keys in all and the rows before its tile."""
    kernels, listed = emulated_kernels("float16"), []
    make = Bench(kernels)
    monkeypatch.setattr(AttentionLaunch, "run", lambda self, kernel, tiles, *_: listed.append(make.read(tiles)))
    table = make.indices(np.stack([queries.cumsum() - queries, queries, keys.cumsum() - keys, keys], axis=1))
    key_rows = make.indices(np.arange(keys.sum())) if queries.max() == 1 else None
    segments = Segments(table, make.indices(np.zeros(queries.sum())), queries.max(), keys.max(), key_rows)
    q, k = (kernels.empty(64 * rows.sum(), kernels.dtype).reshape(-1, 64) for rows in (queries, keys))
    kernels.attend(q, make.blank_sums(len(q), 1), q, k, k, segments, Attention(64, 1.0, True))
    segment, skipped = listed[0][listed[0][:, 1] < keys.max()].T
    return keys[segment], skipped


@pytest.mark.slow
@pytest.mark.parametrize("place", [0, 200])
def test_a_long_sequence_among_short_ones_is_shared_out(monkeypatch, place):
    lengths = np.insert(np.random.default_rng(0).integers(5, 60, 200), place, 8192)
    keys, skipped = listed_tiles(monkeypatch, np.ones_like(lengths), lengths)
    work = np.minimum(keys - skipped, SPAN)
    assert work.sum() == lengths.sum() and work.max() <= 2 * work.mean()

    # Training splits no keys. Its blocks differ, and an H100's 132 multiprocessors take 8 heads' in turn.
    keys, skipped = listed_tiles(monkeypatch, lengths, lengths)
    loads = [0] * 132
    for work in np.minimum(skipped + 64, keys).repeat(8):
        heapq.heapreplace(loads, loads[0] + work)
    assert max(loads) <= 2 * np.mean(loads)


@pytest.mark.slow
def test_the_card_writes_what_the_cpu_does(card, solo, corpora, tmp_path):
    run = tiny.train(solo, corpora, tmp_path, "llama", steps=20)
    models = [mpitrain.load(run, comm=solo, device=device, precision="float32") for device in ("cuda", "cpu")]
    replays = card.counts.graph_launches
    for options in {"temperature": 0}, {"temperature": 1.5, "top_p": 0.9, "samples": 2}:
        on_card, on_cpu = (model.generate(["The", "A dog", "She"], max_tokens=12, **options) for model in models)
        assert on_card == on_cpu
    assert card.counts.graph_launches > replays
