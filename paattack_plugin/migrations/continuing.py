"""What a migrated evaluation folder can be brought up to date with only once a command has its model and victims."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from ..encoders import Encoder
from ..evaluation.respondent import Respondent
from ..evaluation.store import Store, encoder_key
from ..evaluation.victims import TransformersVictim, Victim
from ..evaluation.victims.base import FunctionVictim
from ..evaluation.victims.dialects import dialect_of
from ..evaluation.victims.generating import _NO_PENALTIES
from ..evaluation.victims.local import stock_processor
from ..files import write_bytes
from ..runs import folder
from .attack_folders import upgrade_attack_folder

_SAMPLES_PER_WEIGHT = 4096


def upgrade_attack_folders(store: Store, of_encoder: folder.Settings, encoder: Encoder) -> None:
    """Those that were made against this encoder, so that they go on sharing a worst case with its new ones."""
    for each in store.folders.values():
        if "exact_weights" not in each.settings:
            ran = min((file.precision for file in each.files.values()), default="fp32")
            own = {"feature_layer": each.settings["feature_layer"], "precision": each.settings.get("precision", "auto")}
            settings = {
                **each.settings,
                **of_encoder,
                **own,
                **({"precision": ran} if own["precision"] == "auto" else {}),
            }
            with suppress(ValueError):  # it is another encoder's, or another protocol's
                upgrade_attack_folder(
                    each.dataset, settings, encoder, condition={**each.condition, "encoder": encoder_key(settings)}
                )
    store.forget_folders()


def take_over_answers(respondent: Respondent, change_under: Callable[[str], str | None]) -> None:
    """Give a victim the version 1 answers that may be its own, if it still gives them."""
    store, name, victim = respondent.store, respondent.name, respondent.victim
    runs = dict(zip(reversed(store.run_files()), store.runs(), strict=True))
    old = {
        path: run for path, run in runs.items() if run.versions["paattack_plugin"] == "0.1.0" and name in run.victims
    }
    if not old or respondent.entry.key != respondent.undefended_key or (key := version_1_key(name, victim)) is None:
        return
    for path, run in ((path, run) for path, run in old.items() if run.victims[name].key == key):
        if change := change_under(key):
            if victim.may_change_unseen():
                raise ValueError(f"{change} Give it a new name.")
            return  # version 1 keys did not cover the processor, so these are another victim's
        for log in store.answers(key).folder.glob("*.log"):
            write_bytes(respondent.log.folder / log.name, log.read_bytes())
        run.victims[name].key = respondent.entry.key
        write_bytes(path, run.to_json())


def version_1_key(name: str, victim: Victim) -> str | None:
    """Version 1 asked as the paper's protocol does, but with penalties on, and never saw a defence or an adapter."""
    if not isinstance(victim, TransformersVictim):
        return name if isinstance(victim, FunctionVictim) else None
    model = victim.model
    settings = getattr(model, "generation_config", None)
    penalised = any(getattr(settings, key, None) not in (None, off) for key, off in _NO_PENALTIES.items())
    adapted = hasattr(model, "peft_config") or victim.may_change_unseen()
    if victim.keep_size or penalised or adapted or not dialect_of(model).marks_image:
        return None
    with suppress(OSError, ValueError):  # its key left out the processor, which was the stock one by default
        if stock_processor(model).chat_template == victim.processor.chat_template:
            return _digest_of_samples(model)
    return None


def _digest_of_samples(model: Any) -> str | None:
    if any(weight.is_meta for weight in model.parameters()):
        return None
    flat = (weight.detach().flatten() for weight in model.parameters())
    samples = (weight[:: max(1, len(weight) // _SAMPLES_PER_WEIGHT)].to("cpu", torch.float32) for weight in flat)
    digests = sorted(hashlib.sha256(sample.contiguous().numpy().data).digest() for sample in samples)
    return hashlib.sha256(b"".join(digests)).hexdigest()
