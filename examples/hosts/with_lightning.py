"""Lightning's Trainer, with the model sharded in `configure_model`. It needs no patch.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_lightning.py
"""

import os

import lightning
import tiny
import torch
from lightning.pytorch.strategies import ModelParallelStrategy

import fsdpfix


class FineTuning(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = tiny.lora_llama()

    def configure_model(self):
        if not fsdpfix.fsdp_version(self.model):  # `fit`, `validate` and `test` each call this
            fsdpfix.apply_fsdp2(self.model, {"mesh": self.device_mesh})

    def training_step(self, ids):
        loss = self.model(input_ids=ids, labels=ids).loss
        self.print(f"step {self.global_step}: loss {loss.item():.3f}")
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=1e-2)


ranks = int(os.environ["WORLD_SIZE"])
trainer = lightning.Trainer(
    strategy=ModelParallelStrategy(data_parallel_size=ranks, tensor_parallel_size=1),
    accelerator="cpu" if tiny.ON_CPU else "cuda",
    devices=ranks,
    max_epochs=1,
    gradient_clip_val=1.0,
    logger=False,
    enable_checkpointing=False,
    enable_progress_bar=False,
)
module = FineTuning()
trainer.fit(module, torch.utils.data.DataLoader(tiny.tokens(32), batch_size=4))
fsdpfix.save_adapter(module, "adapter")
