"""Checkpoints that ship in FP8. The kernels need a GPU, so no test here runs them."""

import peft
import pytest
import torch
import transformers as hf
from harness import device, needs_fsdp2, run_alone, run_ranks
from harness.layouts import assert_same, logits, refusal
from harness.memory import track_memory
from safetensors.torch import load_file

import fsdpfix
from fsdpfix.compat import fsdp2
from fsdpfix.quantization import fp8

from .schemes import Source, llama, lora, mixtral
from .training import assert_close, train

pytestmark = [
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.device(extra=True),
    pytest.mark.skipif(torch.cuda.device_count() > 0, reason="there the kernels would run"),
    pytest.mark.slow,
    needs_fsdp2,
]
ATTENTION = ["q_proj", "v_proj"]


def narrow(model):
    return {name for name, p in model.named_parameters() if p.dtype == torch.float8_e4m3fn}


@pytest.mark.parametrize("build", [llama, mixtral])
def test_it_stays_fp8_and_trains_and_merges_as_the_dequantised_model(build, tmp_path):
    source, adapter = Source("fp8", tmp_path, build), lora(target_modules=ATTENTION)

    def alone():
        model = source.whole(adapter)
        assert not narrow(model)
        return train(model, range(2)), model.merge_and_unload().state_dict()

    def on_rank(rank):
        model = source.in_shards(adapter)
        large = {n for n, p in model.named_parameters() if ".layers." in n and p.numel() > 1e4}
        assert narrow(model) == large
        update = train(model, [rank])
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        assert logits(source.in_shards(tmp_path / "adapter")).equal(logits(model))
        fsdpfix.save_merged(model, tmp_path / "merged")
        return update, hf.AutoModelForCausalLM.from_pretrained(tmp_path / "merged").state_dict()

    (want, merged), (got, saved) = run_alone(alone), run_ranks(on_rank)[0]
    assert_close(got, want)
    assert_same(saved, merged, atol=1e-5)


