"""The table of lives: every kind of run goes through all that a user can do with one, and gives the right answers.

`kinds.py` has the rows. The columns are the functions here, and a new one is a function marked `@column`.
"""

import contextlib
import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import mpitrain
from mpitrain.errors import InputError
from tests import tiny, toys
from tests.commands import StopAt, json_lines, run, run_json
from tests.launch import Launcher
from tests.lives.tasks import EXACT, Chat, Continuation, Rewarded, Translation

COLUMNS = []


def column(function, marks=()):
    COLUMNS.append(pytest.param(function, marks=marks, id=function.__name__))


def slow_column(function):
    column(function, pytest.mark.slow)


def assert_answers(life, model, *flags):
    for task in life.kind.tasks:
        assert task.ask(model, *flags) == task.expected()


def mean_score(validation):
    return validation.get("mean_reward", validation["mean_loss"])


def best_validation(life):
    trained = [record for record in tiny.records(life.run, "valid") if record["step"]]
    return (max if "mean_reward" in trained[0] else min)(trained, key=mean_score)


def own_score(scores):
    """One that no reference enters."""
    return scores.get("chosen_loss", scores.get("reward", scores["loss"]))


def assert_resumes(life, train):
    shutil.copytree(life.stopped, "resumed")
    train("train", "--out", "resumed", "--data", *life.corpora, *EXACT)
    np.testing.assert_allclose(tiny.curve(Path("resumed")), tiny.curve(life.run), rtol=1e-7)
    assert_answers(life, "resumed")


@column
def resume(life):
    assert_resumes(life, lambda *words: run(*words, "--micro-batches", 3, "--recompute"))


@slow_column
def resume_on_two_ranks(life):
    assert_resumes(life, lambda *words: Launcher().mpitrain(2, *words, *life.kind.layout.split()))


@slow_column
def resume_bitwise(life):
    digests = set()
    for name, layout in ("plain", ()), ("other", ("--micro-batches", 3, "--recompute", "--threads", 2)):
        shutil.copytree(life.stopped, name)
        exact = "--bitwise", "--precision", "float32", "--set", "train.piece_tokens=32"
        run("train", "--out", name, "--data", *life.corpora, *exact, *layout)
        digests.add(run_json("inspect", f"{name}@{life.steps}")["digest"])
    assert len(digests) == 1
    np.testing.assert_allclose(tiny.curve(Path("other")), tiny.curve(life.run), rtol=1e-2, atol=1e-5)


@column
def validate(life):
    scores = best_validation(life)["valid"]
    assert list(scores) == [corpus.stem for corpus in life.corpora]
    for task, score in zip(life.kind.tasks, scores.values(), strict=True):
        if isinstance(task, Rewarded):  # Its base answers rightly at its likeliest, and now does so more often.
            rewards = [record["reward"] for record in tiny.records(life.run)]
            assert score["reward"] == 1 and np.mean(rewards[:50]) < np.mean(rewards[-50:])
            continue
        assert score["bleu"] == (pytest.approx(100) if isinstance(task, Translation) else None)
        assert score["loss"] < tiny.records(life.run)[0]["loss"] / 2


@column
def answer(life):
    assert_answers(life, life.run)
    assert_answers(life, max(life.run.glob("checkpoints/*.h5")))


@column
def answer_in_python(life):
    model = mpitrain.load(life.run, precision="float64")
    for task in life.kind.tasks:
        questions, answers = task.questions(), task.expected()
        if isinstance(task, Translation):
            choice = {"prefix": task.choice[1]} if task.choice else {}
            assert model.translate(questions, **choice) == answers
        elif isinstance(task, Chat):
            assert model.generate([task.prompt(question) for question in questions], temperature=0) == answers
        else:
            assert model.generate(questions[0], temperature=0) == questions[0] + answers[0]
    model.close()


@column
def use_the_wrong_command(life):
    questions = toys.write_lines("questions", life.kind.tasks[0].questions())
    translates = isinstance(life.kind.tasks[0], Translation)
    with pytest.raises(InputError, match="translate" if translates else "generate"):
        run("generate" if translates else "translate", life.run, "--input", questions, *EXACT)


@column
def leave_out_the_choice(life):
    """A run that has learnt several tasks asks which is meant."""
    first = life.kind.tasks[0]
    with (
        pytest.raises(InputError, match=f"choose one.*{first.choice[0]}") if first.choice else contextlib.nullcontext()
    ):
        assert dataclasses.replace(first, choice=()).ask(life.run) == first.expected()


@column
def score(life):
    """The validation loss is an oracle for all that frames an example, since it comes from the corpus's own tokens."""
    validated = best_validation(life)["valid"].values()
    for task, validation in zip(life.kind.tasks, validated, strict=True):
        examples = task.examples("valid")
        right = task.score(life.run, examples)
        wrong = task.score(life.run, zip(task.questions("valid"), task.answers("test"), strict=True))
        assert all(one["logprob"] > other["logprob"] + 1 for one, other in zip(right, wrong, strict=True))
        # Validation reads text in packed windows, and counts the tokens that are forced before a translation.
        if not isinstance(task, Continuation | Rewarded) and not task.options.keys() & {"target_prefix", "target_lang"}:
            loss = -sum(one["logprob"] for one in right) / sum(one["tokens"] for one in right)
            assert loss == pytest.approx(own_score(validation), rel=1e-7)


