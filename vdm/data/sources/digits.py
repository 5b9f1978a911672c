"""The 1,797 handwritten digits that scikit-learn ships (Alpaydin and Kaynak, UCI)."""

import numpy as np

from vdm.data.source import Columns, Source


class Digits(Source):
    image_shape = (8, 8, 1)
    levels = 17
    description = "scikit-learn digits"
    has_official_test = True

    def load(self) -> dict[str, Columns]:
        from sklearn.datasets import load_digits  # scikit-learn is slow to import.

        digits = load_digits()
        images = digits.images.astype(np.uint8)[..., None]
        held_out = np.arange(len(images)) % 6 == 0
        return {
            split: {"images": images[rows], "labels": digits.target[rows].astype(np.uint8)}
            for split, rows in (("train", ~held_out), ("test", held_out))
        }
