"""One self-contained HTML page. The template escapes everything, so answers and names stay text."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from ...optional import require
from .gallery import Exhibit, address
from .sections import Results, attack_label, gaps, notes, protocol_text, sections, warnings
from .table import SIDE_BY_SIDE, side_by_side, srr_text, tables

_LOWEST_SHOWN = -1  # a tiny clean score can stretch an interval without bound


@dataclass(frozen=True)
class _Axis:
    """SRR, from `left` to 1."""

    left: float

    def position(self, rate: float) -> float:
        return round(100 * (max(rate, self.left) - self.left) / (1 - self.left), 2)

    def clips(self, rate: float) -> bool:
        return rate < self.left


def render_page(results: Results, gallery: Sequence[Exhibit], curves: bytes | None) -> bytes:
    """`curves` is a PNG."""
    found = sections(results)
    rates = [each for section in found for each in (*section.rows, *section.averages)]
    lowest = min(0, *(min([each["srr"] or 0, *(each["interval"] or ())]) for each in rates))
    page = _template().render(
        results=results,
        facts=_facts(results),
        sections=found,
        tables=tables,
        notes=lambda section: [*warnings(section, results), *notes(section)],
        gaps=gaps(results),
        compared=(SIDE_BY_SIDE, side_by_side(results)),
        axis=_Axis(max(lowest, _LOWEST_SHOWN)),
        attack_label=attack_label,
        srr_text=srr_text,
        curves=curves and address("png", curves),
        gallery=gallery,
        settings=json.dumps({key: results[key] for key in ("settings", "versions")}, indent=2, ensure_ascii=False),
    )
    return page.encode(errors="backslashreplace")


@cache
def _template() -> Any:
    jinja2 = require("jinja2", "vlm")
    loader = jinja2.PackageLoader(__package__, ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.get_template("page.html.jinja")


def _facts(results: Results) -> dict[str, str]:
    settings, left_out = results["settings"], results["left_out"]
    stepping = (row for row in results["rows"] if row["steps"] and "attacks" not in row)
    steps = dict.fromkeys(f"{row['label']} {row['steps']}" for row in stepping)
    counts = {
        "guidance images": len(left_out["guidance"]),
        "images that cannot be read": len(left_out["unreadable"]),
        **{f"{task} images not found": len(names) for task, names in left_out["not_found"].items()},
        **{f"{task} rows: {why}": n for task, causes in left_out["rows"].items() for why, n in causes.items()},
    }
    return {
        "Attacked model": ", ".join(dict.fromkeys(row["attacked"] for row in results["rows"])),
        "Protocol": protocol_text(settings),
        "Steps": ", ".join(steps) or "none",
        "Seed": str(settings["seed"]),
        "Precision": settings["precision"],
        "Left out": ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count) or "nothing",
    }
