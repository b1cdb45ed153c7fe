"""Exact traffic and memory for 8B and 70B shapes on fake ranks. Nothing is timed.

python benchmarks/simulated.py [--shapes 8B 70B] [--ranks 8 64 512] [--tokens 512] [--no-policy]
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from harness import stock
from harness.simulation import SHAPES, simulate

import fsdpfix

LAYOUTS = {
    "per block": (stock.per_block_and_ends, {}),
    "fsdpfix": (fsdpfix.apply_fsdp2, {}),
    "fsdpfix, compile": (fsdpfix.apply_fsdp2, {"compile": True}),
    "fsdpfix, 8 GiB resident": (fsdpfix.apply_fsdp2, {"resident": "8GiB"}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--ranks", nargs="+", type=int, default=[8, 64, 512])
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--no-policy", action="store_true", help="compute the adapters in fp32")
    args = parser.parse_args()
    print(
        "| Shape | Ranks | Layout | Collectives | GiB sent | Peak GiB |\n|---|--:|---|--:|--:|--:|"
    )
    for shape in args.shapes:
        for world in args.ranks:
            for name, (shard, options) in LAYOUTS.items():
                cost = simulate(
                    shape, world, shard, tokens=args.tokens, policy=not args.no_policy, **options
                )
                sizes = f"{cost.traffic / 2**30:.1f} | {cost.peak / 2**30:.2f}"
                print(f"| {shape} | {world} | {name} | {cost.collectives} | {sizes} |", flush=True)


if __name__ == "__main__":
    main()
