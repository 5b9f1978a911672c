"""`import utils` in a checkout. The code is in vdm/utils.py."""

from vdm.utils import *  # noqa: F403
