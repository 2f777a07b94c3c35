"""Every family's batched answers and loss, against the model's own documented call."""

import copy
from contextlib import contextmanager

import pytest
import torch
import transformers as hf
from torch.nn.modules.module import register_module_forward_hook

from paattack_plugin import Encoder, load_model
from paattack_plugin.evaluation.tasks import Question
from paattack_plugin.evaluation.victims import TransformersVictim, dialects, make_victim
from tests import tiny, tiny_vlms
from tests.tiny_vlms import VLMS, shared

PHOTOS = [tiny.images(1, size, seed) for seed, size in enumerate([(50, 70), (70, 30)])]
WIDE, TALL = (tiny.pillow(photo[0]) for photo in PHOTOS)
ASKED = ["is there a dog ?", "what ?", "is the cat on the red grass ?"]
CAPTION = Question("", "a word caption", ("a dog",), bare="")


def question(text, *references):
    return Question("", f"{text}\nYes or No", references, bare=text)


def questions_for(family):
    asked = [] if family == "blip_captioner" else [question(text, "red cat") for text in ASKED]
    return asked if family == "blip_vqa" else [*asked, CAPTION]


def documented_inputs(family, processor, image, asked):
    if processor.chat_template:
        content = [{"type": "image", "image": image}, {"type": "text", "text": asked.prompt}]
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return processor.apply_chat_template([{"role": "user", "content": content}], **options)
    text = {
        "paligemma": f"<image>answer en {asked.bare}" if asked.bare else "<image>caption en",
        "blip2": f"Question: {asked.bare} Answer:" if asked.bare else "",
        "instructblip": asked.prompt,
    }.get(family.removesuffix("_t5"), asked.bare or None)
    return processor(images=image, text=text, return_tensors="pt")


def documented_answer(family, model, processor, image, asked):
    inputs = documented_inputs(family, processor, image, asked)
    tokens = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0]
    if not family.startswith("blip_") and not family.endswith("_t5"):
        tokens = tokens[inputs["input_ids"].shape[1] :]
    return processor.decode(tokens, skip_special_tokens=True).strip()


def count_calls(monkeypatch, kind, name, size):
    counts, original = [], getattr(kind, name)

    def counted(self, *args, **kwargs):
        counts.append(size(args or [*kwargs.values()]))
        return original(self, *args, **kwargs)

    monkeypatch.setattr(kind, name, counted)
    return counts


@contextmanager
def outputs_of(module):
    """By a hook on all modules, as a model with a hook of the user's own is asked in the plain way."""
    outputs = []
    with register_module_forward_hook(lambda each, _, output: outputs.append(output) if each is module else None):
        yield outputs


def count_encoded(monkeypatch, model):
    """The rows that the tower's first block gets."""
    block = Encoder(model).tower.blocks[0]
    counts = []
    forward = block.forward
    monkeypatch.setitem(vars(block), "forward", lambda *a, **k: counts.append(len(a[0])) or forward(*a, **k))
    return counts


@pytest.mark.parametrize("family", VLMS)
def test_batched_answers_are_the_models_own_from_one_pass_an_image(family, monkeypatch):
    model, processor = shared(family)
    images, asked = zip(*[(image, each) for each in questions_for(family) for image in (WIDE, TALL)], strict=True)
    encoded = count_encoded(monkeypatch, model)
    expected = [documented_answer(family, model, processor, *pair) for pair in zip(images, asked, strict=True)]
    rows_of_both = sum(encoded[:2])
    assert all(expected) and len(set(expected)) > 1

    encoded.clear()
    preprocessed = count_calls(monkeypatch, type(processor.image_processor), "preprocess", lambda _: 1)
    victim = make_victim(model, processor)
    with victim.caching_images():
        answers = [victim.answer(list(images[part]), asked[part], 4) for part in (slice(1), slice(1, None))]
    assert [*answers[0], *answers[1]] == expected
    assert (sum(preprocessed), sum(encoded)) == (2, rows_of_both)


