"""Lightning's Trainer and Fabric, through `ModelParallelStrategy`. They need no patch."""

import copy
import importlib
import os

import pytest

pytest.importorskip("lightning", "2.4")

import lightning
import peft
import torch
import torch.distributed as dist
from harness import device, needs_fsdp2, run_alone, run_ranks
from harness.layouts import assert_same, batch, logits, lora_llama, refusal, seeded
from harness.oracle import adamw
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from safetensors.torch import load_file
from scenarios import models
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

import fsdpfix
from fsdpfix.compat import fsdp2

from .common import distance, run_example, trainables, units

pytestmark = [pytest.mark.extra, needs_fsdp2]
FILE, CLIP, MICRO = "adapter_model.safetensors", 0.05, 2
OPTIONS = {"plain": {}, "resident": {"resident": True}, "replicated": {"replicate_adapters": True}}
options = pytest.mark.parametrize("option", OPTIONS)
formats = pytest.mark.parametrize("distributed", [True, False], ids=["distributed", "full"])


def launched():
    """What both take, on ranks that are running already."""
    os.environ.update(MASTER_ADDR="127.0.0.1", GROUP_RANK="0")
    count = dist.get_world_size()
    return {"accelerator": device().type, "devices": count, "plugins": [TorchElasticEnvironment()]}


def make_fabric(shard, *, tp=1, distributed=True, precision="32-true", package="lightning.fabric"):
    api = importlib.import_module(package)
    strategy = api.strategies.ModelParallelStrategy(
        shard, dist.get_world_size() // tp, tp, save_distributed_checkpoint=distributed
    )
    fabric = api.Fabric(strategy=strategy, precision=precision, **launched())
    fabric.launch()
    return fabric


def sharding(option="plain", **kwargs):
    def shard(model, mesh):
        return fsdpfix.apply_fsdp2(model, {"mesh": mesh, **kwargs}, **OPTIONS[option])

    return shard


def optimizer_for(model):
    return adamw([param for param in model.parameters() if param.requires_grad])


def set_up(fabric, seed=0):
    model = fabric.setup(seeded(lora_llama, seed))
    assert units(model)
    return model, fabric.setup_optimizers(optimizer_for(model))


