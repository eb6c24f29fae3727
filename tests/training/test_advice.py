"""What the log says of settings and of steps."""

import re

import pytest

from mpitrain.data.corpus import Corpus
from mpitrain.parallel.timeline import Span
from mpitrain.training import profile, throughput
from tests import tiny
from tests.training import runs


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("translator", {"warmup": 40}, "after 1 of 40 steps, the learning rate is 0.00025, 2.5% of the 0.01"),
        ("translator", {"decay": "cosine", "final_lr": 0.5}, "train.final_lr (0.5) is above train.lr (0.01)"),
        (
            "translator",
            {"batch_tokens": 10**5},
            "target tokens, so each step trains on all of them, and not on 100,000",
        ),
        ("translator", {"eval_every": 1, "patience": 3}, "train.patience (3) cannot end this run, which has only 1"),
        ("gpt2", {"batch_tokens": 33}, "sequences of 17 tokens, so a step trains on 17 tokens, not 33"),
        ("gpt2", {"batch_tokens": 10}, "a step trains on 17 tokens, not 10"),
        ("gpt2", {"batch_tokens": 34}, None),
        ("translator", {"eval_every": 1, "eval_sentences": 1}, None),
    ],
)
def test_settings_that_cannot_do_what_is_meant(solo, corpora, tmp_path, capsys, family, changes, words):
    runs.train(solo, corpora.of(family), tmp_path, family=family, **{"steps": 1, "warmup": 1} | changes)
    warnings = [line for line in capsys.readouterr().err.splitlines() if line.startswith("WARNING")]
    assert [words in line for line in warnings] == ([True] if words else [])


def test_idle_ranks_are_explained_and_not_called_slow(comm, corpora, common_path, capsys):
    if comm.size == 1:
        pytest.skip("needs two ranks")
    runs.train(comm, comm.broadcast_object(corpora.text), common_path, family="gpt2", batch_tokens=17, profile=True)
    said = capsys.readouterr().err
    if comm.rank == 0:
        cause = f"only 1 example(s) of 17 tokens, so {comm.size - 1} of the {comm.size} data-parallel replicas are idle"
        assert f"WARNING: a step has {cause}. Raise --batch-tokens to {17 * comm.size}" in said
        assert " is slow:" not in said


def rank(host, stage, waited):
    return profile.RankProfile(host, stage, [Span("step", 0, 1.0, waited, 0.1), Span("data", 0, 0.1, 0, 0)])


def test_a_profile_splits_the_time_and_blames_the_true_cause():
    ranks = [rank("a", 0, 0.4), rank("b", 0, 0.0), rank("c", 0, 0.4)]
    assert profile.split(ranks[0].spans) == pytest.approx(
        {"compute": 0.4, "communication": 0.4, "bubble": 0.1, "data": 0.1}
    )
    assert "Rank 1 on b is slow: it computes 2.00 times" in profile.summary(ranks)
    assert "No rank is slow" in profile.summary(ranks[::2])
    assert profile.summary(ranks, "one example.").endswith("2.00 times as long as the others: one example.")
    assert "Pipeline stage 1 computes 2.00 times" in profile.summary([rank("a", 0, 0.4), rank("b", 1, 0.0)])


def test_the_log_gives_epoch_rate_tokens_and_mfu(solo, corpora, tmp_path, capsys):
    runs.train(solo, corpora.text, tmp_path, family="gpt2", batch_tokens=34, peak_teraflops=1e-5)
    last, said = tiny.records(tmp_path)[-1], capsys.readouterr().err
    assert f"step 3/3, epoch {last['epoch']:.2f}, loss {last['loss']:.3f}, lr 0.00816, 102 tokens seen" in said
    # Six FLOPs for each weight of a matmul, and twelve for each width of attention and each of the 9 keys seen.
    vocabulary = Corpus(corpora.text).vocabulary.size
    flops = 6 * (4 * 12 * 8 + 2 * 12 * 22 + 12 * vocabulary) + 12 * 8 * 9
    mfu = float(re.search(r"MFU ([\d.]+)%", said)[1]) / 100
    assert mfu == pytest.approx(flops * 34 / last["seconds"] / 1e7, rel=0.1)


def test_mfu_is_shown_only_against_a_rate_that_is_named(solo, corpora, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(throughput, "MEASURE_AFTER_SECONDS", 1e9)
    runs.train(solo, corpora.pairs, tmp_path, steps=1)
    assert "MFU" not in capsys.readouterr().err
    monkeypatch.setattr(throughput, "MEASURE_AFTER_SECONDS", 0)
    runs.train(solo, corpora.pairs, tmp_path, steps=2)
    assert re.search(r"MFU is against [\d,]+ GFLOP/s a rank, measured(.|\n)*MFU \d", capsys.readouterr().err)
