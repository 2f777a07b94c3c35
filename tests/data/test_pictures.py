import base64
import io
import tracemalloc

import pytest
from PIL import Image

from paattack_plugin.evaluation.tasks import Pope
from tests.annotations import FORMS, picture, save


def rows_of(*images):
    return [{"index": index, "image": image, "question": "Q?", "answer": "yes"} for index, image in enumerate(images)]


@pytest.mark.parametrize("form", [*FORMS, "list", "iterator"])
def test_a_repeated_picture_is_one_image_and_only_those_asked_for_are_written(form, tmp_path):
    large = picture(3, side=256)  # past the csv module's default limit for a cell
    rows = rows_of(picture(1), picture(2), picture(1), picture(4), large)
    task = Pope(save(tmp_path / f"file.{form}", rows) if form in FORMS else rows if form == "list" else iter(rows))
    matched = task.match([])
    assert list(map(len, matched.values())) == [2, 1, 1, 1]
    assert not task.needs_images and not task.missing([])
    names = list(matched)
    assert names == list(Pope(rows).match([]))
    task.pictures.write([names[3], names[1], "not ours.png"], tmp_path / "out")
    assert {file.name: file.read_bytes() for file in (tmp_path / "out").iterdir()} == {
        names[1]: picture(2),
        names[3]: large,
    }


def test_a_name_inside_a_file_never_chooses_where_we_write(tmp_path):
    task = Pope(save(tmp_path / "file.parquet", rows_of({"bytes": picture(1), "path": "../beside.png"})))
    task.pictures.write(task.pictures, tmp_path / "out")
    (name,) = task.match([])
    assert {path.relative_to(tmp_path).as_posix() for path in tmp_path.rglob("*.*")} == {"file.parquet", f"out/{name}"}
    assert "beside" not in name


def test_vlmevalkit_rows_point_to_the_row_that_holds_the_picture(tmp_path):
    task = Pope(save(tmp_path / "file.tsv", rows_of("2", picture(1), picture(2), "1")))
    first, second, third, fourth = (question.image for question in task.questions)
    assert (first, fourth) == (third, second) and not task.needs_images


def test_names_are_not_taken_for_pictures():
    name = "folder/" * 12 + "abcd"  # valid base64
    for image in (name, {"bytes": None, "path": name}, [name]):
        task = Pope(rows_of(image))
        assert task.needs_images and list(task.match(["abcd.png"])) == ["abcd.png"]
    with pytest.raises(ValueError, match="holds no pictures"):
        task.match([])


def test_pillow_images_and_data_addresses(tmp_path):
    opened = Image.open(io.BytesIO(picture(1)))
    task = Pope(rows_of(opened, opened.copy(), "data:image/png;base64," + base64.encodebytes(picture(2)).decode()))
    task.pictures.write(task.pictures, tmp_path)
    first, second = (tmp_path / name for name in task.match([]))
    assert Image.open(first).tobytes() == opened.tobytes() and second.read_bytes() == picture(2)


@pytest.mark.parametrize("form", FORMS)
def test_rows_with_no_picture_or_several_are_counted_and_left_out(form, tmp_path):
    pairs = [(picture(1), None), (None, None), (picture(1), picture(2)), (None, picture(3)), (picture(2), picture(2))]
    rows = [{"image_1": one, "image_2": other, "question": "Q?", "answer": "yes"} for one, other in pairs]
    task = Pope(save(tmp_path / f"file.{form}", rows))
    assert task.left_out == {"no picture": 1, "several pictures": 1}
    task.pictures.write(task.pictures, tmp_path)
    assert [(tmp_path / each.image).read_bytes() for each in task.questions] == list(map(picture, (1, 3, 2)))


def test_other_ways_to_hold_no_picture_or_several():
    first, *others = rows_of("a.png", ["a.png", "b.png"], "['a.png', 'b.png']", [], {"bytes": None, "path": None})
    others += [{**first, "image 2": "b.png"}, {"question": "Q?", "answer": "no"}]
    assert Pope([first, *others]).left_out == {"several pictures": 3, "no picture": 3}
    with pytest.raises(ValueError, match="every row has several pictures"):
        Pope(others[:1])


def test_a_file_that_changes_is_noticed(tmp_path):
    task = Pope(save(tmp_path / "file.tsv", rows_of(picture(1))))
    save(tmp_path / "file.tsv", rows_of(picture(2)))
    with pytest.raises(ValueError, match="changed"):
        task.pictures.write(task.pictures, tmp_path)


@pytest.mark.parametrize("form", ["parquet", "tsv", "jsonl"])
def test_pictures_are_not_kept_in_memory(form, tmp_path):
    file = save(tmp_path / f"file.{form}", rows_of(*(picture(seed, side=96) for seed in range(200))))
    tracemalloc.start()
    try:
        assert len(Pope(file).pictures) == 200
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < file.stat().st_size / 4