def train(fabric, model, optimizer, steps, clip=None, tp=1):
    for step in steps:
        for micro in range(MICRO):
            with fabric.no_backward_sync(model, enabled=micro < MICRO - 1):
                loss = model(**batch(MICRO * step + micro, fabric.global_rank // tp)).loss
                fabric.backward(loss / MICRO)
        if clip:
            clip(model, CLIP)
        else:
            fabric.clip_gradients(model, optimizer, max_norm=CLIP)
        optimizer.step()
        optimizer.zero_grad()
    return trainables(fsdpfix.unwrap(model))


def oracle(precision="32-true", folder=None):
    """The adapter after three steps of one process, and before them."""

    def run():
        model = seeded(lora_llama).to(device())
        model = model.bfloat16() if precision == "bf16-true" else model
        start, optimizer = trainables(model), optimizer_for(model)
        for step in range(3):
            for at in range(2 * MICRO):
                with torch.autocast(device().type, torch.bfloat16, precision == "bf16-mixed"):
                    loss = model(**batch(MICRO * step + at // 2, at % 2)).loss
                (loss / MICRO / 2).backward()
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP) > CLIP
            optimizer.step()
            optimizer.zero_grad()
        end = trainables(model)
        if folder:
            model.save_pretrained(folder / "adapter")
            model.merge_and_unload().save_pretrained(folder / "merged")
        return end, start

    return run_alone(run)


def assert_trained(results, precision="32-true", folder=None):
    want, start = oracle(precision, folder)
    for got in results:
        assert distance(got, want, start) < (2e-4 if precision == "32-true" else 0.1)


@options
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_fabric_accumulates_and_clips(option, precision):
    def run(rank):
        fabric = make_fabric(sharding(option), precision=precision)
        return train(fabric, *set_up(fabric), range(3))

    assert_trained(run_ranks(run), precision)


def test_the_default_sizes_are_refused_unless_the_model_is_cut():
    def run(rank):
        assert "'tensor_parallel'" in refusal(set_up, make_fabric(sharding(), tp=2))

    run_ranks(run)


def test_beside_tensor_parallelism():
    from torch.distributed.tensor import parallel

    def shard(model, mesh):
        styles = {
            "gate_proj": parallel.ColwiseParallel(),
            "up_proj": parallel.ColwiseParallel(),
            "down_proj": parallel.RowwiseParallel(),
        }
        for layer in model.get_base_model().model.layers:
            parallel.parallelize_module(layer.mlp, mesh["tensor_parallel"], styles)
        return sharding()(model, mesh)

    def run(rank):
        fabric = make_fabric(shard, tp=2)
        return train(fabric, *set_up(fabric), range(3), fsdpfix.clip_grad_norm_, tp=2)

    assert_trained(run_ranks(run, 4))


@options
@formats
def test_fabric_resumes_from_its_own_checkpoint(option, distributed, tmp_path):
    def run(rank):
        fabric = make_fabric(sharding(option), distributed=distributed)
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer, range(2))
        fabric.save(tmp_path / "saved", {"model": model, "optimizer": optimizer})
        model, optimizer = set_up(fabric, seed=1)
        logits(model)  # resident weights must not outlive the load
        fabric.load(tmp_path / "saved", {"model": model, "optimizer": optimizer})
        return train(fabric, model, optimizer, [2])

    assert_trained(run_ranks(run))


@options
@formats
def test_fabric_fills_a_model_from_meta(option, distributed, tmp_path):
    def run(rank):
        fabric = make_fabric(sharding(option), distributed=distributed)
        fabric.save(tmp_path / "saved", {"model": set_up(fabric)[0]})
        with fabric.init_module(empty_init=True):
            model = peft.get_peft_model(models.llama(), models.lora_config())
        assert all(param.is_meta for param in model.parameters())
        model = fabric.setup(model)
        optimizer = fabric.setup_optimizers(optimizer_for(model))
        fabric.load(tmp_path / "saved", {"model": model})
        return train(fabric, model.to(device()), optimizer, range(3))

    assert_trained(run_ranks(run))


def test_an_adapter_that_fabric_initialises_changes_nothing(tmp_path):
    def run(rank):
        fabric, base = make_fabric(sharding()), seeded(models.llama)
        with fabric.init_module(empty_init=True):
            model = peft.get_peft_model(models.llama(), peft.LoraConfig())
        model = fabric.setup(model)
        loaded = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig()).state_dict()
        frozen = {key: value for key, value in loaded.items() if "lora_" not in key}
        options = StateDictOptions(full_state_dict=True, strict=False)
        set_model_state_dict(fsdpfix.unwrap(model), frozen, options=options)
        torch.testing.assert_close(logits(model), logits(base.to(device())))

    run_ranks(run)


def save_all(model, folder):
    fsdpfix.save_adapter(model, folder / "got" / "adapter")
    fsdpfix.save_merged(model, folder / "got" / "merged")


def assert_same_files(folder):
    for name in f"adapter/{FILE}", "merged/model.safetensors":
        assert_same(load_file(folder / "got" / name), load_file(folder / name), atol=1e-5)
    assert (folder / "got" / "merged" / "config.json").is_file()


@options
def test_fsdpfix_takes_fabrics_wrappers(option, tmp_path):
    def run(rank):
        fabric = make_fabric(sharding(option))
        model, optimizer = set_up(fabric)
        train(fabric, model, optimizer, range(2), fsdpfix.clip_grad_norm_)
        fsdpfix.save_checkpoint(model, optimizer, tmp_path / "saved")
        bare = fsdpfix.apply_fsdp2(seeded(lora_llama))
        fsdpfix.load_checkpoint(bare, optimizer_for(bare), tmp_path / "saved")
        torch.testing.assert_close(logits(bare), logits(model))
        model, optimizer = set_up(fabric)
        fsdpfix.load_checkpoint(model, optimizer, tmp_path / "saved")
        got = train(fabric, model, optimizer, [2], fsdpfix.clip_grad_norm_)
        save_all(model, tmp_path)
        model.save_pretrained(tmp_path / "own")
        other = set_up(fabric)[0]
        fsdpfix.load_adapter(other, tmp_path / "got" / "adapter")
        want = logits(model)
        with fsdpfix.gathered(other):
            if rank == 0:
                torch.testing.assert_close(logits(other), want)
                other.generate(input_ids=batch(0)["input_ids"], max_new_tokens=2)
        return got

    assert_trained(run_ranks(run), folder=tmp_path)
    assert_same_files(tmp_path)
    assert_same(load_file(tmp_path / "own" / FILE), load_file(tmp_path / "got/adapter" / FILE))


class Scorer(torch.nn.Module):
    frozen_head = None

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1, bias=False)

    def forward(self, x):
        raise AssertionError

    def score(self, x):
        return self.layer(x).sum()


