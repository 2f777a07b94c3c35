import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..checks import check_batch, check_count
from ..execution.borrowing import frozen_weights, module_modes, plain_execution
from ..execution.precision import compute_dtype, default_batch_size, tuned_pass
from ..execution.taps import Forward, input_of
from ..preprocessing.framing import Framing, Size
from ..preprocessing.normalization import UNNORMALIZED, Normalization
from .families.custom import CustomTower, Reader
from .identity import EncoderIdentity, fingerprint
from .locate import locate
from .tower import Tower, as_size


class Encoder:
    """The vision transformer inside `model`, as a function of [0, 1] images of any size.

    Arguments:
        model: a ViT, a model built around one, or your own wrapper; see docs/models.md.
        feature_layer: indexes like transformers' `hidden_states`. By default, a bare encoder's own
            output, or the layer that a vision-language model reads.
        mean, std: the normalisation to apply. By default a bare model's own, and none for a wrapper.
    """

    def __init__(self, model: nn.Module, feature_layer: int | None = None, mean: Any = None, std: Any = None) -> None:
        self._attach(model, *locate(model), feature_layer, mean, std)

    @classmethod
    def custom(
        cls,
        model: nn.Module,
        *,
        tokens: Reader,
        attention: Reader | None = None,
        size: int | Sequence[int],
        grid: int | Sequence[int],
        mean: Any,
        std: Any,
    ) -> "Encoder":
        """Any other encoder. `tokens(model, pixels)` gives (B, N, d) and `attention(model, pixels)` (B, N).

        `pixels` arrive at `size`, normalised. N is the rows times the columns of `grid`.
        """
        encoder = cls.__new__(cls)
        tower = CustomTower(model, tokens, attention, as_size(size), as_size(grid))
        encoder._attach(model, tower, None, None, mean, std)
        return encoder

    @classmethod
    def of(cls, model: "nn.Module | Encoder") -> "Encoder":
        return model if isinstance(model, Encoder) else cls(model)

    def _attach(
        self,
        model: nn.Module,
        tower: Tower,
        wrapper: nn.Module | None,
        layer: int | None,
        mean: Any,
        std: Any,
    ) -> None:
        self.model = model
        self.tower = tower
        self._wrapper = wrapper
        self._layer = layer
        self._normalization = None if mean is None and std is None else Normalization.of(mean, std)
        self._dtype: torch.dtype | None = None  # set only on the copy that `tuned` yields
        self._resized_by_wrapper: dict[Size, bool] = {}
        self.identity(normalization=False)  # refuses a bad feature layer now

    def tokens(self, x: Tensor) -> Tensor:
        """(B, N, d) patch tokens, differentiable."""
        with self._pass(x) as (forward, pixels):
            return self._one_per_patch(self.tower.tokens(forward, pixels, self.feature_layer), x)

    def attention(self, x: Tensor, layer: int | None = None) -> Tensor:
        """(B, N): the class token's attention to the patches, averaged over heads, in the middle block."""
        with self._pass(x) as (forward, pixels):
            return self._one_per_patch(self.tower.attention(forward, pixels, layer), x)

    def embedding(self, x: Tensor) -> Tensor:
        """(B, d): the class or pooled embedding, projected where the model has CLIP's projection."""
        with self._pass(x) as (forward, pixels):
            return self.tower.embed(pixels if self._wrapper is None else input_of(self.tower.stem, forward))

    def logits(self, x: Tensor) -> Tensor | None:
        """The model's (B, classes) scores, or None if it is not an image classifier."""
        if self._wrapper is None and not self.tower.classifies:
            return None
        with self._pass(x) as (_, pixels):
            output = (self.tower.owner if self._wrapper is None else self._wrapper)(pixels)
        logits = getattr(output, "logits", output)
        return logits if isinstance(logits, Tensor) and logits.ndim == 2 else None

    def grid(self, x: Tensor) -> Size:
        """The patch grid's (rows, columns)."""
        return self.tower.grid(self.framing((x.shape[-2], x.shape[-1])).crop)

    def framing(self, size: Size) -> Framing:
        """An image of the encoder's size is taken as it is; any other as the model's preprocessing would."""
        return Framing((), size) if size == self.tower.size else self.tower.framing(size)

    def frame(self, image: Image.Image) -> Image.Image:
        """An RGB image at the encoder's size."""
        return self.framing((image.height, image.width)).apply_to_image(image)

    def batch_size(self, x: Tensor) -> int:
        rows, columns = self.grid(x)
        return default_batch_size(rows * columns, x.shape[-2] * x.shape[-1], self.device)

    @property
    def device(self) -> torch.device:
        return self.tower.device

    @property
    def feature_layer(self) -> int | None:
        """The index into `hidden_states`, from 0, or None for the output of the final norm."""
        depth = len(self.tower.blocks)
        layer = self.tower.default_layer if self._layer is None else self._layer
        if layer is None:
            return depth if self.tower.final_norm is None else None
        if check_count("feature_layer", layer, minimum=-depth - 1) > depth:
            raise ValueError(f"feature_layer must be at most {depth}, the number of blocks, not {layer}.")
        return layer % (depth + 1)

    @property
    def normalization(self) -> Normalization:
        """What is applied to [0, 1] images before the user's model sees them."""
        found = self._normalization or (self.tower.normalization if self._wrapper is None else UNNORMALIZED)
        if found is None:
            raise ValueError(
                f"{type(self.model).__name__} does not say how its input is normalised. Pass "
                "Encoder(model, mean=..., std=...), or call set_normalization_used(mean, std) on the attack."
            )
        return found

    def identity(self, *, normalization: bool = True, weights: bool = False) -> EncoderIdentity:
        mean, std = self._effective_normalization() if normalization else (None, None)
        digest = fingerprint(self.tower.feature_weights()) if weights else None
        return EncoderIdentity(self.tower.architecture, self.feature_layer, self.tower.size, mean, std, digest)

    def current(self, normalization: Normalization | None = None) -> "Encoder":
        """A copy that follows the model as it is now. `normalization` outranks the model's configuration."""
        encoder = copy.copy(self)
        encoder._normalization = self._normalization or normalization
        encoder._resized_by_wrapper = {}
        if not isinstance(self.tower, CustomTower):
            tower, encoder._wrapper = locate(self.model)
            if tower.module is not self.tower.module or tower.default_layer != self.tower.default_layer:
                encoder.tower = tower
        return encoder

    @contextmanager
    def tuned(self, precision: str = "auto") -> Iterator["Encoder"]:
        """This encoder on the fast path, with gradients to images only, whatever mode the caller is in."""
        encoder = copy.copy(self)
        encoder._dtype = compute_dtype(precision, self.device)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            frozen_weights(self.tower, encoder._dtype),
            plain_execution(self.tower, self._wrapper),
        ):
            yield encoder

    @contextmanager
    def _pass(self, x: Tensor) -> Iterator[tuple[Forward, Tensor]]:
        check_batch(x)
        pixels = x.to(self.device, torch.promote_types(x.dtype, torch.float32))
        size = (x.shape[2], x.shape[3])
        with ExitStack() as stack:
            if self._dtype is None:
                stack.enter_context(plain_execution(self.tower, self._wrapper))
            if size != self.tower.size and not self._wrapper_resizes(size):
                pixels = self.framing(size).apply(pixels)
            pixels = self.normalization.apply(pixels)
            if self._dtype is not None:
                stack.enter_context(tuned_pass(self.tower, self._dtype, len(x)))
            yield partial(self.tower.run if self._wrapper is None else self._wrapper, pixels), pixels

    def _one_per_patch(self, values: Tensor, x: Tensor) -> Tensor:
        rows, columns = self.grid(x)
        if values.shape[:2] != (len(x), rows * columns):
            raise RuntimeError(
                f"Expected {rows} x {columns} patches for each of {len(x)} images, but the model gave the shape "
                f"{tuple(values.shape)}. Turn off anything that drops, merges or adds tokens or images."
            )
        return values

    def _probe_wrapper(self, pixels: Tensor) -> Tensor:
        """What the ViT receives when the wrapper is given `pixels`. No block runs."""
        assert self._wrapper is not None
        devices = [self.device] if self.device.type == "cuda" else []
        with torch.no_grad(), module_modes(self._wrapper), torch.random.fork_rng(devices):
            return input_of(self.tower.stem, partial(self._wrapper, pixels))

    def _wrapper_resizes(self, size: Size) -> bool:
        if self._wrapper is None:
            return False
        if self._dtype is None or size not in self._resized_by_wrapper:  # on the tuned path, ask only once
            seen = self._probe_wrapper(torch.zeros(1, 3, *size, device=self.device))
            self._resized_by_wrapper[size] = seen.shape[2:] == self.tower.size
        return self._resized_by_wrapper[size]

    def _effective_normalization(self) -> tuple[tuple[float, ...] | None, tuple[float, ...] | None]:
        """Ours and the wrapper's together, measured on two grey images."""
        if self._wrapper is None or self.tower.size is None:
            return self.normalization.mean, self.normalization.std
        greys = torch.tensor([0.25, 0.75], device=self.device).view(2, 1, 1, 1).repeat(1, 3, *self.tower.size)
        with plain_execution(self.tower, self._wrapper), torch.autocast(self.device.type, enabled=False):
            try:
                seen = self._probe_wrapper(self.normalization.apply(greys)).float()
            except TypeError as error:
                raise TypeError(
                    f"{type(self._wrapper).__name__} cannot be called on images alone ({error}). "
                    "Pass the vision transformer inside it."
                ) from error
        dark, light = seen.flatten(2).median(2).values[[0, -1]]
        std = 0.5 / (light - dark)
        if not std.isfinite().all() or seen.flatten(2).std(2).max() > 1e-3:
            return None, None  # not a fixed affine map: the wrapper adds noise, pads or standardises
        mean = 0.25 - dark * std
        return tuple(round(v, 5) for v in mean.tolist()), tuple(round(v, 5) for v in std.tolist())
