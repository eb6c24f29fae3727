import csv
import json
import tracemalloc
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mpitrain
from mpitrain.errors import InputError
from mpitrain.report.charts import ticks
from mpitrain.report.curves import MOST_POINTS, RunHistory
from mpitrain.report.page import page, write_report
from mpitrain.report.sweep import cell, comparable_losses
from tests import tiny
from tests.training import runs

HOSTILE = '"><script>alert(1)<img src=x> &amp;'


class Parsed(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def titles(self):
        return [attributes["aria-label"] for tag, attributes in self.tags if tag == "svg"]


def page_of(paths):
    return page(list(map(RunHistory, paths)))


def write_run(run, records, settings=""):
    run.mkdir()
    with (run / "metrics.jsonl").open("w") as lines:
        lines.writelines(json.dumps(record) + "\n" for record in records)
    (run / "config.toml").write_text(settings)
    return run


def steps(count, tokens=100):
    return ({"step": step, "loss": step / 2, "tokens": tokens, "seconds": 3} for step in range(1, count + 1))


def test_a_resumed_run_has_every_chart_and_its_restart(solo, corpora, tmp_path):
    for steps in (2, 4):
        tiny.train(solo, corpora, tmp_path, steps=steps, eval_every=2)
    parsed = Parsed(page_of([tmp_path]))
    scores = ["Training loss", "Validation loss", "Validation BLEU"]
    wanted = [*scores, "Learning rate", "Gradient norm, before clipping", "Tokens a second"]
    wanted += [f"{score}, by {axis}" for axis in ("tokens", "time") for score in scores]
    assert parsed.titles() == wanted
    assert parsed.texts.count(f"{tmp_path}: restarted after step 2") == len(wanted)
    assert tiny.records(tmp_path, "samples")[-1]["samples"][0]["source"] in parsed.texts
    assert any("dp 1 x pp 1" in text for text in parsed.texts)


def test_users_text_stays_text_and_torn_lines_are_passed_over(tmp_path):
    run = tmp_path / HOSTILE
    run.mkdir()
    record = {"step": 1, "valid_loss": 2.0, "loss": float("nan"), "samples": [{"translation": HOSTILE}]}
    (run / "metrics.jsonl").write_text(json.dumps(record) + '\n{"step": 2, "lo')
    (run / "config.toml").write_text(HOSTILE)
    parsed = Parsed(page_of([run, run]))
    assert parsed.texts.count(HOSTILE) == 4
    assert not [tag for tag, attributes in parsed.tags if tag == "script" or {"src", "href"} & set(attributes)]


def test_only_the_settings_that_differ_are_tabled(tmp_path):
    first = write_run(tmp_path / "a", steps(2), "[train]\nlr = 0.1\nseed = 3\nkeep = 5\n[data]\nweights = []")
    second = write_run(tmp_path / "b", steps(2), "[train]\nlr = 0.2\nseed = 3")  # `keep` has its default.
    texts = [text for text in Parsed(page_of([first, second])).texts if text.strip()]
    assert [
        text for text in texts[texts.index("Settings that differ") + 1 : texts.index("By step")] if text != "■"
    ] == [*("Run", "train.lr"), *(f" {first}", "0.1"), *(f" {second}", "0.2")]


def test_tokens_and_time_place_the_points_in_fitting_units(tmp_path):
    texts = Parsed(page_of([write_run(tmp_path / "a", steps(40, tokens=10**6))])).texts
    assert f"{tmp_path}/a: 10 at 20 (millions of tokens)" in texts
    assert f"{tmp_path}/a: 10 at 1 (minutes in steps)" in texts


def test_each_corpus_and_a_callbacks_values_are_drawn(tmp_path):
    record = {"step": 1, "valid": {"de": {"loss": 2, "bleu": None}, "fr": {"loss": 3}}, "mean_loss": 2.5, "mine": 1}
    titles = Parsed(page_of([write_run(tmp_path / "a", [record])])).titles()
    assert titles[:4] == ["Validation loss, mean of the corpora", "mine", "Validation loss: de", "Validation loss: fr"]


def test_the_mean_reward_of_several_corpora_is_drawn(tmp_path):
    record = {"step": 1, "valid_loss": None, "mean_reward": 2, "valid": {"a": {"reward": 1}, "b": {"reward": 3}}}
    assert "Validation reward, mean of the corpora" in Parsed(page_of([write_run(tmp_path / "a", [record])])).titles()


def test_memory_does_not_grow_with_the_run(tmp_path):
    peaks = []
    for count in (1000, 10_001):
        write_run(path := tmp_path / str(count), steps(count))
        tracemalloc.start()
        points = RunHistory(path).curves["loss"].points()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]
    assert MOST_POINTS / 2 <= len(points) <= MOST_POINTS
    assert points[0] == (16.5, 1650, 49.5, 8.25)  # The mean of the first 32.
    assert points[-1].step == (9985 + 10_001) / 2


