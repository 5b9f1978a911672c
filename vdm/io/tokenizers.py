"""Reads a `tokenizer.json`."""

from typing import Any

from vdm.errors import UserError


def tokenizer_of(content: bytes, name: str) -> Any:
    """Returns the tokeniser of a `tokenizer.json`, which neither pads nor cuts a text."""
    import tokenizers

    try:
        tokenizer = tokenizers.Tokenizer.from_buffer(content)
    except ValueError as error:
        raise UserError(f"{name} is damaged, or no tokenizer.json: {error}.") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer
