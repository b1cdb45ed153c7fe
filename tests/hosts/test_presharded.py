"""Trainer, accelerate and hand-written loops on models that get adapters after sharding."""

# ruff: noqa: E402

import os

import pytest
import torch
import torch.distributed as dist

transformers = pytest.importorskip("transformers", "5.27")
accelerate = pytest.importorskip("accelerate", "1.16")

import peft
from harness import RankError, layouts, parallel, run_alone, run_ranks
from harness.oracle import adamw
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import fsdpfix
from fsdpfix import FsdpFixError
from fsdpfix.fsdp2.runtime import runtimes_in

from . import hf
from .common import distance, let_accelerate_shard, trainables

pytestmark = pytest.mark.slow


def extra(*values):
    return pytest.param(*values, marks=pytest.mark.extra)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return parallel.saved(lambda: parallel.llama(num_hidden_layers=2), folder)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return parallel.saved(lambda: parallel.moe(num_hidden_layers=2), tmp_path_factory.mktemp("moe"))


def config_for(base):
    return parallel.lora_config(experts="moe" in os.path.basename(base), task_type="CAUSAL_LM")


def adapted(base, layout=None, how="get_peft_model"):
    if how == "from_pretrained" and layout:
        torch.manual_seed(1)
        sizes = parallel.distributed_config(layout)
        return fsdpfix.from_pretrained(base, adapter=config_for(base), distributed_config=sizes)
    model = parallel.load(base, layout)
    torch.manual_seed(1 + (dist.get_rank() if layout == "fsdp" else 0))
    if how == "add_adapter":
        model.add_adapter(config_for(base))
        return model
    model = peft.get_peft_model(model, config_for(base))
    return fsdpfix.apply_fsdp2(model) if how == "apply_fsdp2" and layout else model


def arguments(folder, layout, fsdp=None, cls=TrainingArguments, **options):
    batch = hf.BATCH // (len(parallel.batches(layout)[0]) if layout else 1)
    options = {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": 2,
        "save_strategy": "steps",
        "save_steps": 2,
        **options,
    }
    return hf.arguments(cls, folder, fsdp, **options)


def rows(count):
    """Of different lengths, so that a mean of the ranks' means would be wrong."""
    found = hf.rows(count)
    for number, row in enumerate(found):
        row["labels"][: 1 + number % 5] = -100
    return found


def train(base, folder, layout=None, how="get_peft_model", resume=None, **options):
    args, model = arguments(folder, layout, **options), adapted(base, layout, how)
    start, optimizer = {} if layout else trainables(model), None
    if how == "own_optimizer":
        optimizer = adamw([param for param in model.parameters() if param.requires_grad])
    trainer = Trainer(
        model, args, train_dataset=rows(24), eval_dataset=hf.rows(6), optimizers=(optimizer, None)
    )
    trainer.train(resume_from_checkpoint=resume and str(resume / "checkpoint-2"))
    trainer.save_model(str(folder / "final"))
    model.save_pretrained(folder / "again")
    predicted = trainer.predict(hf.rows(6))
    seen = [predicted.metrics["test_loss"], *abs(predicted.predictions).mean((1, 2))]
    return trainables(model), start, [*hf.grad_norms(trainer), *seen]


def assert_same(results, expected):
    for weights, _, seen in results:
        assert distance(weights, *expected[:2]) < 2e-4
        assert seen == pytest.approx(expected[2], rel=1e-4)


