"""Drawn conversations, under templates in the styles of five families, against Transformers."""

import functools
import json
import random
import re

import numpy as np
import pytest

from mpitrain.data.chat import ChatTemplate
from mpitrain.data.formats import read_prompts
from mpitrain.errors import InputError
from tests.data.files import prepared, write
from tests.data.test_chat import jsonl, turns, vocabulary_of

# « and » enclose what the model writes. Line breaks here are only for the reader.
STYLES = {
    "ChatML": r"""
{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}
{% for m in messages %}<|im_start|>{{ m.role }}\n
{% if m.role != 'assistant' %}{{ m.content }}<|im_end|>{% else %}«{{ m.content }}
{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}</call>{% endfor %}<|im_end|>»{% endif %}\n
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}""",
    "Llama 3": r"""
{{ bos_token }}<|head|>system<|/head|>\n\n{% for t in tools or [] %}{{ t | tojson(indent=2) }}\n{% endfor %}
{{ messages[0].content | trim if messages[0].role == 'system' }}<|eot|>
{% for m in messages if m.role != 'system' %}<|head|>{{ 'ipython' if m.role == 'tool' else m.role }}<|/head|>\n\n
{% if m.tool_calls %}{% if m.tool_calls | length > 1 %}{{ raise_exception('one call at a time') }}{% endif %}
{% set f = m.tool_calls[0].function %}«{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}<|eom|>»
{% elif m.role == 'assistant' %}«{{ m.content | trim }}<|eot|>»
{% elif m.role == 'tool' %}{{ m.content | tojson }}<|eot|>{% else %}{{ m.content | trim }}<|eot|>{% endif %}
{% endfor %}{% if add_generation_prompt %}<|head|>assistant<|/head|>\n\n{% endif %}""",
    "Qwen3": r"""
{% if tools %}<|im_start|>system\n{% for t in tools %}{{ t | tojson }}\n{% endfor %}<|im_end|>\n{% endif %}
{% set n = namespace(asked=0) %}{% for m in messages %}
{% if m.role == 'user' and not m.content.startswith('<result>') %}{% set n.asked = loop.index0 %}{% endif %}{% endfor %}
{% for m in messages %}{% if m.role == 'assistant' %}<|im_start|>assistant\n
{% set inline = m.content.split('</think>')[0].split('<think>')[-1] if '</think>' in m.content else '' %}
{% set thought = (m.reasoning_content or inline).strip() %}
«{% if loop.index0 > n.asked and (loop.last or thought) %}<think>\n{{ thought }}\n</think>\n\n{% endif %}
{{ m.content.split('</think>')[-1].lstrip() }}{% for c in m.tool_calls or [] %}
\n<call>\n{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}\n</call>{% endfor %}
<|im_end|>»\n{% elif m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<|im_start|>user{% endif %}
\n<result>\n{{ m.content }}\n</result>{% if loop.last or loop.nextitem.role != 'tool' %}<|im_end|>\n{% endif %}
{% else %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endif %}{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}""",
    "Gemma": r"""
{{ bos_token }}{% for m in messages if m.role != 'system' %}
{% if (m.role == 'user') != (loop.index0 % 2 == 0) %}{{ raise_exception('roles must alternate') }}{% endif %}
{% if m.role == 'assistant' %}<turn>model\n«{{ m.content | trim }}</turn>»{% else %}<turn>user\n
{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}
{{ m.content | trim }}</turn>{% endif %}\n{% endfor %}{% if add_generation_prompt %}<turn>model\n{% endif %}""",
    "gpt-oss": r"""
{% macro declared(f) %}// {{ f.description }}\n
type {{ f.name }} = ({{ f.parameters.properties | join(', ') }});{% endmacro %}
<|start|>system<|message|>Reasoning: {{ reasoning_effort | default('medium') }}
{% for t in tools or [] %}\n{{ declared(t.function) }}{% endfor %}<|end|>{% set n = namespace(called=none) %}
{% for m in messages %}{% if m.role == 'assistant' %}
{% set later = messages[loop.index:] | selectattr('role', 'eq', 'assistant') | rejectattr('tool_calls') | list %}
<|start|>assistant«{% if m.thinking and not later %}
<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}
{% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}
<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>{% else %}
<|channel|>final<|message|>{{ m.content }}{{ '<|return|>' if loop.last else '<|end|>' }}{% endif %}»
{% set n.called = m.tool_calls[0].function.name if m.tool_calls else none %}
{% elif m.role == 'tool' %}{% if not n.called %}{{ raise_exception('a result needs its call') }}{% endif %}
<|start|>functions.{{ n.called }} to=assistant<|message|>{{ m.content | tojson }}<|end|>
{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% endif %}""",
}
MASKS = [("weight", 0, 1), ("train", False, True), ("loss_mask", 0, 1), ("masked", True, False)]
WORD = re.compile(r"w\d{3}")


