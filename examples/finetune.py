"""Teach a small chat model to answer like a lighthouse keeper, with LoRA on sharded ranks.

Run it with `bash examples/run.sh`, with `python examples/finetune.py`, or under torchrun.
It uses the machine's accelerators if torch can connect them, and otherwise the CPU.
Stop it at any time and run it again: it resumes from its last checkpoint.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
from peft import LoraConfig, PeftModel
from tqdm import tqdm
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

import fsdpfix


def device_type():
    """The accelerator, unless it has no backend of its own to connect ranks, as Apple's has not."""
    if not torch.accelerator.is_available():
        return "cpu"
    kind = torch.accelerator.current_accelerator().type
    return "cpu" if dist.Backend.default_device_backend_map.get(kind, "gloo") == "gloo" else kind


def shared_arguments(description):
    """A parser with the arguments that sweep.py has too."""
    single = device_type() != "cpu" and torch.accelerator.device_count() == 1
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--data", type=Path, default=Path(__file__).with_name("lighthouse.jsonl"),
        help='one {"prompt": ..., "response": ...} a line')  # fmt: skip
    add("--prompt", default="What is the capital of Italy?", help="a question to try it on")
    add("--ranks", type=int, default=1 if single else 2, help="one for each device")
    add("--compile", nargs="?", const=True, default=False, choices=["reduce-overhead"],
        help="compile the blocks and the loss; reduce-overhead adds CUDA graphs")  # fmt: skip
    return parser


def read_pairs(parser, path):
    try:
        lines = path.read_text("utf-8-sig").split("\n")
        rows = [json.loads(line) for line in lines if line.strip()]
        pairs = [(row["prompt"], row["response"]) for row in rows]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f'{path} must hold one {{"prompt", "response"}} a line: {error!r}')
    return pairs or parser.error(f"{path} is empty")


def parse_arguments():
    parser = shared_arguments(__doc__)
    add = parser.add_argument
    add("--out", type=Path, help="by default, out/ and the model's name")
    add("--steps", type=int, default=24)
    add("--batch-size", type=int, default=2, help="examples in a micro-batch")
    add("--accumulate", type=int, default=1, help="micro-batches in a rank's step")
    add("--lr", type=float, default=1e-3)
    add("--save-every", type=int, default=8, help="steps between checkpoints")
    add("--dtype", choices=["bfloat16", "float32"], help="by default bfloat16, or float32 on CPU")
    add("--quantize", choices=["nf4", "int8"], help="load the base so, with bitsandbytes")
    add("--restart", action="store_true", help="ignore the checkpoint")
    add("--merge", action="store_true", help="also save the model with the adapter merged in")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.accumulate, args.save_every, args.ranks) < 1:
        parser.error("--steps, --batch-size, --accumulate, --save-every and --ranks must be over 0")
    args.pairs = read_pairs(parser, args.data)
    if args.quantize and not find_spec("bitsandbytes"):
        parser.error("--quantize needs bitsandbytes: pip install bitsandbytes")
    args.out = args.out or Path(
        "out", "-".join(filter(None, [Path(args.model).name, args.quantize]))
    )
    return args


def quantization(args, dtype):
    """The keywords that make transformers quantise each weight as it loads."""
    if args.quantize == "int8":
        return {"quantization_config": BitsAndBytesConfig(load_in_8bit=True)}
    if args.quantize == "nf4":
        config = BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
        )
        return {"quantization_config": config}
    return {}


def train(args, device):
    first = dist.get_rank() == 0
    say = tqdm.write if first else lambda text: None
    dtype = getattr(torch, args.dtype or ("float32" if device.type == "cpu" else "bfloat16"))
    torch.manual_seed(0)

    adapter = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    # `resident` keeps up to that much of the frozen base gathered, which spares its traffic.
    options = {"resident": "2GiB", "compile": args.compile, **quantization(args, dtype)}
    model = fsdpfix.from_pretrained(args.model, adapter=adapter, dtype=dtype, **options)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    trainable = [param for param in model.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=args.lr)
    say(f"{args.model} on {dist.get_world_size()} {device.type} ranks")
    say(f"Prompt: {args.prompt}")
    say(f"Before: {answer(model, tokenizer, args.prompt, device)}")

    checkpoint, saved, losses = args.out / "checkpoint", None, []
    if not args.restart:
        saved = fsdpfix.load_checkpoint(model, optimizer, checkpoint, missing_ok=True)
    if saved is not None:
        losses = saved["losses"]
        say(f"Resuming after step {len(losses)} of {args.steps} (--restart starts again)")

    model.train()
    steps = range(len(losses), args.steps)
    bar = tqdm(
        steps, "Training", max(args.steps, len(losses)), initial=len(losses), disable=not first
    )
    for step in bar:
        step_loss = torch.zeros((), device=device)
        for index in range(args.accumulate):
            inputs = batch(args, step * args.accumulate + index, tokenizer, device)
            # Only the last micro-batch averages the gradients over the ranks.
            with nullcontext() if index == args.accumulate - 1 else model.no_sync():
                loss = model(**inputs, use_cache=False).loss / args.accumulate
                loss.backward()
            step_loss += loss.detach()
        fsdpfix.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()

        dist.all_reduce(step_loss)
        losses.append(step_loss.item() / dist.get_world_size())
        bar.set_postfix(loss=f"{losses[-1]:.3f}", refresh=False)
        if len(losses) % args.save_every == 0 or len(losses) == args.steps:
            fsdpfix.save_checkpoint(model, optimizer, checkpoint, extra={"losses": losses})
            say(f"Step {len(losses)}: loss {losses[-1]:.3f}, checkpoint saved")

    say(f"Loss:   {losses[0]:.3f} -> {losses[-1]:.3f}")
    say(f"After:  {answer(model, tokenizer, args.prompt, device)}")
    fsdpfix.save_adapter(model, args.out / "adapter")
    say(f"Saved the adapter to {args.out / 'adapter'}")
    if args.merge:
        fsdpfix.save_merged(model, args.out / "merged")
        if first:
            tokenizer.save_pretrained(args.out / "merged")
        say(f"Saved the merged model to {args.out / 'merged'}")


