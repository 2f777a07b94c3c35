import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..checks import check_batch, check_count
from ..defences import Defence, DefenceSpec
from ..execution.borrowing import module_modes, plain_execution, replaced_forward, stand_in_weights
from ..execution.precision import compute_dtype, weight_casts
from ..execution.soundness import check_placement
from ..photos import size_of
from ..preprocessing.framing import Size
from ..preprocessing.normalization import UNNORMALIZED, Normalization
from ..preprocessing.views import Layout
from .batching import BatchSize
from .families.custom import CustomTower, ReadFunction
from .feeding import Feeder
from .identity import EncoderIdentity, weights_fingerprint
from .locate import locate
from .session import Session
from .tower import Tower, as_size
from .wrappers import Wrapper


@dataclass(frozen=True, init=False, eq=False, repr=False)
class Encoder:
    """The vision transformer inside `model`, as a function of [0, 1] images of any size. It never changes.

    Arguments:
        model: a ViT, a model built around one, or your own wrapper; see docs/models.md.
        feature_layer: indexes like transformers' `hidden_states`. By default, a bare encoder's own
            output, or the layer that a vision-language model reads.
        mean, std: the normalisation to apply. By default a bare model's own, and none for a wrapper.
        processor: a transformers processor or image processor, or "stock" for the model's own preprocessing.
            Every image then goes through it. With None, a tensor that the model takes goes in as it is.
        defence: what the deployed model first does to a photo: a name such as "jpeg:75", a Defence, or a function.
    """

    model: nn.Module
    tower: Tower
    wrapper: Wrapper | None
    defence: Defence | None
    always_preprocesses: bool  # a photo of the encoder's size too
    _layer: int | None
    _normalization: Normalization | None
    _processor: Any

    def __init__(
        self,
        model: nn.Module,
        feature_layer: int | None = None,
        mean: Any = None,
        std: Any = None,
        processor: Any = None,
        defence: DefenceSpec = None,
    ) -> None:
        self._describe(model, *locate(model), feature_layer, mean, std, processor, defence)

    @classmethod
    def custom(
        cls,
        model: nn.Module,
        *,
        tokens: ReadFunction,
        attention: ReadFunction | None = None,
        size: int | Sequence[int],
        grid: int | Sequence[int],
        mean: Any,
        std: Any,
        defence: DefenceSpec = None,
    ) -> "Encoder":
        """Any other encoder. `tokens(model, pixels)` gives (B, N, d) and `attention(model, pixels)` (B, N).

        `pixels` arrive at `size`, normalised. N is the rows times the columns of `grid`.
        """
        encoder = cls.__new__(cls)
        tower = CustomTower(model, tokens, attention, as_size(size), as_size(grid))
        encoder._describe(model, tower, None, None, mean, std, None, defence)
        return encoder

    @classmethod
    def of(cls, model: "nn.Module | Encoder") -> "Encoder":
        return model if isinstance(model, Encoder) else cls(model)

    def tokens(self, x: Tensor) -> Tensor:
        """(B, N, d) patch tokens, differentiable. A tiled photo's views follow each other along N."""
        check_batch(x)
        return Session(self).tokens(x)

    def attention(self, x: Tensor, layer: int | None = None) -> Tensor:
        """(B, N): the class token's attention to the patches, averaged over heads, in the middle block."""
        check_batch(x)
        return Session(self).attention(x, layer)

    def embedding(self, x: Tensor) -> Tensor:
        """(B, d): the whole image's class or pooled embedding, projected where the model has CLIP's projection."""
        check_batch(x)
        return Session(self).embedding(x)

    def logits(self, x: Tensor) -> Tensor | None:
        """The model's (B, classes) scores, or None if it is not an image classifier."""
        return Session(self).logits(x)

    @contextmanager
    def session(
        self,
        precision: str = "auto",
        *,
        cast: bool = True,
        rounded: bool = True,
        batch_size: int | None = None,
        training: Callable[[nn.Module], bool] = lambda _: False,
    ) -> Iterator[Session]:
        """Borrow the model for the fast path, with gradients to images only, whatever mode the caller is in.

        Without `cast` the weights keep their dtypes. Without `rounded`, photos keep changes of under one level.
        """
        tower, modules = self.tower, self.tower.vision_modules()
        check_placement(modules)
        dtype = compute_dtype(precision, self.device)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            stand_in_weights(self.model, weight_casts(modules, tower.blocks, dtype) if cast else {}),
            module_modes(self.model, training),
            plain_execution(tower.module, tower.stem, None if self.wrapper is None else self.wrapper.module),
            ExitStack() as stack,
        ):
            for module, forward in tower.quicker_forwards().items():
                stack.enter_context(replaced_forward(module, forward))
            yield Session(self, dtype, rounded, batch_size)

    def batch_size(self, x: Tensor) -> int:
        """How many photos of this size suit the device."""
        return BatchSize(self.device).photos(self.layout(x))

    def layout(self, x: Tensor) -> Layout:
        return Feeder(self).layout(size_of(x))

    def grid(self, x: Tensor) -> Size | None:
        """The rows and columns of a view's patches. Tokens after a projector have no grid."""
        return self.layout(x).grid

    def frame(self, image: Image.Image) -> Image.Image:
        """An RGB image at the encoder's size."""
        return Feeder(self).frame(image)

    def check_reads_as(self, image: Image.Image, pixel_values: Tensor, victim: str) -> None:
        """Refuse a victim whose processor gives the encoder other pixels than the attack does."""
        if not Feeder(self).reads_as(image, pixel_values):
            raise ValueError(
                f"The processor of {victim} is configured differently from the attacked model's, so most of the "
                "attack would be lost. Set the attacked model's to match the victim's, with --processor or "
                "Encoder(model, processor=...)."
            )

    @property
    def device(self) -> torch.device:
        return self.tower.device

    @property
    def processor(self) -> Any:
        return self.tower.processor

    @property
    def is_random(self) -> bool:
        """Whether the defence or the user's wrapper is. A session also notices a model that draws numbers itself."""
        return bool((self.defence and self.defence.is_random) or (self.wrapper and self.wrapper.is_random()))

    @property
    def feature_layer(self) -> int | None:
        """The index into `hidden_states`, from 0, or None for the output of the final norm or the projector."""
        if self.tower.reads_projector:
            if self._layer is not None:
                raise ValueError(f"A {self.tower.kind} is read where its language model reads; drop feature_layer.")
            return None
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
        found = self._normalization or (self.tower.normalization if self.wrapper is None else UNNORMALIZED)
        if found is None:
            raise ValueError(
                f"{type(self.model).__name__} does not say how its input is normalised. Pass Encoder(model, "
                "processor=...) or Encoder(model, mean=..., std=...), or call set_normalization_used on the attack."
            )
        return found

    def identity(self, *, normalization: bool = True, weights: bool = False) -> EncoderIdentity:
        whole = self.normalization if normalization else None
        if whole and self.wrapper:
            whole = self.wrapper.normalization_after(whole)
        mean, std = (whole.mean, whole.std) if whole else (None, None)
        tower, digest = self.tower, None
        if weights:
            check_placement(tower.vision_modules())
            digest = weights_fingerprint(tower.feature_weights())
        return EncoderIdentity(tower.architecture, self.feature_layer, tower.size, mean, std, digest, tower.activation)

    def preprocessing(self) -> dict[str, Any]:
        return self.tower.preprocessing()

    def with_defence(self, defence: DefenceSpec) -> "Encoder":
        """This encoder behind that defence in place of its own, or behind none."""
        return self._with(defence=Defence.of(defence))

    def for_files(self, keep_size: bool) -> "Encoder":
        """One that preprocesses every image; or, for the paper's protocol, only normalises a framed one."""
        encoder = self.current()._with(always_preprocesses=keep_size)
        if not keep_size and (self.tower.reads_projector or Feeder(encoder).stock.always_tiles):
            raise ValueError(f"{type(self.model).__name__} has no one input size to bring images to; keep their size.")
        return encoder

    def current(self, normalization: Normalization | None = None) -> "Encoder":
        """One that follows the model as it is now. `normalization` outranks the model's configuration."""
        encoder = self._with(_normalization=self._normalization or normalization)
        if isinstance(self.tower, CustomTower):
            return encoder
        tower, wrapper = locate(self.model)
        same = tower.module is self.tower.module and tower.default_layer == self.tower.default_layer
        return encoder._with(**_parts(self.tower if same else tower, wrapper, self._processor))

    def _describe(
        self,
        model: nn.Module,
        tower: Tower,
        wrapper: nn.Module | None,
        layer: int | None,
        mean: Any,
        std: Any,
        processor: Any,
        defence: DefenceSpec,
    ) -> None:
        given = None if processor == "stock" else processor
        vars(self).update(
            model=model,
            **_parts(tower, wrapper, given),
            defence=Defence.of(defence),
            always_preprocesses=processor is not None,
            _layer=layer,
            _normalization=None if mean is None and std is None else Normalization.of(mean, std),
            _processor=given,
        )
        self.identity(normalization=False)  # refuses a bad feature layer now

    def _with(self, **fields: Any) -> "Encoder":
        encoder = copy.copy(self)
        vars(encoder).update(fields)
        return encoder


def _parts(tower: Tower, wrapper: nn.Module | None, processor: Any) -> dict[str, Any]:
    if processor is not None:
        tower.use_processor(processor)
    return {"tower": tower, "wrapper": None if wrapper is None else Wrapper(wrapper, tower)}
