"""The recipes `arrays` and `pairs`, where the right answer is known. Each takes minutes."""

import numpy as np
import pytest
import xarray as xr
from PIL import Image

import vdm
from tests.support import long_command, rain, shared
from tests.support.arrays import CORRELATION, MEANS, SCALES, covariance, measured, saved, standard
from tests.support.processes import sample

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


def trained(recipe, folder, **data):
    flags = (f"--config.data.{name}={value}" for name, value in data.items())
    return long_command(f"--config={recipe}", *flags, f"--workdir={folder}/runs").result


@pytest.mark.parametrize("size", [(30,), (14, 18), (8, 8, 7)])
def test_samples_have_the_law_of_gaussian_data(size, tmp_path):
    path = saved(tmp_path / "x.npy", measured(4000, size))
    run = trained("arrays", tmp_path, path=path, spatial_dims=len(size))["workdir"]
    samples = (sample(run, 512) - MEANS) / SCALES
    for x in np.moveaxis(samples, -1, 0):
        along = [np.moveaxis(x, axis, 0) for axis in range(1, x.ndim)]
        neighbours = [np.corrcoef(y[1:].ravel(), y[:-1].ravel())[0, 1] for y in along]
        print(f"mean {x.mean():.3f}, variance {x.var():.3f}, neighbours {np.round(neighbours, 3)}")
        assert abs(x.mean()) < 0.1 and x.var() == pytest.approx(1, rel=0.1)
        assert neighbours == pytest.approx([CORRELATION] * len(size), rel=0.1)


def test_a_model_and_its_student_draw_from_the_posterior_of_a_linear_gaussian_pair(tmp_path):
    """Each input is its target's means over four steps, with noise."""
    targets, measure = standard(4256, (32,), 1)[..., 0], np.kron(np.eye(8), np.full(4, 0.25))
    inputs = targets @ measure.T + np.random.default_rng(1).normal(0, 0.5, (len(targets), 8))
    paths = {
        "path": saved(tmp_path / "x.npy", 280 + 3 * targets[256:]),
        "input_path": saved(tmp_path / "y.npy", inputs[256:]),
    }
    result = trained("pairs", tmp_path, **paths, spatial_dims=1)
    teacher = f"--config.model.teacher={result['workdir']}"
    student = long_command("--config=distil", teacher, f"--workdir={tmp_path}/runs").result
    truth, prior = targets[:256], covariance(32)
    gain = np.linalg.solve(measure @ prior @ measure.T + 0.25 * np.eye(8), measure @ prior)
    for run in (result, student):
        draws = sample(run["workdir"], 64 * 256, inputs=inputs[:256]).reshape(64, 256, 32)
        draws = (draws - 280) / 3
        ours, best = (np.mean((x - truth) ** 2) for x in (draws.mean(axis=0), inputs[:256] @ gain))
        low, high = np.quantile(draws, [0.05, 0.95], axis=0, method="weibull")
        covered = np.mean((low < truth) & (truth < high))
        print(f"squared error {ours:.4f} against {best:.4f}, coverage {covered:.3f}")
        assert ours < 1.1 * best and 0.85 < covered < 0.95 and 0.85 < run["eval_coverage_90"] < 0.95


def test_downscaled_rain_is_dry_as_often_as_the_truth_and_stays_off_the_land(tmp_path):
    fine = rain.rain(680)
    truth, keys = (
        fine.isel(time=slice(600, None)),
        rain.written(tmp_path, fine.isel(time=slice(600))),
    )
    keys |= {"data.crop": 12, "data.static_columns": "height", "training.num_steps_train": 400}
    keys |= {"training.cpu_devices": 1, "statistics.count": 0, "sample.count": 0}
    flags = (f"--config.{name}={value}" for name, value in keys.items())
    run = long_command("--config=pairs", *flags, f"--workdir={tmp_path}/runs").result["workdir"]
    rain.coarse(truth).to_netcdf(tmp_path / "new.nc")
    flags = (f"--checkpoint={run}", f"--input={tmp_path}/new.nc", "--config.sample.per_input=1")
    (file,) = long_command("--mode=sample", *flags).result["files"]

    drawn, truth = xr.load_dataset(file).rain, truth.rain
    dry, high = ([float(f(x)) for x in (drawn, truth)] for f in (_dry_share, _percentile_99))
    print(f"dry {dry[0]:.3f} against {dry[1]:.3f}, percentile {high[0]:.1f} against {high[1]:.1f}")
    assert (drawn - truth).shape == (1, *truth.shape)
    assert drawn.min() == 0 and (drawn.isnull() == truth.isnull()).all()
    assert dry[0] == pytest.approx(dry[1], abs=0.05) and high[0] == pytest.approx(high[1], rel=0.2)


def _dry_share(amounts):
    return (amounts == 0).sum() / amounts.count()


def _percentile_99(amounts):
    return amounts.quantile(0.99)


def test_super_resolution_beats_bicubic_and_shows_no_seam(tmp_path):
    folder = shared("data/openmoji-captions/images")
    result = trained("pairs", tmp_path, path=folder, degrade="downsample", crop=32)
    assert result["eval_psnr"] > result["baseline_psnr"] + 1

    model = vdm.load(result["workdir"])
    names = vdm.Experiment(model.config).dataset.splits["test"].column("names")[:]
    held_out = sorted({name.partition(" at ")[0] for name in names})[::20]
    pictures = [Image.open(folder / name).convert("RGB") for name in held_out]
    inputs, truth = np.stack([x.reduce(4) for x in pictures]), np.stack(pictures).astype(float)

    def steps(shift):
        """Returns how much the error changes from each pixel to the next, along both axes."""
        drawn = sample(result["workdir"], len(inputs), inputs=np.roll(inputs, shift // 4, (1, 2)))
        errors = np.roll(drawn, -shift, (1, 2)) - truth
        return sum(abs(np.diff(errors, axis=i)).mean(axis=(0, 3 - i, 3)) for i in (1, 2))

    # Tiles end at every 16th pixel. Emoji have more edges in some places, so each gets both roles.
    plain, shifted = steps(0), steps(8)
    at_ends = np.mean([*plain[15::16], *shifted[7::16]])
    between = np.mean([*shifted[15::16], *plain[7::16]])
    print(f"steps at the tiles' ends {at_ends:.3f}, and between them {between:.3f}")
    assert at_ends < 1.2 * between
