"""Annotation files in their publishers' layouts, for four images."""

import base64
import csv
import io
import json

import numpy as np
from PIL import Image

NAMES = [f"COCO_val2014_{number:012}.jpg" for number in (11, 12, 13, 14)]
CAPTIONS = ["a dog on grass", "a red cat", "two dogs run far", "some empty street"]


def write(path, content):
    text = (
        "".join(json.dumps(row) + "\n" for row in content) if path.suffix == ".jsonl" else json.dumps(content, indent=1)
    )
    path.write_text(text)
    return path


def captions(folder):
    images = [{"id": 11 + index, "file_name": name} for index, name in enumerate([*NAMES, "absent.jpg"])]
    texts = [{"image_id": 11 + index, "caption": text} for index, text in enumerate([*CAPTIONS, "no photo"])]
    return [write(folder / "captions.json", {"images": images, "annotations": texts})]


def vqa(folder):
    questions = [{"image_id": 11 + index, "question_id": index, "question": "What animal?"} for index in range(4)]
    answers = [{"question_id": index, "answers": [{"answer": "dog"}] * 10} for index in range(4)]
    return [write(folder / "q.json", {"questions": questions}), write(folder / "a.json", {"annotations": answers})]


def pope(folder):
    kinds = {"dog": "yes", "car": "no"}
    rows = [{"image": name, "text": f"Is there a {kind}?", "label": kinds[kind]} for name in NAMES for kind in kinds]
    return [write(folder / "pope.jsonl", rows)]


def choices(folder):
    rows = [{"image": name, "question": "Which?\nA. cat\nB. dog", "answer": "B"} for name in NAMES]
    return [write(folder / "choices.jsonl", rows)]


def classes(folder):
    return [
        write(folder / "classes.jsonl", [{"image": name, "label": "dog" if "2." in name else "cat"} for name in NAMES])
    ]


def detection(folder, name="boxes.json"):
    """Each 200 x 100 image has a dog on its left half, and the first has a cat too."""
    images = [{"id": index, "file_name": each, "width": 200, "height": 100} for index, each in enumerate(NAMES)]
    boxes = [{"image_id": index, "category_id": 7, "bbox": [0, 0, 100, 100]} for index in range(4)]
    boxes.append({"image_id": 0, "category_id": 9, "bbox": [120, 10, 60, 50]})
    categories = [{"id": 7, "name": "dog"}, {"id": 9, "name": "cat"}]
    return [write(folder / name, {"images": images, "annotations": boxes, "categories": categories})]


FORMS = ("parquet", "tsv", "csv", "json", "jsonl")


def save(path, rows):
    """Rows in the form that the suffix names. Bytes become a Hugging Face image, or base64."""
    if path.suffix == ".parquet":
        import pyarrow
        import pyarrow.parquet

        rows = [{k: {"bytes": v, "path": None} if isinstance(v, bytes) else v for k, v in row.items()} for row in rows]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, row_group_size=2)
        return path
    rows = [{k: base64.b64encode(v).decode() if isinstance(v, bytes) else v for k, v in row.items()} for row in rows]
    if path.suffix in (".json", ".jsonl"):
        return write(path, rows)
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writeheader()
        writer.writerows(rows)
    return path


def picture(seed, side=8):
    """A PNG file's bytes."""
    buffer = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (side, side, 3), dtype=np.uint8)).save(buffer, "PNG")
    return buffer.getvalue()
