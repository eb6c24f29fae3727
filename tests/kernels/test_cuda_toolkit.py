"""Against NVIDIA's own compiler, headers and libraries, which need no GPU."""

import ctypes
import re
from pathlib import Path

import pytest

from mpitrain.kernels import Attention, Segments
from mpitrain.kernels.cuda import check, cublaslt, sources
from mpitrain.kernels.cuda.kernels import DeviceKernels
from tests.kernels.emulator.counting import CountingDevice

pytestmark = pytest.mark.slow

CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")
REPORT = re.compile(r"properties for (\w+)\s.*?(\d+) bytes stack frame", re.DOTALL)
MOST_SPILLED = 128
"""Bytes for a thread. An array that has left the registers shows as far more."""


def library(name):
    pytest.importorskip("cupy", reason="needs the cuda13 or cuda12 extra, but no GPU")
    from cuda.pathfinder import DynamicLibNotFoundError, load_nvidia_dynamic_lib

    try:
        return Path(load_nvidia_dynamic_lib(name).abs_path)
    except DynamicLibNotFoundError:
        pytest.skip(f"needs NVIDIA's lib{name}, from the cuda13 or cuda12 extra")


class Collector(CountingDevice):
    """Notes the sources and kernels that are asked for, and runs nothing."""

    def __init__(self):
        super().__init__()
        self.wanted = {}

    def compile(self, source):
        def find(name):
            self.wanted.setdefault(source, set()).add(name)
            return lambda *arguments: None

        return find


def wanted_sources(precision):
    """The self-check's variants, and in bfloat16 also those of the presets and of unusual models."""
    kernels = DeviceKernels(precision, Collector())
    make = check.RandomArrays(kernels)
    for scenario, *arguments in check.CHECKS.values():
        scenario(kernels, make, *arguments)
    if precision != "bfloat16":
        return kernels.device.wanted
    for width in 7, 512, 768, 4096:
        x, weight, sums = make.values(2, width), make.values(width), make.sums(width)
        kernels.norm_backward(x, sums, sums, x, x, make.sums(2, 2), weight, True, True)
        kernels.residual(x, x, x, weight, None)
    segments, bias = Segments(make.indices([[0, 2, 0, 2]]), make.indices([0, 1]), 64, 64), make.values(32, 1)
    for width, extras in (10, ()), (128, ()), (32, (make.dropout(0.25, 2), bias, make.indices([0]))):
        x = make.values(2, width)
        kernels.attend(x, make.sums(2, 1), x, x, x, segments, Attention(width, 1.0, True, *extras))
    for width in 128, 256:  # Mistral's heads and Gemma's
        x = make.values(2, width)
        kernels.head_norm(x, make.sums(2, 1), x, make.values(width), 1e-6)
        kernels.attend(x, make.sums(2, 1), x, x, x, segments, Attention(width, 1.0, True, window=9))
    return kernels.device.wanted


@pytest.mark.parametrize("precision, architecture", [("bfloat16", "sm_90"), ("float16", "sm_80"), ("float32", "sm_80")])
def test_every_kernel_compiles_and_stays_in_registers(precision, architecture):
    """The two types of 16 bits differ only in a few lines of `hardware.cuh`."""
    library("nvrtc")
    from cupy.cuda import nvrtc

    options, compiled = (*sources.NVRTC_OPTIONS, *CUPY_OPTIONS, f"-arch={architecture}", "--ptxas-options=-v"), set()
    for source, names in wanted_sources(precision).items():
        program = nvrtc.createProgram(sources.read("hardware.cuh") + source, "kernels.cu", (), ())
        try:
            nvrtc.compileProgram(program, options)
        finally:
            print(log := nvrtc.getProgramLog(program))
            nvrtc.destroyProgram(program)
        spilled = {name: int(size) for name, size in REPORT.findall(log)}
        assert "warning" not in log and names <= set(spilled)
        assert max(spilled.values()) <= MOST_SPILLED, source[:200]
        compiled |= set(spilled)
    texts = (path.read_text() for path in Path(sources.__file__).parent.glob("*.cu*"))
    assert compiled == {name for text in texts for name in re.findall(r"^KERNEL\(.*?\) (\w+)\(", text, re.MULTILINE)}


@pytest.fixture(scope="module")
def headers():
    folder = library("cublasLt").parent.parent / "include"
    if not (folder / "cublasLt.h").exists():
        pytest.skip("needs cuBLASLt's headers beside the library")
    import cuda.pathfinder

    runtime = cuda.pathfinder.find_nvidia_header_directory("cudart")
    if not runtime:
        pytest.skip("needs the CUDA runtime's headers, from the cuda13 or cuda12 extra")
    paths = folder / "cublasLt.h", folder / "cublas_api.h", Path(runtime) / "library_types.h"
    return re.sub(r"/\*.*?\*/|//[^\n]*", "", "".join(path.read_text() for path in paths), flags=re.DOTALL)


def test_constants_are_the_headers(headers):
    for name, code in cublaslt.Code.__members__.items():
        assert int(re.search(rf"\b{name}\s*=\s*(\d+)", headers)[1]) == code, name


def test_signatures_are_the_headers(headers):
    """Each parameter is a pointer, or an integer of the right size."""

    def kind_in_c(parameter):
        ctype = parameter.split()[-2]
        if re.search(r"\*|\[|(Handle|Desc|Layout|Preference|Stream)_t", parameter):
            return "pointer"
        return 8 if ctype in ("size_t", "uint64_t", "int64_t") else 4

    for name, signature in cublaslt.SIGNATURES.items():
        parameters = re.search(rf"CUBLASWINAPI\s+cublasLt{name}\((.*?)\);", headers, re.DOTALL)[1].split(",")
        pointers = ctypes.c_void_p, ctypes._Pointer
        kinds = ["pointer" if issubclass(ctype, pointers) else ctypes.sizeof(ctype) for ctype in signature]
        assert kinds == list(map(kind_in_c, parameters)), name
    fields = re.search(r"\{([^{}]*)\}\s*cublasLtMatmulHeuristicResult_t", headers)[1]
    assert re.findall(r"(\w+)(?:\[4\])?;", fields) == [name for name, _ in cublaslt.Heuristic._fields_]
    assert re.search(r"\{\s*uint64_t data\[8\];\s*\}\s*cublasLtMatmulAlgo_t", headers)
