"""A recipe for a user's own data chooses on validation data, and shows no test figure."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vdm
from tests.support import ROOT, as_flags, metrics
from tests.support.arrays import Loaded, measured, saved
from tests.support.data import Loaded as Pictures
from tests.support.data import tile, write_folder

OWN_DATA = ("files", "arrays", "shapes", "series", "text")
ADAPTERS = ("emoji_style", "style_large")  # They train on one picture.


@pytest.mark.parametrize("recipe", sorted(x.stem for x in ROOT.glob("configs/*.py")))
def test_every_recipe_for_ones_own_data_has_validation_data_and_keeps_its_best_step(recipe):
    config = vdm.load_config(recipe)
    is_cut = config.data.validation_share or "data.validation_size" in config.training.choose
    if recipe == "lora" or (config.data.dataset in OWN_DATA and recipe not in ADAPTERS):
        assert is_cut and config.training.result == "best"
    else:
        assert not config.data.validation_share


class Overshooting(vdm.Task):
    """Training raises its weight for ever, while held-out data is best served by 0.45."""

    def example_spec(self):
        return {"images": jax.ShapeDtypeStruct(self.source.image_shape, np.float32)}

    def init(self, key):
        return vdm.Variables({"bias": jnp.zeros(())})

    def loss(self, variables, batch, context):
        bias = jnp.full(len(batch["images"]), variables.params["bias"])
        return vdm.Loss(-1 - bias if context.training else (bias - 0.45) ** 2)


def test_the_best_step_on_a_share_for_validation_is_the_result(main, tmp_path):
    keys = {"task": f"{__file__}:Overshooting", "data.dataset": "arrays", "data.spatial_dims": 1}
    keys |= {"data.path": saved(tmp_path / "x.npy", measured(24, (8,))), "weights": "raw"}
    keys |= {"data.validation_share": 0.1, "training.result": "best", "sample.count": 0}
    keys |= {"training.num_steps_train": 8, "training.steps_per_eval": 2}
    keys |= {"training.num_steps_lr_warmup": 0, "optimizer.learning_rate": 0.1}
    result = main(*as_flags(keys), f"--workdir={tmp_path / 'runs'}").result
    assert (result["split"], result["best_step"]) == ("validation", 4)


@pytest.mark.slow
def test_an_overfitted_last_step_is_not_the_result(main, tmp_path):
    """Noise has nothing to learn, and so many steps on so few examples learn them by heart."""
    path = saved(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(24, 8)))
    keys = {"data.path": path, "data.spatial_dims": 1, "statistics.count": 0, "sample.count": 0}
    keys |= {"model.network": "dit", "model.width": 32, "optimizer.name": "adamw"}
    keys |= {"training.num_steps_train": 1200, "training.steps_per_eval": 200}
    keys |= {"optimizer.learning_rate": 0.01}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    result = main("--config=arrays", f"--workdir={tmp_path / 'runs'}", *flags).result
    losses = {x["step"]: x["eval_loss"] for x in metrics(result["workdir"]) if "eval_loss" in x}
    assert result["split"] == "validation"
    assert vdm.load(result["workdir"]).step == min(losses, key=losses.get) < 1200


@pytest.mark.parametrize(("count", "cut"), [(19, 0), (20, 2), (57, 5), (20_000, 1024)])
def test_a_share_is_cut_from_enough_examples(count, cut, tmp_path):
    path = saved(tmp_path / "x.npy", measured(count, (2,))[..., 0])
    keys = {"spatial_dims": 1, "channel_axis": "none", "test_share": 0, "validation_share": 0.1}
    sizes = {name: len(split) for name, split in Loaded(path, **keys).splits.items()}
    assert sizes == {"train": count - cut} | ({"validation": cut} if cut else {})


def test_a_share_gives_way_to_a_size_to_the_datas_own_split_and_to_one_large_group(tmp_path):
    def sizes(names, **keys):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        write_folder(folder, {f"{name}/{i}.png": tile(i) for i, name in enumerate(names)})
        splits = Pictures(folder, test_share=0, validation_share=0.1, **keys).splits
        return len(splits["train"]), len(splits.get("validation", ()))

    assert sizes(["a"] * 40) == (36, 4)
    assert sizes(["a"] * 40, validation_size=7) == (33, 7)
    assert sizes(["train"] * 40 + ["val"] * 3 + ["test"]) == (40, 3)
    assert sizes(["a"] * 40, split_by="folder") == (40, 0)
