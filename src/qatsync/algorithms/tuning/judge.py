"""How far the quantized model's outputs are from the float model's, on held-out batches."""

import math

import torch

from qatsync.algorithms.output_error import Outputs, errors_in, squared_total, sums_by_part
from qatsync.algorithms.trials import does_not_fit
from qatsync.algorithms.tuning.batches import Batch, Part
from qatsync.algorithms.tuning.runs import Onlooker, Runs
from qatsync.algorithms.tuning.views import View
from qatsync.runtime.quantizer import Quantizer


class Judge:
    """Made while the model is still the float one."""

    def __init__(self, runs: Runs, held_out: Part) -> None:
        self._runs, self._held_out = runs, held_out
        self._exact: dict[int, tuple[View, Outputs]] = {}
        self._run_float_model()
        if not any(runs.gather(any(outputs for _, outputs in self._exact.values()))):
            runs.watch_last_layers()
            self._run_float_model()
        values = (x for _, outputs in self._exact.values() for x in outputs.values())
        if not any(runs.gather(any(bool(x.nan_to_num(0, 0, 0).any()) for x in values))):
            raise ValueError("the model returned no finite, non-zero float to measure an error on")

    def _run_float_model(self) -> None:
        runs = self._runs

        def keep(batch: Batch, outputs: Outputs) -> None:
            view = View(outputs, runs.vocabularies)
            self._exact[batch.seed] = view, {k: v.clone() for k, v in view(outputs).items()}

        try:
            runs.over(self._held_out, Onlooker(), "running the float model", keep)
        except (TypeError, RuntimeError, AttributeError) as error:
            if isinstance(error, torch.OutOfMemoryError) or runs.workers.together:
                raise
            raise does_not_fit(runs.model, error) from error

    @torch.no_grad()
    def error(self) -> float:
        """Each part of the outputs has an error on its own scale. This is their Euclidean norm."""
        sums = {}

        def compare(batch: Batch, outputs: Outputs) -> None:
            view, exact = self._exact[batch.seed]
            sums[batch.seed] = sums_by_part(view(outputs), exact)

        self._runs.over(self._held_out, Quantizer(), "checking on held-out batches", compare)
        everyones = {seed: own for each in self._runs.gather(sums) for seed, own in each.items()}
        parts = errors_in(everyones[seed] for seed in sorted(everyones))
        return math.sqrt(squared_total(parts))