def test_a_report_overwrites_no_data(tmp_path):
    with pytest.raises(InputError, match="is not a run"):
        write_report([tmp_path], tmp_path / "report.html")
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    with pytest.raises(InputError, match="would overwrite the input"):
        write_report([tmp_path], tmp_path / "metrics.jsonl")
    (tmp_path / "notes.html").write_text("<p>My own page")
    with pytest.raises(InputError, match="is no report"):
        write_report([tmp_path / "metrics.jsonl"], tmp_path / "notes.html")


@given(st.lists(st.floats(0, 1e12).map(lambda value: round(value, 9)), min_size=1, max_size=2))
def test_ticks_span_the_values(values):
    found = ticks(min(values), max(values))
    assert 2 <= len(found) <= 9
    assert found[0] <= min(values) * (1 + 1e-12) and max(values) <= found[-1] * (1 + 1e-12)


def test_a_sweep_is_drawn_and_tabulated_and_a_branch_has_its_own_best(solo, corpora, tmp_path):
    rates = (0.01, 0.02, 0.04)
    sweep = [runs.train(solo, corpora.pairs, tmp_path / f"lr={lr}", lr=lr, eval_every=1, save_every=1) for lr in rates]
    branch = mpitrain.train(comm=solo, branch=f"{sweep[2]}@2", out=tmp_path / "=branch", lr=0, steps=4)
    write_report([*sweep, branch], tmp_path / "page.html", tmp_path / "table.csv")
    titles = Parsed((tmp_path / "page.html").read_text()).titles()
    assert titles[:3] == ["Final validation loss, by train.lr", "Final validation loss, by FLOPs", "Training loss"]

    rows = list(csv.DictReader((tmp_path / "table.csv").read_text().splitlines()))
    assert [float(row["train.lr"]) for row in rows] == [*rates, 0]
    for row, run in zip(rows, [*sweep, branch], strict=True):
        last = tiny.records(run)[-1]
        assert (int(row["step"]), int(row["tokens_seen"])) == (last["step"], last["tokens_seen"])
        assert float(row["pairs.loss"]) == tiny.records(run, "valid")[-1]["valid_loss"]
        assert int(row["parameters"]) == len(tiny.tensors(run))
        assert 3 < float(row["flops"]) / int(row["parameters"]) / last["tokens_seen"] < 12
    assert RunHistory(branch).best_loss == min(record["valid_loss"] for record in tiny.records(branch, "valid")[2:])
    assert cell("=1+1") == "'=1+1"


def test_final_losses_are_compared_on_the_corpora_that_the_runs_share(tmp_path):
    def history(name, **losses):
        record = {"step": 1, "valid_loss": 9, "valid": {corpus: {"loss": loss} for corpus, loss in losses.items()}}
        return RunHistory(write_run(tmp_path / name, [record]))

    assert list(comparable_losses([history("a", web=2), history("b", web=1, books=7)]).values()) == [2, 1]
