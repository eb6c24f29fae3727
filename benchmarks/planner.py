"""The planner's predictions against training runs, none of which it has seen; and its plans for GPUs.

    python benchmarks/planner.py measure --data DIR --work DIR [SETTING...]   # two hosts need root
    python benchmarks/planner.py summary --work DIR                           # of all that was measured
    python benchmarks/planner.py scaling                                      # simulated
    python benchmarks/planner.py search                                       # 70 billion parameters, 4,096 GPUs

The data folder holds multi30k/{train,val}.{en,de} and shakespeare/input.txt.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).parent.parent))

from mpitrain.config import Config, changed, read_recipe
from mpitrain.console import Console
from mpitrain.cost.peak_memory import memory_of
from mpitrain.cost.step_time import StepTimeModel
from mpitrain.plan.cluster_files import read_cluster
from mpitrain.plan.command import PlanRequest, plan, scenario_of
from mpitrain.plan.planner import flags_of
from tests.hosts import two_hosts
from tests.launch import ENVIRONMENT, MPIEXEC

WARM_UP, TIMED = 2, 3
SPINNING = {"OMPI_MCA_mpi_yield_when_idle": "0"}  # as on a cluster, where each rank has its cores
LLAMA_70B = {
    "encoder_layers": 0,
    "decoder_layers": 80,
    "width": 8192,
    "heads": 64,
    "kv_heads": 8,
    "ffn_width": 28672,
    "vocab_size": 128256,
    "context": 8192,
    "positions": "rotary",
    "norm": "rms",
    "activation": "silu",
    "gated": True,
    "biases": False,
    "tied_embeddings": False,
}


class Setting(NamedTuple):
    corpus: str
    job: str
    rivals: list[str]
    """Measured beside the planner's first choice."""
    ranks: int = 2
    rate: str | None = None
    """Of the link, if there are two hosts."""
    memory: str | None = None
    timed: bool = True
    """With more ranks than cores, only memory means anything."""


SMALL, BASE = "--preset small --batch-tokens 2048", "--preset base --batch-tokens 512"
LONG = "--preset small --batch-tokens 4096 --set data.window=2048 --set model.context=2048"
SETTINGS = {
    "sentences": Setting("pairs", SMALL, ["", "--zero 3", "--tp 2", "--pp 2", "--recompute --micro-batches 4"]),
    "long": Setting("text", LONG, ["", "--tp 2 --sequence-parallel", "--cp 2", "--pp 2 --schedule interleaved"]),
    "slow link": Setting("pairs", SMALL, ["", "--zero 2", "--pp 2"], rate="300mbit"),
    "short memory": Setting("pairs", BASE, ["--zero 3", "--tp 2"], memory="750M"),
    "four ranks": Setting(
        "pairs",
        "--preset small --batch-tokens 4096 --eval-every 2 --set train.eval_sentences=64",
        ["--zero 3 --set layout.tiles=4 --recompute", "--zero 1 --offload disk", "--tp 2 --pp 2 --schedule gpipe"],
        ranks=4,
        timed=False,
    ),
}


class OneNode:
    def mpitrain(self, ranks, *arguments):
        command = ["timeout", "300", MPIEXEC, "-n", ranks, sys.executable, "-m", "mpitrain", *arguments]
        environment = ENVIRONMENT | (SPINNING if ranks <= os.cpu_count() else {})
        job = subprocess.run([*map(str, command)], env=environment, input="", capture_output=True, text=True)
        if job.returncode:
            sys.exit(job.stderr)
        return job


def corpus(args, kind):
    path, pairs = args.work / f"{kind}.h5", args.data / "multi30k"
    sides = {"source": "train.en", "target": "train.de", "valid-source": "val.en", "valid-target": "val.de"}
    flags = {
        "pairs": [word for flag, name in sides.items() for word in (f"--{flag}", pairs / name)],
        "text": ["--text", args.data / "shakespeare/input.txt", "--vocab-type", "char"],
    }
    if not path.exists():
        OneNode().mpitrain(1, "prepare", "--out", path, *flags[kind])
    return path


def predicted(run, cluster):
    """For the layout that the run settled on."""
    changes = read_recipe(run / "config.toml")
    scenario = scenario_of(changes, None, Console(False))
    workload = scenario.workload(cluster.idle_kernels(), cluster.ranks, cluster.ranks_per_node)
    layout = scenario.config.layout
    return StepTimeModel(workload, cluster).step_time(layout).seconds, memory_of(workload, layout).resident


