"""TRL's SFTTrainer under FSDP2. It saves an adapter that plain PEFT loads.

torchrun --standalone --nproc-per-node 2 examples/hosts/with_trl.py
"""

import tiny
from datasets import Dataset
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer

import fsdpfix

fsdpfix.patch("trl")  # the one line

args = SFTConfig(
    "out/trl",
    fsdp=True,
    max_steps=4,
    learning_rate=1e-2,
    bf16=not tiny.ON_CPU,
    report_to=[],
    use_cpu=tiny.ON_CPU,
)
tiny.let_accelerate_shard()
words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, "w0"))
trainer = SFTTrainer(
    tiny.lora_llama(),
    args=args,
    train_dataset=Dataset.from_dict({"input_ids": tiny.tokens(16).tolist()}),
    processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2"),
)
print(f"loss {trainer.train().training_loss:.3f}")
trainer.save_model()
