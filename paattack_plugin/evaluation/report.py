"""One self-contained HTML page. The template escapes everything, so answers and names stay text."""

import base64
import io
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ..images import open_image
from ..optional import require
from .table import Results, attack_label, srr_text, tables

GALLERY_IMAGES = 12
_PREVIEW_EDGE = 320


def render_report(
    results: Results,
    transcript: Sequence[dict[str, Any]],
    image_sets: Sequence[tuple[str, float, Callable[[str], Path]]],
) -> bytes:
    jinja2 = require("jinja2", "vlm")
    environment = jinja2.Environment(loader=jinja2.PackageLoader(__package__, "."), autoescape=True)
    shown = sorted({line["image"] for line in transcript})[:GALLERY_IMAGES]
    answers: dict[str, dict[tuple[str, str, str], dict[str, str]]] = {image: {} for image in shown}
    for line in transcript:
        if line["image"] in answers:
            question = (line["victim"], line["prompt"], max(line["references"], key=line["references"].count))
            answers[line["image"]].setdefault(question, {})[attack_label(line)] = line["answer"]
    columns = {attack_label({"attack": name, "eps": eps}): path for name, eps, path in image_sets}
    rates = [*results["rows"], *({**average, "task": "average"} for average in results["averages"])]
    lowest = min(0, *(min([row["srr"] or 0, *(row["interval"] or ())]) for row in rates))
    left = max(lowest, -1)  # a tiny clean score can stretch an interval without bound
    page = environment.get_template("report.html.jinja").render(
        results=results,
        tables=tables(results),
        rates=rates,
        position=lambda rate: round(100 * (max(rate, left) - left) / (1 - left), 2),
        attack_label=attack_label,
        srr_text=srr_text,
        columns=columns,
        gallery=answers,
        preview=lambda column, image: _preview(columns[column](image)),
        settings=json.dumps({key: results[key] for key in ("settings", "versions")}, indent=2, ensure_ascii=False),
    )
    return page.encode(errors="backslashreplace")


def _preview(path: Path) -> str:
    image, buffer = open_image(path), io.BytesIO()
    image.thumbnail((_PREVIEW_EDGE, _PREVIEW_EDGE))
    image.save(buffer, "JPEG", quality=88)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()
