"""The steps of ``tune``, in their order."""

import warnings
from collections.abc import Iterable
from dataclasses import replace

from qatsync.algorithms.calibration import Calibration, calibrating
from qatsync.algorithms.fixed_arithmetic import fixed_layers
from qatsync.algorithms.tuning import ranges
from qatsync.algorithms.tuning.channels import Channels, Survey
from qatsync.algorithms.tuning.edits import Edits, Snapshot
from qatsync.algorithms.tuning.equalization import equalize
from qatsync.algorithms.tuning.judge import Judge
from qatsync.algorithms.tuning.layers import Layer, layers_of
from qatsync.algorithms.tuning.lifting import RUINOUS, Budget, Lifter
from qatsync.algorithms.tuning.reconstruction import reconstruct
from qatsync.algorithms.tuning.result import Tuning
from qatsync.algorithms.tuning.runs import Runs
from qatsync.algorithms.tuning.sensitivity import squared_effects
from qatsync.capture.graph import module_of
from qatsync.planning.plan import Plan
from qatsync.runtime.notices import some
from qatsync.runtime.replanning import replan


class Steps:
    def __init__(self, runs: Runs, edits: Edits, judge: Judge, budget: Budget) -> None:
        self.runs, self.edits, self.judge, self.budget = runs, edits, judge, budget
        self.lifter, self.first_plan = Lifter(runs, budget), runs.plan
        self.wrong_biases: set[str] = set()
        self.channels: dict[str, Channels] = {}
        self.faster: list[str] = []
        self.done: list[str] = []

    def run(self, float_if_faster: bool) -> Tuning:
        survey = Survey(self.runs, self._layers())
        self._calibrate(survey)
        self.channels, self.wrong_biases = survey.results()
        baseline, calibrated = self.judge.error(), self.edits.snapshot()
        # Factors and further sites are what can do harm, so a second attempt goes without them.
        for is_bold in (True, False):
            has_new_sites = self._make_faster(float_if_faster, places=is_bold)
            self._leave_fixed_layers()
            error, equalized = self._improve(equalizes=is_bold)
            if error <= baseline:
                self._hold_ranges()
                self._warn_of_costs(error)
                return self._result(error, baseline)
            calibrated.restore()
            if not (equalized or has_new_sites):
                break
        return self._only_calibrated(baseline)

    def _calibrate(self, observer: Calibration) -> None:
        with calibrating(self.runs.root, "minmax"):
            self.runs.over(self.runs.tuning, observer, "calibrating")

    def _only_calibrated(self, baseline: float) -> Tuning:
        self.done = ["Nothing did better than calibration, so the model is only calibrated."]
        self.first_plan, self.faster = self.runs.plan, []
        if self._leave_fixed_layers():
            self._calibrate(Calibration())
        error = baseline if self.runs.plan is self.first_plan else self.judge.error()
        if error >= RUINOUS:
            warnings.warn(
                "qatsync: tune did no better than calibrate on the held-out batches, so the model "
                f"is only calibrated, and its outputs are {error:.0%} off. Give it more batches, "
                "and have the model return only the outputs that you need.",
                stacklevel=4,
            )
        return self._result(error, baseline)

    def _warn_of_costs(self, error: float) -> None:
        cost, first = self.lifter.cost(self.runs.plan), self.first_plan
        if not self.budget.allows(cost, needed=False):
            warnings.warn(
                "qatsync: tune went over its usual budget to mend ranges that ruin this model: it "
                f"spent {cost}. To set a firm limit, pass compute_budget and size_budget.",
                stacklevel=4,
            )
        # With fewer bits a large error is usual, and training is to mend it.
        bits = [site.format.number.bits for site in first.weights]
        bits += [site.format.number.bits for site in first.sites]
        if error >= RUINOUS and min(bits) >= 8:
            warnings.warn(
                f"qatsync: even after tune, the outputs are {error:.0%} off, which is much for 8 "
                "bits. Score the model. If it has lost accuracy, train it or raise the budgets.",
                stacklevel=4,
            )

    def _layers(self) -> dict[str, Layer]:
        return {
            name: replace(layer, bias=None) if name in self.wrong_biases else layer
            for name, layer in layers_of(self.runs.root).items()
        }

    def _make_faster(self, float_if_faster: bool, places: bool) -> bool:
        """Returns whether that has added any site."""
        plan, self.faster = self.lifter.faster(self.runs.plan, float_if_faster, places)
        added = self._take(plan)
        self.first_plan = self.runs.plan
        return bool(added)

    def _leave_fixed_layers(self) -> list[str]:
        """No error shows the harm of rounding fixed arithmetic. Returns the sites that are new."""
        plan = self.runs.plan
        fixed = {module for name in fixed_layers(self.runs.root) for module in plan.causes[name]}
        return self._take(self.lifter.in_float(plan, sorted(fixed)))

    def _take(self, plan: Plan) -> list[str]:
        """Returns the sites that need calibrating."""
        return [] if plan is self.runs.plan else replan(self.runs.root, plan.recipe)

    def _improve(self, equalizes: bool) -> tuple[float, bool]:
        """Returns the error, and whether any channels were equalized."""
        self.done = []
        equalized = equalizes and self._equalize()
        unrounded, layers = self.edits.snapshot(), self._layers()
        rounded = reconstruct(self.runs, self.edits, layers.values())
        self.done.append(f"Rounded {_count(rounded, 'weight')} for the inputs that they get.")
        error = ranges.choose_ranges(self.runs, self.judge)
        return self._lift(error, layers, unrounded), equalized

    def _equalize(self) -> bool:
        rescaled, multiplied = equalize(self.runs, self.edits, self._layers(), self.channels)
        if rescaled or multiplied:
            at_run_time = f", {multiplied} by a multiplication at run time" if multiplied else ""
            inputs = _count(len(rescaled) + multiplied, "input")
            self.done.append(f"Evened out the channels of {inputs}{at_run_time}.")
        if rescaled:
            self.done.append(f"That rescales the channels which come out of {some(rescaled)}.")
        return bool(rescaled or multiplied)

    def _lift(self, error: float, layers: dict[str, Layer], unrounded: Snapshot) -> float:
        old = self.runs.plan
        effects = squared_effects(self.runs, layers, self.edits, unrounded)
        if (new := self.lifter.lifted(old, effects)) is old:
            return error
        before = self.edits.snapshot()
        uncalibrated = self._take(new)
        sites = {site.name: site for site in self.runs.plan.weights}
        changed = [
            layer
            for name, layer in layers.items()
            if name not in sites or sites[name].format != layer.site.format
        ]
        self._round_again(changed, unrounded)
        formats = {site.name: site.format for site in old.sites}
        if uncalibrated or any(
            formats.get(site.name) != site.format for site in self.runs.plan.sites
        ):
            after = ranges.choose_ranges(self.runs, self.judge)
        else:
            after = self.judge.error()
        if after >= error:
            before.restore()
        return min(after, error)

    def _round_again(self, changed: Iterable[Layer], unrounded: Snapshot) -> None:
        names = set()
        for layer in changed:
            names.add(layer.name)
            for held in (layer.slot, layer.bias):
                if held:
                    unrounded.restore_one(held.key)
        # With 8 bits, better scales alone are not worth another pass.
        if again := [each for name, each in self._layers().items() if name in names and each.slot]:
            reconstruct(self.runs, self.edits, again)

    def _hold_ranges(self) -> None:
        """A moving average would take each range back to the extremes. Learned ones still learn."""
        plan = self.runs.plan
        if plan.sites and plan.recipe.momentum:
            replan(self.runs.root, replace(plan.recipe, momentum=0.0))

    def _result(self, error: float, baseline: float) -> Tuning:
        plan, before = self.runs.plan, self.first_plan
        was = {
            module: own and (own.weights, own.activations) for module, own in before.recipes.items()
        }
        weighted = {module_of(key.path) for key, op in plan.ops.items() if op.weight}
        lifted = {
            module: own if own and (own.activations or module in weighted) else None
            for module, own in plan.recipes.items()
            if (own and (own.weights, own.activations)) != was.get(module)
        }
        if self.faster:
            self.done.append(f"These are faster with float activations: {some(self.faster)}.")
        if lifted:
            cost = self.lifter.cost(plan)
            self.done.append(f"Lifted {_count(len(lifted), 'module')}, for {cost}:")
        return Tuning(plan.recipe, error, baseline, tuple(self.done), lifted)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
