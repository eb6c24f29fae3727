"""Cluster files. A calibration and a description written by hand are the same TOML; docs/planner.md lists its keys."""

import dataclasses
from pathlib import Path

import tomli_w

from mpitrain.config.toml import from_table, read_toml
from mpitrain.cost.cluster import Cluster
from mpitrain.errors import InputError

FORMAT = 1
BUILT_IN = Path(__file__).parent / "clusters"


def read_cluster(name: str | Path) -> Cluster:
    """From a file, or one of the built-in descriptions by its name."""
    built_in = {path.stem: path for path in sorted(BUILT_IN.glob("*.toml"))}
    path = Path(name) if Path(name).is_file() else built_in.get(str(name).lower(), Path(name))
    if not path.exists():
        raise InputError(f"there is no cluster file {name}; the built-in clusters are {', '.join(built_in)}")
    table = read_toml(path, "the cluster")
    version = table.pop("format", FORMAT)
    if version != FORMAT:
        raise InputError(
            f"{name} has format {version!r}, and this mpitrain reads {FORMAT}; upgrade, or calibrate again"
        )
    try:
        return from_table(Cluster, table)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None


def to_toml(cluster: Cluster) -> str:
    known = {key: value for key, value in dataclasses.asdict(cluster).items() if value is not None}
    return tomli_w.dumps({"format": FORMAT} | known)
