"""What the kit's parts need of Python, as setup.cfg states it. Run as a script, it checks this interpreter."""

import configparser
import sys
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = Path(__file__).resolve().parent.parent
EXTRAS = ("test",)


def applicable(lines: Iterable[str], python: str, extras: Iterable[str] = ()) -> Iterator[Requirement]:
    """Those of `lines` that hold for a version of Python, such as "3.12"."""
    versions = {"python_version": python, "python_full_version": f"{python}.0"}
    environments = [versions | {"extra": extra} for extra in ("", *extras)]
    for requirement in map(Requirement, lines):
        if requirement.marker is None or any(map(requirement.marker.evaluate, environments)):
            yield requirement


def declared(python: str) -> list[Requirement]:
    setup = configparser.ConfigParser()
    setup.read(PROJECT / "setup.cfg", "utf-8")
    lists = [setup["options"]["install_requires"], *(setup["options.extras_require"][extra] for extra in EXTRAS)]
    return list(applicable(filter(None, "\n".join(lists).splitlines()), python))


def main() -> None:
    print(f"Python {sys.version.split()[0]} at {sys.executable}")
    unmet = []
    for requirement in declared("{}.{}".format(*sys.version_info)):
        try:
            version = metadata.version(requirement.name)
        except metadata.PackageNotFoundError:
            unmet.append(f"{requirement} is missing")
            continue
        print(requirement.name, version)
        if not requirement.specifier.contains(version, prereleases=True):
            unmet.append(f"{requirement} is needed, not {version}")
    if unmet:
        sys.exit(f"{'; '.join(unmet)}. Take them off the list of the host's packages, and pack again.")


if __name__ == "__main__":
    main()
