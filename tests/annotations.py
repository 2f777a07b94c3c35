"""Annotation files in their publishers' layouts, for four images."""

import json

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
