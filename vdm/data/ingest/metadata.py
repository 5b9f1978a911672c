"""Removes a PNG's or a JPEG's metadata, since a fault in it makes Pillow refuse the file."""

from collections.abc import Iterator

_PNG_PIXELS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_JFIF, _EXIF, _PROFILE, _ADOBE, _SCAN, _COMMENT = 0xE0, 0xE1, 0xE2, 0xEE, 0xDA, 0xFE


def removed(data: bytes) -> Iterator[bytes]:
    """Yields the file with less and less of it. Its orientation and its profile go last."""
    if data.startswith(b"\x89PNG"):
        for kept in ((b"eXIf", b"iCCP"), (b"eXIf",), (b"iCCP",), ()):
            if (plainer := _png_with(data, kept)) != data:
                yield plainer
    elif data.startswith(b"\xff\xd8"):
        for markers in ((_EXIF, _PROFILE), (_EXIF,), (_PROFILE,), ()):
            if (plainer := _jpeg_with(data, markers)) != data:
                yield plainer


def _png_with(data: bytes, kept: tuple[bytes, ...]) -> bytes:
    pieces, start = [data[:8]], 8
    while start < len(data):
        end = start + 12 + int.from_bytes(data[start : start + 4], "big")
        if data[start + 4 : start + 8] in (*_PNG_PIXELS, *kept):
            pieces.append(data[start:end])
        start = end
    return b"".join(pieces)


def _jpeg_with(data: bytes, kept: tuple[int, ...]) -> bytes:
    pieces, start = [data[:2]], 2
    while start + 1 < len(data) and data[start] == 0xFF and (marker := data[start + 1]) != _SCAN:
        end = start + 2 + int.from_bytes(data[start + 2 : start + 4], "big")
        # Adobe's segment says how the colours are coded.
        if not _JFIF <= marker <= _COMMENT or marker in (_ADOBE, *kept):
            pieces.append(data[start:end])
        start = end
    return b"".join([*pieces, data[start:]])
