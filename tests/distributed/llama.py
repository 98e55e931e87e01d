"""A tiny Llama, and what the frameworks' tests compare with: a plain loop in one process."""

import os

import torch
import torch.distributed as dist

import qatsync
from tests.distributed.helpers import codes_of, share

STEPS, RATE = 3, 0.05
TOKENS = torch.randint(32, (8, 6), generator=torch.Generator().manual_seed(0))


def float_llama(dtype=torch.float64):
    import transformers  # here, since it takes seconds in every process that imports a test

    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        vocab_size=32, num_attention_heads=2, use_cache=False, **sizes
    )
    return transformers.LlamaForCausalLM(config).to(dtype)


def calibrated(model, recipe):
    qatsync.prepare(model, {"input_ids": TOKENS[:1]}, recipe)
    with qatsync.calibrate(model):
        model(input_ids=share(TOKENS))
    return model


def batch(device="cpu"):
    return dict.fromkeys(("input_ids", "labels"), share(TOKENS).to(device))


def outcome(model):
    """The ranges, and the scales of the weights. A code may fall either way at a tie."""
    (root,) = (module for module in model.modules() if "_qatsync" in vars(module))
    tables = {name: getattr(root, f"qatsync_{name}").cpu() for name in ("ranges", "updates")}
    return tables | {name: scales for name, (_, scales) in codes_of(root).items()}


def one_process(recipe, dtype=torch.float64, device="cpu"):
    model = calibrated(float_llama(dtype), recipe).to(device).train()
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(**batch(device)).loss.backward()
        optimizer.step()
    return outcome(model)


def as_if_launched(device):
    """The frameworks read these, and then find the process group already started."""
    local = torch.cuda.current_device() if device == "cuda" else dist.get_rank()
    names = {"RANK": dist.get_rank(), "WORLD_SIZE": dist.get_world_size(), "LOCAL_RANK": local}
    os.environ.update({name: str(value) for name, value in names.items()}, HF_HUB_OFFLINE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    os.environ["LOCAL_WORLD_SIZE"] = str(dist.get_world_size())


def in_trainer(make_model, device, folder, **settings):
    """The arguments come first, as DeepSpeed's settings decide how a model is built."""
    import transformers

    arguments = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=len(TOKENS) // dist.get_world_size(),
        max_steps=STEPS,
        optim="sgd",
        learning_rate=RATE,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        use_cpu=device == "cpu",
        ddp_backend=dist.get_backend(),
        disable_tqdm=True,
        **{"save_strategy": "no", **settings},
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    trainer = transformers.Trainer(make_model(), arguments, train_dataset=rows)
    trainer.train()
    return trainer
