import json

import open_clip
import pytest
import timm
import torch
import torch.nn.functional as F
import transformers as hf

from paattack_plugin import Encoder
from paattack_plugin.cli import main
from paattack_plugin.evaluation.tasks import Question
from paattack_plugin.evaluation.tasks.class_words import class_words
from paattack_plugin.evaluation.victims import ClassifierVictim, ZeroShotVictim, make_victim
from paattack_plugin.evaluation.victims.class_names import match_classes, outputs_of
from tests import tiny, tiny_vlms

PHOTOS = tiny.images(6, (50, 70))
IMAGES = [tiny.pillow(photo) for photo in PHOTOS]
CLASSES = ("cat", "dog", "grass", "red", "two")
TEXT = {**tiny_vlms.TEXT, "max_position_embeddings": 12}


def timm_case(model):
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model) | {"input_size": (3, 32, 32)})
    model.pretrained_cfg |= {"label_names": list(CLASSES), "input_size": (3, 32, 32)}
    return model, None, lambda: model(torch.stack([transform(image) for image in IMAGES]))


def transformers_case():
    model = tiny.lively(hf.ViTForImageClassification(hf.ViTConfig(**tiny.SQUARE, id2label=dict(enumerate(CLASSES)))))
    processor = hf.ViTImageProcessor(**tiny_vlms.TILE)
    return model, processor, lambda: model(**processor(IMAGES, return_tensors="pt")).logits


def dual_case(family):
    config = getattr(hf, f"{family}Config")(vision_config=tiny.SQUARE, text_config=TEXT | {"eos_token_id": 2})
    model = tiny.lively(getattr(hf, f"{family}Model")(config))
    images = hf.SiglipImageProcessor(**tiny_vlms.TILE)
    processor = getattr(hf, f"{family}Processor")(images, tiny_vlms.tokenizer("<s> $A </s>"))
    texts = [f"a photo of a {name}." for name in CLASSES]
    padding = {"padding": "max_length", "max_length": 12} if family == "Siglip" else {"padding": True}
    return model, processor, lambda: model(**processor(IMAGES, texts, return_tensors="pt", **padding)).logits_per_image


def open_clip_case():
    model = tiny.open_clip_model()
    transform = open_clip.image_transform(32, is_train=False, mean=tiny.MEAN, std=tiny.STD)
    texts = open_clip.tokenize([f"a photo of a {name}." for name in CLASSES])
    return model, None, lambda: model.get_logits(torch.stack([transform(image) for image in IMAGES]), texts)[0]


CASES = {
    "timm vit": lambda: timm_case(tiny.vit()),
    "timm resnet": lambda: timm_case(timm.create_model("test_resnet", num_classes=5).eval()),
    "transformers": transformers_case,
    "clip": lambda: dual_case("CLIP"),
    "siglip": lambda: dual_case("Siglip"),
    "open_clip": open_clip_case,
}


def asked(label, classes=CLASSES):
    return Question("", "which?", (label,), options=classes)


@pytest.mark.parametrize("case", CASES)
def test_answers_and_loss_are_those_of_the_documented_call(case):
    model, processor, documented = CASES[case]()
    logits, victim = documented(), make_victim(model, processor)
    identity = victim.identity()
    assert victim.answer(IMAGES, [asked("cat")] * 6, 1) == [CLASSES[index] for index in logits.argmax(1)]
    photo = PHOTOS[:1].clone().requires_grad_()
    loss = victim.loss(photo, [asked("grass")])
    loss.backward()
    torch.testing.assert_close(loss, F.cross_entropy(logits[:1], torch.tensor([2])), atol=2e-3, rtol=0)
    assert victim.loss((photo + 2 / 255 * photo.grad.sign()).clamp(0, 1), [asked("grass")]) > loss
    assert all(weight.grad is None for weight in model.parameters()) and victim.identity() == identity


@pytest.mark.parametrize("case", ["timm vit", "transformers", "open_clip"])
def test_the_attacked_classifier_reads_the_attacked_pixels(case):
    model, processor, _ = CASES[case]()
    victim, encoder = make_victim(model, processor), Encoder(model, processor=processor)
    assert victim.checked_against(encoder.for_files(True), True, IMAGES[0]) is victim
    x = tiny.images(1)
    plain = victim.checked_against(encoder.for_files(False), False, tiny.pillow(x[0]))
    torch.testing.assert_close(plain.pixel_values(tiny.pillow(x[0])), tiny.normalize(x))


