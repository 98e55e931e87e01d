"""If one of these fails, a private torch API changed: fix its wrapper in _torch_private.py."""

import datetime
import inspect
import sys

import pytest
import torch
from functorch.compile import aot_function, nop

from qatsync import _torch_private as private


def test_in_backward():
    seen = []
    x = torch.ones(1, requires_grad=True)
    x.register_hook(lambda _: seen.append(private.in_backward()))
    x.sum().backward()
    assert seen == [True]
    assert not private.in_backward()


def test_after_backward():
    x, seen = torch.ones(1, requires_grad=True), []
    x.register_hook(lambda _: private.after_backward(lambda: seen.append(x.grad.item())))
    (2 * x).sum().backward()
    assert seen == [2]


def test_tensor_versions():
    x = torch.zeros(1)
    with torch.inference_mode():
        frozen = torch.zeros(1)
    before = private.tensor_versions([x, frozen])
    x.add_(1)
    assert private.tensor_versions([x, frozen]) == [before[0] + 1, before[1]]


def test_gradient_hooks():
    x = 2 * torch.zeros(1, requires_grad=True)
    assert not (hooks := private.gradient_hooks(x))
    x.register_hook(print)
    x.mul_(2)
    assert hooks
    assert not private.gradient_hooks(x.detach())


def test_traced_writes():
    counts = []

    def forward(x):
        counts.append(private.traced_writes(y := 2 * x))
        y.data[:1] = 0
        counts.append(private.traced_writes(y))
        return y

    aot_function(forward, nop)(torch.ones(2))
    assert counts[-2] < counts[-1]
    assert private.traced_writes(torch.ones(2).neg_()) == 0


def test_base_of():
    x = torch.zeros(2, 2)
    assert private.base_of(x[0][1:]) is private.base_of(x) is x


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


def test_function_mode_stack():
    mode = torch.overrides.BaseTorchFunctionMode()
    private.push_mode(mode)
    assert (private.mode_count(), private.mode_at(0)) == (1, mode)
    assert private.pop_mode() is mode
    assert private.mode_count() == 0


def test_trees():
    tree = {"a": (1, [2])}
    assert private.tree_leaves(tree) == [1, 2]
    assert private.tree_map(str, tree) == {"a": ("1", ["2"])}


def test_subclass_of():
    class Marked(torch.Tensor):
        pass

    made = private.subclass_of(Marked, torch.empty(0), True)
    assert (type(made), made.requires_grad) == (Marked, True)


def test_batch_norm_base():
    nn = torch.nn
    assert issubclass(nn.BatchNorm3d, private.BatchNorm)
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm)
    assert not issubclass(nn.InstanceNorm2d, private.BatchNorm)


def test_hook_caller():
    module, callers = torch.nn.Identity(), []
    module.register_forward_pre_hook(lambda *_: callers.append(sys._getframe(1).f_code))
    module.register_forward_hook(lambda *_: callers.append(sys._getframe(1).f_code))
    module(0)
    assert callers == [private.HOOK_CALLER] * 2


@pytest.mark.parametrize(
    "kind", ["forward_hook", "forward_pre_hook", "full_backward_hook", "full_backward_pre_hook"]
)
def test_has_hooks(kind):
    module = torch.nn.Identity()
    with getattr(module, f"register_{kind}")(print):
        assert private.has_hooks(module)
    assert not private.has_hooks(module)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_recomputer(reentrant):
    runs = []

    def function(x):
        runs.append("function")
        frame = sys._getframe(1)
        while len(runs) == 1 and frame.f_code.co_filename == private.CHECKPOINT_FILE:
            if found := private.checkpoint_recomputer(frame):
                again = getattr(*found)
                setattr(*found, lambda *args: runs.append("replacement") or again(*args))  # noqa: B023
                break
            frame = frame.f_back
        return x.sin()

    x = torch.ones((), requires_grad=True)
    torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant).backward()
    assert runs == ["function", "replacement", "function"]


def test_what_a_mode_and_a_marked_function_see_under_the_compiler():
    notes = []

    @private.run_while_tracing
    def note(is_checkpoint):
        notes.append(is_checkpoint)

    class Note(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            note(func is private.TRACED_CHECKPOINT)
            return func(*args, **(kwargs or {}))

    @torch.compile(backend="eager", fullgraph=True)
    def function(x):
        with Note():
            return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False)

    function(torch.ones(1))
    assert True in notes
    notes.clear()
    function(torch.ones(1))
    assert not notes


