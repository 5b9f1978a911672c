"""The augmentations of Kingma et al. (2021). `conditioning` is 1 for an example that got one."""

import itertools

import numpy as np

from vdm.data.source import Columns, Source, Wrapping
from vdm.data.windows import SCORED
from vdm.errors import UserError

_ON_A_GRID = ("images", "values", "inputs", "input_values", "static_values", SCORED)
_CHANNEL_ORDERS = np.array(list(itertools.permutations(range(3))))


def flip_and_turn(
    batch: Columns, uniforms: np.ndarray, flip: bool = True, turn: bool = True
) -> Columns:
    """Mirrors half of the examples along their last axis, and turns half by 1 to 3 quarters in
    their last two. An input goes with its target. Takes 3 uniforms."""
    flipped = flip & (uniforms[:, 0] < 0.5)
    quarters = np.where(turn & (uniforms[:, 1] < 0.5), 1 + (3 * uniforms[:, 2]).astype(int), 0)

    def changed(given: np.ndarray) -> np.ndarray:
        examples = given.copy()
        examples[flipped] = examples[flipped][..., ::-1, :]
        for count in set(quarters) - {0}:
            examples[quarters == count] = np.rot90(examples[quarters == count], count, (-3, -2))
        return examples

    on_a_grid = {name: changed(batch[name]) for name in _ON_A_GRID if name in batch}
    was_augmented = np.asarray(batch.get("conditioning", 0)) > 0
    return {**batch, **on_a_grid, "conditioning": was_augmented | flipped | (quarters > 0)}


def permute_channels(batch: Columns, uniforms: np.ndarray) -> Columns:
    """Shuffles the three channels of half of the images. Takes 2 uniforms."""
    permuted = uniforms[:, 0] < 0.5
    orders = _CHANNEL_ORDERS[np.where(permuted, (6 * uniforms[:, 1]).astype(int), 0)]
    images = np.take_along_axis(batch["images"], orders[:, None, None], axis=-1)
    return {**batch, "images": images, "conditioning": permuted | (batch["conditioning"] > 0)}


class Augmented(Wrapping):
    def __init__(self, source: Source, flip: bool, turn: bool) -> None:
        super().__init__(source)
        self._flip, self._turn = flip, turn
        for layout in filter(None, (self.layout, self.input_layout)):
            if turn and (len(layout.size) < 2 or layout.size[-1] != layout.size[-2]):
                raise UserError(f"data.turn needs square images, and these are {layout.shape}.")

    @property
    def description(self) -> str:
        chosen = {"flips": self._flip, "turns": self._turn}
        used = " and ".join(name for name, is_on in chosen.items() if is_on)
        return f"{self._source.description}, trained with {used}"

    @property
    def augments(self) -> bool:
        return True

    def augment(self, batch: Columns, uniforms: np.ndarray) -> Columns:
        """Flips and turns by the last three uniforms, which none of our sources uses for itself."""
        batch = self._source.augment(batch, uniforms)
        return flip_and_turn(batch, uniforms[:, -3:], self._flip, self._turn)
