import shutil
from pathlib import Path

import pytest

from tests import toys

STORED = Path(__file__).parent / "stored"


@pytest.fixture
def enter(launch, tmp_path, monkeypatch):
    """Makes a copy of what a release stored the working folder, with the toy's sentences beside it."""

    def enter(release):
        shutil.copytree(STORED / release, tmp_path, dirs_exist_ok=True)
        toys.write_sentences(tmp_path)
        monkeypatch.chdir(tmp_path)

    return enter
