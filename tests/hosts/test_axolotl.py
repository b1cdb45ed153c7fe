"""axolotl's own patches and `Accelerator.prepare`, in either order, against one process."""

# ruff: noqa: E402

import os

import pytest
import torch

os.environ["AXOLOTL_DO_NOT_TRACK"] = "1"
theirs = pytest.importorskip("axolotl.monkeypatch.accelerate.fsdp2")

import accelerate
import transformers as hf
from axolotl.integrations.expert_parallel.shard import save_fsdp2_lora_adapter
from axolotl.kernels.lora import apply_lora_o, apply_lora_qkv
from axolotl.monkeypatch import fsdp2_qlora
from axolotl.monkeypatch.accelerate import fsdp2_checkpoint, parallelism_config
from axolotl.monkeypatch.peft.state_dict import patch_peft_checkpoint_wrapper_prefixes
from axolotl.monkeypatch.transformers.trainer_loss_calc import patch_evaluation_loop
from harness import count_collectives, run_ranks
from safetensors.torch import load_file
from scenarios import models

import fsdpfix
from fsdpfix.fsdp2.runtime import runtimes_in

from .common import distance, run_example, trainables
from .test_accelerate import llama, oracle, prepare, train

pytestmark = pytest.mark.extra


def patch_as_axolotl():
    """What its `PatchManager` does to accelerate, PEFT and FSDP2 for a quantised LoRA job."""
    patch_evaluation_loop()
    parallelism_config.patch_parallelism_config()
    patch_peft_checkpoint_wrapper_prefixes()
    theirs.patch_accelerate_fsdp2()
    fsdp2_checkpoint.patch_fsdp2_full_checkpoint()
    fsdp2_qlora.apply_init_sharded_param_patch()
    fsdp2_qlora.apply_init_unsharded_param_patch()
    fsdp2_qlora.apply_init_dtype_attrs_patch()


def patch_both(ours_first=True):
    for patch in [fsdpfix.patch, patch_as_axolotl][:: 1 if ours_first else -1]:
        patch()


def assert_trains_as_one_process(build, ours_first=True, **options):
    def run(rank):
        patch_both(ours_first)
        accelerator, model, optimizer = prepare(build, **options)
        assert runtimes_in(model)
        return train(accelerator, model, optimizer)

    assert distance(run_ranks(run)[1], *oracle(build)) < 1e-3


@pytest.mark.parametrize("ours_first", [True, False])
@pytest.mark.parametrize("recomputes", [False, True])
def test_either_order(ours_first, recomputes):
    assert_trains_as_one_process(llama, ours_first, activation_checkpointing=recomputes)


def test_a_step_has_fewer_reductions():
    def reductions(patch):
        patch()
        objects = prepare(llama)
        with count_collectives() as count:
            train(*objects, steps=[0])
        return next(n for kind, n in count.calls.items() if "scatter" in kind)

    assert run_ranks(lambda rank: reductions(patch_as_axolotl))[0] == 3  # one for each block
    assert run_ranks(lambda rank: reductions(patch_both))[0] == 1


@pytest.mark.parametrize("ours_first", [True, False])
def test_the_report_and_unpatch(ours_first):
    def run(rank):
        stock = theirs.fsdp2_prepare_model
        patch_both(ours_first)
        report = fsdpfix.patch()
        fsdpfix.unpatch()
        assert accelerate.accelerator.fsdp2_prepare_model is theirs.fsdp2_prepare_model is stock
        return report

    report = run_ranks(run, 1)[0]
    assert not report.failed and "fsdp2_prepare_model" in report.patched["accelerate"]
    assert list(report.overridden) == ["transformers"] * ours_first


def test_without_its_host_the_conflict_is_named():
    def run(rank):
        fsdpfix.patch("accelerate")
        theirs.patch_accelerate_fsdp2()
        return fsdpfix.patch("accelerate")

    report = run_ranks(run, 1)[0]
    assert f"fsdp2_prepare_model by {theirs.__name__}" in report.overridden["accelerate"]
    assert "fsdp2_prepare_model" not in report.patched["accelerate"]


def test_only_the_first_rank_has_the_base():
    def build():
        model = llama()
        if int(os.environ.get("RANK", 0)):
            for module in model.modules():
                for name, param in module.named_parameters(recurse=False):
                    if not param.requires_grad:
                        setattr(module, name, torch.nn.Parameter(param.to("meta"), False))
        return model

    assert_trains_as_one_process(build, cpu_ram_efficient_loading=True)


def test_lora_kernels_read_the_weights_without_calling_the_layers():
    def build():
        model = llama()
        for attention in (m for m in model.modules() if hasattr(m, "o_proj")):
            attention.forward = lambda hidden_states, self=attention, **_: (
                apply_lora_o(self, sum(apply_lora_qkv(self, hidden_states)[:1])),
                None,
            )
        return model

    assert_trains_as_one_process(build)


@pytest.mark.parametrize("storage", [torch.uint8, torch.float32], ids=str)
def test_qlora_under_its_patches_of_fsdp(tmp_path, storage):
    models.llama().save_pretrained(tmp_path)
    config = hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=storage
    )

    def build():
        options = {"quantization_config": config, "device_map": "cpu"}
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("ACCELERATE_USE_FSDP", raising=False)
            base = hf.LlamaForCausalLM.from_pretrained(tmp_path, **options)
        return models.lora(base.train(), models.LLAMA_LINEARS)

    assert_trains_as_one_process(build)


@pytest.mark.parametrize("ours_first", [True, False])
def test_a_feature_of_its_own_sharding_leaves_the_model_to_it(ours_first):
    def build():
        model = llama()
        model._axolotl_lora_fp32_gradients = True
        return model

    def run(rank):
        patch_both(ours_first)
        with pytest.warns(UserWarning, match="to axolotl's own sharding.*lora_fp32_gradients"):
            accelerator, model, optimizer = prepare(build)
        assert not runtimes_in(model)
        return train(accelerator, model, optimizer)

    assert distance(run_ranks(run)[0], *oracle(build)) < 1e-3


@pytest.mark.parametrize("kind", ["FULL_STATE_DICT", "SHARDED_STATE_DICT"])
@pytest.mark.parametrize("replicates", [False, True])
def test_resuming_and_its_own_export(tmp_path, kind, replicates):
    def start():
        patch_both()
        fsdpfix.patch(replicate_adapters=replicates, resident=replicates)
        return prepare(llama, state_dict_type=kind)

    def save(rank):
        accelerator, model, optimizer = start()
        train(accelerator, model, optimizer, steps=range(2))
        accelerator.save_state(tmp_path / "state")

    def resume(rank):
        accelerator, model, optimizer = start()
        accelerator.load_state(tmp_path / "state")
        train(accelerator, model, optimizer, steps=[2])
        assert save_fsdp2_lora_adapter(model, tmp_path)
        return trainables(model)

    run_ranks(save)
    got = run_ranks(resume)[0]
    assert distance(got, *oracle(llama)) < 1e-3
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert all(torch.equal(saved[name.replace(".default", "")], got[name]) for name in got)


def test_the_example(tmp_path):
    assert "step 3" in run_example("axolotl", tmp_path, fsdpfix.patch)