def cases(args, name, setting, launcher):
    run, calibration = args.work / "run", args.work / f"{name}.toml"
    job = ["--data", corpus(args, setting.corpus), *setting.job.split()]
    limit = ["--memory", setting.memory] if setting.memory else []
    first, chosen, seen = [], None, []
    if setting.timed:
        began = time.perf_counter()
        chosen = json.loads(
            launcher.mpitrain(setting.ranks, "plan", *job, *limit, "--save-calibration", calibration, "--json").stdout
        )
        print(f"{name}: planned in {time.perf_counter() - began:.0f} s", flush=True)
        first = [chosen["layouts"][0]["flags"]]
    cluster = read_cluster(calibration) if setting.timed else read_cluster("epyc").resized(1, setting.ranks)
    for flags in [*first, *map(str.split, setting.rivals)]:
        shutil.rmtree(run, ignore_errors=True)
        steps = WARM_UP + TIMED * setting.timed
        done = launcher.mpitrain(
            setting.ranks, "train", "--out", run, "--steps", steps, "--eval-every", 0, *job, *flags
        )
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        times = [record["seconds"] for record in records if "seconds" in record][WARM_UP:]
        peak = int(re.search(r"Peak memory of a rank: (\d+) MiB", done.stderr)[1]) << 20
        seconds, size = predicted(run, cluster)
        if (layout := " ".join(flags_of(changed(Config(), read_recipe(run / "config.toml")).layout))) in seen:
            continue
        seen.append(layout)
        yield {
            "setting": name,
            "layout": layout,
            "first": len(seen) == len(first),
            "fits": not chosen or peak <= chosen["memory_bytes"],
            "seconds": [seconds, median(times)] if times else None,
            "bytes": [size, peak],
        }
    shutil.rmtree(run)


def error(pair):
    return pair[0] / pair[1] - 1


def row(case):
    seconds, sizes = case["seconds"], case["bytes"]
    timing = [*(f"{each:.2f}" for each in seconds), f"{error(seconds):+.0%}"] if seconds else [""] * 3
    layout = f"`{case['layout']}`" + " (first choice)" * case["first"] + " (does not fit)" * (not case["fits"])
    cells = [case["setting"], layout, *timing, *(str(each >> 20) for each in sizes), f"{error(sizes):+.0%}"]
    return "| " + " | ".join(cells) + " |"


def measure(args):
    args.work.mkdir(parents=True, exist_ok=True)
    for name in args.settings or SETTINGS:
        setting, found = SETTINGS[name], []
        with two_hosts(setting.rate) if setting.rate else contextlib.nullcontext(OneNode()) as launcher:
            for case in cases(args, name, setting, launcher):
                found.append(case)
                print(row(case), flush=True)
        (args.work / f"{name}.json").write_text(json.dumps(found))


def summary(args):
    groups = [json.loads(path.read_text()) for name in SETTINGS if (path := args.work / f"{name}.json").exists()]
    found = [case for group in groups for case in group]
    print(*map(row, found), sep="\n")
    for key in ("seconds", "bytes"):
        errors = [error(case[key]) for case in found if case[key]]
        spread = f"from {min(errors):+.1%} to {max(errors):+.1%}"
        print(f"{key}: median error {median(map(abs, errors)):.1%} over {len(errors)} cases, {spread}")
    for first, *others in (group for group in groups if group[0]["first"]):
        best = min(case["seconds"][1] for case in (first, *others) if case["fits"])
        print(f"{first['setting']}: the first choice takes {first['seconds'][1] / best:.2f} times the best that fits")


def scaling(args):
    for tokens in (25_000, 800_000):
        for gpus in (1, 8, 64, 512):
            request = PlanRequest(cluster="h100", nodes=-(-gpus // 8), ranks_per_node=min(gpus, 8))
            changes = {"train.preset": "big", "model.vocab_size": 32000, "train.batch_tokens": tokens}
            best = plan(request, changes)["layouts"][0]
            seconds = best["step_seconds"]
            alone = seconds if gpus == 1 else alone  # noqa: F821
            cells = [
                f"{tokens:,}",
                gpus,
                f"{1e3 * seconds:.1f}",
                f"{alone / seconds:.1f}",
                f"`{' '.join(best['flags'])}`",
            ]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


def search(args):
    model = {f"model.{key}": value for key, value in LLAMA_70B.items()}
    for tokens in (4 << 20, 16 << 20):
        began = time.process_time()
        best = plan(PlanRequest(cluster="h100", nodes=512), model | {"train.batch_tokens": tokens})["layouts"][0]
        found = f"{best['step_seconds']:.2f} s a step with {' '.join(best['flags'])}"
        print(f"{tokens:,} tokens: planned in {time.process_time() - began:.1f} s of one core; {found}", flush=True)


if __name__ == "__main__":
    commands = {each.__name__: each for each in (measure, summary, scaling, search)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=commands)
    parser.add_argument("settings", nargs="*", metavar="SETTING", help=", ".join(SETTINGS))
    parser.add_argument("--data", type=Path, default=Path("data"))
    parser.add_argument("--work", type=Path, default=Path("planner-benchmark"))
    arguments = parser.parse_intermixed_args()
    commands[arguments.command](arguments)
