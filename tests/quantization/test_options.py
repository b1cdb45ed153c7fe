"""A quantised base that was loaded whole, under each option and call of a sharded model."""

import ctypes

import peft
import pytest
import torch
import transformers as hf
from harness import (
    BACKEND,
    count_collectives,
    device,
    needs_bitsandbytes,
    needs_fsdp2,
    run_alone,
    run_ranks,
)
from harness.layouts import LAYOUTS, assert_same, batch, logits, peft_state, refusal, world_of

import fsdpfix
from fsdpfix.compat import fsdp2, subclasses, tensors
from fsdpfix.fsdp2 import apply
from fsdpfix.weights.merging import in_place

from .schemes import CONFIGS, Source, bits, each, llama, lora, mixtral
from .training import assert_close, train

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.device(extra="if slow"),
    needs_fsdp2,
]
WHOLE = [name for name in CONFIGS if name != "fp4-nested-bf16"]


def checkpointed(model):
    model.gradient_checkpointing_enable({"use_reentrant": False})
    return fsdpfix.apply_fsdp2(model)


OPTIONS = {
    **{name: LAYOUTS[name] for name in LAYOUTS if name.startswith("fsdp2") and "stock" not in name},
    "checkpointed": checkpointed,
    "larger-shards": lambda model: fsdpfix.apply_fsdp2(model, {"reshard_after_forward": 2}),
    "one-rank": fsdpfix.apply_fsdp2,
    "three-ranks": fsdpfix.apply_fsdp2,
}
WORLDS = {"larger-shards": 4, "one-rank": 1, "three-ranks": 3}


def sharded_bytes(model):
    frozen = (p for name, p in model.named_parameters() if "proj" in name and not p.requires_grad)
    return sum(subclasses.nbytes(tensors.local(param)) for param in frozen)


@pytest.mark.parametrize("name", each(["torchao-nf4"], ["int8", "torchao-float8"], WHOLE))
def test_it_is_sharded_and_trains_as_one_process(name, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        model = source.whole()
        before, keys = sharded_bytes(model), list(model.state_dict())
        fsdpfix.apply_fsdp2(model)
        assert sharded_bytes(model) < 0.51 * before
        assert list(model.state_dict()) == keys
        return train(model, [rank])

    assert_close(run_ranks(on_rank)[0], run_alone(lambda: train(source.whole(), range(2))))


@pytest.mark.parametrize("option", OPTIONS)
@pytest.mark.parametrize("name", each(names=WHOLE))
def test_with_each_option(name, option, tmp_path):
    source, world = Source(name, tmp_path), WORLDS.get(option, world_of(option))
    rounds_inputs = name == "int8" and not BACKEND.endswith("gloo")  # to 8 bits, on a device

    def evaluate(model):
        with fsdpfix.gathered(model):
            logits(model)

    def on_rank(rank):
        model = OPTIONS[option](source.whole())
        update = train(model, [rank], 3, evaluate)
        fsdpfix.save_merged(model, tmp_path / "merged")
        merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device())
        torch.testing.assert_close(
            logits(merged), logits(model), atol=0.2 if rounds_inputs else 0.02, rtol=0
        )
        return update

    replicas = world_of(option) // 2
    want = run_alone(lambda: train(source.whole(), range(world), 3, replicas=replicas))
    assert_close(run_ranks(on_rank, world, timeout=120)[-1], want, 1e-2 if rounds_inputs else 1e-3)


