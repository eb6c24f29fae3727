"""Parquet and Arrow files, through pyarrow, a batch of rows at a time."""

import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

from mpitrain.data.formats import limits
from mpitrain.data.formats.base import ObjectFormat, Record, are_clean
from mpitrain.data.formats.files import InputFile
from mpitrain.data.tally import Tally
from mpitrain.errors import InputError

BATCH_ROWS = 1024
BATCH_BYTES = 1 << 20


def _restorer(kind: Any) -> Callable[[Any], Any]:
    """Turns a value of this type back into the JSON that it was written from.

    A struct has every key that any record has, as null where this one lacks it.
    """
    from pyarrow import types

    def restored(value: Any) -> Any:
        if value is None:
            return None
        if fields:
            return {key: fields[key](inner) for key, inner in value.items() if inner is not None}
        if is_map:
            return {key: items(inner) for key, inner in value}
        if isinstance(value, list):
            return list(map(items, value))
        return json.loads(value) if is_json else value

    fields = {field.name: _restorer(field.type) for field in kind} if types.is_struct(kind) else {}
    is_map = types.is_map(kind)
    is_json = getattr(kind, "extension_name", None) == "arrow.json"
    item_type = kind.item_type if is_map else getattr(kind, "value_type", None)
    items = restored if item_type is None else _restorer(item_type)
    return restored


class ArrowTable(ObjectFormat):
    unit = "record"
    key_word = "column"

    def read(self, file: InputFile, tally: Tally) -> Iterator[Record]:
        if not file.in_place:
            raise InputError(
                f"{file.name} is Parquet or Arrow, which is not read in order: save it, unpacked, as a file"
            )
        try:
            import pyarrow
        except ImportError:
            raise InputError(f"{file.name} is Parquet or Arrow, which needs: pip install 'mpitrain[parquet]'") from None
        number = 1
        try:
            with pyarrow.OSFile(file.path.encode(errors="surrogateescape")) as stream:
                opening = stream.read_at(4, 0)
                stream.seek(0)
                self.title = self.description = "Parquet" if opening == b"PAR1" else "Arrow"
                batches = self._parquet(stream) if opening == b"PAR1" else self._arrow(stream, opening)
                for batch in batches:
                    yield from self._records(batch, number, tally)
                    number += batch.num_rows
        except MemoryError:
            problem = f"it does not fit in memory. No record may pass the limit of {self.wanted.limit >> 20} MiB."
            raise self.refuse(number, problem) from None
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            problem = f"damaged or cut short ({str(error)[:200]!r}). Fetch it again."
            raise self.refuse(number, problem) from None

    def _choose_columns(self, schema: Any) -> list[str]:
        """Those to be read. It also notes the wanted parts, and the keys that hold them."""
        import pyarrow

        def stand_ins(fields: Any) -> dict[str, Any]:
            return {field.name: {} if pyarrow.types.is_struct(field.type) else None for field in fields}

        self._parts, outer = self.choose(schema.names, 1, stand_ins(schema))
        self._keys = outer
        self._nested = not self._parts
        if self._nested:
            inner = dict.fromkeys(stand_ins(schema.field(outer[0]).type))
            self._parts, self._keys = self.choose(list(inner), 1, inner)
        return outer

    def _parquet(self, stream: Any) -> Iterator[Any]:
        from pyarrow import parquet

        # Without these options, pyarrow loads a whole row group, which may be the whole file.
        file = parquet.ParquetFile(stream, buffer_size=BATCH_BYTES, pre_buffer=False)
        names = self._choose_columns(file.schema_arrow)
        first = 1
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            chunks = [group.column(at) for at in range(group.num_columns)]
            sizes = [one.total_uncompressed_size for one in chunks if one.path_in_schema.split(".")[0] in names]
            row_bytes = max(sizes, default=0) // max(group.num_rows, 1)
            if row_bytes > 4 * self.wanted.limit:  # The limit counts characters, of up to 4 bytes.
                raise limits.too_long(f"{self.name}, a record from {first} on", self.wanted.limit)
            rows = max(1, min(BATCH_ROWS, BATCH_BYTES // max(row_bytes, 1)))
            yield from file.iter_batches(rows, row_groups=[index], columns=names, use_threads=False)
            first += group.num_rows

    def _arrow(self, stream: Any, opening: bytes) -> Iterator[Any]:
        from pyarrow import ipc

        options = ipc.IpcReadOptions(use_threads=False)
        if opening == b"ARRO":
            reader = ipc.open_file(stream, options=options)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = ipc.open_stream(stream, options=options)
        names = self._choose_columns(reader.schema)
        for batch in batches:
            chosen = batch.select(names)
            yield from (chosen.slice(start, BATCH_ROWS) for start in range(0, chosen.num_rows, BATCH_ROWS))

    def _records(self, batch: Any, first: int, tally: Tally) -> Iterator[Record]:
        if self._nested:
            columns = dict(zip((field.name for field in batch[0].type), batch[0].flatten(), strict=True))
        else:
            columns = batch
        values = [columns[key].to_pylist() for key in self._keys]
        if self.wanted.converses:
            restorers = [_restorer(columns[key].type) for key in self._keys]
            values = [list(map(restore, column)) for restore, column in zip(restorers, values, strict=True)]
        rows = map(list, zip(*values, strict=True))
        if (self.wanted.sentences or self.wanted.role == "text") and all(
            are_clean(column, self.wanted.limit) for column in values
        ):
            return rows
        return map(self.record, itertools.repeat(self._parts), rows, itertools.count(first), itertools.repeat(tally))
