import subprocess
import sys

SCRIPT = """
import sys
for name in "numpy onnx onnx_ir onnxruntime onnxscript PIL timm torchvision tqdm triton".split():
    sys.modules[name] = None
import torch, qatsync

x = torch.randn(2, 4)
model = qatsync.prepare(torch.nn.Linear(4, 4), x)
with qatsync.calibrate(model, "mse"):
    model(x)
model(x).sum().backward()
torch.optim.SGD(model.parameters()).step()
try:
    qatsync.export(model, x, "model.onnx")
except ModuleNotFoundError as error:
    print(error)
from qatsync.cli import main
print(main(["train", "--nproc", "1"]))
"""


def test_training_needs_only_torch_and_the_rest_names_its_extra(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert "'export' extra" in done.stdout
    assert "'train' extra" in done.stderr
    assert done.stdout.split()[-1] == "1"
