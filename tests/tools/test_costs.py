"""What `fsdpfix plan` predicts is what real ranks do."""

import json

import peft
import pytest
import torch
import transformers as hf
from harness import count_collectives, device, needs_bitsandbytes, needs_fsdp2, run_ranks, stock
from scenarios import models as m

import fsdpfix
from fsdpfix.cli import main
from fsdpfix.compat import fsdp2, tensors
from fsdpfix.tools import parser
from fsdpfix.tools.cli_options import read_options

pytestmark = [needs_fsdp2, pytest.mark.skipif(torch.__version__ < (2, 9), reason="needs torch 2.9")]
KINDS = {"all_gather": "allgather", "reduce_scatter": "reducescatter", "all_reduce": "allreduce"}
CONFIGS = {
    "untied": m.llama_config,
    "tied": lambda: m.llama_config(tied=True),
    "t5": lambda: m.t5().config,
    "llava": lambda: m.llava().config,
    "bert": lambda: hf.BertConfig(**m.SIZES),
}
ADAPTERS = {
    "saved-head": {"modules_to_save": ["lm_head"]},
    "last-block": {"layers_to_transform": [2]},
    "on-ends": {"targets": ["embed_tokens", "lm_head"]},
}


def slow(*row):
    return pytest.param(*row, marks=pytest.mark.slow)


def shard(model, request, facts, layout):
    from torch.distributed.device_mesh import init_device_mesh

    shape = facts["world_size"] // facts["fsdp_size"], facts["fsdp_size"]
    first = int(shape[0] == 1)
    mesh = init_device_mesh(device().type, shape[first:], mesh_dim_names=("dp", "fsdp")[first:])
    kwargs = {"mesh": mesh}
    if request.param_dtype:
        kwargs["mp_policy"] = fsdp2.api().MixedPrecisionPolicy(request.param_dtype, torch.float32)
    if not request.settings.reshard:
        kwargs["reshard_after_forward"] = False
    if layout == "fsdpfix":
        more = {"resident": request.budget, "replicate_adapters": request.replicate_adapters}
        return fsdpfix.apply_fsdp2(model, kwargs, request.settings.wrap, **more)
    return getattr(stock, layout)(model, kwargs)


def total_bytes(values):
    return sum(tensors.local(value).numel() * value.element_size() for value in values)