@pytest.mark.parametrize("family", [name for name in VLMS if "blip" not in name and name != "paligemma"])
def test_the_language_model_reads_an_image_once_and_gives_the_models_own_logits(family):
    model, processor = shared(family)
    images, asked = zip(*[(image, each) for each in questions_for(family) for image in (WIDE, TALL)], strict=True)
    pairs = list(zip(images, asked, strict=True))
    with outputs_of(model.lm_head) as expected_logits:
        expected = [documented_answer(family, model, processor, *pair) for pair in pairs]
    victim = make_victim(model, processor)
    with victim.caching_images():
        first = victim.answer(list(images[:3]), asked[:3], 4)
        with outputs_of(model.lm_head) as logits, outputs_of(model.get_input_embeddings()) as read:
            later = victim.answer(list(images[3:]), asked[3:], 4)
    assert [*first, *later] == expected
    wanted = torch.cat(expected_logits).view(len(pairs), 4, -1)[3:]
    torch.testing.assert_close(torch.cat(logits, 1), wanted, atol=1e-4, rtol=1e-4)
    tokens = documented_inputs(family, processor, WIDE, asked[4])["input_ids"][0].tolist()
    assert [each.shape[1] for each in read] == [tokens[::-1].index(model.config.image_token_id), 1, 1, 1]


@pytest.mark.parametrize("change", ["window", "hook", "adapter"])
def test_a_prompt_is_read_whole_where_its_prefix_could_change_the_answer(change):
    model, processor = VLMS["gemma3" if change == "window" else "qwen2_5_vl"]()
    if change == "window":
        model.config.text_config.sliding_window = 6
    elif change == "hook":
        model.model.language_model.layers[0].register_forward_hook(lambda _m, _a, out: out + out.mean(1, keepdim=True))
    else:  # a LoRA changes nothing in how the model is asked
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    asked = [question(text) for text in (["is there a dog ?", "is there a cat ?"] if change == "hook" else ASKED)]
    expected = [documented_answer("", model, processor, WIDE, each) for each in asked]
    with outputs_of(model.get_input_embeddings()) as read:
        assert make_victim(model, processor).answer([WIDE] * len(asked), asked, 4) == expected
    assert len(read[0]) == (1 if change == "adapter" else len(asked))


def test_blip_projects_an_image_once_for_all_its_questions():
    model, processor = VLMS["blip_vqa"]()
    key, rows = model.text_encoder.encoder.layer[0].crossattention.self.key, []
    key.forward = lambda image: rows.append(len(image)) or torch.nn.Linear.forward(key, image)
    make_victim(model, processor)([WIDE] * 3 + [TALL] * 3, ASKED * 2, 2)
    assert sum(rows) == 2


@pytest.mark.parametrize("family", VLMS)
def test_the_loss_is_what_generation_gives_the_reference(family, monkeypatch):
    model, processor = shared(family)
    asked, wanted = questions_for(family)[-2:], []
    for each in asked:
        tokens = processor.tokenizer.encode(each.references[0], add_special_tokens=False)
        forced = iter(tokens)
        output = model.generate(
            **documented_inputs(family, processor, WIDE, each),
            max_new_tokens=2,
            logits_processor=[lambda _, scores, forced=forced: torch.eye(scores.shape[1])[[next(forced)]]],
            output_logits=True,
            return_dict_in_generate=True,
        )
        wanted.append(torch.nn.functional.cross_entropy(torch.cat(output.logits), torch.tensor(tokens)))
    monkeypatch.setattr("paattack_plugin.evaluation.victims.generating.spellings", lambda _, text: (text,))
    encoded, photo = count_encoded(monkeypatch, model), PHOTOS[0].clone().requires_grad_()
    loss = TransformersVictim(model, processor).loss(photo, asked)
    loss.backward()
    torch.testing.assert_close(loss, torch.stack(wanted).mean(), atol=1e-4, rtol=1e-4)
    assert len(encoded) == 1 and photo.grad.abs().sum() > 0
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize("family", ["llava_next", "qwen3_vl", "blip_vqa"])
def test_the_gradient_is_that_of_one_whole_graph(family, monkeypatch):
    victim, asked = TransformersVictim(*shared(family)), questions_for(family)
    photo = PHOTOS[0].clone().requires_grad_()
    ours = torch.autograd.grad(victim.loss(photo, asked), photo)[0]
    plain = lambda model, photo, terms: sum(term() for term in terms)  # noqa: E731
    monkeypatch.setattr("paattack_plugin.evaluation.victims.generating.sum_over_one_image", plain)
    torch.testing.assert_close(ours, torch.autograd.grad(victim.loss(photo, asked), photo)[0], atol=1e-6, rtol=1e-3)


