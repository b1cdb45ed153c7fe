"""Time `plan_sharding` on a 70B Llama with LoRA, on meta, and with ten times the blocks.

python benchmarks/planning.py
"""

import gc
import time

import peft
import torch
import transformers as hf

from fsdpfix import plan_sharding


def seconds_to_plan(blocks):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(hf.LlamaConfig(num_hidden_layers=blocks, **sizes, **heads))
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules=r".*_proj"))
    times = []
    for _ in range(3):
        gc.collect()  # or one run pays for the garbage of the last
        start = time.process_time()
        plan_sharding(model)
        times.append(time.process_time() - start)
    return min(times)


if __name__ == "__main__":
    small, large = seconds_to_plan(80), seconds_to_plan(800)
    print(f"80 blocks: {small:.2f} s; 800 blocks: {large:.2f} s; ratio {large / small:.1f}")