@pytest.mark.parametrize(
    ("config", "flags", "layouts"),
    [
        ("untied", "--world-size 2 --targets q_proj", "fsdpfix per_block per_matrix"),
        slow("tied", "--world-size 2 --resident 30KB", "fsdpfix"),
        slow("tied", "--world-size 3 --dtype bf16 --targets v_proj", "fsdpfix per_matrix"),
        slow("tied", "--world-size 4 --rank 2 --targets q_proj", "fsdpfix per_block"),
        slow("tied", "--world-size 1", "fsdpfix"),
        slow("untied", "--world-size 2 --resident --param-dtype bf16", "fsdpfix"),
        slow("untied", "--world-size 2 --rank 0", "fsdpfix per_block"),
        slow("untied", "--world-size 4 --fsdp-size 2 --targets q_proj", "fsdpfix per_block"),
        slow("untied", "--world-size 2 --config no-reshard.yaml", "fsdpfix per_block"),
        slow("tied", "--world-size 2 --config by-size.yaml", "fsdpfix"),
        slow("untied", "--world-size 2 --adapter saved-head --dtype bf16", "fsdpfix"),
        slow("untied", "--world-size 2 --adapter last-block", "fsdpfix per_block"),
        slow("tied", "--world-size 2 --adapter last-block", "fsdpfix"),
        slow("untied", "--world-size 2 --adapter on-ends", "fsdpfix"),
        slow(
            "untied", "--world-size 2 --replicate-adapters --resident --param-dtype bf16", "fsdpfix"
        ),
        slow("tied", "--world-size 4 --fsdp-size 2 --replicate-adapters", "fsdpfix"),
        slow("untied", "--world-size 2 --adapter saved-head --replicate-adapters", "fsdpfix"),
        slow("t5", "--world-size 2", "fsdpfix per_block"),
        slow("bert", "--world-size 2", "fsdpfix"),
        slow("llava", "--world-size 2", "fsdpfix"),
    ],
)
def test_the_plan_equals_a_real_run(config, flags, layouts, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    CONFIGS[config]().save_pretrained("model")
    for name, settings in ADAPTERS.items():
        m.lora_config(**settings).save_pretrained(name)
    (tmp_path / "no-reshard.yaml").write_text("reshard_after_forward: false")
    (tmp_path / "by-size.yaml").write_text("min_num_params: 3000")
    argv = ["plan", "model", "--json", *flags.split()]
    assert main(argv) == 0
    facts = json.loads(capfd.readouterr().out)
    request = read_options(parser.parser().parse_args(argv))

    def measure(layout, rank):
        torch.manual_seed(0)
        model = shard(request.recipe.build().to(device()), request, facts, layout)
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
        batch = (m.image_on_one_rank if config == "llava" else m.text)(torch.Generator(), 0, rank)
        batch = {name: value.to(device()) for name, value in batch.items()}
        for _ in range(2):
            optimizer.zero_grad()
            with count_collectives() as counted:
                model(**batch).loss.backward()
            optimizer.step()
        moments = [s[key] for s in optimizer.state.values() for key in ("exp_avg", "exp_avg_sq")]
        memory = {
            "weights": total_bytes(model.parameters()),
            "gradients": total_bytes(p.grad for p in model.parameters() if p.grad is not None),
            "optimizer": total_bytes(moments),
        }
        return counted.calls, counted.bytes, memory

    def on_rank(rank):
        return {layout: measure(layout, rank) for layout in layouts.split()}

    for layout, (calls, sizes, memory) in run_ranks(on_rank, facts["world_size"])[0].items():
        real = {kind: {"calls": calls[key], "bytes": sizes[key]} for kind, key in KINDS.items()}
        real |= {"collectives": sum(calls.values()), "bytes": sum(sizes.values())}
        assert facts["step"][layout] == real, layout
        if layout == "fsdpfix" and config != "llava":  # its tower's last norm gets no gradient
            assert memory.items() <= facts["memory_per_rank"].items()


@pytest.mark.slow
@needs_bitsandbytes
def test_a_suggested_budget_keeps_real_4_bit_blocks_resident(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("USE_HUB_KERNELS", "0")
    m.llama_config().save_pretrained(tmp_path)
    flags = "--world-size 2 --json --load-in-4bit --rank 2 --targets q_proj"
    flags += " --tokens 1 --tflops 100 --bandwidth 1GB/s"

    def plan(budget):
        assert main(["plan", str(tmp_path), *flags.split(), "--resident", budget]) == 0
        return json.loads(capfd.readouterr().out)

    suggested = plan("0")["estimate"]["resident"]["budget"]
    planned = {budget: plan(budget)["step"]["fsdpfix"]["all_gather"] for budget in ("0", suggested)}
    assert planned[suggested]["calls"] == 3  # the root, the embedding and the head

    def measure(budget):
        torch.manual_seed(0)
        base = m.quantized(hf.LlamaForCausalLM(m.llama_config()).to(device()), torch.float32)
        model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["q_proj"]))
        fsdpfix.apply_fsdp2(model, resident=budget)
        ids = torch.ones(1, 4, dtype=torch.long, device=device())
        for _ in range(2):
            with count_collectives() as counted:
                model(input_ids=ids, labels=ids).loss.backward()
        return {"calls": counted.calls["allgather"], "bytes": counted.bytes["allgather"]}

    assert run_ranks(lambda rank: {budget: measure(budget) for budget in planned})[0] == planned
