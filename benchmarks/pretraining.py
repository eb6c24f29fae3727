"""Times full training steps of a published language model here and in Transformers, eager and compiled.

    python benchmarks/pretraining.py --data DIR    # DIR holds shakespeare/input.txt
    python benchmarks/pretraining.py --data DIR --shape qwen3.5    # random weights, with the model's tokenizer

The three take turns, a step each, from the same weights and on the same batches. As torchtitan does, the compiled peer
compiles each layer, and the head with its loss. Both peers have fused attention and fused AdamW, and in
bfloat16 they use autocast.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from tuning import add_precision, restart_with_tcmalloc

import mpitrain
from mpitrain.config import Config, changed
from mpitrain.data.batches import training_batches
from mpitrain.data.corpus import Corpus

WARM_UP = 1
SHAPES = {
    "qwen3.5": {  # One period of four layers, with the default widths of heads.
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 4,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "granite": {  # 2 of Granite 3.1 1B-A400M's 24 layers
        "model_type": "granitemoe",
        "num_hidden_layers": 2,
        "hidden_size": 1024,
        "intermediate_size": 512,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_local_experts": 32,
        "num_experts_per_tok": 8,
        "attention_multiplier": 1 / 64,
    },
}


def save_random(shape, tokenizer, folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    tokenizer.save_pretrained(folder)
    config = transformers.AutoConfig.for_model(vocab_size=len(tokenizer), tie_word_embeddings=True, **SHAPES[shape])
    torch.manual_seed(1)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


class Peer:
    def __init__(self, name, train, compiled, precision):
        self.train = train
        self.autocast = torch.autocast("cpu", torch.bfloat16, enabled=precision == "bfloat16")
        self.model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        adam = {"betas": (train.beta1, train.beta2), "eps": train.epsilon, "weight_decay": train.weight_decay}
        self.optimizer = torch.optim.AdamW(self.model.parameters(), train.lr, fused=True, **adam)
        if compiled:
            self.loss = torch.compile(self.loss)
            for layer in self.model.model.layers:
                layer.compile()

    def loss(self, hidden, labels):
        return torch.nn.functional.cross_entropy(self.model.lm_head(hidden), labels)

    def step(self, batch):
        inputs, labels = (torch.tensor(ids.astype(np.int64)) for ids in (batch.inputs, batch.labels))
        with self.autocast:
            loss = self.loss(self.model.model(inputs[None], use_cache=False).last_hidden_state[0], labels)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.train.clip)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.item()


class Turns:
    """A callback that gives the peers their turn after each of mpitrain's steps."""

    def __init__(self, args, corpus, config):
        self.peers = {mode: Peer(args.model, config.train, mode == "compiled", args.precision) for mode in args.modes}
        self.batches = training_batches([Corpus(corpus)], config)
        self.position = self.batches.first
        self.seconds = defaultdict(list)
        self.began = time.perf_counter()

    def note(self, name, loss):
        self.seconds[name].append(time.perf_counter() - self.began)
        print(f"{name:9} {self.seconds[name][-1]:6.2f} s, loss {loss:.5f}", flush=True)
        self.began = time.perf_counter()

    def on_step(self, run, metrics):
        self.note("mpitrain", metrics["loss"])
        batch, self.position = self.batches.take(self.position, metrics["tokens"])
        for name, peer in self.peers.items():
            self.note(name, peer.step(batch))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--shape", choices=SHAPES)
    parser.add_argument("--length", type=int, default=2048, help="a step is one sequence of this length")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--modes", nargs="+", choices=["eager", "compiled"], default=["eager", "compiled"])
    add_precision(parser)
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    torch.library.register_autocast("aten::_grouped_mm", "cpu", torch.bfloat16)  # Else experts stay in float32.
    train = {"steps": WARM_UP + args.rounds, "batch_tokens": args.length, "lr": 1e-5, "warmup": 0, "decay": "constant"}
    train |= {
        "weight_decay": 0.0,
        "dropout": 0.0,
        "label_smoothing": 0.0,
        "eval_every": 0,
        "beta2": 0.95,
        "epsilon": 1e-8,
    }
    settings = {f"train.{key}": value for key, value in train.items()} | {"data.window": args.length}
    with tempfile.TemporaryDirectory() as work:
        if args.shape:
            args.model = save_random(args.shape, args.model, Path(work, "model"))
        corpus = mpitrain.prepare(Path(work, "text.h5"), text=args.data / "shakespeare/input.txt", vocab=args.model)
        turns = Turns(args, corpus, changed(Config(), settings))
        flags = {"init": args.model, "threads": args.threads, "device": "cpu", "precision": args.precision}
        mpitrain.train(data=corpus, out=Path(work, "run"), settings=settings, callbacks=[turns], **flags)
    seconds = {name: np.array(times[WARM_UP:]) for name, times in turns.seconds.items()}
    for name, times in seconds.items():
        ratios = times / seconds["mpitrain"]
        spread = f"{ratios.min():.2f} to {ratios.max():.2f}"
        print(f"{name:9} {median(times):5.2f} s a step, {median(ratios):.2f} ({spread}) times mpitrain's")


if __name__ == "__main__":
    restart_with_tcmalloc()
    main()