@pytest.mark.parametrize("name", each(slow=["torchao-nf4", "int8"], names=WHOLE))
def test_resident_and_gathered_weights_stay_packed(name, tmp_path):
    source = Source(name, tmp_path)

    def step(model, rank):
        with count_collectives() as counted:
            model(**batch(0, rank)).loss.backward()
        return counted.calls["allgather"]

    def on_rank(rank):
        want = bits(source.whole())
        model = fsdpfix.apply_fsdp2(source.whole(), resident=True)
        step(model, rank)
        for _ in range(2):
            assert step(model, rank) == 1  # the adapters
            with fsdpfix.gathered(model):
                assert bits(model) == want

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(names=[name for name in WHOLE if name != "torchao-nf4"]))
def test_resident_weights_equal_their_shards_until_a_raw_pointer_edits_one(name, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(source.whole(), resident=True)
        weight = next(p for name, p in model.named_parameters() if "up_proj" in name)
        address = tensors.local(weight).data_ptr()

        def compare_every_weight():
            for _ in range(len(list(model.parameters())) // 4 + 3):
                logits(model)

        train(model, [rank], 2)
        compare_every_weight()
        ctypes.memset(address, 1, 8)
        assert "purge_fsdp" in refusal(compare_every_weight)

    run_ranks(on_rank, backend="gloo")


@needs_bitsandbytes
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["biases", pytest.param("experts", marks=pytest.mark.extra)])
def test_weights_that_a_pass_rewrites_unchanged_stay_resident(kind, tmp_path):
    build = mixtral if kind == "experts" else lambda: llama(attention_bias=True).bfloat16()
    source = Source("nf4", tmp_path, build)

    def on_rank(rank):
        model = source.in_shards(lora(target_modules="all-linear"), resident=True)
        for step in range(3):
            with count_collectives() as counted:
                model(**batch(step, rank)).loss.backward()
        return counted.calls["allgather"]

    assert run_ranks(on_rank) == [1, 1]


def changed_llama(change):
    def build():
        change((model := llama()).model.layers[1].mlp.up_proj.weight.data)
        return model

    return build


@pytest.mark.parametrize("name", each(slow=["nf4"], names=[n for n in WHOLE if n != "torchao-nf4"]))
def test_a_checkpoint_takes_its_own_base_in_any_sharding_and_no_other(name, tmp_path):
    source, checkpoint = Source(name, tmp_path / "own"), tmp_path / "checkpoint"
    changes = {"moved": lambda weight: weight.add_(0.003), "scaled": lambda weight: weight.mul_(3)}
    others = [Source(name, tmp_path / key, changed_llama(each)) for key, each in changes.items()]

    def resume(rank):
        fsdpfix.load_checkpoint(source.in_shards(), None, checkpoint)
        for other in others:
            message = refusal(fsdpfix.load_checkpoint, other.in_shards(), None, checkpoint)
            assert "another base" in message and "1.mlp.up_proj" in message
        if name != "fp8":  # which one process dequantises on a CPU
            fsdpfix.load_checkpoint(source.whole(), None, checkpoint)
            plain = fsdpfix.from_pretrained(source.folder, adapter=lora())
            if source.keywords():
                assert "unquantised" in refusal(fsdpfix.load_checkpoint, plain, None, checkpoint)

    run_ranks(lambda rank: fsdpfix.save_checkpoint(source.in_shards(), None, checkpoint))
    run_ranks(resume, 3)


@pytest.mark.parametrize("name", each(slow=["torchao-nf4"], names=WHOLE))
def test_saves_resume_and_load_in_one_process(name, tmp_path):
    source = Source(name, tmp_path)

    def build():
        model = fsdpfix.apply_fsdp2(source.whole())
        return model, torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])

    def step(model, optimizer, rank):
        model(**batch(0, rank)).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    def on_rank(rank):
        first, second = build(), build()
        step(*first, rank)
        fsdpfix.save_checkpoint(*first, tmp_path / "checkpoint")
        fsdpfix.load_checkpoint(*second, tmp_path / "checkpoint")
        for run in first, second:
            step(*run, rank)
        fsdpfix.save_adapter(second[0], tmp_path / "adapter")
        fsdpfix.load_adapter(model := build()[0], tmp_path / "adapter")
        assert logits(model).equal(logits(first[0]))
        return logits(model)

    def alone():
        base = source.whole().unload()
        return logits(peft.PeftModel.from_pretrained(base, tmp_path / "adapter").train())

    got = run_ranks(on_rank)[0]
    torch.testing.assert_close(got, run_alone(alone))