@column
def evaluate(life):
    for task in life.kind.tasks:
        if isinstance(task, Rewarded):
            flags = "--prompts", task.prompts("test.jsonl", "test"), "--reward", "exact", "--temperature", 0
            assert run_json("evaluate", life.run, *flags, *EXACT)["reward"] == 1
        elif isinstance(task, Translation):
            sources, references = (
                toys.write_lines("sources", task.questions()),
                toys.write_lines("right", task.answers()),
            )
            scores = run_json(
                "evaluate", life.run, "--source", sources, "--reference", references, *task.choice, *EXACT
            )
            assert (scores["bleu"], scores["chrf"]) == (pytest.approx(100), pytest.approx(100))
        else:
            documents = [{"text": question + answer} for question, answer in task.examples("test")]
            losses = [
                run_json("evaluate", life.run, "--text", toys.write_records("documents.jsonl", order), *EXACT)["loss"]
                for order in (documents, documents[::-1])
            ]
            assert losses[0] == pytest.approx(losses[1], rel=1e-9)
            assert isinstance(task, Chat) or losses[0] < tiny.records(life.run)[0]["loss"] / 2


@column
def average(life):
    assert_answers(life, life.run, "--average", 2)
    run("export", life.run, "--average", 2, "--out", "exported")
    assert_answers(life, "exported")


@column
def export(life):
    assert_answers(life, life.exported)
    for task in life.kind.tasks:
        ours, exported = (task.score(model, task.examples("valid")) for model in (life.run, life.exported))
        assert [one["logprob"] for one in exported] == pytest.approx([one["logprob"] for one in ours], abs=1e-3)


@column
def export_adapter(life):
    has_adapters = "train.lora_rank" in life.kind.settings
    with contextlib.nullcontext() if has_adapters else pytest.raises(InputError, match=r"LoRA|adapter"):
        run("export", life.run, "--adapter", "--out", "adapter")
        assert_answers(life, "adapter")


@slow_column
def load_in_transformers(life):
    transformers = pytest.importorskip("transformers", reason="oracle: Transformers is not installed")
    translates = isinstance(life.kind.tasks[0], Translation)
    auto = transformers.AutoModelForSeq2SeqLM if translates else transformers.AutoModelForCausalLM
    model, tokenizer = auto.from_pretrained(life.exported), transformers.AutoTokenizer.from_pretrained(life.exported)
    for task in life.kind.tasks:
        assert list(task.ask_transformers(model, tokenizer)) == task.expected()


@column
def start_another(life):
    packing = tiny.as_flags({key: value for key, value in life.kind.settings.items() if key.startswith("data.")})
    packing += ["--reward", "exact"] * isinstance(life.kind.tasks[0], Rewarded)
    run("train", "--init", life.run, "--data", *life.corpora, "--out", "next", "--steps", 2, *packing, *EXACT)
    before = tiny.records(Path("next"), "valid")[0]
    assert before["step"] == 0
    now, then = (list(map(own_score, record["valid"].values())) for record in (before, best_validation(life)))
    assert now == pytest.approx(then, rel=1e-7)
    assert_answers(life, "next")


@column
def run_its_recipe(life):
    again = Path("again").absolute()
    step = 3 + (life.steps - life.kind.anneal if life.kind.anneal else 0)
    with contextlib.chdir(life.folder):
        mpitrain.train("run/config.toml", out=again, callbacks=[StopAt(step)])
    np.testing.assert_allclose(tiny.curve(again), tiny.curve(life.run)[:step], rtol=1e-9)


@column
def inspect(life):
    facts = run_json("inspect", life.run)
    assert facts["best"]["step"] == best_validation(life)["step"]
    assert facts["digest"] in run("inspect", life.run)
    for task, corpus in zip(life.kind.tasks, life.corpora, strict=True):
        examples = json_lines(run("inspect", corpus, "--dump", "valid"))
        for example, question, answer in zip(examples, task.questions("valid"), task.expected("valid"), strict=True):
            shown = json.dumps(example, ensure_ascii=False)
            assert question in shown and answer in shown
            if isinstance(task, Chat) and not isinstance(task, Rewarded):
                assert example.get("chosen", example)["trained"] == [f"{answer}<|im_end|>"]


@column
def status(life):
    finished, stopped = (run_json("status", folder)[0] for folder in (life.run, life.stopped))
    assert (finished["state"], finished["step"], finished["steps"]) == ("finished", life.steps, life.steps)
    assert (stopped["state"], stopped["step"]) == ("stopped", len(tiny.curve(life.stopped)))
    assert finished["valid_loss"] == tiny.records(life.run, "valid")[-1]["mean_loss"]


@column
def report(life):
    run("report", life.run, "--out", "report.html")
    assert f"{mean_score(best_validation(life)):.3f}" in Path("report.html").read_text()


@pytest.mark.parametrize("column", COLUMNS)
def test_cell(life, column, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    reason = life.kind.refusals.get(column.__name__)
    with pytest.raises(InputError, match=reason) if reason else contextlib.nullcontext():
        column(life)
