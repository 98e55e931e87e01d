"""Where the replicas of one call wait for each other."""

import threading
from collections.abc import Sequence
from typing import Any

import torch


class Abandoned(BaseException):
    """Unwinds a replica because another one failed. A model's ``except Exception`` lets it by."""


class Meeting:
    """Replicas exchange values here, and those on the same device take turns.

    They share that device's random generator. Were their draws interleaved, a seed would not
    repeat a run, and a checkpoint would be recomputed with another dropout mask.
    """

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = devices
        self.is_on_gpus = all(device.type == "cuda" for device in devices)
        self._changed = threading.Condition(threading.Lock())
        self._arrivals = [0] * len(devices)
        self._finished = [False] * len(devices)
        self._rounds: dict[int, dict[int, tuple[str, Any]]] = {}
        self._ahead = [[j for j in range(i) if devices[j] == d] for i, d in enumerate(devices)]
        self.failure: tuple[int, BaseException] | None = None

    def name(self, index: int) -> str:
        return f"replica {index} on {self._devices[index]}"

    def start(self, index: int) -> None:
        with self._changed:
            self._wait(index)

    def exchange(self, index: int, place: str, value: Any) -> list[Any]:
        """Every replica's value, in order, once all have come to the same place."""
        with self._changed:
            self._arrivals[index] += 1
            number = self._arrivals[index]
            offers = self._rounds.setdefault(number, {})
            offers[index] = place, value
            self._rounds.pop(number - 2, None)
            self._changed.notify_all()
            self._wait(index)
        for other in range(len(self._devices)):
            if other not in offers or offers[other][0] != place:
                instead = f"went to {offers[other][0]}" if other in offers else "returned"
                raise RuntimeError(
                    f"{self.name(other)} skipped {place} and {instead}, while {self.name(index)} "
                    "waited there. Every replica must run the same synced layers in the same "
                    "order. Put that layer in eval mode, or pass sync=False to DataParallel."
                )
        return [offers[other][1] for other in range(len(self._devices))]

    def finish(self, index: int, error: BaseException | None = None) -> None:
        with self._changed:
            self._finished[index] = True
            if error is not None and self.failure is None:
                self.failure = index, error
            self._changed.notify_all()

    def _wait(self, index: int) -> None:
        number = self._arrivals[index]
        while self.failure is None and not (
            self._reached(range(len(self._devices)), number)
            and self._reached(self._ahead[index], number + 1)
        ):
            self._changed.wait()
        if self.failure is not None:
            raise Abandoned

    def _reached(self, replicas: Sequence[int], number: int) -> bool:
        return all(self._finished[i] or self._arrivals[i] >= number for i in replicas)
