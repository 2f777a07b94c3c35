"""results.csv: a line for each victim, attack, budget, task and split."""

import csv
import io
from collections.abc import Iterator
from typing import Any

from .sections import Results, Row, levels, sections

_FIRST_COLUMNS = ("victim", "attack", "eps", "eps_levels", "task", "split", "metric", "clean", "adversarial", "srr")
_NESTED = ("interval", "score_interval", "splits", "signs")


def render_csv(results: Results) -> bytes:
    lines = list(_lines(results))
    columns = dict.fromkeys([*_FIRST_COLUMNS, "srr_low", "srr_high", *(name for line in lines for name in line)])
    buffer = io.StringIO()
    writer = csv.DictWriter(buffer, columns)
    writer.writeheader()
    writer.writerows({name: _cell(value) for name, value in line.items()} for line in lines)
    text = buffer.getvalue()
    # Excel reads UTF-8 only after a byte order mark, which other readers are better off without.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="backslashreplace")


def _lines(results: Results) -> Iterator[Row]:
    for section in sections(results):
        for average in section.averages:
            label = {key: average[key] for key in ("victim", "attack", "eps", "label", "attacked", "defence", "threat")}
            label |= {"eps_levels": levels(average), "sample": section.sample}
            for row in filter(None, (section.row(average, task) for task in section.tasks)):
                yield label | _flat(row)
                for name, split in row["splits"].items():
                    yield (
                        label | {"split": name} | {key: row[key] for key in ("task", "metric", "threat")} | _flat(split)
                    )
            yield label | {"task": "average"} | _flat(average)
    yield from ({"missing": sentence} for sentence in results["missing"]["figures"])


def _flat(row: Row) -> Row:
    flat = {name: value for name, value in row.items() if name not in _NESTED} | {"checks": list(row.get("signs", ()))}
    for name, key in {"srr": "interval", "adversarial": "score_interval"}.items():
        flat[f"{name}_low"], flat[f"{name}_high"] = row.get(key) or (None, None)
    return flat


def _cell(value: Any) -> Any:
    """A spreadsheet would run "=1+1" and make a date of "1-2"; after an apostrophe, both stay text."""
    if isinstance(value, list):
        value = "; ".join(value)
    return f"'{value}" if isinstance(value, str) and value and not value[0].isalpha() else value
