"""Machine code for all kernels, loaded into this process.

Numba runs in a process of its own, and only on a cold cache: a rank pays neither its start-up nor its memory.
"""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Self

import llvmlite
import llvmlite.binding as llvm

from mpitrain.errors import MpitrainError
from mpitrain.kernels.cpu import cache
from mpitrain.kernels.cpu.target import TARGET_VARIABLE, Target

FOLDER = Path(__file__).parent


class Library:
    def __init__(self, target: Target, content: bytes) -> None:
        header, _, code = content.partition(b"\n")
        self.signatures: dict[str, list[str]] = json.loads(header)
        """The types of each kernel's arguments."""
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
        self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self.engine.finalize_object()

    @classmethod
    def load(cls, target: Target) -> Self:
        """Compiles the kernels, if no process has."""
        return cls(target, cache.cached(file_name(target), lambda: compile_kernels(target)))

    def address(self, name: str) -> int:
        return self.engine.get_function_address(f"mpitrain_{name}")


def file_name(target: Target) -> str:
    return f"kernels-{fingerprint(target)}.bin"


def fingerprint(target: Target, folder: Path = FOLDER) -> str:
    """It covers all that the machine code depends on, and stands for the version of the cache's format."""
    sources = [folder.parent / "random.py", folder.parent / "fixed_point.py", folder / "target.py"]
    sources += sorted(folder.glob("native/*.py"))
    digest = hashlib.sha256(repr((target, llvmlite.__version__, object.__basicsize__)).encode())
    for source in sources:
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def compile_kernels(target: Target) -> bytes:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    environment |= {
        TARGET_VARIABLE: json.dumps(target),
        "PYTHONPATH": os.pathsep.join([str(FOLDER.parents[2]), *filter(None, sys.path)]),
        "NUMBA_OPT": "0",  # the whole library is optimized once, at the end
        "OPENBLAS_NUM_THREADS": "1",
    }
    command = [sys.executable, "-P", "-m", "mpitrain.kernels.cpu.native"]
    done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    if done.returncode:
        raise MpitrainError(
            f"compiling the CPU kernels failed with status {done.returncode} (--precision float64 runs, "
            f"slowly, without them):\n{done.stderr.decode(errors='replace')[-4000:]}"
        )
    return done.stdout.rpartition(b"mpitrain kernels\n")[2]  # start-up hooks may print before this line
