import json

import pytest

from mpitrain.data.chat import ChatTemplate
from mpitrain.data.corpus import Corpus
from mpitrain.data.prepare import line_index
from mpitrain.data.vocabulary import Vocabulary
from mpitrain.errors import InputError
from tests.data.files import EVERY_CHARACTER, lines, prepared, write
from tests.data.test_readers import table
from tests.data.test_shards import save
from tests.launch import ROOT

SPECIAL = ["<s>", "</s>", "<|im_start|>", "<|im_end|>", "<|head|>", "<|/head|>", "<|eot|>", "<turn>", "</turn>"]
# In the styles of these families. « and » stand where Transformers needs its generation tags.
TEMPLATES = {
    "ChatML": """{% for m in messages %}
{{ '<|im_start|>' + m.role + '\n' }}{% if m.role == 'assistant' %}«{{ m.content + '<|im_end|>' }}»{% else %}
{{ m.content + '<|im_end|>' }}{% endif %}{{ '\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
    "Llama 3": """{{ bos_token }}{% for m in messages %}
{{ '<|head|>' + m.role + '<|/head|>\n\n' }}{% if m.role == 'assistant' %}«{{ m.content | trim + '<|eot|>' }}»{% else %}
{{ m.content | trim + '<|eot|>' }}{% endif %}{% endfor %}
{% if add_generation_prompt %}{{ '<|head|>assistant<|/head|>\n\n' }}{% endif %}""",
    "Mistral": """{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{% set asked = messages | selectattr('role', 'eq', 'user') | list %}
{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{% if m.role == 'user' %}{{ '[INST] ' + (system if loop.index0 // 2 + 1 == asked | length else '') }}{{ m.content }}
{{- '[/INST]' }}{% else %}«{{ ' ' + m.content | trim + eos_token }}»{% endif %}{% endfor %}""",
    "Gemma": """{% set system = messages[0].content + '\n\n' if messages[0].role == 'system' else '' %}
{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if m.role == 'user' %}{{ '<turn>user\n' + (system if loop.first else '') + m.content | trim + '</turn>' }}{% else %}
{{ '<turn>model\n' }}«{{ m.content | trim + '</turn>' }}»{% endif %}{{ '\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<turn>model\n' }}{% endif %}""",
    "thinking": """{% for m in messages %}
{{ '<|im_start|>' + m.role + '\n' }}{% if m.role != 'assistant' %}{{ m.content + '<|im_end|>' }}{% else %}
«{{ ('<think></think>' if loop.last else '') + m.content + '<|im_end|>' }}»{% endif %}{{ '\n' }}{% endfor %}
{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}""",
}


def turns(*texts, system=None):
    messages = [{"role": ["user", "assistant"][index % 2], "content": text} for index, text in enumerate(texts)]
    return [{"role": "system", "content": system}, *messages] if system else messages


CONVERSATIONS = [
    turns("Hello", "Hi there!"),
    turns("yes", "yes", "Say it again: yes", " yes \n", "And in Chinese?", "是 🙂", system="Be brief."),
    turns("assistant", "\nassistant\nuser", "<|im_end|>", "\ue000", "Thanks"),
]


def vocabulary_of(template, tagged=False):
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    text = ["Hello there! yes yes assistant user system\n\n Hi, be brief."]
    tokenizer.train_from_iterator(text * 2, vocab_size=300, special_tokens=SPECIAL, show_progress=False)
    tags = ("{% generation %}", "{% endgeneration %}") if tagged else ("", "")
    settings = {"chat_template": template.replace("«", tags[0]).replace("»", tags[1])}
    return Vocabulary.from_tokenizer_json(
        tokenizer.to_str(), 0, 1, [], settings | {"bos_token": "<s>", "eos_token": "</s>"}
    )


def jsonl(records):
    return lines(map(json.dumps, records))


@pytest.mark.parametrize("style", TEMPLATES)
def test_tokens_and_mask_equal_transformers(solo, tmp_path, style):
    transformers = pytest.importorskip("transformers", reason="oracle: needs Transformers")
    tagged = vocabulary_of(TEMPLATES[style], tagged=True)
    file = write(tmp_path / "tokenizer.json", tagged.model)
    peer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(file), **tagged.settings)
    path = write(tmp_path / "x.jsonl", jsonl({"messages": one} for one in CONVERSATIONS))
    expected = peer.apply_chat_template(CONVERSATIONS, return_dict=True, return_assistant_tokens_mask=True)
    for vocabulary in (vocabulary_of(TEMPLATES[style]), tagged):
        corpus = prepared(solo, tmp_path, chat=path, vocab=vocabulary)
        offsets = corpus.file.read("train/offsets")
        for name, key in (("tokens", "input_ids"), ("trained", "assistant_masks")):
            ours = corpus.file.read(f"train/{name}").tolist()
            assert [ours[offsets[at] : offsets[at + 1]] for at in range(len(CONVERSATIONS))] == expected[key]
    asked = CONVERSATIONS[1][:-1]
    prompt = peer.apply_chat_template(asked, add_generation_prompt=True, return_dict=True)["input_ids"]
    assert ChatTemplate(tagged).encode_prompt(asked) == prompt


def test_every_form_gives_one_corpus_on_any_number_of_ranks(comm, solo, common_path, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.setattr(line_index, "BLOCK", 256)
    exchanges = [(f"Add\n{number} and 1", f"It is {number + 1}.") for number in range(9)]
    vocabulary = vocabulary_of(TEMPLATES["ChatML"])
    messages = [{"messages": turns(*one, system="Be brief.")} for one in exchanges]
    path = write(tmp_path / "x.jsonl", jsonl(messages))
    alone = prepared(solo, tmp_path, chat=path, valid_chat=path, vocab=vocabulary)
    assert next(alone.decoded("valid")) == {
        "text": "<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nAdd\n0 and 1<|im_end|>\n"
        "<|im_start|>assistant\nIt is 1.<|im_end|>\n",
        "trained": ["It is 1.<|im_end|>"],
    }
    trained = alone.file.read("train/trained").cumsum()
    assert alone.file.read("train/trained_offsets").tolist() == [0, *trained[alone.file.read("train/offsets")[1:] - 1]]
    assert alone.file.attributes["target_tokens"]["train"] == trained[-1]

    def forms():
        system = {"system": "Be brief."}
        shared = [{"conversations": [{"from": "human", "value": q}, {"from": "GPT", "value": a}]} for q, a in exchanges]
        alpaca = [{"instruction": "Add", "input": q[4:], "output": a} | system for q, a in exchanges]
        rows = [("Antwort", "System", "Frage"), *((a, "Be brief.", q) for q, a in exchanges)]
        return [
            (write(common_path / "shared.jsonl", jsonl(one | system for one in shared)), None),
            (write(common_path / "alpaca.json", json.dumps(alpaca, indent=2)), None),
            (write(common_path / "x.csv", table(rows)), "frage,antwort"),
            (save(common_path / "x.parquet", messages), None),
        ]

    for path, columns in comm.on_root(forms):
        corpus = prepared(comm, common_path, chat=path, valid_chat=path, columns=columns, vocab=vocabulary)
        assert corpus.digest == alone.digest, path


def test_what_cannot_be_trained_on_is_counted_and_none_is_cut(solo, tmp_path, capsys):
    unweighted = turns("a", "wrong", "b", "right")
    unweighted[1]["weight"] = 0
    conversations = [unweighted, turns("a", "x" * 99), turns("a"), turns("", "b"), turns("a", " "), unweighted]
    path = write(tmp_path / "x.jsonl", jsonl({"messages": one} for one in conversations))
    vocabulary = vocabulary_of(TEMPLATES["Llama 3"])
    corpus = prepared(solo, tmp_path, chat=path, vocab=vocabulary, max_length=60, deduplicate=True)
    assert [one["trained"] for one in corpus.decoded("train")] == [["right<|eot|>"]]
    assert corpus.describe()["dropped"] == {
        "empty": 1,
        "too_long": 1,
        "no_answer": 2,
        "duplicate": 1,
        "in_validation": 0,
    }
    assert corpus.longest == corpus.token_count("train") - 1
    assert f"too long: 1, such as {path}, line 2" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        ({"messages": [{"role": "robot", "content": "a"}]}, "message 1 has the unknown role 'robot'"),
        ({"messages": [{"role": "user", "text": "a"}]}, "message 1 has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "message 1 is not text"),
        ({"messages": ["a"]}, "message 1 is not an object"),
        ({"messages": "a"}, "the messages are text"),
        ({"messages": turns("a", "b")[::-1]}, "the chat template refuses this conversation: 'roles must alternate'"),
        ({"q": "a", "a": "b"}, "cannot tell which key is the conversation .*--columns PROMPT,ANSWER"),
    ],
    ids=range(7),
)
def test_a_bad_conversation_is_refused_with_its_line(solo, tmp_path, record, cause):
    path = write(
        tmp_path / "x.jsonl", jsonl([{"messages": CONVERSATIONS[0]}] * 2).replace("\n", "\n\n", 1) + jsonl([record])
    )
    with pytest.raises(InputError, match=rf"x\.jsonl, line 4: {cause}"):
        prepared(solo, tmp_path, chat=path, vocab=vocabulary_of(TEMPLATES["Mistral"]))


def test_a_template_is_needed_and_runs_in_the_sandbox():
    with pytest.raises(InputError, match="no chat template"):
        ChatTemplate(EVERY_CHARACTER)
    with pytest.raises(InputError, match="not valid Jinja"):
        ChatTemplate(vocabulary_of("{% if %}"))
    with pytest.raises(InputError, match="unsafe"):
        ChatTemplate(vocabulary_of("{{ messages.append(1) }}")).render([])


def test_an_answer_stops_at_the_end_of_its_turn():
    assert ChatTemplate(vocabulary_of(TEMPLATES["Gemma"])).stop_ids == {1, SPECIAL.index("</turn>")}
    assert ChatTemplate(vocabulary_of("{% for m in messages %}{{ m.content }}\n{% endfor %}")).end_of_turn_id is None


def test_format_2_stays_readable():
    corpus = Corpus(ROOT / "tests/formats/corpus-v2.h5")
    corpus.file.verify()
    assert corpus.digest == "136dee91957791259758e9e0a09c06f7aa097f29fff2fc8b22559758d35dc886"
    assert [one["trained"] for one in corpus.decoded("train")] == [
        ["Hi there!<|im_end|>"],
        ["yes<|im_end|>", " yes \n<|im_end|>", "是 🙂<|im_end|>"],
    ]
