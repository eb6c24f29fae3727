"""Training speed on one GPU beside PyTorch, and the speed of the attention kernels.

    python benchmarks/gpu.py base --data DIR   # DIR holds wmt/train.{en,de}.gz
    python benchmarks/gpu.py gpt2 --data DIR
    python benchmarks/gpu.py kernels

`--peer` is run as `SCRIPT --model NAME --device cuda --batch-tokens N --steps N [--source FILE --target FILE --vocab
FILE] [--compile]`, and prints a JSON line with `tokens_per_second`. It needs a PyTorch that was built for CUDA.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice
from pathlib import Path
from statistics import median

import numpy as np
from sentencepiece import SentencePieceProcessor

from mpitrain.config import PRESETS
from mpitrain.kernels import Attention, Segments, host_kernels
from mpitrain.kernels.cuda import CudaKernels

TOKENS = {"base": 25_000, "gpt2": 32_768}
GPT2_VOCAB = 50_304
NEEDED = {"base": {"eager": 1.5, "compiled": 1.2}, "gpt2": {"compiled": 1.0}}


def run(*command):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def mpitrain(*arguments):
    return run(sys.executable, "-m", "mpitrain", *arguments)


def seconds_each(kernels, work, calls=20, rounds=9):
    """Of calls that follow each other in a graph, so that Python is not timed."""

    def many():
        for _ in range(calls):
            work()

    times = []
    for _ in range(2 + rounds):
        began = time.perf_counter()
        kernels.replay(many, many)
        kernels.synchronize()
        times.append(time.perf_counter() - began)
    return median(times[2:]) / calls


def uploaded(kernels, values, dtype=np.int32):
    out = kernels.empty(values.size, dtype).reshape(values.shape)
    kernels.upload(out, values)
    return out


def random_matrix(kernels, rows, columns, dtype=None):
    """One block of rows, repeated on the device: drawing every value would take the host longer than all timing."""
    dtype = dtype or kernels.dtype
    block = uploaded(kernels, np.random.default_rng(0).standard_normal((min(rows, 251), columns), np.float32), dtype)
    out = kernels.empty(rows * columns, dtype).reshape(rows, columns)
    for start in range(0, rows, len(block)):
        kernels.copy(out[start : start + len(block)], block[: rows - start])
    return out


def matmul_rate(kernels):
    """FLOP/s on random values: zeros draw less power, and so run faster than any training can."""
    size = 8192 if kernels.on_device else 384
    a, b, out = (random_matrix(kernels, size, size) for _ in range(3))
    return 2 * size**3 / seconds_each(kernels, lambda: kernels.matmul(out, a, b.T))


class Race:
    def __init__(self, args, work):
        self.args, self.job, self.work = args, args.job, work
        self.tokens = args.batch_tokens or TOKENS[args.job]
        self.corpus, self.vocab = work / "corpus.h5", work / "spm.model"
        self.texts = [work / "train.en", work / "train.de"]
        self.sides = ["--source", self.texts[0], "--target", self.texts[1]]
        self.vocab_size = args.pieces if self.job == "base" else GPT2_VOCAB
        # On the CPU, which only tries this script out, compiling would take minutes.
        self.peers = {"eager": [], "compiled": ["--compile"]} if args.device == "cuda" else {"eager": []}
        if args.alone:
            self.peers = {}

    def prepare(self):
        if self.vocab.exists():
            return
        self.work.mkdir(parents=True, exist_ok=True)
        for text in self.texts:
            with gzip.open(self.args.data / "wmt" / f"{text.name}.gz") as packed:
                text.write_bytes(b"".join(islice(packed, self.args.pairs)))
        inputs = self.sides if self.job == "base" else ["--text", self.texts[0]]
        # BPE is learnt in seconds, and the kind of pieces does not change the speed of a step.
        mpitrain("prepare", *inputs, "--vocab-type", "bpe", "--vocab-size", self.args.pieces, "--out", self.corpus)
        mpitrain("inspect", self.corpus, "--save-vocab", self.vocab)

    def flops_per_token(self):
        """Forward and backward matmuls for a real target token. The masked half of causal attention is not counted."""
        model = PRESETS[self.job].model
        if self.job == "base":
            pieces = SentencePieceProcessor(model_file=str(self.vocab))
            encoded = [pieces.encode(text.read_bytes().split(b"\n")) for text in self.texts]
            lengths = np.array([[len(line) + 1 for line in side] for side in encoded])
            source, target = lengths[:, lengths.max(axis=0) <= model.context]
            cross = 2 * (source + target) * model.width**2 + 2 * source * target * model.width
        else:
            source, target, cross = 0, np.array([min(model.context, self.tokens)]), 0
        weights = 4 * model.width**2 + 2 * model.width * model.ffn_width
        encoder = source * (weights + 2 * source * model.width)
        decoder = target * (weights + target * model.width) + cross
        layers = model.encoder_layers * encoder + model.decoder_layers * decoder
        return 6 * (layers.sum() / target.sum() + model.width * self.vocab_size)

    def ours(self, steps):
        """Like the peer, it runs twice `steps` and times the second half; unlike it, data loading is timed too."""
        with tempfile.TemporaryDirectory(dir=self.work) as out:
            flags = ["--preset", self.job, "--device", self.args.device, "--batch-tokens", self.tokens]
            flags += ["--steps", 2 * steps, "--eval-every", 0, "--save-every", 0]
            flags += ["--set", f"model.vocab_size={self.vocab_size}", "--set", "train.save_minutes=0"]
            mpitrain("train", "--data", self.corpus, "--out", out, *flags)
            lines = map(json.loads, (Path(out) / "metrics.jsonl").read_text().splitlines())
        timed = [line for line in lines if "seconds" in line and "tokens" in line][steps:]
        return sum(step["tokens"] for step in timed) / sum(step["seconds"] for step in timed)

    def peer(self, name):
        flags = ["--model", self.job, "--device", self.args.device, "--batch-tokens", self.tokens]
        flags += ["--steps", self.args.steps, *self.peers[name]]
        if self.job == "base":
            flags += [*self.sides, "--vocab", self.vocab]
        return json.loads(run(self.args.peer_python, self.args.peer, *flags).splitlines()[-1])["tokens_per_second"]

    def warm_up(self):
        """Fills the compilers' caches, so that a later race spends its time on steps."""
        if self.args.device == "cuda":
            self.ours(steps=1)
        if "compiled" in self.peers:
            self.peer("compiled")
        print(f"{self.job} is prepared in {self.work}")

    def round(self):
        speeds = {}
        for name in "mpitrain", *reversed(self.peers):
            speeds[name] = self.ours(self.args.steps) if name == "mpitrain" else self.peer(name)
            print(f"{name}: {speeds[name]:,.0f} tokens/s", flush=True)
        return speeds

    def run(self):
        on_card = self.args.device == "cuda"
        kernels = CudaKernels("bfloat16") if on_card else host_kernels("float32")
        rate, flops = matmul_rate(kernels), self.flops_per_token()
        rounds = [self.round() for _ in range(self.args.rounds)]
        print(f"{kernels.description}: {rate / 1e12:.3g} TFLOP/s in a large matmul")
        print(f"{self.job}: {self.tokens:,} tokens a step, {flops / 1e6:.0f} MFLOP a token, medians of {len(rounds)}")
        passed = True
        for name in rounds[0]:
            speed = median(each[name] for each in rounds)
            ratio = median(each["mpitrain"] / each[name] for each in rounds)
            line = f"{name:9} {speed:11,.0f} tokens/s, {speed * flops / rate:4.0%} of the matmul rate"
            if name != "mpitrain":
                line += f"; mpitrain is {ratio:.2f} times as fast"
            if on_card and (needed := NEEDED[self.job].get(name)):
                line += f" ({'meets' if ratio >= needed else 'MISSES'} {needed})"
                passed &= ratio >= needed
            print(line)
        return passed


