"""A few steps of adversarial training: attacked images should keep the original encoder's clean tokens."""

import skimage.data
import timm
import torch
from torchvision.transforms import Compose, Resize, ToTensor

from paattack_plugin import Encoder, PAAttack, Prototypes

vit = timm.create_model("vit_tiny_patch16_224.augreg_in21k_ft_in1k", pretrained=True)
transform = Compose([ToTensor(), Resize((224, 224))])
x = torch.stack([transform(skimage.data.chelsea()), transform(skimage.data.coffee())])
encoder = Encoder(vit)
with torch.no_grad():
    targets = encoder.tokens(x)

# Made once: each call attacks the weights as they are then, and leaves the model in training mode.
atk = PAAttack.fast(encoder, Prototypes.synthetic(encoder, k=4, count=16), eps=2 / 255, steps=(1, 2), seed=0)
optimizer = torch.optim.AdamW(vit.parameters(), lr=1e-4)
vit.train()
for step in range(8):
    loss = 1 - torch.cosine_similarity(encoder.tokens(atk(x)), targets, dim=-1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss:.3f}")
