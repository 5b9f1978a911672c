"""Layers' arithmetic, in the form that is fastest on the backend.

Each has a plain form, which gives the same result up to rounding. FLOPs are counted on that one.
"""

from vdm.nets.kernels.attention import attend, attend_heads
from vdm.nets.kernels.choice import backend, traced_for, widened
from vdm.nets.kernels.convolution import convolve, is_fast_in_loops
from vdm.nets.kernels.derivatives import with_backward, with_transpose
from vdm.nets.kernels.dropout import drop
from vdm.nets.kernels.norm import norm_and_swish, normalise

__all__ = [
    "attend",
    "attend_heads",
    "backend",
    "convolve",
    "drop",
    "is_fast_in_loops",
    "norm_and_swish",
    "normalise",
    "traced_for",
    "widened",
    "with_backward",
    "with_transpose",
]
