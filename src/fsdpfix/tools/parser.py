"""The argument parser of the `fsdpfix` command."""

import argparse
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from .. import __version__
from ..errors import FsdpFixError
from . import MOST_RANKS
from .models.schemes import NAMED

DEFAULT_RANK = 16
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_RESIDENT_HELP = "keep frozen weights unsharded: all of them, or up to a size such as 8GiB"
_REPLICATE_HELP = "keep a full copy of the adapters on every rank, and shard only the base"


class _Parser(argparse.ArgumentParser):
    """Raises `FsdpFixError` for bad arguments, so that they are reported like any other bad
    input."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)  # --rank is not short for --ranks

    def error(self, message: str) -> NoReturn:
        if message.endswith(
            "bandwidth: expected one argument"
        ):  # argparse takes "-1GB/s" for a flag
            message += ", a rate above 0 such as 100Gb/s"
        raise FsdpFixError(f"{message}. See `{self.prog} --help`.")


def _number(kind: type, least: float, most: float) -> Callable[[str], Any]:
    def read(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value <= most:
            noun = "a whole number" if kind is int else "a number"
            raise argparse.ArgumentTypeError(f"{text!r} is not {noun} from {least:,} to {most:,}")
        return value

    return read


def _bandwidth(text: str) -> float:
    """Parse a rate into bytes a second. Only the case of the "b" tells bits from bytes, so a sloppy
    "gb/s" is refused and not guessed at."""
    match = re.fullmatch(r"(.*?)\s*([MGT])(i?)(B|b|bit)(/s|ps)", text.strip())
    if not match:
        raise argparse.ArgumentTypeError(
            f"{text!r} has no clear unit. Write it as 100Gb/s for bits, or 12.5GB/s for bytes"
        )
    unit = (1024 if match[3] else 1000) ** (2 + "MGT".index(match[2]))
    return _number(float, 0.001, 10**6)(match[1]) * unit / (1 if match[4] == "B" else 8)


def _memory(text: str) -> int:
    """Parse a device's memory into bytes. A card that is sold as "24 GB" has 24 GiB, so all units
    are binary. A bare number is in GiB if it is small, and in bytes if it is large."""
    match = re.fullmatch(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])i?)?(b?)", text.strip().lower())
    size = 0.0
    if match:
        unit = match[2] or ("g" if float(match[1]) <= 1024 and not match[3] else "b")
        size = float(match[1]) * 1024 ** "bkmgt".index(unit)
    if not 2**20 <= size <= 2**44:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1MiB to 16TiB, like 24GiB")
    return int(size)


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    if (name := DTYPES.get(name, name)) not in DTYPES.values():
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(DTYPES.values())}")
    return name


def _scheme(text: str) -> str:
    if (name := text.lower().replace("_", "-")) not in NAMED:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(NAMED)}")
    return name


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="fsdpfix", description="See how a model shards before you pay for GPUs.")
    top.add_argument("--version", action="version", version=f"fsdpfix {__version__}")
    commands = top.add_subparsers(dest="command", metavar="COMMAND", required=True)

    about = "show the units, memory and traffic of a job, from the model's config alone"
    plan = commands.add_parser("plan", help=about, description=f"{about[0].upper()}{about[1:]}.")
    add, ranks = plan.add_argument, _number(int, 1, 2**20)
    add("--world-size", type=ranks, required=True, metavar="N", help="how many ranks")
    add("--fsdp-size", type=ranks, metavar="N", help="ranks that share one copy (default: all)")
    add("--load-in-4bit", action="store_true", help="--quantize nf4, unless the config has fp4")
    _add_shared(plan, "the config's")
    add("--tp", type=ranks, default=1, metavar="N", help="the tensor-parallel size")
    add("--ep", type=ranks, default=1, metavar="N", help="the expert-parallel size")
    add = plan.add_argument_group("to simulate the peak memory").add_argument
    count = _number(int, 1, 10**9)
    add("--tokens", type=count, metavar="N", help="on a rank, in a micro-batch")
    add("--sequences", type=count, metavar="N", help="that those tokens are in (default: 1)")
    add("--memory", type=_memory, metavar="SIZE", help="of one device, such as 24GiB: does it fit?")
    add("--activation-checkpointing", action="store_true", help="recompute each block in backward")
    add("--offload", action="store_true", help="keep the shards and the optimizer on the CPU")
    add("--compile", action="store_true", help="shard with compile=True, which chunks the loss")
    add = plan.add_argument_group("to estimate whether the all-gathers are hidden").add_argument
    compute = "the TFLOP/s that a rank reaches in matrix products"
    add("--tflops", type=_number(float, 0.001, 10**6), metavar="X", help=compute)
    link = "what a rank receives in an all-gather, such as 100Gb/s (bits) or 12.5GB/s (bytes)"
    add("--bandwidth", type=_bandwidth, metavar="RATE", help=link)
    add("--node-size", type=ranks, metavar="N", help="ranks in a node, to try a hybrid mesh")
    add("--node-bandwidth", type=_bandwidth, metavar="RATE", help="the bandwidth inside a node")

    about = "train a shrunken model on local ranks, and compare it with one process"
    epilog = "The exit status is 0 if they agree, 1 if they do not, and 2 for bad input."
    description = f"{about[0].upper()}{about[1:]}."
    check = commands.add_parser("check", help=about, description=description, epilog=epilog)
    add, ranks = check.add_argument, _number(int, 1, MOST_RANKS)
    add("--ranks", type=ranks, metavar="N", help="(default: 2, or twice --tp or --ep)")
    add("--tp", type=ranks, default=1, metavar="N", help="the tensor-parallel size")
    add("--ep", type=ranks, default=1, metavar="N", help="the expert-parallel size")
    add(
        "--pp", type=ranks, default=1, help=argparse.SUPPRESS
    )  # accepted only to explain the refusal
    add("--steps", type=_number(int, 1, 1000), default=3, metavar="N", help="(default: 3)")
    add("--fsdp", type=int, choices=(1, 2), help="which FSDP (default: 2, if torch has it)")
    add("--device", choices=("cpu", "cuda"), help="(default: GPUs, if there is one for each rank)")
    limit = "the largest gap that passes (default: 0.001, or 0.1 in 16 bits)"
    add("--tolerance", type=_number(float, 0, 1000), metavar="SHARE", help=limit)
    wait = "how long a rank waits for the others (default: 60)"
    add("--timeout", type=_number(float, 1, 86400), default=60, metavar="SECONDS", help=wait)
    add("--compile", action="store_true", help="shard with compile=True")
    _add_shared(check, "float32")
    _add_run(commands)
    return top


def _add_shared(command: argparse.ArgumentParser, dtype: str) -> None:
    add = command.add_argument
    add("model", metavar="MODEL", help="a hub name, a folder or a config.json")
    add("--subfolder", metavar="NAME", help="of a diffusers pipeline (default: its denoiser)")
    add("--json", action="store_true", help="print JSON")
    add("--trust-remote-code", action="store_true", help="run the model's own Python code")

    add = command.add_argument_group("adapter").add_argument
    add("--adapter", metavar="SOURCE", help="a saved adapter: a hub name or a folder")
    rank = f"LoRA's rank, or 0 to train every weight (default: {DEFAULT_RANK})"
    add("--rank", "--lora-rank", "-r", type=_number(int, 0, 2**16), metavar="R", help=rank)
    targets = "the layers that get LoRA, such as q_proj,v_proj (default: all-linear)"
    add("--targets", "--target-modules", nargs="+", metavar="NAMES", help=targets)

    add = command.add_argument_group("sharding").add_argument
    add("--dtype", type=_dtype, help=f"of the base: float32, bfloat16, float16 (default: {dtype})")
    scheme = f"quantise the base: {', '.join(NAMED)} (default: as the config says)"
    add("--quantize", type=_scheme, metavar="SCHEME", help=scheme)
    policy = "compute in this dtype, by a mixed-precision policy that reduces in float32"
    add("--param-dtype", type=_dtype, metavar="DTYPE", help=policy)
    add(
        "--resident",
        nargs="?",
        const="true",
        default="false",
        metavar="BUDGET",
        help=_RESIDENT_HELP,
    )
    add("--replicate-adapters", action="store_true", help=_REPLICATE_HELP)
    config = "a wrap config in YAML or JSON: verl's or accelerate's, or its FSDP part"
    add("--config", "--wrap-config", type=Path, metavar="FILE", help=config)


def _add_run(commands: Any) -> None:
    about = "run a command with fsdpfix.patch() on in every Python process under it"
    flags = "[--compile [MODE]] [--resident [BUDGET]] [--replicate-adapters] [--quiet]"
    usage = f"%(prog)s {flags} -- COMMAND..."
    description = f"{about[0].upper()}{about[1:]}."
    add = commands.add_parser("run", help=about, usage=usage, description=description).add_argument
    add("--resident", nargs="?", const="true", metavar="BUDGET", help=_RESIDENT_HELP)
    add("--replicate-adapters", action="store_true", help=_REPLICATE_HELP)
    mode = "compile the blocks and the loss; the mode reduce-overhead adds CUDA graphs"
    add("--compile", nargs="?", const="true", metavar="MODE", help=mode)
    add("--quiet", action="store_true", help="leave out the line that says how a model is sharded")
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="such as torchrun train.py")
