import numpy as np
import pytest

from qatsync.train.data.order import Batching, stream, uniform


def test_a_samples_numbers_do_not_depend_on_its_neighbours():
    together = uniform(stream(3), np.arange(1000), 4)
    assert np.array_equal(uniform(stream(3), np.array([700, 2]), 4), together[[700, 2]])
    assert not np.isin(uniform(stream(4), np.arange(1000), 4), together).any()
    assert len(np.unique(together)) == 4000
    assert np.histogram(together, 4, (0, 1))[0] == pytest.approx([1000] * 4, rel=0.1)


def passes(images, size, accumulation, workers, position=0):
    """The set of samples in each forward pass of each step, over all workers."""
    plans = [
        Batching(size, accumulation, False, rank, workers).plan(images, 7, position)
        for rank in range(workers)
    ]
    return [
        [sorted(np.concatenate(shares)) for shares in zip(*(s.shares for s in step), strict=True)]
        for step in zip(*plans, strict=True)
    ]


@pytest.mark.parametrize("images", [2, 12, 13, 14, 37, 50])
@pytest.mark.parametrize("accumulation", [1, 3])
def test_every_image_comes_once_and_in_the_same_pass_on_any_workers(images, accumulation):
    alone = passes(images, 12, accumulation, 1)
    assert sorted(i for step in alone for part in step for i in part) == list(range(images))
    assert min(len(part) for step in alone for part in step) >= 2
    for workers in (2, 5, 16):
        assert passes(images, 12, accumulation, workers) == alone


def test_a_plan_from_the_middle_is_the_rest_of_the_whole_plan():
    assert passes(37, 12, 2, 1, position=24) == passes(37, 12, 2, 1)[2:]
    assert passes(37, 12, 2, 1, position=37) == []


def test_a_last_step_leaves_no_image_alone_in_a_pass():
    assert [len(part) for part in passes(7, 4, 2, 1)[-1]] == [3]


def test_drop_last():
    assert [step.size for step in Batching(12, drop_last=True).plan(37, 0)] == [12, 12, 12]
