"""Chooses between the two attention sources, which have the same kernels, and launches them."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpitrain.kernels import random
from mpitrain.kernels.cuda.copies import copy
from mpitrain.kernels.cuda.launcher import Launcher, Matrix, blocks, dropout_struct
from mpitrain.kernels.cuda.sums import add_partials
from mpitrain.kernels.interface import Array, Attention, Segments

WIDEST = 128  # on tensor cores, where a warp keeps its rows in registers
PLAIN_WARPS = 4
LONGEST_WINDOW = 1 << 30  # with a position, it still fits an int
FEW_KEYS = 128  # in the mean segment
SHORT = 40  # queries in the mean segment; with fewer, half of a large tile's warps would mostly idle


class AttentionLaunch:
    def __init__(
        self,
        launch: Launcher,
        qkv: tuple[Array, Array, Array],
        others: tuple[Array, ...],
        segments: Segments,
        attention: Attention,
    ) -> None:
        """`others` are the call's other matrices, whose alignment counts too."""
        (q, k, _), width = qkv, attention.head_width
        self.launch, self.segments = launch, segments
        self.rows, self.heads, self.key_heads = len(q), q.shape[1] // width, k.shape[1] // width
        bias, buckets = attention.bias, attention.buckets
        biased = bias is not None and buckets is not None
        self.buckets, reach = (len(bias), len(buckets) // 2) if biased else (0, 0)  # type: ignore[arg-type]
        self.struct = (  # `Attention` in attention.cuh
            *map(Matrix, qkv),
            segments.table,
            segments.positions,
            segments.key_rows,
            buckets,
            bias,
            dropout_struct(attention.dropout),
            self.rows,
            self.heads,
            self.heads // self.key_heads,
            len(segments.table),
            bool(attention.causal),
            min(int(attention.window), LONGEST_WINDOW),
            reach,
            self.buckets,
            float(attention.scale),
        )
        self.settings: dict[str, Any] = {
            "WIDTH": width,
            "DROPOUT": attention.dropout is not None,
            "BIAS": biased,
            "WINDOW": attention.window > 0,
            "POSITION_BITS": random.POSITION_BITS,
        }
        self.query_bytes = 16 if attention.dropout is None else 32  # sizeof(Query)

        vector = launch.vector(width, *qkv, *others)
        self.key_count = len(k if segments.key_rows is None else segments.key_rows)
        short = self.rows <= SHORT * len(segments.table) and self.key_count <= FEW_KEYS * len(segments.table)
        tile = 32 if short else 64
        pitch = blocks(width, 16) * 16 + 8
        shared = 4 * tile * pitch * 2 + 2 * tile * self.query_bytes  # sizeof(Shared)
        bucket_bytes = self.buckets * 2 * tile * 4
        fits = width <= WIDEST and shared + bucket_bytes <= launch.device.shared_bytes
        if q.itemsize == 2 and vector == 8 and fits and segments.most_queries > 1:
            self.source, self.tile, self.threads = "attention_tensor", tile, 2 * tile
            self.tasks_in_block, self.shared, self.bucket_bytes = 1, shared, bucket_bytes
            self.settings |= {"TILE": tile, "INDIRECT": segments.key_rows is not None}
        else:
            self.source, self.tile, self.threads = "attention_plain", 1, 32 * PLAIN_WARPS
            self.tasks_in_block, self.shared, self.bucket_bytes = PLAIN_WARPS, 0, 0
            self.settings |= {"VECTOR": vector}

    def most_tiles(self, rows: int) -> int:
        """A bound that depends on no sequence's length, so that one graph serves many batches."""
        return (rows + len(self.segments.table) * (self.tile - 1)) // self.tile

    def run(self, kernel: str, tiles: Array | None, *arguments: Any, more_shared: int = 0) -> None:
        """Lists the real tiles in `tiles`, and gives each head of each a task. Without, a segment is one tile."""
        of_keys = kernel == "attend_dkv"
        count = len(self.segments.table if tiles is None else tiles)
        if tiles is not None and count:
            self.launch(f"{self.source}.list_tiles", 1, tiles, count, self.tile, of_keys, self.struct, **self.settings)
        self.launch(
            f"{self.source}.{kernel}",
            blocks(count * (self.key_heads if of_keys else self.heads), self.tasks_in_block),
            *arguments,
            self.struct,
            tiles,
            count,
            threads=self.threads,
            shared=self.shared + more_shared,
            **self.settings,
        )

    def forward(self, out: Array, lse: Array) -> None:
        decodes = self.segments.most_queries == 1
        tiles = None if decodes else self.launch.workspace(self.most_tiles(self.rows), 2, dtype=np.int32)
        self.run("attend", tiles, Matrix(out), lse)

    def backward(
        self, dq: Array, dk: Array, dv: Array, dbias: Array | None, dout: Array, out: Array, lse: Array
    ) -> None:
        query_tiles = self.most_tiles(self.rows)
        key_tiles = self.most_tiles(self.key_count)
        width = 0 if dbias is None else self.buckets * self.heads
        partials_from = self.heads * self.rows * self.query_bytes
        tiles_from = partials_from + 4 * query_tiles * width
        space = self.launch.workspace(tiles_from + 8 * max(query_tiles, key_tiles), dtype=np.uint8)
        queries = space[:partials_from]
        tiles = space[tiles_from:].view(np.int32).reshape(-1, 2)
        partials = None
        if query_tiles * width:
            partials = space[partials_from:tiles_from].view(np.float32).reshape(1, query_tiles, width)
            copy(self.launch, partials, None)
        arguments = Matrix(dq), partials, queries, Matrix(dout), Matrix(out), lse
        self.run("attend_dq", tiles[:query_tiles], *arguments, more_shared=self.bucket_bytes)
        self.run("attend_dkv", tiles[:key_tiles], Matrix(dk), Matrix(dv), queries, Matrix(dout))
        if partials is not None:
            add_partials(self.launch, partials, dbias)
