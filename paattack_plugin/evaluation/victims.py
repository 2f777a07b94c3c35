"""Victims: images and prompts in, text out."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from PIL import Image

from ..encoders.families.transformers_tower import processor_size
from ..encoders.identity import fingerprint
from ..execution.borrowing import module_modes
from ..optional import require

Victim = Callable[[list[Image.Image], list[str]], Sequence[str]]

_TILING = ("do_image_splitting", "crop_to_patches", "do_pan_and_scan")
_RESAMPLING = ("do_resize", "do_center_crop")
_SAMPLES_PER_WEIGHT = 4096


class TransformersVictim:
    """Any transformers image-text-to-text model, with batched greedy decoding and tiling off."""

    def __init__(self, model: Any, processor: Any = None) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"{type(model).__name__} writes no text; name a vision-language model as the victim.")
        self.model = model
        self.processor = processor or require("transformers", "vlm").AutoProcessor.from_pretrained(
            model.name_or_path, trust_remote_code=False
        )

    def inputs(self, images: list[Image.Image], prompts: list[str]) -> Any:
        """Images of the model's own size are only normalised. It resizes others as it usually would."""
        processor = self.processor.image_processor
        size = processor_size(processor)
        exact = all((image.height, image.width) == size for image in images)
        switches = (*_TILING, *(_RESAMPLING if exact else ()))
        options = {name: False for name in switches if getattr(processor, name, None) is not None}
        texts = [self._templated(prompt) for prompt in prompts]
        start = self.processor.tokenizer.bos_token
        return self.processor(
            images=[[image] for image in images],
            text=texts,
            images_kwargs={**options, "return_tensors": "pt"},
            text_kwargs={
                "padding": True,
                "padding_side": "left",
                "add_special_tokens": not (start and texts[0].startswith(start)),
                "return_tensors": "pt",
            },
        )

    def __call__(self, images: list[Image.Image], prompts: list[str], max_new_tokens: int = 20) -> list[str]:
        inputs = self.inputs(images, prompts).to(self.model.device, self.model.dtype)
        with torch.no_grad(), module_modes(self.model):
            tokens = self.model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False, num_beams=1)
        if not self.model.config.is_encoder_decoder:
            tokens = tokens[:, inputs["input_ids"].shape[1] :]
        return [answer.strip() for answer in self.processor.batch_decode(tokens, skip_special_tokens=True)]

    def fingerprint(self) -> str:
        """Of a sample of every weight: enough to notice a retrained model, in a moment even for 13B."""
        flat = (weight.flatten() for weight in self.model.parameters())
        return fingerprint(weight[:: max(1, len(weight) // _SAMPLES_PER_WEIGHT)] for weight in flat)

    def _templated(self, prompt: str) -> str:
        if not self.processor.chat_template:
            return f"{getattr(self.processor, 'image_token', '')}{prompt}"
        turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}
        return self.processor.apply_chat_template([turn], add_generation_prompt=True, tokenize=False)
