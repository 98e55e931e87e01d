"""Checkpoints that open, and hold the wrong things."""

import copy
import functools
import operator

import pytest
import torch

from qatsync import cli
from tests.train.helpers import load
from tests.train.test_format import CHECKPOINT, make_folder

GONE = object()


def changed(content, path, value):
    content = copy.deepcopy(content)
    holder = functools.reduce(operator.getitem, path[:-1], content)
    if value is GONE:
        del holder[path[-1]]
    else:
        holder[path[-1]] = value
    return content


def resume(content, folder):
    torch.save(content, folder / "saved.pth")
    flags = f"--data-path {folder} --output-dir {folder}/out --device cpu --no-export --epochs 1"
    return cli.main(["train", "--resume", f"{folder}/saved.pth", *flags.split()])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["progress"], None, "progress cannot be None"),
        (["progress", "phase"], "later", "progress.phase cannot be 'later'"),
        (["progress", "step"], GONE, "progress has no 'step'"),
        (["progress", "global_batch_size"], 0, "global_batch_size is 0"),
        (["progress", "totals"], [0.0], "three numbers"),
        (["progress", "scores", "float", "images"], 2.5, "scores.float lacks"),
        (["args", "lr"], "fast", "args.lr cannot be 'fast'"),
        (["args", "print_freq"], 0, "args.print_freq: expected a whole number, 1 or more"),
        (["args", "opt"], "lion", "args.opt cannot be 'lion'"),
        (["description", "other"], 1, "unknown entry 'other'"),
        (["description", "preprocessing", "std"], [1.0], "preprocessing.std cannot be"),
        (["description", "preprocessing", "val_crop_size"], [8, 8, 8], "val_crop_size cannot be"),
        (["model", "0.weight"], GONE, "0.weight"),
        (["model", "0.weight"], torch.full((8, 3, 3, 3), torch.nan), "NaN or infinite"),
        (["teacher", "0.weight"], torch.ones(1), "0.weight"),
        (["optimizer", "state", 0, "exp_avg"], GONE, "optimizer state is damaged"),
        (["optimizer", "state", 0, "exp_avg"], torch.ones(1), "optimizer state is damaged"),
        (["version"], torch.ones(2), "checkpoint format"),
    ],
)
def test_one_line_names_the_damage(tmp_path, capsys, path, value, message):
    make_folder(tmp_path)
    assert resume(changed(load(CHECKPOINT), path, value), tmp_path) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def paths(node, above=()):
    for key, part in node.items():
        yield (*above, key)
        if isinstance(part, dict) and key not in range(1, 99):
            yield from paths(part, (*above, key))


@pytest.mark.slow
@pytest.mark.parametrize("value", [GONE, None, "x", -1, [], {}, torch.ones(2)], ids=repr)
def test_no_change_to_any_entry_ends_in_a_traceback(tmp_path, capsys, value):
    make_folder(tmp_path)
    content = load(CHECKPOINT)
    for path in paths(content):
        status = resume(changed(content, path, value), tmp_path)
        assert len(capsys.readouterr().err.splitlines()) == status, path
