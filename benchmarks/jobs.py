"""Several adapters on one model, each with its own clipping and AdamW: mixed, or in turns."""

import peft
import torch

import fsdpfix


def with_adapters(base, count):
    """All-linear LoRA of rank 16, `count` times."""
    names = [f"job{number}" for number in range(count)]
    configs = [peft.LoraConfig(r=16, target_modules="all-linear") for _ in names]
    model = peft.get_peft_model(base, configs[0], adapter_name=names[0])
    for name, config in zip(names[1:], configs[1:], strict=True):
        model.add_adapter(name, config)
    model.base_model.set_adapter(names)
    return model


class Jobs:
    """`ids` has a row for each adapter of the sharded `model`. A step returns their losses."""

    def __init__(self, model, ids):
        self.model, self.ids, self.names = model, ids, list(model.peft_config)
        self.params = {name: fsdpfix.adapter_parameters(model, name) for name in self.names}
        self.optimizers = {
            name: torch.optim.AdamW(params, lr=1e-4, fused=True)
            for name, params in self.params.items()
        }

    def update(self, name):
        fsdpfix.clip_grad_norm_(self.params[name], 1.0)
        self.optimizers[name].step()
        self.optimizers[name].zero_grad()

    def mixed(self):
        """The losses are those of all ranks."""
        batch = {"input_ids": self.ids, "labels": self.ids, "adapter_names": self.names}
        losses = fsdpfix.adapter_losses(self.model, batch | {"use_cache": False})
        sum(losses.values()).backward()
        for name in self.names:
            self.update(name)
        return torch.stack([losses[name].detach() for name in self.names])

    def in_turns(self):
        """The losses are this rank's."""
        losses = []
        for name, row in zip(self.names, self.ids.split(1), strict=True):
            self.model.set_adapter(name)
            losses.append(self.model(input_ids=row, labels=row, use_cache=False).loss)
            losses[-1].backward()
            self.update(name)
        return torch.stack(losses).detach()
