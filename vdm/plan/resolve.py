"""From what a command asks for to a frozen `Plan`. Each choice adds to a plain dict of values."""

import dataclasses
import functools
from typing import Any, NamedTuple

from vdm.config import keys, rules
from vdm.config.keys import Values
from vdm.errors import UserError
from vdm.io import logs, wandb
from vdm.io.logs import log
from vdm.io.storage import AnyPath
from vdm.legacy import configs as legacy
from vdm.plan import adapting, beginning, budget, configs, finding
from vdm.plan.finding import Destination
from vdm.plan.setup import Builder, Setup
from vdm.runs import code
from vdm.runs.identity import Identity, Origin
from vdm.runs.locating import find_checkpoint
from vdm.runs.models import Checkpoint
from vdm.runs.plan import Beginning, Plan
from vdm.runtime import devices, hosts
from vdm.tasks import size_keys
from vdm.tasks.common import adapters


class Resolved(NamedTuple):
    plan: Plan
    setup: Setup


def resolve(builder: Builder, destination: Destination, checkpoint: Checkpoint | None) -> Resolved:
    """Returns the plan of the run that the request resumes in `destination`, or of a new one.

    Every host calls it. It reads the data, but writes nothing into the workdir, so a mistake leaves
    no folder. Another job may make the run meanwhile, so `open_run` asks the destination once more.
    """
    request, values = builder.request, builder.request.values
    _require_trainable(request.config)
    if checkpoint:
        values |= adapting.inherited(values, checkpoint, request.explicit)
        is_open = budget.STEPS in budget.open_keys(request, _stored(checkpoint))
        checkpoint = finding.last_before_its_decay(checkpoint, request.config.to_dict(), is_open)
    to_choose = budget.open_keys(request, _stored(checkpoint))
    if values["training.budget"] and budget.STEPS in request.explicit:
        log.warning(f"training.budget isn't kept to, since {budget.STEPS} is given.")
    values |= builder.source(values)[1]

    with logs.without_repeats():  # Several configs may be tried, and each describes itself.
        if resumed := _resumed(builder, values, to_choose, destination, checkpoint):
            return resumed
        values |= hosts.from_process_0(lambda: _of_first_weights(request, destination))
        setup = _new(builder, values, to_choose, destination, checkpoint)
        return _planned(setup, destination, checkpoint)


def sized(builder: Builder, checkpoint: Checkpoint | None) -> Setup:
    """Returns what a new run would train, as far as that can be told without reading any data."""
    to_choose = budget.open_keys(builder.request, _stored(checkpoint))
    return _new(builder, builder.request.values, to_choose, None, checkpoint)


def _resumed(
    builder: Builder,
    values: Values,
    to_choose: set[str],
    destination: Destination,
    checkpoint: Checkpoint | None,
) -> Resolved | None:
    """Tries the values that each earlier run gave to the open keys, the newest run first."""
    request = builder.request

    def earlier_values() -> list[dict[str, Any]]:
        runs, open_keys = destination.candidates(), to_choose - budget.PACE
        return finding.open_values(values, request.schema, runs, open_keys, request.explicit)

    for earlier in hosts.from_process_0(earlier_values):
        for name, value in earlier.items():  # A frozen model's keys may name the user's code.
            configs.require_trust(name, value, request.trust_code or not isinstance(value, dict))
        theirs = {**values, **earlier}
        theirs |= budget.paced(request, theirs, to_choose)
        setup = _checked(builder.setup(theirs, destination.beside), destination)
        try:
            resolved = _planned(setup, destination, checkpoint)
        except UserError as error:
            if not to_choose:
                raise
            log.info(f"An earlier run's choices don't suit this data: {error}")
            continue
        if hosts.from_process_0(functools.partial(_resumes, resolved.plan)):
            return resolved
    return None


def _resumes(plan: Plan) -> bool:
    return plan.destination.choose(plan.identity).resumed is not None


def _of_first_weights(request: configs.Request, destination: Destination) -> dict[str, Any]:
    """Returns what a new run needs so that the weights that it loads keep their meaning."""
    source = finding.first_weights(request.config, destination.beside)
    if source is None:
        return {}
    ours, model = request.values, (source.config or {}).get("model", {})
    found = legacy.inherited(ours, source.config)
    reads_text = "text" in model.get("conditions", ()) or any(map(ours.get, adapters.RANKS))
    if reads_text and ours.get("model.text_length") == 0 and model.get("text_length"):
        found["model.text_length"] = model["text_length"]
    return found


def _new(
    builder: Builder,
    values: Values,
    to_choose: set[str],
    destination: Destination | None,
    checkpoint: Checkpoint | None,
) -> Setup:
    """Gives the open keys the values that suit the data and the budget."""
    workdir = destination.beside if destination else None
    sizes = _sizes(builder, values, to_choose, destination, checkpoint) if to_choose else {}
    asked, values = values, {**values, **sizes}
    setup = builder.setup(values, workdir)
    if destination:
        _checked(setup, destination).trainer.check_batches()
        if setup.task.source.has_whole_pictures and setup.dataset and setup.task.source.fitted:
            fitted = {**asked, **setup.task.source.fitted}
            return _new(builder, fitted, to_choose, destination, checkpoint)
        if fitted_keys := getattr(setup.task, "fitted_keys", None):
            values |= fitted_keys(setup.dataset.splits["train"])
            setup = builder.setup(values, workdir)
    if not to_choose:
        return setup

    steps = values[budget.STEPS]
    if budget.STEPS in to_choose - sizes.keys():
        steps = _steps_paid_for(setup, destination, checkpoint)
    chosen = budget.for_steps(builder.request, steps, to_choose) | sizes
    budget.explain(values["training.budget"], chosen)
    return builder.setup(values | chosen | budget.noted(builder.request, to_choose), workdir)


