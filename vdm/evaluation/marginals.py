"""Compares one channel of samples with the data's, by its histogram and its power spectrum."""

from typing import Any

import numpy as np
from scipy import fft, stats

from vdm.io import images
from vdm.tasks.task import Curve

_MOST_BANDS, _BINS = 32, 40
_NAMES, _FREQUENCY = ["samples", "data"], "cycles a step"
_SHARES = np.linspace(0.01, 0.99, 50)


class MarginalDistances:
    """The distances between one channel of the samples and of the data.

    Both arrays are [n, …], and NaN is missing.

    Attributes:
      histogram_distance: The Wasserstein distance between the values, in the data's deviations.
      spectrum_distance: The root mean square of the spectra's ratio, in dB.
    """

    def __init__(self, samples: np.ndarray, data: np.ndarray) -> None:
        self._values = [x[np.isfinite(x)] for x in (samples, data)]
        ours, theirs = self._values
        self.histogram_distance = stats.wasserstein_distance(ours, theirs) / theirs.std()
        # A gap leaks power into other frequencies, so the samples get the same gaps.
        with_gaps = np.where(np.isnan(np.resize(data, samples.shape)), np.nan, samples)
        spectra = [power_spectrum(x - theirs.mean()) for x in (with_gaps, data)]
        self._frequencies, self._powers = spectra[0][0], [power for _, power in spectra]
        tiny = 1e-6 * theirs.var()  # A band may have no power at all.
        self._decibels = 10 * np.log10((self._powers[0] + tiny) / (self._powers[1] + tiny))
        self.spectrum_distance = float(np.sqrt(np.mean(self._decibels**2)))

    def curves(self) -> dict[str, Curve]:
        ours, theirs = (np.quantile(x, _SHARES) for x in self._values)
        return {
            "quantiles": Curve(theirs, ours, "the data's quantile", "the samples' quantile"),
            "spectrum": Curve(self._frequencies, self._decibels, _FREQUENCY, "samples/data, dB"),
        }

    def pictures(self) -> dict[str, np.ndarray]:
        edges = np.histogram_bin_edges(np.concatenate(self._values), _BINS)

        def histograms(axes: Any) -> None:
            axes.hist(self._values, edges, density=True, histtype="step", label=_NAMES)
            axes.legend()

        def spectra(axes: Any) -> None:
            axes.semilogy(self._frequencies, np.transpose(self._powers), label=_NAMES)
            axes.legend()

        return {
            "histogram": images.plot(histograms, "value", "density"),
            "spectrum": images.plot(spectra, _FREQUENCY, "power"),
        }


def power_spectrum(examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the middles of bands of frequency, in cycles a step, and the mean power in each.

    The cosine transform has no edge where an example's ends differ, as Fourier's would.
    """
    size, axes = examples.shape[1:], range(1, examples.ndim)
    power = np.mean(fft.dctn(np.nan_to_num(examples), axes=axes, norm="ortho") ** 2, axis=0)
    grids = np.meshgrid(*(np.arange(length) / (2 * length) for length in size), indexing="ij")
    radii, count = np.linalg.norm(grids, axis=0).ravel(), min(max(size), _MOST_BANDS)
    bands = np.rint(2 * count * radii).astype(int)
    members = np.bincount(bands)[:count]
    totals = (np.bincount(bands, x)[:count] for x in (radii, power.ravel()))
    frequencies, powers = (total[members > 0] / members[members > 0] for total in totals)
    return frequencies, powers
