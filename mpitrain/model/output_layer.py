"""The projection onto the vocabulary. Logits are the largest array of a step, so it makes them a chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Annotated, NamedTuple

from mpitrain.kernels import Float
from mpitrain.model.parameters import ZEROS, Parameter, round_up
from mpitrain.model.spec import ModelSpec
from mpitrain.model.token_table import TableRows, TokenTable, tokens_of, vocabulary_tiles
from mpitrain.model.workspace import Workspace

FEWEST_ROWS, AMPLE_ROWS = 128, 512
"""With fewer rows in a chunk, reading the table would cost more than multiplying by it; with more, next to nothing."""
Hidden = Annotated[Float, "rows width"]
LogitBuffer = Annotated[Float, "chunk_rows vocab/(tp*tiles)"]


class LogitChunk(NamedTuple):
    """Some rows' logits for one tile of the vocabulary."""

    rows: slice
    logits: LogitBuffer
    tile: int
    first_token: int
    table: list[TableRows]


class OutputLayer:
    def __init__(self, spec: ModelSpec, table: TokenTable) -> None:
        config = spec.config
        self.config = config
        self.table = table
        self.tiles = table.tiles
        bias = Parameter("head.bias", "table", (config.vocab_size,), ZEROS, axis=0)
        self.biases = vocabulary_tiles(spec, bias, len(self.tiles)) if config.head_bias else ()
        self.buckets = table.buckets + self.biases
        self.widest = self.tiles[0].parameters[0].largest_size // config.width
        self.is_whole = len(self.tiles) * spec.tensor.parts == 1
        """Whether a chunk has all of a row's logits."""

    def buffer(self, work: Workspace, rows: int, multiple: int = 1) -> LogitBuffer:
        """Memory for one of several near-equal chunks. To get ample rows, it may grow as large as the table."""
        kernels = work.kernels
        most_rows = max(FEWEST_ROWS, min(AMPLE_ROWS, self.config.width), kernels.head_elements // self.widest)
        chunks = max(1, -(-rows // most_rows))
        chunk_rows = max(1, -(-rows // chunks))
        return work.scratch.take(round_up(chunk_rows, multiple), kernels.row_stride(self.widest))

    def chunks(self, work: Workspace, hidden: Hidden, tile: int, buffer: LogitBuffer) -> Iterator[LogitChunk]:
        """One tile's logits. Every tensor rank cuts the rows at the same places."""
        kernels = work.kernels
        bias_bucket = self.biases[tile : tile + 1]
        with self.table.terms(work.weights, self.tiles[tile]) as table, work.weights(*bias_bucket) as bias:
            whole, *added = table
            width = len(whole.values)
            stride = min(kernels.row_stride(width), buffer.shape[1])
            # Even without rows there is a chunk, so that all ranks gather a teacher's tiles at the same points.
            for start in range(0, len(hidden) or 1, len(buffer)):
                rows = slice(start, min(start + len(buffer), len(hidden)))
                logits = buffer.reshape(-1)[: (rows.stop - start) * stride].reshape(-1, stride)[:, :width]
                kernels.matmul(logits, hidden[rows], whole.values.T, bias.get("table"))
                for term in added:
                    kernels.matmul(logits[:, term.columns], hidden[rows], term.values.T, add=True)
                yield LogitChunk(rows, logits, tile, tokens_of(self.tiles[tile]).start, table)

    def backward(self, work: Workspace, dhidden: Hidden, hidden: Hidden, buffer: LogitBuffer) -> Iterator[LogitChunk]:
        """Yields every chunk for the caller to replace by its gradient, and passes that on."""
        kernels = work.kernels
        for index, tile in enumerate(self.tiles):
            bias_bucket = self.biases[index : index + 1]
            with self.table.terms(work.gradients, tile) as dtable, work.gradients(*bias_bucket) as dbias:
                for chunk in self.chunks(work, hidden, index, buffer):
                    yield chunk
                    rows, dlogits = chunk.rows, chunk.logits
                    for number, term in enumerate(chunk.table):
                        kernels.matmul(dhidden[rows], dlogits[:, term.columns], term.values, add=index + number > 0)
                    for term in dtable:
                        kernels.matmul(term.values, dlogits[:, term.columns].T, hidden[rows], add=True)
                    if dbias:
                        kernels.sum_rows(dbias["table"], dlogits)
