"""`adapter_state_dict` and `iter_merged_weights`, against PEFT on the unsharded model."""

import copy

import peft
import pytest
import torch
from harness import BACKEND, device, needs_bitsandbytes, needs_fsdp2
from harness.collectives import count_collectives
from harness.layouts import (
    LAYOUTS,
    assert_same,
    batch,
    layouts,
    logits,
    lora_llama,
    peft_state,
    refusal,
    seeded,
    world_of,
)
from harness.ranks import run_alone, run_ranks
from scenarios import models

import fsdpfix
from fsdpfix.compat import tensors
from fsdpfix.weights.merging import in_place

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]


def merged(model):
    return dict(fsdpfix.iter_merged_weights(model))


def peft_merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


@pytest.mark.parametrize(
    "layout",
    layouts(["fsdp2", "fsdp1", "fsdp1-stock-flat"], ["fsdp2", "fsdp1", "fsdp1-stock-flat"]),
)
def test_every_layout(layout):
    def on_rank(rank):
        model = seeded(lora_llama)
        adapter, full = peft_state(model), peft_merged(model)
        model = LAYOUTS[layout](model)
        for _ in range(2):  # a forward pass leaves some layouts half gathered
            assert_same(fsdpfix.adapter_state_dict(model), adapter)
            assert_same(merged(model), full, atol=1e-6)
            if "compiled" not in layout:
                logits(model)

    run_ranks(on_rank, world_of(layout))


def _method(name, targets=("q_proj", "v_proj"), **options):
    def build():
        config = getattr(peft, name)(target_modules=list(targets), **options)
        return models.adapt(models.llama(), config)

    return build


def _prompt(name, **options):
    def build():
        config = getattr(peft, name)(task_type="CAUSAL_LM", num_virtual_tokens=3, **options)
        return models.adapt(models.llama(), config)

    return build


ENDS = ["q_proj", "embed_tokens", "lm_head"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
METHODS = {
    "dora": lambda: models.lora(models.llama(), ENDS, use_dora=True),
    "bf16": lambda: models.lora(models.llama(), ENDS, torch.bfloat16),
    "saved-modules": lambda: models.lora(models.llama(True), modules_to_save=["lm_head", "norm"]),
    "biases": lambda: models.lora(models.gpt2(), ["c_attn"], bias="all", fan_in_fan_out=True),
    "experts": lambda: models.lora(models.mixtral(), ["q_proj"], target_parameters=EXPERTS),
    "tokens": lambda: models.lora(models.llama(), trainable_token_indices=[3, 5]),
    "t5": lambda: models.lora(models.t5(), ["q", "v"]),
    "ia3": _method("IA3Config", feedforward_modules=[]),
    "vera": _method("VeraConfig", r=4),
    "vblora": _method("VBLoRAConfig", vector_length=4, num_vectors=5, save_only_topk_weights=True),
    "shira": _method("ShiraConfig", r=2),
    "layer-norm": _method("LNTuningConfig", ["input_layernorm"]),
    "prompt": _prompt("PromptTuningConfig"),
    "p-tuning": _prompt("PromptEncoderConfig", encoder_hidden_size=8),
}
QUICK = ("dora", "saved-modules", "experts")
methods = pytest.mark.parametrize(
    "method", [pytest.param(name, marks=[] if name in QUICK else slow) for name in METHODS]
)
recent_peft = pytest.mark.skipif(not hasattr(peft, "ShiraConfig"), reason="needs peft 0.17")


@recent_peft
@methods
def test_every_method_on_three_ranks(method):
    if method == "shira" and BACKEND == "sim":
        pytest.skip("SHiRA merges through a sparse tensor, and the simulated device has none")

    def on_rank(rank):
        model, reference = seeded(METHODS[method]), seeded(METHODS[method])
        fsdpfix.apply_fsdp2(model)
        assert_same(fsdpfix.adapter_state_dict(model), peft_state(reference))
        if reference.active_peft_config.is_prompt_learning:
            assert "cannot be merged" in refusal(merged, model)
        else:
            assert_same(merged(model), reference.merge_and_unload().state_dict(), atol=1e-6)

    run_ranks(on_rank, 3)


@needs_fsdp2
def test_export_takes_two_collectives_and_moves_only_the_adapter():
    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama))
        with count_collectives() as ours:
            state = fsdpfix.adapter_state_dict(model)
        with count_collectives() as usual:
            [tensors.full_tensor(param) for param in model.parameters() if param.requires_grad]
        # Beside an accelerator, the ranks agree on a gloo group that is not counted.
        assert (ours.total, usual.total) == (2 if device().type == "cpu" else 1, len(state))
        assert sum(ours.bytes.values()) < 1.4 * sum(4 * value.numel() for value in state.values())

    run_ranks(on_rank)


