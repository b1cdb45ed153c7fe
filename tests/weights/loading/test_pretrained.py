"""`from_pretrained` and `save_merged`, against plain transformers."""

import functools
import json
import os
import pickle
import tempfile

import peft
import pytest
import torch
import transformers as hf
from harness import needs_bitsandbytes, needs_fsdp2
from harness.layouts import LAYOUTS, assert_same, layouts, logits, lora_llama, refusal, seeded
from harness.memory import track_memory
from harness.ranks import run_alone, run_ranks
from safetensors.torch import load_file, save_file
from scenarios import models

import fsdpfix
from fsdpfix.compat import fsdp2, tensors

from ..adapters.test_adapters import Trap, retrained
from ..merging.test_merging import EXPERTS, merged, recent_peft

slow = pytest.mark.slow
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra="if slow")]
INDEX = "model.safetensors.index.json"
placed = LAYOUTS["unwrapped"]


def stored(folder):
    """Each file's tensors."""
    return {file.name: load_file(file) for file in sorted(folder.glob("*.safetensors"))}


def reload(cls, folder):
    model, report = cls.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return placed(model)


@pytest.mark.parametrize(
    "layout", layouts(["fsdp2"], ["fsdp2", "fsdp1"], ["fsdp2", "fsdp1", "ddp"])
)
def test_merged_folder_loads_with_transformers(layout, tmp_path):
    def on_rank(rank):
        model = LAYOUTS[layout](seeded(lambda: models.lora(models.llama(tied=True))))
        for size in ("20KB", "20KB", "30KB", None, "30KB"):
            fsdpfix.save_merged(model, tmp_path, max_shard_size=size)
            got = logits(reload(hf.AutoModelForCausalLM, tmp_path))
            torch.testing.assert_close(got, logits(model), atol=1e-4, rtol=0)

    (tmp_path / "model-00001-of-00009.safetensors").write_text("the user's")
    run_ranks(on_rank)
    shards = set(json.loads((tmp_path / INDEX).read_text())["weight_map"].values())
    others = {"config.json", "generation_config.json", INDEX, "model-00001-of-00009.safetensors"}
    assert set(os.listdir(tmp_path)) == shards | others


BUILDS = {
    "llama": lambda: models.lora(models.llama(tied=True)),
    "experts": lambda: models.lora(models.mixtral(), ["q_proj"], target_parameters=EXPERTS),
    "llava": lambda: models.lora(models.llava()),
    "t5": lambda: models.lora(models.t5(), ["q"]),
    "bert": lambda: models.lora(models.bert("BertForMaskedLM"), ["query"]),
}


@recent_peft
@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "experts")) for n in BUILDS])
def test_files_are_those_that_transformers_writes(name, tmp_path):
    def on_rank(rank):
        model = fsdpfix.apply_fsdp2(seeded(BUILDS[name]))
        fsdpfix.save_merged(model, tmp_path / "ours", max_shard_size=20_000)
        if rank == 0:
            plain = seeded(BUILDS[name]).merge_and_unload()
            plain.save_pretrained(tmp_path / "theirs", max_shard_size=20_000)

    run_ranks(on_rank)
    ours, theirs = stored(tmp_path / "ours"), stored(tmp_path / "theirs")
    assert_same(
        *({k: v for f in each.values() for k, v in f.items()} for each in (ours, theirs)), atol=1e-6
    )
    if name != "experts":  # transformers counts a whole fused tensor for each of its views
        assert {k: set(v) for k, v in ours.items()} == {k: set(v) for k, v in theirs.items()}
    configs = [
        json.loads((tmp_path / each / "config.json").read_text()) for each in ("ours", "theirs")
    ]
    assert configs[0] == configs[1]


TIED = {
    "head": lambda: models.lora(models.llama(True), ["lm_head"]),
    "both": lambda: models.lora(models.llama(True), ["embed_tokens"], ensure_weight_tying=True),
    "saved": lambda: retrained(models.lora(models.llama(True), modules_to_save=["lm_head"])),
    "tokens": lambda: retrained(models.lora(models.llama(True), trainable_token_indices=[5, 9])),
    "t5": lambda: models.lora(models.t5(), ["lm_head"]),
}


