"""Peak memory while a task reads a parquet file and writes out a few of its pictures, against the file's size.

python examples/benchmarks/parquet_memory.py --gigabytes 0.2 2
"""

import argparse
import io
import multiprocessing
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
from PIL import Image

from paattack_plugin.evaluation.tasks import Pope


def write_file(path, gigabytes, group_rows):
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (480, 640, 3), dtype=np.uint8)).save(buffer, "JPEG")
    photo = buffer.getvalue()
    # Bytes after a JPEG's end make it another picture to the hash, and readers ignore them.
    rows = [
        {"image": {"bytes": photo + str(number).encode(), "path": None}, "question": "Is it?", "answer": "yes"}
        for number in range(round(gigabytes * 1e9 / len(photo)))
    ]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, path, row_group_size=group_rows or len(rows), compression="none")


def sample(path, limit):
    """The number of pictures, and the process's peak in MB before and after."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    task = Pope(path)
    names = sorted(task.match([]))
    task.pictures.write(names[:limit], path.parent / "pictures")
    task.digests()
    return len(names), before / 1024, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, nargs="+", default=[0.2, 2])
    parser.add_argument("--limit", type=int, default=20)
    arguments = parser.parse_args()
    print("| file | pictures | rows a group | peak before reading | peak |\n| --- | --- | --- | --- | --- |")
    for group_rows in (100, None):  # as Hugging Face writes them, and as pandas does
        for gigabytes in arguments.gigabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder) / "questions.parquet"
                in_new_process(write_file, path, gigabytes, group_rows)
                count, before, peak = in_new_process(sample, path, arguments.limit)
                size = path.stat().st_size / 1e9
                print(f"| {size:.1f} GB | {count:,} | {group_rows or 'all'} | {before:.0f} MB | {peak:.0f} MB |")


if __name__ == "__main__":
    main()
