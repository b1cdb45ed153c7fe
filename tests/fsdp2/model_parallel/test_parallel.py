"""transformers' tensor and expert parallelism with FSDP, against one process."""

import contextlib

import peft
import pytest
import torch
import transformers as hf
from harness import BACKEND, count_collectives, layouts, parallel, run_ranks
from harness.layouts import refusal
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

from ..alike import TOLERANCE, adapted, assert_alike, assert_trains_alike, pair, train, whole

pytestmark = [parallel.needs_transformers, pytest.mark.slow]
extra = pytest.mark.extra


def cases(*usual, others=()):
    return [*usual, *(pytest.param(each, marks=extra) for each in others)]


def everywhere(**options):
    return parallel.lora_config(experts=True, **options)


@pytest.mark.parametrize("layout", cases("ep2", others=sorted(set(parallel.SIZES) - {"ep2"})))
@pytest.mark.parametrize("replicate", cases(False, others=[True]))
def test_it_equals_one_process(moe, layout, replicate):
    def check(rank):
        assert_trains_alike(*pair(moe, layout, everywhere(), replicate_adapters=replicate), layout)

    run_ranks(check, 4)


@pytest.mark.parametrize(
    "options",
    cases(
        {"target_modules": [*parallel.LINEARS, "embed_tokens", "lm_head"]},
        others=[{"lora_bias": True}, {"modules_to_save": ["embed_tokens", "norm"]}, None],
    ),
    ids=str,
)
def test_every_layer_of_a_dense_model(llama, options):
    def check(rank):
        layout = "tp4" if options and "modules_to_save" in options else "tp2"
        config = options and parallel.lora_config(**options)
        torch.manual_seed(1)  # PEFT alone may fail to copy a DTensor that transformers has loaded
        sizes = parallel.distributed_config(layout)
        model = fsdpfix.from_pretrained(llama, adapter=config, distributed_config=sizes)
        assert_trains_alike(model, adapted(parallel.load(llama), config), layout)

    run_ranks(check, 4)


@extra
@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("method", ["prompt", "tokens", "head", "norms"])
def test_adapters_that_are_on_no_cut_layer(tmp_path, method, tied):
    folder = parallel.saved(lambda: parallel.llama(tied=tied), tmp_path)
    layout, virtual = "fsdp" if method == "tokens" else "tp2", {"num_virtual_tokens": 2}
    config = {
        "prompt": lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", **virtual),
        "tokens": lambda: parallel.lora_config(trainable_token_indices=[3, 4]),
        "head": lambda: parallel.lora_config(modules_to_save=["lm_head"]),
        "norms": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    }[method]

    def check(rank):
        torch.manual_seed(1)
        sizes = parallel.distributed_config(layout)
        model = fsdpfix.from_pretrained(folder, adapter=config(), distributed_config=sizes)
        assert_trains_alike(model, adapted(parallel.load(folder), config()), layout)

    run_ranks(check, 4)


@extra
@pytest.mark.parametrize("layout", ["tp2-ep4", "ep2"])
@pytest.mark.parametrize("replicate", [False, True])
def test_a_whole_model_is_trained_with_accumulation(moe, layout, replicate):
    def check(rank):
        bases = parallel.load(moe, layout), parallel.load(moe)
        model, oracle = (adapted(base, everywhere()).requires_grad_() for base in bases)
        fsdpfix.apply_fsdp2(model, replicate_adapters=replicate)
        every, own = parallel.batches(layout)
        for step in range(3):
            model.set_requires_gradient_sync(step > 0)
            model(**layouts.batch(step, own)).loss.backward()
            for number in every:
                (oracle(**layouts.batch(step, number)).loss / len(every)).backward()
        grads = ({n: whole(p.grad) for n, p in each.named_parameters()} for each in (model, oracle))
        layouts.assert_same(*grads, **TOLERANCE)

    run_ranks(check, 4)


