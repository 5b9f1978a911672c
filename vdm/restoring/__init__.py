"""From a checkpoint that a user names to the arrays of a model."""

from vdm.restoring.checkpoint import MODEL_KEYS, Checkpoint
from vdm.restoring.locating import find_checkpoint, find_on_leader

__all__ = ["MODEL_KEYS", "Checkpoint", "find_checkpoint", "find_on_leader"]
