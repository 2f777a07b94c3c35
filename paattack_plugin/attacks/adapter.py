"""torchattacks' base class, with its model, normalisation and training modes made safe for an Encoder."""

from typing import Any

from torch import Tensor, nn
from torchattacks.attack import Attack

from ..encoders import Encoder
from ..preprocessing.normalization import Normalization


class AttackOnEncoder(Attack):
    eps: float

    def __init__(self, model: nn.Module | Encoder) -> None:
        self._encoder = Encoder.of(model)
        super().__init__(type(self).__name__, self._encoder.model)

    def __call__(self, inputs: Tensor, labels: Any = None) -> Tensor:
        # The base class's version leaves its normalisation flag and the model's modes wrong after an error.
        return self.forward(inputs, labels)

    def set_model(self, model: nn.Module | Encoder) -> None:
        if model is not self._encoder.model:  # the same module keeps its Encoder's options
            self._encoder = Encoder.of(model)
        super().set_model(self._encoder.model)

    @property
    def encoder(self) -> Encoder:
        """The encoder as the next call will run it."""
        self.set_model(self.model)  # it may have been assigned directly
        return self._encoder.current(self._declared_normalization)

    @property
    def input_normalization(self) -> Normalization | None:
        """Inside a MultiAttack, images arrive with their normalisation undone."""
        return self._declared_normalization if self._normalization_applied else None

    def to_pixels(self, images: Tensor) -> Tensor:
        """The caller's images as fp32 pixels."""
        normalization = self.input_normalization
        return images.float() if normalization is None else normalization.undo(images.float())

    def targets(self, images: Tensor, labels: Any) -> Any:
        """What a targeted mode aims each image at."""
        return self.get_target_label(images, labels)

    def range_remedy(self) -> str:
        if self.input_normalization is not None:
            return "That is after undoing the mean and std given to set_normalization_used; check them."
        return (
            "If the batch is already normalised, call atk.set_normalization_used(mean, std); "
            "if it runs to 255, divide it by 255."
        )

    @property
    def _declared_normalization(self) -> Normalization | None:
        return Normalization.of(**self.normalization_used) if self.normalization_used else None

    def _trains(self, module: nn.Module) -> bool:
        """The mode that `set_model_training_mode` asks for."""
        name = type(module).__name__
        held = ("BatchNorm" in name and not self._batchnorm_training) or (
            "Dropout" in name and not self._dropout_training
        )
        return self._model_training and not held
