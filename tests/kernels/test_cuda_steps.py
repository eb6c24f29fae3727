"""What a step of a full-sized model asks of a GPU, counted on a device that runs nothing."""

import dataclasses

import numpy as np
import pytest

from mpitrain.batch import Batch, BatchSize, Lengths, micro_batch_edges, offsets_of
from mpitrain.config import PRESETS, changed
from mpitrain.cost.peak_memory import memory_of
from mpitrain.cost.workload import Workload
from mpitrain.data.batches import BatchShard, training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.data.examples import TRAINED, new_spans
from mpitrain.kernels.cuda.kernels import DeviceKernels
from mpitrain.optim import make_optimizer
from mpitrain.parallel.engine import Engine
from mpitrain.run.progress import Progress
from mpitrain.system.hashing import splitmix64
from mpitrain.training.step import Stepper
from tests.kernels.emulator.counting import CountingDevice
from tests.launch import ROOT

GPT2_LARGE = {"model.decoder_layers": 36, "model.width": 1280, "model.heads": 20, "model.ffn_width": 5120}
MODELS = {
    "base": changed(PRESETS["base"], {"model.vocab_size": 32_000}),
    "gpt2": changed(PRESETS["gpt2"], {"model.vocab_size": 50_304}),
    "gpt2-774M": changed(PRESETS["gpt2"], {"model.vocab_size": 50_304} | GPT2_LARGE),
}


class RandomBatches:
    """Sentence pairs whose lengths have a long tail, or windows of text. A position is the number of a step."""

    first = 0
    needs_weights = False

    def __init__(self, model, size_of_step):
        self.model, self.size_of_step = model, size_of_step

    def batch(self, step, tokens):
        random = np.random.default_rng(step)
        target, source = np.full(tokens, self.model.context), np.zeros(tokens, int)
        if self.model.is_encoder_decoder:
            target = random.gamma(3, 10, tokens // 8).astype(int) + 2
            source = (target * random.lognormal(-0.05, 0.2, len(target))).astype(int) + 1
        count = np.searchsorted(target.cumsum(), tokens, side="right")
        source, target = offsets_of(source[:count]), offsets_of(target[:count])
        labels = np.zeros(target[-1], np.int32)
        return Batch(np.zeros(source[-1], np.int32), source, labels, labels, target)

    def take_shard(self, step, tokens, micro_batches, replicas, most_rows, piece_tokens):
        batch = self.batch(step, int(tokens * self.size_of_step(step)))
        rows = batch.source_offsets + batch.target_offsets
        edges = micro_batch_edges(rows, rows[-1], 0, 1, micro_batches)
        parts = [batch.cut(edges[micro], edges[micro + 1]) for micro in range(micro_batches)]
        return BatchShard(parts, BatchSize(len(batch.source), len(batch.labels), batch.tokens), step + 1)

    def epochs(self, position):
        return 0.0


class CountedRun:
    def __init__(self, comm, name, micro_batches=1, size_of_step=lambda step: 1, offload="none"):
        changes = {"layout.micro_batches": micro_batches, "layout.offload": offload, "train.eval_every": 0}
        self.config = config = changed(MODELS[name], changes)
        self.device = CountingDevice()
        self.kernels = DeviceKernels("bfloat16", self.device)
        batches = RandomBatches(config.model, size_of_step)
        first = batches.batch(0, config.train.batch_tokens)
        self.lengths = Lengths(len(first.source) / len(first), len(first.labels) / len(first))
        engine = Engine(comm, config.model, config.layout, self.kernels, self.lengths, config.train)
        self.stepper = Stepper(engine, make_optimizer(engine, config.train), batches, config, batches.first)
        self.progress = Progress(corpora=[], position=batches.first)

    def steps(self, count):
        """Returns what they added to the device's counts."""
        before = dataclasses.replace(self.device.counts)
        for _ in range(count):
            self.stepper.step(self.progress)
        return {name: total - getattr(before, name) for name, total in vars(self.device.counts).items()}

    def planned_bytes(self):
        """Without the allowance for the driver and the libraries, which no array counts against."""
        config = self.config
        workload = Workload(config.model, config.train, config.train.batch_tokens, self.lengths, self.kernels)
        memory = memory_of(workload, config.layout)
        return memory.total - memory.runtime


@pytest.mark.parametrize("name", MODELS)
def test_live_bytes_follow_the_plan(solo, name):
    """Each size lasts long enough to be captured, so graphs refer to every block that the arenas outgrow."""
    sizes = [0.4] * 3 + [0.7] * 3 + [1] * 3
    run = CountedRun(solo, name, size_of_step=lambda step: sizes[step] if step < len(sizes) else 0.1)
    assert run.steps(len(sizes))["captures"]
    assert run.device.peak_bytes == pytest.approx(run.planned_bytes(), rel=0.1)


@pytest.mark.parametrize("name", ["base", "gpt2"])
def test_a_steady_step_launches_little_and_waits_once(solo, name):
    run = CountedRun(solo, name)
    run.steps(4)
    for _ in range(3):
        counts = run.steps(1)
        assert counts["launches"] <= 10 and counts["waits"] == 1 and counts["captures"] == 0


def test_an_offloaded_update_waits_for_nothing(solo):
    run = CountedRun(solo, "base", offload="host")
    assert run.steps(2)["waits"] == 2


def test_a_chat_whose_share_of_loss_varies_tenfold_stays_within_the_plan(solo):
    """The plan is made from the first steps, whose answers are long; the later ones have many more rows."""
    corpus = Corpus(ROOT / "tests/formats/corpus-v2.h5")
    config = changed(MODELS["gpt2"], {"train.batch_tokens": 4096, "layout.micro_batches": 1, "train.eval_every": 0})
    batches = training_batches([corpus], config)
    batches.longest = 1000
    batches.sources[0].count = 1 << 20
    share = 0.5

    def spans_after(drawn, count):
        rows = 200 + splitmix64(1, int(drawn.sum()) + np.arange(count)).astype(np.int64) % 800
        spans = new_spans(0 * rows, 0, rows)
        spans[:, TRAINED] = share * rows
        return spans

    def read(spans):
        offsets = offsets_of(spans[:, 1])
        tokens = np.zeros(offsets[-1], np.int32)
        return Batch(tokens[:0], 0 * offsets, tokens, tokens, offsets)

    batches.spans_after, batches.read, batches.typical = spans_after, read, 300
    device = CountingDevice()
    kernels = DeviceKernels("bfloat16", device)
    engine = Engine(solo, config.model, config.layout, kernels, batches.lengths(), config.train)
    stepper = Stepper(engine, make_optimizer(engine, config.train), batches, config, batches.first)
    progress = Progress(corpora=[], position=batches.first)
    rows = []
    for share in (0.5, 0.5, 0.45, 0.42, 0.3, 0.1, 0.05, 0.5):  # noqa: B007
        rows.append(stepper.step(progress)["target_rows"])
    assert max(rows) > 9 * min(rows)
    memory = memory_of(Workload(config.model, config.train, 4096, engine.lengths, kernels), config.layout)
    assert 0.8 < device.peak_bytes / (memory.total - memory.runtime) <= 1


@pytest.mark.slow
def test_the_set_of_graphs_stops_growing(solo):
    run = CountedRun(solo, "base", micro_batches=8)
    assert run.steps(100)["captures"]
    counts = run.steps(100)
    assert counts["captures"] == 0
