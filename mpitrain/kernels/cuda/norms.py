"""Launches the norms: over whole rows (`norm.cu`), and over each head (`head_norm.cu`)."""

from typing import Any

from mpitrain.kernels.cuda.launcher import THREADS, Launcher, Matrix, blocks
from mpitrain.kernels.cuda.sums import RESIDENT, add_partials
from mpitrain.kernels.interface import Array, Kernels


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def row_macros(width: int, vector: int) -> dict[str, Any]:
    """A warp takes a row while that leaves it registers; a block takes a wider one."""
    vectors = width // vector
    row_threads = 32 if vectors <= 96 else min(512, power_of_two(blocks(vectors, 2)))
    threads = 128 if row_threads == 32 else row_threads
    chunks = blocks(vectors, row_threads)
    resident = max(1, (512 if chunks <= 2 else 384) // threads)
    return {"VECTOR": vector, "ROW_THREADS": row_threads, "THREADS": threads, "CHUNKS": chunks, "RESIDENT": resident}


def head_macros(launch: Launcher, weight: Array, *matrices: Array) -> dict[str, Any]:
    width = len(weight)
    vector = launch.vector(width, weight, *matrices)
    return {"WIDTH": width, "VECTOR": vector, "HEAD_THREADS": min(32, power_of_two(width // vector))}


class NormKernels(Kernels):
    launch: Launcher

    def norm(
        self, out: Array, stats: Array, x: Array, weight: Array, bias: Array | None, epsilon: float, center: bool
    ) -> None:
        rows, width = x.shape
        macros = row_macros(width, self.launch.vector(width, out, x, weight, bias))
        threads = macros["THREADS"]
        grid = blocks(rows * macros["ROW_THREADS"], threads)
        self.launch(
            "norm.norm_forward",
            grid,
            out,
            stats,
            x,
            weight,
            bias,
            rows,
            width,
            float(epsilon),
            center,
            threads=threads,
            **macros,
        )

    def norm_backward(
        self,
        dx: Array,
        dweight: Array | None,
        dbias: Array | None,
        dy: Array,
        x: Array,
        stats: Array,
        weight: Array,
        center: bool,
        add: bool,
    ) -> None:
        rows, width = x.shape
        if not rows:
            return
        macros = row_macros(width, self.launch.vector(width, dx, dy, x, weight))
        threads = macros["THREADS"]
        grid = min(
            blocks(rows * macros["ROW_THREADS"], threads), macros["RESIDENT"] * self.launch.device.multiprocessors
        )
        partials = self.launch.workspace(2, grid, width)
        self.launch(
            "norm.norm_backward",
            grid,
            dx,
            partials,
            dy,
            x,
            stats,
            weight,
            rows,
            width,
            center,
            add,
            threads=threads,
            **macros,
        )
        if dweight is not None:
            add_partials(self.launch, partials, dweight, dbias)
        elif dbias is not None:
            add_partials(self.launch, partials[1:], dbias)

    def head_norm(self, out: Array, inverse_rms: Array, x: Array, weight: Array, epsilon: float) -> None:
        rows, heads = inverse_rms.shape
        macros = head_macros(self.launch, weight, out, x)
        grid = blocks(rows * heads * macros["HEAD_THREADS"], THREADS)
        self.launch(
            "head_norm.head_norm",
            grid,
            Matrix(out),
            inverse_rms,
            Matrix(x),
            weight,
            rows,
            heads,
            float(epsilon),
            **macros,
        )

    def head_norm_backward(
        self, dx: Array, dweight: Array | None, dy: Array, x: Array, inverse_rms: Array, weight: Array
    ) -> None:
        rows, heads = inverse_rms.shape
        if not rows * heads:
            return
        macros = head_macros(self.launch, weight, dx, dy, x)
        grid = min(
            blocks(rows * heads * macros["HEAD_THREADS"], THREADS), RESIDENT * self.launch.device.multiprocessors
        )
        partials = None if dweight is None else self.launch.workspace(1, grid, len(weight))
        self.launch(
            "head_norm.head_norm_backward",
            grid,
            Matrix(dx),
            partials,
            Matrix(dy),
            Matrix(x),
            inverse_rms,
            weight,
            rows,
            heads,
            **macros,
        )
        if dweight is not None:
            add_partials(self.launch, partials, dweight)
