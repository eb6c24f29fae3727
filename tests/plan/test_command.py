"""Cluster files, calibration, `plan` and `train --layout auto`."""

import json
from pathlib import Path

import numpy as np
import pytest

from mpitrain.batch import Lengths
from mpitrain.cli import parse
from mpitrain.comm import launcher
from mpitrain.config import PRESETS, Config, Mark, read_recipe, values_with
from mpitrain.cost.cluster import parse_size
from mpitrain.errors import InputError
from mpitrain.kernels.work import KernelCall
from mpitrain.model import Transformer
from mpitrain.plan import automatic, kernel_rates
from mpitrain.plan.cluster_files import BUILT_IN, read_cluster, to_toml
from mpitrain.plan.command import PlanRequest, plan
from mpitrain.plan.planner import Scenario
from mpitrain.run.files import path_of
from tests import tiny

CALIBRATION = Path(__file__).parent.parent / "formats" / "cluster-v1.toml"
DESCRIBED = ["--preset", "tiny", "--set", "model.vocab_size=500"]


@pytest.fixture
def command(capsys, monkeypatch):
    """`mpitrain plan` as on a login node, also when the suite runs under a launcher."""
    monkeypatch.setattr(launcher, "launch", lambda: launcher.Launch("no launcher", 0, 1))

    def run(*words):
        args = parse(["plan", *map(str, words)])
        args.run(args)
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("text", "size"), [("80GB", 80 * 10**9), ("1.5g", 3 << 29), (" 16 GiB", 16 << 30), ("512M", 512 << 20), ("7", 7)]
)
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("name", ["a100", "h100", "epyc", CALIBRATION])
def test_a_cluster_survives_its_file(name, tmp_path):
    cluster = read_cluster(name)
    assert cluster.source == ("measured" if name == CALIBRATION else "data sheet")
    for encoding in ("utf-8-sig", "utf-16"):
        (tmp_path / "copy.toml").write_text(to_toml(cluster), encoding)
        assert read_cluster(tmp_path / "copy.toml") == cluster


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("teraflops", "teraflop", "no key 'rank.teraflop'; the nearest is 'rank.teraflops'"),
        ("ranks_per_node = 8", "", "ranks_per_node is missing"),
        ("gb_per_s = 400", "gb_per_s = 0", "between_nodes.gb_per_s must be a number, above 0, not 0"),
        ('"80GB"', "80", 'rank.memory must be text, a size such as "80GB"'),
        ("format = 1", "format = 2", "has format 2"),
        ("format = 1", "kernels = {matmul = [1, 2]}", "kernels must be"),
        ("format = 1", "kernels = 3", "kernels must be a table"),
        ("[rank]", "[rank", "is not TOML"),
    ],
)
def test_a_bad_description_names_its_fault(tmp_path, old, new, message):
    (tmp_path / "bad.toml").write_text((BUILT_IN / "h100.toml").read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_cluster(tmp_path / "bad.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--cluster", "h200", *DESCRIBED], "clusters are .*epyc, h100"),
        (["--cluster", "epyc"], "name the corpus with --data or a model with --init, or describe"),
        (["--cluster", "epyc", *DESCRIBED, "--memory", "much"], "'much' is not a size"),
        (["--cluster", "epyc", *DESCRIBED, "--nodes", "0"], "from 1 to"),
        (["--cluster", "epyc", *DESCRIBED, "--nodes", "999999"], "more than"),
        (["--cluster", "epyc", *DESCRIBED, "--device", "cuda"], "rates are for --device cpu"),
        (["--cluster", "epyc", *DESCRIBED, "--ranks-per-node", "2", "--memory", "1M"], r"would fit with \d+ MiB"),
    ],
)
def test_bad_options_are_refused(command, words, message):
    with pytest.raises(InputError, match=message):
        command(*words)


def test_fewer_ranks_on_a_node_have_more_of_it_unless_each_has_a_gpu():
    cpus, gpus, product = read_cluster("epyc"), read_cluster("h100"), KernelCall("matmul", 1e15, 0)
    assert parse_size(cpus.resized(1, 4).rank.memory) == 60 << 30
    assert cpus.resized(1, 4).seconds(product) == pytest.approx(cpus.seconds(product) / 4)
    assert gpus.resized(1, 4).rank == gpus.rank


def test_the_table_says_what_is_simulated_and_assumed(command):
    text = command("--cluster", "h100", "--ranks-per-node", 2, *DESCRIBED)
    assert "data-sheet figures" in text and "never been compared" in text and "sentences are assumed" in text
    assert all(word in text for word in ("MFU", "node-hours", "days", "1.  ~")) and "--micro-batches" in text
    assert "~" not in command("--cluster", CALIBRATION, *DESCRIBED, "--set", "model.encoder_layers=0")
    assert "between nodes is assumed" in command("--cluster", CALIBRATION, "--nodes", 2, *DESCRIBED)


def test_a_fine_tuning_is_planned_from_config_json_alone(solo, corpora, tmp_path, monkeypatch):
    monkeypatch.setattr(launcher, "launch", lambda: launcher.Launch("no launcher", 0, 1))
    monkeypatch.setattr("mpitrain.plan.command.world", lambda: solo)
    shape = {"vocab_size": 1000, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    shape |= {"num_attention_heads": 4, "max_position_embeddings": 256, "tie_word_embeddings": True}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **shape}))
    request, init = PlanRequest(cluster="epyc", ranks_per_node=1), {"train.init": str(tmp_path)}
    whole, lora = plan(request, init), plan(request, init | {"train.lora_rank": 2, "data.corpora": corpora.text})
    assert (
        whole["parameters"] == whole["trained_parameters"] == 1000 * 64 + 2 * (4 * 64**2 + 3 * 64 * 128 + 2 * 64) + 64
    )
    assert lora["trained_parameters"] == 2 * 2 * (4 * (64 + 64) + 3 * (64 + 128))
    assert lora["layouts"][0]["bytes"]["optimizer"] == 8 * lora["trained_parameters"]