def attention_times(kernels, lengths, heads, window):
    starts, rows = lengths.cumsum() - lengths, int(lengths.sum())
    table = uploaded(kernels, np.stack([starts, lengths, starts, lengths], axis=1))
    positions, longest = np.arange(rows) - starts.repeat(lengths), int(lengths.max())
    segments = Segments(table, uploaded(kernels, positions), most_queries=longest, most_keys=longest)
    q, k, v, out, dq, dk, dv, dout = (random_matrix(kernels, rows, 64 * heads) for _ in range(8))
    lse = random_matrix(kernels, rows, heads, kernels.sum_dtype)
    inputs = out, lse, q, k, v, segments, Attention(64, 0.125, True, window=window)
    forward = seconds_each(kernels, lambda: kernels.attend(*inputs))
    backward = seconds_each(kernels, lambda: kernels.attend_backward(dq, dk, dv, None, dout, *inputs))
    operations = 4 * 64 * heads * float(np.minimum(positions + 1, window or rows).sum())
    yield "forward", forward, operations, 4 * q.nbytes
    yield "backward", backward, 2.5 * operations, 8 * q.nbytes


def kernel_speeds():
    kernels = CudaKernels("bfloat16")
    print(f"{kernels.description}: {matmul_rate(kernels) / 1e12:.0f} TFLOP/s in a large matmul")
    sentences = np.random.default_rng(0).gamma(3, 9, 900).astype(int) + 1
    cases = [
        ("900 sentences", sentences, 8, 0),
        ("32 x 1,024", np.full(32, 1024), 12, 0),
        ("4 x 8,192, window 512", np.full(4, 8192), 12, 512),
    ]
    for name, lengths, heads, window in cases:
        for direction, seconds, operations, moved in attention_times(kernels, lengths, heads, window):
            rates = f"{operations / seconds / 1e12:.0f} TFLOP/s, {moved / seconds / 1e9:.0f} GB/s"
            print(f"causal attention, {name}, {direction}: {seconds * 1e6:.0f} us, {rates}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", choices=[*TOKENS, "kernels"])
    parser.add_argument("--data", type=Path)
    parser.add_argument("--peer", type=Path, default=Path(__file__).with_name("torch_peer.py"))
    parser.add_argument("--peer-python", default=sys.executable, help="the interpreter that has PyTorch")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only tries the script out")
    parser.add_argument("--work", type=Path, help="keeps the prepared corpus for later runs")
    parser.add_argument("--warm-up", action="store_true", help="prepare the corpus and compile the peer; time nothing")
    parser.add_argument("--alone", action="store_true", help="leave PyTorch out")
    parser.add_argument("--pairs", type=int, help="default: all")
    parser.add_argument("--pieces", type=int, default=32_000)
    parser.add_argument("--batch-tokens", type=int)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    if args.job == "kernels":
        kernel_speeds()
        return
    if not args.data:
        parser.error(f"{args.job} needs --data")
    with tempfile.TemporaryDirectory() as temporary:
        race = Race(args, args.work or Path(temporary))
        race.prepare()
        if args.warm_up:
            race.warm_up()
        elif not race.run():
            sys.exit(1)


if __name__ == "__main__":
    main()
