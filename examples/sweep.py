"""Try four learning rates in one job: each is a LoRA adapter, and all share every batch.

Run it with `bash examples/run.sh sweep`, with `python examples/sweep.py`, or under torchrun.
"""

from pathlib import Path

import finetune
import numpy
import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

import fsdpfix


def parse_arguments():
    parser = finetune.shared_arguments(__doc__)
    add = parser.add_argument
    add(
        "--lr", type=float, nargs="+", default=[3e-5, 2e-4, 1e-3, 5e-3], help="one for each adapter"
    )
    add("--steps", type=int, default=12)
    add("--batch-size", type=int, default=1, help="examples for each adapter on each rank")
    add("--out", type=Path, default=Path("out/sweep"))
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.ranks) < 1 or not all(lr > 0 for lr in args.lr):
        parser.error("--lr, --steps, --batch-size and --ranks must be over 0")
    args.pairs = finetune.read_pairs(parser, args.data)
    # An adapter's name is also that of a module, which may have no dot.
    names = (numpy.format_float_scientific(lr, trim="-", exp_digits=1) for lr in args.lr)
    args.rates = {f"lr{name}".replace(".", "_"): float(name) for name in names}
    return args


def lora():
    return LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")


def train(args, device):
    say = print if dist.get_rank() == 0 else lambda *args, **kwargs: None
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    options = {"resident": "2GiB", "replicate_adapters": True, "compile": args.compile}
    model = fsdpfix.from_pretrained(args.model, adapter=lora(), dtype=dtype, **options)
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    params, optimizers = {}, {}
    for name, lr in args.rates.items():
        torch.manual_seed(0)  # so that the adapters differ only in their learning rates
        model.add_adapter(name, lora())
        params[name] = fsdpfix.adapter_parameters(model, name)
        optimizers[name] = torch.optim.AdamW(params[name], lr=lr)
    model.base_model.set_adapter(list(args.rates))  # PEFT freezes those that are not active
    model.delete_adapter("default")

    names = [name for name in args.rates for _ in range(args.batch_size)]
    say("step", *(f"{name:>10}" for name in args.rates))
    for step in range(args.steps):
        rows = finetune.batch(args, step, tokenizer, device)
        batch = {key: value.repeat(len(args.rates), 1) for key, value in rows.items()}
        losses = fsdpfix.adapter_losses(model, batch | {"adapter_names": names, "use_cache": False})
        sum(losses.values()).backward()
        for name, optimizer in optimizers.items():
            fsdpfix.clip_grad_norm_(params[name], 1.0)
            optimizer.step()
            optimizer.zero_grad()
        say(f"{step + 1:4}", *(f"{losses[name].item():10.3f}" for name in args.rates), flush=True)

    fsdpfix.save_adapter(model, args.out)
    say(f"Saved each adapter to a folder of its name in {args.out}")


def check_with_plain_peft(args):
    """No fsdpfix and no process group from here on."""
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    print(f"Loaded with plain PEFT, and asked: {args.prompt}")
    for name in args.rates:
        base = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        model = PeftModel.from_pretrained(base, args.out / name, torch_device="cpu")
        print(f"{name}: {finetune.answer(model, tokenizer, args.prompt, 'cpu')}")


if __name__ == "__main__":
    finetune.launch(parse_arguments(), train, check_with_plain_peft)
