"""What forward writes into attributes and buffers reaches the original."""

import types

import pytest
import torch
from torch import nn

import qatsync
from tests.parallel.data_parallel.helpers import (
    Net,
    as_unwrapped,
    close,
    pair,
    same,
    same_state,
    warns_once,
)

CPUS = ["cpu", "cpu"]


class Costly(nn.Linear):
    def forward(self, x):
        out = super().forward(x)
        self.cost = out.square().sum(1)
        return out


@pytest.mark.parametrize("count", [2, 4])
def test_case_3_a_per_sample_attribute(devices, count):
    model = nn.Sequential(nn.Linear(3, 3), nn.Sequential(nn.ModuleList([Costly(3, 2)])[0]))
    wrapper, reference = pair(model, (devices * 2)[:count])
    for rows in (2, 3, 7, 7, 1, 4):
        x = torch.randn(rows, 3)
        wrapper(x), reference(x)
        close(model[1][0].cost, reference[1][0].cost)
        for each in (model, reference):
            cost = each[1][0].cost
            (cost * torch.arange(rows, device=cost.device)).sum().backward()
        same_state(model, reference)


def in_containers(self, x):
    self.log.append(x.sum(1))
    self.table["last"] = x.t()
    self.fresh.clear()
    self.fresh.extend([x, x * 2])
    self.names.extend(f"{row[0]:.3f}" for row in x)
    self.rows, self.state = len(x), "ran"
    self.all = x if self.all is None else torch.cat([self.all, x])
    return x


def test_containers_keep_their_identity_and_order(devices):
    model = Net(in_containers, log=[], table={"kept": 1}, fresh=[], names=[], all=None)
    wrapper, reference = pair(model, devices)
    log = model.log
    for rows in (4, 4, 5, 2, 6):
        as_unwrapped(wrapper, reference, torch.randn(rows, 3))
        for name in ("log", "table", "fresh", "names", "rows", "state", "all"):
            same(getattr(model, name), getattr(reference, name))
    assert model.log is log


def test_a_list_that_several_modules_share(devices):
    def child(self, x):
        self.costs.append(x.sum(1))
        return x * 2

    def parent(self, x):
        self.costs.clear()
        return self.b(self.a(x)).sum(1) + sum(self.costs)

    costs = []
    model = Net(parent, costs=costs, a=Net(child, costs=costs), b=Net(child, costs=costs))
    wrapper, reference = pair(model, devices)
    for rows in (3, 4, 5, 5):
        as_unwrapped(wrapper, reference, torch.randn(rows, 3))
        same(costs, reference.costs)


def test_recurrent_state_goes_back_to_its_rows(devices):
    def forward(self, x):
        out, self.hidden = self.lstm(x, self.hidden)
        return out

    model = Net(forward, lstm=nn.LSTM(3, 4, 2, batch_first=True), hidden=None)
    wrapper, reference = pair(model, devices)
    for _ in range(3):
        as_unwrapped(wrapper, reference, torch.randn(4, 5, 3))
        same(model.hidden, reference.hidden)
        for each in (model, reference):
            each.hidden = tuple(state.detach() for state in each.hidden)


def test_an_attribute_with_a_graph_gets_its_gradient(devices):
    model = Net(lambda self, x: x * self.context)
    source = torch.ones(2, requires_grad=True, device=devices[0])
    model.context = source * 3
    qatsync.DataParallel(model, devices)(torch.ones(5, 2)).sum().backward()
    assert source.grad.tolist() == [15, 15]


def statistics(self, x):
    self.total += x.sum(0)
    self.count = self.count + len(x)
    self.average.data.mul_(0.9).add_(x.mean(0), alpha=0.1)
    self.low.copy_(torch.minimum(self.low, x.amin(0)))
    self.high = torch.maximum(self.high, x.amax(0))
    self.calls += 1
    self.rows += len(x)
    self.loss = x.sum()
    self.last = x
    return x


