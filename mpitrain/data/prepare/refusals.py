"""Refuses a split that has lost too much of its text, or whose pairs are no pairs."""

from mpitrain.data import round_trip
from mpitrain.data.prepare.blocks import CHARACTERS, LONG_CHARACTERS, NUMBERS, PAIRS_IN_STEP, TOKENS, UNKNOWN_TOKENS
from mpitrain.data.prepare.options import DROPPING_LONG, Request
from mpitrain.data.prepare.quality import SHIFTED, UNRELATED
from mpitrain.data.prepare.splits import SplitSummary
from mpitrain.errors import InputError

MOST_LOST = 0.05


def check_split(what: str, summary: SplitSummary, request: Request) -> None:
    """`what` names the split."""
    allowed = request.allowed
    limit = request.options.max_length
    amounts = summary.amounts
    for side, name in enumerate(request.kind.sides if request.kind.group == 1 else ["text"]):
        long = amounts[LONG_CHARACTERS, side] / max(amounts[CHARACTERS, side], 1)
        if long > MOST_LOST and DROPPING_LONG not in allowed:
            raise InputError(
                f"{long:.1%} of the {what} {name} would be lost, in {summary.dropped.counts['too_long']:,} examples "
                f"that are too long for {limit:,} tokens, such as {summary.dropped.examples['too_long']}. "
                f"Raise --max-length to keep them, or give --max-length {limit} to drop them."
            )
        unknown = amounts[UNKNOWN_TOKENS, side] / max(amounts[TOKENS, side], 1)
        if unknown > MOST_LOST and "unknown-tokens" not in allowed:
            raise InputError(
                f"{unknown:.1%} of the {what} {name}'s tokens would be unknown to this vocabulary, such as in "
                f"{summary.notes.examples[f'texts that {round_trip.UNKNOWN}']}. "
                "Take a vocabulary that has this script, add its characters with --symbols, or --allow unknown-tokens."
            )
    if amounts[NUMBERS, 0] > (1 - MOST_LOST) * amounts[CHARACTERS, 0] and "numbers" not in allowed:
        raise InputError(
            f"the {what} text is only numbers. If they are token ids, give --tokens; if they are text, --allow numbers."
        )
    if "out-of-step" not in allowed:
        _check_steps(what, summary)
    if not summary.count:
        cause = f"all were dropped ({summary.dropped.summary()})" if summary.dropped.counts else "it is empty"
        raise InputError("; ".join([f"the {what} data has no examples: {cause}", *summary.report()]))


def _check_steps(what: str, summary: SplitSummary) -> None:
    """Lengths are also unrelated in summaries or answers, so that counts only where other pairs go together."""
    counts = summary.notes.counts
    least = MOST_LOST * summary.count
    if counts[SHIFTED]:
        where = summary.notes.examples[SHIFTED]
    elif min(counts[UNRELATED], summary.amounts[PAIRS_IN_STEP, 0]) > least:
        where = f"around {summary.notes.examples[UNRELATED]}"
    else:
        return
    raise InputError(
        f"the {what} sides are out of step in about {counts[SHIFTED] + counts[UNRELATED]:,} pairs, {where}. "
        "Find the missing or extra line; or if the pairs are right, give --allow out-of-step."
    )
