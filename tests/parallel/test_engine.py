from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from mpitrain.config import PRESETS, Layout, TrainConfig
from mpitrain.errors import InputError
from mpitrain.kernels import NO_LABEL
from mpitrain.model import Transformer
from mpitrain.model.parameter_groups import ADAMW
from mpitrain.parallel import flat_buffers
from mpitrain.parallel.flat_buffers import fuse
from mpitrain.parallel.mesh import check_layout
from tests import tiny
from tests.parallel.steps import Steps, assert_close, first_ranks, initial, random_batch

LORA = {"lora_rank": 2, "lora_dropout": 0.1}


@pytest.mark.parametrize(
    ("family", "layout", "train"),
    [
        ("qwen3", {"tp": 2, "zero": 3, "tiles": 2}, {}),  # its query and key norms lie inside the region
        ("marian", {"pp": 2, "zero": 1, "offload": "disk"}, {}),
        ("llama", {"zero": 2, "zero_group": 2}, {"freeze": ["embedding.*", "*.0.*", "*.key.*"]}),
        ("llama", {"tp": 2, "pp": 2, "schedule": "zero-bubble"}, LORA),
        ("translator", {"pp": 2, "zero": 3}, {"freeze": ["embedding.*", "encoder.*", "decoder.0.*"]}),
    ],
    ids=str,
)
def test_whole_weights_and_gradients_are_one_process_s(comm, solo, monkeypatch, family, layout, train):
    monkeypatch.setattr(flat_buffers, "FEWEST_BUFFERS", 2)  # so that even two layers have buckets to fuse

    def results(group, layout):
        with Steps(group, family, layout, **train) as run:
            return [run.step(), run.step()], run.gradients(), run.weights()

    with first_ranks(comm, 4) as group:
        ours = results(group, layout) if group else None
    if comm.rank == 3:
        sums, gradients, weights = results(solo, {})
        np.testing.assert_allclose(ours[0], sums, rtol=1e-9)
        assert_close(ours[1], gradients, 1e-9)
        assert_close(ours[2], weights, 1e-9)


def test_frozen_weights_stay_and_have_no_gradient_or_state(solo):
    with Steps(solo, "llama", {"precision": "bfloat16"}, **LORA) as run:
        before = run.weights()
        run.step()
        changed = {name for name, values in run.weights().items() if (values != before[name]).any()}
        assert changed == set(run.trained) and all("lora" in name for name in changed)
        assert {name.split("/")[1] for name, *_ in run.optimizer.checkpoint_pieces()} == changed
        padded = sum(len(shard.weights) for shard in run.engine.buffers.trained_shards)
        assert len(run.engine.buffers.all_gradients[0]) == len(run.optimizer.arrays[ADAMW].arrays[0]) == padded
        assert padded < run.engine.model.parameter_count / 3
        with pytest.raises(InputError, match=r"head\.weight is frozen"):
            run.engine.gradient("head.weight")
        with pytest.raises(InputError, match=r"no parameter 'head'.*embedding\.weight"):
            run.optimizer.weight("head")


def test_a_row_without_a_label_adds_nothing(solo):
    def results(kept):
        with Steps(solo, "llama") as run:
            batch = random_batch(run.config.model, 1)
            batch = replace(batch, labels=np.where(kept(np.arange(len(batch.labels))), batch.labels, NO_LABEL))
            loss, _ = run.step(batch=batch)
            return np.concatenate([[loss], *(batch.tokens * each.ravel() for each in run.gradients().values())])

    parts = results(lambda row: row % 3 == 0) + results(lambda row: row % 3 != 0)
    np.testing.assert_allclose(parts, results(lambda row: row >= 0), rtol=0, atol=1e-11)


@pytest.mark.parametrize("layout", [{}, {"zero": 1, "zero_group": 2}], ids=str)
def test_replicas_share_out_the_reading_of_weights(comm, layout):
    rows = Counter()

    def read(parameter, box):
        values = initial(parameter, box)
        rows[parameter.name] += values.size
        return values

    with first_ranks(comm, 4) as group:
        if group:
            with Steps(group, "translator", layout, read=read) as run:
                counts = group.gather_objects(rows.total())
                total = run.engine.model.parameter_count
            assert total <= sum(counts) < 1.05 * total  # a row that two shards cut is read twice
            assert max(counts) < 0.4 * total


def test_a_reader_that_fails_on_one_rank_fails_all(comm):
    def read(parameter, box):
        if parameter.name == "decoder.1.feed_forward.up.weight":
            raise InputError("unreadable")
        return initial(parameter, box)

    with pytest.raises(InputError, match="unreadable"):
        Steps(comm, "translator", read=read)


@pytest.mark.parametrize(
    ("preset", "train", "shards", "most"),
    [("tiny", {}, 8, 11), ("base", {}, 8, 16), ("base", {}, 4096, 11), ("base", {"lora_rank": 8}, 8, 26)],
)
def test_small_buckets_are_fused_but_tables_stay_alone(preset, train, shards, most):
    model = Transformer(replace(PRESETS[preset].model, vocab_size=8000), train=TrainConfig(**train))
    flats = fuse([model.units], Layout(), stage=0, shards=shards)
    buckets = {bucket for unit in model.units for bucket in unit.buckets}
    assert Counter(bucket for flat in flats for bucket in flat.offsets) == Counter(buckets)
    assert 5 <= len(flats) <= most < len(buckets)
    assert all(bucket.frozen == flat.frozen for flat in flats for bucket in flat.offsets)
    assert list(flats[0].offsets) == list(model.units[0].shared)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        (Layout(zero_group=2), "needs --zero 1, 2 or 3"),
        (Layout(zero=3, tp=2, zero_group=4), "does not divide the 6 rank.*may be 1, 2, 3, 6"),
    ],
)
def test_a_shard_group_that_cannot_work_is_refused(layout, cause):
    with pytest.raises(InputError, match=cause):
        check_layout(tiny.model_config("llama"), layout, ranks=12)
