"""`save_pretrained` and its kin on a sharded model, on every rank and on one."""

import pytest

pytest.importorskip("accelerate", "1.8")

import peft
import torch
import torch.distributed as dist
from harness import RankError, needs_fsdp2, run_alone, run_ranks
from harness.layouts import assert_same, giving_up_after, lora_llama, refusal, seeded
from harness.oracle import sgd
from safetensors.torch import load_file
from scenarios import models

import fsdpfix

from . import combinations
from .combinations import Options
from .common import make_accelerator, version

pytestmark = [pytest.mark.slow, needs_fsdp2]
FILE = "adapter_model.safetensors"
ON_RANK_0 = "gathered state", "inside gathered"


def with_kept_modules():
    return models.lora(models.llama(), modules_to_save=["norm", "lm_head"])


def with_a_prompt():
    config = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=8
    )
    return models.adapt(models.llama(), config)


def injected():
    (model := models.llama()).add_adapter(models.lora_config())
    return models.shake(model)


def prepared(build, generation):
    accelerator, model = make_accelerator(fsdp_version=generation), seeded(build)
    return accelerator, accelerator.prepare(model, sgd(list(model.parameters())))[0]


def check(job, build, folder):
    run_alone(lambda: seeded(build).save_pretrained(folder / "want"))
    fsdpfix.patch()
    run_ranks(job, timeout=20)
    assert_same(load_file(folder / "got" / FILE), load_file(folder / "want" / FILE), atol=1e-6)


@pytest.mark.parametrize("generation", [1, 2])
@pytest.mark.parametrize("build", [with_kept_modules, with_a_prompt, injected])
@pytest.mark.parametrize(
    "how", ["every rank", *(pytest.param(how, marks=pytest.mark.extra) for how in ON_RANK_0)]
)
def test_it_writes_what_one_process_would(how, build, generation, tmp_path):
    def run(rank):
        accelerator, model = prepared(build, generation)
        inner = accelerator.unwrap_model(model)
        if how == "every rank":
            inner.save_pretrained(tmp_path / "got", is_main_process=rank == 0)
        elif how == "gathered state":
            state = accelerator.get_state_dict(model)
            if rank == 0:
                inner.save_pretrained(tmp_path / "got", state_dict=state)
        else:
            with fsdpfix.gathered(model):
                if rank == 0:
                    inner.save_pretrained(tmp_path / "got")

    check(run, build, tmp_path)


def test_a_rank_with_an_empty_state_dict_does_not_empty_the_file(tmp_path):
    def run(rank):
        accelerator, model = prepared(lora_llama, 2)
        state = accelerator.get_state_dict(model)
        for turn in range(2):
            if turn == rank:
                model.save_pretrained(tmp_path / "got", state_dict=state)
            dist.barrier()

    check(run, lora_llama, tmp_path)


def test_rank_0_alone_can_save_replicated_adapters(tmp_path):
    def run(rank):
        model = fsdpfix.apply_fsdp2(seeded(with_kept_modules), replicate_adapters=True)
        if rank == 0:
            model.save_pretrained(tmp_path / "got")

    check(run, with_kept_modules, tmp_path)


@pytest.mark.parametrize("generation", [1, 2])
def test_rank_0_alone_is_told_which_call_it_was(generation, tmp_path, monkeypatch):
    def alone(rank):
        model = prepared(lora_llama, generation)[1]
        if rank == 0:
            model.save_pretrained(tmp_path / "stock")

    def run(rank):
        model = prepared(lora_llama, generation)[1]
        if rank == 0:
            with giving_up_after(0.3):
                message = refusal(model.save_pretrained, tmp_path / "got")
            assert "Rank 0 called save_pretrained()" in message and "if rank == 0" in message
            assert not (tmp_path / "got").exists()
        dist.barrier()
        model.save_pretrained(tmp_path / "got", is_main_process=rank == 0)  # nothing is spoilt

    if generation == 1 or version("peft") >= (0, 22):
        with pytest.raises(RankError, match=r"(?i)timed out|hung"):
            run_ranks(alone, timeout=2)
    check(run, lora_llama, tmp_path)


def test_trainer_on_rank_0_alone(tmp_path):
    def run(rank):
        trainer = combinations.make_trainer(Options(), tmp_path / "base", tmp_path)
        trainer.train()
        with giving_up_after(1):
            return refusal(trainer.save_model) if rank == 0 else None

    run_alone(lambda: combinations.save_base(Options(), tmp_path / "base"))
    fsdpfix.patch()
    assert "Rank 0 called save_model()" in run_ranks(run)[0]


class KeepsMore(combinations.SeededTrainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        if self.args.should_save:
            torch.save([v for k, v in state_dict.items() if "embed" in k], f"{output_dir}/more.pt")


@pytest.mark.extra
@pytest.mark.parametrize("fsdp", ["1 flat", "2"])
@pytest.mark.parametrize("kind", ["subclass", "injected"])
def test_trainer_gathers_the_base_for_whoever_saves_it(kind, fsdp, tmp_path, monkeypatch):
    def run(rank):
        combinations.make_trainer(Options(fsdp), tmp_path / "base", tmp_path).train()

    def inject(options, base):
        return peft.inject_adapter_in_model(models.lora_config(), seeded(models.llama))

    if kind == "subclass":
        monkeypatch.setattr(combinations, "SeededTrainer", KeepsMore)
    else:
        monkeypatch.setattr(combinations, "build", inject)
    run_alone(lambda: combinations.save_base(Options(), tmp_path / "base"))
    fsdpfix.patch()
    run_ranks(run)
    if kind == "subclass":
        (got,) = torch.load(tmp_path / "checkpoint-2" / "more.pt")
        want = load_file(tmp_path / "base" / "model.safetensors")["model.embed_tokens.weight"]
    else:
        got = load_file(tmp_path / "checkpoint-2" / "model.safetensors")["lm_head.weight"]
        want = seeded(models.llama).lm_head.weight
    assert got.equal(want)


@pytest.mark.parametrize("fsdp", ["1", "2"])
def test_trainer_resumes_from_an_adapter_alone(fsdp, tmp_path):
    def resume(rank):
        return combinations.run(Options(fsdp), tmp_path / "base", tmp_path / "new", tmp_path)[0]

    def save():
        combinations.save_base(Options(), tmp_path / "base")
        trainer = combinations.make_trainer(Options(), tmp_path / "base", tmp_path)
        trainer.args.save_only_model = True
        trainer.train()

    run_alone(save)
    want = run_alone(lambda: resume(0))
    fsdpfix.patch()
    assert_same(run_ranks(resume)[0], want, atol=1e-4)


def test_pissa_is_converted_to_plain_lora(tmp_path):
    def build():
        return peft.get_peft_model(models.llama(), models.lora_config(init_lora_weights="pissa"))

    def save(name, shard):
        model = seeded(build)
        model.peft_config["default"].init_lora_weights = True
        model.save_pretrained(tmp_path / f"{name}-start")
        model.peft_config["default"].init_lora_weights = "pissa"
        start = str(tmp_path / f"{name}-start")
        shard(model).save_pretrained(
            tmp_path / name, path_initial_model_for_weight_conversion=start
        )

    run_alone(lambda: save("want", lambda model: model))
    fsdpfix.patch()
    run_ranks(lambda rank: save(f"got{rank}", fsdpfix.apply_fsdp2))
    assert_same(load_file(tmp_path / "got0" / FILE), load_file(tmp_path / "want" / FILE), atol=1e-6)
