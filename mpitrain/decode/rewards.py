"""What a completion is worth: by the built-in rewards, and by users' functions, which are called as TRL calls them."""

from __future__ import annotations

import copy
import inspect
import math
import re
import traceback
from collections.abc import Callable, Sequence
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np

from mpitrain.comm import Communicator
from mpitrain.data.formats.prompts import PromptRecord
from mpitrain.data.tally import excerpt
from mpitrain.decode.scores import tokenizer_for
from mpitrain.errors import InputError, MpitrainError
from mpitrain.model.extensions import REWARDS

NUMBER = re.compile(
    r"""(?:(?<![\w)])(-)[$€£]?)?  # A minus is a sign only where it cannot be a subtraction or a range.
    ( (?: \d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)? | \d+(?:\.\d+)? | (?<![\w.])\.\d+ ) (?: [eE][-+]?\d{1,3}\b )? )
    (?: /([1-9]\d*)(?![.,]?\d) )?""",
    re.VERBOSE,
)
LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
SPELLINGS = {"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "{,}": ",", r",\!": ",", r"\$": "$"}
LOCAL_NUMBER = re.compile(r"[-\N{MINUS SIGN}]?(?:\d[\d.\s]*,\d\d?|\d{1,3}(?:\s\d{3})+(?:[.,]\d+)?)")
"""With a decimal comma or spaced thousands, as spreadsheets write it. It could be a list of numbers too."""
MOST_LOCAL = 0.05
NO_ANSWERS = "The built-in rewards need each prompt's answer: name its column with --columns PROMPT,ANSWER."


class RewardError(MpitrainError):
    pass


def last_number(text: str) -> Fraction | None:
    """A fraction is one number, or 1/4 would pass for 3/4."""
    for spelling, plain in SPELLINGS.items():
        text = text.replace(spelling, plain)
    if not (numbers := NUMBER.findall(LATEX_FRACTION.sub(r"\1/\2", text))):
        return None
    sign, digits, denominator = numbers[-1]
    # Unlike an int, a Decimal reads any number of digits.
    return Fraction(Decimal(sign + digits.replace(",", ""))) / Fraction(Decimal(denominator or 1))


def exact(completion: str, answer: str) -> float:
    return float(completion.strip() == answer.strip())


def number(completion: str, answer: str) -> float | None:
    expected = None if LOCAL_NUMBER.fullmatch(answer.strip()) else last_number(answer)
    return None if expected is None else float(last_number(completion) == expected)


def chrf(completion: str, answer: str) -> float:
    from sacrebleu import sentence_chrf

    return sentence_chrf(completion, [answer]).score / 100


def bleu(completion: str, answer: str) -> float:
    from sacrebleu import sentence_bleu

    return sentence_bleu(completion, [answer], tokenize=tokenizer_for([answer])).score / 100


BUILT_IN: dict[str, Callable[[str, str], float | None]] = {each.__name__: each for each in (exact, number, chrf, bleu)}
"""Each is from 0 to 1, so that they can be added."""


def check_names(names: Sequence[str]) -> None:
    if not names:
        raise InputError(f"prompts need a --reward: {', '.join(BUILT_IN)}, or the name of one from --extension FILE")
    if len(set(names)) < len(names):
        raise InputError(f"a reward is named twice in {', '.join(names)}")
    for name in names:
        if name not in BUILT_IN:
            REWARDS.find(name)


def total(rewards: np.ndarray) -> np.ndarray:
    """Over the last axis. NaN stands for a reward that does not apply, and is the total only if none does."""
    return np.where(np.isnan(rewards).all(axis=-1), np.nan, np.nansum(rewards, axis=-1))


def mean(rewards: np.ndarray) -> float | None:
    scored = rewards[~np.isnan(rewards)]
    return float(scored.mean()) if len(scored) else None


def arguments(record: PromptRecord, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> dict[str, list[Any]]:
    """A conversation's completion is a list of one message."""
    is_text = isinstance(record.prompt, str)
    prompt = record.prompt if isinstance(record.prompt, str) else record.prompt["messages"]
    shared = {"answer": record.answer, **record.columns, "prompts": prompt}
    return {name: [value] * len(texts) for name, value in copy.deepcopy(shared).items()} | {
        "completions": [text if is_text else [{"role": "assistant", "content": text}] for text in texts],
        "completion_ids": list(map(list, ids)),
    }


def called(function: Callable[..., Any], given: dict[str, list[Any]]) -> Any:
    """A column that the function needs and this prompt lacks is None, as in a table of mixed tasks."""
    parameters = inspect.signature(function).parameters.values()
    named = {each.name: each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)}
    lacking = {name: [None] * len(given["prompts"]) for name, each in named.items() if each.default is each.empty}
    if not any(each.kind is each.VAR_KEYWORD for each in parameters):
        given = {name: values for name, values in given.items() if name in named}
    result = function(**lacking | given)
    if not inspect.iscoroutine(result):
        return result
    import asyncio  # Here, since it is slow to import.

    return asyncio.run(result)


class Rewards:
    """A function gets one prompt's completions at a time, so what it sees does not depend on the layout."""

    def __init__(self, names: Sequence[str], comm: Communicator) -> None:
        check_names(names)
        self.names = names
        self.comm = comm

    def of(self, record: PromptRecord, place: str, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> np.ndarray:
        """[completions, rewards], with NaN where one does not apply. `place` says where the prompt is from."""
        columns = []
        for name in self.names:
            what = f"the reward {name!r} on the prompt {excerpt(record.text)} ({place})"
            with self.comm.working(what, brief=True):
                try:
                    values = self.values(name, record, texts, ids)
                except (Exception, SystemExit) as error:
                    frame = traceback.extract_tb(error.__traceback__)[-1]
                    raise RewardError(f"{what} raised {error!r}, in {frame.filename}, line {frame.lineno}") from error
            columns.append(checked(values, len(texts), what))
        return np.column_stack(columns)

    def values(self, name: str, record: PromptRecord, texts: Sequence[str], ids: Sequence[Sequence[int]]) -> Any:
        if name not in BUILT_IN:
            return called(REWARDS.find(name), arguments(record, texts, ids))
        return [None if record.answer is None else BUILT_IN[name](text, record.answer) for text in texts]

    def check_answers(self, records: Sequence[PromptRecord], where: str) -> None:
        """What a user's function needs is known only once it is called."""
        local = [record.answer for record in records if LOCAL_NUMBER.fullmatch((record.answer or "").strip())]
        if "number" in self.names and len(local) > MOST_LOCAL * len(records):
            raise InputError(
                f"{where} has answers such as {local[0]!r}, which could be one number or several. "
                "For the reward number, write them with a decimal point and no spaces."
            )
        values = (self.values(name, record, [""], [[]]) for record in records for name in self.names)
        if BUILT_IN.keys() >= set(self.names) and all(value is None for (value,) in values):
            raise self.none_applies(where)

    def none_applies(self, where: str) -> RewardError:
        advice = f" {NO_ANSWERS}" if BUILT_IN.keys() & set(self.names) else ""
        return RewardError(f"no prompt got a reward from {' or '.join(self.names)} in {where}.{advice}")


def checked(values: Any, count: int, what: str) -> list[float]:
    try:
        numbers = [None if value is None else float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        numbers = []
    if len(numbers) != count or isinstance(values, str | dict):
        raise RewardError(f"{what} must return a list of {count} number(s) or None, not {excerpt(repr(values))}")
    if faulty := [number for number in numbers if number is not None and not abs(number) < 1e150]:
        raise RewardError(f"{what} returned {faulty[0]}. Where a reward does not apply, return None.")
    return [math.nan if number is None else number for number in numbers]
