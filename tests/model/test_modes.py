"""However a model is entered or left, its ops are intercepted once and nothing stays behind."""

import copy
import inspect
import pickle
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import qatsync
from qatsync._torch_private import mode_count
from tests.model.helpers import Net, assert_same, calibrated, conv, images, in_float, sites
from tests.models import KINDS, Residual, relative_error
from tests.torchscript import scripted

pytestmark = pytest.mark.filterwarnings("error:qatsync")


@pytest.fixture
def model():
    return calibrated(Residual(), images()).eval()


def test_forward_can_be_called_directly(model):
    x = images()
    assert_same(model.forward(x), model(x))
    assert_same(model.forward(x=x), model(x))
    assert list(inspect.signature(model.forward).parameters) == ["x"]


def test_keywords_that_the_wrapper_uses_too():
    def forward(m, x, module, root, name, placed):
        return m.a(x + module + root + name + placed)

    example = {"x": torch.zeros(1, 3, 1, 1), "module": 1, "root": 2, "name": 3, "placed": 4}
    model = qatsync.prepare(Net(forward, a=conv()), example)
    assert model(**example).shape == (1, 3, 1, 1)
    assert qatsync.ranges(model)["a:conv.in"] == (10, 10)


def test_parts_can_be_called_one_by_one():
    layers = conv(), nn.BatchNorm2d(3), nn.ReLU(), conv()
    model = calibrated(nn.Sequential(*layers), x := images()).eval()
    torch.testing.assert_close(model[2:](model[:2](x)), model(x))


