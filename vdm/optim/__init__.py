"""Optimisers, gradient clipping and moving averages, as optax transformations."""

from vdm.optim.averages import ema, power_ema
from vdm.optim.clipping import adaptive_clip
from vdm.optim.soap import soap

__all__ = ["adaptive_clip", "ema", "power_ema", "soap"]