@recent_peft
@pytest.mark.parametrize("name", [pytest.param(n, marks=[slow] * (n != "head")) for n in TIED])
def test_an_adapter_on_tied_weights_computes_the_same_once_merged(name, tmp_path):
    def on_rank(rank):
        plain = placed(seeded(TIED[name]))
        want = logits(plain)
        fsdpfix.save_merged(fsdpfix.apply_fsdp2(seeded(TIED[name])), tmp_path)
        got = logits(reload(type(plain.get_base_model()), tmp_path))
        torch.testing.assert_close(got, want, atol=1e-4, rtol=0)
        if name == "head":  # PEFT's merge changes the embedding too
            with pytest.warns(UserWarning, match="tie_word_embeddings=False"):
                merged(plain)
            assert not torch.allclose(logits(plain.merge_and_unload()), want, atol=1e-2)

    run_ranks(on_rank)


@needs_fsdp2
@slow
def test_memory_of_a_merged_save_does_not_grow_with_the_blocks(tmp_path):
    def peak(blocks):
        model = fsdpfix.apply_fsdp2(
            seeded(lambda: models.lora(models.llama(num_hidden_layers=blocks)))
        )
        with track_memory() as memory:
            fsdpfix.save_merged(model, tmp_path)
        block = model.get_base_model().model.layers[0]
        return memory.peak, sum(p.numel() * p.element_size() for p in block.parameters())

    (few, block), (many, _) = run_ranks(lambda rank: (peak(2), peak(32)))[0]
    assert many - few < 4 * block  # gloo may still hold two gathers, of 1.5 blocks each


def test_a_plain_module_and_bad_arguments(tmp_path):
    def check():
        model = models.Plain()
        fsdpfix.save_merged(model, tmp_path)
        assert_same(load_file(tmp_path / "model.safetensors"), model.state_dict())
        assert "max_shard_size" in refusal(
            fsdpfix.save_merged, model, tmp_path, max_shard_size="big"
        )
        assert "is a file" in refusal(fsdpfix.save_merged, model, tmp_path / "model.safetensors")
        fsdpfix.save_adapter(lora_llama(), tmp_path)
        assert "again on top" in refusal(fsdpfix.save_merged, model, tmp_path)
        cause = "process group" if fsdp2.api() else "no FSDP2"
        assert cause in refusal(fsdpfix.from_pretrained, tmp_path)

    run_alone(check)


def wide(build=models.llama):
    """Large enough for its weights to go through scratch files."""
    return build(tied=True, hidden_size=128, intermediate_size=256, vocab_size=300)


def save(build, folder, **options):
    run_alone(lambda: seeded(build).save_pretrained(folder, safe_serialization=True, **options))
    return folder


@needs_fsdp2
@pytest.mark.stack
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_from_pretrained_equals_transformers_and_peft(dtype, tmp_path):
    source = save(wide, tmp_path / "base", max_shard_size="400KB")
    config = models.lora_config(use_dora=True)

    def on_rank(rank):
        tempfile.tempdir = str(tmp_path)
        torch.manual_seed(rank)
        model = fsdpfix.from_pretrained(source, adapter=config, dtype=dtype)
        assert model.training and all(map(tensors.is_dtensor, model.parameters()))
        assert model.lm_head.weight is model.get_input_embeddings().weight
        torch.manual_seed(0)
        plain = hf.LlamaForCausalLM.from_pretrained(source, torch_dtype=dtype)
        plain = placed(peft.get_peft_model(plain, config))
        assert_same(
            {k: tensors.full_tensor(v) for k, v in model.named_parameters()},
            dict(plain.named_parameters()),
        )
        assert_same(dict(model.named_buffers()), dict(plain.named_buffers()))
        fsdpfix.save_adapter(retrained(plain), tmp_path / "adapter")
        model = fsdpfix.from_pretrained(str(source), adapter=tmp_path / "adapter", dtype=dtype)
        torch.testing.assert_close(logits(model), logits(plain))
        assert all(p.requires_grad == ("lora_" in k) for k, p in model.named_parameters())

    run_ranks(on_rank)
    assert not list(tmp_path.glob("fsdpfix-*"))


def _is_mapped(tensor):
    with open("/proc/self/maps") as maps:
        for line in maps:
            start, end = (int(edge, 16) for edge in line.split()[0].split("-"))
            if start <= tensor.data_ptr() < end:
                return "/" in line


