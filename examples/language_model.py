"""A Hugging Face model, fine-tuned with LoRA in 4 bits, and shipped to vLLM and to llama.cpp.

    python examples/language_model.py my_text.txt

The two runtimes have different grids, so the model is trained once for each.
"""

import argparse
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import qatsync

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("text", type=Path, help="each paragraph is one sample")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=100)
parser.add_argument("--output", type=Path, default=Path("runs/language"))
args = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(args.model)
example = dict(tokenizer("An example", return_tensors="pt"))
paragraphs = args.text.read_text(encoding="utf-8-sig").split("\n\n")
data = Dataset.from_dict({"text": [text for text in paragraphs if text.strip()]})

for target, name in ("vllm", "model-w4a16"), ("llama.cpp", "model-q4_0.gguf"):
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype="float32")
    qatsync.prepare(model, example, "w4a16", target=target)
    print(qatsync.summary(model))

    settings = SFTConfig(
        args.output,
        max_steps=args.steps,
        learning_rate=3e-4,
        per_device_train_batch_size=4,
        max_length=256,
        bf16=False,
        save_strategy="no",
    )
    lora = LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")
    trainer = SFTTrainer(
        model, settings, train_dataset=data, processing_class=tokenizer, peft_config=lora
    )
    trainer.train()
    if trainer.is_world_process_zero():
        print(qatsync.export(trainer.model, example, args.output / name, tokenizer=tokenizer))