def test_planning_from_a_file_starts_no_mpi(launch, corpora):
    script = "import sys, mpitrain.cli; mpitrain.cli.main(); assert 'mpi4py.MPI' not in sys.modules"
    words = ["--data", corpora.pairs, "--cluster", CALIBRATION, "--memory", "300M", "--steps", 3600, "--json"]
    layouts = json.loads(launch.python(0, "-c", script, "plan", *words).stdout)["layouts"]
    assert len(layouts) > 3 and all(0 < each["peak_bytes"] <= 300 << 20 for each in layouts)
    for each in layouts:
        assert each["step_seconds"] == pytest.approx(each["node_hours"]) == pytest.approx(sum(each["seconds"].values()))


def test_a_fit_finds_the_rates_and_keeps_them_positive():
    chance = np.random.default_rng(1)
    calls = [KernelCall("matmul", flops, size) for flops, size in chance.uniform(0, 1e9, (50, 2))]
    rate = kernel_rates.fitted_rate([(call, 1e-4 + 2e-11 * call.flops + 3e-12 * call.nbytes) for call in calls])
    assert rate == pytest.approx((1e-4, 2e-11, 3e-12), rel=1e-6, abs=0)
    assert min(kernel_rates.fitted_rate([(call, 1 - 5e-10 * call.flops) for call in calls])) >= 0


def test_a_large_model_is_measured_on_a_small_part():
    huge = tiny.changed(PRESETS["gpt2"], {"model.width": 12288, "model.heads": 96, "model.kv_heads": 12})
    huge = tiny.changed(huge, {"model.ffn_width": 49152, "model.vocab_size": 250_000}).model
    small = kernel_rates.specimen(huge, 24 << 20)
    assert 4 << 20 < Transformer(small).parameter_count <= 24 << 20 and small.head_size == huge.head_size


@pytest.fixture
def quick(monkeypatch):
    monkeypatch.setattr(kernel_rates, "REPEATS", 1)


def test_a_saved_calibration_gives_the_same_plan(comm, corpora, common_path, quick):
    changes = tiny.settings("llama") | {"data.corpora": comm.broadcast_object(corpora.text)}
    here = plan(PlanRequest(save_calibration=str(common_path / "here.toml")), changes)
    assert plan(PlanRequest(cluster=str(common_path / "here.toml")), changes) == here
    cluster = read_cluster(common_path / "here.toml")
    assert cluster.ranks == comm.size and {"matmul", "attend_backward", "rotate", "adamw"} <= set(cluster.kernels)
    assert bool(cluster.inside_node or cluster.between_nodes) == (comm.size > 1)
    assert (here is None) == (comm.rank > 0)


def test_an_automatic_layout_trains_alike_and_is_kept_on_resuming(comm, solo, corpora, common_path, quick, monkeypatch):
    shared, run, calibrations = comm.broadcast_object(corpora), common_path / "run", []
    measure = automatic.calibrate
    monkeypatch.setattr(automatic, "calibrate", lambda *all: calibrations.append(measure(*all)) or calibrations[-1])

    def start(steps, **given):
        tiny.train(comm, shared, run, layout={"auto": True, "precision": "float32"} | given, steps=steps)
        return {key: value for key, value in read_recipe(run / "config.toml").items() if key.startswith("layout.")}

    chosen = start(1, recompute=True)
    assert chosen["layout.recompute"] and chosen["layout.micro_batches"]
    assert start(2, recompute=True) == chosen and len(calibrations) == 1
    monkeypatch.setattr(automatic, "calibrate", lambda *_: calibrations[0])
    assert not start(3, recompute=False)["layout.recompute"]
    if comm.rank == 0:
        np.testing.assert_allclose(
            tiny.curve(run), tiny.curve(tiny.train(solo, shared, common_path / "plain")), rtol=1e-4
        )


def test_the_choice_of_a_released_run_is_kept(tmp_path):
    start = json.loads((CALIBRATION.parent / "starts-v1.jsonl").read_text())
    start["layout"] |= {"auto": True, "recompute": True}
    (tmp_path / "starts.jsonl").write_text(json.dumps(start))
    (tmp_path / "config.toml").write_text("[model]\nwidth = 64\n")
    path_of(tmp_path, 1).parent.mkdir()
    path_of(tmp_path, 1).touch()
    config = tiny.changed(Config(), {"model.width": 64})

    def kept(ranks):
        conditions = {"ranks": ranks, "nodes": 1, "kernels": "CPU, float32, 2 threads"}
        conditions["settings"] = values_with(config, Mark.PLANNED)
        return automatic.earlier_choice(tmp_path, Scenario(config, Lengths(1, 1), ()), conditions)

    assert kept(1).recompute and kept(2) is None


def test_a_layout_that_needs_a_lost_node_is_chosen_anew(solo, corpora, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(automatic, "calibrate", lambda *_: read_cluster(CALIBRATION).resized(1, 1))
    with pytest.raises(InputError, match="does not divide"):
        tiny.train(solo, corpora, tmp_path / "run", layout={"tp": 2})
    monkeypatch.setenv("MPITRAIN_LOST_NODES", "node2")
    shrunk = tiny.train(solo, corpora, tmp_path / "run", layout={"tp": 2})
    assert "Without node2" in capsys.readouterr().err
    fitting = tiny.train(solo, corpora, tmp_path / "fitting")
    assert "planner" not in capsys.readouterr().err
    np.testing.assert_allclose(tiny.curve(shrunk), tiny.curve(fitting), rtol=1e-9)