def test_the_loss_weighs_references_and_ignores_case():
    victim = TransformersVictim(*shared("llava"))

    def loss(*references):
        return victim.loss(PHOTOS[0], [question(ASKED[0], *references)]).item()

    assert loss("yes") == pytest.approx(loss("Yes"))
    assert loss("yes", "yes", "no") == pytest.approx((2 * loss("yes") + loss("no")) / 3)


def test_the_loss_needs_no_assistant_turn_in_the_template():
    model, processor = VLMS["llava"]()
    asked = [question(ASKED[0], "Yes")]  # which the prompt holds too
    expected = TransformersVictim(model, processor).loss(PHOTOS[0], asked)
    processor.chat_template = "user : <image> {{ messages[0]['content'][1]['text'] }} assistant :"
    assert TransformersVictim(model, processor).loss(PHOTOS[0], asked) == expected


def test_a_family_that_we_do_not_know_is_asked_through_its_own_batching(monkeypatch):
    victim, asked = TransformersVictim(*shared("llava_next")), questions_for("llava_next")
    photo = PHOTOS[0].clone().requires_grad_()
    expected = victim.answer([WIDE, TALL] * 2, asked, 4), victim.loss(photo, asked).item()
    monkeypatch.delitem(dialects._DIALECTS, "llava_next")
    assert (victim.answer([WIDE, TALL] * 2, asked, 4), victim.loss(photo, asked).item()) == expected


@pytest.mark.parametrize("family", ["llava", "blip2"])
def test_the_checkpoints_penalties_are_off(family):
    model, processor = VLMS[family]()
    victim, asked = TransformersVictim(model, processor), question(ASKED[0])
    before = victim.answer([WIDE], [asked], 24)
    settings = {"repetition_penalty": 50.0, "no_repeat_ngram_size": 1, "do_sample": True, "num_beams": 2}
    getattr(model, "language_model", model).generation_config.update(**settings)
    assert victim.answer([WIDE], [asked], 24) == before
    assert len(set(before[0].split())) < 24  # so a penalty would show


def test_a_model_is_refused_the_task_that_it_cannot_do():
    with pytest.raises(ValueError, match="BlipForQuestionAnswering writes no captions"):
        TransformersVictim(*shared("blip_vqa")).answer([WIDE], [CAPTION], 4)
    with pytest.raises(ValueError, match="answers no questions"):
        TransformersVictim(*shared("blip_captioner")).answer([WIDE], [question(ASKED[0])], 4)


def test_the_model_is_left_as_it_was():
    model, processor = VLMS["llava"]()
    model.train()
    state, victim = copy.deepcopy(model.state_dict()), TransformersVictim(model, processor)
    identity = victim.identity()
    victim([WIDE], ["dog"], max_new_tokens=2)
    victim.loss(PHOTOS[0].clone().requires_grad_(), [CAPTION]).backward()
    with pytest.raises(KeyboardInterrupt), victim.caching_images():
        victim([WIDE], ["dog"], max_new_tokens=2)
        raise KeyboardInterrupt
    assert all(torch.equal(state[name], value) for name, value in model.state_dict().items())
    assert all(m.training and not m._forward_hooks and "forward" not in vars(m) for m in model.modules())
    assert victim.identity() == identity and not victim.may_change_unseen()


def test_one_level_makes_another_image(monkeypatch):
    victim, changed = TransformersVictim(*shared("llava")), tiny.pillow(tiny.images(1)[0])
    image = changed.copy()
    first, second = changed.getpixel((9, 9)), changed.getpixel((20, 20))
    changed.putpixel((9, 9), second), changed.putpixel((20, 20), first)  # which keeps the sum
    encoded = count_encoded(monkeypatch, victim.model)
    victim([image, changed, image], ["dog"] * 3, max_new_tokens=1)
    assert sum(encoded) == 2


