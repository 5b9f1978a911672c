"""Builds and initialises the Flax modules that a config names."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.errors import UserError
from vdm.tasks.task import Tree


def build(
    model: ConfigDict, key: str, args_key: str, ours: Mapping[str, Any], **settings: Any
) -> Any:
    part = plugins.find(f"model.{key}", model[key], ours)
    if not (isinstance(part, type) and issubclass(part, nn.Module)):
        raise UserError(f"model.{key} is {model[key]}, which is not a flax.linen.Module class.")
    return plugins.build(part, f"model.{args_key}", model[args_key].to_dict(), **settings)


def initial_params(name: str, module: nn.Module, *arguments: Any) -> Tree:
    """This is the module's first call, where a user's mistakes show."""
    try:
        variables = dict(module.init(*arguments))
    except Exception as error:
        if plugins.is_user_code(name):
            raise plugins.failure_in(plugins.split(name)[0], error) from error
        raise
    params = variables.pop("params", {})
    if variables:
        raise UserError(f"{name} has {', '.join(variables)}, but only params can be trained.")
    return params
