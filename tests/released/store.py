"""Stores tiny runs of a release, stopped half-way, with what that release makes of them.

At each release: `python -m tests.released.store tests/released/stored/NAME`. What is stored is never made again.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import mpitrain
from tests import toys

# A run records its base by an absolute path. This one leads to the base wherever the folder is the working one.
HERE = Path("/proc/self/cwd")
SHAPE = {"model.decoder_layers": 1, "model.width": 16, "model.heads": 2, "model.ffn_width": 16, "model.context": 32}
QUESTIONS = toys.sentences("en", "test")
PREFIX = "<2de> "
CURVE = ("step", "tokens", "lr", "loss", "grad_norm")


class StopAfterValidation:
    def __init__(self, step):
        self.step = step

    def on_validation(self, run, metrics):
        if run.step == self.step:
            run.stop()


def train_half(name, half, settings, **flags):
    mpitrain.train(
        data=f"{name}.h5",
        out=name,
        steps=2 * half,
        eval_every=half,
        batch_tokens=80,
        precision="float64",
        threads=1,
        settings=settings,
        callbacks=[StopAfterValidation(half)],
        **flags,
    )


def pairs(inputs, name="pairs", **options):
    files = {
        "source": inputs / "train.en",
        "target": inputs / "train.de",
        "valid_source": inputs / "valid.en",
        "valid_target": inputs / "valid.de",
    }
    mpitrain.prepare(f"{name}.h5", **files, vocab_type="bpe", vocab_size=56, **options)
    train_half(name, 200, SHAPE | {"model.encoder_layers": 1}, lr=0.02, warmup=40, dropout=0.01)


def prefix(inputs):
    pairs(inputs, "prefix", symbols=[PREFIX.strip()], prefix=PREFIX)


def text(inputs, name="text", optimizer=None):
    mpitrain.prepare(f"{name}.h5", text=inputs / "train.en", valid_text=inputs / "valid.en", vocab_type="char")
    train_half(name, 50, SHAPE | {"data.window": 20} | (optimizer or {}), lr=0.02, warmup=5)


def muon(inputs):
    text(inputs, "muon", {"train.optimizer": "muon"})


def prepare_chat(inputs, name, language):
    """Questions in the language, answered in German."""
    for split in "train", "valid":
        records = [toys.conversation(*pair) for pair in toys.pairs(language, "de", split)]
        toys.write_records(inputs / f"{split}.jsonl", records)
    mpitrain.prepare(
        f"{name}.h5", chat=inputs / "train.jsonl", valid_chat=inputs / "valid.jsonl", vocab=inputs / "model"
    )


def chat(inputs):
    toys.save_chat_model(inputs / "model", width=24, every_byte=False)
    prepare_chat(inputs, "chat", "en")
    train_half("chat", 200, {}, init=str(inputs / "model"), lr=0.01, warmup=20)


def lora(inputs):
    prepare_chat(inputs, "lora", "de")
    train_half("lora", 200, {}, init=str(HERE / newest("chat")), lora=4, lr=0.02, warmup=10)


def newest(run):
    return max(Path(run).glob("checkpoints/*.h5"))


def steps_of(run):
    records = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [[record[key] for key in CURVE] for record in records if "loss" in record]


def scrub(run):
    """Takes this machine's name and folders out of the records."""
    for path in run.glob("starts.jsonl"):
        start = json.loads(path.read_text().replace(str(Path.cwd()), "/moved"))
        path.write_text(json.dumps(start | {"hosts": ["node"]}) + "\n")


def expectations(name):
    """Call it in a copy, since it resumes the run."""
    expected = {"checkpoint": str(newest(name))}
    model = mpitrain.load(newest(name), precision="float64")
    if name in ("pairs", "prefix"):
        expected["translations"] = model.translate(QUESTIONS, prefix=PREFIX if name == "prefix" else "")
    if name in ("text", "muon"):
        expected["continuation"] = model.generate("one tw", max_tokens=12, temperature=0)
    model.close()
    done = len(steps_of(name))
    mpitrain.train(out=name, precision="float64", threads=1)
    return expected | {"step": done, "curve": steps_of(name)[done:]}


def store(folder, runs=(prefix, muon, chat, lora)):
    folder.mkdir(parents=True)
    inputs = Path("inputs")
    with contextlib.chdir(folder):
        inputs.mkdir()
        toys.write_sentences(inputs)
        for make in runs:
            make(inputs)
            scrub(Path(make.__name__))
        shutil.rmtree(inputs)
    for make in runs:
        with tempfile.TemporaryDirectory() as copy:
            shutil.copytree(folder, copy, dirs_exist_ok=True)
            with contextlib.chdir(copy):
                expected = expectations(make.__name__)
        (folder / f"{make.__name__}.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