@pytest.mark.parametrize("inside", [False, True], ids=["outside-gathered", "inside-gathered"])
@pytest.mark.parametrize("name", each(slow=["int8"], names=["nf4", "int8", "torchao-int8"]))
def test_merging_in_place_quantises_again_as_in_one_process(name, inside, tmp_path):
    source = Source(name, tmp_path)

    def run(model, block):
        seen = [logits(model)]
        for call in model.merge_adapter, model.unmerge_adapter:
            with block(model):
                call()
            seen.append(logits(model))
        return seen

    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(source.whole(), resident=inside)
        return run(model, fsdpfix.gathered if inside else lambda _: torch.no_grad())

    want = run_alone(lambda: run(source.whole(), lambda _: torch.no_grad()))
    assert not want[0].equal(want[2])
    torch.testing.assert_close(run_ranks(on_rank)[1], want)


@pytest.mark.parametrize("name", each(names=WHOLE))
def test_a_late_adapter_reads_the_decoded_weights(name, tmp_path):
    source = Source(name, tmp_path)
    dora = name not in ("torchao-nf4", "int8")  # with those, DoRA fails in one process on CPU

    def run(model, ranks):
        torch.manual_seed(1)
        model.add_adapter("late", lora(use_dora=dora))
        model.set_adapter("late")
        return train(model, ranks)

    got = run_ranks(lambda rank: run(fsdpfix.apply_fsdp2(source.whole()), [rank]))[0]
    assert_close(got, run_alone(lambda: run(source.whole(), range(2))))


@pytest.mark.parametrize("name", each(slow=["torchao-int8"], names=WHOLE))
def test_state_dicts_and_moves_keep_the_base(name, tmp_path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    source = Source(name, tmp_path)

    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(source.whole())
        want = logits(model)
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))
        model.load_state_dict(model.state_dict())
        model.load_state_dict(source.whole().state_dict())
        assert logits(model).equal(want)
        model.to("cpu").to(device())
        assert logits(model).equal(want)
        assert_same(fsdpfix.adapter_state_dict(model), peft_state(source.whole()))

    run_ranks(on_rank)


