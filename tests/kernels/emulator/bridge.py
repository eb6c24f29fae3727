"""Points CuPy's calls to CUDA at a card's methods of the same names.

CuPy's compiled modules reach the runtime and the driver through capsules, which they read once, as they load. The
capsules get C functions, since a callback of ctypes could not raise an error. What a card lacks fails for want of a
driver.
"""

import ctypes
import itertools
import re
import sys

from tests.kernels.emulator.compiler import build

FORMATS = {"int": "i", "unsigned int": "I", "intptr_t": "n", "size_t": "k", "PyObject *": "O"}
PRELUDE = """
#include <stddef.h>
#include <stdint.h>
extern "C" {
struct PyObject;
PyObject *PyObject_CallFunction(PyObject*, const char*, ...), *Py_BuildValue(const char*, ...);
long PyLong_AsLong(PyObject*);
void Py_DecRef(PyObject*);
int Py_IsInitialized();
}
static long number(PyObject* result, long failure) {
  const long value = result ? PyLong_AsLong(result) : failure;
  Py_DecRef(result);
  return value;
}
"""
RESULTS = {"PyObject *": "{}", "int": "number({}, -1)", "intptr_t": "number({}, 0)"}


def python_api(name, *types):
    return ctypes.PYFUNCTYPE(*types)((name, ctypes.pythonapi))


def forwarder(name, capsule):
    """Its source. Destructors call some of these after Python has ended."""
    declared = python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)(capsule).decode()
    result, listed = re.fullmatch(r"(.+?) ?\((.*)\)", declared).groups()
    types = list(itertools.takewhile(FORMATS.__contains__, listed.split(", ")))
    parameters = ", ".join(f"{kind} a{place}" for place, kind in enumerate(types))
    codes = "".join(map(FORMATS.get, types))
    call = f'PyObject_CallFunction(to_{name}, "({codes})"{"".join(f", a{place}" for place in range(len(types)))})'
    answer = RESULTS[result].format(f'Py_IsInitialized() ? {call} : Py_BuildValue("i", 0)')
    return f'extern "C" {{ PyObject* to_{name}; {result} from_{name}({parameters}) {{ return {answer}; }} }}\n'


def redirect_cupy(card):
    assert "cupy" not in sys.modules, "CuPy has already found the real runtime"
    from cupy_backends.cuda.api import driver, runtime

    owners = {name: module for module in (driver, runtime) for name in module.__pyx_capi__ if hasattr(card, name)}
    capsules = {name: owners[name].__pyx_capi__[name] for name in sorted(owners)}
    library = ctypes.PyDLL(build(PRELUDE + "".join(itertools.starmap(forwarder, capsules.items()))))
    point = python_api("PyCapsule_SetPointer", ctypes.c_int, ctypes.py_object, ctypes.c_void_p)
    for name, capsule in capsules.items():
        setattr(owners[name], name, method := getattr(card, name))
        python_api("Py_IncRef", None, ctypes.py_object)(method)
        ctypes.py_object.in_dll(library, f"to_{name}").value = method
        point(capsule, ctypes.cast(library[f"from_{name}"], ctypes.c_void_p))
    # CuPy's pools count the cards once, while the product asks from Python, and only some tests want it to find one.
    runtime.getDeviceCount = lambda: int(card.present)
