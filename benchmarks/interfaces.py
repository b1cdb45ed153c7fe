"""The time of a step through Trainer and TRL, stock and patched, on batches of varying length.

python benchmarks/interfaces.py [--hosts trainer trl] [--tokens 512] [--small]

As in gpu_step.py, each cell is a process that acts as the first of 8 ranks of the fake group. The
model has the shape of Qwen2.5 1.5B, with LoRA of rank 8 and dropout. A batch is two padded rows
of at most `--tokens` in all, in one of four lengths.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from itertools import pairwise, product

from gpu_step import SMALL, WORLD, run_cells, start_fake_group

QWEN = {"hidden_size": 1536, "intermediate_size": 8960, "num_hidden_layers": 28}
QWEN |= {"num_attention_heads": 12, "num_key_value_heads": 2, "vocab_size": 151936}
PATCHES = {"stock": None, "patched": False, "compile": True, "reduce-overhead": "reduce-overhead"}
WARM_UP, STEPS = 16, 12


def batches(tokens, vocab):
    import torch

    for eighths in [8, 5, 7, 6] * ((WARM_UP + STEPS) // 4):
        length = tokens * eighths // 16
        ids = torch.randint(3, vocab, (2, length))
        mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
        yield {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def make_trainer(host, sizes, tokens, device, folder):
    import accelerate
    import datasets
    import peft
    import torch
    import transformers as hf

    with torch.device(device):
        config = hf.Qwen2Config(**sizes, tie_word_embeddings=True)
        base = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        adapter = peft.LoraConfig(r=8, lora_dropout=0.05, target_modules="all-linear")
        model = peft.get_peft_model(base, adapter)
    options = {"max_steps": WARM_UP + STEPS, "bf16": True, "use_cpu": device == "cpu"}
    options |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    options |= {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.0}
    options |= {"gradient_checkpointing": False, "per_device_train_batch_size": 1}
    cls, config, extras = hf.Trainer, hf.TrainingArguments, {}
    if host == "trl":
        import tokenizers
        import trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
        cls, config, extras = trl.SFTTrainer, trl.SFTConfig, {"processing_class": tokenizer}
        options["dataset_kwargs"] = {"skip_prepare_dataset": True}
    args = config(folder, **options)
    if device == "cpu":  # or accelerate takes DDP
        state = {"distributed_type": accelerate.DistributedType.MULTI_GPU}
        accelerate.PartialState._shared_state.update(state, device=torch.device("cpu"))
    rows = datasets.Dataset.from_dict({"input_ids": [[3]] * WORLD * args.max_steps})
    trainer = cls(model, args, train_dataset=rows, **extras)
    trainer.get_train_dataloader = lambda: list(batches(tokens, sizes["vocab_size"]))
    return trainer


def run_cell(host, patch, tokens, small):
    import torch
    import transformers as hf

    import fsdpfix

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(WORLD), LOCAL_WORLD_SIZE="1")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    device, ends = start_fake_group(), []
    if PATCHES[patch] is not None:
        fsdpfix.patch(compile=PATCHES[patch])

    class Clock(hf.TrainerCallback):
        def on_step_end(self, args, state, control, **unused):
            if state.global_step == WARM_UP:
                torch.cuda.empty_cache()
                print("ready", flush=True)
                input()
            if device == "cuda":
                torch.cuda.synchronize()
            ends.append(time.perf_counter())

    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(host, SMALL if small else QWEN, int(tokens), device, folder)
        trainer.add_callback(Clock())
        trainer.train()
    assert fsdpfix.fsdp_version(trainer.model) == 2
    seconds = statistics.median(end - start for start, end in pairwise(ends[WARM_UP - 1 :]))
    print(json.dumps({"ms": round(1000 * seconds)}), flush=True)
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument(
        "--hosts", nargs="+", choices=["trainer", "trl"], default=["trainer", "trl"]
    )
    parser.add_argument("--patches", nargs="+", choices=PATCHES, default=list(PATCHES))
    parser.add_argument("--tokens", nargs="+", type=int, default=[512])
    parser.add_argument("--small", action="store_true", help="a tiny model, to try the benchmark")
    parser.add_argument("--cell", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cell:
        run_cell(*args.cell, args.small)
    cells = list(product(args.hosts, args.patches, map(str, args.tokens)))
    for cell, figures in run_cells(__file__, cells, args.small):
        print(*cell, figures or "FAILED", flush=True)


if __name__ == "__main__":
    main()
