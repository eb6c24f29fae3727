"""Every kernel's work is known."""

import inspect

import pytest

from mpitrain.kernels import Kernels, work
from mpitrain.parallel.tracing import TracingKernels


def test_the_table_has_every_method_of_the_interface_once():
    methods = [name for name, _ in inspect.getmembers(Kernels, inspect.isfunction) if not name.startswith("_")]
    assert sorted([*work.WORK, *work.FUSIONS, *work.BOOKKEEPING]) == methods


def test_a_dry_run_refuses_a_kernel_that_the_table_lacks():
    with pytest.raises(LookupError, match="'foretell' is unknown"):
        TracingKernels().foretell()
