"""The user's loop stays as it is, and gives what it gives in eager mode, bit for bit."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import qatsync
from tests.cuda_graphs.helpers import (
    compare,
    images,
    loss_of,
    prepared,
    recordings,
    replays,
    sgd,
    train,
)
from tests.models import Residual


@pytest.mark.parametrize("recipe", ["int8", "w4a4", "int4-weight-only"])
@pytest.mark.parametrize("frozen", [False, True])
def test_many_steps_and_all_their_kept_outputs_are_eager_ones(device, recipe, frozen):
    model = prepared(device, recipe=recipe)
    qatsync.freeze(model, ranges=False, batch_norm=frozen)
    steps = 100 if device == "cuda" else 8
    compare(model, lambda model: train(model, device, range(steps)))
    assert replays(model) == [steps - 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("set_to_none", [True, False])
def test_autocast_scaler_accumulation_and_clipping(device, dtype, set_to_none):
    def loop(model):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
        scaler, norms = torch.amp.GradScaler(device, 2.0**20, enabled=dtype == torch.float16), []
        for step in range(8):
            optimizer.zero_grad(set_to_none)
            for part in range(2):
                with torch.autocast(device, dtype):
                    loss = loss_of(model(images(2 * step + part, device)))
                scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).nan_to_num())
            scaler.step(optimizer)
            scaler.update()
        assert dtype == torch.bfloat16 or 2.0**12 < scaler.get_scale() < 2.0**20
        return norms

    model = prepared(device, Residual().to(memory_format=torch.channels_last))
    assert replays(compare(model, loop)) == [13]


def test_dropout_draws_anew_in_each_replay(device):
    model = prepared(device, nn.Sequential(Residual(), nn.Dropout(), nn.Linear(4, 4)))
    if device == "cpu":  # where the emulation draws from the CPU, as a real graph must not
        compare(model, lambda model: train(model, device), "the CPU's random numbers")
    else:
        assert replays(compare(model, lambda model: train(model, device, range(20)))) == [17]


@pytest.mark.parametrize(("max_graphs", "graphs"), [(1, 1), (2, 2), (4, 3)])
def test_three_forwards_before_one_backward(device, max_graphs, graphs):
    def loop(model):
        optimizer = sgd(model)
        for step in range(5):
            optimizer.zero_grad()
            a, b, c = (model(images(3 * step + part, device)) for part in range(3))
            loss_of(a * b - c).backward()
            optimizer.step()

    assert replays(compare(prepared(device), loop, max_graphs=max_graphs)) == [4] * graphs


def test_a_forward_whose_output_is_dropped_frees_its_graph(device):
    def loop(model):
        for step in range(6):
            model(images(step, device))
        return train(model, device)

    assert replays(compare(prepared(device), loop)) == [9]


def test_a_retained_graph_can_run_backward_again_after_other_steps(device):
    def loop(model):
        train(model, device)
        output = model(images(0, device))
        first = torch.autograd.grad(output.sum(), model.conv.weight, retain_graph=True)
        loss_of(model(images(1, device))).backward()
        loss_of(output).backward()
        with pytest.raises(RuntimeError, match="a second time"):
            output.sum().backward()
        return first

    assert replays(compare(prepared(device), loop)) == [4, 1]


def test_a_step_between_forward_and_backward_is_an_error_as_in_eager_mode(device):
    def loop(model):
        train(model, device)
        output = model(images(0, device))
        with torch.no_grad():
            model.norm.weight.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.sum().backward()
        model.zero_grad()

    assert replays(compare(prepared(device), loop)) == [4]


def test_inputs_get_gradients_and_outputs_can_be_written_to(device):
    def loop(model):
        inputs = [images(step, device).requires_grad_() for step in range(6)]
        for x in inputs:
            loss_of(model(x).mul_(2)).backward()
        return [x.grad for x in inputs]

    assert replays(compare(prepared(device), loop)) == [3]


def test_a_last_small_batch_and_evaluation_run_eagerly(device):
    def loop(model):
        optimizer, outputs = sgd(model), []
        for _ in range(4):
            outputs += train(model.train(), device, range(9), optimizer)
            outputs += train(model, device, [9], optimizer, size=3)
            outputs.append(model.eval()(images(0, device)))
            with torch.no_grad():
                outputs.append(model.train()(images(0, device)))
        return outputs

    assert replays(compare(prepared(device), loop)) == [33]


def test_only_so_many_shapes_are_captured(device):
    def loop(model):
        return [train(model, device, [step], size=2 + step % 3) for step in range(15)]

    assert replays(compare(prepared(device), loop, max_graphs=2)) == [2, 2]


def test_a_shape_that_is_long_gone_makes_way(device):
    def loop(model):
        sizes = [2] * 5 + [3] * 60
        return [model(torch.ones(size, 2, device=device)).detach() for size in sizes]

    model = prepared(device, nn.Linear(2, 2), example=torch.ones(1, 2, device=device))
    assert replays(compare(model, loop, max_graphs=1)) == [7]


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.main, self.extra = Residual(), nn.Linear(4, 4), nn.Linear(4, 4)
        self.idle = nn.Linear(4, 4)

    def forward(self, x, *, labels=None, scale=1.0):
        features = self.body(x)
        logits = self.main(features) * scale
        output = {"logits": logits, "again": logits, "best": logits.argmax(1), "count": len(x)}
        # The gradient of this is NaN, even from a zero.
        output["steep"] = (features * 0).sqrt()
        output["extra"] = self.extra(features)
        return output if labels is None else {**output, "loss": F.cross_entropy(logits, labels)}


def test_outputs_that_the_loss_leaves_out_give_no_gradients(device):
    def loop(model):
        optimizer, outputs = sgd(model), []
        for step in range(10):
            optimizer.zero_grad()
            output = model(images(step, device), labels=torch.arange(4, device=device).roll(step))
            assert output["again"] is output["logits"]
            assert not output["best"].requires_grad
            (output["loss"] + (loss_of(output["extra"]) if step in (5, 7) else 0)).backward()
            optimizer.step()
            outputs.append(output)
        assert model.extra.weight.grad is None
        return outputs

    assert replays(compare(prepared(device, Heads()), loop)) == [7]


def test_a_number_among_the_arguments_is_part_of_the_shape(device):
    def loop(model):
        x = images(0, device)
        return [model(x, scale=1.0 + step // 5)["logits"].detach() for step in range(10)]

    assert replays(compare(prepared(device, Heads()), loop)) == [2, 2]


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.GRU(36, 8, batch_first=True), nn.Linear(8, 8)
        self.tied = nn.Linear(8, 8)
        self.tied.weight = self.head.weight

    def forward(self, x):
        return self.tied(self.head(self.rnn(x.flatten(2))[0]))


def test_recurrent_and_tied_weights(device):
    def loop(model):
        model.rnn.flatten_parameters()
        return train(model, device)

    assert replays(compare(prepared(device, Recurrent()), loop)) == [3]


def test_a_language_model_that_returns_its_cache(device):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    batches = torch.randint(50, (7, 2, 8), device=device)
    model = transformers.LlamaForCausalLM(config)
    model = prepared(device, model, "int4-weight-only", {"input_ids": batches[0]})

    def loop(model):
        optimizer, outputs = sgd(model), []
        for tokens in batches:
            optimizer.zero_grad()
            outputs.append(model(input_ids=tokens, labels=tokens))
            outputs[-1].loss.backward()
            optimizer.step()
        return [(each.logits, each.past_key_values.layers[0].keys) for each in outputs]

    assert replays(compare(model, loop, tolerance=1e-5)) == [4]


@pytest.mark.cuda
@pytest.mark.parametrize("spare_outputs", [False, True])
def test_a_compiled_block(spare_outputs):
    def loop(model):
        (model.body if spare_outputs else model).stem.compile(backend="aot_eager")
        loss = (lambda output: loss_of(output["logits"])) if spare_outputs else loss_of
        return train(model, "cuda", range(8), loss=loss)

    model = (Heads() if spare_outputs else Residual()).double()
    model = prepared("cuda", model, example=images(0, "cuda").double())
    model.register_forward_pre_hook(lambda _, args: args[0].double())
    compare(model, loop, "the loss leaves out" if spare_outputs else None, tolerance=1e-6)
    assert replays(model) == ([] if spare_outputs else [5])


@pytest.mark.cuda
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_model(backend):
    def loop(model):
        optimizer = sgd(model)
        for step in range(8):
            optimizer.zero_grad()
            loss_of(model(images(step, "cuda").double())).backward()
            optimizer.step()
        return model.eval()(images(0, "cuda").double())

    model = prepared("cuda", Residual().double(), example=images(0, "cuda").double())
    compiled = compare(torch.compile(model, backend=backend, fullgraph=True), loop, tolerance=1e-6)
    assert [each.replays for each in compiled.forward.args[2].recordings()] == [5]


def test_turning_graphs_off_frees_them(device):
    model = qatsync.use_cuda_graphs(prepared(device))
    outputs = train(model, device)
    recording = weakref.ref(recordings(model)[0])
    qatsync.use_cuda_graphs(model, max_graphs=0)
    gc.collect()
    assert recording() is None
    assert torch.isfinite(outputs[-1]).all()


def test_without_a_gpu_nothing_changes(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    model = prepared("cpu")
    before = dict(vars(model))
    assert qatsync.use_cuda_graphs(model) is model
    assert vars(model).keys() == before.keys()


def test_bad_arguments(device):
    with pytest.raises(ValueError, match=r"call qatsync\.prepare"):
        qatsync.use_cuda_graphs(Residual())
    with pytest.raises(ValueError, match="max_graphs"):
        qatsync.use_cuda_graphs(prepared(device), max_graphs=-1)
    with pytest.warns(UserWarning, match="Compile the prepared model itself"):
        qatsync.use_cuda_graphs(torch.compile(nn.Sequential(prepared(device)), backend="eager"))
