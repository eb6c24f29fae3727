"""Runs the commands of a page of the guide as they are printed, in a folder that holds toys under the page's names."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import tomli_w

from tests import toys
from tests.launch import ENVIRONMENT, ROOT
from tests.slurm.cluster import running_cluster

GUIDE = ROOT / "docs/guide"
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SECONDS = 280
SHRUNK = {
    "model": {"decoder_layers": 1, "width": 32, "heads": 4, "ffn_width": 32},
    "train": {"steps": 150, "batch_tokens": 256, "warmup": 10, "dropout": 0.0, "attention_dropout": 0.0},
}


def script_of(page, after_each=""):
    """All of a page's blocks, as one script for bash."""
    blocks = BLOCK.findall((GUIDE / page).read_text("utf-8"))
    forms = {"sh": "{}", "python": "python - <<'END'\n{}END\n"}
    return "".join(forms[language].format(code) + f"{after_each}\n" for language, code in blocks)


def shrink_recipes(script, folder):
    """Each recipe that the script names is written as that of a tiny model."""
    for name in set(re.findall(r"jobs/[\w-]+\.toml", script)):
        recipe = tomllib.loads((ROOT / name).read_text())
        for table, settings in SHRUNK.items():
            recipe[table] |= settings
        if "mup_base_width" in recipe["model"]:
            recipe["model"] |= {"mup_base_width": 16, "head_width": 8, "context": 64}
        if recipe["train"].get("preset") == "tiny":
            # The toy is all about word order, which one layer learns soonest from absolute positions.
            recipe["model"] |= {"encoder_layers": 1, "positions": "sinusoidal", "scale_embeddings": False}
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(tomli_w.dumps(recipe))


def write_pairs(folder):
    toys.write_sentences(folder)
    for language in toys.WORDS:
        (folder / f"valid.{language}").rename(folder / f"val.{language}")


def run_page(page, folder):
    """Gives what the page prints."""
    script = script_of(page)
    shrink_recipes(script, folder)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", script],
        cwd=folder,
        env=ENVIRONMENT | {"PATH": path, "HF_HUB_OFFLINE": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=SECONDS,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def run_page_on_slurm(page, folder):
    """Lets each block's jobs finish before the next block. All must succeed."""
    script = script_of(page, after_each="while [[ -n $(squeue --noheader) ]]; do sleep 0.5; done")
    shrink_recipes(script, folder)
    with running_cluster() as slurm:
        done = slurm.run("bash", "-euo", "pipefail", "-c", script, cwd=folder, status=None, timeout=SECONDS)
        states = slurm.run("squeue", "--noheader", "--states=all", "--format=%T").stdout.split()
    logs = "".join(log.read_text()[-2000:] for log in sorted(folder.glob("*.log")))
    assert (done.returncode, set(states)) == (0, {"COMPLETED"}), logs + done.stderr
    return done.stdout
