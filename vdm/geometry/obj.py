"""Rewrites a Wavefront OBJ file in the plain form that trimesh reads rightly.

The format allows indices that count back from the current line, any white space, comments after a
statement, and faces of several forms in one file. trimesh misreads each of those without an error.
"""

import collections
import re

_LISTS = (b"v", b"vt", b"vn")
_NAMING = (b"mtllib", b"usemtl", b"o", b"g")  # A # or a space may be part of their names.


def normalised(data: bytes) -> bytes:
    statements: list[list] = []
    counts = collections.Counter[bytes]()
    text = re.sub(rb"\\\r?\n", b" ", data.removeprefix(b"\xef\xbb\xbf"))
    forms = set()
    for line in text.splitlines():
        words = line.partition(b"#")[0].split()
        if not words:
            continue
        counts[words[0]] += 1
        if words[0] == b"f":
            corners = [_absolute(corner, counts) for corner in words[1:]]
            forms |= {tuple(map(bool, corner)) for corner in corners}
            statements.append(corners)
        else:
            statements.append(line.split(None, 1) if words[0] in _NAMING else words)
    # Where faces differ in form, one that lacks a texture's coordinate or a normal gets the first.
    wanted = [any(column) for column in zip(*forms, strict=True)]

    def written(words: list) -> bytes:
        if not words or isinstance(words[0], bytes):
            return b" ".join(words).strip()
        filled = (zip(corner, wanted, strict=True) for corner in words)
        corners = (b"/".join(x or b"1" * is_wanted for x, is_wanted in pairs) for pairs in filled)
        return b"f " + b" ".join(corner.rstrip(b"/") for corner in corners)

    return b"\n".join(map(written, statements)) + b"\n"


def _absolute(corner: bytes, counts: collections.Counter[bytes]) -> tuple[bytes, ...]:
    indices = [*corner.split(b"/"), b"", b""]
    return tuple(
        b"%d" % (counts[kind] + 1 + int(index)) if index.startswith(b"-") else index
        for kind, index in zip(_LISTS, indices, strict=False)
    )