def source_of(style):
    return STYLES[style].replace("\n", "").replace(r"\n", "{{ '\\n' }}")


@functools.cache
def vocabularies(style):
    """Without generation blocks, and with them."""
    return vocabulary_of(source_of(style)), vocabulary_of(source_of(style), tagged=True)


def peer_of(vocabulary):
    transformers = pytest.importorskip("transformers", reason="oracle: needs Transformers")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=vocabulary.new_tokenizer(), **vocabulary.settings)


def drawn(seed):
    """A record as Transformers takes it, in which every text has words of its own; and its masked messages."""
    chance = random.Random(seed)
    words = (f"w{number:03d}" for number in range(1000))

    def text():
        return chance.choice(["{}", '{} "said" {}', " {}\n{}.\n", "{} <b>{}</b>", "是 {}"]).format(
            next(words), next(words)
        )

    def answer(content, **more):
        if reasons == "inline":
            content = f"<think>\n{text()}\n</think>\n\n{content}"
        elif reasons and chance.random() < 0.8:
            more[reasons] = text()
        return {"role": "assistant", "content": content, **more}

    def call():
        arguments = chance.choice([{}, {"count": 3}, {"place": text()}])
        return {"type": "function", "function": {"name": next(words), "arguments": arguments}}

    reasons = chance.choice([None, None, "reasoning_content", "thinking", "inline"])
    tools = None
    if chance.random() < 0.5:
        functions = [
            {"name": next(words), "description": text(), "parameters": {"properties": {key: {"type": "string"}}}}
            for key in "ab"
        ]
        tools = [{"type": "function", "function": function} for function in functions]
    messages = [{"role": "system", "content": text()}] if chance.random() < 0.5 else []
    for _ in range(chance.randint(1, 3)):
        messages.append({"role": "user", "content": text()})
        if tools and chance.random() < 0.6:
            calls = [call() for _ in range(chance.choice([1, 1, 1, 2]))]
            messages.append(answer(text() if chance.random() < 0.2 else "", tool_calls=calls))
            messages += [{"role": "tool", "content": text()} for _ in calls]
        messages.append(answer(text()))
    masked = {index for index, one in enumerate(messages[:-1]) if one["role"] == "assistant" and chance.random() < 0.3}
    options = {"reasoning_effort": "low"} if chance.random() < 0.3 else None
    return {"messages": messages, "tools": tools, "chat_template_kwargs": options}, masked


def as_published(record, masked, seed, as_text):
    """With masks in some spelling, and with arguments as JSON in a string, as servers log them."""
    key, off, on = random.Random(seed).choice(MASKS)
    record = json.loads(json.dumps(record))
    for index, message in enumerate(record["messages"]):
        if message["role"] == "assistant":
            message[key] = off if index in masked else on
        for call in message.get("tool_calls", ()):
            if as_text:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return record


def stored(folder, record, masked, seed):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import feather, parquet

    if seed % 3 == 0:
        return write(folder / "x.jsonl", jsonl([as_published(record, masked, seed, as_text=seed % 2)]))
    calls = [call for message in record["messages"] for call in message.get("tool_calls", ())]
    as_text = seed % 2 or not all(call["function"]["arguments"] for call in calls)  # Parquet has no empty struct.
    table = pyarrow.Table.from_pylist([as_published(record, masked, seed, as_text)])
    path = folder / ("x.parquet" if seed % 3 == 1 else "x.arrow")
    parquet.write_table(table, path) if seed % 3 == 1 else feather.write_feather(table, path)
    return path


def expected_of(peer, record, masked):
    """Each example's ids and mask, or else what a refusal must say."""
    messages = record["messages"]
    answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    options = {"tools": record["tools"], **(record["chat_template_kwargs"] or {})}

    def example(count, trained):
        found = peer.apply_chat_template(
            messages[:count], return_dict=True, return_assistant_tokens_mask=True, **options
        )
        mask = np.array(found["assistant_masks"])
        turn = np.cumsum(np.diff(mask, prepend=0) == 1) - 1
        return found["input_ids"], (mask * np.isin(turn, [answers.index(index) for index in trained])).tolist()

    def is_written(said, count):
        text = peer.apply_chat_template(messages[:count], tokenize=False, **options)
        return all(word in text for word in WORD.findall(json.dumps(said)))

    trained = [index for index in answers if index not in masked]
    try:
        asked = [record["tools"], *(message for message in messages if message["role"] != "assistant")]
        if not is_written(asked, len(messages)) or not all(is_written(messages[at], at + 1) for at in answers):
            return "the chat template drops"
    except Exception as error:
        return str(error)
    if is_written([messages[index] for index in trained], len(messages)):
        return [example(len(messages), trained)]
    return [example(index + 1, [index]) for index in trained]


