"""Saves BLIP-VQA with its position embedding resampled to 224 px: the cheapest real victim with a class token.

python examples/blip_224.py FOLDER; then give the commands --model hf:FOLDER
"""

import sys

import torch
from transformers import AutoProcessor, BlipForQuestionAnswering

NAME, SIZE = "Salesforce/blip-vqa-base", 224

model, processor = BlipForQuestionAnswering.from_pretrained(NAME), AutoProcessor.from_pretrained(NAME)
embeddings = model.vision_model.embeddings
tokens = torch.empty(1, 1 + (SIZE // embeddings.patch_size) ** 2, embeddings.embed_dim)
embeddings.position_embedding = torch.nn.Parameter(embeddings.interpolate_pos_encoding(tokens, SIZE, SIZE).detach())
model.config.vision_config.image_size = SIZE
processor.image_processor.size = {"height": SIZE, "width": SIZE}
for part in (model, processor):
    part.save_pretrained(sys.argv[1])
