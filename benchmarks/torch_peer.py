"""The presets in PyTorch, for `training.py` and `gpu.py` to race against.

It has fused attention and AdamW, DDP over Gloo with gradients as bucket views, and batches of like lengths that
are built before the clock starts. Start it alone, or once a rank with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT.
`--device cuda`, which has never run, uses one card with bfloat16 autocast.
Rank 0 prints a JSON line, in which tokens are real target tokens.
"""

import argparse
import itertools
import json
import os
import resource
import sys
import time
from pathlib import Path

import numpy as np
import torch
from sentencepiece import SentencePieceProcessor
from torch import distributed, nn
from torch.nn import functional

SIZES = {"tiny": (4, 128, 4, 256), "small": (3, 256, 4, 1024), "base": (6, 512, 8, 2048), "gpt2": (12, 768, 12, 3072)}
"""Layers in each stack, width, heads and feed-forward width."""
DROPOUT, SMOOTHING, PADDING, LONGEST = 0.1, 0.1, -1, 256
CONTEXT, GPT2_VOCAB = 1024, 50_304


class Residual(nn.Module):
    def __init__(self, width, branch, dropout=DROPOUT):
        super().__init__()
        self.norm, self.branch, self.dropout = nn.LayerNorm(width), branch, dropout

    def forward(self, x, *context):
        return x + functional.dropout(self.branch(self.norm(x), *context), self.dropout)


class Attend(nn.Module):
    def __init__(self, width, heads, cross):
        super().__init__()
        self.heads = heads
        self.inner = nn.Linear(width, width if cross else 3 * width)
        self.memory = nn.Linear(width, 2 * width) if cross else None
        self.outer = nn.Linear(width, width)

    def by_head(self, x, parts):
        return [part.unflatten(2, (self.heads, -1)).transpose(1, 2) for part in x.chunk(parts, 2)]

    def forward(self, x, visible=None, memory=None):
        if self.memory is None:
            operands = self.by_head(self.inner(x), 3)
        else:
            operands = self.by_head(self.inner(x), 1) + self.by_head(self.memory(memory), 2)
        mixed = functional.scaled_dot_product_attention(*operands, visible, is_causal=visible is None)
        return self.outer(mixed.transpose(1, 2).reshape(x.shape))


class Translator(nn.Module):
    def __init__(self, vocab, layers, width, heads, hidden):
        super().__init__()

        def layer(*crosses):
            feed = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))
            branches = [*(Attend(width, heads, cross) for cross in crosses), feed]
            return nn.ModuleList(Residual(width, branch) for branch in branches)

        self.table = nn.Parameter(torch.randn(vocab, width) / width**0.5)
        self.encoder = nn.ModuleList(layer(False) for _ in range(layers))
        self.decoder = nn.ModuleList(layer(False, True) for _ in range(layers))
        self.bridge, self.last = nn.LayerNorm(width), nn.LayerNorm(width)
        angles = torch.arange(LONGEST)[:, None] / 10_000 ** (torch.arange(0, width, 2) / width)
        self.register_buffer("sinusoids", torch.cat([angles.sin(), angles.cos()], 1))

    def embedded(self, ids):
        vectors = functional.embedding(ids.clamp_min(0), self.table) * self.table.shape[1] ** 0.5
        return functional.dropout(vectors + self.sinusoids[: ids.shape[1]], DROPOUT)

    def forward(self, source, inputs, labels):
        visible = (source != PADDING)[:, None, None]
        memory, x = self.embedded(source), self.embedded(inputs)
        for attend, feed in self.encoder:
            memory = feed(attend(memory, visible))
        memory = self.bridge(memory)
        for attend, cross, feed in self.decoder:
            x = feed(cross(attend(x), visible, memory))
        return self.loss(x, labels)

    def loss(self, x, labels):
        logits = self.last(x).flatten(0, 1) @ self.table.T
        return functional.cross_entropy(logits, labels.ravel(), ignore_index=PADDING, label_smoothing=SMOOTHING)

    def compile_regions(self):
        """Like layers share their code, as PyTorch advises where a whole model's dynamic shapes take many minutes."""
        torch._dynamo.config.optimize_ddp, torch._dynamo.config.recompile_limit = False, 64
        for layer in (*self.encoder, *self.decoder):
            for sublayer in layer:
                sublayer.compile(dynamic=True)
        self.embedded, self.loss = (torch.compile(method, dynamic=True) for method in (self.embedded, self.loss))


