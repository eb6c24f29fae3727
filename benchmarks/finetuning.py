"""The recipe jobs/gsm8k.toml here and in Transformers with PEFT: the same start, batches and rates.

    python benchmarks/finetuning.py race --data DIR    # seconds a step and peak memory, in alternating rounds
    python benchmarks/finetuning.py loss --data DIR    # the loss on the test answers, before and after

The data folder holds gsm8k/{train,test}.jsonl. Each contender is a process of its own. The peer runs `padded`, as
Transformers' Trainer does by default, `packed` into one row with no padding, or packed and `compiled` a layer at a
time. In bfloat16 its frozen weights have that type, and its adapters stay in float32 under autocast.
"""

import argparse
import itertools
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
from tuning import add_precision, tcmalloc

from mpitrain.config import Config, changed, read_recipe

RECIPE = Path(__file__).parent.parent / "jobs" / "gsm8k.toml"
CONFIG = changed(Config(), read_recipe(RECIPE))
IGNORED = -100
PEERS = ["padded", "packed", "compiled"]


def prepare(args):
    import peft
    import torch
    import transformers

    import mpitrain

    with (args.data / "gsm8k/test.jsonl").open(encoding="utf-8") as lines:
        (args.work / "test.jsonl").write_text("".join(itertools.islice(lines, args.answers)), "utf-8")
    files = {"chat": args.data / "gsm8k/train.jsonl", "valid_chat": args.work / "test.jsonl"}
    mpitrain.prepare(args.work / "corpus.h5", vocab=CONFIG.train.init, columns="question,answer", **files)
    torch.manual_seed(1)
    rank = CONFIG.train.lora_rank
    lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
    base = transformers.AutoModelForCausalLM.from_pretrained(CONFIG.train.init)
    peft.get_peft_model(base, lora).save_pretrained(args.work / "start")


def ours(args):
    import mpitrain

    result = {"losses": [], "ends": [], "valid": []}

    class Watch:
        def on_step(self, run, metrics):
            result["ends"].append(time.perf_counter())
            result["losses"].append(metrics["loss"])
            if run.step == args.steps < CONFIG.train.steps:
                run.stop()

        def on_validation(self, run, metrics):
            result["valid"].append(metrics["valid_loss"])

    flags = {"init": args.work / "start", "threads": args.threads, "eval_every": args.steps if args.validate else 0}
    flags["precision"] = args.precision
    with tempfile.TemporaryDirectory() as out:
        mpitrain.train(RECIPE, data=args.work / "corpus.h5", out=out, callbacks=[Watch()], device="cpu", **flags)
    return result


def peer(args):
    import peft
    import torch

    from mpitrain.data.batches import training_batches, validation
    from mpitrain.data.corpus import Corpus
    from mpitrain.optim.lr_schedules import learning_rate

    torch.set_num_threads(args.threads)
    train, corpus = CONFIG.train, Corpus(args.work / "corpus.h5")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(args.work / "start", is_trainable=True, dtype=args.precision)
    for layer in model.get_base_model().model.layers if args.contender == "compiled" else ():
        layer.compile(dynamic=True)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    adam = {"betas": (train.beta1, train.beta2), "eps": train.epsilon, "weight_decay": train.weight_decay}
    optimizer = torch.optim.AdamW(trained, fused=True, **adam)

    def summed_loss(batch):
        lengths = np.diff(batch.target_offsets).tolist()
        ids = torch.tensor(batch.inputs.astype(np.int64))
        labels = torch.tensor(np.where(batch.labels < 0, IGNORED, batch.labels).astype(np.int64))
        if args.contender != "padded":
            inputs = {"input_ids": ids[None], "position_ids": torch.cat(list(map(torch.arange, lengths)))[None]}
        else:
            pad = torch.nn.utils.rnn.pad_sequence
            mask = pad(torch.ones_like(ids).split(lengths), batch_first=True)
            inputs = {"input_ids": pad(ids.split(lengths), batch_first=True), "attention_mask": mask}
            labels = pad(labels.split(lengths), batch_first=True, padding_value=IGNORED)
        with torch.autocast("cpu", torch.bfloat16, enabled=args.precision == "bfloat16"):
            logits = model(**inputs, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")

    def validate():
        if args.validate:
            with torch.no_grad():
                batches = (unread.cut(0, len(unread)) for unread in validation(corpus, 0, 640))
                sums = [(summed_loss(batch).item(), batch.tokens) for batch in batches]
            result["valid"].append(np.divide(*np.sum(sums, axis=0)))

    result = {"losses": [], "ends": [], "valid": [], "rows": []}
    batches = training_batches([corpus], CONFIG)
    position = batches.first
    validate()
    for step in range(1, args.steps + 1):
        batch, position = batches.take(position, train.batch_tokens)
        loss = summed_loss(batch) / batch.tokens
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, train.clip)
        optimizer.param_groups[0]["lr"] = learning_rate(train, step)
        optimizer.step()
        optimizer.zero_grad()
        result["ends"].append(time.perf_counter())
        result["losses"].append(loss.item())
        result["rows"].append(len(batch.labels))
    validate()
    return result


