import jax
import numpy as np
import pytest
from jax.extend import core
from PIL import Image

import vdm
from tests.support import as_flags, toy
from vdm.nets import kernels
from vdm.tasks.task import batch_spec


def product_precisions(jaxpr, module="NetworkGamma"):
    """(whether it belongs to the module, its precision) for each product and convolution."""
    for equation in jaxpr.eqns:
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            yield (
                module in str(equation.source_info.name_stack),
                equation.params["precision"],
            )
        for body in core.jaxprs_in_params(equation.params):
            yield from product_precisions(body, module)


@pytest.mark.parametrize("precision", ["default", "high"])
def test_the_schedule_keeps_float32_forward_and_backward_whatever_the_network_uses(precision):
    changes = {"model.network": "unet", "model.sm_n_layer": 0, "model.gamma_type": "learnable_nnet"}
    rule = vdm.Experiment(toy(changes | {"model.matmul_precision": precision})).train_step
    trace = jax.make_jaxpr(lambda state, batch: rule.sums(state, batch, 0, remat=True))
    with kernels.traced_for("tpu"):
        found = set(product_precisions(trace(rule.shapes, batch_spec(rule.task, 2)).jaxpr))
    highest, chosen = jax.lax.Precision.HIGHEST, jax.lax.Precision[precision.upper()]
    assert found == {(True, (highest, highest)), (False, (chosen, chosen))}


def test_the_linear_start_keeps_float32_too():
    rule = vdm.Experiment(toy({"model.linear_start": True, "model.network": "gated"})).train_step
    trace = jax.make_jaxpr(lambda state, batch: rule.sums(state, batch, 0, remat=False))
    jaxpr = trace(rule.shapes, batch_spec(rule.task, 2)).jaxpr
    found = {precision for is_own, precision in product_precisions(jaxpr, "LinearStart") if is_own}
    assert found == {(jax.lax.Precision.HIGHEST,) * 2}


@pytest.mark.parametrize("timesteps", [0, 10])
def test_the_schedules_gradient_matches_finite_differences(timesteps):
    changes = {"model.sm_n_timesteps": timesteps, "model.gamma_min": -5, "model.sm_pdrop": 0}
    task = vdm.Experiment(toy(changes)).task
    variables = task.init(jax.random.key(0))
    images = task.source.load()["train"]["images"][:8]
    batch = {"images": images, "conditioning": np.zeros(8)}
    context = vdm.Context(jax.random.split(jax.random.key(1), 8), (np.arange(8) + 0.3) / 8)
    grads, _ = jax.jit(task.gradient)(variables, batch, context, 2.0)

    def total(name, shift):
        gamma = variables.params["gamma"] | {name: variables.params["gamma"][name] + shift}
        shifted = variables.replace(params=variables.params | {"gamma": gamma})
        return float(jax.jit(task.loss)(shifted, batch, context).total.sum())

    for name in ("w", "b"):
        slope = (total(name, 0.01) - total(name, -0.01)) / 0.02
        assert grads["gamma"][name][0] == pytest.approx(2 * slope, rel=0.01, abs=0.01)


@pytest.mark.slow
def test_an_unusual_shape_and_depth_trains_and_samples(main, tmp_path):
    changes = {
        "data.args": {"levels": 1000, "image_shape": (3, 5, 2)},
        "model.vocab_size": 1000,
        "model.network": "unet",
        "model.sm_n_layer": 0,
        "model.sm_n_timesteps": 5,
        "sample.count": 4,
    }
    run = main(*as_flags(toy(changes)), f"--workdir={tmp_path}").result["workdir"]
    drawn = main("--mode=sample", f"--checkpoint={run}", "--trust_code").result
    assert drawn["steps"] == 5
    assert Image.open(f"{drawn['output']}/previews/00003.png").size == (10, 3)
    samples = vdm.load(run, trust_code=True).sample(4)
    assert samples.shape == (4, 3, 5, 2) and 255 < samples.max() < 1000
    assert np.array_equal(np.load(f"{drawn['output']}/00003.npy"), samples[3])
