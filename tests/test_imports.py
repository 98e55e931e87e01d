import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import grimp
import pytest
import torch

import qatsync
from qatsync.cli import main
from qatsync.training.prepare import _note_missing
from tests.language.helpers import EXAMPLE, prepared

ROOT = Path(__file__).parent.parent
SCRIPT = """
import sys
for name in sys.argv[1:]:
    sys.modules[name] = None
import torch, qatsync

x = torch.randn(2, 4)
model = qatsync.prepare(torch.nn.Linear(4, 4), x)
with qatsync.calibrate(model, "mse"):
    model(x)
qatsync.tune(model, [x] * 5, progress=False)
qatsync.report(model, [x])
assert qatsync.check(model, x).ok
model(x).sum().backward()
torch.optim.SGD(model.parameters()).step()
try:
    qatsync.export(model, x, "model.onnx")
except ModuleNotFoundError as error:
    print(error)
from qatsync.cli import main
print(main(["train", "--nproc", "1"]))
"""


def brought_by(extra):
    """The modules of the packages that an extra lists."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    renamed = {"onnx-ir": "onnx_ir", "pillow": "PIL", "scikit-learn": "sklearn"}
    for name, inner in (
        re.match(r"([\w-]+)(?:\[(\w+)\])?", line).groups()
        for line in extras["optional-dependencies"][extra]
    ):
        yield from brought_by(inner) if inner else [renamed.get(name, name)]


def test_the_import_leaves_out_the_compiler():
    """It takes as long to import as torch."""
    script = "import qatsync, sys; print('torch._dynamo' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["False"]


def test_training_needs_only_torch_and_the_rest_names_its_extra(tmp_path):
    hidden = {"triton", *brought_by("train"), *brought_by("language"), *brought_by("executorch")}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *hidden], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "'export' extra" in done.stdout
    assert "'train' extra" in done.stderr
    assert done.stderr.count("trained here, but not exported. onnx is not installed") == 1
    assert done.stdout.split()[-1] == "1"


@pytest.mark.parametrize(
    ("extra", "module", "only_if_the_model_does"),
    [
        ("export", "exporters.onnx.writer", {"torchvision", "transformers"}),
        ("executorch", "exporters.executorch.writer", {"transformers"}),
        ("language", "exporters.gguf.writer", set()),
        ("language", "exporters.compressed_tensors", set()),
        ("train", "train.command", {"executorch", "transformers"}),
    ],
)
def test_an_extra_brings_what_its_code_imports(extra, module, only_if_the_model_does, imports):
    used = imports.find_upstream_modules(f"qatsync.{module}")
    used = {name.partition(".")[0] for name in used} - sys.stdlib_module_names
    # torch brings Triton where that runs.
    given = {"qatsync", "torch", "triton", "numpy", *brought_by(extra)}
    assert used - given <= only_if_the_model_does


@pytest.fixture(scope="module")
def imports():
    return grimp.build_graph("qatsync", include_external_packages=True, cache_dir=None)


@pytest.mark.parametrize(
    ("target", "hidden", "extra"),
    [
        *(("onnxruntime", name, "export") for name in ("onnx", "onnx_ir", "onnxscript")),
        ("tensorrt", "onnxruntime", "export"),
        ("executorch", "executorch.exir", "executorch"),
        ("llama.cpp", "gguf", "language"),
        ("vllm", "safetensors", "language"),
    ],
)
def test_export_names_the_extra_of_a_missing_package(target, hidden, extra, tmp_path, monkeypatch):
    if extra == "language":
        model, example = prepared("w4a16", target), EXAMPLE
    else:
        example = torch.randn(2, 4)
        model = qatsync.prepare(torch.nn.Linear(4, 4), example, target=target)
    monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(ModuleNotFoundError, match=f"^{hidden} is not installed.* '{extra}' extra"):
        qatsync.export(model, example, tmp_path / "model")


@pytest.mark.filterwarnings("error:qatsync")
def test_prepare_says_once_what_export_will_lack(monkeypatch, caplog):
    _note_missing.cache_clear()
    qatsync.prepare(torch.nn.Linear(4, 4), torch.randn(2, 4))
    monkeypatch.setitem(sys.modules, "executorch", None)
    for _ in range(2):
        qatsync.prepare(torch.nn.Linear(4, 4), torch.randn(2, 4), target="executorch")
    (note,) = caplog.messages
    assert re.search("not exported. executorch is not installed.* 'executorch' extra", note)


def test_the_trainer_names_its_targets_extra_before_any_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "executorch", None)
    flags = "--nproc 1 --target executorch --post-training-quantize --float-epochs 0"
    assert main(["train", *flags.split(), "--output-dir", str(tmp_path / "run")]) == 1
    assert "'executorch' extra" in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_numpy_is_always_installed():
    """Without it torch's all_gather_object raises, and so does prepare on several ranks."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert "numpy" in project["dependencies"]


@pytest.mark.parametrize(
    ("name", "hidden", "extra"),
    [("a.onnx", "onnxruntime", "export"), ("a.pte", "executorch.exir", "executorch")],
)
def test_load_names_the_extra_of_a_missing_package(name, hidden, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, hidden, None)
    with pytest.raises(ModuleNotFoundError, match=f"^{hidden} is not installed.* '{extra}' extra"):
        qatsync.load(name)


@pytest.mark.parametrize(
    ("command", "hidden"),
    [
        *((name, "torchvision") for name in ("export", "report", "benchmark")),
        ("export", "onnx"),
        ("export", "onnxruntime"),
    ],
)
def test_commands_name_the_extra_of_a_missing_package(
    command, hidden, tmp_path, monkeypatch, capsys
):
    checkpoint = shutil.copy(ROOT / "tests/fixtures/trainer-v1.pth", tmp_path)
    monkeypatch.setitem(sys.modules, hidden, None)
    assert main([command, checkpoint]) == 1
    assert re.search(f"{hidden} is not installed.* 'train' extra", capsys.readouterr().err)
