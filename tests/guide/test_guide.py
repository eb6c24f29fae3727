"""Each page of the guide runs as it is printed, and its results are right."""

import csv
import itertools
import json
import re
from pathlib import Path

import numpy as np
import pytest

import mpitrain
from tests import tiny, toys
from tests.commands import json_lines, run
from tests.guide.pages import GUIDE, run_page, run_page_on_slurm, shrink_recipes, write_pairs

pytestmark = pytest.mark.usefixtures("launch")
GERMAN = toys.sentences("de", "test")


def lines(path):
    return path.read_text("utf-8").splitlines()


def test_every_page_has_its_test():
    pages = {f"test_{page.stem.replace('-', '_')}" for page in GUIDE.glob("*.md")}
    assert pages and pages <= globals().keys()


@pytest.mark.slow
def test_first_run(tmp_path):
    toys.write_lines(tmp_path / "plays.txt", [f"The {sentence}." for sentence in toys.sentences("en", "train")])
    printed = run_page("first-run.md", tmp_path)
    assert re.search(r"^runs/plays +finished", printed, re.MULTILINE)
    from_command, from_python = re.findall(r"The .{200}", printed, re.DOTALL)
    assert from_command == from_python
    words = re.findall(r"\w+", from_command)
    assert sum(word in ("The", *toys.WORDS["en"]) for word in words) > 0.8 * len(words)


@pytest.mark.slow
def test_translation(tmp_path):
    write_pairs(tmp_path)
    toys.write_lines(tmp_path / "mono.de", toys.sentences("de", "train")[:50])
    printed = run_page("translation.md", tmp_path)
    assert lines(tmp_path / "baseline.de") == GERMAN and "BLEU 100.0" in printed
    english = (tmp_path / "mono.en").read_text("utf-8").split()
    assert sum(word in toys.WORDS["en"] for word in english) > 0.9 * len(english) > 100
    ensemble = json.loads((tmp_path / "ensemble.json").read_text())
    assert (ensemble["bleu"], ensemble["p_value"], len(ensemble["step"])) == (pytest.approx(100), 1, 2)


def save_instruct_model(folder):
    """It answers in German already, since the page's defaults only nudge a model."""
    toys.save_chat_model(Path("untrained"))
    toys.write_records("earlier.jsonl", [toys.conversation(*pair) for pair in toys.pairs("en", "de", "train")])
    corpus = mpitrain.prepare("earlier.h5", chat="earlier.jsonl", vocab="untrained")
    mpitrain.train(init="untrained", data=corpus, out="earlier", steps=150, batch_tokens=128, lr=0.01)
    folder.parent.mkdir()
    run("export", "earlier", "--out", folder)


@pytest.mark.slow
def test_fine_tuning(tmp_path, monkeypatch):
    pytest.importorskip("transformers", reason="oracle: Transformers is not installed")
    monkeypatch.chdir(tmp_path)
    save_instruct_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for split in "train", "test":
        records = [{"question": question, "answer": answer} for question, answer in toys.pairs("en", "de", split)]
        toys.write_records(f"{split}.jsonl", records)
    printed = run_page("fine-tuning.md", tmp_path).splitlines()
    assert json.loads(printed[0])["trained"] == [f"{GERMAN[0]}<|im_end|>"]
    assert lines(tmp_path / "answers.txt") == printed[-2:] == GERMAN[:2]
    run_folder = tmp_path / "runs/gsm8k"
    before, *_, after = tiny.records(run_folder, "valid")
    assert after["valid_loss"] < before["valid_loss"] and tiny.records(run_folder)[-1]["epoch"] == pytest.approx(3)


@pytest.mark.slow
def test_scaling_up(tmp_path):
    write_pairs(tmp_path)
    mpitrain.prepare(tmp_path / "corpus.h5", source=tmp_path / "train.en", target=tmp_path / "train.de")
    printed = run_page("scaling-up.md", tmp_path)
    assert "4 nodes x 2 ranks" in printed
    trial = tmp_path / "runs/trial"
    starts = json_lines((trial / "starts.jsonl").read_text())
    assert [(start["step"], start["ranks"], start["layout"]["tp"]) for start in starts][1:] == [(30, 4, 2)]
    assert starts[0]["plan"] and (trial / "profile.json").exists()
    losses = [record["loss"] for record in tiny.records(trial)]
    assert len(losses) == 60 and losses[-1] < losses[29] < losses[0]


