"""What a white-box attack relies on: the loss and the logits are those of the function that answers."""

import io
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from PIL import Image, ImageFilter
from torch import nn
from torchvision.transforms import Normalize, Resize

from paattack_plugin import Encoder
from paattack_plugin.evaluation.victims import ClassifierVictim, TransformersVictim, Victim, as_victim, make_victim
from paattack_plugin.images import to_tensor
from paattack_plugin.preprocessing.rounding import keeping_floats
from tests import tiny
from tests.tiny_vlms import VLMS, shared
from tests.victims.test_classifiers import CASES, CLASSES, IMAGES, asked
from tests.victims.test_transformers import PHOTOS, WIDE, question, questions_for


def blurred(image):
    return image.filter(ImageFilter.GaussianBlur(0.5))


def compressed(image):
    image.save(file := io.BytesIO(), "JPEG", quality=95)
    return Image.open(file)


@pytest.mark.parametrize("family", VLMS)
def test_batched_logits_are_each_questions_own_and_the_victim_passes(family):
    victim, questions = TransformersVictim(*shared(family)), questions_for(family)
    victim.check_white_box(WIDE, questions[0])
    questions = [questions[0], questions[-1], questions[-1]]
    photos = [PHOTOS[index].clone().requires_grad_() for index in (0, 1, 0)]
    starts = [[(), (14, 15)], [(13, 16, 17), (12,)], [(15,)]]
    batched = victim.next_logits(photos, questions, starts)
    for photo, each, own, logits in zip(photos, questions, starts, batched, strict=True):
        (alone,) = victim.next_logits([photo], [each], [own[-1:]])[0]
        torch.testing.assert_close(logits[-1], alone, atol=1e-4, rtol=1e-4)
        assert len(alone) == len(own[-1]) + 1
    assert torch.autograd.grad(batched[2][0].square().sum(), photos[2])[0].any()


@pytest.mark.parametrize("case", CASES)
def test_classifiers_pass(case):
    make_victim(*CASES[case]()[:2]).check_white_box(IMAGES[0], asked("cat"))


@pytest.mark.parametrize("change", [blurred, compressed, lambda image: image.point(lambda level: level & 0xF8)])
@pytest.mark.parametrize("kind", [ClassifierVictim, TransformersVictim])
def test_a_change_of_pixels_that_the_loss_misses_is_refused(kind, change):
    class Changing(kind):
        def answer(self, images, questions, max_new_tokens):
            return super().answer([change(image) for image in images], questions, max_new_tokens)

    victim = Changing(tiny.vit(), labels=CLASSES) if kind is ClassifierVictim else Changing(*shared("llava"))
    with pytest.raises(ValueError, match="other pixels when it answers"):
        victim.check_white_box(WIDE, asked("cat"))


def test_a_change_of_prompt_that_the_loss_misses_is_refused():
    class Careful(TransformersVictim):
        def answer(self, images, questions, max_new_tokens):
            return super().answer(images, [replace(q, prompt=f"red {q.prompt}") for q in questions], max_new_tokens)

    with pytest.raises(ValueError, match="another prompt"):
        Careful(*shared("llava")).check_white_box(WIDE, question("dog", "yes"))


def test_a_victim_of_any_class_is_tried():
    class Own(Victim):
        def __init__(self, answering, losing):
            self.net, self.answering, self.losing = tiny.vit(), answering, losing

        def identity(self):
            return {}

        def answer(self, images, questions, max_new_tokens):
            return [CLASSES[self.net(self.answering(to_tensor(image)[None])).argmax()] for image in images]

        def loss(self, photo, questions):
            return -self.net(self.losing(photo)).log_softmax(1)[0, 0]

    def smooth(x):
        return F.avg_pool2d(x, 3, 1, 1)

    def noisy(x):
        return x + 0.1 * torch.randn_like(x)

    image = tiny.pillow(tiny.images(1)[0])
    for change in (smooth, noisy):
        Own(change, change).check_white_box(image, asked("cat"))
        with pytest.raises(ValueError, match="other pixels"):
            Own(change, torch.clone).check_white_box(image, asked("cat"))
    with pytest.raises(TypeError, match="No gradient reaches"):
        Own(torch.clone, torch.detach).check_white_box(image, asked("cat"))
    with pytest.raises(TypeError, match="needs gradients"):
        as_victim(lambda images, prompts: prompts).check_white_box(image, asked("cat"))


