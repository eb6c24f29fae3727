"""Conversations with more than a question and its answer, and a chat model whose template writes all of it."""

import json

from tests import toys

TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }}:{{ tool.function.description }}{% endfor %}"
    "{{ topic }}"
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message.role + '\n' }}"
    "{% if message.reasoning_content and loop.last %}[{{ message.reasoning_content }}]{% endif %}"
    "{% for call in message.tool_calls or [] %}{{ call.function.name }}"
    "{% for name, value in call.function.arguments.items() %}({{ name }}={{ value }}){% endfor %}"
    "{% endfor %}"
    "{{ (message.content or '') + '<|im_end|>\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


def save_agent(folder):
    return toys.save_chat_model(folder, template=TEMPLATE)


def with_a_tool_call(question, answer):
    """Only the tool's description holds the question. The arguments are JSON in a string, as in OpenAI's files."""
    call = {"type": "function", "function": {"name": "f", "arguments": json.dumps({"n": answer})}}
    return {
        "tools": [{"type": "function", "function": {"name": "f", "description": question}}],
        "messages": [{"role": "user", "content": "?"}, {"role": "assistant", "content": None, "tool_calls": [call]}],
    }


def with_reasoning(question, answer):
    """Only an argument of the template holds the question."""
    return {
        "chat_template_kwargs": {"topic": question},
        "messages": [
            {"role": "user", "content": "?"},
            {"role": "assistant", "content": "!", "reasoning_content": answer},
        ],
    }


def with_a_masked_answer(question, answer):
    slip = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "un", "weight": 0}]
    return {"messages": slip + toys.conversation(question, answer)["messages"]}