def as_on_a_gpu(source, targets=ATTENTION):
    """transformers' own FP8 layers, as it loads them where it has the kernels."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    FineGrainedFP8HfQuantizer.validate_environment = lambda *args, **kwargs: None
    return source.whole(lora(target_modules=targets))


def test_a_layer_gets_the_files_bytes_under_a_policy_that_plain_fsdp_would_apply_to_them(tmp_path):
    source = Source("fp8", tmp_path)
    stored = load_file(source.folder / "model.safetensors")

    def seen_by_layers(shard):
        model, seen = as_on_a_gpu(source), {}
        for name, layer in model.base_model.model.named_modules():
            if fp8.scales_of_weights(layer):

                def forward(x, name=name, layer=layer):  # in place of the kernel
                    for key, param in layer.named_parameters():
                        seen[f"{name.removesuffix('.base_layer')}.{key}"] = param.data.cpu().clone()
                    return x.new_zeros(*x.shape[:-1], layer.out_features)

                layer.forward = forward
        shard(model, mp_policy=fsdp2.api().MixedPrecisionPolicy(torch.bfloat16))
        logits(model)
        assert len(seen) == 3 * 7 * 2
        return [name for name, value in seen.items() if not _same(value, stored[name])]

    def on_rank(rank):
        assert not seen_by_layers(lambda model, **kwargs: fsdpfix.apply_fsdp2(model, kwargs))
        if device().type == "cpu" and torch.__version__ >= (2, 8):
            assert len(seen_by_layers(fsdp2.api().fully_shard)) == 3 * 7 * 2

    run_ranks(on_rank)


def test_an_fp8_product_without_a_backward_pass_is_avoided_or_refused(tmp_path):
    """As in transformers before 5.22 on a GPU. transformers 4 also ends a load with `to()`."""
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    source, adapter = Source("fp8", tmp_path), lora(target_modules=ATTENTION)

    def on_rank(rank):
        FineGrainedFP8HfQuantizer.is_trainable = False
        assert "no backward pass" in refusal(fsdpfix.apply_fsdp2, as_on_a_gpu(source))
        assert "no backward pass" in refusal(
            source.in_shards, peft.LoHaConfig(target_modules=ATTENTION)
        )
        finish = FineGrainedFP8HfQuantizer.postprocess_model
        FineGrainedFP8HfQuantizer.postprocess_model = lambda self, model, **more: finish(
            self, model.to(device()), **more
        )
        model = source.in_shards(adapter)
        assert narrow(model)
        return train(model, [rank])

    assert_close(run_ranks(on_rank)[0], run_alone(lambda: train(source.whole(adapter), range(2))))


def test_lora_on_fp8_experts_is_neither_trained_nor_merged(tmp_path):
    source = Source("fp8", tmp_path, mixtral)

    def on_rank(rank):
        model = as_on_a_gpu(source, "all-linear")
        assert "it would not learn" in refusal(fsdpfix.apply_fsdp2, model)
        fsdpfix.apply_fsdp2(model.requires_grad_(False))
        assert "Only plain LoRA" in refusal(fsdpfix.save_merged, model, tmp_path / "merged")

    run_ranks(on_rank)


def _same(one, other):
    return one.dtype == other.dtype and one.view(torch.uint8).equal(other.view(torch.uint8))


READING = {
    "dora": lambda: lora(use_dora=True),
    "on the experts": lambda: lora(target_modules="all-linear"),
    "trained copies": lambda: lora(target_modules=ATTENTION, modules_to_save=["mlp"]),
}


@pytest.mark.parametrize("kind", READING)
def test_what_reads_the_weights_gets_a_dequantised_base_and_a_warning(kind, tmp_path):
    source = Source("fp8", tmp_path, mixtral if kind == "on the experts" else llama)

    def on_rank(rank):
        with pytest.warns(UserWarning, match="dequantised as it loads"):
            model = source.in_shards(READING[kind]())
        assert not narrow(model)
        return train(model, [rank])

    want = run_alone(lambda: train(source.whole(READING[kind]()), range(2)))
    assert_close(run_ranks(on_rank)[0], want)


def test_pefts_own_merge_and_a_late_dora_are_refused(tmp_path):
    source = Source("fp8", tmp_path)

    def on_rank(rank):
        model = source.in_shards()
        before = logits(model)
        assert "save_merged" in refusal(model.merge_adapter)
        assert "dequantize=True" in refusal(model.add_adapter, "late", lora(use_dora=True))
        assert logits(model).equal(before)

    run_ranks(on_rank)


def test_backward_keeps_no_dequantised_weight(tmp_path):
    source = Source("fp8", tmp_path, lambda: llama(num_hidden_layers=12))

    def on_rank(rank):
        model = source.in_shards(lora(target_modules=ATTENTION))
        ids = torch.tensor([[1, 2]], device=device())
        with track_memory() as memory:
            model(input_ids=ids, labels=ids).loss.backward()
        return memory.peak / sum(4 * param.numel() for param in model.parameters())

    assert run_ranks(on_rank)[0] < 0.25


def test_blocks_need_not_divide_the_weight():
    layer = torch.nn.Linear(5, 3, bias=False)
    layer.block_size = 2, 4
    layer.weight = torch.nn.Parameter(torch.ones(3, 5).to(torch.float8_e4m3fn))
    layer.weight_scale_inv = torch.nn.Parameter(torch.tensor([[1.0, 2.0], [3.0, 4.0]]))
    got = fp8.dequantized(layer, dict(layer.named_parameters()), torch.float32)["weight"]
    assert got.tolist() == [[1, 1, 1, 1, 2], [1, 1, 1, 1, 2], [3, 3, 3, 3, 4]]
    exponents = torch.tensor([[127, 128], [126, 129]], dtype=torch.uint8)
    params = {"weight": layer.weight, "weight_scale_inv": exponents}
    assert fp8.dequantized(layer, params, torch.float32)["weight"][1:, 3:].tolist() == [
        [1, 2],
        [0.5, 4],
    ]
    layer.weight = torch.nn.Parameter(torch.ones(3, 5, dtype=torch.int8), False)
    assert "FP4" in refusal(fp8.dequantized, layer, params, torch.float32)


@pytest.mark.extra
def test_a_mixture_of_experts_generates(tmp_path):
    source, adapter = Source("fp8", tmp_path, mixtral), lora(target_modules=ATTENTION)

    def generate(model):
        ids = torch.tensor([[3, 4, 5]], device=device())
        return model.eval().generate(input_ids=ids, max_new_tokens=6, do_sample=False).tolist()

    want = run_alone(lambda: generate(source.whole(adapter)))
    assert run_ranks(lambda rank: generate(source.in_shards(adapter))) == [want, want]
