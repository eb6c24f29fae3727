"""The toy as pairs, as text and as conversations: how each is prepared, and how a model is asked and scored on it.

No command here repeats what `prepare` or `train` was told, since a run has to remember that.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tests import toys
from tests.commands import json_lines, run

EXACT = "--precision", "float64"


@dataclass(frozen=True)
class Task:
    source: str = "en"
    target: str = "de"
    form: str = "{}"
    """Of an answer."""
    options: dict = field(default_factory=dict)
    """For `prepare`."""
    choice: tuple[str, ...] = ()
    """The flags that choose this task, where a run has learnt several."""

    def questions(self, split="test"):
        return toys.sentences(self.source, split)

    def answers(self, split="test"):
        return [self.form.format(sentence) for sentence in toys.sentences(self.target, split)]

    def expected(self, split="test"):
        """What a model that has learnt the task says."""
        return self.answers(split)

    def examples(self, split):
        return list(zip(self.questions(split), self.answers(split), strict=True))

    def score(self, model, examples):
        sources, targets = zip(*examples, strict=True)
        files = "--source", toys.write_lines("sources", sources), "--target", toys.write_lines("targets", targets)
        return json_lines(run("score", model, *files, *self.choice, *EXACT))


@dataclass(frozen=True)
class Translation(Task):
    def write(self, stem):
        """Gives the files' keywords for `prepare`."""
        return {
            "source": toys.write_lines(f"{stem}-train.source", self.questions("train")),
            "target": toys.write_lines(f"{stem}-train.target", self.answers("train")),
            "valid_source": toys.write_lines(f"{stem}-valid.source", self.questions("valid")),
            "valid_target": toys.write_lines(f"{stem}-valid.target", self.answers("valid")),
        }

    def ask(self, model, *flags):
        questions = toys.write_lines("questions", self.questions())
        return run("translate", model, "--input", questions, *self.choice, *flags, *EXACT).splitlines()

    def ask_transformers(self, model, tokenizer):
        for question in self.questions():
            inputs = tokenizer(self.options.get("prefix", "") + question, return_tensors="pt")
            text = tokenizer.decode(model.generate(**inputs)[0], skip_special_tokens=True)
            yield text.removeprefix(self.options.get("target_prefix", "")).strip()


@dataclass(frozen=True)
class Generation(Task):
    """Subclasses give `record` for training and `prompt` for generating."""

    def write(self, stem):
        return {
            keyword: toys.write_records(f"{stem}-{split}.jsonl", [self.record(*pair) for pair in self.examples(split)])
            for keyword, split in ((self.keyword, "train"), (f"valid_{self.keyword}", "valid"))
        }

    def ask(self, model, *flags):
        prompts = toys.write_records("prompts.jsonl", map(self.prompt, self.questions()))
        results = json_lines(run("generate", model, "--input", prompts, "--temperature", 0, "--json", *flags, *EXACT))
        assert {result["finish"] for result in results} == {"end"}
        return [result["text"] for result in results]

    def ask_transformers(self, model, tokenizer):
        for question in self.questions():
            inputs = self.encode(tokenizer, self.prompt(question))
            ids = model.generate(**inputs, do_sample=False, max_new_tokens=60)[0, inputs["input_ids"].shape[1] :]
            yield tokenizer.decode(ids[:-1])


@dataclass(frozen=True)
class Continuation(Generation):
    keyword = "text"
    form: str = " {}"

    def questions(self, split="test"):
        return [f"{question} =" for question in super().questions(split)]

    def record(self, question, answer):
        return {"text": question + answer}

    def prompt(self, question):
        return {"prompt": question}

    def encode(self, tokenizer, prompt):
        return tokenizer(prompt["prompt"], return_tensors="pt")


@dataclass(frozen=True)
class Shards(Continuation):
    """Text that the base model's tokenizer has turned into ids already."""

    def write(self, stem):
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file("base/tokenizer.json")
        end = tokenizer.token_to_id("<|endoftext|>")
        for split in "train", "valid":
            documents = [tokenizer.encode(question + answer).ids for question, answer in self.examples(split)]
            np.save(f"{stem}-{split}.npy", np.array([token for ids in documents for token in (*ids, end)], np.uint16))
        return {"tokens": f"{stem}-train.npy", "valid_tokens": f"{stem}-valid.npy"}


@dataclass(frozen=True)
class Chat(Generation):
    keyword = "chat"
    record: Callable = toys.conversation
    says: str = "{}"
    """What the template makes of an answer."""

    def expected(self, split="test"):
        return [self.says.format(answer) for answer in self.answers(split)]

    def prompt(self, question):
        record = self.record(question, "")
        return record | {"messages": record["messages"][:-1]}

    def encode(self, tokenizer, prompt):
        return tokenizer.apply_chat_template(
            prompt["messages"],
            prompt.get("tools"),
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
            **prompt.get("chat_template_kwargs", {}),
        )

    def score(self, model, examples):
        conversations = toys.write_records("conversations.jsonl", [self.record(*pair) for pair in examples])
        return json_lines(run("score", model, "--chat", conversations, *EXACT))


class Rewarded:
    """The questions alone are trained on, by GRPO. The answers are for the reward."""

    def prompts(self, name, split):
        return toys.write_records(name, [{"question": one, "answer": other} for one, other in self.examples(split)])

    def write(self, stem):
        return {
            "prompts": self.prompts(f"{stem}.jsonl", "train"),
            "valid_prompts": self.prompts("valid.jsonl", "valid"),
        }


class RewardedChat(Rewarded, Chat):
    pass


class RewardedTranslation(Rewarded, Translation):
    pass


class Preferring(Task):
    """The right answer is chosen over the one to the question before."""

    def write(self, stem):
        files = {}
        for keyword, split in ("preferences", "train"), ("valid_preferences", "valid"):
            answers = self.answers(split)
            records = [
                {"prompt": question, "chosen": answers[number], "rejected": answers[number - 1]}
                for number, question in enumerate(self.questions(split))
            ]
            files[keyword] = toys.write_records(f"{stem}-{split}.jsonl", records)
        return files


class PreferredTranslation(Preferring, Translation):
    pass


class PreferredChat(Preferring, Chat):
    pass
