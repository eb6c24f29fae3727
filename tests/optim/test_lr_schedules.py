from dataclasses import replace

import pytest

from mpitrain.config import TrainConfig
from mpitrain.optim.lr_schedules import learning_rate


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


def test_a_cool_down_can_branch_from_the_constant_part():
    long = TrainConfig(decay="wsd", warmup=10, steps=1000, cooldown=0.2)
    branch = replace(long, steps=125)
    assert rates(branch)[:100] == rates(long)[:100]
    assert rates(branch)[-1] == pytest.approx(long.lr / 25)
