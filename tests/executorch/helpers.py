import functools

from qatsync import _trees as trees
from tests.export import helpers

calibrated = functools.partial(helpers.calibrated, target="executorch")


def assert_same_codes(file, model, example, share=0.97):
    """A kernel may round a tie the other way, which moves a few later codes by a step or two."""
    same = count = 0
    actual, expected = (trees.tensors(helpers.call(each, example)) for each in (file, model))
    for place, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == e.shape
        steps = (a - e).abs() / e.abs().max().clamp(min=1e-6) * 128
        assert steps.max() < 5, f"output {place} is off by {steps.max():.1f} steps"
        same, count = same + (steps < 0.01).sum(), count + steps.numel()
    assert same >= share * count, f"only {same} of {count} values are the same"
