"""Schemes that fsdpfix cannot decode train as in one process, or are refused by name."""

import json
import warnings
from importlib.util import find_spec

import peft
import pytest
import torch
import transformers as hf
from harness import needs_fsdp2, run_alone, run_ranks
from harness.layouts import batch, seeded
from scenarios import models
from torch import nn

import fsdpfix
from fsdpfix.compat import fsdp2, tensors
from fsdpfix.quantization import foreign

from .training import assert_close, train, trained

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore"), needs_fsdp2]
extra = pytest.mark.extra
needs_5 = pytest.mark.skipif(int(hf.__version__.split(".")[0]) < 5, reason="needs transformers 5")


class Packed(nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.in_features, self.out_features = linear.in_features, linear.out_features
        scales = linear.weight.detach().abs().amax(1, keepdim=True) / 127
        self.keep((linear.weight.detach() / scales).round().to(torch.int8), scales)

    def forward(self, x):
        return nn.functional.linear(x, self.decoded().to(x.dtype))


class InBuffers(Packed):
    """As GPTQ and AWQ."""

    def keep(self, codes, scales):
        self.register_buffer("qweight", codes.view(torch.int32))
        self.register_buffer("scales", scales)

    def decoded(self):
        return self.qweight.view(torch.int8) * self.scales


class LaidOutLate(Packed):
    """As AQLM, which on CPU transposes its codes at the first call."""

    is_ready = False

    def keep(self, codes, scales):
        self.codes, self.scales = nn.Parameter(codes, False), nn.Parameter(scales, False)

    def decoded(self):
        if not self.is_ready:
            self.codes.data, self.is_ready = self.codes.data.T.contiguous(), True
        return self.codes.T * self.scales


class BesideMeta(Packed):
    """As HQQ."""

    storage = torch.uint8

    def keep(self, codes, scales):
        self.W_q, self.meta = nn.Parameter(codes.view(self.storage), False), {"scale": scales}

    def decoded(self):
        return self.W_q.view(torch.int8) * self.meta["scale"]


class ViewedAsFloats(BesideMeta):
    """As HQQ with `view_as_float`."""

    storage = torch.float32


def build(cls):
    model = seeded(lambda: models.lora(models.llama(), ["q_proj", "v_proj"]))
    if cls is LaidOutLate:
        model.get_base_model().config.quantization_config = {"quant_method": cls.__name__}
    for block in model.get_base_model().model.layers:
        block.mlp.up_proj = cls(block.mlp.up_proj)
        block.self_attn.q_proj.base_layer = cls(block.self_attn.q_proj.base_layer)
    return model


def caught(call):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        return call(), [str(each.message) for each in found]


@pytest.mark.parametrize(
    "cls",
    [InBuffers, LaidOutLate, *(pytest.param(c, marks=extra) for c in (BesideMeta, ViewedAsFloats))],
)
def test_it_trains_resumes_and_is_not_merged(cls, tmp_path):
    def on_rank(rank):
        model, said = caught(lambda: fsdpfix.apply_fsdp2(build(cls)))
        (note,) = said
        assert f"quantised with {cls.__name__}" in note and "B that cannot be sharded" in note
        codes = [t for layer in foreign.layers(model) for t in foreign.codes(layer).values()]
        assert {tensors.is_dtensor(each) for each in codes} == {issubclass(cls, BesideMeta)}
        got = train(model, [rank])
        with fsdpfix.gathered(model), torch.no_grad():
            loss = model(**batch(0, 0)).loss
        fsdpfix.save_checkpoint(model, None, tmp_path / "checkpoint")
        fsdpfix.save_adapter(model, tmp_path / "adapter")
        for merge in lambda m: fsdpfix.save_merged(m, tmp_path / "m"), fsdpfix.iter_merged_weights:
            with pytest.raises(fsdpfix.FsdpFixError, match=f"quantised with {cls.__name__}"):
                list(merge(model))
        again = fsdpfix.apply_fsdp2(build(cls))
        fsdpfix.load_checkpoint(again, None, tmp_path / "checkpoint")
        assert again(**batch(0, 0)).loss.item() == pytest.approx(loss.item())
        return got

    want = run_alone(lambda: train(build(cls), range(2)))
    for got in run_ranks(on_rank):
        assert_close(got, want)
    assert not (tmp_path / "m").exists()


@extra
@pytest.mark.parametrize("cls", [InBuffers, LaidOutLate, BesideMeta, ViewedAsFloats])
@pytest.mark.parametrize("how", ["fsdp1", "bf16", "bf16, replicated"])
def test_under_fsdp1_and_mixed_precision(cls, how):
    def on_rank(rank):
        if how != "fsdp1":
            policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)
            options = {"replicate_adapters": "replicated" in how}
            return train(fsdpfix.apply_fsdp2(build(cls), {"mp_policy": policy}, **options), [rank])
        start, model = trained(build(cls)), fsdpfix.apply_fsdp1(build(cls))
        train(model, [rank])
        with model.summon_full_params(model):
            return {name: value - start[name] for name, value in trained(model).items()}

    want = run_alone(lambda: train(build(cls), range(2)))
    for got in run_ranks(on_rank):
        assert_close(got, want, 1e-3 if how == "fsdp1" else 0.1)