def assert_saved(folder, expected):
    from safetensors.torch import load_file

    for name in ("final", "again", "checkpoint-3"):
        got, want = (load_file(f / name / "adapter_model.safetensors") for f in (folder, expected))
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("layout", "then", "how", "options"),
    [
        ("tp2-ep2", "ep4", "get_peft_model", {}),
        extra("tp2", "fsdp", "get_peft_model", {}),
        extra("ep2", "tp2-ep2", "get_peft_model", {}),
        extra("fsdp", "tp2", "add_adapter", {}),
        extra("hybrid", "tp4", "own_optimizer", {}),
        extra("tp2", "tp2", "apply_fsdp2", {"activation_checkpointing": True}),
        extra("ep4", "hybrid-ep2", "from_pretrained", {}),
        extra("tp2", "fsdp", "get_peft_model", {"fsdp": 2}),
        extra(
            "tp2-ep2",
            "ep2",
            "get_peft_model",
            {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
            | {"greater_is_better": True},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_trainer_trains_saves_and_resumes_on_another_layout(
    layout, then, how, options, llama, moe, tmp_path
):
    base, first, second = moe if "ep" in layout else llama, tmp_path / "a", tmp_path / "b"
    expected = run_alone(lambda: train(base, tmp_path / "alone", None, how, **options))
    fsdpfix.patch("trainer")
    assert_same(run_ranks(lambda _: train(base, first, layout, how, **options), 4), expected)
    assert_saved(first, tmp_path / "alone")
    resumed = run_ranks(lambda _: train(base, second, then, how, first, **options), 4)
    assert_same(resumed, expected)


@pytest.mark.extra
def test_trainer_resumes_from_one_process(llama, tmp_path):
    expected = run_alone(lambda: train(llama, tmp_path))
    fsdpfix.patch("trainer")
    resumed = run_ranks(lambda _: train(llama, tmp_path / "on", "tp2", resume=tmp_path), 4)
    assert_same(resumed, expected)


@pytest.mark.extra
def test_unpatched_trainer_refuses_checkpoints_and_fails_on_experts(moe, tmp_path):
    def run(rank):
        with pytest.raises(ValueError, match="Resuming is not supported"):
            train(moe, tmp_path, "ep2")
        with pytest.raises(RuntimeError, match="DTensor"):
            train(moe, tmp_path, "ep2", save_strategy="no")

    run_ranks(run, 4)


@pytest.mark.extra
def test_trainer_refuses_pipeline_parallelism(llama, tmp_path):
    def run(rank):
        args = hf.arguments(TrainingArguments, tmp_path, None)
        sizes = DistributedConfig(pp_size=2)
        base = transformers.AutoModelForCausalLM.from_pretrained(llama, distributed_config=sizes)
        model = peft.get_peft_model(base, config_for(llama))
        with pytest.raises(FsdpFixError, match="pp_size=2"):
            Trainer(model, args, train_dataset=hf.rows()).train()

    fsdpfix.patch("trainer")
    run_ranks(run)


def cut_by_hand(base, mesh):
    model = parallel.load(base)
    plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel()}
    for layer in model.model.layers:
        parallelize_module(layer.mlp, mesh, plan | {"down_proj": RowwiseParallel()})
    return model


def sharded_by_hand(base):
    """Only the blocks: plain FSDP2 cannot run a prompt on a sharded embedding."""
    model = parallel.load(base)
    for module in model.model.layers:
        fully_shard(module)
    return model


def loop(model, optimizer, numbers, clip=fsdpfix.clip_grad_norm_, before_step=lambda: None):
    for step in range(3):
        for number in numbers:
            (model(**layouts.batch(step, number)).loss / len(numbers)).backward()
        before_step()
        clip(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return trainables(model)


def optimizer_for(model):
    return adamw([param for param in model.parameters() if param.requires_grad])


def loop_alone(base, count, weights=None):
    def run():
        model = adapted(base)
        model.load_state_dict(weights or {}, strict=False)
        start = trainables(model)
        return loop(model, optimizer_for(model), range(count)), start

    return run_alone(run)


@pytest.mark.parametrize(
    ("source", "layout", "has_plugin", "fault"),
    [
        ("parallelize_module", "tp2", True, "ReplicateParallel"),
        extra("transformers", "tp2", True, "ReplicateParallel"),
        extra("transformers", "tp2", False, "differ"),
        extra("transformers", "ep2", True, ""),
        extra("fully_shard", "fsdp", True, "differ"),
    ],
)
def test_accelerate_prepares_it(source, layout, has_plugin, fault, llama, moe):
    base, count = moe if "ep" in layout else llama, 2 if layout == "tp2" else 4

    def run(rank, patched):
        os.environ.update(LOCAL_WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
        let_accelerate_shard()
        plugin = accelerate.FullyShardedDataParallelPlugin(
            fsdp_version=2, cpu_ram_efficient_loading=False
        )
        sizes = accelerate.ParallelismConfig(dp_shard_size=count, tp_size=4 // count)
        accelerator = accelerate.Accelerator(
            fsdp_plugin=plugin if has_plugin else None, parallelism_config=sizes
        )
        if source == "transformers":
            model = adapted(base, layout)
        else:
            mesh = accelerator.torch_device_mesh
            model = cut_by_hand(base, mesh["tp"]) if layout == "tp2" else sharded_by_hand(base)
            torch.manual_seed(1 + rank * (layout == "fsdp"))
            model = peft.get_peft_model(model, config_for(base))
        model, optimizer = accelerator.prepare(model, optimizer_for(model))
        assert bool(runtimes_in(model)) == patched
        start = trainables(model)
        return loop(model, optimizer, [rank * count // 4], accelerator.clip_grad_norm_), start

    def check(patched):
        results = run_ranks(lambda rank: run(rank, patched), 4)
        expected = loop_alone(base, count, results[0][1])
        for weights, _ in results:
            assert distance(weights, *expected) < 2e-4, "the weights differ"

    with pytest.raises((RankError, AssertionError), match=fault or None):
        check(False)
    fsdpfix.patch("accelerate")
    check(True)


def by_transformers(base, **sizes):
    config = DistributedConfig(**sizes or {"fsdp_size": 2})
    return transformers.AutoModelForCausalLM.from_pretrained(base, distributed_config=config)


def add_adapter(model, config):
    model.add_adapter(config)
    return model


def test_a_loop_that_would_train_an_adapter_on_each_rank_is_stopped(llama, tmp_path):
    config = config_for(llama)
    prompt = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    ways = [
        lambda model: peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True),
        lambda model: peft.get_peft_model(model, prompt),
        lambda model: add_adapter(model, config),
        lambda model: peft.inject_adapter_in_model(config, model),
        lambda model: peft.get_peft_model(model, config),
    ]

    def run(rank):
        torch.manual_seed(1)
        model = ways[-1](by_transformers(llama))
        stock = loop(model, optimizer_for(model), [rank])
        fsdpfix.patch("peft")
        for number, add in enumerate(ways):
            model = (sharded_by_hand if number % 2 else by_transformers)(llama)
            torch.manual_seed(1)
            start = trainables(model := add(model))
            with pytest.raises(FsdpFixError, match=r"gradients of .*fsdpfix.apply_fsdp2\(model\)"):
                loop(model, optimizer_for(model), [rank])
            layouts.assert_same(trainables(model), start)
        fsdpfix.apply_fsdp2(model).zero_grad()
        return stock, loop(model, optimizer_for(model), [rank])

    run_alone(lambda: adapted(llama).save_pretrained(tmp_path))
    expected = loop_alone(llama, 2)
    (stock, ours), (other, _) = run_ranks(run)
    assert distance(stock, other, expected[1]) > 0.1
    assert distance(ours, *expected) < 2e-4


def test_loops_that_are_right_without_the_patch_still_run(llama):
    def average(params):
        for param in params:
            dist.all_reduce(param.grad)
            param.grad /= 2

    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, config_for(llama))

    def build(**sizes):
        model = by_transformers(llama, **sizes)
        with torch.no_grad():  # it leaves the head and the last norm unsharded
            model(**layouts.batch(0, 0))
        model = with_lora(model)
        fsdpfix.purge_fsdp(model)
        return model, [param for param in model.parameters() if param.requires_grad]

    def run(rank):
        stock, params = build()
        assert len(params) == len(trainables(stock)) + 2
        fsdpfix.patch("peft")
        model, params = build()
        assert len(params) == len(trainables(model))
        found = [loop(model, adamw(params), [rank], before_step=lambda: average(params))]

        model, params = build()
        optimizer = adamw(params)
        optimizer.register_step_pre_hook(lambda *args: average(params))
        loop(model, optimizer, [rank], lambda *args: None)

        model = with_lora(by_transformers(llama))
        for name, module in model.named_modules():
            if name.endswith(("lora_A.default", "lora_B.default")):
                fully_shard(module)
        found.append(loop(model, optimizer_for(model), [rank]))
        model, params = build(tp_size=2)
        loop(model, torch.optim.SGD(params, 0.1, foreach=False), [0], lambda *args: None)
        return found

    expected = loop_alone(llama, 2)
    for weights in run_ranks(run)[1]:
        assert distance(weights, *expected) < 2e-4
