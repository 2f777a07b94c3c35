"""One self-contained HTML page. The template escapes everything, so answers and names stay text."""

import base64
import io
import json
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..images import open_image
from ..optional import require
from .table import Results, Row, attack_label, notes, protocol_text, sections, srr_text, tables

GALLERY_IMAGES = 12
_PREVIEW_EDGE = 320
_LOWEST_SHOWN = -1  # a tiny clean score can stretch an interval without bound


@dataclass(frozen=True)
class _Axis:
    """SRR, from `left` to 1."""

    left: float

    def position(self, rate: float) -> float:
        return round(100 * (max(rate, self.left) - self.left) / (1 - self.left), 2)

    def clips(self, rate: float) -> bool:
        return rate < self.left


def render_report(
    results: Results, transcript: Sequence[Row], files: Mapping[str, Callable[[str], Path]], curves: bytes | None
) -> bytes:
    """`files` finds an image by the label of its attack. `curves` is a PNG."""
    jinja2 = require("jinja2", "vlm")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    found = sections(results)
    rates = [each for section in found for each in (*section.rows, *section.averages)]
    lowest = min(0, *(min([each["srr"] or 0, *(each["interval"] or ())]) for each in rates))
    page = environment.get_template("report.html.jinja").render(
        results=results,
        facts=_facts(results),
        sections=found,
        tables=tables,
        notes=notes,
        axis=_Axis(max(lowest, _LOWEST_SHOWN)),
        attack_label=attack_label,
        srr_text=srr_text,
        curves=curves and _address("png", curves),
        gallery=_gallery(transcript),
        commonest=lambda references: max(references, key=references.count, default=""),
        preview=lambda column, image: _preview(files[column](image)),
        settings=json.dumps({key: results[key] for key in ("settings", "versions")}, indent=2, ensure_ascii=False),
    )
    return page.encode(errors="backslashreplace")


def _facts(results: Results) -> dict[str, str]:
    settings, left_out = results["settings"], results["left_out"]
    stepping = (row for row in results["rows"] if row["steps"] and "attacks" not in row)
    steps = dict.fromkeys(f"{row['attack']} {row['steps']}" for row in stepping)
    counts = {
        "guidance images": len(left_out["guidance"]),
        "images that cannot be read": len(left_out["unreadable"]),
        **{f"{task} images not found": len(names) for task, names in left_out["not_found"].items()},
    }
    return {
        "Attacked model": settings["model"],
        "Protocol": protocol_text(results),
        "Steps": ", ".join(steps) or "none",
        "Seed": str(settings["seed"]),
        "Precision": settings["precision"],
        "Left out": ", ".join(f"{kind}: {count}" for kind, count in counts.items() if count) or "nothing",
    }


def _gallery(transcript: Sequence[Row]) -> dict[str, tuple[list[str], list[dict[str, Row]]]]:
    """For each of the first images: its columns, and for each question, the lines by column."""
    shown = sorted({line["image"] for line in transcript})[:GALLERY_IMAGES]
    questions: dict[str, dict[str, dict[str, Row]]] = {image: defaultdict(dict) for image in shown}
    for line in transcript:
        if line["image"] in questions:
            question = json.dumps([line[key] for key in ("victim", "task", "prompt", "references")])
            questions[line["image"]][question][attack_label(line)] = line
    return {
        image: (list(dict.fromkeys(column for lines in asked.values() for column in lines)), list(asked.values()))
        for image, asked in questions.items()
    }


def _preview(path: Path) -> str:
    image, buffer = open_image(path), io.BytesIO()
    image.thumbnail((_PREVIEW_EDGE, _PREVIEW_EDGE))
    image.save(buffer, "JPEG", quality=88)
    return _address("jpeg", buffer.getvalue())


def _address(kind: str, content: bytes) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
