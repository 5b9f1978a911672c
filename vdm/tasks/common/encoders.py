"""The frozen encoder that a config names: a pretrained one, or the user's own function."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.errors import UserError
from vdm.io import files
from vdm.pretrained.dinov2 import ImageEncoder
from vdm.pretrained.hub import Repository
from vdm.pretrained.text import Embeddings, TextEncoder


def of_text(model: ConfigDict, length: int) -> "TextEncoder | _OwnText":
    if plugins.is_user_code(model.text_encoder):
        return _OwnText(model, length)
    repository = Repository(model.text_encoder, "model.text_encoder", ("tokenizer.json",))
    return TextEncoder(repository, length)


def of_images(model: ConfigDict, shape: tuple[int, ...]) -> "ImageEncoder | _OwnImages":
    if plugins.is_user_code(model.image_encoder):
        return _OwnImages(model, shape)
    repository = Repository(model.image_encoder, "model.image_encoder")
    return ImageEncoder(repository, model.image_encoder_size)


class _Own:
    def __init__(self, model: ConfigDict, key: str, **settings: Any) -> None:
        self._key, args = f"model.{key}", model[f"{key}_args"].to_dict()
        part, self._file = plugins.find(self._key, model[key], {}), plugins.split(model[key])[0]
        # A class loads its weights once, and its instance is called.
        make = plugins.build if inspect.isclass(part) else plugins.bind
        self._encode = make(part, f"{self._key}_args", args, **settings)
        self._made_by = ascii([files.digest(self._file), plugins.split(model[key])[1], args])

    def _tokens(self, inputs: Any) -> np.ndarray:
        try:
            tokens = np.asarray(self._encode(inputs), np.float32)
        except Exception as error:
            raise plugins.failure_in(self._file, error) from error
        if tokens.ndim != 3 or len(tokens) != len(inputs):
            raise UserError(
                f"{self._key} gave {tokens.shape}, and not [{len(inputs)}, tokens, width]."
            )
        return tokens


class _OwnText(_Own):
    def __init__(self, model: ConfigDict, length: int) -> None:
        super().__init__(model, "text_encoder", length=length)
        self._length, empty = length, self._tokens([""])
        if not empty.any():
            raise UserError(f"{self._key} must give the empty text a token that isn't all zeros.")
        self.width, self.digest = empty.shape[-1], f"{self._made_by} {empty.tobytes().hex()}"

    def __call__(self, texts: Sequence[str]) -> Embeddings:
        tokens = self._tokens(list(texts))
        if tokens.shape[1] > self._length:
            raise UserError(f"{self._key} gave {tokens.shape[1]} tokens. Raise model.text_length.")
        tokens = np.pad(tokens, ((0, 0), (0, self._length - tokens.shape[1]), (0, 0)))
        return Embeddings(tokens, np.asarray(tokens.any(axis=-1)))

    def too_long(self, texts: Sequence[str]) -> list[str]:
        return []

    def fitting_length(self, texts: Sequence[str], most: int) -> int:
        return self._length


class _OwnImages(_Own):
    def __init__(self, model: ConfigDict, shape: tuple[int, ...]) -> None:
        super().__init__(model, "image_encoder")
        grey = self._tokens(np.full((1, *shape), 128, np.uint8))
        self.shape, self.digest = grey.shape[1:], f"{self._made_by} {grey.tobytes().hex()}"

    def __call__(self, pictures: np.ndarray) -> np.ndarray:
        return self._tokens(pictures)
