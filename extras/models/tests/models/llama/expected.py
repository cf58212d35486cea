"""Writes expected.safetensors: the logits that Transformers gives in f32 for the models of configs.json.

The weights and the text are those of tiny.rs. Run it in this folder, with torch, transformers and safetensors.
"""

import json

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

TEXT = [(7 * i * i + 3) % 80 for i in range(20)]


def hashed(name, index):
    state = 0x811C9DC5
    for byte in f"{index} {name}".encode():
        state = (state ^ byte) * 0x01000193 % 2**32
    return state >> 28


def tensor(name, shape):
    codes = torch.tensor([hashed(name, i) - 8.0 for i in range(shape.numel())])
    if len(shape) == 1:
        return codes / 16 if name.endswith("bias") else 1 + codes / 32
    scales = torch.tensor([(1 + hashed("scale " + name, i) % 2) / 64 for i in range(shape.numel() // 32)])
    return (codes.view(-1, 32) * scales[:, None]).view(shape)


def parameter(name, shape):
    """In memory, one tensor has all the experts, and the gate beside the up projection."""
    if ".experts." not in name:
        return tensor(name, shape)
    prefix, kind = name.rsplit(".", 1)
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    each = torch.Size([shape[1] // len(parts), shape[2]])
    experts = [[tensor(f"{prefix}.{expert}.{part}.weight", each) for part in parts] for expert in range(shape[0])]
    return torch.stack([torch.cat(expert) for expert in experts])


with open("configs.json") as file:
    configs = json.load(file)
common = configs.pop("common")
logits = {}
with torch.no_grad():
    for architecture, own in configs.items():
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **common | own)).eval()
        for name, weights in model.named_parameters():
            weights.copy_(parameter(name, weights.shape))
        logits[architecture] = model(torch.tensor([TEXT])).logits[0]
save_file(logits, "expected.safetensors")