@pytest.mark.cluster
def test_slurm(tmp_path):
    write_pairs(tmp_path)
    printed = run_page_on_slurm("slurm.md", tmp_path)
    assert lines(tmp_path / "first.de") == GERMAN
    assert re.search(r"^runs/first +finished", printed, re.MULTILINE)
    assert all(name in (tmp_path / "rates.html").read_text() for name in ("lr-4", "lr-8"))


def write_shards(folder):
    from tokenizers import Tokenizer

    model = toys.save_chat_model(folder / "HuggingFaceTB/SmolLM2-135M")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for (name, language), split in itertools.product([("web", "en"), ("books", "de")], ["train", "valid"]):
        ids = [token for line in toys.sentences(language, split) for token in (*tokenizer.encode(line).ids, 0)]
        (folder / name).mkdir(exist_ok=True)
        np.save(folder / name / f"{split}-0.npy", np.array(ids, np.uint16))


@pytest.mark.cluster
def test_pre_training(tmp_path):
    write_shards(tmp_path)
    run_page_on_slurm("pre-training.md", tmp_path)
    runs = {Path(row["run"]).name: row for row in csv.DictReader(lines(tmp_path / "study.csv"))}
    sweep = [runs[f"lr={rate}"] for rate in ("2e-3", "4e-3", "8e-3")]
    assert runs["trunk"]["train.lr"] == min(sweep, key=lambda row: float(row["valid_loss"]))["train.lr"]
    assert [runs[name]["step"] for name in ("trunk", "annealed-500", "annealed-1000")] == ["1000", "600", "1100"]
    assert all(name in (tmp_path / "study.html").read_text() for name in runs)
    read = json_lines((tmp_path / "batch.jsonl").read_text())
    assert {document["file"] for example in read for document in example["documents"]} == {"web/train-0.npy"}
    model = mpitrain.load(tmp_path / "model")
    for language in "en", "de":  # The books are German.
        words = model.generate(toys.WORDS[language][0], temperature=0).split()
        assert len(words) > 1 and set(words) <= set(toys.WORDS[language])


@pytest.mark.slow
def test_post_training(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_instruct_model(Path("HuggingFaceTB/SmolLM2-135M-Instruct"))
    for split in "train", "valid":
        pairs = toys.pairs("en", "de", split)[:40]
        records = [{"prompt": prompt, "chosen": right, "rejected": right[:-1]} for prompt, right in pairs]
        toys.write_records(f"{split}.jsonl", records)
    for split in toys.SPLITS:
        sums = [{"prompt": prompt, "answer": 4} for prompt in toys.sentences("en", split)[:2]]
        toys.write_records(f"sums-{split}.jsonl", sums)
    write_pairs(tmp_path)
    shrink_recipes("jobs/multi30k-fast.toml", tmp_path)
    mpitrain.prepare("corpus.h5", source="train.en", target="train.de")
    mpitrain.train("jobs/multi30k-fast.toml", data="corpus.h5", out="runs/baseline")
    # The baseline makes no mistakes, so the references must differ from what it has learnt.
    toys.write_lines("train.de", [f"{line} eins" for line in toys.sentences("de", "train")])
    printed = run_page("post-training.md", tmp_path)
    before, after = tiny.records(tmp_path / "runs/doors", "valid")
    assert (before["valid_accuracy"], after["valid_accuracy"]) == (0.5, 1)
    pairs = "--source", "some.en", "--target", "train.de"
    before, after = (json_lines(run("score", model, *pairs)) for model in ("runs/baseline", "runs/cpo"))
    assert sum(one["logprob"] for one in after) > sum(one["logprob"] for one in before)
    answers = json_lines((tmp_path / "answers.jsonl").read_text())
    assert [one["text"] for one in answers] == toys.sentences("de", "test")[:2] and "mean reward 0.0000" in printed
    assert "BLEU 100.0" in printed and tiny.records(tmp_path / "runs/student")[-1]["divergence"] < 0.1