def test_merge_rules(devices):
    buffers = {name: torch.ones(3) for name in ("total", "average", "low", "high", "last")}
    buffers |= {"count": torch.tensor(5), "calls": torch.tensor(0), "idle": torch.rand(50)}
    rules = {"*.total": "sum", "*count": "sum", "0.average": "mean", "*.low": "min", "*.last": 0}
    rules |= {
        "*.high": "max",
        "*.calls": "first",
        "*.rows": "sum",
        "*.loss": "sum",
        "*.idle": "mean",
    }
    model = nn.Sequential(Net(statistics, buffers, rows=10))
    wrapper, reference = pair(model, devices, merge=rules)
    total = model[0].total
    for rows in (3, 4, 4, 7):
        as_unwrapped(wrapper, reference, torch.randn(rows, 3))
        close([model[0].rows, model[0].loss], [reference[0].rows, reference[0].loss])
    assert model[0].total is total
    assert model[0].idle.cpu().equal(reference[0].idle)


def test_sums_inside_containers(devices):
    def forward(self, x):
        self.log["rows"] += len(x)
        self.log["last"] = x.sum().item()
        self.counts[1] += int((x > 0).sum())
        return x

    model = Net(forward, log={"rows": 10, "last": 5.0}, counts=[3, 4])
    wrapper, reference = pair(model, devices, merge={"log": "sum", "counts": "sum"})
    for rows in (3, 4, 4):
        as_unwrapped(wrapper, reference, torch.randn(rows, 3))
        close([model.log, model.counts], [reference.log, reference.counts])


def test_declared_tensors_are_lent_and_always_merged_in_place(devices):
    def forward(self, x):
        start = self.total.clone()
        # Through .data, so that no version moves.
        self.peak.data.copy_(torch.maximum(self.peak, x.max()))
        self.total.data.add_(x.sum())
        return x + start

    model = Net(forward, _merge_rules={"peak": "max", "total": "sum"})
    peak = model.peak = torch.tensor(-torch.inf, device=devices[0])
    total = model.total = torch.tensor(10.0, device=devices[0])
    wrapper = qatsync.DataParallel(model, devices, merge={"*": "mean"})
    assert wrapper(torch.tensor([1.0, 2.0, 9.0])).tolist() == [11, 12, 19]
    assert (peak.item(), total.item()) == (9, 22)
    peak.data.fill_(-torch.inf)
    assert wrapper(torch.tensor([1.0, 2.0, 3.0])).tolist() == [23, 24, 25]
    assert (model.peak is peak, peak.item(), total.item()) == (True, 3, 28)


def assign(self, x):
    self.seen = self.seen + x.sum()


WRITES = {
    "in place": lambda self, x: self.seen.add_(x.sum()),
    "through data": lambda self, x: self.seen.data.add_(x.sum()),
    "data replaced": lambda self, x: setattr(self.seen, "data", self.seen + x.sum()),
    "assigned": assign,
}


@pytest.mark.parametrize("is_buffer", [True, False])
@pytest.mark.parametrize("name", WRITES)
def test_with_no_rule_the_first_replica_wins_with_one_warning(devices, name, is_buffer):
    def forward(self, x):
        start = self.seen.clone()
        WRITES[name](self, x)
        return x * 0 + start

    seen = {"seen": torch.tensor(0.0, device=devices[0])}
    model = nn.Sequential(Net(forward, seen) if is_buffer else Net(forward, **seen))
    wrapper = qatsync.DataParallel(model, devices)
    with warns_once("0.seen"):
        for call in range(4):
            assert wrapper(torch.tensor([1.0, 2.0, 40.0])).tolist() == [3 * call] * 3
    assert model[0].seen.item() == 12


class Scaler:
    def __init__(self, factor):
        self.factor = factor


def test_a_helper_object_is_kept_if_the_replicas_agree_on_it():
    model = Net(lambda self, x: setattr(self, "scaler", Scaler(x.max().item())) or x)
    wrapper = qatsync.DataParallel(model, CPUS)
    wrapper(torch.tensor([1.0, 3, 3]))
    assert model.scaler.factor == 3
    with warns_once("scaler"):
        wrapper(torch.tensor([1.0, 3, 4]))


def test_a_row_counter_is_not_silently_halved():
    def forward(self, x):
        self.rows += len(x)
        return x

    wrapper = qatsync.DataParallel(Net(forward, rows=7), CPUS)
    with warns_once("rows"):
        wrapper(torch.ones(4, 3))


