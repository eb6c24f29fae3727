"""Greedy generation for a batch of GSM8K questions, against Transformers' `generate`.

    python benchmarks/generation.py --data FOLDER

Both run in this process, in alternating rounds, with the same threads. Transformers gets all prompts as one batch,
padded on the left. The time covers text in to text out, and not loading.
"""

import argparse
import itertools
import json
import statistics
import time
from pathlib import Path

import torch
import transformers
from tuning import add_precision, restart_with_tcmalloc

import mpitrain


def load_transformers(args):
    torch.set_num_threads(args.threads)
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=args.precision)

    def generate(questions, tokens):
        chats = [[{"role": "user", "content": question}] for question in questions]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        with torch.inference_mode():
            found = model.generate(**inputs, max_new_tokens=tokens, do_sample=False)
        return tokenizer.batch_decode(found[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)

    return generate


def load_mpitrain(args):
    model = mpitrain.load(args.model, threads=args.threads, device="cpu", precision=args.precision)
    return lambda questions, tokens: model.generate(questions, tokens, temperature=0, chat=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="holds gsm8k/test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    add_precision(parser)
    args = parser.parse_args()
    with open(args.data / "gsm8k" / "test.jsonl", encoding="utf-8") as file:
        questions = [json.loads(line)["question"] for line in itertools.islice(file, args.prompts)]
    tools = {"mpitrain": load_mpitrain(args), "Transformers": load_transformers(args)}
    for generate in tools.values():
        generate(questions[:2], 2)
    seconds, texts = {name: [] for name in tools}, {}
    for _ in range(args.rounds):
        for name, generate in tools.items():
            began = time.perf_counter()
            texts[name] = generate(questions, args.tokens)
            seconds[name].append(time.perf_counter() - began)
    ratios = [theirs / ours for ours, theirs in zip(*seconds.values(), strict=True)]
    same = sum(ours == theirs for ours, theirs in zip(*texts.values(), strict=True))
    print(f"{args.prompts} prompts, {args.tokens} new tokens, {args.threads} thread(s); {same} texts are the same")
    for name, times in seconds.items():
        print(f"{name:13}{statistics.median(times):6.1f} s")
    print(f"mpitrain's speed {statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    restart_with_tcmalloc()
    main()
