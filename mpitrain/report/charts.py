"""Line charts as inline SVG, so that the page needs no script and no network."""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

WIDTH, HEIGHT = 520, 270
LEFT, RIGHT, TOP, BOTTOM = 62, 22, 12, 40
MOST_MARKED_POINTS = 40


class Line(NamedTuple):
    label: str
    color: str
    points: Sequence[tuple[float, float]]
    restarts: Sequence[tuple[float, int]] = ()
    """Where each lies on the axis, and its step."""


def ticks(low: float, high: float, whole: bool = False) -> list[float]:
    """About five round numbers that span the range."""
    if high - low <= max(1e-9 * abs(high), 1e-200):
        low, high = low - abs(low) / 10, high + (abs(high) / 10 if abs(high) > 1e-190 else 1)
    power = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(power * times for times in (1, 2, 5, 10, 20) if power * times * 6 >= high - low)
    if whole:
        step = max(step, 1)
    return [step * count for count in range(math.floor(low / step), math.ceil(high / step) + 1)]


def powers(low: float, high: float) -> list[float]:
    """At most about seven round numbers that span the range, for a logarithmic axis."""
    exponents = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    marks = [times * 10.0**exponent for exponent in exponents for times in ((1, 2, 5) if high < 50 * low else (1,))]
    marks = marks[max(bisect.bisect(marks, low) - 1, 0) : bisect.bisect_left(marks, high) + 1]
    return [*marks[: -1 : math.ceil(len(marks) / 7)], marks[-1]]


def chart(title: str, axis: str, lines: Sequence[Line], logarithmic: bool = False) -> str:
    """`axis` names what runs across."""
    lines = [line for line in lines if line.points]
    if not lines:
        return ""
    places = [place for line in lines for place, _ in line.points]
    values = [value for line in lines for _, value in line.points]
    logarithmic = logarithmic and 0 < min(places) < max(places)
    across = powers(min(places), max(places)) if logarithmic else ticks(0, max(0, *places), whole=axis == "step")
    up = ticks(min(values), max(values))
    digits = ".2g" if logarithmic else ",.9g"
    floor = HEIGHT - BOTTOM

    def x(place: float) -> str:
        share = math.log(place / across[0], across[-1] / across[0]) if logarithmic else place / across[-1]
        return f"{LEFT + (WIDTH - RIGHT - LEFT) * share:.1f}"

    def y(value: float) -> str:
        return f"{floor - (floor - TOP) * (value - up[0]) / (up[-1] - up[0]):.1f}"

    parts = [f'<text x="{(LEFT + WIDTH - RIGHT) / 2}" y="{HEIGHT - 4}">{escape(axis)}</text>']
    parts += [f'<text x="{x(place)}" y="{floor + 17}">{place:{digits}}</text>' for place in across]
    for value in up:
        parts.append(f'<path class="grid" d="M{LEFT} {y(value)}H{WIDTH - RIGHT}"/>')
        parts.append(f'<text class="value" x="{LEFT - 8}" y="{y(value)}">{value:,.7g}</text>')
    for line in lines:
        label = escape(line.label)
        joined = " ".join(f"{x(place)},{y(value)}" for place, value in line.points)
        parts.append(f'<g color="{line.color}"><polyline points="{joined}"><title>{label}</title></polyline>')
        for place, value in line.points if len(line.points) <= MOST_MARKED_POINTS else ():
            tip = f"<title>{label}: {value:.5g} at {place:,.7g} ({escape(axis)})</title>"
            parts.append(f'<circle cx="{x(place)}" cy="{y(value)}" r="3">{tip}</circle>')
        for place, step in line.restarts:
            tip = f"<title>{label}: restarted after step {step:,}</title>"
            parts.append(f'<path class="restart" d="M{x(min(place, across[-1]))} {TOP}V{floor}">{tip}</path>')
        parts.append("</g>")
    svg = f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">{"".join(parts)}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{svg}</figure>"
