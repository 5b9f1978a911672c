"""Builds and initialises the Flax modules that a config names."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import flax.linen as nn
from ml_collections import ConfigDict

from vdm.config import plugins
from vdm.config.keys import OWN, Key
from vdm.errors import UserError
from vdm.tasks.task import Context, Tree

OF_TRANSFORMERS = {
    "model.rotary": Key(False, "A transformer's attention also has rotary positions."),
    "model.qk_norm": Key(False, "A transformer's attention normalises its queries and keys."),
}


def keys(network: str, own: Mapping[str, Key] | None = None) -> dict[str, Key]:
    """Returns the keys of a task that has one network of ours. A user's gets its `own` too."""
    return {
        "model.network": Key(
            network,
            f"The network is `{network}`, or [your own](extending.md#for-the-other-tasks).",
            is_part=True,
            parts={network: own, OWN: own} if own else {},
        ),
        "model.network_args": Key({}, "The network gets these further arguments."),
        **(own or {}),
    }


def settings(model: ConfigDict, keys: Iterable[str]) -> dict[str, Any]:
    """Returns those of the dotted keys that the config has, as a network's fields."""
    names = (key.removeprefix("model.") for key in keys)
    return {name: model[name] for name in names if name in model}


def network(model: Mapping[str, Any], name: str, ours: Any, **fields: Any) -> Any:
    """Builds that task's network. An imported autoencoder's keys name none."""
    chosen = {"network": model.get("network", name), "network_args": model.get("network_args", {})}
    return build(ConfigDict(chosen), "network", "network_args", {name: ours}, **fields)


def for_context(network: Any, context: Context | None) -> Any:
    """Returns the network with the context's `remat` and `dtype`, if it has such fields."""
    names = {"remat", "dtype"} & {field.name for field in dataclasses.fields(network)}
    if context is None:
        return network
    return network.clone(**{name: getattr(context, name) for name in names})


def build(
    model: ConfigDict, key: str, args_key: str, ours: Mapping[str, Any], **fields: Any
) -> Any:
    part = plugins.find(f"model.{key}", model[key], ours)
    if not (isinstance(part, type) and issubclass(part, nn.Module)):
        raise UserError(f"model.{key} is {model[key]}, which is not a flax.linen.Module class.")
    return plugins.build(part, f"model.{args_key}", model[args_key].to_dict(), **fields)


def initial_params(
    name: str, module: nn.Module, *arguments: Any, shape: tuple[int, ...] = (), **options: Any
) -> Tree:
    """This is the module's first call, where a user's mistakes show. It must return `shape`."""
    try:
        output, variables = module.init_with_output(*arguments, **options)
    except Exception as error:
        if plugins.is_user_code(name) and not isinstance(error, UserError):
            raise plugins.failure_in(plugins.split(name)[0], error) from error
        raise
    if not plugins.is_array(output, *([shape] if shape else [])):
        wanted = f"one array of the shape {shape}" if shape else "one array"
        raise plugins.broken(name, wanted, output)
    if others := variables.keys() - {"params"}:
        raise UserError(f"{name} has {', '.join(sorted(others))}, but only params can be trained.")
    return variables.get("params", {})
