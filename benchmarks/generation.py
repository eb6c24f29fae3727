"""Loading a model, answering GSM8K questions greedily, and scoring their own answers, against Transformers.

    python benchmarks/generation.py --data FOLDER

Both run in this process, in alternating rounds, with the same threads. Transformers gets all prompts as one batch,
padded on the left, and scores in batches of like lengths. Times cover text in to result out.
"""

import argparse
import itertools
import json
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence
from tuning import add_precision, restart_with_tcmalloc

import mpitrain

SCORED = 4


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

    def score(questions, answers):
        contexts, labels = (tokenizer(texts, add_special_tokens=False).input_ids for texts in (questions, answers))
        order, sums = sorted(range(len(labels)), key=lambda i: len(contexts[i] + labels[i])), {}
        for batch in (order[start : start + SCORED] for start in range(0, len(order), SCORED)):
            rows = [torch.tensor(contexts[i] + labels[i][:-1]) for i in batch]
            with torch.inference_mode():
                hidden = model.model(pad_sequence(rows, batch_first=True), use_cache=False).last_hidden_state
                for i, row in zip(batch, hidden, strict=True):
                    logits = model.lm_head(row[len(contexts[i]) - 1 :][: len(labels[i])]).float()
                    sums[i] = -cross_entropy(logits, torch.tensor(labels[i]), reduction="sum").item()
        return [sums[i] for i in range(len(labels))]

    return generate, score


def load_mpitrain(args):
    model = mpitrain.load(args.model, threads=args.threads, device="cpu", precision=args.precision)
    return (
        lambda questions, tokens: model.generate(questions, tokens, temperature=0, chat=True),
        lambda questions, answers: [found["logprob"] for found in model.score(questions, answers)],
    )


def race(title, rounds, *calls):
    """Returns mpitrain's last result and Transformers'."""
    seconds, results = ([], []), [None, None]
    for _, side in itertools.product(range(rounds), range(2)):
        began = time.perf_counter()
        results[side] = calls[side]()
        seconds[side].append(time.perf_counter() - began)
    ratios = [theirs / ours for ours, theirs in zip(*seconds, strict=True)]
    ours, theirs = map(statistics.median, seconds)
    speed = f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    print(f"{title}: mpitrain {ours:.2f} s, Transformers {theirs:.2f} s, mpitrain's speed {speed}")
    return results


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
        records = [json.loads(line) for line in itertools.islice(file, args.prompts)]
    questions, answers = [each["question"] for each in records], [" " + each["answer"] for each in records]
    print(f"{args.prompts} prompts, {args.tokens} new tokens, {args.threads} thread(s)")

    def ready(load):
        generate, score = load(args)
        generate(questions[:1], 1)  # Transformers maps its file, and reads it only now.
        return generate, score

    tools = race(
        "loading, and one token", args.rounds, partial(ready, load_mpitrain), partial(ready, load_transformers)
    )
    texts = race("generating", args.rounds, *(partial(generate, questions, args.tokens) for generate, _ in tools))
    print(f"{sum(ours == theirs for ours, theirs in zip(*texts, strict=True))} texts are the same")
    sums = race("scoring", args.rounds, *(partial(score, questions, answers) for _, score in tools))
    print(f"the log-probabilities add up to {sum(sums[0]):.1f} and {sum(sums[1]):.1f}")


if __name__ == "__main__":
    restart_with_tcmalloc()
    main()