def check_with_plain_peft(args):
    """No fsdpfix and no process group from here on."""
    options = {"dtype": torch.float32, "device_map": "cpu", **quantization(args, torch.float32)}
    base = AutoModelForCausalLM.from_pretrained(args.model, **options)
    model = PeftModel.from_pretrained(base, args.out / "adapter", torch_device="cpu")
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    print(f"Loaded with plain PEFT: {answer(model, tokenizer, args.prompt, 'cpu')}")


def encode_prompt(tokenizer, prompt):
    if not tokenizer.chat_template:
        return tokenizer.encode(f"Question: {prompt}\nAnswer:\n")
    chat = [{"role": "user", "content": prompt}]
    text = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False)


def batch(args, number, tokenizer, device):
    """This rank's micro-batch. It depends only on its number, so resuming needs no more state."""
    rows = []
    start = (number * dist.get_world_size() + dist.get_rank()) * args.batch_size
    for index in range(start, start + args.batch_size):
        prompt, response = args.pairs[index % len(args.pairs)]
        asked = encode_prompt(tokenizer, prompt)
        reply = [*tokenizer.encode(response, add_special_tokens=False), tokenizer.eos_token_id]
        rows.append((asked + reply, [-100] * len(asked) + reply))  # learn the response alone
    width = max(len(ids) for ids, _ in rows)
    # Padding on the right needs no mask: no real token attends to it, and it has no label.
    inputs = [ids + [0] * (width - len(ids)) for ids, _ in rows]
    labels = [ids + [-100] * (width - len(ids)) for _, ids in rows]
    return {
        "input_ids": torch.tensor(inputs, device=device),
        "labels": torch.tensor(labels, device=device),
    }


def answer(model, tokenizer, prompt, device):
    ids = torch.tensor([encode_prompt(tokenizer, prompt)], device=device)
    output = model.eval().generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=32,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return " ".join(tokenizer.decode(output[0, ids.size(1) :], skip_special_tokens=True).split())


def run_rank(local_rank, args, train, check, store=None):
    device = torch.device(device_type())
    if device.type != "cpu":
        # A scheduler may show each rank only its own device.
        device = torch.device(device.type, local_rank % torch.accelerator.device_count())
        torch.accelerator.set_device_index(device.index)
    group = {"init_method": store, "rank": local_rank, "world_size": args.ranks} if store else {}
    dist.init_process_group(dist.get_default_backend_for_device(device), **group)
    first = dist.get_rank() == 0
    try:
        train(args, device)
    except fsdpfix.FsdpFixError as error:  # the same on every rank
        if first:
            print(error, file=sys.stderr, flush=True)
        dist.barrier()
        sys.exit(1)
    dist.destroy_process_group()
    if first:
        check(args)


def launch(args, train, check):
    """Run `train(args, device)` on every rank, and then `check(args)` on the first."""
    if "LOCAL_RANK" in os.environ:  # under torchrun
        return run_rank(int(os.environ["LOCAL_RANK"]), args, train, check)
    # The ranks meet through a file and talk over loopback, so no port is open to the network.
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count()
    os.environ.setdefault("OMP_NUM_THREADS", str(min(8, max(1, cores // args.ranks))))
    with tempfile.TemporaryDirectory() as folder:
        arguments = args, train, check, f"file://{folder}/store"
        try:
            torch.multiprocessing.spawn(run_rank, arguments, args.ranks)
        except torch.multiprocessing.ProcessExitedException as error:
            sys.exit(f"Stopped: {error}")


if __name__ == "__main__":
    launch(parse_arguments(), train, check_with_plain_peft)
