"""`prepare --preferences`, on records in the forms in which they are published."""

import json

import pytest

from mpitrain.errors import InputError
from tests.data.files import lines, prepared, write
from tests.data.test_chat import TEMPLATES, turns, vocabulary_of
from tests.data.test_readers import table
from tests.data.test_shards import save

RECORD = {"prompt": "Hi", "chosen": "Hello", "rejected": "Go"}
WHOLE = {"chosen": turns("Hi", "Hello"), "rejected": turns("Hi", "Go")}
ANSWERS = {side: messages[1:] for side, messages in WHOLE.items()}


@pytest.fixture(scope="module")
def chat():
    return vocabulary_of(TEMPLATES["ChatML"])


def corpus_of(solo, folder, *records, **options):
    return prepared(solo, folder, preferences=write(folder / "a.jsonl", lines(map(json.dumps, records))), **options)


def answered(answer, before=""):
    text = f"{before}<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n{answer}<|im_end|>\n"
    return {"text": text, "trained": [f"{answer}<|im_end|>"]}


EXPECTED = [{"chosen": answered("Hello"), "rejected": answered("Go")}]


@pytest.mark.parametrize(
    "record",
    [
        RECORD,
        WHOLE,
        {"prompt": turns("Hi"), **ANSWERS},
        {"prompt": "Hi", **WHOLE, "messages": WHOLE["chosen"], "score_chosen": 8},
        {"prompt": None, **WHOLE},
        {"source": "forum", "query": "Hi", "chosen": "Hello", "rejected": "Go"},
        {"system": "", "question": "Hi", "chosen_response": "Hello", "rejected_response": "Go"},
        {"conversations": [{"from": "human", "value": "Hi"}]}
        | {side: {"from": "gpt", "value": RECORD[side]} for side in WHOLE},
    ],
)
def test_each_form_gives_the_same_pair(solo, chat, tmp_path, record):
    assert list(corpus_of(solo, tmp_path, record, vocab=chat).decoded("train")) == EXPECTED


def test_tables_give_it_too(solo, chat, tmp_path):
    for path, columns in [
        (write(tmp_path / "a.csv", "\ufeff" + table([["Prompt", "Rejected", "Chosen"], ["Hi", "Go", "Hello"]])), None),
        (write(tmp_path / "b.csv", table([list(WHOLE), list(map(json.dumps, WHOLE.values()))])), None),
        (write(tmp_path / "c.tsv", "Go\tHi\tHello\r\n"), "2,3,1"),
        (save(tmp_path / "d.parquet", [{"good": WHOLE["chosen"], "bad": WHOLE["rejected"]}]), "good,bad"),
    ]:
        assert (
            list(prepared(solo, tmp_path, preferences=path, columns=columns, vocab=chat).decoded("train")) == EXPECTED
        )


def test_the_turns_that_both_share_carry_no_loss(solo, chat, tmp_path):
    record = {side: turns("a", "b", "Hi", RECORD[side]) for side in WHOLE}
    (pair,) = corpus_of(solo, tmp_path, record, vocab=chat).decoded("train")
    assert pair["rejected"] == answered(
        "Go", before="<|im_start|>user\na<|im_end|>\n<|im_start|>assistant\nb<|im_end|>\n"
    )


@pytest.mark.parametrize("prompt", [{"prompt": "The sky: "}, {}])
def test_text_without_a_template_is_joined_and_ended(solo, tmp_path, prompt):
    record = prompt | {"chosen": "The sky: " * (not prompt) + "blue", "rejected": "The sky: " * (not prompt) + "red"}
    corpus = corpus_of(solo, tmp_path, record)
    batch = (examples := corpus.training_examples(0)).examples(examples.spans())
    vocabulary = corpus.vocabulary
    blue, red = vocabulary.encode(["blue", "red"])
    assert batch.labels[batch.labels >= 0].tolist() == [*blue, vocabulary.end_id, *red, vocabulary.end_id]
    assert vocabulary.decode([batch.inputs.tolist()]) == ["The sky: blueThe sky: red"] and len(batch) == 1


def test_a_translator_reads_the_source_before_each_answer(solo, tmp_path):
    record = {"en": "one\ntwo", "good": "eins zwei", "bad": "eins"}
    corpus = corpus_of(solo, tmp_path, record, translates=True, columns="en,good,bad", prefix="de: ")
    batch = (examples := corpus.training_examples(0)).examples(examples.spans())
    assert corpus.vocabulary.decode([batch.source.tolist(), batch.labels.tolist()]) == [
        "de: one two" * 2,
        "eins zweieins",
    ]
    assert next(corpus.decoded("train"))["rejected"] == {"text": "eins", "trained": ["eins"]}


def test_a_pair_is_dropped_whole(solo, chat, tmp_path):
    faulty = [{"rejected": "Hello"}, {"rejected": None}, {"prompt": " "}, {"rejected": "long " * 99}]
    records = [*(RECORD | fault for fault in faulty), WHOLE | {"rejected": turns("Hi")}, RECORD]
    corpus = corpus_of(solo, tmp_path, *records, vocab=chat, max_length=60)
    assert list(corpus.decoded("train")) == EXPECTED and corpus.origins([0])[0][1] == 6
    dropped = {reason: count for reason, count in corpus.attributes["dropped"].items() if count}
    assert dropped == {"empty": 2, "too_long": 1, "no_answer": 1, "equal_answers": 1}


@pytest.mark.parametrize(
    ("record", "options", "message"),
    [
        ({"q": "Hi", "chosen": "Hello", "rejected": "Go"}, {}, "line 1: it has no prompt"),
        ({"prompt": "Hi", "a": "Hello", "b": "Go"}, {}, "--columns PROMPT,CHOSEN,REJECTED"),
        ({side: str(messages) for side, messages in WHOLE.items()}, {}, "messages as Python prints them"),
        (RECORD | {"chosen": 1}, {}, "the chosen is neither text nor messages"),
        (WHOLE | {"rejected": turns("Ho", "Go")}, {}, "differ before the assistant's answer"),
        (RECORD | {"prompt": "<|im_start|>user\nHi"}, {}, "through a chat template already"),
        (WHOLE, {"translates": True}, "a translator needs three texts"),
        (RECORD | {"system": "Be brief."}, {"translates": True}, "no place for the system"),
        (RECORD, {"vocab": None}, "--preferences needs --vocab"),
    ],
)
def test_what_is_no_preference_is_refused(solo, chat, tmp_path, record, options, message):
    with pytest.raises(InputError, match=message):
        corpus_of(solo, tmp_path, record, **{"vocab": chat} | options)


@pytest.mark.parametrize("flag", ["chat", "pairs", "text"])
def test_another_flag_points_to_this_one(solo, chat, tmp_path, flag):
    with pytest.raises(InputError, match="--preferences"):
        prepared(solo, tmp_path, vocab=chat, **{flag: write(tmp_path / "a.jsonl", json.dumps(RECORD))})
