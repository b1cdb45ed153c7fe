"""The peak memory in `fsdpfix plan --tokens`, and the verdict of `--memory`: facts and output."""

import argparse
import math
from dataclasses import fields
from typing import Any

import torch

from ...errors import FsdpFixError, size
from ...planning import Plan
from .. import output
from ..cli_options import CliOptions
from .advice import GIB, Advisor
from .peak import CannotTell, Setup, Simulator
from .step import PARTS

_LABELS = {
    "gathered": "gathered weights",
    "optimizer": "optimizer state and gradients",
}
_NF4 = (
    'BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
    "bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype={})"
)


def require_tokens(args: argparse.Namespace) -> None:
    """Refuse the flags that have no effect without --tokens."""
    for key in "memory", "sequences", "activation_checkpointing", "offload", "compile":
        if getattr(args, key) and not args.tokens:
            raise FsdpFixError(
                f"--{key.replace('_', '-')} needs --tokens, the tokens on a rank in a micro-batch."
            )
    if args.sequences and args.tokens % args.sequences:
        raise FsdpFixError(
            f"--tokens {args.tokens} does not divide into {args.sequences} sequences. It counts "
            "the tokens of all of them."
        )


def examine(
    args: argparse.Namespace,
    options: CliOptions,
    model: Any,
    plan: Plan,
    shards: int,
    budget: float,
) -> tuple[dict[str, Any], list[str]]:
    """The facts about the peak, and notes. `budget` is the bytes of resident weights on a rank."""
    setup = Setup(
        tokens=args.tokens,
        world_size=args.world_size,
        shards=shards,
        dtype=options.recipe.dtype,
        param_dtype=options.param_dtype,
        quantize=options.scheme.name if options.scheme else None,
        resident=budget,
        activation_checkpointing=args.activation_checkpointing,
        compile=args.compile,
        offload=args.offload,
        sequences=args.sequences or 1,
        tp=args.tp,
        ep=args.ep,
    )
    simulator = Simulator(options, model, plan)
    facts: dict[str, Any] = {"tokens": setup.tokens, "sequences": setup.sequences}
    facts |= {"memory": args.memory, "fits": None} if args.memory else {}
    try:
        parts = simulator.parts(setup)
    except CannotTell as error:
        return facts, [f"Cannot tell the peak memory of this model: {error}."]
    facts |= {"peak": parts.total(), "peak_parts": {key: parts[key] for key in PARTS}}
    if args.memory:
        facts |= _verdict(simulator, setup, args.memory, options)
    compiles = setup.compile or any(
        "--compile" in each["flags"] for each in facts.get("advice", ())
    )
    return facts, _notes(options, setup, simulator.has_routed, compiles)


def _verdict(
    simulator: Simulator, given: Setup, memory: int, options: CliOptions
) -> dict[str, Any]:
    advisor = Advisor(simulator, memory, options.recipe.adapter is not None)
    found: dict[str, Setup | None]
    if fits := advisor.fits(given):
        found = {"fastest": advisor.fastest(given)}
    else:
        found = {
            "least_change": advisor.least_change(given),
            "more_ranks": advisor.more_ranks(given),
        }
        if not any(found.values()):
            found = {"fewer_tokens": advisor.fewer_tokens(given)}
    advice = [
        {
            "kind": kind,
            "peak": simulator.peak(setup),
            "flags": _flags(setup),
            "changes": [flag for flag in _flags(setup) if flag not in _flags(given)]
            + [f"no {flag}" for flag in _flags(given) if _is_dropped(flag, setup)],
            "python": _python(setup, given, options),
        }
        for kind, setup in found.items()
        if setup
    ]
    longest = advisor.longest(given) if fits else None
    return {"fits": fits, "needed": advisor.needed(given), "longest": longest, "advice": advice}


def _flags(setup: Setup) -> list[str]:
    """The flags of `fsdpfix plan` for `setup`."""
    flags = []
    for field in fields(setup):
        name, value = field.name, getattr(setup, field.name)
        if name == "shards":
            name, value = "fsdp_size", value * (value * setup.tp < setup.world_size)
        if value and value != field.default:
            text = _budget(value) if name == "resident" else value
            text = "" if text is True else f" {text}".replace("torch.", "")
            flags.append(f"--{name.replace('_', '-')}{text}")
    return flags


def _is_dropped(flag: str, setup: Setup) -> bool:
    return all(other.split()[0] != flag.split()[0] for other in _flags(setup))


