"""Every recipe can be sized without its data or a network connection."""

import pytest

from tests.support import (
    RECIPES_OF_KNOWN_SHAPE,
    command,
)

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimised")]


@pytest.mark.parametrize("recipe", RECIPES_OF_KNOWN_SHAPE)
def test_every_recipe_passes_a_dry_run_offline(recipe):
    # The cost of a perceptual loss is known only from its downloaded network.
    flags = ["--config.model.perceptual_weight=0"] * (recipe == "emoji_vq")
    assert command(f"--config={recipe}", *flags, "--dry_run").result["flops_per_step"] > 1e8
