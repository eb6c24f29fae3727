"""What an expert does for PyTorch on a CPU, and so what every peer here gets."""

import ctypes.util
import os
import sys

from mpitrain.kernels.cpu.target import Target


def tcmalloc():
    """The system's allocator returns large tensors' pages after every use, which can halve PyTorch's speed."""
    return ctypes.util.find_library("tcmalloc_minimal") or sys.exit(
        "the peers need tcmalloc: install Debian's libtcmalloc-minimal4, or gperftools"
    )


def restart_with_tcmalloc():
    """For a script whose peers run in its own process."""
    if os.environ.get("LD_PRELOAD") != tcmalloc():
        os.execve(sys.executable, sys.orig_argv, os.environ | {"LD_PRELOAD": tcmalloc()})


def add_precision(parser):
    features = Target.host().features.split(",")
    parser.add_argument(
        "--precision",
        choices=["float32", "bfloat16"],
        default="bfloat16" if {"+avx512bf16", "+amx-bf16"} & set(features) else "float32",
        help="for both sides; here the default is %(default)s",
    )
