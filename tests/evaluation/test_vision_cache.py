import pytest
import torch
import transformers as hf

from paattack_plugin import Encoder, load_model
from paattack_plugin.evaluation import Pope, TransformersVictim, Vqa, evaluate
from paattack_plugin.evaluation.vision_cache import each_image_encoded_once
from tests import annotations, tiny

FAMILIES = {
    "llava": tiny.llava,
    "idefics3": tiny.smolvlm,
    "smolvlm": lambda: tiny.smolvlm("SmolVLM"),
    "internvl": tiny.internvl,
}


def count_encoded(model):
    counts = []
    Encoder(model).tower.blocks[0].register_forward_pre_hook(lambda _, args: counts.append(len(args[0])))
    return counts


@torch.no_grad()
def features(model, pixels, **options):
    tiled = model.config.model_type in ("idefics3", "smolvlm")
    output = model.get_image_features(pixels[:, None] if tiled else pixels, **options).pooler_output
    return torch.cat([part.flatten() for part in output])


@pytest.mark.parametrize("family", FAMILIES)
def test_features_are_the_models_own_from_one_pass_an_image(family):
    model, x = FAMILIES[family](), tiny.images(3)
    batches = [x[[0, 0, 1]], x[[2, 1, 0, 2]]]
    expected = [features(model, batch) for batch in batches]
    counts = count_encoded(model)
    with each_image_encoded_once(model):
        torch.testing.assert_close([features(model, batch) for batch in batches], expected, atol=1e-4, rtol=1e-4)
    assert sum(counts) == 3


def test_one_level_or_another_mask_makes_another_image(x):
    model, changed = tiny.smolvlm(), x.clone()
    changed[0, 1, 20, 20] += 1 / 255
    mask = torch.ones(2, 1, 32, 32, dtype=torch.bool)
    mask[1, :, 16:] = False
    counts = count_encoded(model)
    with each_image_encoded_once(model):
        features(model, x)
        features(model, changed, pixel_attention_mask=mask)
    assert sum(counts) == 4


def test_nothing_outlasts_the_block(x):
    model = tiny.llava()
    with pytest.raises(KeyboardInterrupt), each_image_encoded_once(model):
        features(model, x)
        raise KeyboardInterrupt
    model.load_state_dict(tiny.llava(seed=1).state_dict())
    assert torch.equal(features(model, x), features(tiny.llava(seed=1), x))


def test_packed_and_unknown_models_run_as_they_are():
    config = hf.LlavaNextConfig(vision_config=hf.CLIPVisionConfig(**tiny.SQUARE), text_config=tiny.LANGUAGE)
    for model in (tiny.qwen(), hf.LlavaNextForConditionalGeneration(config)):
        with each_image_encoded_once(model):
            assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("batch_size", [3, 8])
def test_an_evaluation_encodes_each_file_once_for_all_tasks(llava_name, tmp_path, batch_size):
    folder = tiny.write_images(tmp_path / "photos", annotations.NAMES)
    tasks = [kind(*getattr(annotations, kind.name)(tmp_path)) for kind in (Vqa, Pope)]
    victim = TransformersVictim(load_model(llava_name))
    counts = count_encoded(victim.model)

    def answers(victim, out):
        options = {"attacks": [], "eps": 16 / 255, "answer_batch_size": batch_size}
        evaluate(folder, load_model(llava_name), tasks, victims={"llava": victim}, out=out, **options)
        return (out / "answers.jsonl").read_text()

    cached = answers(victim, tmp_path / "cached")
    assert sum(counts) == 2 * 4  # clean and noisy
    assert cached == answers(lambda images, prompts: victim(images, prompts, 10), tmp_path / "plain")