def test_a_class_outside_the_list_is_not_taken_for_one_inside():
    model = tiny.vit()
    model.head.bias.data[4] = 99
    victim = ClassifierVictim(model, labels=["tiger", "b", "c", "d", "tiger shark"])
    assert victim.answer(IMAGES[:1], [asked("b", ("b", "tiger"))], 1) == ["tiger shark (not among the classes)"]


def test_a_classifier_is_refused_other_tasks_and_an_encoder_any():
    with pytest.raises(ValueError, match="only classifies"):
        make_victim(tiny.vit()).answer(IMAGES[:1], [Question("", "A or B?", ("A",), options=("cat", "dog"))], 1)
    with pytest.raises(TypeError, match="writes no text and names no class"):
        make_victim(tiny.vit(num_classes=0))


def test_templates_are_averaged():
    model, templates = tiny.open_clip_model(), ["a {}", lambda name: f"one {name} here"]
    victim = ZeroShotVictim(model, templates=templates, names={"0": "cat", "1": "dog"})
    weights = open_clip.build_zero_shot_classifier(model, open_clip.tokenize, ["cat", "dog"], ["a {}", "one {} here"])
    logits = model.logit_scale.exp() * model.encode_image(victim.pixel_values(IMAGES[0]), normalize=True) @ weights
    torch.testing.assert_close(victim.loss(PHOTOS[:1], [asked("1", ("0", "1"))]), -logits.log_softmax(1)[0, 1])


@pytest.fixture(scope="module", params=["timm", "transformers"])
def imagenet(request):
    if request.param == "timm":
        return outputs_of(tiny.vit(num_classes=1000))
    labels = dict(enumerate(timm.data.ImageNetInfo().label_descriptions()))
    return outputs_of(hf.ViTForImageClassification(hf.ViTConfig(**tiny.SQUARE, id2label=labels)))


@pytest.mark.parametrize(
    "classes",
    [
        ("n01440764", "n01484850", "n01491361"),
        ("n01440764_tench", "n01484850 shark", "n01491361"),
        ("0", "002", "3"),
        ("Tench", "great_white_shark", "tiger-shark"),
        ("tench, Tinca tinca", "man-eater", "Galeocerdo cuvieri"),
    ],
)
def test_imagenet_classes_go_by_id_index_or_name(imagenet, classes):
    assert match_classes(classes, imagenet, "ViT") == [0, 2, 3]


@pytest.mark.parametrize(
    ("classes", "message"),
    [
        (("tench", "unicorn"), "no output for 1 of the classes, such as 'unicorn'"),
        (("1", "1000"), "such as '1000'"),
        (("tench", "crane"), "'crane' could be output 134 or 517"),
        (("tench", "n01440764"), "both output 0"),
    ],
)
def test_classes_that_do_not_map_are_refused_by_name(imagenet, classes, message):
    with pytest.raises(ValueError, match=message):
        match_classes(classes, imagenet, "ViT")


def test_a_models_own_numbered_labels_outrank_indices_and_unnamed_outputs_are_not_guessed():
    model = tiny.vit()
    with pytest.raises(ValueError, match="does not name its outputs"):
        match_classes(CLASSES, outputs_of(model), "ViT")
    model.pretrained_cfg["label_names"] = ["0", "1", "10", "2", "3"]
    assert match_classes(("2", "3"), outputs_of(model), "ViT") == [3, 4]


def test_zero_shot_classes_become_distinct_words():
    assert class_words(["n01440764", "pickup_truck"]) == ["tench", "pickup truck"]
    assert len(set(class_words(timm.data.ImageNetInfo().label_names()))) == 1000
    with pytest.raises(ValueError, match="needs words"):
        class_words(["0", "1"])


def test_the_command_line_scores_a_saved_clip_zero_shot(tmp_path):
    model, processor, documented = dual_case("CLIP")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "clip")
    for name in CLASSES:
        (tmp_path / "photos" / name).mkdir(parents=True)
    for index, (image, top) in enumerate(zip(IMAGES, documented().argmax(1), strict=True)):
        image.save(tmp_path / "photos" / CLASSES[top - int(index < 3)] / f"{index}.png")
    arguments = [f"--classes={tmp_path}/photos", f"--model=hf:{tmp_path}/clip", f"--out={tmp_path}/out"]
    assert main(["evaluate", *arguments, "--attack=apgd", "--steps=4", "--eps=16/255"]) == 0
    rows = {row["attack"]: row for row in json.loads((tmp_path / "out/results.json").read_text())["rows"]}
    assert rows["apgd"]["adversarial"] < rows["apgd"]["clean"] == 50
