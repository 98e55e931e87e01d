"""If one of these fails, a private torch API changed: fix its wrapper in _torch_private.py."""

import torch

from qatsync import _torch_private as private


def test_in_backward():
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sum().backward()
    assert seen == [True]
    assert not private.in_backward()


def test_tensor_versions():
    x = torch.zeros(1)
    with torch.inference_mode():
        frozen = torch.zeros(1)
    before = private.tensor_versions([x, frozen])
    x.add_(1)
    assert private.tensor_versions([x, frozen]) == [before[0] + 1, before[1]]


def test_module_and_hook_tables():
    module = torch.nn.BatchNorm1d(1)
    module.child = torch.nn.ReLU()
    module.register_forward_pre_hook(print)
    module.register_forward_hook(repr)
    tables = private.module_tables(module)
    assert [next(iter(table)) for table in tables] == ["weight", "running_mean", "child"]
    assert all(vars(module)[n] is t for n, t in zip(private.MODULE_TABLES, tables, strict=True))
    assert [list(t.values()) for t in private.forward_hook_tables(module)] == [[print], [repr]]


def test_prefix_state_dict():
    child = torch.nn.BatchNorm1d(1)
    expected = torch.nn.ModuleDict({"a": child}).state_dict()
    state = private.prefix_state_dict(child.state_dict(), "a")
    assert list(state) == list(expected)
    assert state._metadata["a"] == expected._metadata["a"] == {"version": 2}


def test_modes_can_be_read_and_pushed_again():
    from torch.utils.flop_counter import FlopCounterMode

    with torch.device("meta"), FlopCounterMode(display=False):
        modes = private.active_modes()
    assert list(map(len, modes)) == [1, 1]
    with private.modes_pushed(*modes):
        assert private.active_modes() == modes
        assert torch.empty(1).is_meta
    assert private.active_modes() == ([], [])


def test_saved_tensors_hooks_stack():
    assert private.top_saved_tensors_hooks() is None
    private.push_saved_tensors_hooks(print, repr)
    assert private.top_saved_tensors_hooks() == (print, repr)
    private.pop_saved_tensors_hooks()
    assert private.top_saved_tensors_hooks() is None


def test_forward_grad_is_off_only_inside_a_function():
    seen = []

    def note(x):
        seen.append(private.forward_grad_enabled())
        return x + 1

    x = torch.ones(1, requires_grad=True)
    torch.utils.checkpoint.checkpoint(note, x, use_reentrant=True)
    with torch.no_grad():
        note(x)
    assert seen == [False, True]


def test_in_functorch_transform():
    assert not private.in_functorch_transform()
    assert torch.vmap(lambda x: x + private.in_functorch_transform())(torch.zeros(1)) == 1


def test_packing_ops():
    seen = []

    class Note(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append((func, len(args)))
            return func(*args, **(kwargs or {}))

    rnn = torch.nn.utils.rnn
    with Note():
        rnn.pad_packed_sequence(rnn.pack_padded_sequence(torch.ones(2, 1), [2]))
    assert (private.pack_padded_op, 3) in seen
    assert (private.pad_packed_op, 5) in seen
