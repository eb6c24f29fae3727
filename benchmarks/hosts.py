"""ZeRO across slow links: 4 hosts of 2 ranks, which are network namespaces. Needs root and Open MPI.

    python benchmarks/hosts.py --data DIR

It races ZeRO-1 and ZeRO-3 against PyTorch over Gloo. It also holds the bytes that
the interfaces count to the planner's. The data folder holds multi30k/train.{en,de}.
"""

import argparse
import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import psutil

import mpitrain
from mpitrain.comm import world

ROOT = Path(__file__).parent.parent
HOSTS = 4
RANKS = 8
WARMUP = 2
STAGES = (1, 3)


class LinkCounter:
    """A callback that notes what this host's interface has sent."""

    def __init__(self):
        self.sent = []

    def on_step(self, run, metrics):
        self.sent.append(psutil.net_io_counters(pernic=True)["link0"].bytes_sent)


def job(args):
    from scaling import planned

    comm = world()
    results = {}
    for stage in STAGES:
        counter = LinkCounter()
        run = mpitrain.train(
            data=args.work / "corpus.h5",
            out=args.work / f"{args.job}-{stage}",
            preset=args.preset,
            steps=WARMUP + args.steps,
            batch_tokens=args.batch_tokens,
            eval_every=0,
            threads=1,
            micro_batches=1,
            zero=stage,
            callbacks=[counter],
        )
        records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        steps = [record for record in records if "seconds" in record][WARMUP:]
        result = {"speed": sum(step["tokens"] for step in steps) / sum(step["seconds"] for step in steps)}
        result["sent"] = max(comm.gather_objects(counter.sent[-1] - counter.sent[WARMUP - 1])) / args.steps
        result["planned"] = planned(comm, run)["link bytes"]
        results[f"ZeRO-{stage}"] = result
    if comm.rank == 0:
        print(json.dumps(results))


def race(args, hosts):
    from training import summary, texts

    sizes = ["--batch-tokens", args.batch_tokens, "--steps", args.steps]

    def launch(*command, **environment):
        line = hosts.python(RANKS, *command, env=environment, timeout=900).stdout.splitlines()[-1]
        print(line, flush=True)
        return json.loads(line)

    def train(name):
        options = ["--data", args.data, "--work", args.work, "--preset", args.preset, *sizes, "--job", name]
        return launch(__file__, *options)

    def pytorch():
        options = [*texts(args), "--vocab", args.work / "pieces.model", "--model", args.preset, "--warmup", WARMUP]
        rendezvous = {"MASTER_ADDR": hosts.addresses[0], "MASTER_PORT": "29500", "GLOO_SOCKET_IFNAME": "link0"}
        return launch(Path(__file__).with_name("fsdp_peer.py"), *options, *sizes, OMP_NUM_THREADS="1", **rendezvous)

    ratios = defaultdict(list)
    for turn in range(args.rounds):
        ours = train(f"ours-{turn}")
        peers = pytorch()
        for stage, result in ours.items():
            ratios[f"{stage}, bytes on a link to the plan's"].append(result["sent"] / result["planned"])
            for kind, speed in peers.items():
                ratios[f"{stage}, speed to PyTorch's {kind}"].append(result["speed"] / speed)
    for name, values in ratios.items():
        print(f"{name}: {summary(values)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--preset", default="small")
    parser.add_argument("--batch-tokens", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4, help="timed in each run")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rate", default="1gbit")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.job:
        job(args)
        return
    sys.path.append(str(ROOT))
    from training import prepare

    from tests.hosts import several_hosts

    with several_hosts(HOSTS, args.rate) as hosts, tempfile.TemporaryDirectory() as folder:
        args.work = Path(folder)
        prepare(args)
        race(args, hosts)


if __name__ == "__main__":
    main()