class LanguageModel(nn.Module):
    def __init__(self, vocab, layers, width, heads, hidden):
        super().__init__()
        branches = []
        for _ in range(layers):
            feed = nn.Sequential(nn.Linear(width, hidden), nn.GELU("tanh"), nn.Linear(hidden, width))
            branches += [Attend(width, heads, cross=False), feed]
        self.table, self.positions = (nn.Parameter(torch.randn(rows, width) * 0.02) for rows in (vocab, CONTEXT))
        self.stack = nn.Sequential(*(Residual(width, branch, 0.0) for branch in branches), nn.LayerNorm(width))

    def forward(self, inputs, labels):
        x = self.stack(functional.embedding(inputs, self.table) + self.positions[: inputs.shape[1]])
        return functional.cross_entropy(x.flatten(0, 1) @ self.table.T, labels.ravel())


def stacked(rows):
    longest = max(map(len, rows))
    return torch.tensor([row + [PADDING] * (longest - len(row)) for row in rows])


def choose_batches(args, pieces, rank, ranks):
    """Steps spread evenly from short sentences to long. A step's ranks get neighbours, so none waits long."""
    end = [pieces.eos_id()]
    sources, targets = (pieces.encode(path.read_text("utf-8").split("\n")) for path in (args.source, args.target))
    pairs = [(s + end, t + end) for s, t in zip(sources, targets, strict=True) if s and t]
    pairs = [pair for pair in pairs if max(map(len, pair)) <= LONGEST]
    pairs.sort(key=lambda pair: (max(map(len, pair)), len(pair[1]), len(pair[0])))
    numbers = np.cumsum([len(target) for _, target in pairs]) // (args.batch_tokens // ranks)
    steps = ((np.arange(args.steps) + 0.5) / args.steps * (numbers[-1] // ranks)).astype(int)
    for step in np.random.default_rng(0).permutation(steps):
        sources, labels = zip(*(pairs[i] for i in np.flatnonzero(numbers == step * ranks + rank)), strict=True)
        yield stacked(sources), stacked([end + row[:-1] for row in labels]), stacked(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SIZES, required=True)
    for name in "--source", "--target", "--vocab":
        parser.add_argument(name, type=Path, help="for all models but gpt2, which reads random tokens")
    parser.add_argument("--batch-tokens", type=int, default=4096)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--warmup", type=int, default=2)
    parser.add_argument("--compile", action="store_true")
    parser.add_argument("--bfloat16", action="store_true", help="autocast on a CPU too")
    parser.add_argument("--turns", action="store_true", help="time the steps again for each line of input")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    rank, ranks, on_gpu = int(os.getenv("RANK", "0")), int(os.getenv("WORLD_SIZE", "1")), args.device == "cuda"

    torch.set_num_threads(1)
    torch.manual_seed(0)
    if args.model == "gpt2":
        length = min(CONTEXT, args.batch_tokens // ranks)
        batches = torch.randint(GPT2_VOCAB, (args.steps, 2, args.batch_tokens // ranks // length, length))
        model = LanguageModel(GPT2_VOCAB, *SIZES[args.model])
    else:
        pieces = SentencePieceProcessor(model_file=str(args.vocab))
        batches, model = choose_batches(args, pieces, rank, ranks), Translator(pieces.vocab_size(), *SIZES[args.model])
    batches = [[part.to(args.device) for part in batch] for batch in batches]
    weights = list(model.to(args.device).parameters())
    adam = torch.optim.AdamW(weights, lr=5e-4, betas=(0.9, 0.98), eps=1e-9, weight_decay=0, fused=True)
    by_regions = args.compile and not on_gpu and args.model != "gpt2"
    if by_regions:
        model.compile_regions()
    if ranks > 1:
        distributed.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model, forward_sync_buffers=False, gradient_as_bucket_view=True)
    model = torch.compile(model, dynamic=args.model != "gpt2") if args.compile and not by_regions else model

    def train(batches):
        began = time.perf_counter()
        for batch in batches:
            adam.zero_grad()
            with torch.autocast(args.device, torch.bfloat16, enabled=on_gpu or args.bfloat16):
                loss = model(*batch)
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            adam.step()
        return loss.item(), time.perf_counter() - began

    plans_each_shape = args.compile or on_gpu or args.bfloat16
    train(batches if plans_each_shape else batches[: args.warmup])
    tokens = sum((labels != PADDING).sum() for *_, labels in batches)
    if ranks > 1:
        distributed.all_reduce(tokens)
    for _ in itertools.chain(["first"], sys.stdin if args.turns else ()):
        loss, seconds = train(batches)
        if rank == 0:
            peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            result = {"tokens_per_second": int(tokens) / seconds, "peak_rss_mib": peak, "loss": loss}
            print(json.dumps(result | {"parameters": sum(map(torch.numel, weights))}), flush=True)
    if ranks > 1:
        distributed.barrier()
        os._exit(0)  # closing Gloo can hang


if __name__ == "__main__":
    main()