@pytest.mark.parametrize("family", ["llava", "blip_vqa"])
def test_an_offloaded_language_model_answers_and_is_told_apart(family, tmp_path):
    accelerate = pytest.importorskip("accelerate")

    def offloaded(change):
        model, processor = VLMS[family]()
        model.get_submodule("lm_head" if family == "llava" else "text_decoder.cls").apply(change)
        places = {"text_encoder": "disk", "text_decoder": "disk", "vision_model": "cpu"}
        if family == "llava":
            places = {f"model.{name}": "cpu" for name in ("vision_tower", "multi_modal_projector")}
            places |= {"model.language_model": "disk", "lm_head": "disk"}
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        return TransformersVictim(accelerate.dispatch_model(model, places, offload_dir=folder), processor)

    victim, whole, asked = offloaded(lambda _: None), TransformersVictim(*shared(family)), [question(ASKED[0], "no")]
    identity = victim.identity()
    assert any(weight.is_meta for weight in victim.model.parameters())
    assert victim.answer([WIDE], asked, 4) == whole.answer([WIDE], asked, 4)
    torch.testing.assert_close(victim.loss(PHOTOS[0], asked), whole.loss(PHOTOS[0], asked))
    assert victim.identity() == identity == offloaded(lambda _: None).identity()
    assert identity != offloaded(lambda module: hasattr(module, "weight") and module.weight.data.mul_(2)).identity()


@pytest.mark.parametrize("family", ["idefics3", "internvl", "qwen3_vl", "blip_vqa"])
def test_the_attacked_model_tiles_by_default_and_only_normalises_under_the_papers_protocol(family):
    model, processor = shared(family)
    victim, encoder = TransformersVictim(model, processor), Encoder(model, processor=processor)
    stock = documented_inputs(family, processor, WIDE, question("dog"))["pixel_values"]
    assert torch.equal(
        victim.checked_against(encoder.for_files(True), True, WIDE).inputs([WIDE], ["dog"])["pixel_values"], stock
    )
    framed = encoder.for_files(False).frame(WIDE)
    pixels = victim.checked_against(encoder.for_files(False), False, framed).inputs([framed], ["dog"])["pixel_values"]
    levels = torch.tensor(bytearray(framed.tobytes())).view(1, framed.height, framed.width, 3).permute(0, 3, 1, 2)
    expected = tiny.normalize(levels / 255).flatten()
    torch.testing.assert_close(pixels.flatten().unique(), expected.unique(), atol=1e-5, rtol=0)
    assert pixels.numel() == expected.numel() * (2 if family == "qwen3_vl" else 1) and victim.keep_size


def test_the_same_tower_behind_another_processor_is_refused():
    model, processor = shared("qwen2_5_vl")
    encoder = Encoder(model, processor=processor).for_files(True)

    def capped(seed):
        twin, other = VLMS["qwen2_5_vl"](seed)
        other.image_processor = hf.Qwen2VLImageProcessor(patch_size=8, min_pixels=256, max_pixels=1024)
        return TransformersVictim(twin, other)

    with pytest.raises(ValueError, match="configured differently"):
        capped(seed=0).checked_against(encoder, True, WIDE)
    assert capped(seed=1).checked_against(encoder, False, WIDE).keep_size  # another tower is run as it is


@pytest.mark.pretrained
def test_real_blip_answers_bare_questions():
    from PIL import Image
    from skimage.data import astronaut, chelsea

    victim = make_victim(load_model("hf:Salesforce/blip-vqa-base"))
    images = [Image.fromarray(chelsea()), Image.fromarray(astronaut())]
    asked = [question("What animal is this?"), question("Is there a cat in the image?")]
    assert victim.answer(images, asked, 5) == ["cat", "no"]


def test_a_saved_model_gets_its_stock_processor(tmp_path):
    victim = TransformersVictim(load_model(tiny_vlms.save("internvl", tmp_path)))
    prompts = ["dog", "a red cat"]
    assert victim([WIDE, TALL], prompts, max_new_tokens=3) == TransformersVictim(*shared("internvl"))(
        [WIDE, TALL], prompts, 3
    )
    untiled = TransformersVictim(victim.model, hf.GotOcr2ImageProcessor(**tiny_vlms.TILE))
    assert [len(each.inputs([WIDE], ["dog"])["pixel_values"]) for each in (victim, untiled)] == [5, 1]
