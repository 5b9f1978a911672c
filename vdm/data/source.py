"""What a data set has to offer."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from vdm.data.given import GivenReader
from vdm.data.layout import Layout
from vdm.data.regions import Places

Columns = Mapping[str, np.ndarray]  # The first axis is the example.

# Uniform numbers per example that `Source.augment` is given.
AUGMENT_DRAWS = 8
NO_LABEL = -1


class Source(abc.ABC):
    """A data set. Its shapes are known from the start, and only `load` reads anything.

    Attributes:
      image_shape: One to three spatial axes, such as the height and the width, and the channels.
      levels: Values are the whole numbers from 0 to `levels` − 1. With 0 they are measurements: any
        numbers, of which NaN is missing.
      input_layout: For pairs, that of the field `inputs`.
      makes_validation: `load` itself cuts out the validation split that the config asks for.
      description: Names the data in results.
      is_streamed: `load` found the data too large to cache.
      has_official_test: The test split is a published one. It is evaluated whole, even where the
        training split has copies of its examples.
      found: What reading has found out, by the config's dotted key. `data.layout` is there once the
        source is built, and `data.dead_links` once it has loaded.
      fitted: Values of keys that suit what `load` has read. A new run is made with those.
      is_cropped: Its examples are windows of larger ones.
      has_whole_pictures: A split's rows are pictures of any size, as `data.windows` has them.
      given: Reads the files that are given beside the data, such as `--input`.
    """

    image_shape: tuple[int, ...]
    levels: int = 256
    input_layout: Layout | None = None
    makes_validation: bool = False
    is_streamed: bool = False
    has_official_test: bool = False
    found: Mapping[str, Any] = {}
    fitted: Mapping[str, Any] = {}
    is_cropped: bool = False
    has_whole_pictures: bool = False
    given: GivenReader

    @property
    def description(self) -> str:
        return type(self).__name__

    @property
    def layout(self) -> Layout:
        shape = tuple(self.image_shape)
        return Layout(shape, self.levels, is_picture=self.levels > 0 and len(shape) == 3)

    @property
    def augments(self) -> bool:
        return type(self).augment is not Source.augment

    @abc.abstractmethod
    def load(self) -> Mapping[str, Columns]:
        """Returns the splits `train` and `test`, each a dict of arrays such as `images`.

        There may be a `validation` split too.
        """

    def places(self) -> Mapping[str, Places]:
        """Returns where each split's values lie in longer measurements. Called after `load`."""
        return {}

    def facts(self) -> Mapping[str, Any]:
        """Returns what `--mode=data` should add to its result, such as `skipped`.

        Called after `load`.
        """
        return {}

    def previews(self, splits: Sequence[Mapping[str, Any]]) -> Mapping[str, np.ndarray]:
        """Returns further pictures for `--mode=data`, by name. The training split comes first."""
        return {}

    def augment(self, batch: Columns, uniforms: np.ndarray) -> Columns:
        """Returns a training batch, changed at random.

        `uniforms` is [n, 8], and the only randomness.
        """
        return batch


class Wrapping(Source):
    """A source that passes on to another whatever a subclass doesn't change."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self.image_shape, self.levels = source.image_shape, source.levels
        self.input_layout, self.makes_validation = source.input_layout, source.makes_validation
        self.found, self.is_cropped = source.found, source.is_cropped
        self.has_whole_pictures = source.has_whole_pictures

    @property
    def layout(self) -> Layout:
        return self._source.layout

    @property
    def augments(self) -> bool:
        return self._source.augments

    def facts(self) -> Mapping[str, Any]:
        return self._source.facts()

    def places(self) -> Mapping[str, Places]:
        return self._source.places()

    def load(self) -> Mapping[str, Columns]:
        splits = self._source.load()
        self.has_official_test, self.fitted = self._source.has_official_test, self._source.fitted
        self.is_streamed, self.found = self._source.is_streamed, self._source.found
        return splits

    def augment(self, batch: Columns, uniforms: np.ndarray) -> Columns:
        return self._source.augment(batch, uniforms)
