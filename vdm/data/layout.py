"""The shape and the units of an example, and what the user's files call its axes and channels."""

import dataclasses
import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from vdm.errors import UserError
from vdm.io import images

_BYTE_LEVELS, _WHITE_IN_16_BITS = 256, 2**16 - 1


class Manifest(NamedTuple):
    """It holds only what JSON can store, and is empty for a bare array.

    Attributes:
      format: `netcdf`, `nifti`, `table`, or empty for a format that results aren't written in.
      dims, roles, dim_units: Those of the spatial axes, in the order of an example's.
      coordinates: The first example's along each of those axes. Time has none here.
      channels, units: Each channel's.
      affine: For a scan, the matrix from a voxel's index to its place.
      variables: Each one's name, with the name, length and values of its axes that became channels.
      example_dims: The name and the role of each axis that counts examples.
      first_times: The first two, as numbers, if an example has an axis in time.
    """

    format: str = ""
    dims: tuple[str, ...] = ()
    roles: tuple[str, ...] = ()
    dim_units: tuple[str, ...] = ()
    coordinates: tuple[tuple[Any, ...], ...] = ()
    channels: tuple[str, ...] = ()
    units: tuple[str, ...] = ()
    affine: tuple[tuple[float, ...], ...] = ()
    variables: tuple[tuple[str, tuple[Any, ...]], ...] = ()
    example_dims: tuple[tuple[str, str], ...] = ()
    first_times: tuple[float, ...] = ()

    @classmethod
    def of(cls, stored: Mapping[str, Any]) -> "Manifest":
        return cls(**{name: _with_tuples(x) for name, x in stored.items()})

    def coarsened(self, factors: Sequence[int]) -> "Manifest":
        """Returns that of blocks with those sides, each of which lies at its values' mean."""
        times = self.first_times
        if len(times) == 2:
            steps = np.arange(2) * factors[0] + (factors[0] - 1) / 2
            times = tuple((times[0] + (times[1] - times[0]) * steps).tolist())
        coordinates = tuple(map(_block_means, self.coordinates, factors))
        return self._replace(coordinates=coordinates, first_times=times)

    def can_place(self, axis: int, values: Any) -> bool:
        """Says whether those coordinates and its own are numbers that can be compared."""
        own = self.coordinates[axis] if self.coordinates else ()
        are_numbers = all(np.asarray(x).dtype.kind in "fiu" for x in (own, values))
        return are_numbers and len(own) > 1 and len(values) > 0

    def offset(self, axis: int, values: Any) -> int | None:
        """Returns where they begin among its own, if each is within half a cell of one of those."""
        own = np.array(self.coordinates[axis], float)
        first = int(np.abs(own - values[0]).argmin())
        part, cell = own[first : first + len(values)], np.abs(np.diff(own)).max()
        return (
            first if len(part) == len(values) and np.allclose(part, values, 0, cell / 2) else None
        )


