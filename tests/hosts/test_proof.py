"""The line that says how a model was sharded."""

import logging
import os
import re

import pytest
import torch

pytest.importorskip("peft")

from harness import count_collectives, device, needs_fsdp2, run_ranks
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

from .common import make_accelerator, said

pytestmark = needs_fsdp2


def llama():
    torch.manual_seed(0)
    return models.lora(models.llama())


def train(model):
    optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
    for _ in range(2):
        ids = torch.ones(1, 4, dtype=torch.long, device=device())
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()


def stock(model):
    for layer in [m for m in model.modules() if type(m).__name__ == "LlamaDecoderLayer"]:
        fsdp2.api().fully_shard(layer)
    fsdp2.api().fully_shard(model)
    return model


@pytest.mark.slow
def test_the_first_rank_says_it_once_under_the_patch():
    def run(rank):
        found = {}
        with said() as found["direct"]:
            fsdpfix.apply_fsdp2(llama())
        fsdpfix.patch("trlx")
        with said() as found["patched"]:
            model = fsdpfix.apply_fsdp2(llama())
        with said() as found["configured"]:
            logging.basicConfig(level=logging.INFO)
            fsdpfix.apply_fsdp1(llama())
        with said() as found["silenced"]:
            logging.getLogger("fsdpfix").setLevel(logging.WARNING)
            fsdpfix.apply_fsdp2(llama())
        logging.getLogger("fsdpfix").setLevel(logging.NOTSET)
        os.environ["FSDPFIX_QUIET"] = "1"
        with said() as found["quiet"]:
            fsdpfix.apply_fsdp2(llama())
        return found, sum(tensors.local(p).nbytes for p in model.parameters())

    (first, size), (second, _) = run_ranks(run)
    assert not (any(second.values()) or first["direct"] or first["quiet"] or first["silenced"])
    ([line], [configured]) = first["patched"], first["configured"]
    assert re.search(r"FSDP2: 2 ranks; \d units \(root, .*blocks.*\), adapters in the root", line)
    assert float(re.search(r"([\d.]+)KiB of weights", line)[1]) == pytest.approx(size / 1024, 0.01)
    assert "FSDP1 (FULL_SHARD): 2 ranks" in configured


@pytest.mark.extra
def test_the_line_costs_no_collective_and_counts_what_is_resident():
    def run(rank):
        counts = []
        policy = fsdp2.api().MixedPrecisionPolicy(param_dtype=torch.bfloat16)
        for level in logging.ERROR, logging.ERROR, logging.INFO:  # the first makes groups
            with said() as lines, count_collectives() as count:
                logging.basicConfig(level=level)
                model = llama()
                frozen = sum(p.numel() for p in model.parameters() if not p.requires_grad)
                options = {"resident": True, "replicate_adapters": True}
                fsdpfix.apply_fsdp2(model, {"mp_policy": policy}, **options)
            counts.append(dict(count.calls))
        assert counts[1] == counts[2]
        return lines, frozen

    [line], frozen = run_ranks(run)[0]
    assert "adapters replicated" in line
    resident = float(re.search(r"([\d.]+)KiB resident", line)[1])
    assert resident == pytest.approx(2 * frozen / 1024, 0.05)


def taken_over():
    return fsdpfix.apply_fsdp2(stock(llama()))


def left_to_accelerate():
    return make_accelerator(fsdp_version=1).prepare(llama())


@pytest.mark.parametrize(
    ("build", "want"),
    [
        pytest.param(taken_over, "with FSDP2"),
        pytest.param(lambda: stock(llama()), "did not shard LlamaForCausalLM.*plain FSDP2"),
        *(
            pytest.param(*case, marks=pytest.mark.extra)
            for case in [
                (lambda: fsdpfix.apply_fsdp1(llama()), "with FSDP1"),
                (left_to_accelerate, "plain FSDP1, left to accelerate"),
                (lambda: models.lora(stock(models.llama())), "did not shard"),
                (lambda: stock(models.llama()), None),
            ]
        ),
    ],
)
def test_each_model_gets_one_line(build, want):
    if build is left_to_accelerate:
        pytest.importorskip("accelerate", "1.8")

    def run(rank):
        fsdpfix.patch()
        with said() as lines:
            train(build())
        return lines

    first, second = run_ranks(run)
    assert not second and len(first) == bool(want)
    assert not want or re.search(want, first[0])
