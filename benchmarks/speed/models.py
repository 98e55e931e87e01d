"""The models, with random weights, and a batch for each."""

import timm
import torch
import torchvision
import transformers
from torch import nn

CNNS = ("resnet50", "mobilenet_v2", "efficientnet_b0")
CLASSIFIERS = (*CNNS, "vit_b", "bert_base")
_VOCABULARY = 32000


class Bert(nn.Module):
    def __init__(self, depth):
        super().__init__()
        config = transformers.BertConfig(num_hidden_layers=depth)
        self.bert = transformers.BertForSequenceClassification(config)

    def forward(self, tokens):
        return self.bert(input_ids=tokens).logits


def _llama(depth):
    """Layers of Llama-3.2-1B, with bf16 parameters and a smaller vocabulary."""
    config = transformers.LlamaConfig(
        vocab_size=_VOCABULARY,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=depth,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
        use_cache=False,
    )
    return transformers.LlamaForCausalLM(config).bfloat16()


def logits(output):
    return output if isinstance(output, torch.Tensor) else output.logits.flatten(0, 1).float()


def build(name, batch, size, depth, device):
    """A model, a batch, and its labels. Llama gets 64 tokens for each of ``batch``."""
    labels = torch.randint(2, (batch,), device=device)
    with torch.device(device):
        if name == "llama":
            tokens = torch.randint(_VOCABULARY, (4, 16 * batch))
            return _llama(depth or 8), tokens, tokens.roll(-1, 1).flatten()
        if name == "bert_base":
            return Bert(depth or 12), torch.randint(30000, (batch, 128)), labels
        if name == "vit_b":
            model = timm.create_model("vit_base_patch16_224", img_size=size, depth=depth or 12)
        else:
            model = torchvision.models.get_model(name)
        x = torch.randn(batch, 3, size, size).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        for norm in norms(model):
            norm.momentum = 1.0
        model(x[:8])  # statistics that fit, so that a frozen model's values stay ordinary
        for norm in norms(model):
            norm.momentum = 0.1
    return model.to(memory_format=torch.channels_last), x, labels


def norms(model):
    return [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
