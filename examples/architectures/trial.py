"""One architecture's outcome. The drift is measured without the plugin, as the model would be run on a saved file."""

import copy
import inspect
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from PIL import Image

from paattack_plugin import Encoder, PAAttack, Prototypes, VEAttack

from .small_models import small_model, small_processor

WORKS, REFUSED, NOT_BUILT, FAULT = "works", "refused", "could not be built small", "FAULT"
LEVELS = 4  # the budget, of 255
SIZE = (120, 200)
TIMES_NOISE = 3  # the least drift that counts as an attack


@dataclass(frozen=True)
class Outcome:
    verdict: str
    detail: str


def try_architecture(name):
    try:
        model = small_model(name)
        processor = small_processor(name, model.config)
    except Exception as error:
        return Outcome(NOT_BUILT, repr(error))
    try:
        return try_model(model, processor)
    except Exception as error:
        return Outcome(FAULT, repr(error))


def try_model(model, processor):
    before = copy.deepcopy(model.state_dict())
    clean, guidance = pictures(5).split([1, 4])
    try:
        results = attack(Encoder(model, processor=processor), clean, guidance)
    except (ValueError, TypeError) as error:
        # One that escapes from transformers or torch is no refusal.
        return Outcome(REFUSED if str(error).startswith(f"{type(model).__name__} ") else FAULT, str(error))

    changed = [name for name, value in model.state_dict().items() if not torch.equal(value, before[name])]
    if changed:
        return Outcome(FAULT, f"changed {changed[0]}")
    if any((levels(result) - levels(clean)).abs().max() > LEVELS for result in results.values()):
        return Outcome(FAULT, "over budget")

    reference = features(model, processor, pillow(clean[0]))
    drifts = {
        name: 1 - F.cosine_similarity(features(model, processor, pillow(result[0])), reference).mean().item()
        for name, result in results.items()
    }
    strong = min(drifts["VEAttack"], drifts["PA-Attack"]) > TIMES_NOISE * drifts["noise"] > 0
    return Outcome(WORKS if strong else FAULT, ", ".join(f"{name} {drift:.4f}" for name, drift in drifts.items()))


def attack(encoder, clean, guidance):
    options = {"eps": LEVELS / 255, "seed": 0}
    signs = torch.randn(clean.shape, generator=torch.Generator().manual_seed(0)).sign()
    return {
        "noise": (clean + signs * LEVELS / 255).clamp(0, 1),
        "VEAttack": VEAttack.fast(encoder, **options)(clean),
        "PA-Attack": PAAttack.fast(encoder, Prototypes.build(encoder, guidance, k=2), **options)(clean),
    }


@torch.no_grad()
def features(model, processor, image):
    """(N, d): all that the language model is given of a Pillow image, by the call that `generate` makes."""
    read = getattr(model.base_model, "get_image_features", None) or model.get_image_features
    names = inspect.signature(read).parameters
    inputs = processor(images=[image], return_tensors="pt").to(model.dtype)
    inputs["qformer_input_ids"] = torch.tensor([[1, 2, 3]])  # InstructBLIP's features depend on the prompt
    output = read(**{name: value for name, value in inputs.items() if name in names}, return_dict=True)
    return torch.cat(list(rows([output.pooler_output, output.get("deepstack_features")])))


def rows(value):
    if isinstance(value, torch.Tensor):
        yield value.flatten(0, -2)
    elif isinstance(value, list | tuple):
        for part in value:
            yield from rows(part)


def pictures(count):
    """Smooth, and on the 8-bit grid."""
    coarse = torch.rand(count, 3, 6, 10, generator=torch.Generator().manual_seed(0))
    return levels(F.interpolate(coarse, SIZE, mode="bilinear")) / 255


def levels(images):
    return (images * 255).round()


def pillow(image):
    return Image.fromarray(levels(image).byte().permute(1, 2, 0).numpy())
