"""Generated guidance: "dead leaves", random overlapping shapes with a photo's spread of scales."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw

from ..preprocessing.framing import Size

_SHAPES = 400


@dataclass(frozen=True)
class DeadLeaves:
    """A data set whose images are drawn when they are asked for."""

    size: Size
    count: int
    seed: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Image.Image:
        return _draw(self.size, np.random.default_rng([self.seed, range(self.count)[index]]))


def _draw(size: Size, random: np.random.Generator) -> Image.Image:
    height, width = size
    palette = [tuple(colour) for colour in random.integers(0, 256, (random.integers(2, 12), 3)).tolist()]
    image = Image.new("RGB", (width, height), palette[0])
    draw = ImageDraw.Draw(image)
    smallest = random.uniform(0.01, 0.08) * min(size)
    radii = np.minimum(smallest / np.sqrt(1 - random.random(_SHAPES)), min(size) / 2)  # density 1 / r^3
    kinds = random.dirichlet([0.5] * 3)
    for radius in np.maximum(radii, 1).tolist():
        x, y = random.uniform(0, width), random.uniform(0, height)
        colour = palette[random.integers(len(palette))]
        sides = (0, 3, 4)[random.choice(3, p=kinds)]
        if sides:
            draw.regular_polygon((x, y, radius), sides, rotation=int(random.integers(360)), fill=colour)
        else:
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image
