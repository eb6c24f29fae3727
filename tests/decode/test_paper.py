"""The commands of docs/translation.md, on a toy."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from mpitrain.data.synthetic import generate
from tests import tiny
from tests.launch import ENVIRONMENT, ROOT

TOY = """
[model]
encoder_layers = 1
decoder_layers = 1
width = 64
ffn_width = 64

[train]
steps = 150
batch_tokens = 512
lr = 0.01
warmup = 20
dropout = 0
eval_every = 75
best_by = "mean_bleu"
"""


@pytest.mark.slow
@pytest.mark.usefixtures("launch")
def test_the_page_runs_from_corpus_to_table(tmp_path):
    pairs = generate(900, seed=2)
    for name, some in {"val": pairs[:10], "test": pairs[10:30], "mono": pairs[30:130], "train": pairs[130:]}.items():
        tiny.write_pairs(tmp_path, name, some)
    (tmp_path / "mono.en").unlink()
    (tmp_path / "paper.toml").write_text(TOY)
    script = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/translation.md").read_text("utf-8"), re.DOTALL))
    environment = ENVIRONMENT | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=280
    )
    assert done.returncode == 0, done.stderr
    assert re.search(r"^\| ensemble \| \d+\.\d \| \d+\.\d \| \d\.\d+ \|$", done.stdout, re.MULTILINE)
    assert len(tiny.records(tmp_path / "baseline", "valid")[-1]["valid"]) == 2
    assert len(json.loads((tmp_path / "ensemble.json").read_text())["step"]) == 2

    # The model obeys its tags.
    english, german = ((tmp_path / name).read_text("utf-8").lower().split() for name in ("mono.en", "ensemble.de"))
    assert english.count("the") > 10 * english.count("der") and german.count("der") > 10 * german.count("the")
