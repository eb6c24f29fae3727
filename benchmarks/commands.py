"""Whole commands on a published model, start-up included, against the scripts that do the same in Transformers.

    python benchmarks/commands.py --data DIR    # DIR holds shakespeare/input.txt

Each contender is a process of its own. Both exports are in float32, and are synced to the disk.
"""

import argparse
import os
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

from training import MPITRAIN, run, seconds_of, summary
from tuning import add_precision, tcmalloc

PROMPT = "Once upon a time"
CHARACTERS = 25_000


def ours(args, command):
    layout = ["--threads", args.threads, "--device", "cpu", "--precision", args.precision]
    flags = {
        "generate": ["--prompt", PROMPT, "--max-tokens", 1, "--temperature", 0, *layout],
        "evaluate": ["--text", args.work / "text.txt", *layout],
        "export": ["--out", args.work / "export"],
    }
    return run(*MPITRAIN, command, args.model, *flags[command])


def peer(args, command):
    return run("env", f"LD_PRELOAD={tcmalloc()}", sys.executable, *sys.argv, "--peer", command, "--work", args.work)


def be_the_peer(args):
    import torch
    import transformers

    torch.set_num_threads(args.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    dtype = "float32" if args.peer == "export" else args.precision
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).requires_grad_(False)
    if args.peer == "generate":
        ids = model.generate(**tokenizer(PROMPT, return_tensors="pt"), max_new_tokens=1, do_sample=False)
        print(tokenizer.decode(ids[0]))
    elif args.peer == "evaluate":
        ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode((args.work / "text.txt").read_text())]])
        print(f"loss {model(ids, labels=ids, use_cache=False).loss:.4f}")
    else:
        model.save_pretrained(args.work / "export")
        tokenizer.save_pretrained(args.work / "export")
        with (args.work / "export/model.safetensors").open("rb") as file:
            os.fsync(file.fileno())


def race(args, command):
    def timed(side):
        shutil.rmtree(args.work / "export", ignore_errors=True)
        return seconds_of(partial(side, args, command))

    for side in ours, peer:  # untimed, so that both find the files in memory
        shutil.rmtree(args.work / "export", ignore_errors=True)
        print(f"  {side(args, command).stdout.strip()}")
    rounds = [(timed(ours), timed(peer)) for _ in range(args.rounds)]
    ratios = summary(theirs / own for own, theirs in rounds)
    print(f"{command}: {summary(own for own, _ in rounds)} s, {ratios} times Transformers' speed", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer", help=argparse.SUPPRESS)
    parser.add_argument("--work", type=Path, help=argparse.SUPPRESS)
    add_precision(parser)
    args = parser.parse_args()
    if args.peer:
        be_the_peer(args)
        return
    with tempfile.TemporaryDirectory() as folder:
        args.work = Path(folder)
        (args.work / "text.txt").write_text((args.data / "shakespeare/input.txt").read_text()[:CHARACTERS])
        for command in "generate", "evaluate", "export":
            race(args, command)


if __name__ == "__main__":
    main()
