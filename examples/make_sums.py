"""Writes sums for GRPO to learn, as sums-train.jsonl, sums-valid.jsonl and sums-test.jsonl. No two share a prompt."""

import json
import random

pairs = [(a, b) for a in range(10, 100) for b in range(1, 20)]
random.Random(0).shuffle(pairs)
for split, some in ("test", pairs[:200]), ("valid", pairs[200:264]), ("train", pairs[264:]):
    with open(f"sums-{split}.jsonl", "w") as file:
        for a, b in some:
            print(json.dumps({"prompt": f"What is {a} + {b}?", "answer": a + b}), file=file)