def test_a_rank_keeps_its_own_experts_even_if_they_get_no_tokens(tmp_path):
    def build():  # every token's scores tie, so all go to the same two experts
        model = parallel.moe()
        for layer in model.model.layers:
            layer.mlp.gate.weight.data.zero_()
        return model

    folder = parallel.saved(build, tmp_path)

    def check(rank):
        with pytest.raises(RuntimeError, match=r"DTensor|size"):
            adapted(parallel.load(folder, "ep4"), everywhere())(**layouts.batch(0))
        model, oracle = pair(folder, "ep4", everywhere())
        for name, param in model.named_parameters():
            if "experts" in name:
                assert tensors.local(param).numel() * 4 == param.numel()
        assert_trains_alike(model, oracle, "ep4")
        dense = sum(p.nbytes for name, p in oracle.named_parameters() if "experts" not in name)
        with count_collectives() as counted, torch.no_grad():
            model(**layouts.batch(0, rank))
        assert 0 <= counted.bytes["allgather"] - dense < dense / 20  # padding

    run_ranks(check, 4)


@extra
@pytest.mark.parametrize("layout", ["ep4", "ep2"])
def test_experts_that_are_stored_transposed_and_have_biases(tmp_path, layout):
    def build():
        sizes = models.SIZES | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 8}
        return hf.GptOssForCausalLM(
            hf.GptOssConfig(num_local_experts=4, **sizes | {"num_experts_per_tok": 2})
        )

    folder = parallel.saved(build, tmp_path)
    run_ranks(lambda rank: assert_trains_alike(*pair(folder, layout, everywhere()), layout), 4)


@extra
def test_experts_that_tensor_parallelism_cuts(moe):
    def check(rank):
        at = "model.layers.*.mlp.experts"
        plan = {f"{at}.gate_up_proj": "packed_colwise", f"{at}.down_proj": "rowwise"}
        base = parallel.load(moe, "tp2", tp_plan=plan | {at: "moe_tp_experts"})
        model = fsdpfix.apply_fsdp2(adapted(base, everywhere()))
        assert_trains_alike(model, adapted(parallel.load(moe), everywhere()), "tp2")

    run_ranks(check, 4)


@pytest.mark.device(extra=True)
@pytest.mark.parametrize(
    "option",
    cases(others=["resident", "in blocks", "offload", "unsharded", "by column", "reentrant"]),
)
def test_with_checkpointing_and_the_other_options(moe, option):
    def check(rank):
        options = {
            "resident": {"resident": True},
            "in blocks": {"is_lora": False},
            "offload": {"fsdp_kwargs": {"offload_policy": fsdp2.api().CPUOffloadPolicy(False)}},
            "unsharded": {"fsdp_kwargs": {"reshard_after_forward": False}},
            "by column": {
                "fsdp_kwargs": {"shard_placement_fn": lambda p: tensors.dtensor_api().Shard(1)}
            },
        }.get(option, {})
        # The simulated device has no all-to-all.
        dispatch = "all_reduce" if BACKEND == "sim" else "auto"
        base = parallel.load(moe, "tp2-ep2", ep_implementation=dispatch)
        model = fsdpfix.apply_fsdp2(adapted(base, everywhere()), **options)
        model.gradient_checkpointing_enable({"use_reentrant": option == "reentrant"})
        assert_trains_alike(model, adapted(parallel.load(moe), everywhere()), "tp2-ep2")

    run_ranks(check, 4)


@extra
@pytest.mark.parametrize("replicate", [False, True])
def test_transformers_mixed_precision_is_kept(moe, replicate):
    def check(rank):
        base = parallel.load(moe, "tp2-ep4", fsdp_mixed_precision=True)
        model = fsdpfix.apply_fsdp2(adapted(base, everywhere()), replicate_adapters=replicate)
        assert model(**layouts.batch(0)).logits.dtype == torch.bfloat16
        every, own = parallel.batches("tp2-ep4")
        expected = train(adapted(parallel.load(moe), everywhere()), every)
        assert train(model, [own]) == pytest.approx(expected, rel=0.15)

    run_ranks(check, 4)


