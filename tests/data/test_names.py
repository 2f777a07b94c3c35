import pytest

from paattack_plugin.data.names import match_names
from paattack_plugin.evaluation.tasks import Pope

FOLDER = [
    "a.png",
    "b.PNG",
    "caf\u00e9.png",
    "sub/c.png",
    "sub/d.v2.png",
    "val/COCO_val2014_000000000294.jpg",
    "007.jpg",
]


def pope(*images):
    return Pope([{"image": image, "text": "Q?", "label": "yes"} for image in images])


@pytest.mark.parametrize(
    ("key", "place"),
    [
        ("A.PNG", 0),
        ("./a", 0),
        ("b.png", 1),
        ("CAFE\u0301.png", 2),
        ("sub\\c.png", 3),
        ("C:\\photos\\Sub\\c.png", 3),
        ("c.png", 3),
        ("sub/d.v2", 4),
        (294, 5),
        ("294", 5),
        ("000000000294", 5),
        (7, 6),
    ],
)
def test_spellings_of_one_name(key, place):
    assert match_names([key], FOLDER) == {key: FOLDER[place]}


def test_images_that_are_not_found_are_listed_once():
    task = pope("a.png", "other/c.png", "a.jpg", 295, 295)
    assert (list(task.match(FOLDER)), task.missing(FOLDER)) == (["a.png"], ["other/c.png", "a.jpg", "295"])


def test_the_closest_spelling_wins():
    names = ["a.png", "A.png", "x/a.png", "7.png", "007.png"]
    expected = {"A.png": "A.png", "root/x/a": "x/a.png", "007": "007.png"}
    assert match_names(expected, names) == expected


@pytest.mark.parametrize(
    ("keys", "names", "message"),
    [
        (["a"], ["a.png", "a.jpg"], "could be a.png or a.jpg"),
        (["a.Png"], ["a.png", "A.png"], "could be a.png or A.png"),
        ([7], ["7.png", "x/007.png"], "could be 7.png or x/007.png"),
        (["1.jpg", "cats/1.jpg", "dogs/1.jpg"], ["1.jpg"], "cats/1.jpg and dogs/1.jpg"),
    ],
)
def test_ambiguity_is_an_error(keys, names, message):
    with pytest.raises(ValueError, match=message):
        pope(*keys).match(names)