def contend(args):
    result = ours(args) if args.contender == "mpitrain" else peer(args)
    result["mebibytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    (args.work / f"{args.contender}.json").write_text(json.dumps(result))


def child(args, *words, preload=""):
    flags = ["--data", args.data, "--work", args.work, "--threads", args.threads, "--answers", args.answers]
    command = ["env", f"LD_PRELOAD={preload}", sys.executable, __file__, *words, *flags, "--precision", args.precision]
    subprocess.run(map(str, command), check=True, stdout=subprocess.DEVNULL)


def run(args, contender, steps, *flags):
    preload = "" if contender == "mpitrain" else tcmalloc()
    child(args, "contend", "--contender", contender, "--steps", steps, *flags, preload=preload)
    result = json.loads((args.work / f"{contender}.json").read_text())
    return result | {"seconds": float(np.diff(result["ends"]).mean())}  # the first step warms up


def race(args):
    rounds = [
        {name: run(args, name, args.steps or 4) for name in ("mpitrain", *args.peers)} for _ in range(args.rounds)
    ]
    print(f"{np.mean(rounds[0][args.peers[0]]['rows'][1:]):,.0f} tokens a step, {args.threads} thread(s)")
    for name in rounds[0]:
        ratios = [each[name]["seconds"] / each["mpitrain"]["seconds"] for each in rounds]
        seconds, mebibytes = (median(each[name][key] for each in rounds) for key in ("seconds", "mebibytes"))
        speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times mpitrain's"
        print(f"{name:9} {seconds:5.2f} s a step, {speed}; {mebibytes:,.0f} MiB")


def loss(args):
    results = {name: run(args, name, args.steps or CONFIG.train.steps, "--validate") for name in ("mpitrain", "packed")}
    for name, result in results.items():
        print(f"{name:9} {args.answers} test answers: from {result['valid'][0]:.4f} to {result['valid'][-1]:.4f}")
    apart = np.abs(np.subtract(*(result["losses"] for result in results.values())))
    print(f"the training losses differ by at most {apart[:20].max():.1e} in 20 steps, and {apart.max():.1e} in all")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["race", "loss", "prepare", "contend"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--work", type=Path, help="a folder that keeps the corpus and the results")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--answers", type=int, default=1319, help="how many test answers to score")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=PEERS)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--validate", action="store_true", help=argparse.SUPPRESS)
    add_precision(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        args.work = args.work or Path(scratch)
        args.work.mkdir(parents=True, exist_ok=True)
        if args.what in ("race", "loss") and not (args.work / "start").exists():
            child(args, "prepare")
        {"race": race, "loss": loss, "prepare": prepare, "contend": contend}[args.what](args)


if __name__ == "__main__":
    main()
