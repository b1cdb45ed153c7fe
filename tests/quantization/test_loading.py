"""A quantised base that `from_pretrained` cuts as it loads, against one process that loads it."""

import contextlib
import gc
import io

import peft
import pytest
import torch
import transformers as hf
from harness import (
    count_collectives,
    device,
    needs_bitsandbytes,
    needs_fsdp2,
    needs_simulated,
    run_alone,
    run_ranks,
    simulated,
)
from harness.layouts import batch, logits, refusal, world_of
from harness.memory import track_memory
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, subclasses, tensors
from fsdpfix.quantization import bnb

from .schemes import CONFIGS, NAMES, Source, bits, each, llama, lora, mixtral
from .training import assert_close, train

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.device(extra="if slow"),
    needs_fsdp2,
]


@pytest.mark.parametrize("name", each(["nf4", "torchao-int8"], NAMES))
def test_it_has_the_bits_of_one_process_and_trains_alike(name, tmp_path):
    source = Source(name, tmp_path)

    def alone():
        model = source.whole()
        return bits(model), train(model, range(3))

    def on_rank(rank):
        model = source.in_shards()
        assert all(map(tensors.is_dtensor, model.parameters()))
        with fsdpfix.gathered(model):
            loaded = bits(model)
        return loaded, train(model, [rank])

    want, trained = run_alone(alone)
    for loaded, got in run_ranks(on_rank, 3):
        assert name == "fp8" or loaded == want
        assert_close(got, trained)


def packed_bytes(model):
    return sum(subclasses.nbytes(each) for p in model.parameters() for each in (p, *bnb.scales(p)))


def deep():
    return llama(num_hidden_layers=32).bfloat16()


@needs_simulated
@pytest.mark.parametrize(
    "name", each(slow=["nf4"], names=["nf4", "nf4-stored", "torchao-int8", "fp8"])
)
def test_a_device_never_holds_much_more_than_its_shards(name, tmp_path):
    source, adapter = Source(name, tmp_path, deep), lora(target_modules=["q_proj"])

    def on_rank(rank):
        peaks = []
        for load in source.in_shards, source.whole:
            gc.collect()
            start, _ = simulated.used(), simulated.peak()
            model = load(adapter)
            peaks.append(simulated.peak() - start)
            if load == source.in_shards:
                with fsdpfix.gathered(model):
                    size = packed_bytes(model)
            del model
        return peaks[0] / size, peaks[1] / size

    for ours, usual in run_ranks(on_rank, 4, backend="sim", timeout=120):
        assert ours <= 1 / 4 + 0.3 and usual >= 0.95


@pytest.mark.parametrize("name", each(slow=["int8"], names=["nf4", "int8", "torchao-int8"]))
def test_nor_does_a_rank_on_the_cpu(name, tmp_path):
    source = Source(name, tmp_path, deep)

    def on_rank(rank):
        with track_memory() as memory:
            model = source.in_shards(lora(target_modules=["q_proj"]))
        with fsdpfix.gathered(model):
            return memory.peak / packed_bytes(model)

    assert max(run_ranks(on_rank, 4, backend="gloo", timeout=120)) <= 1 / 4 + 0.3


@pytest.mark.parametrize(
    "name",
    each(
        slow=["nf4"], names=["nf4", "int8", "torchao-nf4", "torchao-int8", "torchao-float8", "fp8"]
    ),
)
def test_a_step_sends_the_weights_packed(name, tmp_path):
    def build():
        return llama(hidden_size=256, intermediate_size=512).bfloat16()

    source, adapter = Source(name, tmp_path, build), lora(r=1, target_modules=["q_proj"])
    run_alone(lambda: build().save_pretrained(tmp_path / "bf16"))

    def sent(model):
        with count_collectives() as counted:
            model(**batch(0)).loss.backward()
        return sum(counted.bytes.values())

    def on_rank(rank):
        plain = fsdpfix.from_pretrained(tmp_path / "bf16", adapter=adapter)
        return sent(source.in_shards(adapter)) / sent(plain)

    assert run_ranks(on_rank, timeout=120)[0] <= (0.3 if "nf4" in name else 0.55)