@needs_fsdp2
@recent_peft
@pytest.mark.skipif(not os.path.exists("/proc/self/maps"), reason="needs Linux")
@pytest.mark.parametrize("kind", ["cast", pytest.param("fused", marks=slow)])
def test_converted_weights_are_not_in_a_ranks_own_memory(kind, tmp_path, monkeypatch):
    def experts():
        sizes = {**models.SIZES, "hidden_size": 128, "intermediate_size": 256}
        return hf.MixtralForCausalLM(hf.MixtralConfig(**sizes, num_key_value_heads=2))

    source = save(wide if kind == "cast" else experts, tmp_path)
    dtype = torch.bfloat16 if kind == "cast" else None

    def private(model):
        large = [param for param in model.parameters() if param.numel() >= 2**15]
        return sum(not _is_mapped(param) for param in large)

    def on_rank(rank):
        seen = []

        def shard(model, *args, **kwargs):
            seen.append(private(model))
            return fsdpfix.apply_fsdp2(model, *args, **kwargs)

        monkeypatch.setattr("fsdpfix.weights.loading.pretrained.apply_fsdp2", shard)
        model = fsdpfix.from_pretrained(source, dtype=dtype)
        plain = hf.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        assert seen == [0] and private(plain) > 0
        assert_same(merged(model), plain.state_dict())

    run_ranks(on_rank)


@needs_fsdp2
@slow
@needs_bitsandbytes
def test_a_class_of_ones_own_and_a_4_bit_base(tmp_path):
    source = save(wide, tmp_path / "base")

    def on_rank(rank):
        torch.manual_seed(rank)
        config = models.lora_config(task_type="SEQ_CLS")
        cls = hf.AutoModelForSequenceClassification
        model = fsdpfix.from_pretrained(source, adapter=config, model_class=cls, num_labels=3)
        assert logits_of_classes(model).shape == (1, 3)
        small = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
        model = fsdpfix.from_pretrained(
            source, adapter=models.lora_config(), quantization_config=small
        )
        fsdpfix.save_merged(retrained(model), tmp_path / "merged")
        got = logits(reload(hf.AutoModelForCausalLM, tmp_path / "merged"))
        torch.testing.assert_close(got, logits(model), atol=0.05, rtol=0)

    def logits_of_classes(model):
        return model(input_ids=torch.tensor([[4, 5]], device=model.device)).logits

    run_ranks(on_rank)


@needs_fsdp2
def test_a_bad_source_is_refused_on_every_rank(tmp_path):
    good, short, lacking, pickled = (save(models.llama, tmp_path / name) for name in "abcd")
    os.truncate(short / "model.safetensors", 50_000)
    weights = {k: v.clone() for k, v in load_file(lacking / "model.safetensors").items()}
    del weights["model.norm.weight"]
    save_file(weights, lacking / "model.safetensors", {"format": "pt"})
    (pickled / "model.safetensors").unlink()
    (pickled / "pytorch_model.bin").write_bytes(pickle.dumps(Trap(pickled)))

    def on_rank(rank):
        for source, words in [
            (short, "model.safetensors is cut off"),
            (lacking, "lacks model.norm.weight"),
            (pickled, "pickle"),
            (tmp_path / "absent", "does not exist"),
        ]:
            message = refusal(fsdpfix.from_pretrained, source if rank else good)
            assert words in message and "rank 1" in message, message
        assert "device_map" in refusal(fsdpfix.from_pretrained, good, device_map="auto")
        assert "PEFT config" in refusal(fsdpfix.from_pretrained, good, adapter={"r": 4})

    run_ranks(on_rank)
    assert not (pickled / "ran").exists()


@slow
@needs_bitsandbytes
def test_an_8_bit_base_is_dequantised(tmp_path):
    source = save(wide, tmp_path)

    def on_rank(rank):
        small = hf.BitsAndBytesConfig(load_in_8bit=True)
        model = fsdpfix.from_pretrained(
            source, adapter=models.lora_config(), quantization_config=small
        )
        assert_same(merged(model), seeded(wide).state_dict(), atol=0.003)

    run_ranks(on_rank)


@needs_fsdp2
@slow
def test_an_adapter_is_found_by_its_hub_name(tmp_path):
    """In the hub client's cache, so that nothing is downloaded."""
    repo, commit = tmp_path / "cache/models--owner--adapter", "0" * 40
    (repo / "refs").mkdir(parents=True)
    (repo / "refs/main").write_text(commit)

    def prepare():
        seeded(models.llama).save_pretrained(tmp_path / "base")
        model = placed(seeded(lora_llama))
        model.save_pretrained(repo / "snapshots" / commit)
        return logits(model)

    def on_rank(rank):
        cached = {"cache_dir": tmp_path / "cache", "local_files_only": True}
        load = functools.partial(fsdpfix.from_pretrained, tmp_path / "base", **cached)
        assert "owner/other is no folder" in refusal(load, adapter="owner/other")
        return logits(load(adapter="owner/adapter"))

    want = run_alone(prepare)
    torch.testing.assert_close(run_ranks(on_rank), [want, want])