@extra
def test_an_index_beside_a_scale_is_no_quantised_layer():
    model = seeded(lambda: models.lora(models.llama()))
    norm = model.get_base_model().model.norm
    norm.bias = nn.Module()
    norm.bias.register_buffer("index", torch.zeros(4, 4, dtype=torch.int32))
    norm.bias.scale = nn.Parameter(torch.ones(4), False)
    assert "model.norm.bias.index" in dict(fsdpfix.iter_merged_weights(model))


class OfOnesOwn(LaidOutLate):
    is_ready = True

    def decoded(self):
        return self.codes * self.scales


@extra
def test_integer_and_float8_parameters_that_no_config_names_are_sharded():
    def on_rank(rank):
        model = build(OfOnesOwn)
        down = model.get_base_model().model.layers[0].mlp.down_proj
        down.weight = nn.Parameter(down.weight.to(torch.float8_e4m3fn), False)
        policy = {"mp_policy": fsdp2.api().MixedPrecisionPolicy(torch.bfloat16)}
        assert caught(lambda: fsdpfix.apply_fsdp2(model, policy))[1] == []
        assert all(map(tensors.is_dtensor, model.parameters()))
        assert model(**batch(0, rank)).loss.isfinite()

    run_ranks(on_rank)


@extra
def test_plain_fsdp1_does_not_compute_with_cast_codes():
    from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision

    def on_rank(rank):
        model = build(ViewedAsFloats)
        model = FullyShardedDataParallel(
            model,
            auto_wrap_policy=fsdpfix.fsdp_auto_wrap_policy(model),
            mixed_precision=MixedPrecision(torch.bfloat16),
            device_id=torch.device("cpu"),
        )
        with pytest.raises(fsdpfix.FsdpFixError, match="has cast the quantised W_q"):
            model(**batch(0, rank))

    run_ranks(on_rank, backend="gloo")


def test_masks_and_indices_are_not_taken_for_weights():
    sparse, attention = nn.Linear(4, 4), nn.ModuleDict({"qkv": nn.Linear(4, 4)})
    sparse.register_buffer("mask", torch.ones(4, 4, dtype=torch.uint8))
    attention.register_buffer("index", torch.ones(4, 4, dtype=torch.int32))
    attention.logit_scale = nn.Parameter(torch.ones(4))
    assert foreign.name(nn.Sequential(sparse, attention)) is None


def _untrainable(base):
    from transformers.quantizers import AutoHfQuantizer

    base.hf_quantizer = AutoHfQuantizer.from_config(hf.Mxfp4Config())


