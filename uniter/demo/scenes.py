"""Scenes of two coloured shapes on a backdrop: their pictures, regions and captions."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {
    "red": "#d62f2f",
    "orange": "#f28c1e",
    "yellow": "#f5d625",
    "green": "#1f8f3d",
    "blue": "#2456d6",
    "purple": "#8436b8",
    "pink": "#f78fc4",
    "brown": "#7a4a21",
    "black": "#161616",
    "white": "#ffffff",
}
BACKDROPS = {
    "sand": "#e6d3a3",
    "grass": "#a9d18e",
    "water": "#9ccfe6",
    "snow": "#eef2f7",
    "stone": "#a8a8a8",
    "clay": "#d9a085",
}


def _ring(corners: int, inner: float = 1, turn: float = 0) -> np.ndarray:
    """(corners, 2) points around the unit square's centre; every other one at radius `inner`."""
    angles = 2 * np.pi * (np.arange(corners) / corners + turn)
    radii = np.where(np.arange(corners) % 2, inner, 1)
    points = np.stack([np.sin(angles), -np.cos(angles)], axis=1) * radii[:, None]
    return (points - points.min(0)) / np.ptp(points, axis=0)


SHAPES = {
    "circle": _ring(48),
    "square": _ring(4, turn=1 / 8),
    "triangle": _ring(3),
    "diamond": _ring(4),
    "pentagon": _ring(5),
    "hexagon": _ring(6),
    "star": _ring(10, inner=0.42),
    "sun": _ring(24, inner=0.7),
}
TEMPLATES = (
    "the {left} beside the {right} on {backdrop}",
    "on {backdrop} the {left} meets the {right}",
)
WIDTH, HEIGHT = 240, 160
FEATURE_WIDTH = 64
_NOISE = 0.3
_LOOKS = {
    word: np.random.default_rng(number).normal(size=FEATURE_WIDTH)
    for number, word in enumerate([*COLOURS, *SHAPES, *BACKDROPS])
}


@dataclass(frozen=True)
class Thing:
    colour: str
    shape: str
    x: int  # of the top left corner, in pixels
    y: int
    side: int

    def __str__(self) -> str:
        return f"{self.colour} {self.shape}"


@dataclass(frozen=True)
class Scene:
    """Colours, shapes and backdrop are drawn independently, so no word gives another away."""

    backdrop: str
    things: tuple[Thing, ...]  # left, right

    @classmethod
    def random(cls, generator: np.random.Generator) -> Self:
        things = []
        for left_edge in (0, WIDTH // 2):
            side = int(generator.integers(50, 100))
            x = left_edge + int(generator.integers(4, WIDTH // 2 - side - 4))
            y = int(generator.integers(4, HEIGHT - side - 4))
            colour, shape = (str(generator.choice(list(words))) for words in (COLOURS, SHAPES))
            things.append(Thing(colour, shape, x, y, side))
        return cls(str(generator.choice(list(BACKDROPS))), tuple(things))

    def captions(self) -> list[str]:
        left, right = self.things
        return [text.format(left=left, right=right, backdrop=self.backdrop) for text in TEMPLATES]

    def arrays(self, generator: np.random.Generator) -> dict[str, np.ndarray]:
        """Like a detector's output: the whole picture, then each thing, as noisy sums of looks."""
        looks = [_LOOKS[self.backdrop]]
        looks += [_LOOKS[thing.colour] + _LOOKS[thing.shape] for thing in self.things]
        boxes = [(0, 0, WIDTH, HEIGHT, WIDTH, HEIGHT)]
        boxes += [(t.x, t.y, t.x + t.side, t.y + t.side, t.side, t.side) for t in self.things]
        classes = [0, *(1 + list(SHAPES).index(thing.shape) for thing in self.things)]
        return {
            "features": looks + generator.normal(scale=_NOISE, size=(len(looks), FEATURE_WIDTH)),
            "norm_bb": np.array(boxes) / ([WIDTH, HEIGHT] * 3),
            "soft_labels": np.eye(len(SHAPES) + 1)[classes],
        }

    def picture(self) -> Image.Image:
        scale = 2  # drawn large, then reduced, for smooth edges
        image = Image.new("RGB", (WIDTH * scale, HEIGHT * scale), BACKDROPS[self.backdrop])
        for thing in self.things:
            corners = (SHAPES[thing.shape] * thing.side + (thing.x, thing.y)) * scale
            ImageDraw.Draw(image).polygon(
                corners.ravel().tolist(), COLOURS[thing.colour], "#333333"
            )
        return image.reduce(scale)
