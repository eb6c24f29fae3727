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

    def tiles(self, rows: int) -> int:
        """A segment's tasks for each head: enough for twice the mean segment, and they loop over a longer one.

        So a launch does not depend on the longest sentence, and one graph serves more batches.
        """
        return blocks(2 * blocks(rows, max(1, len(self.segments.table))), self.tile)

    def query_tiles(self) -> int:
        return 1 if self.segments.most_queries == 1 else self.tiles(self.rows)

    def run(self, kernel: str, heads: int, tiles: int, *arguments: Any, more_shared: int = 0) -> None:
        self.launch(
            f"{self.source}.{kernel}",
            blocks(len(self.segments.table) * tiles * heads, self.tasks_in_block),
            *arguments,
            self.struct,
            tiles,
            threads=self.threads,
            shared=self.shared + more_shared,
            **self.settings,
        )

    def forward(self, out: Array, lse: Array) -> None:
        self.run("attend", self.heads, self.query_tiles(), Matrix(out), lse)

    def backward(
        self, dq: Array, dk: Array, dv: Array, dbias: Array | None, dout: Array, out: Array, lse: Array
    ) -> None:
        tiles = self.query_tiles()
        key_tiles = self.tiles(self.key_count)
        parts = 0 if dbias is None else len(self.segments.table) * tiles
        split, width = self.heads * self.rows * self.query_bytes, self.buckets * self.heads
        space = self.launch.workspace(split + parts * width * 4, dtype=np.uint8)
        queries, partials = space[:split], None
        if parts * width:
            partials = space[split:].view(np.float32).reshape(1, parts, width)
            copy(self.launch, partials, None)
        self.run(
            "attend_dq",
            self.heads,
            tiles,
            Matrix(dq),
            partials,
            queries,
            Matrix(dout),
            Matrix(out),
            lse,
            more_shared=self.bucket_bytes,
        )
        self.run("attend_dkv", self.key_heads, key_tiles, Matrix(dk), Matrix(dv), queries, Matrix(dout))
        if partials is not None:
            add_partials(self.launch, partials, dbias)
