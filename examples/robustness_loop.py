"""A stock torchattacks evaluation, with PGD swapped for PA-Attack in one line.

An encoder attack knows neither the head nor the label, so it overstates a classifier's robust accuracy. At 0.5/255,
PGD left 0 of 8 photos correct and PAAttack.fast 5. For a classifier, publish a white-box figure.
"""

import skimage.data
import timm
import torch
import torchattacks
from torch.utils.data import DataLoader
from torchvision.transforms import CenterCrop, Compose, Normalize, Resize, ToTensor

from paattack_plugin import PAAttack, Prototypes

vit = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True)
model = torch.nn.Sequential(Normalize(vit.pretrained_cfg["mean"], vit.pretrained_cfg["std"]), vit).eval()
transform = Compose([ToTensor(), Resize(224), CenterCrop(224)])
egyptian_cat, espresso = 285, 967  # ImageNet classes
loader = DataLoader(
    [(transform(skimage.data.chelsea()), egyptian_cat), (transform(skimage.data.coffee()), espresso)], 2
)


def report(name: str, atk: torchattacks.attack.Attack) -> None:
    correct = sum((model(atk(images, labels)).argmax(1) == labels).sum() for images, labels in loader)
    print(f"{name}: {correct} of {len(loader.dataset)} correct")


report("clean", torchattacks.VANILA(model))
report("PGD", torchattacks.PGD(model, eps=4 / 255))
report("PA-Attack", PAAttack.fast(model, Prototypes.synthetic(model, k=8, count=48), eps=4 / 255))
