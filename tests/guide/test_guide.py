"""Each page of the guide runs as it is printed, and its results are right."""

import json
import re
import subprocess
from pathlib import Path

import pytest

import mpitrain
from tests import tiny, toys
from tests.commands import json_lines, run
from tests.guide.pages import GUIDE, run_page, script_of, shrink_recipes, write_pairs
from tests.slurm.cluster import running_cluster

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
    assert (ensemble["bleu"], len(ensemble["step"])) == (pytest.approx(100), 2)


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
    script = script_of("slurm.md", after_each="while [[ -n $(squeue --noheader) ]]; do sleep 0.5; done")
    shrink_recipes(script, tmp_path)
    with running_cluster() as slurm:
        command = slurm.inside("bash", "-euo", "pipefail", "-c", script)
        done = subprocess.run(command, cwd=tmp_path, env=slurm.environment, capture_output=True, text=True, timeout=280)
        logs = "".join(log.read_text() for log in sorted(tmp_path.glob("*.log")))
        assert done.returncode == 0, done.stderr + logs
        assert set(slurm.run("squeue", "--noheader", "--states=all", "--format=%T").stdout.split()) == {"COMPLETED"}, (
            logs
        )
    assert lines(tmp_path / "first.de") == GERMAN
    assert re.search(r"^runs/first +finished", done.stdout, re.MULTILINE)
    assert all(name in (tmp_path / "rates.html").read_text() for name in ("lr-4", "lr-8"))
