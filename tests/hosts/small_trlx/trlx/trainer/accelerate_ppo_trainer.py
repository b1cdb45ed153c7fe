"""A small PPO trainer that reaches into its prepared model where trlx's does.

trlx is not on PyPI, so this stands under its import path. It is not trlx's code.
"""

import copy

import peft
import torch
from accelerate import Accelerator
from torch import nn


class Policy(nn.Module):
    def __init__(self, base, num_layers_unfrozen, peft_config):
        super().__init__()
        self.peft_type = peft_config and peft_config.peft_type
        self.num_layers_unfrozen = num_layers_unfrozen
        self.frozen_head = None
        if peft_config:
            base = peft.get_peft_model(base, peft_config)
        else:
            self.frozen_head = copy.deepcopy(base).requires_grad_(False)
            if num_layers_unfrozen < 0:  # trlx slices the blocks with this, and loses the first
                del self.frozen_head.model.layers[0]
        self.base_model = base
        self.v_head = nn.Linear(base.config.hidden_size, 1)

    def forward(self, tokens):
        output = self.base_model(tokens, output_hidden_states=True, use_cache=False)
        return output.logits, self.v_head(output.hidden_states[-1]).squeeze(-1)

    def forward_hydra(self, tokens):
        if not self.peft_type:
            return self.frozen_head(tokens, use_cache=False).logits, None
        with self.base_model.disable_adapter():
            return self(tokens)


def log_probs(logits, tokens):
    return logits[:, :-1].log_softmax(-1).gather(-1, tokens[:, 1:, None]).squeeze(-1)


class AcceleratePPOTrainer:
    def __init__(self, config):
        self.config, self.accelerator = config, Accelerator(cpu=True)
        self.model = self.get_arch(config)
        self.opt = torch.optim.SGD(self.model.parameters(), lr=0.3)
        self.model, self.opt = self.accelerator.prepare(self.model, self.opt)
        if not hasattr(self.model, "frozen_head") and not self.model.peft_type:
            self.ref_model = self.get_arch(config).eval()

    def get_arch(self, config):
        return Policy(config["base"](), config["num_layers_unfrozen"], config["peft_config"])

    @torch.no_grad()
    def make_experience(self, tokens):
        logits, values = self.model(tokens)
        if hasattr(self.model, "frozen_head") or self.model.peft_type:
            reference, _ = self.model.forward_hydra(tokens)
        else:
            reference, _ = self.ref_model(tokens)
        return log_probs(logits, tokens), log_probs(reference, tokens), values[:, :-1]

    def learn(self, tokens):
        """Two PPO steps on one rollout. Return its reference log-probabilities."""
        old, reference, old_values = self.make_experience(tokens)
        returns = (tokens[:, 1:] % 2) - 0.5 * (old - reference)
        advantages = returns - old_values
        for _ in range(2):
            logits, values = self.model(tokens)
            ratio = (log_probs(logits, tokens) - old).exp()
            gain = torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages)
            self.accelerator.backward((0.01 * (values[:, :-1] - returns).square() - gain).mean())
            self.opt.step()
            self.opt.zero_grad()
        return reference
