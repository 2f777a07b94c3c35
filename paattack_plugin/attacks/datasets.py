"""torchattacks' `save` and `load`, for loaders that yield labels, captions or neither."""

import math
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader, StackDataset

from ..checks import check_choice, whole_levels
from ..execution.borrowing import borrowed
from ..files import StrPath, atomic_file
from ..images import nearest_levels, to_uint8
from ..preprocessing.normalization import Normalization
from ..prototypes.guidance import image_of
from .adapter import AttackOnEncoder

FORMAT_VERSION = 1


class SavesDatasets(AttackOnEncoder):
    def save(
        self,
        data_loader: Iterable[Any],
        save_path: StrPath | None = None,
        verbose: bool = True,
        return_verbose: bool = False,
        save_predictions: bool = False,
        save_clean_inputs: bool = False,
        save_type: str = "float",
    ) -> tuple[float, float, float] | None:
        """Attack every batch and store the results as [0, 1] floats or, within eps, as 8-bit levels.

        `return_verbose` gives torchattacks' robust accuracy, mean L2 of the misclassified images and
        seconds of the last batch. Without a classifier and labels the accuracy is NaN and L2 covers all.
        """
        check_choice("save_type", save_type, ("float", "int"))
        if save_type == "int" and self.eps:
            whole_levels(self.eps)
        columns: dict[str, list[Any]] = {}
        correct: list[bool] = []
        distances: list[float] = []
        seconds = math.nan
        try:
            for batch in data_loader:
                started = time.perf_counter()
                inputs = image_of(batch)
                labels = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
                outputs = self(inputs, labels)
                scored = (verbose or return_verbose) and isinstance(labels, Tensor) and labels.ndim == 1
                predictions = _predict(self, outputs) if scored or save_predictions else None
                if save_predictions and predictions is None:
                    raise ValueError(f"save_predictions needs a classifier, and {self.model_name} is not one.")
                l2 = (outputs.cpu().float() - inputs.cpu()).flatten(1).norm(dim=1)
                if scored and predictions is not None:
                    right = predictions == cast(Tensor, labels).cpu()
                    correct += right.tolist()
                    l2 = l2[~right]
                distances += l2.tolist()
                if save_path is not None:
                    adversarial, clean = (self.to_pixels(x.detach()).clamp(0, 1).cpu() for x in (outputs, inputs))
                    if save_type == "int":
                        adversarial, clean = to_uint8(adversarial, clean, self.eps), nearest_levels(clean)
                    row = {
                        "adv_inputs": adversarial,
                        "labels": _per_image(labels),
                        "preds": predictions if save_predictions else None,
                        "clean_inputs": clean if save_clean_inputs else None,
                    }
                    for name, values in row.items():
                        if values is not None:
                            columns.setdefault(name, []).append(values)
                seconds = time.perf_counter() - started
        finally:  # the finished batches survive an error or Ctrl-C
            if save_path is not None and columns:
                stored = {name: _joined(batches) for name, batches in columns.items()}
                with atomic_file(Path(save_path)) as file:
                    torch.save({**stored, "save_type": save_type, "format_version": FORMAT_VERSION}, file)
        accuracy, distance = 100 * _mean(correct), _mean(distances)
        if verbose:
            print(f"Robust accuracy: {accuracy:.2f} % / L2: {distance:.5f}" if correct else f"L2: {distance:.5f}")
        return (accuracy, distance, seconds) if return_verbose else None

    @staticmethod
    def load(
        load_path: StrPath,
        batch_size: int = 128,
        shuffle: bool = False,
        normalize: dict[str, Any] | None = None,
        load_predictions: bool = False,
        load_clean_inputs: bool = False,
    ) -> DataLoader:
        """Batches of [images, labels if any were saved, predictions and clean images if asked for]."""
        stored = torch.load(load_path, weights_only=True)
        if stored.get("format_version", FORMAT_VERSION) > FORMAT_VERSION:
            raise ValueError(f"{load_path} comes from a newer release; upgrade paattack_plugin.")
        wanted = {"labels": "labels" in stored, "preds": load_predictions, "clean_inputs": load_clean_inputs}
        names = ["adv_inputs", *(name for name, want in wanted.items() if want)]
        for name in names:
            if name not in stored:
                raise ValueError(f"{load_path} holds no {name}; ask for them when you call save.")
            if name.endswith("_inputs"):
                pixels = stored[name] / 255 if stored["save_type"] == "int" else stored[name]
                stored[name] = Normalization.of(**normalize).apply(pixels) if normalize else pixels
        return DataLoader(StackDataset(*(stored[name] for name in names)), batch_size, shuffle)


def _predict(attack: AttackOnEncoder, images: Tensor) -> Tensor | None:
    """The class of each image, fed as the attack feeds it. None if the model gives no logits."""
    encoder = attack.encoder
    with torch.no_grad(), borrowed(attack.model):
        logits = encoder.logits(attack.to_pixels(images))
    return None if logits is None else logits.argmax(1).cpu()


def _per_image(labels: Any) -> Any:
    """Undo the default collation, which turns each image's several captions into several lists."""
    if isinstance(labels, Tensor):
        return labels.detach().cpu()
    if isinstance(labels, Mapping):
        return [dict(zip(labels, row, strict=True)) for row in zip(*map(_per_image, labels.values()), strict=True)]
    if isinstance(labels, list) and labels and isinstance(labels[0], tuple | Tensor):
        return [list(row) for row in zip(*labels, strict=True)]
    return labels


def _joined(batches: list[Any]) -> Any:
    return torch.cat(batches) if isinstance(batches[0], Tensor) else [item for batch in batches for item in batch]


def _mean(values: list[Any]) -> float:
    return sum(values) / len(values) if values else math.nan
