"""Compiles every kernel into one object file, and prints their signatures and that file."""

import importlib
import json
import pkgutil
import re
import sys
from typing import Any

import llvmlite.binding as llvm

from mpitrain.kernels.cpu import native
from mpitrain.kernels.cpu.native import threads
from mpitrain.kernels.cpu.native.entry import Kernel
from mpitrain.kernels.cpu.native.simd import FOREIGN, TARGET


def traps(library: llvm.ModuleRef) -> llvm.ModuleRef:
    """Stands in for Numba's runtime, which its error paths name. No kernel raises or allocates."""
    wanted = [symbol.name for symbol in library.functions if symbol.is_declaration]
    body = "() noreturn cold {\n call void @llvm.trap()\n unreachable\n}\n"
    source = "".join(f"define void @{name}{body}" for name in wanted if re.match("numba_|NRT_|PyErr_", name))
    module = llvm.parse_assembly("declare void @llvm.trap()\n" + source)
    module.triple, module.data_layout = library.triple, library.data_layout
    return module


def link(entries: dict[str, Any]) -> llvm.ModuleRef:
    """One module that exports each entry, a Numba C callback, under its name and nothing else."""
    machine, library = TARGET.machine(), llvm.parse_assembly("")
    library.triple, library.data_layout = TARGET.triple, str(machine.target_data)
    for name, entry in entries.items():
        module = llvm.parse_assembly(entry.inspect_llvm().replace(f"@{FOREIGN}", "@"))
        module.triple, module.data_layout = library.triple, library.data_layout
        module.get_function(entry.native_name).name = f"mpitrain_{name}"
        library.link_in(module)
    library.link_in(traps(library))
    for symbol in (*library.functions, *library.global_variables):
        if not symbol.is_declaration and not symbol.name.startswith(("mpitrain_", "llvm.")):
            symbol.linkage = "internal"
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # done by hand
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(library, passes)
    return library


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(native.__path__) if module.name != "__main__"]
    modules = [importlib.import_module(f"{native.__name__}.{name}") for name in names]
    kernels = {name: x for module in modules for name, x in vars(module).items() if isinstance(x, Kernel)}
    entries = {name: kernel.entry() for name, kernel in kernels.items()}
    library = link(entries | {name: getattr(threads, name) for name in ("launch", "launch_each", "serve")})
    header = json.dumps({name: kernel.signature() for name, kernel in kernels.items()})
    sys.stdout.buffer.write(f"mpitrain kernels\n{header}\n".encode() + TARGET.machine().emit_object(library))


if __name__ == "__main__":
    main()