def test_a_replaced_buffer_keeps_its_old_value_for_backward(devices):
    def forward(self, x):
        out = self.linear(x) * self.scale
        self.scale = self.scale * 2
        return out

    model = Net(forward, {"scale": torch.ones(3)}, linear=nn.Linear(3, 3))
    wrapper, reference = pair(model, devices, merge={"scale": "first"})
    x = torch.randn(5, 3)
    for each in (wrapper, reference):
        sum(each(x).sin().sum() for _ in range(3)).backward()
    same_state(model, reference)


def test_parameters_written_in_forward(devices):
    def clamp(self, x):
        self.linear.weight.data.clamp_(-0.1, 0.1)
        return self.linear(x)

    as_unwrapped(*pair(Net(clamp, linear=nn.Linear(3, 3)), devices), torch.randn(5, 3))

    def initialize(self, x):
        self.linear.bias.data.copy_(x.mean(0))
        return self.linear(x)

    wrapper, _ = pair(Net(initialize, linear=nn.Linear(3, 3)), devices)
    with warns_once("parameter linear.bias"):
        wrapper(torch.randn(5, 3))


def test_a_write_into_a_shared_object_is_reported():
    model = Net(lambda self, x: setattr(self.notes, "x", x) or x, notes=types.SimpleNamespace())
    with warns_once("notes"):
        qatsync.DataParallel(model, CPUS)(torch.ones(3))


FEATURES = {}


class Recorder:
    def record(self, module, args, output):
        self.output = output


def into(store):
    return lambda module, args, output: store.update(output=output)


@pytest.mark.parametrize(
    ("hook", "name"),
    [
        (lambda module, args, output: FEATURES.update(output=output), "FEATURES"),
        (into({}), "store"),
        (Recorder().record, "self"),
    ],
)
def test_a_hook_that_keeps_one_chunk_is_reported(hook, name):
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].register_forward_hook(hook)
    with warns_once(f"{name} of a hook on 0"):
        qatsync.DataParallel(model, CPUS)(torch.randn(3, 2))


def test_what_a_hook_keeps_in_the_model_is_merged(devices):
    model = Net(lambda self, x: self.a(x), a=nn.Linear(2, 2), features={})
    model.a.register_forward_hook(into(model.features))
    model.a.register_forward_hook(lambda module, args, output: setattr(module, "last", output))
    wrapper = qatsync.DataParallel(model.to(devices[0]), devices)
    for rows in (3, 6, 2):
        output = wrapper(torch.randn(rows, 2))
        close([model.features["output"], model.a.last], [output, output])


def test_instance_norm_statistics(devices):
    wrapper, reference = pair(nn.InstanceNorm1d(3, track_running_stats=True), devices)
    for rows in (3, 4):
        as_unwrapped(wrapper, reference, torch.randn(rows, 3, 5))


ARGUMENT_WRITES = {
    "tensor": (lambda: torch.zeros(4), lambda store, x: store.copy_(x)),
    "dict": (dict, lambda store, x: store.update(keys=x + 1)),
    "list": (list, lambda store, x: store.append(x + 1)),
    "object": (lambda: Scaler(None), lambda store, x: setattr(store, "factor", x + 1)),
}


@pytest.mark.parametrize("name", ARGUMENT_WRITES)
def test_a_write_to_an_argument_is_not_lost_in_silence(name):
    make, write = ARGUMENT_WRITES[name]
    wrapper = qatsync.DataParallel(Net(lambda self, x, store: (write(store, x), x)[1]), ["cpu"] * 2)
    with warns_once("changes its argument store"):
        for _ in range(2):
            wrapper(torch.randn(4), store=make())


def test_a_changed_argument_that_is_returned_needs_no_warning():
    def forward(self, batch):
        batch["twice"] = 2 * batch["x"]
        return batch

    x = torch.randn(4)
    close(qatsync.DataParallel(Net(forward), ["cpu", "cpu"])({"x": x})["twice"], 2 * x)


def test_a_tensor_that_counts_rows_gets_a_warning_though_the_replicas_agree():
    def forward(self, x):
        self.rows, self.calls = self.rows + len(x), self.calls + 1
        return x

    model = Net(forward, rows=torch.tensor(0), calls=torch.tensor(0))
    wrapper = qatsync.DataParallel(model, ["cpu", "cpu"])
    with warns_once("forward sets rows"):
        for _ in range(2):
            wrapper(torch.randn(4))
    assert model.calls == 2