@pytest.mark.parametrize("package", ["lightning.fabric", "lightning_fabric"])
@pytest.mark.parametrize("inside", ["ddp", "fsdp1", "fsdp2", "compiled ddp", "compiled fsdp2"])
def test_reaching_through_fabrics_wrapper(inside, package, tmp_path):
    pytest.importorskip(package)

    def wrapped(model):
        """Fabric refuses FSDP1 on CPU, so its wrapper is made directly."""
        api = importlib.import_module(package)
        if "ddp" in inside:
            inner = torch.nn.parallel.DistributedDataParallel(model.to(device()))
        else:
            inner = (fsdpfix.apply_fsdp1 if inside == "fsdp1" else fsdpfix.apply_fsdp2)(model)
        inner = torch.compile(inner, backend="eager") if "compiled" in inside else inner
        return api.wrappers._FabricModule(inner, api.strategies.SingleDeviceStrategy(), model)

    def run(rank):
        outer = wrapped(model := Scorer())
        assert fsdpfix.unwrap(outer) is model
        assert fsdpfix.fsdp_version(outer) == {"1": 1, "2": 2, "p": 0}[inside[-1]]
        assert fsdpfix.get_attr(outer, "frozen_head", 1) is None
        assert fsdpfix.has_attr(outer, "mark_forward_method") and not fsdpfix.has_attr(outer, "no")
        x = torch.full((1, 2), rank + 1.0, device=device())
        fsdpfix.call_method(outer, "score", x).backward()
        assert fsdpfix.clip_grad_norm_(outer, 9).item() == pytest.approx(1.5 * 2**0.5)

        outer, plain = wrapped(seeded(lora_llama)), seeded(lora_llama)
        save_all(outer, tmp_path)
        fsdpfix.save_checkpoint(outer, None, tmp_path / "saved")
        fsdpfix.load_checkpoint(plain, None, tmp_path / "saved")
        if rank == 0:
            plain.save_pretrained(tmp_path / "adapter")
            plain.merge_and_unload().save_pretrained(tmp_path / "merged")

    run_ranks(run)
    assert_same_files(tmp_path)


class Module(lightning.LightningModule):
    """`whole` shards the LightningModule itself, in place of the model in it."""

    def __init__(self, shard, seed=0, whole=False, build=lora_llama):
        super().__init__()
        self.shard, self.whole, self.model = shard, whole, seeded(build, seed)

    def configure_model(self):
        if not units(self):
            self.shard(self if self.whole else self.model, self.device_mesh)

    def training_step(self, at):
        return self.model(**batch(MICRO * self.global_step + at % MICRO, self.global_rank)).loss

    def validation_step(self, at):
        self.log("loss", self.model(**batch(at)).loss, batch_size=1)

    def configure_optimizers(self):
        return optimizer_for(self)


