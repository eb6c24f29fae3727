import contextlib
import functools
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest

import mpitrain
from tests.commands import StopAt, run
from tests.lives.kinds import KINDS, QUICK, Kind
from tests.lives.tasks import EXACT

TRAINING = {
    "train.steps": 150,
    "train.batch_tokens": 128,
    "train.lr": 0.008,
    "train.warmup": 15,
    "train.decay": "linear",
    "train.dropout": 0.0,
    "train.eval_every": 75,
    "train.save_every": 0,
}
LAST_STEPS = 4


@dataclass(frozen=True)
class Life:
    kind: Kind
    folder: Path
    """Where it was trained, on corpora that were given by relative paths."""
    corpora: list[Path]
    steps: int

    @property
    def run(self):
        return self.folder / "run"

    @property
    def exported(self):
        return self.folder / "exported"

    @property
    def stopped(self):
        """A copy of the run, from `LAST_STEPS` before its end."""
        return self.folder / "stopped"


def live(kind, folder, base, teacher=None):
    corpora = []
    steps = TRAINING["train.steps"]
    if kind.anneal:
        start = {"branch": base, "anneal": kind.anneal, "settings": kind.settings}
    else:
        start = {"init": base, "teacher": teacher, "settings": TRAINING | kind.settings}
    with contextlib.chdir(folder):
        for number, task in enumerate(kind.tasks):
            vocabulary = corpora[0] if corpora else base or teacher
            files = task.write(f"task{number}")
            corpora.append(mpitrain.prepare(f"task{number}.h5", vocab=vocabulary, **files, **task.options))
        mpitrain.train(out="run", data=corpora, precision="float64", callbacks=[StopAt(steps - LAST_STEPS)], **start)
        shutil.copytree("run", "stopped")
        run("train", "--out", "run", *EXACT)
        run("export", "run", "--out", "exported")
    return Life(kind, folder, [folder / corpus for corpus in corpora], steps)


@pytest.fixture(scope="session")
def life_of(launch, tmp_path_factory):
    """Trains a kind of run, once."""

    @functools.cache
    def life_of(name):
        kind, folder = KINDS[name], tmp_path_factory.mktemp(name)
        if isinstance(kind.base, str):
            other, model = kind.base.split("/")
            return live(kind, folder, life_of(other).folder / model)
        return live(kind, folder, kind.base and kind.base(folder / "base"), kind.teacher and life_of(kind.teacher).run)

    return life_of


@pytest.fixture(
    scope="session",
    params=[pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in KINDS],
)
def life(life_of, request):
    return life_of(request.param)
