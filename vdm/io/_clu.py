"""clu's writers without TensorFlow.

`clu.metric_writers` imports TensorFlow through one module, so ours takes that module's name before
the first import. Import clu's writers only from here. pyproject.toml pins clu for this reason.
"""

import sys
import types

from vdm.io.tensorboard import TensorBoardWriter

_stand_in = types.ModuleType("clu.metric_writers.summary_writer")
vars(_stand_in)["SummaryWriter"] = TensorBoardWriter
sys.modules.setdefault(_stand_in.__name__, _stand_in)

from clu.asynclib import AsyncError  # noqa: E402
from clu.metric_writers import (  # noqa: E402
    AsyncMultiWriter,
    AsyncWriter,
    LoggingWriter,
    MetricWriter,
    MultiWriter,
)

MetricWriter.register(TensorBoardWriter)

__all__ = [
    "AsyncError",
    "AsyncMultiWriter",
    "AsyncWriter",
    "LoggingWriter",
    "MetricWriter",
    "MultiWriter",
]
