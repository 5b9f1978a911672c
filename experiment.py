"""`from experiment import Experiment` in a checkout. The code is in vdm/experiment.py."""

from vdm.experiment import Experiment

__all__ = ["Experiment"]
