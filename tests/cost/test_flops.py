"""The FLOPs behind MFU, against those of the kernels that a real step calls."""

import pytest

from mpitrain.batch import BatchSize
from mpitrain.config import Config, changed
from mpitrain.cost.workload import Workload
from mpitrain.data.batches import training_batches
from mpitrain.data.corpus import Corpus
from mpitrain.kernels import host_kernels
from mpitrain.optim import make_optimizer
from mpitrain.parallel.engine import Engine
from mpitrain.plan.kernel_rates import TimedKernels
from mpitrain.run.progress import Progress
from mpitrain.training.step import Stepper
from mpitrain.training.throughput import Throughput
from tests import tiny
from tests.launch import ROOT


@pytest.mark.parametrize(
    ("family", "corpus", "settings"),
    [
        ("llama", "chat", {"model.vocab_size": 2000, "batch_tokens": 30}),
        ("translator", "pairs", {"data.subword_dropout": 0.4, "batch_tokens": 400}),
        ("translator", "pairs", {"lora_rank": 2, "batch_tokens": 400}),
    ],
)
def test_mfu_counts_the_flops_of_the_steps_real_rows(solo, corpora, family, corpus, settings):
    corpus = Corpus(corpora.pairs if corpus == "pairs" else ROOT / "tests/formats/corpus-v2.h5")
    fixed = {"model.vocab_size": corpus.vocabulary.size, "layout.micro_batches": 1}
    config = changed(Config(), fixed | tiny.settings(family, **settings))
    batches = training_batches([corpus], config)
    kernels = TimedKernels(host_kernels("float64"))
    engine = Engine(solo, config.model, config.layout, kernels, batches.lengths(), config.train)
    optimizer = make_optimizer(engine, config.train)
    optimizer.load([lambda parameter, box: parameter.initial(1, box)])
    stepper = Stepper(engine, optimizer, batches, config, batches.first)
    kernels.start()
    metrics = stepper.step(Progress(corpora=[], position=batches.first))
    engine.close()

    real = sum(call.flops * (0.8 if call.kernel == "attend_backward" else 1) for call, _ in kernels.samples)
    workload = Workload(config.model, config.train, config.train.batch_tokens, engine.lengths, kernels.kernels)
    throughput = Throughput(workload, peak_teraflops=real / 1e12, console=None)
    assert throughput.mfu(metrics | {"seconds": 1.0}) == pytest.approx(1, rel=0.05)
    assert workload.model_flops(BatchSize(0, 100, 10)) < workload.model_flops(BatchSize(0, 100, 100))
