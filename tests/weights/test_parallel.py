"""The weights calls under tensor and expert parallelism, against one unsharded process."""

import json

import peft
import pytest
import torch
import torch.distributed as dist
from harness import count_collectives, device, oracle, parallel, run_alone, run_ranks
from harness.layouts import assert_same, batch, logits, peft_state, refusal
from torch import nn

import fsdpfix
from fsdpfix.compat import tensors
from fsdpfix.hosts.accelerate import model_files, optimizer_files
from fsdpfix.hosts.accelerate.accelerate_folder import Place
from fsdpfix.weights import fingerprint, host_saving
from fsdpfix.weights.merging import in_place
from fsdpfix.weights.shards.view import View

slow, extra = pytest.mark.slow, pytest.mark.extra
pytestmark = [parallel.needs_transformers, pytest.mark.filterwarnings("ignore")]
CLOSE = {"rtol": 1e-4, "atol": 2e-5}


def base_for(layout, folder):
    build = parallel.moe if "ep" in layout else parallel.llama
    return parallel.saved(lambda: build(num_hidden_layers=2), folder / "base")


def start(base, layout, config, seed=0, **options):
    """With no layout, PEFT's own model. Only the first rank has the `seed`."""
    if layout is None:
        model = parallel.load(base)
        torch.manual_seed(seed)
        return peft.get_peft_model(model, config)
    torch.manual_seed(seed + 100 * dist.get_rank())
    sizes = None if layout == "ours" else parallel.SIZES[layout]
    return fsdpfix.from_pretrained(base, adapter=config, distributed_config=sizes, **options)


def adamw(model):
    return oracle.adamw([param for param in model.parameters() if param.requires_grad])


def train(model, optimizer, layout, steps):
    """Each step takes the same rows, however many ranks share them."""
    every, mine = parallel.batches(layout.replace("ours", "fsdp")) if layout else ([0], 0)
    for step in steps:
        rows = torch.cat([batch(step, at)["input_ids"] for at in range(4)]).chunk(len(every))[mine]
        model(input_ids=rows, labels=rows).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def merged(model):
    return {name: value.cpu() for name, value in fsdpfix.iter_merged_weights(model)}


def prints(model):
    view = View(model)
    return fingerprint.compute(view, ()), fingerprint.sums(view), fingerprint.sums_of_adapted(view)


def check_exports(layout, tmp_path, **options):
    base, config = base_for(layout, tmp_path), parallel.lora_config("ep" in layout)

    def before():
        model = start(base, None, config, seed=7)
        model.save_pretrained(tmp_path / "other")
        second = start(base, None, config, seed=8)
        second.save_pretrained(tmp_path / "late")
        return peft_state(model), peft_state(second), prints(model)

    def sharded(rank):
        model = start(base, layout, config, **options)
        train(model, adamw(model), layout, [0])
        state, weights = fsdpfix.adapter_state_dict(model), merged(model)
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        fsdpfix.save_merged(model, tmp_path / "merged")
        with count_collectives() as seen:
            marks = prints(model)
        assert seen.calls.keys() == {"allreduce"}
        with fsdpfix.gathered(model):
            assert_same(fsdpfix.adapter_state_dict(model), state)
            assert_same(merged(model), weights)
            assert prints(model) == marks
        view = View(model)
        clone = host_saving.gathered_clone(view, host_saving.wanted(view), None)
        if rank == 0:
            clone.save_pretrained(tmp_path / "host")
        unmerged = dict(in_place.unmerged_weights(model))
        fsdpfix.load_adapter(model, tmp_path / "late", "second")
        fsdpfix.load_adapter(model, tmp_path / "other")
        assert_same(fsdpfix.adapter_state_dict(model, "second"), late)
        loaded = fsdpfix.adapter_state_dict(model, "default")
        return state, weights, marks, unmerged, loaded, logits(model)

    def after():
        outputs = {}
        for name in ("adapter", "host", "other"):
            model = peft.PeftModel.from_pretrained(parallel.load(base), tmp_path / name)
            outputs[name] = logits(model)
        outputs["merged"] = logits(parallel.load(tmp_path / "merged"))
        model = start(base, None, config)
        train(model, adamw(model), None, [0])
        found = peft_state(model), logits(model), model.merge_and_unload().state_dict()
        return *found, outputs, parallel.load(base).state_dict()

    other, late, marks = run_alone(before)
    results = run_ranks(sharded, 4)
    state, trained, weights, outputs, unmerged = run_alone(after)
    for got in results:
        assert_same(got[0], state, **CLOSE)
        assert_same(got[1], weights, **CLOSE)
        assert got[2] == marks
        assert_same(got[3], unmerged)
        assert_same(got[4], other)
        torch.testing.assert_close(got[5], outputs["other"], **CLOSE)
    for name in ("adapter", "host", "merged"):
        torch.testing.assert_close(outputs[name], trained, rtol=1e-4, atol=1e-4)
    assert "distributed_config" not in json.loads((tmp_path / "merged/config.json").read_text())