@pytest.mark.parametrize("layout", cases("tp2-ep4", others=["ep2", "tp2"]))
def test_the_calls_between_steps(moe, layout):
    def check(rank):
        (model, oracle), (every, own) = pair(moe, layout, everywhere()), parallel.batches(layout)
        prompt = {"input_ids": layouts.batch(0, own)["input_ids"], "max_new_tokens": 2 + own}
        expected = oracle.generate(**prompt)
        assert model.generate(**prompt).equal(expected)
        with fsdpfix.gathered(model):
            assert model.generate(**prompt).equal(expected)
        for each in model, oracle:
            with fsdpfix.gathered(each), torch.no_grad():
                for param in filter(tensors.requires_grad, each.parameters()):
                    param.mul_(0.5)
            each.merge_adapter()
        assert_alike(model, oracle)
        for each in model, oracle:
            each.unmerge_adapter()
            torch.manual_seed(2)
            each.add_adapter("late", everywhere(r=2))
            each.base_model.set_adapter(["default", "late"])
        assert_trains_alike(model, oracle, layout)

        def grads(each, numbers):
            loss = sum(each(**layouts.batch(5, number)).loss for number in numbers) / len(numbers)
            found = torch.autograd.grad(loss, [*filter(tensors.requires_grad, each.parameters())])
            return list(map(whole, found))

        torch.testing.assert_close(grads(model, [own]), grads(oracle, every), **TOLERANCE)
        with model.disable_adapter(), oracle.disable_adapter():
            assert_alike(model, oracle)

    run_ranks(check, 4)


@extra
def test_the_first_adapter_may_come_after_sharding(llama):
    def check(rank):
        model = adapted(fsdpfix.apply_fsdp2(parallel.load(llama, "tp2")), parallel.lora_config())
        layouts.logits(model)
        assert_trains_alike(model, adapted(parallel.load(llama), parallel.lora_config()), "tp2")

    run_ranks(check, 4)


def test_ranks_that_share_a_batch_must_be_given_one_and_draw_alike(llama):
    def copies_differ(model):
        factor = next(p for name, p in model.named_parameters() if "q_proj.lora_A" in name)
        found = [None] * 4
        torch.distributed.all_gather_object(found, tensors.local(factor).detach().cpu())
        return not found[0].equal(found[1])

    def check(rank):
        for takes_over in False, True:
            model = adapted(
                parallel.load(llama, "tp2"), parallel.lora_config(lora_dropout=0.5), rank
            )
            model = fsdpfix.apply_fsdp2(model) if takes_over else model
            torch.manual_seed(rank)
            train(model, [rank // 2], steps=1)
            assert copies_differ(model) != takes_over
        assert "different batches" in refusal(model, **layouts.batch(0, min(rank, 1)))
        with fsdpfix.gathered(model):
            assert "different batches" in refusal(model, **layouts.batch(0, rank))
        assert train(model, [rank // 2], steps=1)[0] > 0

    run_ranks(check, 4)


def test_what_cannot_be_right_is_refused(llama, moe):
    def check(rank):
        ia3 = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
        model = adapted(parallel.load(llama, "tp2"), ia3)
        before = [*map(type, model.modules()), *map(id, model.parameters())]
        assert "v_proj is split by tensor parallelism" in refusal(fsdpfix.apply_fsdp2, model)
        assert before == [*map(type, model.modules()), *map(id, model.parameters())]

        model, _ = pair(moe, "ep2", parallel.lora_config(target_modules=["q_proj"]))
        assert "before apply_fsdp2" in refusal(model.add_adapter, "late", everywhere())
        adapted_experts, _ = pair(moe, "ep2", everywhere())
        with adapted_experts.disable_adapter() if rank % 2 else contextlib.nullcontext():
            assert "different adapters active" in refusal(adapted_experts, **layouts.batch(0))
        ids = layouts.batch(0, rank)["input_ids"]
        options = {"input_ids": ids, "max_new_tokens": 1 + rank, "synced_gpus": False}
        assert "ended at different lengths" in refusal(model.generate, **options)

    def stages(rank):
        return refusal(fsdpfix.apply_fsdp2, parallel.load(llama, "tp4", tp_size=1, pp_size=2))

    run_ranks(check, 4)
    assert "Pipeline parallelism" in run_ranks(stages)[0]
