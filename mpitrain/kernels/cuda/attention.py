"""Chooses between the two attention sources, which have the same kernels, and launches them."""

from __future__ import annotations

from typing import Any

import numpy as np

from mpitrain.kernels import random
from mpitrain.kernels.cuda.copies import copy
from mpitrain.kernels.cuda.launcher import Launcher, Matrix, blocks, dropout_struct
from mpitrain.kernels.cuda.sums import add_partials
from mpitrain.kernels.interface import Array, Attention, Segments

WIDE, WIDEST = 128, 256  # on tensor cores; see tiles.cuh
QUERIES, KEYS, SPANS = range(3)  # `Side` in attention.cuh
SPAN = 64  # keys, which take a warp two rounds; so no block has over twice the work of another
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
        self.parts = 2 if width > WIDE else 1
        pitch = blocks(width, 16 * self.parts) * 16 * self.parts + 8
        shared_row = (self.parts + 1) * 2 * pitch * 2 + 2 * self.query_bytes  # sizeof(Shared) / TILE
        bucket_row = self.buckets * 2 * 4
        most_rows = launch.device.shared_bytes // (shared_row + bucket_row)
        tile = 32 if short or most_rows < 64 else 64
        if q.itemsize == 2 and vector == 8 and width <= WIDEST and tile <= most_rows and segments.most_queries > 1:
            self.source, self.tile, self.threads = "attention_tensor", tile, 2 * tile
            self.tasks_in_block, self.shared, self.bucket_bytes = 1, tile * shared_row, tile * bucket_row
            self.settings |= {"TILE": tile, "INDIRECT": segments.key_rows is not None}
        else:
            self.source, self.tile, self.threads = "attention_plain", 1, 32 * PLAIN_WARPS
            self.tasks_in_block, self.parts, self.shared, self.bucket_bytes = PLAIN_WARPS, 1, 0, 0
            self.settings |= {"VECTOR": vector}

    def most_tiles(self, rows: int, tile: int) -> int:
        """A bound that depends on no sequence's length, so that one graph serves many batches."""
        return (rows + len(self.segments.table) * (tile - 1)) // tile

    def list_tiles(self, tiles: Array, tile: int, side: int) -> Array:
        if len(tiles):
            self.launch(f"{self.source}.list_tiles", 1, tiles, len(tiles), tile, side, self.struct, **self.settings)
        return tiles

    def run(self, kernel: str, tiles: Array | None, *arguments: Any, more_shared: int = 0) -> None:
        """Gives each head of each of the listed `tiles` a task. Without a list, a segment is one tile."""
        count = len(self.segments.table if tiles is None else tiles)
        tasks = count * (self.key_heads if kernel == "attend_dkv" else self.heads)
        self.launch(
            f"{self.source}.{kernel}",
            (blocks(tasks, self.tasks_in_block), self.parts),
            *arguments,
            self.struct,
            tiles,
            count,
            threads=self.threads,
            shared=self.shared + more_shared,
            **self.settings,
        )

    def forward(self, out: Array, lse: Array) -> None:
        if self.segments.most_queries != 1:
            tiles = self.launch.workspace(self.most_tiles(self.rows, self.tile), 2, dtype=np.int32)
            self.run("attend", self.list_tiles(tiles, self.tile, QUERIES), Matrix(out), lse)
        elif self.segments.most_keys <= SPAN:
            self.run("attend", None, Matrix(out), lse)
        else:
            self.forward_by_spans(out, lse)

    def forward_by_spans(self, out: Array, lse: Array) -> None:
        count = len(self.segments.table) * blocks(self.segments.most_keys, SPAN)
        if self.segments.key_rows is not None:
            count = min(count, self.key_count // SPAN + len(self.segments.table))
        partial = 32 * blocks(self.settings["WIDTH"], 32) + 2  # PARTIAL
        space = self.launch.workspace(count * (2 + self.heads * partial))
        tiles = self.list_tiles(space[: 2 * count].view(np.int32).reshape(-1, 2), SPAN, SPANS)
        self.run("attend_span", tiles, space[2 * count :], SPAN)
        self.run("join_spans", tiles, Matrix(out), lse, space[2 * count :], SPAN)

    def backward(
        self, dq: Array, dk: Array, dv: Array, dbias: Array | None, dout: Array, out: Array, lse: Array
    ) -> None:
        query_tiles = self.most_tiles(self.rows, self.tile)
        key_tiles = self.most_tiles(self.key_count, self.tile)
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
        listed = self.list_tiles(tiles[:query_tiles], self.tile, QUERIES)
        self.run("attend_dq", listed, *arguments, more_shared=self.bucket_bytes)
        listed = self.list_tiles(tiles[:key_tiles], self.tile, KEYS)
        self.run("attend_dkv", listed, Matrix(dk), Matrix(dv), queries, Matrix(dout))
        if partials is not None:
            add_partials(self.launch, partials, dbias)