def _sizes(
    builder: Builder,
    values: Values,
    to_choose: set[str],
    destination: Destination | None,
    checkpoint: Checkpoint | None,
) -> dict[str, Any]:
    """Returns what the first weights settle of those keys, and other sizes that suit the budget."""
    request, sizing = builder.request, getattr(builder.request.task, "sizing", None)
    chosen: dict[str, Any] = {}
    if checkpoint and checkpoint.config:
        chosen = budget.kept(request, checkpoint.config, to_choose)
    elif destination and sizing:

        def architecture() -> dict[str, Any]:
            source = finding.first_weights(request.config, destination.beside)
            stored = keys.flatten(_stored(source) or {}, request.schema, skip_unknown=True)
            return {name: stored[name] for name in to_choose & {*sizing.ARCHITECTURE} & {*stored}}

        chosen = hosts.from_process_0(architecture)
    flops = budget.expected_flops(rules.budget(values["training.budget"]))
    if sizing and (wanted := (to_choose - chosen.keys()) & size_keys(request.task)):
        settled = {name: x for name, x in {**values, **chosen}.items() if name not in wanted}
        source, _ = builder.source(values)
        if destination and not sizing.FOR_DATA:  # Then the sizes can be refused before any reading.
            sizes = sizing.choices(flops, source, None, devices.count(), settled)
            _checked(builder.setup({**values, **chosen, **sizes}, destination.beside), destination)
        splits = source.load() if destination else None
        chosen |= sizing.choices(flops, source, splits, devices.count(), settled)
    return chosen


def _steps_paid_for(
    setup: Setup, destination: Destination | None, checkpoint: Checkpoint | None
) -> int:
    amount = rules.budget(setup.values["training.budget"])
    if destination is None:
        return int(budget.expected_flops(amount) // setup.trainer.flops_per_step(None))
    if amount.flops:
        return int(amount.flops // setup.trainer.flops_per_step(setup.dataset))
    plan, _ = _planned(setup, destination, checkpoint)
    return budget.steps_in_time(amount, setup.trainer.seconds_per_step(plan, setup.dataset))


def _planned(setup: Setup, destination: Destination, checkpoint: Checkpoint | None) -> Resolved:
    """Freezes the plan of these values."""
    request, config = setup.builder.request, setup.whole_config
    start = finding.starting_point(config, checkpoint, destination.beside)
    origin: Any = hosts.from_process_0(lambda: list(start.origin()) if start else None)
    # The first use of `setup.identity` downloads and reads the data.
    identity = dataclasses.replace(setup.identity, origin=Origin(*origin) if origin else None)

    def begin(remade: AnyPath | None) -> Beginning:
        if checkpoint and remade and checkpoint.run_dir == remade:  # It is carried on in place.
            return _own_beginning(setup, destination)
        return beginning.beginning(setup, identity, start, destination)

    named = code.named_files(config.to_dict(), request.schema, type(setup.task))
    plan = Plan(
        config=setup.config,
        identity=identity,
        destination=destination,
        users_files=[request.file, *named] if request.file else named,
        will_surely_train=start is None and _is_sure(setup, identity, destination),
        beginning=begin,
        trained_on_at=lambda step_dir: beginning.record_of(setup, find_checkpoint(step_dir)),
    )
    return Resolved(plan, setup)


def _own_beginning(setup: Setup, destination: Destination) -> Beginning:
    """Returns what the run began with by its own config, before any `--checkpoint` named it."""
    start = finding.starting_point(setup.whole_config, None, destination.beside)
    identity = dataclasses.replace(setup.identity, origin=start.origin() if start else None)
    return beginning.beginning(setup, identity, start, destination)


def _is_sure(setup: Setup, identity: Identity, destination: Destination) -> bool:
    """Weights to load may yet be refused, and other hosts don't know what process 0 finds."""
    loads_a_part = any(setup.values[f"model.{part}"] for part in setup.task.frozen_parts)
    if loads_a_part or adapters.is_in(identity.config) or hosts.count() > 1:
        return False
    runs = (run for run in destination.candidates() if not run.differences(identity))
    return not any(run.is_finished() for run in runs)


def _require_trainable(config: Any) -> None:
    if rules.is_posthoc(config.weights):
        raise UserError(f"weights={config.weights} is rebuilt after training. Leave it out.")
    adapters.require_none_named(config)
    if config.wandb.project:
        wandb.require_installed()


def _checked(setup: Setup, destination: Destination) -> Setup:
    """Refuses what can't work here, before the data is read, which can take long."""
    if not setup.builder.has_read_data:
        setup.require_room_on_host()
        setup.trainer.require_room()
        if setup.trainer.sharding.spans_hosts:
            hosts.require_shared(destination.folder)
    return setup


def _stored(checkpoint: Checkpoint | None) -> Any:
    """Returns None without a checkpoint, and an empty config for one that has none."""
    return checkpoint and (checkpoint.config or {})
