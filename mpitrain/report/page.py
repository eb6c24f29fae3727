"""The page. Whatever a user wrote, in paths, settings or sentences, is escaped."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from html import escape
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from mpitrain.errors import InputError
from mpitrain.report.charts import Line, chart
from mpitrain.report.curves import RunHistory
from mpitrain.report.sweep import as_csv, comparable_losses, differing_keys, sweeps
from mpitrain.system import outputs
from mpitrain.system.files import write_whole

COLORS = ("#2b7bd6", "#e0701a", "#1f9e6b", "#c7457f", "#8465c9", "#a8900f", "#1ba3b5", "#888888")
CHARTS = {
    "loss": "Training loss",
    "valid_loss": "Validation loss",
    "valid_bleu": "Validation BLEU",
    "accuracy": "Training accuracy",
    "valid_accuracy": "Validation accuracy",
    "margin": "Margin of the chosen answer",
    "reward": "Training reward",
    "valid_reward": "Validation reward",
    "mean_loss": "Validation loss, mean of the corpora",
    "mean_bleu": "Validation BLEU, mean of the corpora",
    "mean_accuracy": "Validation accuracy, mean of the corpora",
    "mean_reward": "Validation reward, mean of the corpora",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "expert_load": "The busiest expert's tokens, over the mean",
    "throughput": "Tokens a second",
}
MEANS = ("mean_loss", "mean_bleu", "mean_accuracy", "mean_reward")
SCORES = ("loss", "valid_loss", "valid_bleu", "valid_accuracy", "valid_reward", *MEANS)
"""These are also drawn against tokens and time, which compare runs fairly across batch sizes and layouts."""
HIGHEST = {"bleu": ("Best BLEU", ".1f"), "accuracy": ("Best accuracy", ".1%"), "reward": ("Best reward", ".3f")}
TOKEN_UNITS = {"tokens": 1, "thousands of tokens": 1e3, "millions of tokens": 1e6, "billions of tokens": 1e9}
TIME_UNITS = {"seconds in steps": 1.0, "minutes in steps": 60, "hours in steps": 3600, "days in steps": 86400}
OPENING = '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="mpitrain">'
Colored = Sequence[tuple[RunHistory, str]]


class Markup(str):
    """Text that is already safe."""


class Axis(NamedTuple):
    field: str
    """Which field of a curve's points runs across."""
    name: str
    unit: float
    title_ending: str = ""


def table(headings: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def row(tag: str, cells: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, Markup) else escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f'<{tag} dir="auto">{text}</{tag}>' for text in texts) + "</tr>"

    return f"<table>{row('th', headings)}{''.join(row('td', cells) for cells in rows)}</table>"


def legend(run: RunHistory, color: str) -> Markup:
    return Markup(f'<span style="color:{color}">■</span> {escape(str(run.path))}')


def overview(runs: Colored) -> str:
    def row(run: RunHistory, color: str) -> list[object]:
        return [
            legend(run, color),
            f"{run.now.step:,}",
            f"{run.now.tokens:,.0f}",
            f"{run.best_loss:.3f}" if math.isfinite(run.best_loss) else "",
            *(format(run.highest[score], HIGHEST[score][1]) if score in run.highest else "" for score in scores),
            f"{run.now.tokens / run.now.seconds:,.0f}" if run.now.seconds else "",
            timedelta(seconds=round(run.now.seconds)),
        ]

    scores = [score for score in HIGHEST if any(score in run.highest for run, _ in runs)]
    best = [HIGHEST[score][0] for score in scores]
    headings = ["Run", "Steps", "Tokens", "Best validation loss", *best, "Tokens a second", "Time in steps"]
    return table(headings, itertools.starmap(row, runs))


def differing_settings(runs: Colored) -> str:
    known = [(run, color) for run, color in runs if run.settings]
    if len(known) < 2:
        return ""
    keys = differing_keys([run for run, _ in known])
    if not keys:
        return "<p>The runs have the same settings.</p>"
    rows = (
        [legend(run, color), *(json.dumps(run.settings[key], ensure_ascii=False) for key in keys)]
        for run, color in known
    )
    return "<h2>Settings that differ</h2>" + table(["Run", *keys], rows)


def final_losses(runs: Colored) -> str:
    """Against each setting that was swept, and against the FLOPs."""
    colors = dict(runs)
    losses = comparable_losses(list(colors))
    figures = []
    for key, all_series in sweeps(list(colors)).items():
        lines = []
        for series in all_series:
            points = [(run.settings[key], losses[run]) for run in series]
            lines.append(Line(", ".join(str(run.path) for run in series), "#888888", points))
            lines += [Line(str(run.path), colors[run], [point]) for run, point in zip(series, points, strict=True)]
        figures.append(chart(f"Final validation loss, by {key}", key, lines, logarithmic=True))
    dots = [Line(str(run.path), colors[run], [(run.flops, loss)]) for run, loss in losses.items() if run.flops]
    if len(dots) > 1:
        figures.append(chart("Final validation loss, by FLOPs", "FLOPs", dots, logarithmic=True))
    return '<h2>Final losses</h2><div class="charts">' + "\n".join(figures) + "</div>" if figures else ""


