"""transformers' vision-language models as victims."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from ...execution.cpu_kernels import CpuKernels
from ...execution.precision import free_memory
from ...images import content_hash, nearest_levels, to_pillow
from ...optional import require
from ...preprocessing.processors import differentiable
from ...preprocessing.rounding import is_rounded
from ..tasks import Question
from .base import LARGEST_BATCH, USUAL_BATCH, placement
from .batching import bytes_of_a_prompt, collate, for_one_image
from .dialects import BLIP_VQA, answer_start, dialect_of, end_tokens, is_encoder_decoder, thinking_off
from .local import LocalVictim, whole_processor
from .prefixes import Prefixes, has_prefixes, unchecked_masks
from .teacher_forcing import Tokens, cross_entropy, forced_logits, spellings
from .vision_cache import each_image_encoded_once, equal_batches_encoded_once, sum_over_one_image

# A checkpoint's own settings apply even without sampling, unless each is turned off.
_NO_PENALTIES = {
    **dict.fromkeys(("repetition_penalty", "encoder_repetition_penalty"), 1.0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "min_length"), 0),
    **dict.fromkeys(("min_new_tokens", "penalty_alpha", "guidance_scale", "exponential_decay_length_penalty")),
    **dict.fromkeys(("sequence_bias", "watermarking_config")),
}
_ANSWER_MARK = "\N{OBJECT REPLACEMENT CHARACTER}"
_GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "return_dict_in_generate": False}
_SHARE_OF_MEMORY = 0.7  # the rest is for the tower, and for longer prompts than the one that was measured


class _Kept(NamedTuple):
    processors: dict[str, Any]  # by image, the one that holds its pixel values
    prefixes: Prefixes | None


class TransformersVictim(LocalVictim):
    """A transformers vision-language model behind its processor, decoding greedily in batches.

    Arguments:
        processor: as you configured it, whole or for images alone. By default the stock one, tiling included.
    """

    _memory: _Kept | None = None
    _unused_in_answering = ("forward", "pixel_values")

    def __init__(self, model: Any, processor: Any = None) -> None:
        if not hasattr(model, "generate"):
            raise TypeError(f"{type(model).__name__} writes no text; name a vision-language model as the victim.")
        self.model = model
        self.processor = whole_processor(model, processor)

    def identity(self) -> dict[str, Any]:
        switches = thinking_off(self.processor)
        return super().identity() | ({"template": switches} if switches else {})

    def prompt(self, question: Question) -> str:
        return dialect_of(self.model).prompt(question, type(self.model).__name__)

    def answer(self, images: list[Image.Image], questions: Sequence[Question], max_new_tokens: int) -> Sequence[str]:
        return self(images, [self.prompt(question) for question in questions], max_new_tokens=max_new_tokens)

    def __call__(self, images: list[Image.Image], prompts: list[str], max_new_tokens: int = 20) -> list[str]:
        if len(images) != len(prompts):
            raise ValueError(f"Give one image for each prompt, not {len(images)} for {len(prompts)}.")
        pads = dialect_of(self.model).pads
        batches = defaultdict(list)
        for index, prompt in enumerate(prompts):
            batches[pads or len(self.processor.tokenizer(prompt)["input_ids"])].append(index)
        answers: dict[int, str] = {}
        is_last_call = self._memory is None
        with torch.no_grad(), self.holding_model(), self.caching_images():
            for batch in batches.values():
                asked = [images[i] for i in batch], [prompts[i] for i in batch]
                with (
                    CpuKernels() if placement(self.model)[0].type == "cpu" else nullcontext(),
                    self._generation_inputs(*asked, max_new_tokens, is_last_call) as inputs,
                ):
                    tokens = self.model.generate(**inputs, **_GREEDY, **_NO_PENALTIES, max_new_tokens=max_new_tokens)
                tokens = tokens[:, answer_start(self.model, inputs["input_ids"].shape[1]) :].cpu()
                answers.update(zip(batch, self.processor.batch_decode(tokens, skip_special_tokens=True), strict=True))
        return [answers[index].strip() for index in range(len(prompts))]

    def inputs(self, images: list[Image.Image], prompts: list[str]) -> Any:
        """The batch that `generate` gets."""
        if not dialect_of(self.model).known:
            processor = self._processor_for((images[0].height, images[0].width))
            return self._processed(processor, images, prompts, padding=True, padding_side="left")
        batch = collate(self._rows(images, prompts)[1], self._pad_token)
        return require("transformers", "vlm").BatchFeature(batch)

    def prompts_at_once(self, image: Image.Image, question: Question, max_new_tokens: int) -> int:
        if (free := free_memory(placement(self.model)[0])) is None:
            return USUAL_BATCH
        tokens = self.inputs([image], [self.prompt(question)])["input_ids"].shape[1] + max_new_tokens
        return max(1, min(LARGEST_BATCH, int(_SHARE_OF_MEMORY * free / bytes_of_a_prompt(self.model, tokens))))

    @contextmanager
    def caching_images(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._memory is None and dialect_of(self.model).known:
                # Code of the user's own may expect a whole prompt in one pass.
                shares = has_prefixes(self.model) and not self.may_change_unseen()
                self._memory = _Kept({}, Prefixes(self.model, self._pad_token, self._on_device) if shares else None)
                stack.callback(delattr, self, "_memory")
                if not shares:
                    stack.enter_context(each_image_encoded_once(self.model))
            yield

    @contextmanager
    def _generation_inputs(
        self, images: list[Image.Image], prompts: list[str], max_new_tokens: int, is_last_call: bool
    ) -> Iterator[dict[str, Any]]:
        if self._memory is None or self._memory.prefixes is None:
            yield self._on_device(self.inputs(images, prompts))
            return
        hashes, rows = self._rows(images, prompts)
        if is_last_call and len(set(hashes)) == len(hashes):  # nothing would be read twice
            yield self._on_device(collate(rows, self._pad_token))
        elif continuing := self._memory.prefixes.continuing(hashes, rows, max_new_tokens):
            with unchecked_masks(self.model):
                yield continuing
        else:
            with each_image_encoded_once(self.model):
                yield self._on_device(collate(rows, self._pad_token))

    def _rows(self, images: list[Image.Image], prompts: list[str]) -> tuple[list[str], list[Any]]:
        """Each prompt's image, by its content hash, and the processor's output."""
        processors = {} if self._memory is None else self._memory.processors
        hash_of = {place: content_hash(image) for place, image in {id(image): image for image in images}.items()}
        hashes, rows = [hash_of[id(image)] for image in images], []
        for key, image, prompt in zip(hashes, images, prompts, strict=True):
            if key not in processors:
                processors[key] = for_one_image(self._processor_for((image.height, image.width)))
            rows.append(self._processed(processors[key], [image], [prompt]))
        return hashes, rows

    @property
    def _pad_token(self) -> int:
        return self.processor.tokenizer.pad_token_id or 0

    def pixel_values(self, image: Image.Image) -> Tensor:
        inputs = self._processed(self._processor_for((image.height, image.width)), [image], [""])
        floats = (value for value in inputs.values() if isinstance(value, Tensor) and value.is_floating_point())
        return inputs["pixel_values"] if "pixel_values" in inputs else next(floats)

    def loss(self, photo: Tensor, questions: Sequence[Question]) -> Tensor:
        """Each question counts the same, and so does each of its references."""
        if any(getattr(type(self), name) is not getattr(TransformersVictim, name) for name in ("__call__", "inputs")):
            raise TypeError(
                f"{type(self).__name__} answers in its own way, so a white-box attack needs its own `loss`."
            )
        shares: dict[tuple[str, tuple[str, ...]], float] = defaultdict(float)
        for question in questions:
            references = [reference.strip() for reference in question.references if reference.strip()]
            for reference in references:
                shares[self.prompt(question), spellings(question, reference)] += 1 / len(references) / len(questions)
        if not shares:
            raise ValueError("A white-box attack needs a reference answer for the image.")
        inputs_for = self._differentiable_inputs(photo)

        def term(prompt: str, answers: tuple[str, ...], share: float) -> Tensor:
            inputs, tokens = inputs_for(prompt), dict.fromkeys(self._tokens(prompt, answer) for answer in answers)
            return share * cross_entropy(lambda start: forced_logits(self.model, [inputs], [start], 0)[0], [*tokens])

        with self.holding_model():
            return sum_over_one_image(self.model, photo, (partial(term, *key, share) for key, share in shares.items()))

    def answer_tokens(self, question: Question, answer: str, ends: bool) -> list[Tokens]:
        tokens, last = self._tokens(self.prompt(question), answer), end_tokens(self.model)
        return [(*tokens, end) for end in last] if ends and last else [tokens]

    def answer_text(self, question: Question, tokens: Tokens) -> str:
        return self.processor.tokenizer.decode(tokens, skip_special_tokens=True).strip()

    def next_logits(
        self, photos: Sequence[Tensor], questions: Sequence[Question], starts: Sequence[Sequence[Tokens]]
    ) -> list[list[Tensor]]:
        """Questions with as many starts go together: one pass of the tower, and one of the language model a start."""
        rows = [self._differentiable_inputs(p)(self.prompt(q)) for p, q in zip(photos, questions, strict=True)]
        batches, pad = defaultdict(list), self._pad_token
        for index, own in enumerate(starts):
            batches[len(own) if dialect_of(self.model).known else index].append(index)
        logits: list[list[Tensor]] = [[] for _ in rows]
        with self.holding_model():
            for batch in batches.values():
                with equal_batches_encoded_once(self.model):
                    for turn in zip(*(starts[index] for index in batch), strict=True):
                        found = forced_logits(self.model, [rows[index] for index in batch], turn, pad)
                        for index, each in zip(batch, found, strict=True):
                            logits[index].append(each)
        return logits

    def _differentiable_inputs(self, photo: Tensor) -> Callable[[str], dict[str, Any]]:
        """The model's inputs for any prompt about this photo."""
        image = to_pillow(nearest_levels(photo[0]))
        processor = self._processor_for((image.height, image.width))
        outputs = differentiable(processor, photo, is_rounded())
        pixels = {k: v for k, v in outputs.items() if isinstance(v, Tensor) and v.is_floating_point()}
        if photo.requires_grad and torch.is_grad_enabled() and not any(v.requires_grad for v in pixels.values()):
            raise TypeError(f"No gradient passes through {type(processor.image_processor).__name__}.")
        processor = for_one_image(processor) if dialect_of(self.model).known else processor
        return lambda prompt: self._on_device({**self._processed(processor, [image], [prompt]), **pixels})

    def _processed(self, processor: Any, images: list[Image.Image], prompts: list[str], **text_options: Any) -> Any:
        texts = [self._templated(prompt) for prompt in prompts]
        start = processor.tokenizer.bos_token
        marks_image = dialect_of(self.model).marks_image
        inputs = processor(
            images=[[image] for image in images] if marks_image else images,
            text=texts,
            add_special_tokens=not (start and texts[0].startswith(start)),
            return_tensors="pt",
            **text_options,
        )
        inputs.pop("labels", None)  # PaliGemma's processor adds them
        return inputs

    def _templated(self, prompt: str, answer: str | None = None) -> str:
        if not self.processor.chat_template:
            mark = getattr(self.processor, "image_token", "") if dialect_of(self.model).marks_image else ""
            return f"{mark}{prompt}" + ("" if answer is None else f" {answer}")
        turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
        if answer is not None:
            turns.append({"role": "assistant", "content": [{"type": "text", "text": answer}]})
        options = {"add_generation_prompt": answer is None, "tokenize": False, **thinking_off(self.processor)}
        return self.processor.apply_chat_template(turns, **options)

    def _tokens(self, prompt: str, answer: str) -> Tokens:
        """The answer as it follows the prompt, with no end token: a model that only goes on talking is not wrong."""
        encode = partial(self.processor.tokenizer.encode, add_special_tokens=False)
        dialect = dialect_of(self.model)
        if not prompt or dialect is BLIP_VQA or dialect.answer_type or is_encoder_decoder(self.model):
            return tuple(encode(answer))  # it starts a sequence, or a line, of its own
        ahead, has_turn, _ = self._templated(prompt, _ANSWER_MARK).rpartition(_ANSWER_MARK)
        ahead = ahead if has_turn else f"{self._templated(prompt)} "  # a template may show only the user's turn
        tokens = encode(ahead + answer)
        shared = takewhile(bool, map(int.__eq__, tokens, encode(ahead)))  # a space may join the answer's first token
        return tuple(tokens[sum(shared) :])