def _block_means(values: tuple[Any, ...], factor: int) -> tuple[Any, ...]:
    if factor == 1 or not values or isinstance(values[0], str):
        return values[::factor]
    blocks = np.reshape(values[: len(values) // factor * factor], (-1, factor))
    return tuple(blocks.mean(axis=1).tolist())


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


@dataclasses.dataclass(frozen=True)
class Layout:
    """An example's shape and kind of values, and how the user's files hold it.

    Inside vdm an example always has its channels last.

    Attributes:
      shape: One to three spatial axes, and then the channels.
      levels: Values are the whole numbers below this. With 0 they are any numbers, or NaN.
      is_picture: The levels run from black to white. Other data are measurements, in own units.
      dtype, channel_axis: How the user's own arrays are. The axis is `first`, `last` or `none`.
      value_range: The values that black and white had in a picture's files, if they were given.
      manifest: What the files call the axes and the channels.
      domain: The size of the grid that all examples are windows of, if the model keeps it. It is 1
        along time.
      static_channels: Those of the fields on that grid that every example is given.
    """

    shape: tuple[int, ...]
    levels: int
    is_picture: bool
    dtype: str = ""
    channel_axis: str = "last"
    value_range: tuple[float, ...] = ()
    manifest: Manifest = dataclasses.field(default_factory=Manifest)
    domain: tuple[int, ...] = ()
    static_channels: int = 0

    @property
    def size(self) -> tuple[int, ...]:
        return self.shape[:-1]

    @property
    def channels(self) -> int:
        return self.shape[-1]

    @property
    def channel_names(self) -> tuple[str, ...]:
        """The files' own, or else the channels' numbers."""
        names = self.manifest.channels
        is_named = all(names) and len(set(names)) == self.channels
        return names if is_named else tuple(map(str, range(self.channels)))

    @property
    def column_dtype(self) -> np.dtype:
        """The type of a split's column.

        float32 would round a small change in a large value away.
        """
        return np.min_scalar_type(self.levels - 1) if self.levels else np.dtype(np.float64)

    def with_size(self, size: Any) -> "Layout":
        return dataclasses.replace(self, shape=(*map(int, size), self.channels))

    def start_of(self, size: Sequence[int], coordinates: Sequence[Any]) -> list[int] | None:
        """Returns where on the domain an example starts, or None if that is unknown or outside.

        Along an axis without `coordinates`, only the whole length shows it.
        """
        start = []
        for axis, (length, whole) in enumerate(zip(size, self.domain, strict=True)):
            own = coordinates[axis] if coordinates else ()
            if whole > 1 and self.manifest.can_place(axis, own):
                start.append(self.manifest.offset(axis, own))
            else:
                start.append(0 if whole in (1, length) else None)
        return None if None in start else [x for x in start if x is not None]

    def describe(self) -> str:
        kind = f"{self.levels} levels" if self.levels else "measurements"
        return f"{'×'.join(map(str, self.size))} in {self.channels} channels of {kind}"

    def from_user(self, examples: Any, what: str) -> np.ndarray:
        """Returns [n, …] examples of any size, in the user's order of axes, with channels last."""
        given = np.asarray(examples)
        axes: list[Any] = ["size"] * len(self.size)
        if self.channel_axis != "none":
            axes.insert(0 if self.channel_axis == "first" else len(axes), self.channels)
        fits = given.ndim == 1 + len(axes) and given.dtype.kind in "buif" and given.size > 0
        if not (fits and all(x in ("size", y) for x, y in zip(axes, given.shape[1:], strict=True))):
            raise UserError(
                f"{what} is {given.dtype} of shape {given.shape}, but must be numbers of shape "
                f"[n, {', '.join(map(str, axes))}]."
            )
        if self.is_picture and not (
            given.dtype.kind in "iu" and given.min() >= 0 and given.max() < self.levels
        ):
            raise UserError(f"{what} must be whole numbers from 0 to {self.levels - 1}.")
        return channels_last(given, self.channel_axis, 1)

    def to_user(self, examples: np.ndarray, is_rounded: bool = True) -> np.ndarray:
        """Returns [n, …] examples in the user's order of axes, and in their type."""
        dtype = np.dtype(self.dtype or self.column_dtype)
        if dtype.kind in "iu" and is_rounded:
            limits = np.iinfo(dtype)
            most = self.levels - 1 if self.levels else limits.max
            examples = examples.round().clip(float(limits.min), float(most)).astype(dtype)
        else:
            examples = examples.astype(dtype if dtype.kind == "f" else np.float32)
        return self.in_user_order(examples)

    def in_user_order(self, examples: np.ndarray) -> np.ndarray:
        if self.channel_axis == "none":
            return examples[..., 0]
        return np.moveaxis(examples, -1, 1) if self.channel_axis == "first" else examples

    def render(self, examples: np.ndarray) -> np.ndarray:
        """Returns a picture of each, as uint8 of shape [n, height, width, 1 or 3]."""
        if self.is_picture:
            return images.to_picture(examples, self.levels)
        return images.of_measurements(np.asarray(examples, float))

    def files(self, examples: np.ndarray) -> list[dict[str, bytes]]:
        """Returns each example's files by name, in which `{}` stands for its own."""
        if self.is_picture and self.levels <= _BYTE_LEVELS:
            return [{"{}.png": images.png_bytes(x)} for x in self.render(examples)]
        if self.is_picture and self.channels in (1, 3, 4):
            return [{"{}.png": self._png_in_16_bits(x)} for x in examples]
        pairs = zip(self.to_user(examples), self.render(examples), strict=True)
        return [{"{}.npy": npy_bytes(x), "previews/{}.png": images.png_bytes(y)} for x, y in pairs]

    def _png_in_16_bits(self, picture: np.ndarray) -> bytes:
        import imagecodecs  # Pillow writes 16 bits only of grey.

        black, white = self.value_range or (0, _WHITE_IN_16_BITS)
        if black < 0 or not self.levels - 1 <= white - black <= _WHITE_IN_16_BITS - black:
            black, white = 0, _WHITE_IN_16_BITS
        values = np.rint(black + picture * ((white - black) / (self.levels - 1)))
        return bytes(imagecodecs.png_encode(np.ascontiguousarray(values, np.uint16)))


def channels_last(values: Any, channel_axis: str, leading_axes: int) -> Any:
    if channel_axis == "none":
        return values[..., None]
    return np.moveaxis(values, leading_axes, -1) if channel_axis == "first" else values


def npy_bytes(values: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, np.ascontiguousarray(values), allow_pickle=False)
    return buffer.getvalue()
