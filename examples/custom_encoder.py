"""Attacking an encoder that has no built-in family: here a ResNet, whose feature map serves as the tokens."""

import skimage.data
import timm
import torch

from paattack_plugin import Encoder, PAAttack, Prototypes


def tokens(model: torch.nn.Module, pixels: torch.Tensor) -> torch.Tensor:
    return model.forward_features(pixels).flatten(2).transpose(1, 2)  # (B, 49, 512)


resnet = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
config = resnet.pretrained_cfg
# With no attention=..., tokens are weighted by their norms.
encoder = Encoder.custom(resnet, tokens=tokens, size=224, grid=7, mean=config["mean"], std=config["std"])
x = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255
result = PAAttack.fast(encoder, Prototypes.synthetic(encoder, k=4, count=16), eps=4 / 255).run(x)
print(f"objective from {result.objective[0, 0]:.2f} to {result.objective[0, -1]:.2f}")
