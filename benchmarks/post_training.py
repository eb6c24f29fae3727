"""A step of DPO or GRPO on SmolLM2-135M-Instruct, here and in TRL, on the same problems of gsm8k/train.jsonl.

    python benchmarks/post_training.py dpo --data DIR [--lora 0]
    python benchmarks/post_training.py grpo --data DIR --problems 2

Every step takes all problems. For DPO, a problem's own solution is chosen, and the next problem's is rejected. With
LoRA both sides score the reference in each step, and without it once, before the first. GRPO draws 8 samples of each
problem, and its reward ties no group, so that no work is spared.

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
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
from tuning import add_precision, tcmalloc

RATE = 1e-6
GROUP = 8


def varied(completion_ids, **_):
    return [sum(ids) % 997 / 997 for ids in completion_ids]


def records_of(args):
    with (args.data / "gsm8k/train.jsonl").open(encoding="utf-8") as lines:
        problems = list(map(json.loads, itertools.islice(lines, args.problems + 1)))
    if args.loss == "grpo":
        return [{"prompt": [{"role": "user", "content": own["question"]}]} for own in problems[:-1]]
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
            note(metrics["completion_tokens" if args.loss == "grpo" else "loss"])

    path = folder / "records.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records_of(args)))
    flags = {"lora": args.lora, "lr": RATE, "warmup": 0, "steps": args.steps}
    flags |= {"device": "cpu", "threads": args.threads, "precision": args.precision, "micro_batches": args.parts}
    settings = {"train.decay": "constant", "train.beta2": 0.999, "train.epsilon": 1e-8}
    if args.loss == "grpo":
        mpitrain.extend.reward("varied")(varied)
        corpus = mpitrain.prepare(folder / "corpus.h5", prompts=path, vocab=args.model)
        settings |= {"train.rewards": "varied", "train.batch_prompts": args.problems, "train.group_size": GROUP}
        settings["train.max_new_tokens"] = args.new_tokens
    else:
        corpus = mpitrain.prepare(folder / "corpus.h5", preferences=path, vocab=args.model)
        settings["train.batch_tokens"] = Corpus(corpus).attributes["target_tokens"]["train"]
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
                note(float(logs["completions/mean_length" if args.loss == "grpo" else "loss"]))

    torch.set_num_threads(args.threads)
    common = partial(
        trl.GRPOConfig if args.loss == "grpo" else trl.DPOConfig,
        output_dir=folder,
        use_cpu=True,
        bf16=args.precision == "bfloat16",
        model_init_kwargs={"dtype": args.precision if args.lora else "float32"},
        per_device_train_batch_size=args.problems * (GROUP if args.loss == "grpo" else 1) // args.parts,
        gradient_accumulation_steps=args.parts,
        gradient_checkpointing=False,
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
    given = {"train_dataset": datasets.Dataset.from_list(records_of(args)), "peft_config": lora, "callbacks": [Watch()]}
    if args.loss == "grpo":
        config = common(num_generations=GROUP, max_completion_length=args.new_tokens)
        trl.GRPOTrainer(args.model, reward_funcs=varied, args=config, **given).train()
    else:
        trl.DPOTrainer(args.model, args=common(precompute_ref_log_probs=not args.lora), **given).train()


def contend(args):
    notes = []
    with tempfile.TemporaryDirectory() as folder:
        side = ours if args.contender == "mpitrain" else peer
        side(args, Path(folder), lambda value: notes.append((time.perf_counter(), value)))
    ends, values = zip(*notes, strict=True)
    mebibytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps({"seconds": median(np.diff(ends)), "mebibytes": mebibytes, "values": values}))


def run(name, parts):
    preload = "" if name == "mpitrain" else tcmalloc()
    command = ["env", f"LD_PRELOAD={preload}", sys.executable, *sys.argv, "--contender", name, "--parts", str(parts)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


def race(args):
    contenders = [("mpitrain", 0), *(("TRL", parts) for parts in args.micro_batches)]
    title = "mean lengths" if args.loss == "grpo" else "losses"
    rounds = [[run(*contender) for contender in contenders] for _ in range(args.rounds)]
    for index, (name, parts) in enumerate(contenders):
        ratios = [each[index]["seconds"] / each[0]["seconds"] for each in rounds]
        seconds, mebibytes = (median(each[index][key] for each in rounds) for key in ("seconds", "mebibytes"))
        speed = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times mpitrain's"
        values = ", ".join(f"{value:.3f}" for value in rounds[0][index]["values"])
        label = f"{name}, {parts} micro-batch(es)" if parts else name
        print(f"{label:24} {seconds:5.2f} s a step, {speed}; {mebibytes:,.0f} MiB; {title} {values}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("loss", choices=["dpo", "grpo"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lora", type=int, default=16, help="0 trains all weights")
    parser.add_argument("--problems", type=int, default=4)
    parser.add_argument("--new-tokens", type=int, default=64, help="of a sample, at most")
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