def _decompressing(base):
    base.ct_decompress_hook = base.register_forward_pre_hook(lambda *_: None)


@needs_5
@pytest.mark.parametrize(
    ("mark", "message"),
    [
        (_untrainable, r"with mxfp4.*Mxfp4Config\(dequantize=True\)"),
        (_decompressing, r"with compressed-tensors.*CompressedTensorsConfig\(dequantize=True\)"),
    ],
)
def test_it_is_refused_before_anything_changes(mark, message):
    def on_rank(rank):
        model = models.lora(models.llama())
        before = [(id(p), p.clone()) for p in model.parameters()]
        if rank == 1:
            mark(model.get_base_model())
        for apply in fsdpfix.apply_fsdp2, fsdpfix.apply_fsdp1:
            with pytest.raises(fsdpfix.FsdpFixError, match=message):
                apply(model)
        for (was, value), param in zip(before, model.parameters(), strict=True):
            assert id(param) == was and param.equal(value)
        if mark is _untrainable:  # a reference model only runs
            fsdpfix.apply_fsdp2(model.requires_grad_(False))

    run_ranks(on_rank)


def _name_scheme(folder, scheme):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": scheme}))


@needs_5
@extra
@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("eetq", "cannot load here"),
        ("fbgemm_fp8", "cannot (load here|train)"),
        ("vptq", "cannot (load here|train)"),
        ("made-up", "does not know"),
    ],
)
def test_a_checkpoint_that_cannot_be_loaded_is_named(method, message, tmp_path):
    run_alone(lambda: models.llama().save_pretrained(tmp_path))
    _name_scheme(tmp_path, {"quant_method": method})

    def on_rank(rank):
        with pytest.raises(fsdpfix.FsdpFixError, match=f"quantised with {method}.*{message}"):
            fsdpfix.from_pretrained(tmp_path, adapter=peft.LoraConfig())

    run_ranks(on_rank, backend="gloo")


def _save_as_mxfp4(folder):
    from safetensors.torch import load_file, save_file

    sizes = {**models.SIZES, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2}
    config = hf.GptOssConfig(**sizes | experts | {"head_dim": 16, "num_key_value_heads": 2})
    seeded(lambda: hf.GptOssForCausalLM(config)).bfloat16().save_pretrained(folder)
    weights = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    for name in [name for name in weights if name.endswith("_proj")]:
        count, columns, rows = weights.pop(name).shape
        shape = count, rows, columns // 32
        weights[f"{name}_blocks"] = torch.randint(256, (*shape, 16), dtype=torch.uint8)
        weights[f"{name}_scales"] = torch.full(shape, 120, dtype=torch.uint8)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    _name_scheme(folder, {"quant_method": "mxfp4"})


@needs_5
@pytest.mark.skipif(bool(find_spec("triton")), reason="transformers may keep it packed")
@pytest.mark.parametrize("asked", [False, pytest.param(True, marks=extra)])
def test_mxfp4_without_kernels_is_dequantised_with_a_warning(asked, tmp_path):
    run_alone(lambda: _save_as_mxfp4(tmp_path))
    options = {"quantization_config": hf.Mxfp4Config(dequantize=True)} if asked else {}
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)

    def alone():
        torch.manual_seed(0)
        base = hf.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        return train(peft.get_peft_model(base, adapter).train(), range(2))

    def on_rank(rank):
        torch.manual_seed(0)
        model, said = caught(lambda: fsdpfix.from_pretrained(tmp_path, adapter=adapter, **options))
        notes = [each for each in said if "mxfp4" in each and "The base takes" in each]
        assert len(notes) == (not asked)
        assert all(t.is_floating_point() for _, t in fsdpfix.iter_merged_weights(model))
        return train(model, [rank])

    want = run_alone(alone, backend="gloo")
    for got in run_ranks(on_rank, backend="gloo"):
        assert_close(got, want, 0.02)