ADAPTERS = {
    "dora": lambda: lora(use_dora=True),
    "olora": lambda: lora(init_lora_weights="olora"),  # it quantises the base again
    "more-layers": lambda: lora(layer_replication=[[0, 2], [1, 3]]),
    "trained-head": lambda: lora(modules_to_save=["lm_head", "norm"]),
    "tokens": lambda: lora(trainable_token_indices=[1, 2, 3]),
    "ia3": lambda: peft.IA3Config(),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=["q_proj", "up_proj"]),
    "prompt": lambda: peft.PromptTuningConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=2, prompt_tuning_init="SAMPLE_VOCAB"
    ),
}


@needs_bitsandbytes
@pytest.mark.slow
@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.extra] * (k != "olora")) for k in ADAPTERS]
)
def test_an_adapter_starts_as_on_the_whole_base(kind, tmp_path):
    source = Source("nf4", tmp_path)

    def alone():
        model = source.whole(ADAPTERS[kind]())
        return bits(model), train(model, range(2))

    def on_rank(rank):
        model = source.in_shards(ADAPTERS[kind]())
        with fsdpfix.gathered(model):
            loaded = bits(model)
        return loaded, train(model, [rank])

    (want, trained), (loaded, got) = run_alone(alone), run_ranks(on_rank)[1]
    assert loaded == want
    assert_close(got, trained)


def _keywords(option):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard

    if option == "hybrid":
        return {"mesh": init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "fsdp"))}
    if option == "offloaded":
        return {"offload_policy": fsdp2.api().CPUOffloadPolicy(device().type != "cpu")}
    return {"shard_placement_fn": lambda param: Shard(1)}


