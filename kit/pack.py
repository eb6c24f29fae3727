"""Packs what a GPU host with no network lacks: this project, wheels, a CUDA-aware Open MPI, and two corpora.

Run it on x86-64 Linux, with a network and one of micromamba, mamba or conda. `docs/gpu.md` describes the kit.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from email import message_from_bytes
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from kit.parts import CORPUS_FILES
from kit.requirements import PROJECT, applicable, declared

MOST_BYTES = 50 << 20
PLATFORMS = ["manylinux2014_x86_64", "manylinux1_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(5, 29))]
OPEN_MPI = "openmpi=5.0.*"
"""conda-forge builds it CUDA-aware, which Debian and PyPI do not."""
MPI_PROGRAMS = ["bin/mpiexec", "bin/mpirun", "bin/prte", "bin/prted", "bin/prterun", "bin/ompi_info"]
MPI_LIBRARIES = ["lib/libmpi.so.40", "lib/openmpi/*.so", "lib/pmix/*.so"]
MPI_TEXTS = ["share/openmpi/**/*", "share/pmix/**/*", "share/prte/**/*"]
HOST_LIBRARIES = ("libstdc++", "libgcc_s")
"""A process can hold only one of each, and Python's other packages load the host's."""
START_SCRIPT = """#!/bin/sh
kit=$(cd "$(dirname "$0")" && pwd)
PYTHONPATH="$kit/project${PYTHONPATH:+:$PYTHONPATH}" exec "${PYTHON:-python3}" -P -m kit.run --kit "$kit" "$@"
"""


def output_of(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command[:4]))} ... failed with status {done.returncode}\n{done.stdout}")
    return done.stdout


def package_names(listing: Path) -> set[str]:
    """From a name a line, with or without its version."""
    return set(map(canonicalize_name, re.findall(r"^\w[\w.-]*", listing.read_text("utf-8"), re.MULTILINE)))


def download_wheel(requirement: Requirement, python: str, folder: Path) -> list[str]:
    """Returns the wheel's own requirements."""
    target = ["--python-version", python, *(f"--platform={platform}" for platform in PLATFORMS)]
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
    with tempfile.TemporaryDirectory() as fresh:
        output_of(*pip, *target, "--dest", fresh, f"{requirement.name}{requirement.specifier}")
        (wheel,) = Path(fresh).iterdir()
        shutil.copy(wheel, folder)
        with zipfile.ZipFile(wheel) as archive:
            (name,) = (name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
            return message_from_bytes(archive.read(name)).get_all("Requires-Dist", [])


def fetch_missing(
    wanted: list[Requirement], present: set[str], python: str, fetch: Callable[[Requirement], list[str]]
) -> None:
    """Fetches what is not present, and what that needs in turn. A present package has its own needs met."""
    needs: dict[str, list[str]] = {}
    seen: set[Requirement] = set()
    queue = list(wanted)
    while queue:
        requirement = queue.pop(0)
        name = canonicalize_name(requirement.name)
        if name in present or requirement in seen:
            continue
        seen.add(requirement)
        if name not in needs:
            needs[name] = fetch(requirement)
        queue += applicable(needs[name], python, requirement.extras)


def pack_wheels(folder: Path, python: str, host_packages: Path) -> None:
    folder.mkdir()
    present = package_names(host_packages) - {"mpi4py"}
    fetch_missing(declared(python), present, python, lambda requirement: download_wheel(requirement, python, folder))


def pack_open_mpi(conda: str, archive: Path) -> None:
    """The files keep their places, since they find each other by relative paths."""
    with tempfile.TemporaryDirectory() as temporary:
        prefix = Path(temporary).resolve() / "mpi"
        channel = ["--override-channels", "--channel", "conda-forge"]
        output_of(conda, "create", "--quiet", "--yes", "--prefix", prefix, *channel, OPEN_MPI)

        def matches(patterns: list[str]) -> set[Path]:
            return {path for pattern in patterns for path in prefix.glob(pattern) if path.is_file()}

        code = matches(MPI_PROGRAMS + MPI_LIBRARIES)
        linked = re.findall(rf"(\S+) => {re.escape(str(prefix))}/", output_of("ldd", *code))
        code |= {prefix / "lib" / name for name in linked if not name.startswith(HOST_LIBRARIES)}
        with tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as packed:
            for path in sorted(code | matches(MPI_TEXTS)):
                packed.add(path, path.relative_to(prefix.parent))


def pack_corpora(data: Path, archive: Path) -> None:
    with tarfile.open(archive, "w:gz", compresslevel=6, dereference=True) as packed:
        for name in CORPUS_FILES:
            packed.add(data / name, f"data/{name}")


def pack_project(folder: Path) -> None:
    """The working tree as it is, with changes that are not committed."""
    listing = output_of("git", "-C", PROJECT, "ls-files", "-z", "--cached", "--others", "--exclude-standard")
    for name in listing.split("\0"):
        if (PROJECT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(PROJECT / name, folder / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder that holds multi30k-tok/ and wmt/")
    parser.add_argument("--out", type=Path, default=PROJECT / "build" / "gpu-kit")
    parser.add_argument("--python", default="3.12", help="the host's version (default 3.12)")
    parser.add_argument("--host-packages", type=Path, default=PROJECT / "kit" / "host-packages.txt", metavar="FILE")
    args = parser.parse_args()
    if missing := [name for name in CORPUS_FILES if not (args.data / name).is_file()]:
        parser.error(f"the data folder, {args.data.resolve()}, lacks {', '.join(missing)}")
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if conda is None:
        parser.error("a CUDA-aware Open MPI comes from conda-forge: install micromamba, mamba or conda")
    if args.out.exists() and any(args.out.iterdir()) and not (args.out / "python-version").exists():
        parser.error(f"{args.out} holds something other than a kit; choose another --out")

    with tempfile.TemporaryDirectory() as temporary:
        kit = Path(temporary) / "kit"
        pack_project(kit / "project")
        pack_wheels(kit / "wheels", args.python, args.host_packages)
        pack_open_mpi(conda, kit / "mpi.tar.gz")
        pack_corpora(args.data, kit / "data.tar.gz")
        (kit / "python-version").write_text(args.python)
        (kit / "run").write_text(START_SCRIPT)
        (kit / "run").chmod(0o755)
        shutil.rmtree(args.out, ignore_errors=True)
        args.out.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(kit, args.out)
    size = sum(path.stat().st_size for path in args.out.rglob("*") if path.is_file())
    print(f"{args.out}: {size / 2**20:.1f} MiB. Copy the folder to the GPU host, and start its `run` there.")
    if size > MOST_BYTES:
        sys.exit(f"That is over the kit's limit of {MOST_BYTES >> 20} MiB.")


if __name__ == "__main__":
    main()