def _budget(resident: float) -> bool | str:
    if resident == math.inf:
        return True
    return f"{resident:.0f}B" if resident % GIB else f"{resident // GIB:.0f}GiB"


def _python(setup: Setup, given: Setup, options: CliOptions) -> list[str]:
    """The lines that shard a loaded `model` as `setup` says."""
    lines, kwargs = [], {}
    if setup.dtype != given.dtype:
        lines.append(f"# Load the base with dtype={setup.dtype}")
    if setup.quantize != given.quantize:
        lines.append(f"# Load the base with quantization_config={_NF4.format(setup.dtype)}")
    if setup.param_dtype:
        kwargs["mp_policy"] = f"MixedPrecisionPolicy({setup.param_dtype}, torch.float32)"
    if setup.offload:
        kwargs["offload_policy"] = "CPUOffloadPolicy()"
    if kwargs:
        names = ", ".join(sorted(call.partition("(")[0] for call in kwargs.values()))
        lines.append(f"from torch.distributed.fsdp import {names}")
    if setup.shards < setup.world_size and setup.tp == setup.ep == 1:
        shape = setup.world_size // setup.shards, setup.shards
        lines.append("from torch.distributed.device_mesh import init_device_mesh")
        kwargs["mesh"] = f'init_device_mesh("cuda", {shape}, mesh_dim_names=("replicate", "shard"))'
    if not options.settings.reshard:
        kwargs["reshard_after_forward"] = "False"
    if setup.activation_checkpointing:
        lines.append('model.gradient_checkpointing_enable({"use_reentrant": False})')
    entries = ", ".join(f'"{key}": {value}' for key, value in kwargs.items())
    keywords = {
        "compile": setup.compile,
        "resident": setup.resident and _budget(setup.resident),
        "replicate_adapters": options.replicate_adapters,
    }
    arguments = ["model", f"{{{entries}}}"] if entries else ["model"]
    arguments += [f"{key}={value!r}".replace("'", '"') for key, value in keywords.items() if value]
    return [*lines, f"fsdpfix.apply_fsdp2({', '.join(arguments)})"]


def _notes(options: CliOptions, setup: Setup, has_routed: bool, compiles: bool) -> list[str]:
    """What the peak assumes."""
    notes = ["The peak is simulated, for text without padding, fused AdamW and no key-value cache."]
    if has_routed:
        notes.append("It assumes that tokens are routed evenly to the experts.")
    if setup.quantize and setup.quantize not in ("nf4", "fp4", "int8"):
        notes.append("It assumes that a quantised layer saves no more than a 4-bit one does.")
    if compiles:
        notes.append(
            "Compiled blocks are counted as eager ones. They usually take less, but may take more "
            "under activation checkpointing."
        )
    if setup.dtype != torch.float32:
        notes.append(
            "TRL loads a model that is given by name in float32, which doubles the unquantised "
            f'weights. Give it model_init_kwargs={{"dtype": {setup.dtype}}}.'
        )
    elif options.recipe.adapter:
        notes.append("The base is in float32, twice its size in 16 bits. See --dtype.")
    return notes


def show_peak(facts: dict[str, Any]) -> None:
    rows = [(_LABELS.get(key, key), size(value)) for key, value in facts["peak_parts"].items()]
    title = f"Memory per rank at {facts['tokens']:,} tokens"
    output.table((title, "Size"), [*rows, ("peak", size(facts["peak"]))], (1,))


def show_verdict(facts: dict[str, Any]) -> None:
    say, memory = output.say, size(facts["memory"])
    say()
    if facts["fits"] is None:
        say(f"Cannot tell whether it fits in {memory}.", "bold")
        return
    verdict = "It fits" if facts["fits"] else "It does not fit"
    needs = f"with room for the allocator and CUDA, it needs {size(facts['needed'])}"
    say(f"{verdict} in {memory}: {needs}.", "bold")
    if facts["longest"]:
        length = facts["longest"] // facts["sequences"]
        say(f"The longest sequence that fits with these settings has {length:,} tokens.")
    if not facts["advice"]:
        say("No change of settings, ranks or tokens makes it fit.")
    for advice in facts["advice"]:
        title = advice["kind"].replace("_", " ").capitalize()
        changes = ", ".join(advice["changes"]) or "as given"
        say()
        say(f"{title}, with a peak of {size(advice['peak'])}: {changes}")
        for line in advice["python"]:
            say(line)
