import pytest
import skimage.data
import timm
import torch
import torch.nn.functional as F
import transformers as hf
from PIL import Image

from paattack_plugin import Encoder, VEAttack, load_model, load_processor, save_png
from paattack_plugin.images import to_tensor

pytestmark = pytest.mark.pretrained


def own_tokens(model, image):
    if hasattr(model, "forward_features"):
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return model.forward_features(transform(image)[None])[:, 1:]
    processor = hf.AutoImageProcessor.from_pretrained(model.name_or_path)
    if model.config.model_type == "idefics3":
        inputs = processor(image, do_image_splitting=False, size={"longest_edge": 512}, return_tensors="pt")
        return model.model.vision_model(inputs["pixel_values"][0]).last_hidden_state
    if model.config.model_type == "siglip":
        return model.vision_model(**processor(image, return_tensors="pt")).last_hidden_state
    return model.base_model(**processor(image, return_tensors="pt")).last_hidden_state[:, 1:]


@pytest.mark.parametrize(
    "name",
    [
        "timm:vit_small_patch16_224.augreg_in21k_ft_in1k",
        "hf:google/vit-base-patch16-224",
        "hf:google/siglip-base-patch16-224",
        "hf:facebook/dinov2-small",
        "hf:HuggingFaceTB/SmolVLM-256M-Instruct",
    ],
)
@torch.no_grad()
def test_attack_on_a_full_size_photo_survives_the_real_processor(name, tmp_path):
    model, photo = load_model(name), Image.fromarray(skimage.data.chelsea())
    x = to_tensor(photo)[None]
    clean = own_tokens(model, photo)
    untiled = {"do_image_splitting": False, "size": {"longest_edge": 512}} if "SmolVLM" in name else None
    encoder = Encoder(model, processor=untiled and load_processor(model, untiled))
    assert F.cosine_similarity(encoder.tokens(x), clean, dim=-1).mean() > 0.98
    save_png(VEAttack.fast(encoder, steps=4, seed=0)(x)[0], x[0], 4 / 255, tmp_path / "cat.png")
    assert F.cosine_similarity(own_tokens(model, Image.open(tmp_path / "cat.png")), clean, dim=-1).mean() < 0.7
