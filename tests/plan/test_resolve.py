"""The choices of `resolve`, from tables. Nothing here is compiled, and no run is trained."""

import dataclasses
import datetime
from pathlib import Path

import pytest
from flax import traverse_util

import vdm
from tests.support import regression
from vdm.config import keys
from vdm.plan import budget, finding
from vdm.plan.configs import Request, read_config
from vdm.plan.resolve import resolve
from vdm.plan.setup import Builder, keep_every
from vdm.runs.identity import Identity
from vdm.runs.record import Record
from vdm.tasks import find_task

STEPS, BUDGET = "training.num_steps_train", "training.budget"
SAVES, WARMUP = "training.steps_per_save", "training.num_steps_lr_warmup"


@pytest.fixture(autouse=True)
def nothing_is_compiled(compiled):
    yield
    assert not compiled


def request(values=None, explicit=()):
    config = read_config(traverse_util.unflatten_dict(values or {}, sep="."))
    return Request(config, find_task(config.task), frozenset(explicit))


def identity(values=None, data="data"):
    asked = request({STEPS: 8} | (values or {}))
    return Identity(asked.config.to_dict(), asked.schema, {}, data)


@dataclasses.dataclass(frozen=True)
class Run(Record):
    """A run that is on no disk."""

    def newest_step(self):
        return self.facts["step"]

    def is_finished(self):
        return self.facts["step"] == self.config["training"]["num_steps_train"]


def runs(*rows):
    """Each row has a run's values and its step, the oldest run first. `fresh` marks a --fresh."""
    made = []
    for day, (values, step, *marks) in enumerate(rows, start=1):
        config, started = identity(values).config, datetime.datetime(2020, 1, day)
        facts = ({"step": step}, str(day), started, {}, "data", None, None, "fresh" in marks)
        made.append(Run(Path("recipe", str(day)), config, *facts))
    return made[::-1]


def choice(ours, earlier, monkeypatch):
    monkeypatch.setattr(finding.InWorkdir, "candidates", lambda self: earlier)
    return finding.InWorkdir(Path("runs"), Path("other", "new")).choose(ours)


@pytest.mark.parametrize(
    ("values", "rows", "resumed"),
    [
        ({}, [({}, 8)], "1"),
        ({}, [({}, 3), ({}, 1)], "2"),  # Of its own length, it means the newest.
        ({STEPS: 20}, [({}, 8), ({STEPS: 2}, 2)], "1"),  # It passes over a short trial,
        ({STEPS: 20}, [({}, 8), ({STEPS: 2}, 2, "fresh")], "2"),  # but not over a --fresh.
        ({"training.steps_per_save": 3, "weights": "raw", "sample.seed": 5}, [({}, 4)], "1"),
        ({"optimizer.lr_schedule": "constant"}, [({}, 4)], "1"),
        ({"optimizer.lr_schedule": "linear"}, [({"optimizer.lr_decay": True}, 4)], "1"),
        ({"training.seed": 2}, [({"training.seed": 2}, 4), ({}, 4)], "1"),
    ],
)
def test_which_run_is_resumed(values, rows, resumed, monkeypatch):
    assert choice(identity(values), runs(*rows), monkeypatch).resumed.id == resumed


@pytest.mark.parametrize(
    ("base", "change", "words"),
    [
        ({}, {"optimizer.learning_rate": 0.5}, "optimizer.learning_rate (was 0.0002 and is 0.5)"),
        ({}, {"optimizer.args.b1": 0.5}, "optimizer.args.b1 (was 0.9 and is 0.5)"),
        ({}, {STEPS: 3}, f"{STEPS} (is 3, and that run is at step 8)"),
        ({"optimizer.lr_decay": True}, {STEPS: 9}, f"{STEPS} (was 8 and is 9)"),
        ({}, {"exp_name": "again"}, "exp_name"),
    ],
)
def test_a_change_to_the_weights_starts_a_new_run(base, change, words, monkeypatch):
    found = choice(identity(base | change), runs((base, 8)), monkeypatch)
    assert found.resumed is None and f"differs from recipe/1 in {words}" in found.why_new


def test_other_data_starts_a_new_run(monkeypatch):
    assert "the data (is different)" in choice(identity(data="new"), runs(({}, 8)), monkeypatch)[1]


CHOSEN = {BUDGET: "1e9", "training.chosen": (STEPS, SAVES), STEPS: 50, SAVES: 2}
CHOSEN |= {"training.chosen_for": "1e9", "training.choose": (SAVES,)}


