"""The two-line use, on a pretrained timm ViT."""

import skimage.data
import timm
import torch

from paattack_plugin import Encoder, PAAttack, Prototypes

vit = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True).eval()
prototypes = Prototypes.synthetic(vit, k=8, count=48)  # with photos of your own: Prototypes.build(vit, folder)
x = torch.from_numpy(skimage.data.chelsea()).permute(2, 0, 1)[None] / 255  # in [0, 1], at any size

atk = PAAttack(vit, prototypes, eps=4 / 255)
x_adv = atk(x)

with torch.no_grad():
    cosine = torch.cosine_similarity(Encoder(vit).tokens(x), Encoder(vit).tokens(x_adv), dim=-1).mean()
print(f"L-inf {(x_adv - x).abs().max() * 255:.2f}/255, cosine to the clean tokens {cosine:.2f}")