@pytest.mark.parametrize("how", ["copy", "assign", "assign on meta", "empty"])
@pytest.mark.parametrize("name", each(names=["torchao-nf4", "torchao-int8"]))
def test_a_state_dict_of_another_subclass_base_loads(name, how, tmp_path):
    def larger():
        model = llama()
        for param in model.model.layers.parameters():
            param.data *= 3
        return model

    source, other = Source(name, tmp_path / "a"), Source(name, tmp_path / "b", larger)

    def on_rank(rank):
        model, wanted = source.whole(), other.whole()
        on_meta = how in ("assign on meta", "empty")
        for layer in model.modules() if on_meta else ():
            if subclasses.is_wrapper(weight := vars(layer)["_parameters"].get("weight")):
                layer.weight = torch.nn.Parameter(subclasses.moved(weight, "meta"), False)
        offload = fsdp2.api().CPUOffloadPolicy(False) if how == "copy" else None
        fsdpfix.apply_fsdp2(model, {"offload_policy": offload})
        if how == "empty":
            model.to_empty(device=device())
            for ours, theirs in zip(model.buffers(), wanted.buffers(), strict=True):
                ours.copy_(theirs)
        elif not on_meta:
            logits(model)
        model.load_state_dict(state := wanted.state_dict(), assign="assign" in how)
        assert logits(model).equal(logits(wanted))
        key = next(key for key in state if key.endswith("base_layer.weight"))
        plain = {key: torch.zeros(state[key].shape)}
        assert key in refusal(model.load_state_dict, plain, strict=False)

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(slow=["int8"], names=["nf4", "int8", "torchao-nf4"]))
def test_an_edit_inside_gathered_that_only_reorders_is_kept(name, tmp_path):
    source = Source(name, tmp_path)

    def edit(model):
        weight = model.get_base_model().model.layers[0].mlp.up_proj.base_layer.weight
        words = subclasses.leaves(weight)[0].data.view(-1).view(torch.int64)
        words[[1, 2]] = words[[2, 1]]

    def on_rank(rank):
        model, plain = fsdpfix.apply_fsdp2(source.whole()), source.whole()
        before = logits(plain)
        with fsdpfix.gathered(model):
            edit(model)
        edit(plain)
        assert logits(model).equal(logits(plain)) and not before.equal(logits(plain))

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(names=["nf4", "torchao-nf4"]))
def test_a_frozen_quantised_model_in_a_checkpoint_counts_as_a_base(name, tmp_path):
    def other():
        torch.manual_seed(1)
        return llama()

    sources = Source(name, tmp_path / "a"), Source(name, tmp_path / "b", other)

    def on_rank(rank):
        same, another = (
            {"reference": fsdpfix.apply_fsdp2(each.whole().unload().requires_grad_(False))}
            | {"policy": fsdpfix.apply_fsdp2(sources[0].whole())}
            for each in sources
        )
        fsdpfix.save_checkpoint(same, None, tmp_path / "saved")
        fsdpfix.load_checkpoint(same, None, tmp_path / "saved")
        assert "another base" in refusal(fsdpfix.load_checkpoint, another, None, tmp_path / "saved")

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(names=["nf4", "int8"]))
def test_a_merge_that_is_undone_from_a_copy_restores_the_scales_too(name, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        model, want = fsdpfix.apply_fsdp2(source.whole()), logits(source.whole())
        with in_place.merged(model):
            assert not logits(model).equal(want)
        assert logits(model).equal(want)

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(names=["int8"]))
def test_shards_in_extra_resume_from_a_save_in_which_8_bit_weights_were_whole(name, tmp_path):
    source = Source(name, tmp_path)

    def optimizer(model):
        return torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.1)

    def on_rank(rank):
        earlier = source.whole()
        whole = [key for key, param in earlier.named_parameters() if param.dtype == torch.int8]
        apply.shard(earlier, apply.Options(also_replicated=whole))
        ema = [tensors.local(p).detach() for p in earlier.parameters() if p.requires_grad]
        fsdpfix.save_checkpoint(earlier, optimizer(earlier), tmp_path / "saved", extra=ema)
        model = fsdpfix.apply_fsdp2(source.whole())
        got = fsdpfix.load_checkpoint(model, optimizer(model), tmp_path / "saved")
        torch.testing.assert_close(got, ema, rtol=0, atol=0, check_device=False)

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(names=["torchao-int8"]))
def test_an_unsharded_model_is_merged(name, tmp_path):
    source = Source(name, tmp_path)

    def alone():
        fsdpfix.save_merged(model := source.whole(), tmp_path / "merged")
        merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device())
        torch.testing.assert_close(logits(merged), logits(model), atol=1e-3, rtol=0)

    run_alone(alone)


@pytest.mark.parametrize("name", each(slow=["nf4"], names=[*WHOLE, "fp8"]))
def test_a_policy_casts_no_packed_weight_and_no_scale(name, tmp_path):
    source = Source(name, tmp_path)
    dtype = torch.bfloat16 if name == "torchao-float8" else torch.float32  # it takes no other input

    def packed(model):
        with fsdpfix.gathered(model):
            return {k: v for k, v in bits(model).items() if "proj" in k and "lora" not in k}

    def on_rank(rank):
        policy = {"mp_policy": fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
        plain, model = (source.in_shards(fsdp_kwargs=k, dtype=dtype) for k in (None, policy))
        assert packed(model) == packed(plain)
        assert_close(train(model, [rank], 1), train(plain, [rank], 1), 0.1)

    run_ranks(on_rank)