def fitting_axis(runs: Colored, field: str, units: dict[str, float], title_ending: str) -> Axis:
    """In the largest unit that the longest run spans twice."""
    longest = max(getattr(run.now, field) for run, _ in runs)
    name = [name for name, unit in units.items() if unit == 1 or longest >= 2 * unit][-1]
    return Axis(field, name, units[name], title_ending)


def title_of(key: str) -> str:
    score, colon, corpus = key.partition(": ")
    return CHARTS.get(score, score) + colon + corpus


def charts(runs: Colored, keys: Iterable[str], axis: Axis) -> str:
    def line(run: RunHistory, color: str, key: str) -> Line:
        points = [(getattr(point, axis.field) / axis.unit, point.value) for point in run.curves[key].points()]
        restarts = [(getattr(point, axis.field) / axis.unit, step) for step, point in run.restarts.items()]
        return Line(str(run.path), color, points, restarts)

    figures = []
    for key in keys:
        lines = [line(run, color, key) for run, color in runs if key in run.curves]
        figures.append(chart(title_of(key) + axis.title_ending, axis.name, lines))
    return '<div class="charts">' + "\n".join(figures) + "</div>"


def details(run: RunHistory) -> str:
    starts = (
        [str(start.get("time", "")).replace("T", " "), start["step"], start.get("job") or "", start.get("summary", "")]
        for start in run.starts
    )
    parts = [f"<h2>{escape(str(run.path))}</h2>", table(["Started", "After step", "Job", "Layout"], starts)]
    if run.sampled:
        columns = "source", "translation", "reference"
        samples = ([sample.get(column, "") for column in columns] for sample in run.sampled["samples"])
        given, written = ("Prompt", "Answer") if "valid_reward" in run.sampled else ("Source", "Translation")
        parts.append(table([given, f"{written} at step {run.sampled['step']:,}", "Reference"], samples))
    if (settings := run.path / "config.toml").is_file():
        text = escape(settings.read_text("utf-8", "replace"))
        parts.append(f"<details><summary>Settings</summary><pre>{text}</pre></details>")
    return "\n".join(parts)


def page(histories: Sequence[RunHistory]) -> str:
    runs = list(zip(histories, itertools.cycle(COLORS)))
    keys = list(dict.fromkeys([*CHARTS, *(key for run, _ in runs for key in run.curves)]))
    # The mean of one corpus says nothing new.
    if not any(key.startswith(("valid_loss: ", "valid_reward: ")) for key in keys):
        keys = [key for key in keys if key not in MEANS]
    scores = [key for key in keys if key in SCORES]
    parts = [
        OPENING,
        '<meta name="viewport" content="width=device-width"><title>mpitrain report</title>',
        f"<style>{files('mpitrain.report').joinpath('style.css').read_text()}</style>",
        "<h1>mpitrain report</h1>",
        overview(runs),
        differing_settings(runs),
        final_losses(runs),
        "<h2>By step</h2>",
        "<p>A dashed line marks a restart. Long curves show means of neighbouring steps.</p>",
        charts(runs, keys, Axis("step", "step", 1)),
        "<h2>By tokens</h2>",
        charts(runs, scores, fitting_axis(runs, "tokens", TOKEN_UNITS, ", by tokens")),
        "<h2>By time</h2>",
        "<p>Only the steps count: not validation, saving or waiting in a queue.</p>",
        charts(runs, scores, fitting_axis(runs, "seconds", TIME_UNITS, ", by time")),
        *(details(run) for run, _ in runs),
        "</html>\n",
    ]
    return "\n".join(parts)


def beginning_with(name: str, opening: str) -> outputs.OutputKind:
    def recognizes(path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(len(opening)) == opening.encode()

    return outputs.OutputKind(name, recognizes)


def write_report(paths: Sequence[Path], out: Path | None, csv: Path | None = None) -> None:
    forms = [
        (out, "--out", beginning_with("report", OPENING), page),
        (csv, "--csv", beginning_with("table of runs", "run,parameters,"), as_csv),
    ]
    if out == csv:
        raise InputError("give --out and --csv a file each" if out else "name a page with --out, or a table with --csv")
    try:
        wanted = [(path, outputs.check(path, kind, paths, flag), make) for path, flag, kind, make in forms if path]
        histories = list(map(RunHistory, paths))
        for path, withheld, make in wanted:
            with outputs.withholding(withheld):
                write_whole(path, make(histories).encode("utf-8", "replace"))
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None
