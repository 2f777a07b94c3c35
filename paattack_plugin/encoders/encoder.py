import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from ..checks import check_batch, check_count
from ..execution.borrowing import replaced_forward, replayed, stand_in_weights
from ..execution.precision import compute_dtype, tokens_per_batch, weight_casts
from ..execution.soundness import check_gradients_pass, check_placement
from ..execution.taps import Forward
from ..images import to_tensor
from ..preprocessing.framing import Size
from ..preprocessing.normalization import UNNORMALIZED, Normalization
from ..preprocessing.views import Layout, Views
from .families.custom import CustomTower, ReadFunction
from .feeding import Feeder
from .identity import EncoderIdentity, matches, weights_fingerprint
from .locate import locate
from .reading import Read, Reader, through_wrapper
from .tower import Tower, as_size
from .wrappers import Wrapper

_PIXELS_PER_BATCH = 2**24  # full-size photos outweigh the encoder's activations


class Encoder:
    """The vision transformer inside `model`, as a function of [0, 1] images of any size.

    Arguments:
        model: a ViT, a model built around one, or your own wrapper; see docs/models.md.
        feature_layer: indexes like transformers' `hidden_states`. By default, a bare encoder's own
            output, or the layer that a vision-language model reads.
        mean, std: the normalisation to apply. By default a bare model's own, and none for a wrapper.
        processor: a transformers processor or image processor, or "stock" for the model's own preprocessing.
            Every image then goes through it. With None, a tensor that the model takes goes in as it is.
    """

    def __init__(
        self,
        model: nn.Module,
        feature_layer: int | None = None,
        mean: Any = None,
        std: Any = None,
        processor: Any = None,
    ) -> None:
        self._attach(model, *locate(model), feature_layer, mean, std, processor)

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
    ) -> "Encoder":
        """Any other encoder. `tokens(model, pixels)` gives (B, N, d) and `attention(model, pixels)` (B, N).

        `pixels` arrive at `size`, normalised. N is the rows times the columns of `grid`.
        """
        encoder = cls.__new__(cls)
        tower = CustomTower(model, tokens, attention, as_size(size), as_size(grid))
        encoder._attach(model, tower, None, None, mean, std, None)
        return encoder

    @classmethod
    def of(cls, model: "nn.Module | Encoder") -> "Encoder":
        return model if isinstance(model, Encoder) else cls(model)

    def _attach(
        self, model: nn.Module, tower: Tower, wrapper: Any, layer: int | None, mean: Any, std: Any, processor: Any
    ) -> None:
        self.model = model
        self._layer = layer
        self._normalization = None if mean is None and std is None else Normalization.of(mean, std)
        self._always_preprocesses = processor is not None
        self._processor = None if processor == "stock" else processor
        self._use(tower, wrapper)
        # These are set only on the copy that `tuned` yields.
        self._dtype: torch.dtype | None = None
        self._tuned_feeder: Feeder | None = None
        self.views_at_once: int | None = None
        self.identity(normalization=False)  # refuses a bad feature layer now

    def _use(self, tower: Tower, wrapper: nn.Module | None) -> None:
        if self._processor is not None:
            tower.use_processor(self._processor)
        self.tower = tower
        self._wrapper = None if wrapper is None else Wrapper(wrapper, tower)

    def tokens(self, x: Tensor) -> Tensor:
        """(B, N, d) patch tokens, differentiable. A tiled photo's views follow each other along N."""
        check_batch(x)
        return self.view_layers(x)[:, 0].unflatten(0, (len(x), -1)).flatten(1, 2)

    def attention(self, x: Tensor, layer: int | None = None) -> Tensor:
        """(B, N): the class token's attention to the patches, averaged over heads, in the middle block."""
        check_batch(x)
        return self._reader(lambda forward, views: self.tower.attention(forward, views, layer))(x).reshape(len(x), -1)

    def embedding(self, x: Tensor) -> Tensor:
        """(B, d): the whole image's class or pooled embedding, projected where the model has CLIP's projection."""
        check_batch(x)
        rows = self.view_embeddings(x)
        return rows if len(rows) == len(x) else rows.unflatten(0, (len(x), -1))[:, self.layout(x).whole]

    def logits(self, x: Tensor) -> Tensor | None:
        """The model's (B, classes) scores, or None if it is not an image classifier."""
        if self._wrapper is None and not self.tower.classifies:
            return None
        whole = self.tower.owner if self._wrapper is None else self._wrapper.module
        with self._feeder().plain_execution():
            output = whole(self._feeder().views(x).pixels)
        logits = getattr(output, "logits", output)
        return logits if isinstance(logits, Tensor) and logits.ndim == 2 else None

    @property
    def view_layers(self) -> Reader:
        """Reads (views, layers, N, d): the tokens, then any inner features that the language model reads too."""
        return self._reader(self._read_layers)

    @property
    def view_embeddings(self) -> Reader:
        feeder = self._feeder()
        return self._reader(lambda forward, views: self.tower.embed(through_wrapper(feeder, forward, views)))

    @property
    def view_layers_and_embeddings(self) -> Reader:
        """Both from one pass: a view's row is its flattened layers, then its embedding."""
        embed = self.view_embeddings.read

        def read(forward: Forward, views: Views) -> Tensor:
            with replayed(self.tower.blocks):
                embeddings = embed(forward, views)
                return torch.cat([self._read_layers(forward, views).flatten(1).float(), embeddings.float()], 1)

        return self._reader(read)

    def layout(self, x: Tensor) -> Layout:
        return self._feeder().layout((x.shape[-2], x.shape[-1]))

    def grid(self, x: Tensor) -> Size | None:
        """The rows and columns of a view's patches. Tokens after a projector have no grid."""
        return self.layout(x).grid

    def batch_size(self, x: Tensor) -> int:
        """How many photos of this size suit the device."""
        return max(1, self.views_per_batch(x) // self.layout(x).count)

    def views_per_batch(self, x: Tensor) -> int:
        layout = self.layout(x)
        photos = max(1, _PIXELS_PER_BATCH // (x.shape[-2] * x.shape[-1]))
        return max(1, min(tokens_per_batch(self.device) // layout.tokens, photos * layout.count))

    def frame(self, image: Image.Image) -> Image.Image:
        """An RGB image at the encoder's size."""
        return self._feeder().frame(image)

    def file_tokens(self, image: Image.Image) -> Tensor:
        """(N, d), through the real 8-bit preprocessing."""
        return torch.cat([layers[0] for layers in self.view_layers.of_images([image])])

    def whole_tokens(self, images: Sequence[Image.Image | Tensor]) -> list[Tensor]:
        """Each image's (N, d) tokens in its whole-image view, at the encoder's own size."""
        reader = Reader(self._new_feeder(whole_only=True), self._read_layers, self._dtype, None)
        return [layers[0] for layers in reader.of_images(images)]

    def view_maps(self, image: Image.Image, weights: Tensor) -> tuple[Tensor, Tensor] | None:
        """The whole-image view, and its part of (stages, N) token weights as (stages, rows, columns)."""
        layout = self._feeder().layout((image.height, image.width))
        if layout.grid is None:
            return None
        own = weights.unflatten(-1, (layout.count, -1))[..., layout.whole, :]
        return to_tensor(self.frame(image)), self.tower.to_grid(own, layout.grid)

    def check_reads_as(self, image: Image.Image, pixel_values: Tensor, victim: str) -> None:
        """Refuse a victim whose processor gives the encoder other pixels than the attack does."""
        if not self._feeder().reads_as(image, pixel_values):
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
        found = self._normalization or (self.tower.normalization if self._wrapper is None else UNNORMALIZED)
        if found is None:
            raise ValueError(
                f"{type(self.model).__name__} does not say how its input is normalised. Pass Encoder(model, "
                "processor=...) or Encoder(model, mean=..., std=...), or call set_normalization_used on the attack."
            )
        return found

    def identity(self, *, normalization: bool = True, weights: bool = False) -> EncoderIdentity:
        whole = self.normalization if normalization else None
        if whole and self._wrapper:
            whole = self._wrapper.normalization_after(whole)
        mean, std = (whole.mean, whole.std) if whole else (None, None)
        digest = weights_fingerprint(self._feature_weights()) if weights else None
        tower = self.tower
        return EncoderIdentity(tower.architecture, self.feature_layer, tower.size, mean, std, digest, tower.activation)

    def has_weights(self, digest: str) -> bool:
        """Whether a stored fingerprint, of any format version, is this encoder's."""
        return matches(digest, self._feature_weights())

    def preprocessing(self) -> dict[str, Any]:
        return self.tower.preprocessing()

    def for_files(self, keep_size: bool) -> "Encoder":
        """A copy that preprocesses every image; or, for the paper's protocol, only normalises a framed one."""
        encoder = self.current()
        encoder._always_preprocesses = keep_size
        if not keep_size and (self.tower.reads_projector or encoder._feeder().stock.always_tiles):
            raise ValueError(f"{type(self.model).__name__} has no one input size to bring images to; keep their size.")
        return encoder

    def current(self, normalization: Normalization | None = None) -> "Encoder":
        """A copy that follows the model as it is now. `normalization` outranks the model's configuration."""
        encoder = copy.copy(self)
        encoder._normalization = self._normalization or normalization
        if not isinstance(self.tower, CustomTower):
            tower, wrapper = locate(self.model)
            same = tower.module is self.tower.module and tower.default_layer == self.tower.default_layer
            encoder._use(self.tower if same else tower, wrapper)
        return encoder

    def check_wrapper(self, x: Tensor) -> None:
        self._feeder().check_wrapper((x.shape[-2], x.shape[-1]))

    def check_attackable(self) -> None:
        """Refuse what would run, but be attacked only in part."""
        check_gradients_pass([part for block in self.tower.blocks for part in block.modules()], self.device)
        self.tower.check_attackable(self.view_layers)

    @contextmanager
    def tuned(self, precision: str = "auto", rounded: bool = True) -> Iterator["Encoder"]:
        """This encoder on the fast path, with gradients to images only, whatever mode the caller is in."""
        tower, modules = self.tower, self.tower.vision_modules()
        check_placement(modules)
        encoder = copy.copy(self)
        encoder._dtype = compute_dtype(precision, self.device)
        encoder._tuned_feeder = self._new_feeder(rounded=rounded)
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            stand_in_weights(self.model, weight_casts(modules, tower.blocks, encoder._dtype)),
            encoder._tuned_feeder.plain_execution(),
            ExitStack() as stack,
        ):
            for module, forward in tower.quicker_forwards().items():
                stack.enter_context(replaced_forward(module, forward))
            yield encoder

    def _feeder(self) -> Feeder:
        return self._tuned_feeder or self._new_feeder()

    def _new_feeder(self, rounded: bool = True, whole_only: bool = False) -> Feeder:
        whole_only = whole_only and not self.tower.reads_projector
        return Feeder(self.tower, self._wrapper, self.normalization, self._always_preprocesses, rounded, whole_only)

    def _reader(self, read: Read) -> Reader:
        return Reader(self._feeder(), read, self._dtype, self.views_at_once)

    def _read_layers(self, forward: Forward, views: Views) -> Tensor:
        layers = self.tower.layers(forward, views, self.feature_layer)
        if views.grid and (len(layers), layers.shape[2]) != (len(views), views.grid[0] * views.grid[1]):
            raise RuntimeError(
                f"Expected {views.grid[0]} x {views.grid[1]} patches for each of {len(views)} images, but the model "
                f"gave the shape {tuple(layers[:, 0].shape)}. Turn off whatever drops, merges or adds any, "
                "or supply the tokens with Encoder.custom."
            )
        return layers

    def _feature_weights(self) -> list[Tensor]:
        check_placement(self.tower.vision_modules())
        return self.tower.feature_weights()
