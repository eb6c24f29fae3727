"""A step of DPO on SmolLM2-135M-Instruct, here and in TRL, on the same pairs.

    python benchmarks/post_training.py --data DIR [--lora 0]

The data folder holds gsm8k/train.jsonl. A problem's own solution is chosen, and the next problem's is rejected. Every
step takes all pairs. With LoRA both sides score the reference in each step, and without it once, before the first.
TRL runs without activation checkpointing, with fused AdamW and tcmalloc, once for each size of micro-batch.
Each contender is a process of its own.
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

RATE = 1e-6


def pairs_of(args):
    with (args.data / "gsm8k/train.jsonl").open(encoding="utf-8") as lines:
        problems = list(map(json.loads, itertools.islice(lines, args.pairs + 1)))
    return [
        {
            "prompt": [{"role": "user", "content": own["question"]}],
            "chosen": [{"role": "assistant", "content": own["answer"]}],
            "rejected": [{"role": "assistant", "content": other["answer"]}],
        }
        for own, other in itertools.pairwise(problems)
    ]


def ours(args, folder, note):
    import mpitrain
    from mpitrain.data.corpus import Corpus

    class Watch:
        def on_step(self, run, metrics):
            note(metrics["loss"])

    (folder / "pairs.jsonl").write_text("".join(json.dumps(pair) + "\n" for pair in pairs_of(args)))
    corpus = mpitrain.prepare(folder / "pairs.h5", preferences=folder / "pairs.jsonl", vocab=args.model)
    tokens = Corpus(corpus).attributes["target_tokens"]["train"]
    flags = {"lora": args.lora, "lr": RATE, "warmup": 0, "steps": args.steps, "batch_tokens": tokens}
    flags |= {"device": "cpu", "threads": args.threads, "precision": args.precision, "micro_batches": args.parts}
    settings = {"train.decay": "constant", "train.beta2": 0.999, "train.epsilon": 1e-8}
    mpitrain.train(init=args.model, data=corpus, out=folder / "run", callbacks=[Watch()], settings=settings, **flags)


def peer(args, folder, note):
    import datasets
    import peft
    import torch
    import transformers
    import trl

    class Watch(transformers.TrainerCallback):
        def on_log(self, _, state, control, logs, **__):
            if "loss" in logs:
                note(float(logs["loss"]))

    torch.set_num_threads(args.threads)
    config = trl.DPOConfig(
        output_dir=folder,
        use_cpu=True,
        bf16=args.precision == "bfloat16",
        model_init_kwargs={"dtype": args.precision if args.lora else "float32"},
        per_device_train_batch_size=args.pairs // args.parts,
        gradient_accumulation_steps=args.parts,
        gradient_checkpointing=False,
        precompute_ref_log_probs=not args.lora,
        optim="adamw_torch_fused",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_steps=args.steps,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear") if args.lora else None
    data = datasets.Dataset.from_list(pairs_of(args))
    trl.DPOTrainer(args.model, args=config, train_dataset=data, peft_config=lora, callbacks=[Watch()]).train()


def contend(args):
    notes = []
    with tempfile.TemporaryDirectory() as folder:
        side = ours if args.contender == "mpitrain" else peer
        side(args, Path(folder), lambda loss: notes.append((time.perf_counter(), loss)))
    ends, losses = zip(*notes, strict=True)
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": median(np.diff(ends)), "mebibytes": mebibytes, "losses": losses}))


def run(name, parts):
    preload = "" if name == "mpitrain" else tcmalloc()
    command = ["env", f"LD_PRELOAD={preload}", sys.executable, *sys.argv, "--contender", name, "--parts", str(parts)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def race(args):
    contenders = [("mpitrain", 0), *(("TRL", parts) for parts in args.micro_batches)]
    rounds = [[run(*contender) for contender in contenders] for _ in range(args.rounds)]
    for index, (name, parts) in enumerate(contenders):
        ratios = [each[index]["seconds"] / each[0]["seconds"] for each in rounds]
        seconds, mebibytes = (median(each[index][key] for each in rounds) for key in ("seconds", "mebibytes"))
        speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times mpitrain's"
        losses = ", ".join(f"{loss:.3f}" for loss in rounds[0][index]["losses"])
        label = f"{name}, {parts} micro-batch(es)" if parts else name
        print(f"{label:24} {seconds:5.2f} s a step, {speed}; {mebibytes:,.0f} MiB; losses {losses}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", type=int, default=16, help="0 trains all weights")
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--micro-batches", type=int, nargs="+", default=[1, 4], help="TRL's")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--parts", type=int, help=argparse.SUPPRESS)
    add_precision(parser)
    args = parser.parse_args()
    (contend if args.contender else race)(args)


if __name__ == "__main__":
    main()
