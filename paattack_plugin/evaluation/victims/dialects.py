"""How each family of transformers models is asked, by its documented call."""

import re
from dataclasses import dataclass
from typing import Any

from ..tasks import Question


@dataclass(frozen=True)
class Dialect:
    """The defaults are those of an instruction-tuned model, which gets the task's prompt as it is."""

    follows_instructions: bool = True
    question: str | None = "{}"  # for a model that does not; None if it takes no questions
    caption: str | None = ""  # likewise; None if it writes no captions
    marks_image: bool = True  # False: the processor adds any image tokens itself
    pads: bool = True  # False: it ignores the mask, so a batch holds prompts of one length
    answer_type: int = 0  # the `token_type_ids` of an answer
    reads_image_first: bool = False  # True: its states of an image do not depend on the prompt that follows
    known: bool = True  # False: how its processor and tower lay out a batch has not been checked

    def prompt(self, question: Question, model_name: str) -> str:
        if self.follows_instructions:
            return question.prompt
        text = question.bare_prompt
        form = self.question if text else self.caption
        if form is None:
            cannot = "answers no questions; score its captions" if text else "writes no captions; ask it questions"
            raise ValueError(f"{model_name} {cannot}, or choose another victim.")
        return form.format(text)


_CHATS = ("llava", "llava_next", "llava_onevision", "idefics3", "smolvlm", "internvl", "qwen2_5_vl", "qwen3_vl")
_DIALECTS = {
    **dict.fromkeys((*_CHATS, "gemma3"), Dialect(reads_image_first=True)),
    "instructblip": Dialect(marks_image=False),
    "paligemma": Dialect(False, "answer en {}", "caption en", answer_type=1),
    "blip-2": Dialect(False, "Question: {} Answer:", marks_image=False),
}
BLIP_VQA = Dialect(False, caption=None, marks_image=False, pads=False)
BLIP_CAPTIONER = Dialect(False, question=None, marks_image=False, pads=False)


def dialect_of(model: Any) -> Dialect:
    if model.config.model_type == "blip":
        return BLIP_VQA if hasattr(model, "text_encoder") else BLIP_CAPTIONER
    return _DIALECTS.get(model.config.model_type, Dialect(known=False))


def is_encoder_decoder(model: Any) -> bool:
    return bool(getattr(model, "language_model", model).config.is_encoder_decoder or model.config.is_encoder_decoder)


def thinking_off(processor: Any) -> dict[str, bool]:
    """The switches by which the chat template, if it has any, asks for an answer with no reasoning."""
    found = re.findall(r"\benable_thinking\b|(?<![.\w])thinking(?= is (?:not )?defined)", str(processor.chat_template))
    return dict.fromkeys(sorted(found), False)


def end_tokens(model: Any) -> list[int]:
    """Those at which `generate` stops."""
    if model.config.model_type == "blip":
        return [model.config.text_config.sep_token_id]
    writer = model.language_model if hasattr(getattr(model, "language_model", None), "generate") else model
    stated = writer.generation_config.eos_token_id
    return [stated] if isinstance(stated, int) else list(stated or ())


def answer_start(model: Any, prompt_length: int) -> int:
    """Where the answer begins in what `generate` returns."""
    if (dialect := dialect_of(model)) is BLIP_VQA or is_encoder_decoder(model):
        return 1  # after the decoder's start token
    return prompt_length - 1 if dialect is BLIP_CAPTIONER else prompt_length  # which drops the prompt's end token
