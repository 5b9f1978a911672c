"""WebDataset's rule for a tar: neighbours whose names agree up to the first dot are one example."""

import re
from collections.abc import Iterator

from vdm.data.ingest.entries import Entry, Found, Ignored, Reading, Sidecar
from vdm.errors import UserError

# A field is made of words, so cat.1.jpg and cat.2.jpg stay two examples, as in any other tar.
_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.((?:[a-z][a-z_-]*\d{0,2}\.)*[^./]+)", re.DOTALL)

_Sample = dict[str, Entry | Sidecar]  # By field, such as `depth.png`.


def grouped(found: Found, reading: Reading) -> Found:
    """Keeps one image of each example, and ties the example's sidecars to it."""
    sample: _Sample = {}
    key, passed_over = None, set[str]()
    for item in found:
        if not isinstance(item, Entry | Sidecar):
            yield item
            continue
        match = _KEY_AND_FIELD.fullmatch(item.name)
        own, field = match.groups() if match else (item.name, "")
        if own != key or field in sample:
            yield from _example(sample, reading, passed_over)
            key, sample = own, {}
        sample[field] = item
    yield from _example(sample, reading, passed_over)


def _example(sample: _Sample, reading: Reading, passed_over: set[str]) -> Found:
    images = [field for field, item in sample.items() if isinstance(item, Entry)]
    wanted = [field for field in images if field not in passed_over]
    chosen = _one_of(wanted, sample, "image", reading.image_column) if wanted else None
    passed_over.update(field for field in images if field != chosen)
    for field, item in sample.items():
        if isinstance(item, Sidecar):
            yield from _sidecar(field, sample, chosen, reading) if chosen else [item]
        elif field == chosen:
            yield item
        else:
            yield Ignored(item.name, "it is another field of an example; data.image_column chooses")


def _sidecar(
    field: str, sample: _Sample, image: str, reading: Reading
) -> Iterator[Sidecar | Ignored]:
    item, ending = sample[field], field.rpartition(".")[2]
    assert isinstance(item, Sidecar)
    rivals = [other for other in sample if other.rpartition(".")[2] == ending]
    own = [x for x in rivals if x in (f"{image}.{ending}", f"{image.rpartition('.')[0]}.{ending}")]
    role = "label" if ending == "cls" else "caption"
    named = getattr(reading, f"{role}_column")
    if field == _one_of(own if own and not named else rivals, sample, role, named):
        yield item._replace(owner=sample[image].name)
    else:
        yield Ignored(item.name, f"it is another field of an example; data.{role}_column chooses")


def _one_of(fields: list[str], sample: _Sample, role: str, named: str) -> str:
    """Returns the field that the user named, or the only one, or the only one without a word."""
    asked = [x for x in fields if named in (x, x.rpartition(".")[0])] if named else []
    usual = [x for x in fields if x.rpartition(".")[0] in ("", role)]
    found = asked or (fields if named else usual or fields)
    if len(found) > 1:
        raise UserError(
            f"{' and '.join(sample[x].name for x in found[:3])} are one example to WebDataset. "
            f"Choose one with data.{role}_column, such as {found[0]}. If they are separate "
            "examples, unpack the archive."
        )
    return found[0]