@pytest.mark.parametrize(
    ("kind", "method"),
    [(ClassifierVictim, "__call__"), (ClassifierVictim, "pixel_values"), (TransformersVictim, "forward")],
)
def test_an_override_that_is_never_called_is_refused(kind, method):
    parts = [tiny.vit()] if kind is ClassifierVictim else shared("llava")
    with pytest.raises(TypeError, match=f"Mine defines {method}, which {kind.__name__} never calls"):
        type("Mine", (kind,), {method: blurred})(*parts)
    type("Mine", (kind,), {method: blurred, "answer": blurred})(*parts)  # which may call it


@pytest.mark.parametrize("case", ["timm vit", "transformers"])
@pytest.mark.parametrize("resizes", [False, True])
def test_a_wrapped_classifier_gets_plain_pixels(case, resizes):
    model, processor, documented = CASES[case]()
    steps = [Resize((32, 32))] * resizes + [Normalize(tiny.MEAN, tiny.STD)]
    wrapper = nn.Sequential(*steps, model)
    victim, expected = make_victim(wrapper, processor), documented()
    if resizes:
        output = wrapper(torch.stack([to_tensor(image) for image in IMAGES]))
        expected = getattr(output, "logits", output)
    torch.testing.assert_close(victim.logits([to_tensor(image)[None] for image in IMAGES]), expected, atol=1e-4, rtol=0)
    answers = victim.answer([*IMAGES, IMAGES[0].resize((40, 40))], [asked("cat")] * 7, 1)
    assert answers[:6] == [CLASSES[index] for index in expected.argmax(1)]
    victim.check_white_box(IMAGES[0], asked("cat"))
    assert victim.checked_against(Encoder(model, processor=processor).for_files(True), True, IMAGES[0]) is victim


def test_a_wrapper_with_other_outputs_must_name_them():
    wrapper = nn.Sequential(CASES["timm vit"]()[0], nn.Linear(5, 2))
    with pytest.raises(ValueError, match="name them with labels="):
        as_victim(wrapper).answer(IMAGES[:1], [asked("cat")], 1)
    assert ClassifierVictim(wrapper, labels="ab").answer(IMAGES[:1], [asked("a", ("a", "b"))], 1)[0] in "ab"


@pytest.mark.parametrize("parts", [lambda: CASES["transformers"]()[:2], lambda: shared("llava")])
def test_the_loss_can_see_under_half_a_level(parts):
    victim, photo = make_victim(*parts()), PHOTOS[0].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(victim.loss(photo, [asked("cat")]), photo)
    moved = (photo + 0.3 / 255 * gradient.sign()).clamp(0, 1)
    with keeping_floats():
        assert victim.loss(moved, [asked("cat")]) > victim.loss(photo, [asked("cat")])
    assert victim.loss(moved, [asked("cat")]) == victim.loss(photo, [asked("cat")])


def test_a_victim_runs_the_encoder_whose_weights_it_has():
    encoder = Encoder(tiny.vit())
    victims = [tiny.vit(), tiny.vit().half(), tiny.vit(seed=1), lambda images, prompts: prompts]
    assert [as_victim(victim).runs(encoder) for victim in victims] == [True, True, False, False]


def test_thinking_is_turned_off_where_the_template_allows():
    model, processor = VLMS["llava"]()
    victim = TransformersVictim(model, processor)
    plain = victim.inputs([WIDE], ["dog"])["input_ids"][0].tolist()
    processor.chat_template += "{% if enable_thinking is defined and not enable_thinking %} word{% endif %}"
    assert victim.inputs([WIDE], ["dog"])["input_ids"][0].tolist() == [*plain, processor.tokenizer.vocab["word"]]
    assert victim.identity()["template"] == {"enable_thinking": False}  # answers given with it on are not reused
