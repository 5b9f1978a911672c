"""What a student takes from its teacher's config."""

from collections.abc import Mapping, Set
from typing import Any

from flax.traverse_util import unflatten_dict

from vdm.config import keys
from vdm.config.keys import Values
from vdm.config.schema import COMMON_KEYS
from vdm.errors import UserError
from vdm.runs import adapter_files, locating
from vdm.runtime import cluster
from vdm.tasks import STUDENTS, distil, find_task, keys_of
from vdm.tasks.common import adapters

_INHERITED = (
    *("data.", "model.", "sample.", "statistics.", "distances.", "metric.", "copies."),
    *("training.batch_size_", "training.steps_per_", "training.precision", "training.cpu_devices"),
    *("training.num_steps_eval", "training.eval_repeats", "training.sharding", "training.fsdp_"),
)
_SHARE_OF_RATE, _SHARE_OF_FLOPS, _USUAL_STEPS = 1 / 3, 0.24, 50
# In forward passes. The student's step adds its own target, and its teacher's call.
_TEACHERS_STEP, _STUDENTS_STEP = 3, 5


def teachers_config(name: str, given: Set[str]) -> dict[str, Any]:
    """Returns the config that lies beneath a new student's. `given` are that one's own keys."""
    # Counting the hosts would start JAX, before the config has said how.
    find = locating.find_on_process_0 if cluster.is_joined() else locating.find_checkpoint
    try:
        found = adapter_files.merged(find(name))
    except UserError as error:
        advice = "A student that has begun resumes without it, through --checkpoint=STUDENT."
        raise UserError(f"model.teacher names no checkpoint. {error} {advice}") from error
    if found.config is None:
        raise UserError(f"model.teacher is {name}, which holds no config. Export it with its own.")
    if (task := found.config["task"]) not in STUDENTS or adapters.is_in(found.config):
        kind = "has StyleDrop's adapter" if task in STUDENTS else f"is of task={task}"
        raise UserError(
            f"model.teacher {kind}. Only a model of task={' or '.join(STUDENTS)} can be distilled, "
            "or a LoRA of one."
        )
    schema = keys_of(find_task(task))
    theirs = {name: key.default for name, key in schema.items()}
    theirs |= keys.flatten(found.config, schema, skip_unknown=True)
    values = {name: x for name, x in theirs.items() if name.startswith(_INHERITED)}

    names = (name for name in ("steps", *distil.TEACHERS_OWN) if f"sample.{name}" in values)
    sample = {name: values.pop(f"sample.{name}") for name in names}
    if not sample["steps"]:  # A thousand steps would take longer than most students' training.
        steps = theirs.get("model.schedule_args", {}).get("steps", _USUAL_STEPS)
        sample |= {"steps": min(steps, _USUAL_STEPS), "sampler": "ddim", "sampler_args": {}}
    values |= {"task": STUDENTS[task], "model.teacher_sample": sample}
    values |= {name: 0.0 for name in ("model.dropout", "model.sm_pdrop") if name in values}
    values |= _optimizer(theirs, given) | _length(theirs, sample, given)
    return unflatten_dict(values, sep=".")


def _optimizer(theirs: Values, given: Set[str]) -> Values:
    values = {"optimizer.learning_rate": _SHARE_OF_RATE * theirs["optimizer.learning_rate"]}
    if "optimizer.name" not in given:
        values |= {name: theirs[name] for name in ("optimizer.name", "optimizer.args")}
    return values


def _length(theirs: Values, sample: Mapping[str, Any], given: Set[str]) -> Values:
    """Without a budget, a student gets just under a quarter of its teacher's FLOPs."""
    steps = "training.num_steps_train"
    if given & {steps, "training.budget"}:
        return {}
    if theirs[steps] == COMMON_KEYS[steps].default:  # An import says nothing of its training.
        return {"training.budget": "1h"}
    passes = _STUDENTS_STEP + (sample.get("guidance", 1) != 1)
    return {steps: int(_SHARE_OF_FLOPS * theirs[steps] * _TEACHERS_STEP / passes)}
