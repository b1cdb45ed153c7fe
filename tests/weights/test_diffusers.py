"""diffusers' files, against its own pipelines and loaders in one process."""

import functools
import json
import os
import warnings

import peft
import pytest
import torch
from harness import device, needs_fsdp2, run_alone, run_ranks
from harness.layouts import LAYOUTS, assert_same, refusal
from safetensors.torch import load_file, save_file
from scenarios import diffusion as d

import fsdpfix

extra = pytest.mark.extra
pytestmark = [needs_fsdp2, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
LORA = "pytorch_lora_weights.safetensors"
TEXT = {"target_modules": ["q_proj", "fc1"], "r": 3, "lora_alpha": 1, "use_dora": True}
close = functools.partial(torch.testing.assert_close, atol=2e-4, rtol=1e-4)


@pytest.fixture(autouse=True)
def diffusers():
    module = pytest.importorskip("diffusers")
    d.pipeline("sd")  # so that the ranks need not import it
    return module


def trained(family, inject=True, text=(), seed=1, **options):
    """A pipeline, and those of its components that have adapters."""
    pipe, name = d.pipeline(family), d.FAMILIES[family].denoiser
    configs = {name: d.lora(**options)} | {key: d.lora(**TEXT) for key in text}
    models = {
        key: d.adapt(getattr(pipe, key), config, inject, seed + at)
        for at, (key, config) in enumerate(configs.items())
    }
    return pipe, models


def shown(family, folder):
    pipe = d.pipeline(family)
    pipe.load_lora_weights(folder)
    return d.picture(pipe, family)


def require_shown(family, folder, pipe):
    want = d.picture(pipe, family)
    assert (want - d.picture(d.pipeline(family), family)).abs().max() > 0.01
    close(shown(family, folder), want)


def warned(call, *args):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        call(*args)
    return " ".join(str(each.message) for each in caught)


@pytest.mark.parametrize(
    ("family", "inject", "layout"),
    [
        ("sd", False, "fsdp2"),
        ("flux", True, "fsdp2"),
        pytest.param("sd", True, "fsdp1", marks=extra),
        pytest.param("sdxl", True, "fsdp2-resident", marks=extra),
        pytest.param("flux", False, "fsdp2-compiled-checkpointed", marks=extra),
        pytest.param("wan", True, "fsdp2-replicated", marks=extra),
    ],
)
def test_the_pipeline_gives_the_trained_picture(family, inject, layout, tmp_path):
    def on_rank(rank):
        (model,) = trained(family, inject)[1].values()
        fsdpfix.save_adapter(LAYOUTS[layout](model), tmp_path)

    run_ranks(on_rank)
    require_shown(family, tmp_path, trained(family, inject)[0])
    base = getattr(pipe := d.pipeline(family), d.FAMILIES[family].denoiser)
    peft.PeftModel.from_pretrained(base, tmp_path)
    close(d.picture(pipe, family), shown(family, tmp_path))


@extra
def test_the_pipeline_loads_nothing_from_pefts_files_alone(tmp_path):
    trained("sd", inject=False)[1]["unet"].save_pretrained(tmp_path)
    close(shown("sd", tmp_path), d.picture(d.pipeline("sd"), "sd"))


SETTINGS = {
    "patterns": {"rank_pattern": {"to_k": 4}, "alpha_pattern": {"to_v": 1}},
    "rslora": {"use_rslora": True, "r": 4},
    "dora": {"use_dora": True},
    "bias": {"lora_bias": True, "target_modules": ["to_out.0"]},
    "dropout": {"lora_dropout": 0.5, "init_lora_weights": "gaussian"},
    "all": {"target_modules": "all-linear"},
    "regex": {"target_modules": r"proj_out|.*\.(conv1|to_q)"},
    "excluded": {"exclude_modules": ["to_k"]},
}


@extra
@pytest.mark.parametrize("family", ["sd", "flux"])
@pytest.mark.parametrize("setting", SETTINGS)
def test_settings_reach_the_pipeline_and_come_back(family, setting, tmp_path):
    pipe, models = trained(family, **SETTINGS[setting])
    fsdpfix.save_adapter(*models.values(), tmp_path)
    require_shown(family, tmp_path, pipe)
    assert b".rank_pattern" in (tmp_path / LORA).read_bytes()  # diffusers 0.35 fails without it
    other, models = trained(family, seed=5, **SETTINGS[setting])
    fsdpfix.load_adapter(*models.values(), tmp_path / LORA)
    close(d.picture(other, family), d.picture(pipe, family))


@pytest.mark.parametrize(
    ("family", "form"),
    [
        ("sdxl", "dict"),
        pytest.param("sd", "pipeline", marks=extra),
        pytest.param("flux", "module", marks=extra),
    ],
)
def test_text_encoders_share_the_file(family, form, tmp_path):
    text = ["text_encoder", "text_encoder_2"][: 1 + (family == "sdxl")]

    def sharded(seed):
        pipe, models = trained(family, form != "module", text, seed)
        for model in models.values():
            fsdpfix.apply_fsdp2(model)
        return pipe, {"dict": models, "pipeline": pipe, "module": torch.nn.ModuleDict(models)}[form]

    def on_rank(rank):
        fsdpfix.save_adapter(sharded(1)[1], tmp_path)
        pipe, given = sharded(9)
        fsdpfix.load_adapter(given, tmp_path)
        return d.picture(pipe, family)

    loaded = run_ranks(on_rank)
    require_shown(family, tmp_path, pipe := trained(family, form != "module", text)[0])
    close(loaded, [d.picture(pipe, family)] * 2)
    other, models = trained(family, True, text, seed=9)
    for name, model in models.items():
        if name == "text_encoder" and len(text) > 1:  # it has the layers of both
            assert "under its name" in refusal(fsdpfix.load_adapter, model, tmp_path)
            model = {name: model}
        fsdpfix.load_adapter(model, tmp_path)
    close(d.picture(other, family), d.picture(pipe, family))


@extra
def test_a_refusal_for_one_component_changes_none(tmp_path):
    fsdpfix.save_adapter(trained("sd")[1], tmp_path)
    pipe, models = trained("sd", text=["text_encoder"], seed=5)
    before = d.picture(pipe, "sd")
    assert "text_encoder" in refusal(fsdpfix.load_adapter, models, tmp_path)
    assert d.picture(pipe, "sd").equal(before)


@extra
def test_an_adapter_that_a_pipeline_named_replaces_the_file_that_it_came_from(tmp_path):
    fsdpfix.save_adapter(trained("sd")[1], tmp_path)
    (pipe := d.pipeline("sd")).load_lora_weights(tmp_path)
    for name, param in pipe.unet.named_parameters():
        param.data *= 1 + ("lora_" in name)
    fsdpfix.save_adapter(pipe.unet, tmp_path)
    require_shown("sd", tmp_path, pipe)
    require_shown("sd", tmp_path / "default_0", pipe)
    for name, param in pipe.unet.named_parameters():
        param.data *= 1 + ("lora_" in name)
    fsdpfix.save_adapter(pipe.unet, tmp_path, "default_0")  # by name, it still goes to the top
    require_shown("sd", tmp_path, pipe)


@extra
def test_saving_part_of_what_a_folder_holds(tmp_path):
    pipe, models = trained("sd", text=["text_encoder"])
    assert not warned(fsdpfix.save_adapter, models["unet"], tmp_path)
    named = {"text_encoder": models["text_encoder"]}
    assert "keeps the adapter of unet" in warned(fsdpfix.save_adapter, named, tmp_path)
    newer = trained("sd", text=["text_encoder"], seed=5)[1]
    assert "does not get" in warned(fsdpfix.save_adapter, newer["text_encoder"], tmp_path)
    assert "differs from PEFT's" in warned(fsdpfix.load_adapter, newer, tmp_path)
    assert "stays as it was" in warned(
        fsdpfix.save_adapter, d.adapt(d.pipeline("sd").vae, d.lora()), tmp_path
    )
    second = {"transformer_2": trained("wan")[1]["transformer"]}
    assert "load_into_transformer_2" in warned(fsdpfix.save_adapter, second, tmp_path / "wan")
    assert "of text_encoder" in warned(fsdpfix.save_adapter, models["unet"], tmp_path)
    require_shown("sd", tmp_path, pipe)
    misnamed = {"unet": models["unet"], "encoder": models["text_encoder"]}
    assert "skip encoder" in warned(fsdpfix.save_adapter, misnamed, tmp_path / "other")
    twice = {"unet": models["unet"], "second": trained("sd")[1]["unet"]}
    assert "one denoiser" in refusal(fsdpfix.save_adapter, twice, tmp_path)


@extra
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (lambda: peft.LoHaConfig(target_modules=d.ATTENTION), "LOHA"),
        (lambda: d.lora(modules_to_save=["conv_out"]), "conv_out"),
        (lambda: d.lora(init_lora_weights="pissa"), "pissa"),
    ],
)
def test_what_no_pipeline_can_load_is_said(config, cause, tmp_path):
    pipe = d.pipeline("sd")
    model = d.adapt(pipe.unet, config(), inject=False)
    assert cause in warned(fsdpfix.save_adapter, model, tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["adapter_config.json", "adapter_model.safetensors"]
    both = {"unet": model, "text_encoder": d.adapt(pipe.text_encoder, d.lora(**TEXT))}
    assert cause in refusal(fsdpfix.save_adapter, both, tmp_path)


def by_scripts(pipe, models, folder, metadata):
    """As diffusers' training scripts save."""
    from diffusers.utils import convert_state_dict_to_diffusers

    given = {}
    for name, model in models.items():
        state = peft.get_peft_model_state_dict(model)
        given[f"{name}_lora_layers"] = (
            state if name == "transformer" else convert_state_dict_to_diffusers(state)
        )
        if metadata:
            given[f"{name}_lora_adapter_metadata"] = model.peft_config["default"].to_dict()
    pipe.save_lora_weights(folder, **given)


@extra
@pytest.mark.parametrize("family", ["sd", "flux"])
@pytest.mark.parametrize("writer", ["scripts", "without metadata", "the model"])
def test_reads_what_diffusers_writes(family, writer, tmp_path):
    text = ["text_encoder"] * (writer == "scripts")
    options = {"lora_alpha": 2} if writer == "without metadata" else {}
    pipe, models = trained(family, text=text, **options)
    if writer == "the model":
        next(iter(models.values())).save_lora_adapter(tmp_path)
    else:
        by_scripts(pipe, models, tmp_path, writer == "scripts")

    def on_rank(rank):
        other, models = trained(family, text=text, seed=5, **options)
        for model in models.values():
            fsdpfix.load_adapter(fsdpfix.apply_fsdp2(model), tmp_path)
        wrong = trained(family, lora_alpha=3)[1]
        return d.picture(other, family), refusal(fsdpfix.load_adapter, wrong, tmp_path)

    for got, message in run_ranks(on_rank):
        close(got, d.picture(pipe, family))
        assert "lora_alpha" in message


@extra
def test_files_that_cannot_be_read(tmp_path):
    pipe, models = trained("sd")
    fsdpfix.save_adapter(models, tmp_path)
    file = tmp_path / LORA
    other = d.adapt(d.unet(), d.lora())
    assert "another base" in refusal(fsdpfix.load_adapter, other, file)
    assert "none for transformer" in refusal(fsdpfix.load_adapter, trained("flux")[1], file)
    by_scripts(pipe, trained("sd", seed=5)[1], tmp_path, metadata=True)
    assert "differs from PEFT's" in warned(fsdpfix.load_adapter, models, tmp_path)
    save_file({"lora_unet_mid_block_to_q.lora_down.weight": torch.ones(2, 2)}, file)
    assert "another trainer's" in refusal(fsdpfix.load_adapter, models, file)
    file.write_bytes(file.read_bytes()[:-3])
    assert "cut off" in refusal(fsdpfix.load_adapter, models, file)


@pytest.mark.parametrize(
    ("family", "inject"),
    [
        ("sd", False),
        pytest.param("flux", True, marks=extra),
        pytest.param("wan", True, marks=extra),
    ],
)
def test_merged_folder_loads_with_diffusers(family, inject, tmp_path):
    name = d.FAMILIES[family].denoiser

    def on_rank(rank):
        pipe, models = trained(family, inject)
        want, fresh = d.picture(pipe, family), d.pipeline(family)
        model, cls = fsdpfix.apply_fsdp2(models[name]), type(getattr(fresh, name))
        for size in "20KB", "20KB", None, "30KB":
            fsdpfix.save_merged(model, tmp_path, max_shard_size=size)
            merged, report = cls.from_pretrained(tmp_path, output_loading_info=True)
            assert not any(report.values())
            setattr(fresh, name, merged)
            close(d.picture(fresh, family), want)
        assert json.loads((tmp_path / "config.json").read_text())["_class_name"] == cls.__name__

    run_ranks(on_rank)
    index = "diffusion_pytorch_model.safetensors.index.json"
    shards = json.loads((tmp_path / index).read_text())["weight_map"].values()
    assert set(os.listdir(tmp_path)) == {"config.json", index, *shards}


@pytest.mark.parametrize("family", ["sd", pytest.param("flux", marks=extra)])
def test_from_pretrained_finds_the_class(family, tmp_path):
    name, folder, saved = d.FAMILIES[family].denoiser, tmp_path / "pipeline", tmp_path / "lora"
    d.pipeline(family).save_pretrained(folder, max_shard_size="30KB")
    patterns = {"rank_pattern": {"to_k": 4}, "alpha_pattern": {"to_k": 4}, "lora_alpha": 2}
    pipe, models = trained(family, **patterns)
    by_scripts(pipe, models, saved, metadata=False)

    def on_rank(rank):
        for source, options in (folder, {}), (folder / name, {}), (folder, {"subfolder": name}):
            model = fsdpfix.from_pretrained(source, adapter=saved, **options)
        assert model.training and fsdpfix.fsdp_version(model) == 2
        other = d.pipeline(family)
        setattr(other, name, model.eval().get_base_model())
        adapted = d.picture(other, family)
        other.disable_lora()
        return adapted, d.picture(other, family)

    close(run_ranks(on_rank)[1], (d.picture(pipe, family), d.picture(d.pipeline(family), family)))


@extra
def test_from_pretrained_takes_a_text_encoder_and_its_part_of_the_file(tmp_path):
    d.pipeline("sdxl").save_pretrained(tmp_path)
    models = trained("sdxl", text=["text_encoder", "text_encoder_2"])[1]
    fsdpfix.save_adapter(models, tmp_path / "lora")

    def on_rank(rank):
        for name, want in models.items():
            model = fsdpfix.from_pretrained(tmp_path, subfolder=name, adapter=tmp_path / "lora")
            got = fsdpfix.adapter_state_dict(model)
            got = {key.removeprefix("base_model.model."): value for key, value in got.items()}
            assert_same(got, peft.get_peft_model_state_dict(want))

    run_ranks(on_rank)


@extra
@pytest.mark.parametrize("dtype", [None, "float32", torch.float16])
def test_from_pretrained_has_the_dtypes_of_diffusers_loader(dtype, tmp_path):
    stored = d.pipeline("wan").transformer.bfloat16()
    stored.save_pretrained(tmp_path, variant="half")

    def on_rank(rank):
        assert "variant" in refusal(fsdpfix.from_pretrained, tmp_path)
        model = fsdpfix.from_pretrained(tmp_path, variant="half", dtype=dtype)
        return {name: param.full_tensor() for name, param in model.named_parameters()}

    wanted = {None: torch.bfloat16, "float32": torch.float32}.get(dtype, dtype)
    want = type(stored).from_pretrained(tmp_path, variant="half", torch_dtype=wanted)
    assert_same(run_ranks(on_rank)[0], {k: v.detach() for k, v in want.named_parameters()})


@extra
def test_from_pretrained_refuses(tmp_path):
    d.pipeline("sd").save_pretrained(tmp_path)
    weights = load_file(file := tmp_path / "unet" / "diffusion_pytorch_model.safetensors")
    save_file({key: value for key, value in weights.items() if key != "conv_in.bias"}, file)
    (tmp_path / "vae" / "config.json").write_text('{"_class_name": "Unheard"}')

    def on_rank(rank):
        load = functools.partial(refusal, fsdpfix.from_pretrained)
        assert "conv_in.bias" in load(tmp_path)
        assert "Unheard" in load(tmp_path / "vae")
        assert "dtype" in load(tmp_path, dtype="half-ish")
        assert "distributed_config" in load(tmp_path, distributed_config={"tp_size": 2})

    run_ranks(on_rank)


@extra
@pytest.mark.device
@pytest.mark.parametrize("family", d.FAMILIES)
@pytest.mark.parametrize("layout", ["fsdp2", "fsdp2-resident", "fsdp2-offloaded", "fsdp1"])
def test_training_equals_one_process(family, layout):
    """With recomputation, and with a picture between the steps. The UNets' blocks are split."""
    name = d.FAMILIES[family].denoiser

    def train(shard, ranks):
        pipe, models = trained(family, target_modules="all-linear")
        calls = []
        with models[name].register_forward_pre_hook(
            lambda _, *call: calls.append(call), with_kwargs=True
        ):
            d.picture(pipe.to(device()), family)
        models[name].enable_gradient_checkpointing()
        model = shard(models[name])
        optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.1)
        for _ in range(2):
            for rank in ranks:
                output = model.train()(*calls[rank][0], **calls[rank][1])[0]
                (output.square().mean() / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                output = model.eval()(*calls[0][0], **calls[0][1])[0]
        return fsdpfix.adapter_state_dict(model) | {"output": output}

    want = run_alone(lambda: train(lambda model: model, [0, 1]))
    for got in run_ranks(lambda rank: train(LAYOUTS[layout], [rank])):
        assert_same(got, want, atol=2e-5, rtol=1e-4)


@extra
@pytest.mark.device
@pytest.mark.parametrize("offloads", [False, True])
@pytest.mark.parametrize("family", ["sd", "flux"])
def test_files_go_in_and_out_on_a_device(family, offloads, tmp_path):
    name, folder = d.FAMILIES[family].denoiser, tmp_path / "pipeline"

    def prepare():
        d.pipeline(family).save_pretrained(folder)
        fsdpfix.save_adapter(trained(family)[1], tmp_path / "given")

    def on_rank(rank):
        from torch.distributed.fsdp import CPUOffloadPolicy

        policy = CPUOffloadPolicy(pin_memory=device().type != "cpu")
        options = {"offload_policy": policy} if offloads else {}
        model = fsdpfix.from_pretrained(folder, adapter=tmp_path / "given", fsdp_kwargs=options)
        assert {p.device.type for p in model.parameters()} == {"cpu" if offloads else device().type}
        fsdpfix.save_adapter(model, tmp_path / "lora")
        fsdpfix.save_merged(model, tmp_path / "merged")
        model.save_pretrained(tmp_path / "peft")
        model.get_base_model().save_lora_adapter(tmp_path / "own")

    def compare():
        require_shown(family, tmp_path / "lora", pipe := trained(family)[0])
        cls = type(getattr(pipe, name))
        adapted, own = cls.from_pretrained(folder / name), cls.from_pretrained(folder / name)
        peft.PeftModel.from_pretrained(adapted, tmp_path / "peft")
        own.load_lora_adapter(tmp_path / "own", prefix=None, weight_name=LORA)
        for model in cls.from_pretrained(tmp_path / "merged"), adapted, own:
            setattr(other := d.pipeline(family), name, model.eval())
            close(d.picture(other, family), d.picture(pipe, family))

    run_alone(prepare)
    run_ranks(on_rank)
    run_alone(compare)
