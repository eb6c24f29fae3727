"""Several runs side by side: the settings in which they differ, and a row for each, for `--csv` and the charts."""

from __future__ import annotations

import csv
import io
import json
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from mpitrain.report.curves import RunHistory

SCORES = ("loss", "bleu", "bits_per_byte", "accuracy", "reward")


def differing_keys(runs: Sequence[RunHistory]) -> list[str]:
    known = [run.settings for run in runs if run.settings]
    return [key for key in (known[0] if known else ()) if any(other[key] != known[0][key] for other in known)]


def row_of(run: RunHistory, keys: Sequence[str]) -> dict[str, Any]:
    """The losses are those of the last validation."""
    row = {
        "run": str(run.path),
        "parameters": run.starts[-1].get("parameters") if run.starts else None,
        "step": run.now.step,
        "tokens_seen": run.now.tokens,
        "flops": run.flops,
        "valid_loss": run.final_loss,
    }
    for name, scores in run.validation.get("valid", {}).items():
        row |= {f"{name}.{key}": scores[key] for key in SCORES if scores.get(key) is not None}
    return row | {key: run.settings.get(key) for key in keys}


def cell(value: object) -> object:
    """A spreadsheet would take text that begins with one of these signs for a formula."""
    if isinstance(value, tuple | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r")) else value


def as_csv(runs: Sequence[RunHistory]) -> str:
    keys = differing_keys(runs)
    rows = [row_of(run, keys) for run in runs]
    columns = [*dict.fromkeys(key for row in rows for key in row if key not in keys), *keys]
    text = io.StringIO()
    table: list[list[Any]] = [columns, *([row.get(column) for column in columns] for row in rows)]
    csv.writer(text).writerows(map(cell, line) for line in table)
    return text.getvalue()


def comparable_losses(runs: Sequence[RunHistory]) -> dict[RunHistory, float]:
    """Each validated run's last loss, over the corpora that they all have: a mean over others is another measure."""
    scored = {run: loss for run in runs if (loss := run.final_loss) is not None}
    own = {run: run.validation.get("valid", {}) for run in scored}
    shared = set.intersection(*map(set, own.values())) if own else set()
    return {run: fmean(own[run][name]["loss"] for name in shared) for run in scored} if shared else scored


def sweeps(runs: Sequence[RunHistory]) -> dict[str, list[list[RunHistory]]]:
    """For each number that was swept, the series of runs that differ in nothing else. The layout changes no result."""
    scored = [run for run in runs if run.settings and run.final_loss is not None]
    keys = [key for key in differing_keys(scored) if not key.startswith("layout.")]
    found = {}
    for swept in (key for key in keys if type(scored[0].settings[key]) in (int, float)):
        series: dict[str, list[RunHistory]] = {}
        for run in sorted(scored, key=lambda run: run.settings[swept]):
            others = [run.settings[key] for key in keys if key != swept and not run.is_derived(key)]
            series.setdefault(repr(others), []).append(run)
        if varied := [one for one in series.values() if one[0].settings[swept] != one[-1].settings[swept]]:
            found[swept] = varied
    return {key: series for key, series in found.items() if not series[0][0].is_derived(key)}