def test_children_and_compiled_wrappers():
    model = torch.nn.Sequential(torch.nn.ReLU())
    assert (private.child_module(model, "0"), private.child_module(model, "1")) == (model[0], None)
    assert private.compiled_original(torch.compile(model, backend="eager")) is model
    assert private.compiled_original(model) is None


def test_tensor_version_follows_writes_through_a_view():
    x = torch.zeros(2)
    before = private.tensor_version(x)
    x[:1].add_(1)
    assert private.tensor_version(x) > before


def test_the_methods_behind_conversion_and_replication():
    module, calls = torch.nn.Linear(1, 1), []
    vars(module)[private.CONVERT_METHOD] = calls.append
    torch.nn.Sequential(module).double()
    assert module.weight.dtype == torch.float32
    assert private.convert_tensors(module, *calls).weight.dtype == torch.float64
    assert private.REPLICATE_METHOD in inspect.getsource(torch.nn.parallel.replicate)
    assert private.shallow_replica(module).in_features == 1


def test_without_dispatch():
    seen = []

    class Note(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    attend = torch.nn.functional.multi_head_attention_forward
    x, weights = torch.ones(1, 1, 2), (torch.ones(6, 2), None, None, None, False, 0.0)
    args = x, x, x, 2, 1, *weights, torch.ones(2, 2), None
    with Note():
        output = private.without_dispatch(attend)(*args)
    assert attend not in seen
    assert seen.count(torch.nn.functional.linear) == 2
    torch.testing.assert_close(output, attend(*args))


def test_assert_on_device():
    private.assert_on_device(torch.tensor(True), "never shown")
    with pytest.raises(RuntimeError, match="out of step"):
        private.assert_on_device(torch.tensor(False), "out of step")


def test_unlisted_gloo_group_and_its_timeout():
    dist, timeout = torch.distributed, datetime.timedelta(seconds=321)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        listed = dist.get_pg_count()
        group = private.unlisted_gloo_group(dist.group.WORLD, "test", 2 * timeout)
        assert private.group_timeout(dist.group.WORLD) == timeout
        assert private.group_timeout(group) == 2 * timeout
        gathered = [None]
        dist.all_gather_object(gathered, "mine", group)
        assert gathered == ["mine"]
        assert dist.get_pg_count() == listed
    finally:
        dist.destroy_process_group()


def test_only_sync_batch_norm_calls_its_check():
    seen = []
    for norm in (torch.nn.SyncBatchNorm(2), torch.nn.BatchNorm1d(2)):
        setattr(norm, private.SYNC_NORM_CHECK, lambda _, norm=norm: seen.append(type(norm)))
        norm(torch.randn(3, 2))
    assert seen == [torch.nn.SyncBatchNorm]


def test_a_dispatch_mode_can_be_set_aside():
    seen, x = [], torch.ones(1)

    class Noting(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Noting():
        with private.without_top_dispatch_mode():
            x.sin()
        x.cos()
    assert seen == [torch.ops.aten.cos.default]


def test_no_torch_function():
    with torch.device("meta"), private.no_torch_function():
        assert torch.ones(1).is_cpu


def test_register_tree():
    class Box(list):
        pass

    private.register_tree(Box, lambda box: (list(box), None), lambda items, _: Box(items))
    assert private.tree_leaves(Box([1, 2])) == [1, 2]


def test_join_shadows():
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        ddp, found = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1)), []
        for options in {}, {"enable": False}, {"throw_on_early_termination": True}:
            ddp.join(**options)
            found.append(private.join_shadows(ddp))
        assert found == [True, False, False]
    finally:
        dist.destroy_process_group()


def test_base_classes_of_norms():
    assert issubclass(torch.nn.InstanceNorm2d, private.InstanceNorm)
    assert issubclass(private.InstanceNorm, private.NormBase)
    assert issubclass(private.BatchNorm, private.NormBase)


def test_what_spectral_norm_and_rnns_keep():
    layer = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(2, 2))
    (norm,) = layer.parametrizations.weight
    assert isinstance(norm, private.SpectralNorm)
    assert tuple(dict(norm.named_buffers())) == private.SPECTRAL_VECTORS
    assert [len(vars(torch.nn.GRU(2, 2))[name]) for name in private.RNN_WEIGHT_LISTS] == [4, 4]


