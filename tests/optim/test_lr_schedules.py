import shutil

import numpy as np
import pytest

from mpitrain.config import TrainConfig
from mpitrain.optim.lr_schedules import learning_rate
from tests import tiny


def rates(config):
    return [learning_rate(config, step) for step in range(1, config.steps + 1)]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"decay": "linear"}, [4, 8, 8, 7, 6, 5, 4, 3, 2, 1]),
        ({"decay": "linear", "final_lr": 4, "steps": 6}, [4, 8, 8, 7, 6, 5]),
        ({"decay": "wsd", "cooldown": 0.4}, [4, 8, 8, 8, 8, 8, 8, 6, 4, 2]),
        ({"decay": "wsd", "cooldown": 1.0}, [4, 8, 8, 7, 6, 5, 4, 3, 2, 1]),
        ({"decay": "wsd", "cooldown": 0.01}, [4, *[8] * 9]),
        ({"decay": "wsd", "steps": 2}, [4, 8]),
    ],
    ids=str,
)
def test_linear_decays(settings, expected):
    assert rates(TrainConfig(**{"lr": 8, "warmup": 2, "steps": 10} | settings)) == pytest.approx(expected)


def test_a_cool_down_branches_from_a_checkpoint_of_the_constant_part(solo, corpora, tmp_path):
    def train(name, steps):
        settings = {"decay": "wsd", "warmup": 1, "cooldown": 0.5, "save_every": 1, "keep": 0}
        return tiny.train(solo, corpora, tmp_path / name, "gpt2", steps=steps, **settings)

    (tmp_path / "branch/checkpoints").mkdir(parents=True)
    shutil.copy(train("long", 6) / "checkpoints/step-00000002.h5", tmp_path / "branch/checkpoints")
    branch, short = train("branch", 4), train("short", 4)
    assert tiny.curve(branch)[:, 2].tolist() == [0.01, 0.005]
    np.testing.assert_array_equal(tiny.tensors(branch), tiny.tensors(short))
