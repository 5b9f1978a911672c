"""Everything that training changes."""

from typing import Any

from flax import struct

from vdm.tasks.task import Tree, Variables
from vdm.training.guard import Health


class TrainState(struct.PyTreeNode):
    """The field names are the checkpoint's: a change here is a new format."""

    step: Any
    params: Tree
    frozen: Tree
    stats: Tree
    emas: dict[str, Tree]
    opt_state: Any
    clipper: Tree  # empty unless the clipping is adaptive
    loss_scale: Tree  # empty unless the precision is float16
    health: Health

    def variables(self, weights: str = "raw") -> Variables:
        """The model, with the raw parameters or with the EMA of that name."""
        params = self.params if weights == "raw" else self.emas[weights]
        return Variables(params, self.frozen, self.stats)