@pytest.mark.parametrize(
    ("ours", "to_choose", "theirs", "expected"),
    [
        ({}, (), {}, [{}]),
        ({}, (), {"training.seed": 2}, []),
        ({}, (), {"model.sm_norm_groups": 32}, [{"model.sm_norm_groups": 32}]),
        ({"model.sm_norm_groups": 16}, (), {"model.sm_norm_groups": 32}, []),
        ({}, (), {"data.dead_links": "a b"}, [{"data.dead_links": "a b"}]),
        ({BUDGET: "1e9"}, [STEPS], {BUDGET: "1e9"}, []),
        ({BUDGET: "2e9"}, [STEPS], CHOSEN, []),
        (
            {BUDGET: "1e9"},
            [STEPS],
            CHOSEN,
            [{STEPS: 50, "training.chosen": (STEPS, SAVES), "training.chosen_for": "1e9"}],
        ),
    ],
)
def test_what_an_earlier_run_gives_to_open_keys(ours, to_choose, theirs, expected):
    asked = request(ours)
    earlier = runs((theirs, 1))
    assert finding.open_values(asked.values, asked.schema, earlier, to_choose, ()) == expected


LARGER = CHOSEN | {BUDGET: "2e9"}


@pytest.mark.parametrize(
    ("values", "explicit", "continued", "expected"),
    [
        ({}, (), None, set()),
        ({BUDGET: "1e9"}, (), None, {STEPS}),
        ({BUDGET: "1e9"}, [STEPS], None, set()),
        ({BUDGET: "1e9", "training.choose": (SAVES, WARMUP)}, (), None, {STEPS, SAVES, WARMUP}),
        ({BUDGET: "1e9", "training.choose": (SAVES,), SAVES: 7}, (), None, {STEPS}),
        ({BUDGET: "1e9", "optimizer.power_emas": 0.1}, (), None, {STEPS, "training.keep_every"}),
        # A run's own `config.json`, as it is, edited, and with an override.
        (CHOSEN, (), None, set()),
        (LARGER, (), None, {STEPS, SAVES}),
        (LARGER, [BUDGET], None, {STEPS, SAVES}),
        (LARGER, [BUDGET, SAVES], None, {STEPS}),
        # The run as --checkpoint: alone, with another budget, beside its recipe, with more steps.
        (CHOSEN, (), CHOSEN, set()),
        (LARGER, [BUDGET], CHOSEN, {STEPS, SAVES}),
        (LARGER | {STEPS: 10**7, SAVES: 10_000}, [BUDGET], CHOSEN, {STEPS, SAVES}),
        (CHOSEN | {STEPS: 99}, [STEPS], CHOSEN, {SAVES}),
    ],
)
def test_which_keys_a_budget_chooses(values, explicit, continued, expected):
    stored = continued and request(continued).config.to_dict()
    assert budget.open_keys(request(values, explicit), stored) == expected


def test_a_key_that_the_user_has_set_is_no_longer_the_budgets():
    noted = budget.noted(request(LARGER, [BUDGET, SAVES]), {STEPS})
    assert noted == {"training.chosen": [STEPS], "training.chosen_for": "2e9"}


@pytest.mark.parametrize(
    ("steps", "expected"), [(3, (1, 1)), (200, (10, 4)), (123_456, (6200, 2500))]
)
def test_intervals_follow_the_steps(steps, expected):
    assert budget.for_steps(request(LARGER, []), steps, (SAVES, WARMUP)) == dict(
        zip((SAVES, WARMUP), expected, strict=True)
    )


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ({}, 0),
        ({"optimizer.power_emas": 0.1, STEPS: 100, SAVES: 5}, 5),
        ({"optimizer.power_emas": 0.1, STEPS: 1000, SAVES: 7}, 56),
        ({"optimizer.power_emas": 0.1, "training.keep_every": 3}, 3),
    ],
)
def test_the_checkpoints_that_are_kept_for_a_later_average(values, expected):
    assert keep_every(request(values).values) == expected


def test_a_key_of_another_part_is_left_out_and_never_tells_runs_apart():
    own = {"a.size": vdm.Key(1, "")}
    schema = keys.declared({"a.kind": vdm.Key("plain", "", parts={"plain": {}, "sized": own})})
    assert keys.frozen(schema, {"a.size": 5}).to_dict() == {"a": {"kind": "plain"}}
    assert keys.frozen(schema, {"a.kind": "sized", "a.size": 5}).a.size == 5

    def differences(kind):
        whole = request().schema | schema
        ours, theirs = (keys.frozen(whole, {"a.kind": kind, "a.size": n}, True) for n in (5, 6))
        return Identity(ours.to_dict(), whole, {}, None).differences(theirs.to_dict(), {}, None)

    assert not differences("plain") and [x.key for x in differences("sized")] == ["a.size"]


def test_nothing_can_write_to_a_resolved_config(tmp_path):
    config = regression({BUDGET: "2e6", "optimizer.power_emas": (0.1,)})
    del config["training"]["num_steps_train"]
    asked = Request.of(config, None, False)
    before = asked.config.to_dict()
    plan, setup = resolve(Builder(asked), finding.InDirectory(tmp_path / "run"), None)
    assert plan.config.training.num_steps_train < 10**7 and plan.config.training.keep_every
    assert asked.config.to_dict() == before and not list(tmp_path.iterdir())
    for frozen in (plan.config, setup.task.config, vdm.Experiment(config).config):
        with pytest.raises(AttributeError, match="immutable"):
            frozen.training.seed = 3
        with pytest.raises(AttributeError, match="immutable"):
            frozen.optimizer.args.b1 = 0.5
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.config = None
