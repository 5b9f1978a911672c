"""The coder alone, with denoisers that are known in closed form."""

import math

import numpy as np
import pytest
from scipy import fft, ndimage, special, stats

from tests.support import parts
from vdm.diffusion.bound import DdpmLevels, VdmLevels
from vdm.tools.compression import stream
from vdm.tools.compression.block_dct import BlockDct
from vdm.tools.compression.chain import Chain, Rounding
from vdm.tools.compression.fitted import FittedChain, calibrate, ends_for, fitted_steps
from vdm.tools.compression.pieces import Batch, Cutter
from vdm.tools.compression.stack import OutOfRangeError, Stack

SHARES = parts.bumps(16)
VALUES = (np.arange(16) + 0.5) / 8 - 1


def exact(z, gamma):
    eps = (z[:, None] - special.expit(-gamma) ** 0.5 * VALUES) / special.expit(gamma) ** 0.5
    return np.sum(special.softmax(np.log(SHARES) - eps**2 / 2, axis=1) * eps, axis=1)


def drawn(shape, seed=0):
    return np.random.default_rng(seed).choice(16, shape, p=SHARES).astype(np.uint16)


def encode(chain, pictures, window=None):
    return stream.encode(chain, pictures, window or pictures[0].shape)


def decode(chain, coded, like, window=None):
    return stream.decode(chain, coded, [x.shape[:2] for x in like], window or like[0].shape, "")


def bound_by_quadrature(gammas):
    """Its diffusion term, in bits. The other two are below 0.001."""
    eps, weights = np.polynomial.hermite_e.hermegauss(80)
    total = 0
    for rise, gamma in zip(np.diff(gammas), gammas[1:], strict=True):
        z = special.expit(-gamma) ** 0.5 * VALUES[:, None] + special.expit(gamma) ** 0.5 * eps
        errors = (eps - exact(z.ravel(), gamma).reshape(z.shape)) ** 2
        total += np.expm1(rise) / 2 * SHARES @ errors @ weights / weights.sum()
    return total / math.log(2)


@pytest.mark.parametrize(("steps", "noise"), [(20, 0.12), (200, 0.05)])
def test_the_stack_grows_by_the_bound_which_is_above_the_entropy(steps, noise):
    tiles, gammas = drawn((6, 40, 40, 2)), np.linspace(-10, 6, steps + 1).tolist()
    chain = Chain(gammas, exact, VdmLevels(16), False, Rounding())
    coded, growth = encode(chain, tiles)
    own_entropy = -np.log2(SHARES[tiles]).mean()
    excess = bound_by_quadrature(gammas) - stats.entropy(SHARES, base=2)
    assert excess > 0.05 and growth / tiles.size == pytest.approx(own_entropy + excess, abs=noise)
    # Batches grow, and yet the file holds no more initial bits than one tile needs.
    initial = (32 * len(coded.words) - growth) / tiles[0].size
    assert max(coded.batches) > 1 and initial == pytest.approx(chain.initial_bits, abs=0.15)


def calibrated(predict_noise, decoder, ends, tiles, steps, window=None):
    ends = ends_for(ends, decoder)
    stored = calibrate(predict_noise, decoder, ends, tiles, window or tiles[0].shape)
    gammas, errors = fitted_steps(stored, ends, steps)
    return FittedChain(gammas.tolist(), predict_noise, decoder, False, Rounding(), errors)


def test_calibrated_steps_cost_far_less_than_even_ones_and_still_more_than_the_entropy():
    tiles = drawn((6, 40, 40, 2))
    chain = calibrated(exact, VdmLevels(16), (-10, 6), tiles, 20)
    coded, growth = encode(chain, tiles)
    even = bound_by_quadrature(np.linspace(-10, 6, 21)) - stats.entropy(SHARES, base=2)
    assert 0 < growth / tiles.size + np.log2(SHARES[tiles]).mean() < even / 4
    assert np.array_equal(decode(chain, coded, tiles), tiles)


def test_calibration_measures_a_gaussians_known_error():
    power = 0.2**2
    levels = np.random.default_rng(1).normal(127.5, 0.2 * 128, (4, 64, 128, 1)).round().clip(0, 255)

    def wiener(z, gamma):
        return z * special.expit(-gamma) ** -0.5 * np.exp(gamma / 2) / (power + np.exp(gamma))

    stored = calibrate(wiener, VdmLevels(256), (-8, 3), levels.astype(int), (64, 128, 1))
    gammas, errors = fitted_steps(stored, (-8, 3), 10)
    assert gammas[[0, -1]] == pytest.approx([-8, 3]) and len(gammas) == 11
    assert errors == pytest.approx(power / (power + np.exp(gammas)), rel=0.05)


