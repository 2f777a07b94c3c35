"""Parquet files, read a few rows at a time."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ..optional import require
from .rows import Row, column_key

_BATCH_ROWS = 16
_BUFFER_BYTES = 2**20


def parquet_rows(path: Path, wanted: Collection[int] | None = None) -> Iterator[Row]:
    """Row groups that hold none of the `wanted` rows are not read."""
    with _opened(path) as file:
        end = 0
        for group in range(file.num_row_groups):
            start, end = end, end + file.metadata.row_group(group).num_rows
            if wanted is None or any(number in wanted for number in range(start, end)):
                batches = file.iter_batches(_BATCH_ROWS, row_groups=[group], use_threads=False)
                for number, entry in enumerate((entry for batch in batches for entry in batch.to_pylist()), start):
                    yield Row.of(entry, number, f"row {number + 1}")


def parquet_class_names(path: Path) -> dict[str, tuple[str, ...]]:
    """By column: what its whole numbers stand for, as Hugging Face records it."""
    with _opened(path) as file:
        described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    return {column_key(name): tuple(each["names"]) for name, each in features.items() if "names" in each}


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    arrow, parquet = require("pyarrow", "vlm"), require("pyarrow.parquet", "vlm")
    try:
        # Unbuffered, it would hold a whole row group, and many writers make one group of the whole file.
        with parquet.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError) as error:
        raise ValueError(f"{path} is a damaged parquet file, or its download did not finish ({error}).") from error
