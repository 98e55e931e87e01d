"""Quantization-aware training of a small BERT in the Hugging Face Trainer.

torchrun --standalone --nproc-per-node 2 examples/with_trainer.py
"""

import torch
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

import qatsync

on_gpu = torch.cuda.is_available()
arguments = TrainingArguments(
    per_device_train_batch_size=16,
    num_train_epochs=1,
    learning_rate=1e-2,
    use_cpu=not on_gpu,
    ddp_backend="nccl" if on_gpu else "gloo",
    save_strategy="no",
)

torch.manual_seed(0)
tokens = torch.randint(1, 9, (512, 6))
labels = (tokens[:, 0] > 4).long()
config = BertConfig(
    vocab_size=9, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
)
model = BertForSequenceClassification(config)

qatsync.prepare(model, {"input_ids": tokens[:2]})
with qatsync.calibrate(model):
    model(input_ids=tokens[arguments.process_index :: arguments.world_size])

rows = [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]
trainer = Trainer(model, arguments, train_dataset=rows)
trainer.train()

accuracy = (model.cpu().eval()(input_ids=tokens).logits.argmax(1) == labels).float().mean().item()
trainer.accelerator.print(f"quantized accuracy: {accuracy:.0%}")
trainer.accelerator.end_training()