@pytest.mark.parametrize("seed", range(24))
def test_any_chain_gives_the_pictures_back_however_bad_its_network(seed):
    random = np.random.default_rng(seed)
    decoder = (VdmLevels, DdpmLevels)[seed % 2](int(random.choice([2, 17, 256, 65536])))
    window, divisor = (*random.integers(1, 9, 2), random.integers(1, 5)), random.choice([1, 99])
    shapes = [(*random.integers(1, 14, 2), window[2]) for _ in range(random.integers(1, 5))]
    pictures = [random.integers(decoder.count, size=shape) // divisor for shape in shapes]
    gammas = np.sort(random.uniform(-16, 8, random.integers(2, 12))).repeat(random.integers(1, 3))
    gain = random.choice([0, 1, 1000])

    def network(z, _):
        return gain * np.sin(9 * z)

    chain = Chain(gammas.tolist(), network, decoder, seed % 3 == 0, Rounding())
    if seed % 3 == 1:
        chain = calibrated(network, decoder, gammas[[0, -1]], pictures, len(gammas), window)
    coded, _ = encode(chain, pictures, window)
    np.testing.assert_equal(decode(chain, coded, pictures, window), pictures)


def test_colours_that_go_together_cost_little_more_than_their_entropy():
    """Each pixel has one wide normal value in all channels, and a narrow one of each channel's."""
    covariance = (20**2 * np.ones((3, 3)) + 2**2 * np.eye(3)) / 128**2
    normal = stats.multivariate_normal(cov=covariance * 128**2)
    picture = np.rint(127.5 + normal.rvs((96, 128), random_state=0)).astype(int)

    def wiener(z, gamma):
        y, deviation = z.reshape(-1, 3) * special.expit(-gamma) ** -0.5, np.exp(gamma / 2)
        smooth = deviation * y @ np.linalg.inv(covariance + deviation**2 * np.eye(3))
        # The levels multiply that density by a periodic one, which is flat under wider noise.
        to_levels = ((128 * y)[..., None] % 1 - 0.5 + np.arange(-5, 6)) / (128 * deviation)
        periodic = np.sum(special.softmax(-(to_levels**2) / 2, axis=-1) * to_levels, axis=-1)
        return (smooth + periodic * (128 * deviation < 1)).ravel()

    chain = calibrated(wiener, VdmLevels(256), (-13.3, 8), [picture], 48, (32, 32, 3))
    coded, growth = encode(chain, [picture], (32, 32, 3))
    truth = -normal.logpdf(picture[32:] - 127.5).mean() / 3 / math.log(2)
    assert -0.02 < growth / (picture.size - 3072) - truth < 0.08
    assert np.array_equal(decode(chain, coded, [picture], (32, 32, 3))[0], picture)


@pytest.mark.parametrize("seed", range(8))
def test_pieces_hold_each_pixel_once_and_no_more_than_their_room(seed):
    random = np.random.default_rng(seed)
    pictures = [np.zeros(random.integers(1, 90, 2), int) for _ in range(6)]
    cutter, room = Cutter([x.shape for x in pictures], (8, 12)), 1
    while not cutter.is_done:
        parts = [piece.of(pictures) for piece in cutter.take(room)]
        assert 0 < sum(x.size for x in parts) <= 96 * room
        for part in parts:
            part += 1
        room += random.integers(3)
    assert all((x == 1).all() for x in pictures)


def test_the_block_dct_is_scipys_and_keeps_the_pixels_that_fill_no_block():
    picture = np.random.default_rng(0).normal(size=(9, 14, 3))
    dct = BlockDct(Batch(Cutter([(9, 14)], (8, 8)).take(99), (8, 8, 3), VdmLevels(256)))
    blocks, rest = dct.groups(dct(picture.ravel()))
    expected = fft.dctn(picture[4:8, 8:12], norm="ortho").reshape(16, 3).T
    np.testing.assert_allclose(blocks[..., 5], expected, atol=1e-12)
    np.testing.assert_allclose(rest[:, 0, -1], fft.dct(picture[7, 13], norm="ortho"))
    np.testing.assert_allclose(dct.inverse(dct(picture.ravel())), picture.ravel())


def test_a_window_s_network_sees_past_every_seam_between_windows():
    picture = np.random.default_rng(0).normal(size=(72, 96, 2))
    batch = Batch(Cutter([picture.shape[:2]], (32, 32)).take(99), (32, 32, 2), VdmLevels(256))

    def blurred(z, _):
        return ndimage.uniform_filter(z.reshape(-1, 32, 32, 2), 7, axes=(1, 2)).ravel()

    found = batch.predict_noise(blurred, picture.ravel(), 0.0).reshape(picture.shape)
    np.testing.assert_allclose(found, ndimage.uniform_filter(picture, 7, axes=(0, 1)), atol=1e-12)


def test_the_first_tile_serves_as_the_initial_bits():
    tiles = drawn((3, 32, 32, 1))
    chain = Chain(np.linspace(-10, 6, 200), exact, VdmLevels(16), False, Rounding())
    primed, alone = (encode(chain, some)[0] for some in (tiles, tiles[:1]))
    assert primed.primer_bytes and primed.batches == [1, 1] and not alone.primer_bytes
    assert len(primed.words) < len(alone.words) + 1.2 * 3.5 * 1024 / 32  # two tiles more, for one
    assert np.array_equal(decode(chain, primed, tiles), tiles)


def test_a_network_whose_last_digits_differ_decodes_and_another_gives_an_error():
    gammas, tiles = np.linspace(-10, 6, 30), drawn((2, 16, 16, 2))

    def chain(rounding, error):
        def on_the_edge(z, gamma):  # Some values lie just where rounding could go either way.
            eps = exact(z, gamma)
            eps[::50] = (np.floor(eps[::50] * 32) + 0.5) / 32
            return eps + error

        return Chain(gammas + error / 1000, on_the_edge, VdmLevels(16), False, rounding)

    coded, _ = encode(chain(found := Rounding(), 1e-10), tiles)
    decoded = decode(chain(Rounding(found.middles), -1e-10), coded, tiles)
    assert np.array_equal(decoded, tiles)
    for other in (chain(Rounding([]), -1e-10), chain(Rounding(found.middles), 1e-2)):
        with pytest.raises(OutOfRangeError):
            decode(other, coded, tiles)


def test_draws_have_the_deviation_that_was_asked_for_even_on_a_coarse_lattice():
    random = np.random.default_rng(0)
    mean, stack = random.uniform(-9, 9, 100_000), Stack(random.integers(1, 2**32, 20_000))
    assert np.std(stack.draw(mean, 0.6) - mean) == pytest.approx(0.6, rel=0.01)
