"""Beam search on Multi30k test2016, against Transformers' `generate` and CTranslate2, with one exported model.

    mpiexec -n 2 python benchmarks/translation.py RUN --data FOLDER

Each rank runs each tool in turn on its share of the lines, so all have the same cores. The time covers text in
to text out, and not loading. The peers stop as soon as they have a beam of finished hypotheses.
"""

import argparse
import os
import statistics
import time
from functools import partial
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

from peers import CTranslate2, Transformers
from sacrebleu import corpus_bleu
from tuning import restart_with_tcmalloc

import mpitrain
from mpitrain.comm import world
from mpitrain.console import Console
from mpitrain.data.formats import read_lines
from mpitrain.storage import scratch_folder
from mpitrain.weights.huggingface import export
from mpitrain.weights.opening import open_model


def shared_out(comm, peer):
    def translate(lines, beam):
        order = sorted(range(len(lines)), key=lambda number: len(lines[number]))[comm.rank :: comm.size]
        mine = dict(zip(order, peer.translate([lines[number] for number in order], beam), strict=True))
        found = {number: text for theirs in comm.gather_objects(mine) for number, text in theirs.items()}
        return [found[number] for number in range(len(lines))]

    return translate


def load_tools(comm, args):
    console = Console(False)
    with scratch_folder(comm, Path(args.scratch) / "translation") as scratch:
        model = scratch / "export"
        export(comm, open_model(comm, args.model, console), model, console)
        converted = partial(CTranslate2, model, args.threads, args.ctranslate2_batch, scratch / f"ct2-{comm.rank}")
        peers = {
            "Transformers": partial(Transformers, model, args.threads, args.transformers_batch),
            "CTranslate2": converted,
            "CTranslate2-int8": partial(converted, compute_type="int8"),
        }
        ours = mpitrain.load(model, threads=args.threads, device="cpu", precision=args.precision)
        return {"mpitrain": ours.translate} | {name: shared_out(comm, peers[name]()) for name in args.peers}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a pre-norm run on Multi30k, English to German")
    parser.add_argument("--data", type=Path, required=True, help="holds multi30k/test2016.en and .de")
    parser.add_argument("--scratch", default=os.environ.get("TMPDIR", "/tmp"))
    parser.add_argument("--beam", type=int, default=4)
    parser.add_argument("--threads", type=int, default=1, help="of each rank, in every tool")
    parser.add_argument("--precision", default="float32", help="mpitrain's; CTranslate2 has no bfloat16 on a CPU")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--passes", type=int, default=1, help="each tool's turns in a round; one lasts only seconds")
    parser.add_argument("--peers", nargs="+", default=["Transformers", "CTranslate2", "CTranslate2-int8"])
    parser.add_argument("--transformers-batch", type=int, default=64)
    parser.add_argument("--ctranslate2-batch", type=int, default=128)
    args, comm = parser.parse_args(), world()
    lines, references = (list(read_lines(args.data / "multi30k" / f"test2016.{side}")) for side in ("en", "de"))
    tools = load_tools(comm, args)
    seconds, results = {name: [0.0] * args.rounds for name in tools}, {}
    for translate in tools.values():
        translate(lines[:32], args.beam)
    for turn in range(args.rounds * args.passes):
        for name, translate in tools.items():
            comm.barrier()
            began = time.perf_counter()
            results[name] = translate(lines, args.beam)
            seconds[name][turn // args.passes] += (time.perf_counter() - began) / args.passes
    if comm.rank == 0:
        print(f"{len(lines)} lines, beam {args.beam}, {comm.size} rank(s) of {args.threads} thread(s)")
        for name, times in seconds.items():
            ratios = [theirs / ours for theirs, ours in zip(times, seconds["mpitrain"], strict=True)]
            print(
                f"{name:17}{len(lines) / statistics.median(times):7.0f} lines/s"
                f"  BLEU {corpus_bleu(results[name], [references]).score:.2f}"
                f"  mpitrain's speed {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
            )


if __name__ == "__main__":
    restart_with_tcmalloc()
    main()
