"""Writes TensorBoard's event files with the tensorboard package alone."""

import json
import os
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util
from tensorboard.compat.proto import event_pb2, summary_pb2
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.util.tensor_util import make_tensor_proto

from vdm.images import png_bytes


class TensorBoardWriter:
    """Has the methods of clu's `MetricWriter`, but can't subclass it: see `_clu`."""

    def __init__(self, logdir: str | os.PathLike[str]) -> None:
        self._logdir = os.fspath(logdir)
        self._events = EventFileWriter(self._logdir, flush_secs=5)

    def start_attempt(self, step: int) -> None:
        """TensorBoard hides what an attempt started before this one wrote at `step` and later."""
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._events.add_event(event_pb2.Event(wall_time=time.time(), step=step, session_log=start))

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        for tag, value in scalars.items():
            self._add(step, scalar_pb(tag, float(value)))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Each is [height, width, channels] or a batch of those: uint8, or floats in 0…1."""
        for tag, value in images.items():
            batch = np.array(value, ndmin=4)
            if np.issubdtype(batch.dtype, np.floating):
                batch = np.rint(255 * batch)
            height, width = (str(size).encode() for size in batch.shape[1:3])
            pngs = [png_bytes(image) for image in batch.clip(0, 255).astype(np.uint8)]
            summary = summary_pb2.Summary()
            summary.value.add(
                tag=tag,
                metadata=image_metadata.create_summary_metadata(None, None),
                tensor=make_tensor_proto(np.array([width, height, *pngs], dtype=object)),
            )
            self._add(step, summary)

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for tag, text in texts.items():
            self._add(step, text_pb(tag, text))

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        for tag, array in arrays.items():
            self._add(step, histogram_pb(tag, np.asarray(array), (num_buckets or {}).get(tag)))

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        nested = json.loads(json.dumps(dict(hparams), default=_plain))
        values = {
            name: value if isinstance(value, bool | int | float | str) else str(value)
            for name, value in traverse_util.flatten_dict(nested, sep=".").items()
        }
        # Without an id, runs with equal values would be merged into one row.
        self._add(0, hparams_pb(values, trial_id=os.path.basename(self._logdir)))

    def write_summaries(self, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Raw tensors, audio and video aren't written without TensorFlow.")

    write_audios = write_videos = write_summaries

    def flush(self) -> None:
        self._events.flush()

    def close(self) -> None:
        self._events.close()

    def _add(self, step: int, summary: summary_pb2.Summary) -> None:
        event = event_pb2.Event(wall_time=time.time(), step=int(step), summary=summary)
        self._events.add_event(event)


def _plain(value: Any) -> Any:
    """A `ConfigDict` or a NumPy number, as JSON's types."""
    return value.to_dict() if hasattr(value, "to_dict") else np.asarray(value).tolist()
