import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from qatsync.cli import main

HERE = "tests.parallel.check.test_command"


def sound():
    return nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))


def leaky():
    print("a factory may talk")
    return nn.Sequential(nn.Linear(3, 3), nn.Softmax(0)), torch.randn(4, 3)


def broken():
    raise OSError("no weights")


def test_a_fault_as_json_from_a_real_process(pytestconfig):
    command = [sys.executable, "-m", "qatsync", "check", f"{HERE}:leaky", "--json"]
    done = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    result = json.loads(done.stdout)
    (finding,) = result["findings"]
    assert (result["ok"], finding["kind"], finding["module"]) == (False, "sample-leak", "1")
    assert finding["breaks"] == ["nn.DataParallel", "DDP", "qatsync.DataParallel"]
    assert finding["cause"] in finding["message"]
    assert finding["fix"] in finding["message"]


def test_a_note_is_no_failure(capsys):
    assert main(["check", f"{HERE}:sound", "--input-shape", "6,3", "--workers", "3"]) == 0
    text = capsys.readouterr().out
    assert text.startswith("note unsynced-batch-norm in 1")
    assert text.endswith("no fault found\n")


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        (f"{HERE}:sound", "gave no example"),
        (f"{HERE}:broken", "OSError: no weights"),
        (f"{HERE}:absent", "absent"),
        ("builtins:dict", "not a dict"),
        (f"{HERE}:sound --input-shape 4,x", "not a shape"),
        (f"{HERE}:sound --input-shape 4,5", "fails on the whole example"),
    ],
)
def test_bad_input_is_an_error_and_no_result(capsys, arguments, text):
    with pytest.raises(SystemExit) as raised:
        sys.exit(main(["check", *arguments.split()]))
    printed = capsys.readouterr()
    assert raised.value.code in (1, 2)
    assert text in printed.err
    assert not printed.out
