"""Draws ten of OpenMoji's emoji in 36 styles, as the data of docs/styles.md and docs/latents.md.

    python examples/styled_emoji.py openmoji-captions styled-emoji

A style is a shape, a stroke and a palette. Each picture has one caption with its style and one
without. Two styles of each emoji are held out.
"""

import argparse
import itertools
import json
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import ndimage

SUBJECTS = (
    *("grinning face", "red heart", "star", "red apple", "evergreen tree", "fish", "mushroom"),
    *("bell", "frog", "t-shirt"),
)
# Each takes a row and a column of the result, counted from its centre, to those of the emoji.
SHAPES = {
    "upright": [[1, 0], [0, 1]],
    "leaning": [[1, 0], [0.5, 1.1]],
    "narrow": [[0.95, 0], [0, 1.6]],
    "flat": [[1.6, 0], [0, 0.95]],
}
STROKES = ("bold", "lineless", "hollow")
# Each is a ground and an ink.
PALETTES = {
    "paper": ((255, 255, 255), (0, 0, 0)),
    "night": ((25, 35, 90), (255, 255, 255)),
    "mint": ((190, 235, 215), (110, 30, 110)),
}
STYLES = list(itertools.product(SHAPES, STROKES, PALETTES))
SIZE, HELD_OUT = 32, 2


def draw(emoji: np.ndarray, shape: str, stroke: str, palette: str) -> Image.Image:
    """Takes an emoji of 128×128 pixels, with black lines on white."""
    ground, ink = PALETTES[palette]
    matrix, centre = np.array(SHAPES[shape]), np.array(emoji.shape[:2]) / 2
    planes = [
        ndimage.affine_transform(plane, matrix, centre - matrix @ centre, order=1, cval=255)
        for plane in emoji.transpose(2, 0, 1)
    ]
    picture = np.stack(planes, axis=-1)
    is_inside = ndimage.binary_fill_holes(picture.min(axis=-1) < 200)
    from_line = ndimage.distance_transform_edt(picture.max(axis=-1) >= 110)
    # The nearest fill takes the place of each line and of its soft edge.
    is_fill = is_inside & (from_line > 1.5)
    picture = picture[tuple(ndimage.distance_transform_edt(~is_fill, return_indices=True)[1])]
    picture[~is_inside | (stroke == "hollow")] = ground
    if stroke != "lineless":
        picture[from_line <= (3 if stroke == "bold" else 1)] = ink
    return Image.fromarray(picture).resize((SIZE, SIZE), Image.Resampling.BOX)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("emoji", type=Path, help="OpenMoji's folder, with its metadata.jsonl")
    parser.add_argument("output", type=Path)
    options = parser.parse_args()
    if any(options.output.glob("*")):
        parser.error(f"{options.output} already holds files. Name a new folder.")

    lines = (options.emoji / "metadata.jsonl").read_text(encoding="utf-8").splitlines()
    files = {row["text"]: options.emoji / row["file_name"] for row in map(json.loads, lines)}
    options.output.mkdir(parents=True, exist_ok=True)
    random = np.random.RandomState(0)
    with (options.output / "metadata.jsonl").open("w", encoding="utf-8") as metadata:
        for name in SUBJECTS:
            emoji = np.asarray(Image.open(files[name]).convert("RGB"))
            for style, rank in zip(STYLES, random.permutation(len(STYLES)), strict=True):
                file = f"{name}, {' '.join(style)}.png"
                draw(emoji, *style).save(options.output / file)
                captions, split = [Path(file).stem, name], "test" if rank < HELD_OUT else "train"
                row = {"file_name": file, "text": captions, "split": split}
                print(json.dumps(row), file=metadata)


if __name__ == "__main__":
    main()