class Staged(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c, self.relu = conv(), conv(), conv(), nn.ReLU()

    def forward_features(self, x):
        return self.relu(self.a(x) + x)

    def forward_head(self, x):
        return self.c(self.relu(self.b(x) + x))

    def forward(self, x):
        return self.forward_head(self.forward_features(x))


def test_other_entry_points_use_the_sites_of_forward():
    model = calibrated(Staged(), x := images()).eval()
    for each in model, copy.deepcopy(model):
        assert_same(each.forward_head(each.forward_features(x)), model(x))


def test_timm_entry_points():
    model = calibrated(KINDS["vit"].build(), x := KINDS["vit"].example()[0]).eval()
    assert_same(model.forward_head(model.forward_features(x)), model(x))


def test_a_forward_that_was_patched_before_stays_patched():
    model = conv()
    model.forward = lambda x: -nn.Conv2d.forward(model, x)
    expected = model(x := images())
    assert 0 < relative_error(calibrated(model, x)(x), expected) < 0.03


def press_control_c(*_):
    signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize("where", ["stem.1", "norm", "head"])
def test_control_c_leaves_nothing_behind(model, where):
    expected = model(x := images())
    hook = model.get_submodule(where).register_forward_pre_hook(press_control_c)
    with pytest.raises(KeyboardInterrupt):
        model(x)
    hook.remove()
    assert mode_count() == 0
    assert_same(model(x), expected)


def test_control_c_during_prepare():
    model = Residual()
    hook = model.head.register_forward_pre_hook(press_control_c)
    with pytest.raises(KeyboardInterrupt):
        qatsync.prepare(model, images())
    hook.remove()
    assert mode_count() == 0
    assert model.training
    assert torch.is_grad_enabled()
    assert not any("forward" in vars(module) for module in model.modules())


def test_threads_share_a_model():
    barrier = threading.Barrier(4, timeout=60)

    def forward(m, x, wait=False):
        y = m.a(x) + x
        if wait:
            barrier.wait()
        return m.c(m.b(y) + y)

    model = calibrated(Net(forward, a=conv(), b=conv(), c=conv()), images()).eval()
    batches = [images() for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        outputs = list(pool.map(lambda x: model(x, True), batches))
    assert_same(outputs, [model(x) for x in batches])


def test_a_model_that_runs_its_parts_on_threads():
    def forward(m, x):
        with ThreadPoolExecutor(2) as pool:
            large, small = pool.submit(m.a, 100 * x), pool.submit(m.b, x / 100)
        return large.result(), small.result()

    model = calibrated(Net(forward, a=conv(), b=conv(bias=False)), x := images())
    assert sorted(sites(model)) == ["a:conv.in", "a:conv.out", "b:conv.in", "b:conv.out"]
    assert 0 < relative_error(model(x)[1], in_float(model, x)[1]) < 0.03


class Passing(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    "context", [lambda: torch.device("cpu"), Passing, lambda: FlopCounterMode(display=False)]
)
def test_other_modes_around_and_inside(context):
    def forward(m, x, inside=False):
        if not inside:
            return m.c(m.block(m.a(x) + x))
        with context():
            return m.c(m.block(m.a(x) + x))

    block = Net(lambda m, x: m.b(x) + x, b=conv())
    model = calibrated(Net(forward, a=conv(), block=block, c=conv()), x := images()).eval()
    expected = model(x)
    assert_same(model(x, True), expected)
    with context():
        assert_same(model(x), expected)
    assert mode_count() == 0


def test_a_default_device(model):
    expected = model(x := images())
    torch.set_default_device("cpu")
    try:
        assert_same(model(x), expected)
        assert sites(qatsync.prepare(Residual(), x)) == sites(model)
    finally:
        torch.set_default_device(None)


def test_one_prepared_model_inside_the_forward_of_another(model):
    outer = Net(lambda m, x: m.a(model(x)), a=nn.Linear(4, 4))
    inner_output = model(x := images())
    calibrated(outer, x)
    assert sites(outer) == ["a:linear.in"]
    assert_same(outer(x), outer.a(inner_output))


def test_replicas_use_their_own_weights(model):
    """As torch.nn.parallel.replicate makes them, which needs GPUs."""
    replicas = {module: module._replicate_for_data_parallel() for module in model.modules()}
    for module, replica in replicas.items():
        replica._modules.update({name: replicas[child] for name, child in module.named_children()})
        for name, parameter in module._parameters.items():
            setattr(replica, name, None if parameter is None else parameter.detach().clone())
    replicas[model.head].bias += 100
    x = images()
    torch.testing.assert_close(replicas[model](x), model(x) + 100)


def look(module, args, output=None):
    for tensor in args[0], args[0] if output is None else output:
        torch.cat([F.relu(tensor + tensor)[:1].flatten()]).mean()


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("hooked_first", [False, True])
def test_hooks_that_look_change_nothing(hooked_first, target):
    model, x = Residual().double(), images(dtype=torch.float64)
    plain = calibrated(copy.deepcopy(model), x, target=target).eval()
    if not hooked_first:
        calibrated(model, x, target=target)
    for module in model.modules():
        module.register_forward_pre_hook(look)
        module.register_forward_hook(look)
    if hooked_first:
        calibrated(model, x, target=target)
    assert qatsync.ranges(model) == qatsync.ranges(plain)
    torch.testing.assert_close(model.eval()(x), plain(x))


def test_a_hook_between_a_layer_and_its_norm_sees_and_may_change_the_output(model):
    seen, x = [], images()
    model.conv.register_forward_hook(lambda module, args, y: seen.append((args[0], y)) or y * 0)
    output = model(x)
    given, made = seen[0]
    assert type(made) is torch.Tensor
    assert relative_error(made, F.conv2d(given, model.conv.weight, padding=1)) < 0.02
    model.conv.weight.data.zero_()
    assert_same(model(x), output)


def test_backward_hooks_see_gradients(model):
    seen = []
    model.conv.register_full_backward_hook(lambda module, _, grads: seen.append(grads[0].shape))
    model(images()).sum().backward()
    assert seen == [(4, 8, 6, 6)]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_part_is_listed_as_float():
    model = nn.Sequential(conv(), scripted(nn.Sequential(conv(), nn.ReLU())), conv())
    calibrated(model, x := images())
    assert list(qatsync.summary(model).left_in_float) == ["1.0.weight"]
    assert 0 < relative_error(model(x), in_float(model, x)) < 0.05


def extractor():
    from torchvision.models.feature_extraction import create_feature_extractor

    return create_feature_extractor(Residual(), {"head": "logits"})


@pytest.mark.parametrize("copier", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize(
    "build",
    [
        lambda: torch.fx.symbolic_trace(Residual()),
        lambda: nn.Sequential(torch.fx.symbolic_trace(Residual())),
        extractor,
    ],
)
def test_copies_of_fx_graph_modules_stay_quantized(build, copier):
    model = calibrated(build(), x := images())
    twin = copier(copier(model))
    assert len(sites(twin)) == 5
    for training in False, True:
        assert_same(twin.train(training)(x), model.train(training)(x))
    qatsync.update_ranges(twin)
    assert (twin.qatsync_updates.min(), model.qatsync_updates.max()) == (2, 1)
    assert list(twin.state_dict()) == list(model.state_dict())


def test_a_part_that_was_compiled_before():
    part = torch.compile(nn.Sequential(conv(), nn.ReLU()), backend="aot_eager")
    model = qatsync.prepare(nn.Sequential(conv(), part).eval(), x := images())
    with torch.no_grad():
        compiled = model(x)
        with torch.compiler.set_stance("force_eager"):
            torch.testing.assert_close(compiled, model(x))
            assert 0 < relative_error(compiled, in_float(model, x)) < 0.05