def fit(module, steps, folder, *, distributed=True, resume=None, **settings):
    strategy = lightning.pytorch.strategies.ModelParallelStrategy(2, 1, distributed)
    trainer = lightning.Trainer(
        strategy=strategy,
        max_epochs=steps,
        accumulate_grad_batches=MICRO,
        gradient_clip_val=CLIP,
        default_root_dir=folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        **launched(),
        **settings,
    )
    trainer.fit(module, range(MICRO), range(1), ckpt_path=resume)
    return trainer


@options
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed", "bf16-true"])
def test_trainer_accumulates_clips_and_validates(option, precision, tmp_path):
    def run(rank):
        module = Module(sharding(option))
        fit(module, 3, tmp_path, precision=precision).validate(module, range(1), verbose=False)
        return trainables(module.model)

    assert_trained(run_ranks(run), precision)


def test_trainer_with_a_mixed_precision_policy(tmp_path):
    def run(rank):
        policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fit(module := Module(sharding(mp_policy=policy)), 3, tmp_path)
        return trainables(module.model)

    assert_trained(run_ranks(run), "bf16-mixed")


@options
@formats
@pytest.mark.parametrize("whole", [False, True], ids=["inner", "whole"])
def test_trainer_resumes_from_its_own_checkpoint(option, distributed, whole, tmp_path):
    def run(rank):
        first, second = (Module(sharding(option), seed, whole) for seed in (0, 1))
        fit(first, 2, tmp_path, distributed=distributed).save_checkpoint(tmp_path / "saved")
        fit(second, 3, tmp_path, distributed=distributed, resume=tmp_path / "saved")
        return trainables(second.model)

    assert_trained(run_ranks(run))


@pytest.mark.parametrize("whole", [False, True], ids=["inner", "whole"])
def test_fsdpfix_takes_the_lightning_module(whole, tmp_path):
    def run(rank):
        module, other = Module(sharding(), 0, whole), Module(sharding(), 0, whole)
        trainer = fit(module, 3, tmp_path)
        save_all(module.model, tmp_path)
        fsdpfix.save_adapter(module, tmp_path / "outer")
        fsdpfix.save_merged(module, tmp_path / "outer merged")
        module.model.save_pretrained(tmp_path / "own")
        fsdpfix.save_checkpoint(module, trainer.optimizers[0], tmp_path / "saved")
        optimizer = fit(other, 1, tmp_path).optimizers[0]
        fsdpfix.load_checkpoint(other, optimizer, tmp_path / "saved")
        assert_same(trainables(other), trainables(module))
        fit(other, 1, tmp_path)
        fsdpfix.load_adapter(other, tmp_path / "outer")
        want = logits(module.model)
        with fsdpfix.gathered(other):
            torch.testing.assert_close(logits(other.model), want)
        other.model(**batch(0, rank)).loss.backward()
        assert fsdpfix.clip_grad_norm_(other, CLIP) > CLIP
        return trainables(module.model)

    assert_trained(run_ranks(run), folder=tmp_path)
    assert_same_files(tmp_path)
    for name in "own", "outer":
        assert_same(load_file(tmp_path / name / FILE), load_file(tmp_path / "got/adapter" / FILE))
    merged = [
        load_file(tmp_path / at / "model.safetensors") for at in ("outer merged", "got/merged")
    ]
    assert_same(*merged)


def test_trainer_with_a_model_from_from_pretrained(tmp_path):
    class Loading(Module):
        def configure_model(self):
            given = {"fsdp_kwargs": {"mesh": self.device_mesh}, "dtype": torch.float32}
            self.model = fsdpfix.from_pretrained(
                tmp_path / "base", adapter=tmp_path / "start", **given
            )

    def save():
        seeded(models.llama).save_pretrained(tmp_path / "base")
        seeded(lora_llama).save_pretrained(tmp_path / "start")

    def run(rank):
        fit(module := Loading(None, build=lambda: None), 3, tmp_path)
        assert isinstance(module.model, peft.PeftModel)
        return trainables(module.model)

    run_alone(save)
    assert_trained(run_ranks(run))


def test_the_example(tmp_path):
    assert "loss" in run_example("lightning", tmp_path, launched)
