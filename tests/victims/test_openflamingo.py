"""The example, on open_flamingo's real classes with small random weights."""

import json

import pytest
import torch
import transformers as hf

from paattack_plugin import Encoder
from paattack_plugin.evaluation.tasks import Question
from tests import annotations, tiny, tiny_vlms

pytest.importorskip("open_flamingo")
from examples import openflamingo

LANGUAGE_MODELS = {  # of OpenFlamingo-9B and 4B
    "mpt": lambda: hf.MptForCausalLM(hf.MptConfig(d_model=32, n_heads=2, n_layers=2, **tiny_vlms.IDS)),
    "neox": lambda: hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**tiny_vlms.TEXT)),
}
PHOTOS = tiny.images(2, (40, 48))
ASKED = [Question("", "", ("a dog",), bare=""), Question("", "long", ("red",), bare="what is on the grass ?")]


def small_flamingo(folder, family="neox"):
    tiny.lively(LANGUAGE_MODELS[family]()).save_pretrained(folder)
    tiny_vlms.tokenizer("$A").save_pretrained(folder)
    model, tokenizer = openflamingo.assemble(tiny.open_clip_model(), folder, every=1)
    tiny.lively(model.lang_encoder.gated_cross_attn_layers)  # whose gates start shut
    return model, tokenizer


@pytest.mark.parametrize("family", LANGUAGE_MODELS)
def test_batched_answers_and_the_loss_are_the_models_own(tmp_path, family):
    model, tokenizer = small_flamingo(tmp_path, family)
    victim, images = openflamingo.FlamingoVictim(model, tokenizer), [tiny.pillow(photo) for photo in PHOTOS]

    @torch.no_grad()
    def next_logits(image, tokens):
        tokens = torch.tensor([tokens])
        return model(victim.transform(image)[None, None, None], tokens, torch.ones_like(tokens)).logits[0, -1]

    def greedy(image, question):
        tokens, answer = tokenizer.encode(victim.prompt(question)), []
        while len(answer) < 4 and model.eoc_token_id not in answer:
            answer.append(int(next_logits(image, tokens + answer).argmax()))
        return tokenizer.decode(answer, skip_special_tokens=True)

    expected = [greedy(*pair) for pair in zip(images, ASKED, strict=True)]
    assert victim.answer(images, ASKED, 4) == expected and all(expected)
    photo = PHOTOS[:1].clone().requires_grad_()
    loss = victim.loss(photo, ASKED[1:])
    wanted = -next_logits(images[0], tokenizer.encode(victim.prompt(ASKED[1]))).log_softmax(0)[tokenizer.vocab["red"]]
    torch.testing.assert_close(loss, wanted, atol=5e-3, rtol=0)
    assert torch.autograd.grad(loss, photo)[0].abs().sum() > 0


def test_the_attacked_tokens_are_those_that_the_resampler_reads(tmp_path):
    (model, _), x = small_flamingo(tmp_path), tiny.images(1)
    torch.testing.assert_close(Encoder(model).tokens(x), model.vision_encoder(tiny.normalize(x))[1])


def test_the_command_loads_a_checkpoint_and_evaluates(tmp_path, monkeypatch):
    model, _ = small_flamingo(tmp_path / "language")
    trained = {k: v for k, v in model.state_dict().items() if "perceiver" in k or "gated_cross_attn_layer." in k}
    torch.save(trained, tmp_path / "checkpoint.pt")
    monkeypatch.setattr(openflamingo, "load_model", lambda name: tiny.open_clip_model())
    monkeypatch.setattr(openflamingo.Vqa, "is_readable", lambda *_: True)  # random weights talk nonsense
    photos = tiny.write_images(tmp_path / "photos", annotations.NAMES[:2])
    guidance = tiny.write_images(tmp_path / "guidance", [f"{index}.png" for index in range(24)], seed=1)
    arguments = [photos, "--guidance", guidance, "--vqa", *annotations.vqa(tmp_path), "--attack=pa-fast"]
    arguments += [f"--{name}={tmp_path / file}" for name, file in (("checkpoint", "checkpoint.pt"), ("out", "out"))]
    arguments = [*map(str, arguments), f"--language-model={tmp_path / 'language'}", "--device=cpu"]
    with pytest.raises(ValueError, match="does not fit"):
        openflamingo.main([*arguments, "--cross-attention-every=2"])
    openflamingo.main([*arguments, "--cross-attention-every=1"])
    lines = [json.loads(line) for line in (tmp_path / "out/answers.jsonl").read_text().splitlines()]
    assert {line["attack"] for line in lines} >= {"clean", "pa-fast"}
    assert all(line["prompt"].endswith(" Short answer:") for line in lines)