@pytest.mark.parametrize("style", STYLES)
def test_each_conversation_gives_transformers_tokens_and_the_right_mask_or_a_refusal(solo, tmp_path, style):
    peer = peer_of(vocabularies(style)[1])
    outcomes = set()
    for seed in range(36):
        record, masked = drawn(seed)
        expected = expected_of(peer, record, masked)
        options = {"chat": stored(tmp_path, record, masked, seed), "vocab": vocabularies(style)[seed % 4 == 3]}
        if isinstance(expected, str):
            with pytest.raises(InputError, match=expected):
                prepared(solo, tmp_path, **options)
            outcomes.add("refused")
            continue
        corpus = prepared(solo, tmp_path, **options)
        edges = corpus.file.read("train/offsets")[1:-1]
        ids, masks = (np.split(corpus.file.read(f"train/{name}"), edges) for name in ("tokens", "trained"))
        assert [(one.tolist(), mask.tolist()) for one, mask in zip(ids, masks, strict=True)] == expected, seed
        learnt = " ".join(part for example in corpus.decoded("train") for part in example["trained"])
        answers = [one for at, one in enumerate(record["messages"]) if one["role"] == "assistant" and at not in masked]
        assert set(WORD.findall(learnt)) == set(WORD.findall(json.dumps(answers))), seed
        outcomes.add("whole" if len(expected) == 1 else "split")
    assert outcomes == {"Qwen3": {"whole", "split"}, "gpt-oss": {"whole", "split", "refused"}}.get(
        style, {"whole", "refused"}
    )


def test_a_prompt_is_rendered_with_its_tools_and_options(tmp_path):
    vocabulary = vocabularies("gpt-oss")[0]
    tools = next(record["tools"] for record, _ in map(drawn, range(9)) if record["tools"])
    record = {
        "prompt": "a",
        "system": "b",
        "tools": json.dumps(tools),
        "chat_template_kwargs": {"reasoning_effort": "low"},
    }
    [prompt] = read_prompts(write(tmp_path / "x.jsonl", jsonl([record])))
    expected = peer_of(vocabulary).apply_chat_template(
        turns("a", system="b"), tools=tools, reasoning_effort="low", add_generation_prompt=True, return_dict=True
    )
    assert ChatTemplate(vocabulary).encode_prompt(prompt) == expected["input_ids"]
    with pytest.raises(InputError, match="the chat template drops the tools"):
        ChatTemplate(vocabularies("Gemma")[0]).encode_prompt(prompt)


def test_sharegpts_calls_reach_the_template_for_tools_in_the_form_that_it_takes():
    function = {"name": "f", "arguments": {"x": 1}}
    said = [("human", "a"), ("gpt", "b"), ("function_call", json.dumps(function)), ("observation", "c"), ("gpt", "d")]
    record = {"conversations": [{"from": role, "value": text} for role, text in said], "tools": '[{"name": "f"}]'}
    joins_text = source_of("ChatML").replace("c.function | tojson", "c.function.name + c.function.arguments")
    for source, call in ((source_of("ChatML"), json.dumps(function)), (joins_text, 'f{"x": 1}')):
        named = [{"name": "default", "template": source_of("Gemma")}, {"name": "tool_use", "template": source}]
        named = [one | {"template": re.sub("[«»]", "", one["template"])} for one in named]
        template = ChatTemplate(vocabularies("ChatML")[0], source=named)
        [(ids, trained)] = template.examples(record, 999)
        [learnt] = template.vocabulary.decode([np.compress(trained, ids)], keep_special=True)
        assert learnt == f"b<call>{call}</call><|im_end|>d<|im_end|>"
        assert template.render(turns("a")) == "<s><turn>user\na</turn>\n"


def test_values_that_arrow_marks_as_json_are_read_as_such(tmp_path):
    pyarrow = pytest.importorskip("pyarrow")
    from pyarrow import parquet

    messages = pyarrow.array([json.dumps(turns("a"))], pyarrow.json_())
    system = pyarrow.array([json.dumps("b")], pyarrow.json_())
    parquet.write_table(pyarrow.table({"messages": messages, "system": system}), tmp_path / "x.parquet")
    assert next(read_prompts(tmp_path / "x.parquet"))["messages"] == turns("a", system="b")
