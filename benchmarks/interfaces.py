"""The time of an optimizer step through each interface, stock and with fsdpfix.

python benchmarks/interfaces.py [--hosts direct trainer trl verl] [--model 1.5B] [--tokens 512]

As in gpu_step.py, each cell is a process that acts as the first of 8 ranks of the fake group. The
cells of one host take their steps in turn. A step has two micro-batches of at most `--tokens`, in
one of four lengths, and LoRA has rank 8. verl needs its own environment: see .ci/hosts.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path

from gpu_step import WORLD, start_fake_group

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

SIZES = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
# Qwen2 models. The second has the shape of SmolLM2-135M, and the third that of Qwen2.5 1.5B. The
# first does next to no arithmetic, so on a CPU it shows what a fast device would wait for.
MODELS = {
    "narrow": ((32, 64, 28, 4, 4), 256),
    "135M": ((576, 1536, 30, 9, 3), 49152),
    "1.5B": ((1536, 8960, 28, 12, 2), 151936),
}
PATCHES = {"stock": None, "patched": False, "compile": True, "reduce-overhead": "reduce-overhead"}
EIGHTHS, MICRO_BATCHES, WARM_UP = (8, 5, 7, 6), 2, 8
TIME = "seconds: "  # starts the line that a cell prints after each step


def base_model(name, device):
    import torch
    import transformers as hf

    sizes, vocab = MODELS[name]
    sizes = dict(zip(SIZES.split(), sizes, strict=True))
    config = hf.Qwen2Config(**sizes, vocab_size=vocab, tie_word_embeddings=True)
    with torch.device(device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def with_lora(base):
    import peft

    # No dropout: on a CPU, compiled random numbers would take longer than all the products.
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear"))


def batches(tokens):
    """Two rows each, of which the second is padded."""
    import torch

    for eighths in cycle(EIGHTHS):
        length = tokens * eighths // 16
        ids = torch.randint(3, 256, (2, length))
        mask = (torch.arange(length) < torch.tensor([[length], [length - 3]])).long()
        yield {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def run_direct(args, device, folder, end_step):
    import torch
    from harness import stock
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy

    import fsdpfix

    model, data = with_lora(base_model(args.model, device)).train(), batches(args.tokens)
    kwargs = {"mesh": init_device_mesh(device, (WORLD,))}
    kwargs["mp_policy"] = MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    if (compiles := PATCHES[args.cell[1]]) is None:
        model, clip = stock.per_block(model, kwargs), torch.nn.utils.clip_grad_norm_
    else:
        model, clip = fsdpfix.apply_fsdp2(model, kwargs, compile=compiles), fsdpfix.clip_grad_norm_
    params = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=0.0, fused=True)
    while True:
        for number in range(1, MICRO_BATCHES + 1):
            model.set_requires_gradient_sync(number == MICRO_BATCHES)
            model(**{key: value.to(device) for key, value in next(data).items()}).loss.backward()
        clip(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        end_step(model)


def run_trainer(args, device, folder, end_step):
    import accelerate
    import datasets
    import torch
    import transformers as hf

    steps = WARM_UP + args.rounds
    options = {"max_steps": steps, "bf16": True, "use_cpu": device == "cpu"}
    options |= {"fsdp": True, "fsdp_config": {"version": 2, "cpu_ram_efficient_loading": False}}
    options |= {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "learning_rate": 0.0}
    options |= {"gradient_checkpointing": False, "per_device_train_batch_size": 1}
    options |= {"gradient_accumulation_steps": MICRO_BATCHES}
    cls, config, extras = hf.Trainer, hf.TrainingArguments, {}
    if args.cell[0] == "trl":
        import tokenizers
        import trl

        words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0}, "<pad>"))
        tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>")
        cls, config, extras = trl.SFTTrainer, trl.SFTConfig, {"processing_class": tokenizer}
        options["dataset_kwargs"] = {"skip_prepare_dataset": True}
    training_args = config(folder, **options)
    if device == "cpu":  # or accelerate takes DDP
        state = {"distributed_type": accelerate.DistributedType.MULTI_GPU}
        accelerate.PartialState._shared_state.update(state, device=torch.device("cpu"))

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *unused, **also_unused):
            end_step(trainer.model)

    rows = datasets.Dataset.from_dict({"input_ids": [[3]] * WORLD * MICRO_BATCHES * steps})
    model, data = with_lora(base_model(args.model, device)), batches(args.tokens)
    trainer = cls(model, training_args, train_dataset=rows, callbacks=[Clock()], **extras)
    trainer.get_train_dataloader = lambda: [next(data) for _ in range(MICRO_BATCHES * steps)]
    trainer.train()


def run_verl(args, device, folder, end_step):
    """Each micro-batch is one row, with no padding."""
    import torch
    from hosts import verl_on_cpu

    if device == "cpu":
        verl_on_cpu.install()
    base_model(args.model, "cpu").save_pretrained(folder)
    options = {"lora_rank": 8, "enable_gradient_checkpointing": False}
    is_patched = PATCHES[args.cell[1]] is not None
    engine = verl_on_cpu.build_engine(folder, patched=is_patched, dtype="bf16", model=options)
    for eighths in cycle(EIGHTHS):
        ids = torch.randint(3, 256, (MICRO_BATCHES, args.tokens * eighths // 8))
        verl_on_cpu.train_step(engine, ids)
        end_step(engine.module)


HOSTS = {"direct": run_direct, "trainer": run_trainer, "trl": run_trainer, "verl": run_verl}


def run_cell(args):
    """Take a step for each line of input."""
    import torch

    import fsdpfix

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(WORLD), LOCAL_WORLD_SIZE="1")
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    (host, patch, folder), device = args.cell, start_fake_group()
    if PATCHES[patch] is not None and host != "direct":
        fsdpfix.patch(compile=PATCHES[patch])
    start = time.perf_counter()

    def end_step(model):
        nonlocal start
        if device == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        assert fsdpfix.fsdp_version(model) == 2
        print(f"\n{TIME}{seconds}", flush=True)
        input()
        start = time.perf_counter()

    HOSTS[host](args, device, folder, end_step)


def measure(host, args):
    """Each patch's seconds in each round."""
    env = os.environ | {"OMP_NUM_THREADS": "1", "USE_HUB_KERNELS": "0", "HF_HUB_OFFLINE": "1"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "env": env}
    jobs, times = {}, {patch: [] for patch in args.patches}
    with ExitStack() as stack:
        for patch in times:
            cell = host, patch, stack.enter_context(tempfile.TemporaryDirectory())
            jobs[patch] = subprocess.Popen([sys.executable, *sys.argv, "--cell", *cell], **pipes)
            stack.callback(jobs[patch].kill)
        for number in range(WARM_UP + args.rounds):
            for patch, job in jobs.items():
                if number:
                    print(file=job.stdin, flush=True)
                line = next((line for line in job.stdout if line.startswith(TIME)), None)
                times[patch].append(
                    float((line or sys.exit(f"{host}, {patch} failed"))[len(TIME) :])
                )
    return {patch: each[WARM_UP:] for patch, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hosts", nargs="+", choices=HOSTS, default=["direct", "trainer", "trl"])
    parser.add_argument("--patches", nargs="+", choices=PATCHES, default=list(PATCHES))
    parser.add_argument("--model", choices=MODELS, default="1.5B")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--cell", nargs=3, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.cell:
        return run_cell(args)
    print("| ms (share of the first) |", " | ".join(args.patches), "|")
    for host in args.hosts:
        times, cells = measure(host, args), []
        for each in times.values():
            share = statistics.median(map(float.__truediv__, each, times[args.patches[0]]))
            cells.append(f"{1000 * statistics.median(each):.0f} ({share:.2f})")
        print(f"| {host} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