@needs_fsdp2
def test_exports_follow_training_and_are_copies():
    def on_rank(rank):
        model, reference = (
            fsdpfix.apply_fsdp2(seeded(lora_llama), resident=True),
            seeded(lora_llama),
        )
        reference.to(batch(0)["labels"].device)
        for each in (model, reference):
            optimizer = torch.optim.SGD([p for p in each.parameters() if p.requires_grad], lr=0.5)
            loss = each(**batch(0)).loss
            for value in (*merged(each).values(), *fsdpfix.adapter_state_dict(each).values()):
                value.zero_()
            loss.backward()
            optimizer.step()
        assert_same(fsdpfix.adapter_state_dict(model), peft_state(reference), atol=1e-6)
        assert_same(merged(model), peft_merged(reference), atol=1e-5)

    run_ranks(on_rank)


@needs_fsdp2
@slow
def test_merging_in_place_drifts_and_exporting_does_not():
    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(
            seeded(lambda: models.lora(models.llama(), dtype=torch.bfloat16))
        )
        before = [tensors.local(param).clone() for param in model.parameters()]

        def unchanged():
            return all(map(torch.equal, before, map(tensors.local, model.parameters())))

        for _ in range(3):
            merged(model)
        assert unchanged()
        model.merge_adapter()
        model.unmerge_adapter()
        assert not unchanged()

    run_ranks(on_rank)


@pytest.mark.parametrize("layout", layouts(names=["fsdp2", "fsdp1"]))
def test_an_adapter_that_is_already_merged_counts_once(layout):
    def on_rank(rank):
        model = seeded(lora_llama)
        want = peft_merged(model)
        model = LAYOUTS[layout](model)
        with fsdpfix.gathered(model):
            model.merge_adapter()
            assert_same(merged(model), want, atol=1e-6)
        assert_same(merged(model), want, atol=1e-6)

    run_ranks(on_rank)


@needs_fsdp2
def test_named_and_late_adapters():
    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama))
        first = fsdpfix.adapter_state_dict(model)
        torch.manual_seed(rank)
        model.add_adapter("late", models.lora_config(["k_proj"]))
        model.set_adapter("late")
        assert_same(fsdpfix.adapter_state_dict(model, "default"), first)
        assert "['default', 'late']" in refusal(fsdpfix.adapter_state_dict, model, "other")
        assert "rank 1" in refusal(fsdpfix.adapter_state_dict, model, ["late", "default"][rank])
        assert "on rank 1" in refusal(fsdpfix.adapter_state_dict, model, ["late", "other"][rank])
        mine = {k.replace(".late", ""): v for k, v in model.state_dict().items() if ".late." in k}
        return fsdpfix.adapter_state_dict(model), mine

    (first, own), (second, _) = run_ranks(on_rank)
    assert_same(first, own)
    assert_same(second, own)


@needs_fsdp2
@slow
@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
@needs_bitsandbytes
def test_a_4_bit_base_is_dequantised(storage):
    def on_rank(rank):
        import bitsandbytes as bnb

        model = seeded(lambda: models.lora(models.quantized(models.llama(), storage)))
        layer = model.base_model.model.model.layers[1].self_attn
        plain = {
            name: bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
            for name, weight in (("q", layer.q_proj.base_layer.weight), ("k", layer.k_proj.weight))
        }
        plain["q"] = plain["q"] + layer.q_proj.get_delta_weight("default")
        adapter = peft_state(model)
        got = merged(fsdpfix.apply_fsdp2(model))
        assert list(got) == list(models.llama().state_dict())
        assert_same({n: got[f"model.layers.1.self_attn.{n}_proj.weight"] for n in "qk"}, plain)
        assert_same(fsdpfix.adapter_state_dict(model), adapter)

    run_ranks(on_rank)


def test_a_peft_model_inside_another_and_none_at_all():
    def check():
        policy = models.Policy(seeded(lora_llama))
        assert_same(fsdpfix.adapter_state_dict(policy), peft_state(policy.base_model))
        want = {f"base_model.{k}": v for k, v in peft_merged(policy.base_model).items()}
        assert_same(merged(policy), want | policy.v_head.state_dict(prefix="v_head."))
        plain = models.Plain()
        assert_same(merged(plain), plain.state_dict())
        assert "no PEFT adapter" in refusal(fsdpfix.adapter_state_dict, plain)
        assert "meta device" in refusal(merged, plain.to("meta"))

    run_alone(check)


@slow
def test_the_inside_of_an_fsdp1_wrapper_is_refused():
    def on_rank(rank):
        model = LAYOUTS["fsdp1-stock-flat"](seeded(lora_llama))
        assert "outermost wrapper" in refusal(merged, model.module)

    run_ranks(on_rank)


def test_names_are_plain_under_data_parallel():
    def check():
        model = seeded(lora_llama)
        assert_same(merged(torch.nn.DataParallel(model)), merged(model))

    run_alone(check)


@slow
def test_a_merge_in_place_that_assigns_data_reaches_fsdp1():
    def build():
        config = peft.TrainableTokensConfig(token_indices=[1, 60], init_weights=False)
        return peft.get_peft_model(models.llama(), config)

    def on_rank(rank):
        model, reference = LAYOUTS["fsdp1"](seeded(build)), seeded(build)
        in_place.set_merged(model, True)
        reference.merge_adapter()
        assert_same(model.state_dict(), reference.state_dict())

    run_ranks(on_rank)