@pytest.mark.parametrize(
    "layout",
    [
        "tp2-ep2",
        *(pytest.param(k, marks=[slow, extra]) for k in parallel.SIZES if k != "tp2-ep2"),
    ],
)
def test_exports(layout, tmp_path):
    check_exports(layout, tmp_path)


@slow
@extra
@pytest.mark.parametrize("layout", ["tp2", "ep2"])
def test_exports_of_replicated_adapters(layout, tmp_path):
    check_exports(layout, tmp_path, replicate_adapters=True)


@slow
@pytest.mark.parametrize(
    "layouts",
    [
        ("tp2-ep2", "ours"),
        pytest.param(("fsdp", "tp2", "tp2", "tp4", "hybrid"), marks=extra),
        pytest.param(("ours", "ep2", "ep2", "ep4", "tp2-ep4", "hybrid-ep2"), marks=extra),
    ],
    ids=",".join,
)
def test_resuming_from_layout_to_layout(layouts, tmp_path):
    """One process takes the first step and the last, and each layout one between."""
    base, path = base_for(",".join(layouts), tmp_path), tmp_path / "checkpoint"
    config = parallel.lora_config("ep" in ",".join(layouts))

    def one_step(layout, step):
        model = start(base, layout, config, seed=step)
        optimizer = adamw(model)
        trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if step:
            for name, copy in fsdpfix.load_checkpoint(model, optimizer, path).items():
                assert tensors.local(copy).cpu().equal(tensors.local(trained[name]).cpu()), name
        train(model, optimizer, layout, [step])
        copies = {name: param.detach().clone() for name, param in trained.items()}
        dtensors = {k: v for k, v in copies.items() if tensors.is_dtensor(v)}
        fsdpfix.save_checkpoint(model, optimizer, path, extra=dtensors)
        return fsdpfix.adapter_state_dict(model)

    def unbroken():
        model = start(base, None, config)
        train(model, adamw(model), None, range(len(layouts) + 2))
        return peft_state(model)

    run_alone(lambda: one_step(None, 0))
    run_ranks(lambda rank: [one_step(each, at) for at, each in enumerate(layouts, 1)], 4)
    got, want = run_alone(lambda: (one_step(None, len(layouts) + 1), unbroken()))
    assert_same(got, want, rtol=1e-3, atol=1e-4)


@slow
def test_state_of_each_rank(tmp_path):
    base, config = base_for("tp2", tmp_path), parallel.lora_config()

    def build(layout, mark):
        model = start(base, layout, config)
        model.register_buffer("seen", torch.tensor(float(mark), device=device()))
        return model, adamw(model)

    def run(rank):
        model, optimizer = build("fsdp", rank)
        torch.manual_seed(rank)
        fsdpfix.save_checkpoint(model, optimizer, tmp_path / "fsdp")
        # Ranks that share a batch must not get different buffers or dropout.
        model, optimizer = build("tp2", -1)
        torch.manual_seed(rank // 2 + 10)
        before = torch.get_rng_state()
        with pytest.warns(UserWarning, match="seen differed"):
            fsdpfix.load_checkpoint(model, optimizer, tmp_path / "fsdp")
        assert model.seen == 0 and torch.get_rng_state().equal(before)

        model.seen.fill_(rank // 2)
        api, mesh = tensors.dtensor_api(), max(View(model).meshes, key=lambda m: m.ndim)["tp"]
        cut = api.distribute_tensor(torch.arange(6.0), mesh, [api.Shard(0)])
        fsdpfix.save_checkpoint(model, optimizer, tmp_path / "tp", extra=cut)
        before = torch.get_rng_state()
        resumed, second = build("tp2", -1)
        back = fsdpfix.load_checkpoint(resumed, second, tmp_path / "tp")
        assert resumed.seen == rank // 2 and torch.get_rng_state().equal(before)
        assert back.to_local().equal(cut.to_local())

    run_ranks(run, 4)


@slow
@extra
def test_a_hosts_checkpoint_resumes_on_another_layout(tmp_path):
    base, config = base_for("ep", tmp_path), parallel.lora_config(experts=True)

    def run(rank):
        optimizer = adamw(model := start(base, "tp2-ep2", config))
        train(model, optimizer, "tp2-ep2", [1])
        for root in (None, "state"):  # accelerate's two formats
            places = [Place(tmp_path / f"{each}-{root}", root) for each in ("model", "optimizer")]
            model_files.save(View(model), places[0], peft_keys=True)
            optimizer_files.save(View(model), optimizer, places[1])
            second = adamw(resumed := start(base, "ep4", config, seed=1))
            model_files.load(View(resumed), places[0])
            optimizer_files.load(View(resumed), second, places[1])
            train(model, optimizer, "tp2-ep2", [2])
            train(resumed, second, "ep4", [2])
            assert_same(*map(fsdpfix.adapter_state_dict, (resumed, model)), **CLOSE)

    run_ranks(run, 4)


@slow
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("tp2", {"init_lora_weights": "pissa_niter_2"}),
        pytest.param("tp2", {"init_lora_weights": "olora"}, marks=extra),
        pytest.param("tp4", {"init_lora_weights": "pissa"}, marks=extra),
        pytest.param("ep2", {"init_lora_weights": "pissa"}, marks=extra),
        pytest.param("fsdp", {"use_dora": True}, marks=extra),
        pytest.param("tp2", {"modules_to_save": ["lm_head", "embed_tokens"]}, marks=extra),
        pytest.param("tp4", {"modules_to_save": ["lm_head"]}, marks=extra),
        pytest.param("ep2", {"modules_to_save": ["input_layernorm", "norm"]}, marks=extra),
    ],
    ids=str,
)
def test_adapters_that_read_the_base(layout, options, tmp_path):
    base = base_for(layout, tmp_path)
    config = parallel.lora_config(target_modules=["q_proj", "o_proj"], **options)

    def run(layout):
        model = start(base, layout, config)
        first = fsdpfix.adapter_state_dict(model), dict(in_place.unmerged_weights(model))
        train(model, adamw(model), layout, [0])
        return *first, merged(model)

    want = run_alone(lambda: run(None))
    for got in run_ranks(lambda rank: run(layout), 4):
        for pair in zip(got, want, strict=True):
            assert_same(*pair, **CLOSE)


