import fractions
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch

from qatsync import cli
from tests import torchscript
from tests.train.helpers import MODELS, arguments, load, make_folder, records, results, tiny, train

QATSYNC = [sys.executable, "-m", "qatsync"]
ENVIRONMENT = {**os.environ, "OMP_NUM_THREADS": "1"}


def two_inputs():
    return torch.nn.Bilinear(2, 2, 2)


def scripted():
    return torchscript.scripted(tiny(3))


class ThroughNumPy(torch.nn.Module):
    def forward(self, x):
        return x + float(x.detach().numpy().std() > 1e9)


def unexportable(num_classes):
    return tiny(num_classes).append(ThroughNumPy())


def one_batch():
    return tiny(3), torch.ones(2, 3, 8, 8)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    train(make_folder(root / "data"), root / "run", "--float-epochs 1 --epochs 1")
    whole = (root / "run/checkpoint.pth").read_bytes()
    (root / "cut.pth").write_bytes(whole[: len(whole) // 2])
    (root / "cut.safetensors").write_bytes(whole[:50])
    weight = load(root / "run/checkpoint.pth")["model"]["3.weight"].numpy().tobytes()
    (root / "rotten.pth").write_bytes(whole.replace(weight, weight[::-1]))
    torch.save({**load(root / "run/checkpoint.pth"), "version": 99}, root / "future.pth")
    torch.save({"model": tiny(3).state_dict(), "epoch": 1}, root / "foreign.pth")
    torch.save({"model": fractions.Fraction(1)}, root / "objects.pth")
    torch.save({0: torch.ones(1)}, root / "numbered.pth")
    torch.save({"format": "qatsync-checkpoint", "version": 1, "model": {}}, root / "nameless.pth")
    scripted().save(root / "script.pt")
    make_folder(root / "other", 1, 1, classes=("a", "b", "c"))
    make_folder(root / "no-val", 1, 1, val_name="holdout")
    (make_folder(root / "stray", 1, 1) / "train/New Folder").mkdir()
    return root


def refusal(argv, capsys):
    capsys.readouterr()
    try:
        status = cli.main(argv)
    except SystemExit as stop:
        status = stop.code
    assert status != 0
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--data-path {}/nowhere", "nowhere is not a folder"),
        ("--data-path {}/no-val", "no folder named val or valid"),
        ("--data-path {}/data/train", "no folder named train"),
        ("--data-path {}/stray", "New Folder has no images"),
        ("--model resnet_18", "did you mean resnet18?"),
        ("--model no.such:thing", "cannot import"),
        ("--model os:getcwd", "returned a str"),
        (f"--model {MODELS}:load", "missing 1 required positional argument"),
        ("--model tests/train/helpers.py:tiny", "names a file"),
        ("--model .helpers:tiny", "names a file"),
        ("--model tests.test_cli:two_inputs", "cannot take RGB images"),
        ("--model tests.test_cli:scripted", "returned TorchScript"),
        ("--weights {}/script.pt", "is a TorchScript archive"),
        ("--weights {}/numbered.pth", "does not fit this --model"),
        ("--weights {}/nameless.pth", "it has no 'description'"),
        ("--model squeezenet1_1", "cannot take RGB images of 8 x 8"),
        ("--model resnet18 --weights V9", "IMAGENET1K_V1"),
        ("--model timm/resnet18.nope", "a1_in1k"),
        ("--model resnet18 --weights {}/foreign.pth", "does not fit this --model"),
        ("--weights {}/none.pth", "does not exist"),
        ("--weights {}/cut.pth", "truncated"),
        ("--weights {}/cut.safetensors", "truncated"),
        ("--weights {}/objects.pth", "Fraction"),
        ("--resume {}/cut.pth", "truncated"),
        ("--resume {}/rotten.pth", "checksum"),
        ("--resume {}/future.pth", "format 99"),
        ("--resume {}/foreign.pth", "not a qatsync checkpoint"),
        ("--resume {}/run/float.pth", "--weights"),
        ("--resume {}/run/checkpoint.pth --opt adamw", "trained with --opt sgd"),
        ("--resume {0}/run/checkpoint.pth --data-path {0}/other", "other classes"),
        ("--output-dir {}/cut.pth/out", "cannot write to --output-dir"),
        ("--resume {}/run/checkpoint.pth --holdout 5", "trained with --holdout 0"),
        ("--resume {}/run/checkpoint.pth --distill 0.5", "no float model to learn from"),
        ("--holdout 44", "too few of the 45"),
        ("--distill 2", "from 0 to 1"),
        ("--calibration best", "invalid choice"),
        ("--recipe int9", "int9"),
        ("--recipe {}/none.json", "no such file"),
        ("--recipe {}/cut.pth", "cannot read the recipe"),
        ("--target toaster", "toaster"),
        ("--target tensorrt --qbackend x86", "give only one"),
        ("--device gpu", "cpu, cuda"),
        ("--device cuda:99", "GPUs"),
        ("-b 0", "1 or more"),
        ("--dist-timeout 1e30", "up to 1e9"),
        ("--lr nan", "a number"),
        ("--epochs 1.5", "whole number"),
        ("-b 100 --drop-last", "leaves nothing"),
        ("--start-epoch 7", "past --epochs"),
        ("-b 1 --reestimate-batches 1", "at least two images"),
        ("-b 1 --float-lr 1e39", "up to 1e36"),
        ("--epochs 90 --lr-step-size 1 --lr-gamma 10", "overflow"),
        ("--bogus", "unrecognized"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_files(files, tmp_path, capsys, flags, message):
    argv = arguments(files / "data", tmp_path / "out", flags.format(files))
    assert message in refusal(argv, capsys)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("url", "message"),
    [("here", "could not meet"), ("file://{}/nowhere/store", "does not exist")],
)
def test_workers_that_cannot_meet_get_one_line(files, tmp_path, monkeypatch, capsys, url, message):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    argv = arguments(files / "data", tmp_path, f"--dist-url {url.format(tmp_path)}")
    assert message in refusal(argv, capsys)


def test_a_model_that_cannot_be_exported_is_refused_before_training(files, tmp_path, capsys):
    flags = "--model tests.test_cli:unexportable --float-epochs 1 --export"
    line = refusal(arguments(files / "data", tmp_path, flags), capsys)
    assert ".numpy()" in line
    assert "--no-export" in line
    assert not records(tmp_path, "train")


def test_unreadable_validation_images_are_found_before_training(tmp_path, capsys):
    for path in make_folder(tmp_path / "data", 2, 1).glob("val/*/*"):
        path.write_text("no image")
    argv = arguments(tmp_path / "data", tmp_path, "--float-epochs 1")
    assert "none of the validation images" in refusal(argv, capsys)
    assert not records(tmp_path, "train")


def test_control_characters_in_names_are_shown_and_not_obeyed(tmp_path, capsys):
    name = "a\x1b[2J\x9b\nb"
    data = make_folder(tmp_path / "data", 2, 1, classes=("plain", name))
    (data / "val" / name / "bad.png").write_text("no image")
    train(data, tmp_path / "out", "--epochs 0")
    assert r"a\x1b[2J\x9b\nb/bad.png: not an image" in capsys.readouterr().out
    assert name in load(tmp_path / "out/checkpoint.pth")["description"]["classes"]
    (data / "train" / "\x1b]0;title\x07").mkdir()
    assert r"\x1b]0;title\x07 has no images" in refusal(arguments(data, tmp_path / "out"), capsys)


@pytest.mark.parametrize(
    "command",
    [
        "report {0}/run/checkpoint.pth -o {1}/made.json",
        f"train --data-path {{0}}/data --model {MODELS}:tiny --image-size 8 -j 0 --epochs 1 "
        "--device cpu --no-export --output-dir {1}/made",
        "check tests.test_cli:one_batch",
        "train --help",
    ],
)
def test_a_closed_pipe_is_no_error(files, tmp_path, monkeypatch, capsys, command):
    reader, writer = os.pipe()
    os.close(reader)
    # Closing flushes, as Python's exit does, and would raise.
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        try:
            status = cli.main(command.format(files, tmp_path).split())
        except SystemExit as stop:
            status = stop.code
    assert (status, capsys.readouterr().err) == (0, "")
    assert any(tmp_path.glob("made*")) == ("made" in command)


@pytest.mark.parametrize("command", ["report {} -o {}/out.json", "export {} -o {}/out.onnx"])
def test_an_output_that_cannot_be_written_is_refused_first(files, tmp_path, capsys, command):
    (tmp_path / "out.json").mkdir()
    argv = command.format(files / "run/checkpoint.pth", tmp_path).split()
    assert "out.json: it is a folder" in refusal(argv, capsys)
    assert os.listdir(tmp_path) == ["out.json"]


def test_a_weights_file_cannot_have_a_factory_called(files, capsys):
    argv = ["train", "--data-path", f"{files}/data", "--weights", f"{files}/run/float.pth"]
    assert f"add --model {MODELS}:tiny" in refusal(argv, capsys)


def test_export_refuses_what_it_cannot_use(files, capsys):
    assert "truncated" in refusal(["export", f"{files}/cut.pth"], capsys)
    assert "not a qatsync checkpoint" in refusal(["export", f"{files}/foreign.pth"], capsys)
    checkpoint = f"{files}/run/checkpoint.pth"
    assert ".onnx" in refusal(["export", checkpoint, "-o", checkpoint], capsys)


@pytest.mark.parametrize("command", ["train --nproc 1 --model", "report", "check"])
@pytest.mark.parametrize(
    ("code", "message"),
    [("def make(:", "SyntaxError"), ("{}[0]", "KeyError"), ("def make(): {}[0]", "KeyError")],
)
def test_a_broken_factory_gets_one_line(tmp_path, monkeypatch, capsys, command, code, message):
    (tmp_path / f"{tmp_path.name}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    assert message in refusal([*command.split(), f"{tmp_path.name}:make"], capsys)


def test_a_factory_of_the_wrong_kind_gets_one_line(capsys):
    assert "a list of batches" in refusal(["report", "tests.test_cli:one_batch"], capsys)
    assert "(prepared model, example)" in refusal(["benchmark", "torch.nn:Identity"], capsys)
    argv = ["check", "tests.test_cli:scripted", "--input-shape", "4,3,8,8"]
    assert "TorchScript" in refusal(argv, capsys)


@pytest.mark.parametrize("command", cli.COMMANDS)
def test_every_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main([command, "--help"])
    assert f"usage: qatsync {command}" in capsys.readouterr().out


def run(command, env=ENVIRONMENT, **options):
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=600, **options)


@pytest.mark.long
def test_the_default_job(tmp_path):
    (scratch := tmp_path / "no url#1?").mkdir()  # The workers meet in a file in here.
    done = run([*QATSYNC, "train"], {**ENVIRONMENT, "TMPDIR": str(scratch)}, cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")
    assert "All 2 workers hold bit-identical models" in done.stdout
    rows = results(tmp_path / "runs/digits")
    assert set(rows) == {"float", "calibrated", "qat", "exported"}
    assert all(row["top1"] > 96 and row["images"] == 450 for row in rows.values())
    assert rows["exported"]["megabytes"] < rows["float"]["megabytes"] / 2


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.long),
        pytest.param(signal.SIGHUP, marks=pytest.mark.slow),
    ],
)
def test_a_signal_to_several_workers_saves_and_leaves_no_process(files, tmp_path, number):
    argv = arguments(files / "data", tmp_path, "--nproc 2 -j 1 --epochs 9999")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(QATSYNC + argv, env=ENVIRONMENT, process_group=0, **pipes) as process:
        try:
            assert any(line.startswith("QAT epoch 1") for line in process.stdout)
            children = psutil.Process(process.pid).children(recursive=True)
            os.killpg(process.pid, number)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, errors) == (128 + number, "")
    assert "Stopped and saved" in output
    assert_all_end(children)


