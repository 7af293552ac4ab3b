"""The Parquet schemas, and how rows are added to a file."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from perfmapd.errors import PerfmapdError
from perfmapd.export.output import replacing
from perfmapd.export.profile import Array


def _schema(**columns: pa.DataType) -> pa.Schema:
    return pa.schema(list(columns.items()))


# Spark and Trino have no unsigned integers, and Spark reads no nanosecond timestamps.
_TEXT, _INT, _LONG, _TIME = pa.string(), pa.int32(), pa.int64(), pa.timestamp("us", "UTC")
_TEXTS = pa.list_(pa.field("element", _TEXT))
SAMPLES = _schema(
    time=_TIME, time_ns=_LONG, boot_id=_TEXT, pid=_INT, tid=_INT, cpu=_INT, comm=_TEXT,
    process=_TEXT, cgroup=_TEXT, unit=_TEXT, container_id=_TEXT, event=_TEXT, period=_LONG,
    ip=_LONG, address=_LONG, symbol=_TEXT, path=_TEXT, stack_id=_LONG, kind=_TEXT, label=_TEXT,
    state=_TEXT,
)  # fmt: skip
STACKS = _schema(
    stack_id=_LONG, boot_id=_TEXT, symbols=_TEXTS, paths=_TEXTS, kinds=_TEXTS, labels=_TEXTS
)
FRAME_FIELDS = ("symbol", "path", "kind", "label")  # in the order of their lists in STACKS
LIFETIMES = _schema(
    since=_TIME, until=_TIME, since_ns=_LONG, until_ns=_LONG, boot_id=_TEXT, pid=_INT, comm=_TEXT,
    start=_LONG, end=_LONG, perms=_TEXT, offset=_LONG, device=_TEXT, inode=_LONG, path=_TEXT,
    ended=pa.bool_(), exact=pa.bool_(),
)  # fmt: skip
_ALL_DIFFERENT = ("time", "time_ns", "stack_id")
_OPTIONAL = ("kind", "label", "state", "kinds", "labels")  # a file of an earlier release has none


def _conformed(table: pa.Table, schema: pa.Schema) -> pa.Table:
    for field in schema:
        if field.name in _OPTIONAL and field.name not in table.column_names:
            table = table.append_column(field, pa.nulls(len(table)).cast(field.type))
    return table.cast(schema)


def read(path: Path, schema: pa.Schema) -> Iterator[pa.Table]:
    """Yields a file's rows, a group at a time."""
    try:
        with pq.ParquetFile(path) as file:
            for group in range(file.num_row_groups):
                yield _conformed(file.read_row_group(group, use_threads=False), schema)
    except (pa.ArrowException, ValueError, OSError) as error:
        raise PerfmapdError(
            f"{path} cannot be added to: {error}\nRemove it, and export that hour again."
        ) from None


def _is_absent(keys: Array, known: Array) -> Array:
    """Says which keys are not among the sorted `known`. Searching in order spares the cache."""
    order, found = np.argsort(keys), np.empty(len(keys), bool)
    rising = keys[order]
    found[order] = np.searchsorted(known, rising) == np.searchsorted(known, rising, "right")
    return found


def merge(
    path: Path,
    schema: pa.Schema,
    new: Iterable[pa.Table],
    keys_of: Callable[[pa.Table], Array] | None = None,
) -> bool:
    """Rewrites a file with new rows, and says whether any old row stayed.

    Given `keys_of`, an old row stays unless a new one has its key.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    keys, has_kept = [np.zeros(0, np.int64)], False
    repetitive = [name for name in schema.names if name not in _ALL_DIFFERENT]
    repetitive += (f"{field}s.list.element" for field in FRAME_FIELDS)
    with (
        replacing(path) as file,
        pq.ParquetWriter(
            file,
            schema,
            compression="zstd",
            use_dictionary=repetitive,
            write_statistics=schema.names,
        ) as writer,
    ):
        for table in filter(len, new):
            writer.write_table(table)
            if keys_of:
                keys.append(keys_of(table).view(np.int64))
        if keys_of and path.exists():
            known = np.sort(np.concatenate(keys))
            for table in read(path, schema):
                is_kept = _is_absent(keys_of(table).view(np.int64), known)
                if is_kept.any():
                    writer.write_table(table.filter(is_kept))
                    has_kept = True
    return has_kept