def test_assumed_conditions():
    class Branching(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.shape[0] % 5 == 0 else x

    shapes = ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(Branching(), (torch.zeros(3),), dynamic_shapes=shapes)
    size = program.graph.find_nodes(op="placeholder")[0].meta["val"].shape[0].node
    conditions = private.assumed_conditions(size)
    assert [all(c.subs(size.expr, n) for c in conditions) for n in (4, 5)] == [True, False]


def test_outside_functorch_a_captured_tensor_can_be_written():
    seen = torch.zeros(())

    def note(x):
        with private.outside_functorch():
            seen.copy_(torch.func.debug_unwrap(x).detach().max())
        return x.sum()

    torch.func.vmap(torch.func.grad(note))(torch.arange(6.0).view(3, 2))
    assert seen == 5


def test_in_dual_level():
    with torch.autograd.forward_ad.dual_level():
        assert private.in_dual_level()
    assert not private.in_dual_level()


def test_the_functions_that_are_being_traced():
    seen = []

    @private.run_while_tracing
    def look():
        seen.extend(code.co_name for code in private.traced_functions())

    def inner(x):
        look()
        return x + 1

    def outer(x):
        return inner(x)

    torch.compile(outer, backend="eager", fullgraph=True)(torch.ones(1))
    assert seen == ["inner", "outer"]


def test_what_cuda_graphs_ask_of_autograd():
    seen, x = [], torch.ones(1, requires_grad=True)
    assert not private.tensor_hooks(x)
    x.register_hook(lambda _: seen.append(private.backward_keeps_graph()))
    assert private.tensor_hooks(x)
    for keep in (True, False):
        x.sum().backward(retain_graph=keep)
    assert seen == [True, False]
    compiled = torch.compile(lambda x: x.sin(), backend="aot_eager")
    assert type(compiled(x).grad_fn).__name__ == private.COMPILED_BACKWARD
    assert torch.distributed.all_reduce.__module__ == private.COLLECTIVES_MODULE


def test_global_hooks_and_the_default_device():
    with torch.nn.modules.module.register_module_forward_pre_hook(print):
        assert private.has_global_hooks()
    assert not private.has_global_hooks()
    with torch.device("meta"):
        assert isinstance(private.mode_at(0), private.DefaultDeviceMode)


@pytest.mark.parametrize("reentrant", [False, True])
def test_may_be_checkpointed(reentrant):
    def function(x):
        seen.append(private.may_be_checkpointed())
        return x.sin()

    seen, x = [], torch.ones(1, requires_grad=True)
    torch.utils.checkpoint.checkpoint(function, x, use_reentrant=reentrant)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            function(x)
    assert seen == [True, False, False, False]


def test_lists_of_tensors():
    x = torch.zeros(1)
    private.copy_each([x], private.multiply_each([torch.ones(1)], 2))
    private.add_to_each([x], 1)
    assert (x.item(), private.versions_or_zeros([x, None])) == (3, [2, 0])


def test_an_autograd_function_from_outside():
    class Doubled(torch.autograd.Function):
        forward = backward = staticmethod(lambda ctx, x: 2 * x)

    y = private.bare_apply(Doubled)(torch.ones(1, requires_grad=True))
    assert (y.item(), private.backward_of(y.grad_fn)) == (2, Doubled.backward)
    assert private.backward_of(y) is None


def test_any_autocast():
    with torch.autocast("cpu"):
        assert private.is_any_autocast_enabled()
    assert not private.is_any_autocast_enabled()


def test_more_graphs():
    compiled = torch.compile(lambda x, name: x + len(name), backend="eager", fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=1, accumulated_recompile_limit=1):
        with private.more_graphs(2):
            assert [compiled(torch.zeros(()), name) for name in ("a", "bc")] == [1, 2]
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            compiled(torch.zeros(()), "def")


@pytest.mark.parametrize("nor_in_callees", [False, True])
def test_start_no_graph(nor_in_callees):
    def inner(x):
        return x + torch.compiler.is_compiling()

    def helper(x):
        return inner(x), torch.compiler.is_compiling()

    private.start_no_graph(helper.__code__, nor_in_callees)
    assert torch.compile(helper, backend="eager")(torch.zeros(())) == (not nor_in_callees, False)
    assert torch.compile(lambda x: helper(x), backend="eager")(torch.zeros(())) == (1, True)


def test_compiler_callback():
    def look():
        return private.compiler_callback()

    private.start_no_graph(look.__code__, False)
    assert look() is None
    assert torch.compile(look, backend="eager")() is not None


def test_runs_a_traced_graph():
    seen = []

    def backend(graph, _):
        with graph.graph.inserting_before(graph.graph.output_node()):
            graph.graph.call_function(look)
        graph.recompile()
        return graph

    def look():
        seen.append(private.runs_a_traced_graph(sys._getframe(1)))

    torch.compile(torch.nn.ReLU(), backend=backend)(torch.ones(1))
    backend(torch.fx.symbolic_trace(torch.nn.ReLU()), None)(torch.ones(1))
    assert seen == [True, False]