@pytest.mark.parametrize("option", ["hybrid", "offloaded", "by-column"])
@pytest.mark.parametrize("name", each(names=["nf4", "int8", "torchao-int8", "fp8"]))
def test_with_fsdps_keywords(name, option, tmp_path):
    source, world = Source(name, tmp_path), world_of(option)

    def on_rank(rank):
        return train(source.in_shards(fsdp_kwargs=_keywords(option), resident="100KB"), [rank])

    want = run_alone(lambda: train(source.whole(), range(world), replicas=world // 2))
    assert_close(run_ranks(on_rank, world)[-1], want)


@needs_bitsandbytes
@pytest.mark.slow
def test_ranks_with_other_files_or_targets_are_refused(tmp_path):
    def other():
        model = llama()
        model.model.layers[1].mlp.up_proj.weight.data.neg_()
        return model

    sources = Source("nf4", tmp_path / "a"), Source("nf4", tmp_path / "b", other)
    for message in run_ranks(lambda rank: refusal(sources[rank].in_shards)):
        assert "quantised weights differ" in message
    adapters = lora(target_modules=["q_proj"]), lora(target_modules=["up_proj"])
    for message in run_ranks(lambda rank: refusal(sources[0].in_shards, adapters[rank])):
        assert "q_proj" in message and "up_proj" in message


@needs_bitsandbytes
@pytest.mark.slow
@pytest.mark.extra
def test_a_failure_on_one_rank_while_the_adapter_is_added_reaches_all(tmp_path):
    source = Source("nf4", tmp_path)
    for message in run_ranks(lambda rank: refusal(source.in_shards, lora(r=-1 if rank else 2))):
        assert "on rank 1" in message and "positive" in message


MERGED = {
    "head": lambda: lora(target_modules=["lm_head"]),
    "dora": lambda: lora(use_dora=True),
    "vera": lambda: peft.VeraConfig(r=4, target_modules=["q_proj"], init_weights=False),
    "ia3": lambda: peft.IA3Config(init_ia3_weights=False),
}


@pytest.mark.parametrize("kind", MERGED)
@pytest.mark.parametrize("name", each(names=["nf4", "torchao-int8"]))
def test_other_adapters_merge_into_plain_weights(name, kind, tmp_path):
    source = Source(name, tmp_path)
    config = CONFIGS[name]()
    config.llm_int8_skip_modules = config.modules_to_not_convert = []  # the head too

    def on_rank(rank):
        options = {"adapter": MERGED[kind](), "quantization_config": config}
        model = fsdpfix.from_pretrained(source.folder, **options)
        assert {type(value) for _, value in fsdpfix.iter_merged_weights(model)} == {torch.Tensor}
        fsdpfix.save_merged(model, tmp_path / "merged")
        merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device())
        torch.testing.assert_close(logits(merged), logits(model), atol=1e-3, rtol=0)

    run_ranks(on_rank)


@pytest.mark.parametrize("name", each(names=["nf4"]))
def test_a_merged_config_names_no_scheme_in_its_parts(name, tmp_path):
    source = Source(name, tmp_path)

    def on_rank(rank):
        model = source.in_shards()
        model.config.part = hf.LlamaConfig(quantization_config={"load_in_4bit": True})
        fsdpfix.save_merged(model, tmp_path / "merged")

    run_ranks(on_rank)
    assert "quantization_config" not in (tmp_path / "merged/config.json").read_text()


@needs_bitsandbytes
@pytest.mark.slow
def test_the_first_rank_shows_progress(tmp_path):
    source = Source("nf4", tmp_path)

    def on_rank(rank):
        hf.logging.enable_progress_bar()
        with contextlib.redirect_stderr(io.StringIO()) as shown:
            source.in_shards()
        return "30/30" in shown.getvalue()

    assert run_ranks(on_rank) == [True, False]


@needs_bitsandbytes
@pytest.mark.slow
def test_unquantised_experts_are_named_with_their_size(tmp_path):
    source = Source("nf4", tmp_path, mixtral)

    def on_rank(rank):
        with pytest.warns(
            UserWarning, match=r"experts are not quantised.* 3\.00 MiB, which is 9\d%"
        ):
            model = source.in_shards(lora(target_modules=["q_proj"]))
        return train(model, [rank])

    want = run_alone(lambda: train(source.whole(lora(target_modules=["q_proj"])), range(2)))
    assert_close(run_ranks(on_rank)[0], want)


@pytest.mark.parametrize("name", each(slow=["nf4"], names=["nf4", "int8"]))
def test_gpt2s_transposed_weights_are_merged_as_it_stores_them(name, tmp_path):
    def gpt2():
        drop = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        return hf.GPT2LMHeadModel(
            hf.GPT2Config(vocab_size=models.VOCAB, n_embd=64, n_layer=2, n_head=2, **drop)
        )

    source = Source(name, tmp_path, gpt2)

    def on_rank(rank):
        model = source.in_shards(lora(target_modules=["c_attn"]))
        fsdpfix.save_merged(model, tmp_path / "merged")
        merged = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").to(device())
        torch.testing.assert_close(logits(merged), logits(model), atol=0.01, rtol=0)

    run_ranks(on_rank)


@needs_bitsandbytes
@pytest.mark.slow
def test_freezing_every_adapter_after_the_load_is_refused(tmp_path):
    source = Source("nf4", tmp_path)

    def on_rank(rank):
        model = peft.prepare_model_for_kbit_training(source.in_shards())
        assert "prepare_model_for_kbit_training" in refusal(model(**batch(0)).loss.backward)
        # As a reward model, it passes a gradient on to what is trained outside it.
        inputs = torch.nn.Parameter(torch.ones(1, 4, model.config.hidden_size, device=device()))
        model(inputs_embeds=inputs).logits.sum().backward()
        assert inputs.grad.any()

    run_ranks(on_rank)