def assert_all_end(processes):
    def running(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 20
    while any(map(running, processes)):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["launcher", "worker"])
def test_a_killed_process_takes_the_others_along(files, tmp_path, victim):
    argv = arguments(files / "data", tmp_path, "--nproc 2 --epochs 9999")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(QATSYNC + argv, env=ENVIRONMENT, **pipes) as process:
        try:
            assert any(line.startswith("QAT epoch 1") for line in process.stdout)
            children = psutil.Process(process.pid).children()
            workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
            (process if victim == "launcher" else workers[1]).kill()
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert victim == "launcher" or errors == "qatsync: error: worker 1 was killed by SIGKILL\n"
    assert_all_end(children)


@pytest.mark.slow
def test_bad_input_on_several_workers_is_still_one_line(tmp_path):
    done = run(QATSYNC + arguments(tmp_path / "nowhere", tmp_path, "--nproc 2"))
    assert done.returncode == 1
    assert done.stderr == f"qatsync: error: --data-path {tmp_path}/nowhere is not a folder\n"


@pytest.mark.parametrize("launcher", ["run", pytest.param("launch", marks=pytest.mark.slow)])
def test_under_torchrun_and_the_old_launcher(files, tmp_path, launcher):
    command = [sys.executable, "-m", f"torch.distributed.{launcher}", "--standalone"]
    command += ["--local-addr=127.0.0.1", "--nproc-per-node=2", "-m", "qatsync"]
    done = run(command + arguments(files / "data", tmp_path, "--sync-bn --qbackend qnnpack"))
    assert done.returncode == 0, done.stderr
    assert "All 2 workers hold bit-identical models" in done.stdout
    assert load(tmp_path / "model_1.pth")["progress"]["global_batch_size"] == 16
