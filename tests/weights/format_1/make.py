"""What wrote these folders, on two ranks, with commit 261eb3b of fsdpfix on torch 2.0 and 2.6.

"policy" has `bias="all"`, which that commit saved under other names.
The weights come from arithmetic, so that every version of torch builds the same model.
"""

import peft
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.norm = nn.Linear(4, 6), nn.Linear(6, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def fill(tensor, phase):
    return tensor.copy_((torch.arange(tensor.numel()) * 0.7 + phase).sin().view_as(tensor) / 2)


@torch.no_grad()
def build(bias="none"):
    model = nn.Sequential(Block(), Block())
    for phase, param in enumerate(model.parameters()):
        fill(param, phase)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up"], bias=bias))
    for phase, param in enumerate(p for name, p in model.named_parameters() if "lora_" in name):
        fill(param, phase)
    return model


def optimizer_of(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 0.05, eps=1e-3)


def train(model, optimizer, steps, device="cpu"):
    """Every rank takes the same rows. Return the output that follows."""
    for step in steps:
        model(fill(torch.empty(5, 4), step).to(device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        output = model.eval()(fill(torch.empty(3, 4), 9).to(device)).cpu()
    model.train()
    return output


def write(fsdpfix, model, name):
    train(model, optimizer := optimizer_of(model), [0, 1])
    fsdpfix.save_checkpoint(model, optimizer, name, extra={"step": 2})
    fsdpfix.save_adapter(model, name)