@slow
def test_loading(tmp_path):
    base = parallel.saved(lambda: parallel.moe(moe_intermediate_size=256), tmp_path / "base")
    config = parallel.lora_config(experts=True)

    def run(rank):
        def load(sizes, **options):
            return fsdpfix.from_pretrained(base, distributed_config=sizes, **options)

        sizes = parallel.distributed_config("ep2")
        mesh = dist.device_mesh.init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp"))
        assert "Pipeline parallelism" in refusal(load, {"pp_size": 2, "tp_size": 2})
        assert "own mesh" in refusal(load, sizes, fsdp_kwargs={"mesh": mesh})
        assert "is for 2 ranks" in refusal(load, {"tp_size": 2})
        assert "no tp_sise" in refusal(load, {"tp_sise": 4})
        assert "is a int" in refusal(load, 4)
        assert "distributed_config" in refusal(load, None, tp_plan="auto")
        quantized = {"quant_method": "bitsandbytes", "load_in_4bit": True}
        assert "quantised with" in refusal(load, sizes, quantization_config=quantized)
        assert "differ" in refusal(load, sizes if rank else {"fsdp_size": 4})
        assert not load({"tp_size": 1}).is_distributed_loading_by_transformers

        with count_collectives() as seen:
            model = load(sizes, adapter=config)
        assert (
            seen.bytes["allgather"] < 100_000
        )  # pickles alone: the least stack of experts is 262 kB
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        again = load(parallel.SIZES["tp2-ep4"], adapter=tmp_path / "adapter")
        assert_same(*map(fsdpfix.adapter_state_dict, (again, model)))
        assert_same(merged(load(sizes)), parallel.load(base).state_dict())

    run_ranks(run, 4)


@slow
@extra
@pytest.mark.parametrize("ours", [False, True], ids=["stock", "taken over"])
def test_a_base_that_torch_has_cut_and_that_is_trained(ours, tmp_path):
    """Three rows are divided unevenly, once tensor parallelism has halved the six."""

    def build(cut):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 8), nn.Linear(8, 3))
        model.to(device())
        if cut:
            from torch.distributed.fsdp import fully_shard
            from torch.distributed.tensor import parallel as tp

            names = {"mesh_dim_names": ("dp", "tp")}
            mesh = dist.device_mesh.init_device_mesh(device().type, (2, 2), **names)
            plan = {"0": tp.ColwiseParallel(), "2": tp.RowwiseParallel()}
            tp.parallelize_module(model, mesh["tp"], plan)
            fsdpfix.apply_fsdp2(model) if ours else fully_shard(model, mesh=mesh["dp"])
        return model, adamw(model)

    def one_step(cut, step, saves=True):
        model, optimizer = build(cut)
        if step and saves:
            fsdpfix.load_checkpoint(model, optimizer, tmp_path)
        for at in [step] if saves else range(step + 1):
            model(torch.linspace(-1, at, 10, device=device()).view(2, 5)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        if saves:
            fsdpfix.save_checkpoint(model, optimizer, tmp_path)
        return merged(model)

    run_alone(lambda: one_step(False, 0))
    run_ranks(lambda rank: one_step(True, 1), 4)
    assert_same(*run_alone(lambda: (one_step(False, 2), one_step(False, 2, False))), **CLOSE)
