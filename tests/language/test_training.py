"""TRL's SFTTrainer, save_pretrained and distillation."""

import copy

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from trl import SFTConfig, SFTTrainer

import qatsync
from qatsync import Activations, Recipe, Weights
from qatsync.algorithms import distillation
from tests.language.helpers import EXAMPLE, IDS, byte_level_tokenizer, error, logits, prepared, tiny

pytestmark = pytest.mark.filterwarnings("error:qatsync")
STEPS = 3


def sft_trainer(model, folder, lora=None, **settings):
    defaults = {"max_steps": STEPS, "optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0.0}
    defaults |= {"lr_scheduler_type": "constant", "use_cpu": True, "bf16": False}
    defaults |= {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
    return SFTTrainer(
        model,
        SFTConfig(folder, **defaults | settings),
        train_dataset=Dataset.from_dict({"input_ids": IDS.tolist()}),
        processing_class=byte_level_tokenizer(),
        peft_config=lora,
    )


def plain_loop(model):
    optimizer, losses = torch.optim.SGD(model.train().parameters(), 0.1), []
    for _ in range(STEPS):
        losses.append(model(input_ids=IDS, labels=IDS).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).mean().item()


@pytest.mark.parametrize(
    ("recipe", "target", "tied"),
    [
        ("int4-weight-only", "onnxruntime", False),
        (Recipe(Weights(2, "group"), None, overrides={"model": None}), "onnxruntime", True),
        (Recipe(Weights(), Activations(4), overrides={"model": None}), "onnxruntime", False),
        ("w4a16", "llama.cpp", True),
    ],
)
def test_the_fused_loss_trains_the_rounded_head(recipe, target, tied, tmp_path):
    model, twin = (prepared(recipe, target, tie_word_embeddings=tied) for _ in range(2))
    summary = qatsync.summary(model)
    loss = sft_trainer(model, tmp_path).train().training_loss
    assert loss == pytest.approx(plain_loop(twin), rel=1e-5)
    assert loss != pytest.approx(plain_loop(tiny(tie_word_embeddings=tied)), rel=1e-4)
    assert error(model.lm_head.weight, twin.lm_head.weight) < 1e-5
    assert qatsync.summary(model) == summary
    assert model.get_output_embeddings() is model.lm_head


def test_the_trainers_own_lora_saves_checkpoints_and_merges_exactly(tmp_path):
    model, lora = prepared("w4a16", "llama.cpp"), peft.LoraConfig(task_type="CAUSAL_LM")
    before = logits(model)
    trainer = sft_trainer(model, tmp_path, lora, save_strategy="steps", learning_rate=1.0)
    trainer.train()
    trained = logits(trainer.model)
    assert error(trained, before) > 0.01
    assert torch.equal(logits(trainer.model.merge_and_unload()), trained)
    again = peft.PeftModel.from_pretrained(
        prepared("w4a16", "llama.cpp"), tmp_path / "checkpoint-3"
    )
    assert torch.equal(logits(again), trained)


def test_save_pretrained_warns_unless_it_is_for_a_checkpoint(tmp_path):
    model = prepared("w4a16", "vllm")
    sft_trainer(model, tmp_path, max_steps=1, save_strategy="steps").train()
    assert (tmp_path / "checkpoint-1/model.safetensors").exists()
    with pytest.warns(UserWarning, match=r"unrounded weights.*qatsync\.export") as caught:
        copy.deepcopy(model).save_pretrained(tmp_path / "by hand")
    assert caught[0].filename == __file__
    with qatsync.disabled(model):
        model.save_pretrained(tmp_path / "on purpose")
        saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "on purpose")
        assert torch.equal(logits(saved), logits(model))
    qatsync.unprepare(model).save_pretrained(tmp_path / "unprepared")


def test_a_mixture_of_experts_resumes_with_its_trained_experts(tmp_path):
    model, resumed = (prepared("w4a16", "vllm", "mixtral", num_local_experts=4) for _ in range(2))
    sft_trainer(model, tmp_path, save_strategy="steps", save_steps=2).train()
    sft_trainer(resumed, tmp_path).train(str(tmp_path / "checkpoint-2"))
    assert error(logits(resumed), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("recipe", "tuned", "message"),
    [
        ("w4a16", False, "only the adapter"),
        ("w4a16", True, "nothing of what tune changed"),
        ("int8", False, "none of this model's ranges"),
    ],
)
def test_saving_an_adapter_says_what_it_lacks(recipe, tuned, message, tmp_path):
    model = prepared(recipe, "onnxruntime")
    if tuned:
        qatsync.tune(model, [{"input_ids": IDS}] * 2, size_budget=0, progress=False)
    model = peft.get_peft_model(model, peft.LoraConfig())
    model.state_dict()
    with pytest.warns(UserWarning, match=message):
        model.save_pretrained(tmp_path)


def test_an_example_with_hidden_states_leaves_no_hooks_behind():
    example = {"input_ids": IDS, "output_hidden_states": True}
    model = qatsync.prepare(tiny(), example, "w4a16")
    with qatsync.disabled(model):
        torch.testing.assert_close(model(**example).hidden_states, tiny()(**example).hidden_states)


@pytest.mark.parametrize("size", [7, 45, 130, 10**6])
@pytest.mark.parametrize("dim", [-1, 1])
def test_distilling_in_parts_is_the_kl_divergence(size, dim, monkeypatch):
    monkeypatch.setattr(distillation, "_PART_ON_CPU", size)
    student, teacher = torch.randn(2, 3, 6, 20, dtype=torch.float64)[:, :, :-1]
    mask = torch.rand(3, 5) > 0.3
    student[~mask] = torch.nan
    student.requires_grad_()
    pair = [F.log_softmax(each[mask] / 2, -1) for each in (student, teacher)]
    expected = 4 * F.kl_div(*pair, reduction="batchmean", log_target=True)
    pair = [each.movedim(-1, dim) for each in (student, teacher)]
    found = qatsync.distillation_loss(*pair, 2.0, dim=dim, mask=mask.long())
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(3 * y, student) for y in (found, expected)))
    assert qatsync.distillation_loss(*pair, dim=dim, mask=mask & False) == 0
    with pytest.raises(ValueError, match=r"need \(3, 5\)"):
        qatsync.distillation_loss(*pair, dim=dim, mask=mask[:, 1:])


class LargestFloat32(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if getattr(result, "dtype", None) == torch.float32:
            self.size = max(self.size, result.numel())
        return result


def test_distilling_makes_no_whole_float32_logits():
    student, teacher = torch.randn(2, 2, 64, 30_000, dtype=torch.bfloat16)
    with LargestFloat32() as largest:
        qatsync.distillation_loss(student.requires_grad_()[:, :-1], teacher[:, :-1]).backward()
    assert 0 < largest.size < student.numel() / 3


@pytest.mark.filterwarnings("error:qatsync")
def test_a_loaded_model_keeps_its_sites_when_its_mode_changes(tmp_path):
    """With use_kernels, transformers sets the forward of each activation at every train()."""
    tiny().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
    qatsync.prepare(model, EXAMPLE, "int8", target="executorch")
    with qatsync.calibrate(model):
        model(**EXAMPLE)
    before = logits(model)
    assert torch.equal(logits(model.train()), before)
    assert qatsync.unprepare(model).use_kernels


def test_a_prepare_that_fails_leaves_hub_kernels_on(tmp_path):
    tiny().save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, use_kernels=True)
    with pytest.raises(ValueError, match="nothing to quantize"):
        qatsync.prepare(model, EXAMPLE, qatsync.Recipe(overrides={"*": None}))
    assert model.use_kernels
