"""Teach a small diffusion model to draw lighthouses, with LoRA on sharded ranks.

    pip install ".[diffusers]"
    torchrun --standalone --nproc-per-node 2 examples/diffusion.py

Stop it at any time and run it again: it resumes from its last checkpoint.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from diffusers import DDIMPipeline, DDIMScheduler, UNet2DModel
from diffusers.utils import make_image_grid
from launch import join_ranks
from peft import LoraConfig

import fsdpfix


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="google/ddpm-cifar10-32", help="an unconditional model of pixels")
    add("--out", type=Path, default=Path("out/diffusion"))
    add("--steps", type=int, default=30)
    add("--batch-size", type=int, default=2, help="pictures a rank and step")
    add("--lr", type=float, default=2e-3)
    add("--save-every", type=int, default=10, help="steps between checkpoints")
    args = parser.parse_args()
    if min(args.steps, args.batch_size, args.save_every) < 1:
        parser.error("--steps, --batch-size and --save-every must be at least 1")
    return args


def lighthouses(count, size):
    """Striped towers at night, each in a place of its own, with values from -1 to 1."""
    y, x = torch.meshgrid(*[torch.linspace(0, 1, size)] * 2, indexing="ij")
    colours = torch.tensor([[-0.9, -0.8, -0.2], [1, -0.8, -0.8], [1, 1, 1]])
    night, red, white = colours[..., None, None]
    middle = 0.3 + 0.4 * torch.rand(count, 1, 1, 1)
    tower = ((x - middle).abs() < 0.08 + 0.12 * y) & (y > 0.15)
    return torch.where(tower, torch.where((y * 6).long() % 2 == 0, red, white), night)


def draw(unet, scheduler):
    """The same two pictures each time. With a sharded `unet`, every rank must call this."""
    pipe = DDIMPipeline(unet.eval(), scheduler)
    pipe.set_progress_bar_config(disable=True)
    return pipe(2, torch.Generator().manual_seed(0), num_inference_steps=10).images


def train(args, scheduler, device):
    """Return the pictures from before and after."""
    first = dist.get_rank() == 0
    say = print if first else lambda text: None
    torch.manual_seed(0)
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules=["conv1", "conv2", "to_q", "to_v"])
    unet = fsdpfix.from_pretrained(args.model, adapter=adapter, resident="2GiB")
    trainable = [param for param in unet.parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(trainable, lr=args.lr)
    before = draw(unet, scheduler)

    torch.manual_seed(1 + dist.get_rank())  # each rank draws its own noise
    checkpoint, done = args.out / "checkpoint", 0
    saved = fsdpfix.load_checkpoint(unet, optimizer, checkpoint, missing_ok=True)
    if saved is not None:  # the load has restored each rank's random state too
        done = saved["step"]
        say(f"Resuming after step {done} of {args.steps}")

    unet.train()
    for step in range(done + 1, args.steps + 1):
        clean = lighthouses(args.batch_size, unet.config.sample_size).to(device)
        noise = torch.randn_like(clean)
        times = torch.randint(len(scheduler), (args.batch_size,), device=device)
        predicted = unet(scheduler.add_noise(clean, noise, times), times).sample
        # The error of the picture that the prediction implies, so that its layout counts too.
        signal = scheduler.alphas_cumprod.to(device)[times].view(-1, 1, 1, 1)
        loss = ((predicted - noise).square() / signal.clamp(min=0.02)).mean()
        loss.backward()
        fsdpfix.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % args.save_every == 0 or step == args.steps:
            fsdpfix.save_checkpoint(unet, optimizer, checkpoint, extra={"step": step})
            say(f"Step {step}: checkpoint saved")

    fsdpfix.save_adapter(unet, args.out / "lora")
    fsdpfix.save_merged(unet, args.out / "merged")
    say(f"Saved the adapter to {args.out / 'lora'}, and the merged model to {args.out / 'merged'}")
    return before, draw(unet, scheduler)


def main():
    args, device = parse_arguments(), join_ranks()
    has_subfolders = Path(args.model, "scheduler").is_dir()
    scheduler = DDIMScheduler.from_pretrained(args.model, subfolder="scheduler" * has_subfolders)
    before, after = train(args, scheduler, device)
    first = dist.get_rank() == 0
    dist.destroy_process_group()
    if first:  # no fsdpfix from here on
        merged = draw(UNet2DModel.from_pretrained(args.out / "merged").to(device), scheduler)
        rows = [*before, *after, *merged]
        make_image_grid(rows, rows=3, cols=2, resize=128).save(args.out / "validation.png")
        print(f"{args.out / 'validation.png'}: before, after, and merged in plain diffusers")


if __name__ == "__main__":
    main()
