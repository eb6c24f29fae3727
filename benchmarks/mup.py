"""Sweeps the learning rate of a two-layer language model at several widths, with muP and without.

python benchmarks/mup.py TEXT_FILE WORK_FOLDER
"""

import argparse
import json
from pathlib import Path

import mpitrain

BASE_WIDTH = 64
SETTINGS = {
    "model.decoder_layers": 2,
    "model.head_width": 32,
    "data.window": 64,
    "train.batch_tokens": 512,
    "train.steps": 120,
    "train.warmup": 20,
    "train.decay": "linear",
    "train.eval_every": 120,
}


def validation_loss(corpus: Path, run: Path, width: int, base_width: int, rate: float, precision: str) -> float:
    shape = {"width": width, "heads": width // 32, "ffn_width": 4 * width, "mup_base_width": base_width}
    settings = SETTINGS | {f"model.{name}": size for name, size in shape.items()}
    mpitrain.train(data=corpus, out=run, preset="gpt2", lr=rate, precision=precision, settings=settings)
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record["valid_loss"] for record in records if "valid_loss" in record][-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("work", type=Path, help="runs that are there already are not repeated")
    parser.add_argument("--widths", type=int, nargs="+", default=[64, 128, 256, 512])
    parser.add_argument("--exponents", type=int, nargs="+", default=range(-11, -4), help="a rate is 2 to this power")
    parser.add_argument("--precision", default="bfloat16")
    args = parser.parse_args()
    corpus = args.work / "text.h5"
    if not corpus.exists():
        mpitrain.prepare(corpus, text=args.text, vocab_type="char", valid_fraction=0.01)
    for width in args.widths:
        for base_width in (BASE_WIDTH,) if width == BASE_WIDTH else (BASE_WIDTH, 0):
            losses = {}
            for exponent in args.exponents:
                run = args.work / f"{width}-{base_width}-{-exponent}"
                losses[exponent] = validation_loss(corpus, run, width, base_width, 2.0**exponent, args.precision)
            shown = ", ".join(f"2^{exponent}: {loss:.3f}" for exponent, loss in losses.items())
            print(f"width {width}, {'muP' if base_width else 'plain'}: {shown}", flush=True)


if __name__ == "__main__":
    main()
