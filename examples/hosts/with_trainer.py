"""Trainer under FSDP1: evaluate, train, then generate. Needs transformers 5.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_trainer.py
"""

import tiny
from transformers import Trainer, TrainingArguments

import fsdpfix

fsdpfix.patch("transformers")  # the one line

args = TrainingArguments(
    "out/trainer",
    fsdp=True,
    fsdp_config={"version": 1, "use_orig_params": False, "sync_module_states": not tiny.ON_CPU},
    max_steps=4,
    learning_rate=1e-2,
    save_strategy="no",
    report_to=[],
    use_cpu=tiny.ON_CPU,
)
tiny.let_accelerate_shard()
rows = [{"input_ids": ids, "labels": ids} for ids in tiny.tokens(16)]
trainer = Trainer(tiny.lora_llama(), args, train_dataset=rows, eval_dataset=rows)

before = trainer.evaluate()["eval_loss"]
trainer.train()
after = trainer.evaluate()["eval_loss"]
sample = trainer.model.generate(input_ids=tiny.tokens(1).to(args.device), max_new_tokens=4)
print(f"loss {before:.3f} -> {after:.3f}; generated {sample[0, -4:].tolist()}")
