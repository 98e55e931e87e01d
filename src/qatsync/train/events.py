"""TensorBoard's event file, written at once: SummaryWriter's thread would lose events to a kill."""

import os
import time
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter


class Events:
    def __init__(self, folder: Path, step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}"
        self._write(Event(wall_time=time.time(), file_version="brain.Event:2"))
        # Makes TensorBoard forget the steps that a killed run took after its last save.
        self._write(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def add(self, group: str, step: int, values: dict[str, float], when: float) -> None:
        scalars = [Summary.Value(tag=f"{group}/{k}", simple_value=v) for k, v in values.items()]
        self._write(Event(wall_time=when, step=step, summary=Summary(value=scalars)))

    def _write(self, event: Event) -> None:
        with open(self._path, "ab") as file:
            RecordWriter(file).write(event.SerializeToString())
