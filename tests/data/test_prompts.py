"""`prepare --prompts`: every form of file gives the same prompts, answers and columns."""

import json

import pytest

import mpitrain
from mpitrain.data.corpus import Corpus
from mpitrain.data.formats.readers import read_prompt_records
from mpitrain.errors import InputError
from tests import toys
from tests.data.test_readers import table

USER = {"role": "user", "content": "one, two"}


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return toys.save_chat_model(tmp_path_factory.mktemp("chat") / "model")


@pytest.mark.parametrize(
    ("name", "content", "columns", "answer", "others"),
    [
        ("a.txt", "one, two\n\n", None, None, {}),
        (
            "a.jsonl",
            lines({"question": "one, two", "answer": 3, "tags": ["x"]}),
            None,
            "3",
            {"answer": 3, "tags": ["x"]},
        ),
        ("a.jsonl", lines({"q": "one, two", "a": "3", "answer": "4"}), "q,a", "3", {"a": "3", "answer": "4"}),
        ("a.json", '[{"prompt": "one, two", "solution": ""}]', None, None, {"solution": ""}),
        ("a.jsonl", lines({"prompt": [USER], "level": 1}), None, None, {"level": 1}),
        ("a.jsonl", lines(toys.conversation("one, two", "3")), None, "3", {}),
        ("a.csv", '\ufeffid;Prompt;Answer\r\n7;"one, two";3\r\n', None, "3", {"id": "7", "Answer": "3"}),
        ("a.csv", table([["prompt", "answer"], [json.dumps([USER]), "3"]]), None, "3", {"answer": "3"}),
        ("a.jsonl", lines({"source": "wiki", "input": "one, two"}), None, None, {"source": "wiki"}),
        ("a.tsv", "3\tone, two\tx\n", "2,1", "3", {"1": "3", "3": "x"}),
        ("a.csv", 'prompt\n"one, two"\n', None, None, {}),
    ],
)
def test_a_file_gives_its_prompt_with_all_else(solo, chat_model, tmp_path, name, content, columns, answer, others):
    (tmp_path / name).write_text(content, "utf-8")
    out = mpitrain.prepare(tmp_path / "c.h5", comm=solo, prompts=tmp_path / name, columns=columns, vocab=chat_model)
    text = "<|im_start|>user\none, two<|im_end|>\n<|im_start|>assistant\n"
    assert list(Corpus(out).decoded("train")) == [{"text": text, "answer": answer, "columns": others}]
    (record,) = read_prompt_records(tmp_path / name, columns)
    assert (record.text, record.answer, record.columns) == ("one, two", answer, others)


def test_a_validation_prompt_leaves_training_whatever_its_other_columns(solo, chat_model, tmp_path):
    train = toys.write_records(
        tmp_path / "t.jsonl", [{"prompt": word, "id": 1} for word in ("one", "two", "two " * 40)]
    )
    valid = toys.write_records(tmp_path / "v.jsonl", [{"prompt": "one", "id": 2}])
    options = {"prompts": train, "valid_prompts": valid, "vocab": chat_model, "max_length": 30}
    corpus = Corpus(mpitrain.prepare(tmp_path / "c.h5", comm=solo, **options))
    assert (
        corpus.count("train")
        == corpus.attributes["dropped"]["in_validation"]
        == corpus.attributes["dropped"]["too_long"]
        == 1
    )


@pytest.mark.parametrize(
    ("record", "translates", "message"),
    [
        ({"prompt": "<|im_start|>user\none"}, False, "line 1: it has been through a chat template"),
        ({"ask": "one"}, False, "--columns PROMPT,ANSWER"),
        ({"prompt": str([USER])}, False, "line 1: it holds messages as Python prints them"),
        ({"prompt": 12}, False, "line 1: .* not text"),
        ({"prompt": [USER]}, True, "line 1: a translator's prompt is text"),
    ],
)
def test_what_is_no_prompt_is_refused(solo, corpora, chat_model, tmp_path, record, translates, message):
    path = toys.write_records(tmp_path / "t.jsonl", [record])
    with pytest.raises(InputError, match=message):
        mpitrain.prepare(tmp_path / "c.h5", comm=solo, prompts=path, vocab=corpora.pairs if translates else chat_model)
