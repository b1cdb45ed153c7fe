"""The planner: pure, so nothing here needs a process group."""

import copy
import dataclasses
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import diffusion
from scenarios import models as m
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from fsdpfix import FsdpFixError, plan_sharding
from fsdpfix.planning.planner import Survey

pytestmark = pytest.mark.stack
CLASSES = "transformer_layer_cls_to_wrap"


class Holder(nn.Module):
    """A module made of whatever it is given."""

    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return x


def stack(depth=2, block=m.Block):
    return nn.ModuleList(block() for _ in range(depth))


def table():
    return nn.Embedding(m.VOCAB, m.WIDTH)


def names(plan, kind="block"):
    return [unit.name for unit in plan.units if unit.kind == kind]


def numbered(prefix, count):
    return [f"{prefix}.{index}" for index in range(count)]


def owner(plan, part):
    """The kinds of the units that own parameters with `part` in their names."""
    return {unit.kind for unit in plan.units if any(part in name for name in unit.parameters)}


def clip_tower():
    return hf.CLIPVisionModel(hf.CLIPVisionConfig(**m._vision_sizes()))


# Oversized blocks


class Stage(Holder):
    def forward(self, x, recompute=False):
        for _, block in enumerate(self.blocks):
            if recompute:  # noqa: SIM108
                x = torch.utils.checkpoint.checkpoint(block, x)
            else:
                x = block(x)
        return self.merge(x)


class Chained(Holder):
    def forward(self, x):
        return self.blocks(x)


class Picks(Holder):
    def forward(self, x, task):
        return self.blocks[task](x)


class Tests(Holder):
    __test__ = False

    def forward(self, x, task):
        for at, block in enumerate(self.blocks):
            if at == task:
                x = block(x)
        return x


class Stops(Holder):
    def forward(self, x):
        for block in self.blocks:
            if (x := block(x)).sum() > 0:
                break
        return x


class Reaches(Holder):
    def forward(self, x):
        for block in self.blocks:
            x = block.step(x)
        return x


class Delegates(Holder):
    def forward(self, x):
        for block in self.blocks:
            x = self.maybe(block, x)
        return x


class Collects(Holder):
    def forward(self, x, task):
        bound = []
        for block in self.blocks:
            bound.append(lambda x=x, block=block: block(x))
        return bound[task]()


class Repeats(Holder):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
            if x.sum() > 0:
                x = block(x)
        return x


class Scales(Holder):
    """It calls the members of another list."""

    def forward(self, x):
        for block, other in zip(self.blocks, self.others, strict=True):
            x = other(x, block)
        return x


@pytest.mark.parametrize(
    "cls", [Picks, Tests, Stops, Reaches, Delegates, Collects, Repeats, Scales, Holder]
)
def test_a_block_that_may_not_call_all_of_its_list_stays_whole(cls):
    model = Holder(stages=stack(2, lambda: cls(blocks=stack(4))))
    assert names(plan_sharding(model)) == numbered("stages", 2)


class InStep(Holder):
    def forward(self, x, mask=None):
        for at, (block, norm) in enumerate(zip(self.blocks, self.small, strict=True)):
            x = torch.utils.checkpoint.checkpoint(partial(block, mask=mask), x + at)
            with torch.no_grad():
                x = norm(x)
        return x


class OnDemand(Holder):
    def forward(self, x, image=None):
        for block, fuse in zip(self.blocks, self.small, strict=True):
            x = block(x)
            if image is not None:
                x = fuse(x)
        return x


@pytest.mark.parametrize(("cls", "has_units"), [(InStep, True), (OnDemand, False)])
def test_small_blocks_of_a_stage_get_units_only_if_it_always_calls_them(cls, has_units):
    class Small(Holder):
        pass

    small = stack(2, lambda: Small(norm=nn.LayerNorm(m.WIDTH)))
    inner = cls(blocks=stack(2), small=small)
    inner._no_split_modules = ["Block", "Small"]  # so the stage holds blocks, and is none
    found = names(plan_sharding(Holder(stages=nn.ModuleList([inner]))))
    assert found == numbered("stages.0.blocks", 2) + numbered("stages.0.small", 2) * has_units


class Fused(Holder):
    def forward(self, x, sound, recompute=False):
        for block in self.audio_blocks:
            sound = block(sound)
        for block in self.visual_blocks:
            x = torch.utils.checkpoint.checkpoint(block, x) if recompute else x + block(x)
        return x


@pytest.mark.parametrize(("cls", "count"), [(Fused, 4), (Holder, 0)])
def test_a_stack_that_is_most_of_the_model_and_always_called_is_no_tower(cls, count):
    plan = plan_sharding(m.lora(cls(audio_blocks=stack(2), visual_blocks=stack(4)), ["up"]))
    assert names(plan) == numbered("base_model.model.visual_blocks", count)
    assert "base_model.model.audio_blocks" in plan.towers


def test_a_sequential_stage_is_split():
    model = Holder(stages=nn.ModuleList([Chained(blocks=nn.Sequential(*stack(3)))]))
    assert names(plan_sharding(model)) == numbered("stages.0.blocks", 3)


def stage(depth, **more):
    return Stage(blocks=stack(depth), merge=nn.Linear(m.WIDTH, m.WIDTH), **more)


def test_oversized_stages_are_split_and_so_is_any_that_would_be_the_largest():
    model = Holder(stages=nn.ModuleList([stage(1), stage(2), stage(30)]))
    inner = [*numbered("stages.1.blocks", 2), *numbered("stages.2.blocks", 30)]
    assert names(plan_sharding(model)) == ["stages.0", *inner]
    assert names(plan_sharding(model, {CLASSES: "Stage"})) == numbered("stages", 3)


def test_stages_of_a_small_share_stay_whole():
    model = Holder(stages=stack(12, lambda: stage(2)))
    assert names(plan_sharding(model)) == numbered("stages", 12)


@pytest.mark.parametrize(
    "more", [lambda: {"gate": nn.Linear(m.WIDTH, 1)}, lambda: {"layerdrop": 0.1}]
)
def test_a_stage_that_may_skip_its_blocks_stays_whole(more):
    model = Holder(stages=stack(2, lambda: stage(4, **more())))
    assert names(plan_sharding(model)) == numbered("stages", 2)


@pytest.mark.slow
def test_no_unit_dominates_sdxl():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.UNet2DConditionModel(**diffusion.SDXL)
    total = model.num_parameters()
    assert model.up_blocks[0].__class__.__name__ in model._no_split_modules
    assert sum(p.numel() for p in model.up_blocks[0].parameters()) > 0.45 * total
    plan = plan_sharding(model)
    assert max(unit.numel for unit in plan.units) < 0.021 * total and not plan.towers


@pytest.mark.slow
def test_the_block_whose_label_embedding_dit_calls_again_stays_in_the_root():
    diffusers = pytest.importorskip("diffusers")
    with torch.device("meta"):
        model = diffusers.DiTTransformer2DModel(num_layers=3)
    assert names(plan_sharding(model)) == numbered("transformer_blocks", 3)[1:]


# Layout


def test_adapters_go_to_the_root_and_untied_ends_get_units():
    plan = plan_sharding(m.lora(m.llama()))
    assert [unit.kind for unit in plan.units] == ["root", "embedding", *["block"] * 3, "head"]
    assert owner(plan, "lora_") == {"root"}
    assert len(plan.adapters) == 12
    assert not any(unit.trainable_numel for unit in plan.units[1:])


def test_sharing_counts_whatever_the_config_says():
    model = m.llama()
    model.lm_head.weight = model.model.embed_tokens.weight
    assert {unit.kind for unit in plan_sharding(model).units} == {"root", "block"}


def test_a_parameter_that_blocks_share_goes_to_the_root():
    model = m.Plain()
    model.blocks[2].up.weight = model.blocks[0].up.weight
    assert plan_sharding(model).units[0].parameters == ("blocks.0.up.weight",)


def test_frozen_and_inactive_adapters_are_adapters():
    model = m.lora(m.llama())
    model.add_adapter("other", m.lora_config(["k_proj"]))
    plan = plan_sharding(model.requires_grad_(False))
    assert owner(plan, ".other.") == owner(plan, ".default.") == {"root"}


def test_a_name_does_not_make_an_adapter():
    model = Holder(blocks=stack(2, lambda: Holder(lora_A=nn.Linear(2, 2))))
    assert plan_sharding(model).adapters == ()


def test_is_lora():
    assert owner(plan_sharding(m.lora(m.llama()), is_lora=False), "lora_") == {"block"}
    assert owner(plan_sharding(m.hand_written_lora()), "up.a") == {"block"}
    assert owner(plan_sharding(m.hand_written_lora(), is_lora=True), "up.a") == {"root"}
    with pytest.warns(UserWarning, match="nothing is frozen"):
        assert plan_sharding(m.Plain(), is_lora=True) == plan_sharding(m.Plain())


def test_a_trained_table_keeps_its_unit():
    plan = plan_sharding(m.lora(m.llama(), modules_to_save=["lm_head"]))
    assert owner(plan, "lm_head.modules_to_save") == {"head"}


@pytest.mark.parametrize(("rank", "home"), [(16, "root"), (2**16, "block")])
def test_huge_adapters_stay_with_their_blocks(rank, home):
    with torch.device("meta"):
        model = Holder(blocks=stack(2, lambda: Holder(base=nn.Linear(4096, 4096))))
        model.requires_grad_(False)
        for block in model.blocks:
            block.extra = nn.Parameter(torch.empty(rank, 4096))
    assert owner(plan_sharding(model, is_lora=True), "extra") == {home}


def test_scalars_are_replicated():
    model = m.Plain()
    model.blocks[0].scale = nn.Parameter(torch.tensor(1.0))
    assert plan_sharding(model).replicated == ("blocks.0.scale",)


def test_a_plan_is_frozen_and_prints_like_blocks_once():
    plan = plan_sharding(m.llama())
    assert "model.layers.* x3" in str(plan)
    assert len(str(plan).splitlines()) == 4
    with pytest.raises(dataclasses.FrozenInstanceError):
        plan.units = ()


# Finding blocks


@pytest.mark.parametrize("hints", [None, [], {"Block", "Absent"}, ["Absent"], "Block"])
def test_hints_in_any_form(hints):
    model = m.Plain()
    model._no_split_modules = hints
    assert names(plan_sharding(model)) == numbered("blocks", 3)


def test_classes_match_subclasses_and_through_wrappers():
    class Special(m.Block):
        pass

    model = Holder(first=Special(), second=checkpoint_wrapper(m.Block()), other=nn.Linear(2, 2))
    assert names(plan_sharding(model, {CLASSES: "Block"})) == ["first", "second"]


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (lambda: {"body": nn.Sequential(m.Block(), nn.ReLU(), m.Block())}, ["body.0", "body.2"]),
        (lambda: {"body": nn.ModuleDict({"0": m.Block(), "1": m.Block()})}, ["body.0", "body.1"]),
        (lambda: {"embed": table(), "a": m.Block(), "b": m.Block()}, ["a", "b"]),
        (lambda: {"body": stack(1, stack)}, ["body.0.0", "body.0.1"]),
        (lambda: {"body": stack(2), "classify": nn.Linear(4, 2)}, ["body.0", "body.1"]),
        (lambda: {"down": stack(1), "up": stack(2)}, ["down.0", "up.0", "up.1"]),
        (lambda: {"wide": nn.Linear(1000, 1000), "thin": nn.LayerNorm(4)}, ["wide"]),
        (lambda: {"only": nn.Linear(4, 4)}, []),
    ],
)
def test_blocks_of_a_model_without_hints(parts, expected):
    assert names(plan_sharding(Holder(**parts()))) == expected


def test_a_hint_that_names_part_of_a_block_stands_for_the_block():
    model = Holder(blocks=stack(2, lambda: Holder(part=m.Block(), rest=nn.Linear(9, 9))))
    model._no_split_modules = ["Block"]
    assert names(plan_sharding(model)) == numbered("blocks", 2)


def test_both_halves_of_an_encoder_decoder_have_units():
    berts = [hf.BertConfig(**m.SIZES) for _ in range(2)]
    pair = hf.EncoderDecoderModel(hf.EncoderDecoderConfig.from_encoder_decoder_configs(*berts))
    for model in m.t5(), m.donut(), m.pix2struct(), pair:
        plan = plan_sharding(model)
        assert plan.towers == ()
        assert {name.partition(".")[0] for name in names(plan)} == {"encoder", "decoder"}


# What a rank may skip


def assert_trunk(model, expected, config=None):
    assert names(plan_sharding(model, config)) == expected


@pytest.mark.skipif(not hasattr(hf, "LlavaConfig"), reason="needs a newer transformers")
@pytest.mark.parametrize("config", [None, {"min_num_params": 500}])
def test_a_tower_and_its_projector_stay_in_the_root(config):
    plan = plan_sharding(m.llava(), config)
    assert owner(plan, "vision_tower") == owner(plan, "projector") == {"root"}
    assert owner(plan, "mlp.up_proj") == {"block"}
    assert [name.rpartition(".")[2] for name in plan.towers] == ["vision_tower"]


def test_naming_a_towers_class_gives_it_units():
    model = Holder(text=m.llama(), side=clip_tower())
    plan = plan_sharding(model, {CLASSES: ["LlamaDecoderLayer", "CLIPEncoderLayer"]})
    assert (len(names(plan)), plan.towers) == (5, ())


def test_a_tower_with_hints_beside_a_trunk_without():
    tower = clip_tower()
    tower._no_split_modules = ["CLIPEncoderLayer"]
    assert_trunk(Holder(side=tower, embed=table(), blocks=stack()), numbered("blocks", 2))


@pytest.mark.parametrize(
    "tower",
    [
        lambda: {"vision_blocks": stack(5)},
        lambda: {"side": Holder(patches=nn.Conv2d(3, 4, 2), blocks=stack(5))},
        lambda: {"side": stack(9, lambda: Holder(inner=nn.Linear(50, 50)))},
    ],
    ids=["by its name", "by its convolution", "by its width"],
)
def test_a_tower_that_is_larger_than_the_trunk(tower):
    model = Holder(embed=table(), body=Holder(blocks=stack()), **tower())
    assert_trunk(model, numbered("body.blocks", 2))


def test_a_tower_that_reads_tokens_of_its_own():
    class Reader(Holder):
        def get_input_embeddings(self):
            return self.text.get_input_embeddings()

    model = Reader(protein=hf.BertModel(hf.BertConfig(**m.SIZES)), text=m.llama())
    assert_trunk(model, numbered("text.model.layers", 3))
    assert owner(plan_sharding(model), "protein") == {"root"}


def test_towers_of_a_model_that_reads_no_text():
    model = Holder(image_blocks=stack(), audio_blocks=stack(), fusion=stack())
    assert_trunk(model, numbered("fusion", 2))


def test_a_small_list_of_heads_gets_no_units():
    heads = stack(3, lambda: Holder(out=nn.Linear(4, 1)))
    assert_trunk(Holder(blocks=stack(), tasks=heads), numbered("blocks", 2))


@pytest.mark.parametrize("config", [None, {"min_num_params": 100}])
@pytest.mark.parametrize(
    "parts",
    [
        lambda: {"score": nn.Linear(8, 3), "choices": stack(3)},
        lambda: {"score": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3)), "choices": stack(3)},
        lambda: {"choices": stack(3), "router": nn.Linear(8, 3)},
        lambda: {"embed": table(), "experts": stack(3)},
        lambda: {"choices": nn.ModuleDict({"en": m.Block(), "fr": m.Block()})},
    ],
)
def test_experts_get_no_units(parts, config):
    assert not [name for name in names(plan_sharding(Holder(**parts()), config)) if "." in name]


@pytest.mark.parametrize("name", ["layerdrop", "layer_drop_prob"])
def test_layers_that_each_rank_drops_by_lot_get_no_units(name):
    assert_trunk(Holder(blocks=stack(), **{name: 0.1}), [])
    assert_trunk(Holder(blocks=stack(), **{name: 0.0}), numbered("blocks", 2))


# Configs


class OnlyGet:
    """Like verl's frozen dataclasses."""

    def __init__(self, values):
        self.get = values.get


@pytest.mark.parametrize("outer", [False, True])
@pytest.mark.parametrize("form", ["dict", "omegaconf", "attributes", "get"])
@pytest.mark.parametrize("classes", ["LlamaMLP", " Absent , LlamaMLP,", ["LlamaMLP", "Absent"]])
def test_config_forms(classes, form, outer):
    make = {"dict": dict, "attributes": lambda d: SimpleNamespace(**d), "get": OnlyGet}.get(form)
    make = make or pytest.importorskip("omegaconf").OmegaConf.create
    config = make({CLASSES: classes, "min_num_params": 0})
    config = make({"wrap_policy": config}) if outer else config
    assert_trunk(m.llama(), [f"model.layers.{index}.mlp" for index in range(3)], config)


def test_classes_as_a_set_or_as_types():
    for classes in {"Block"}, [m.Block], m.Block:
        assert_trunk(Holder(only=m.Block()), ["only"], {CLASSES: classes})


def test_the_config_outranks_the_environment_which_outranks_hints(monkeypatch):
    monkeypatch.setenv("FSDP_TRANSFORMER_CLS_TO_WRAP", "LlamaMLP")
    assert names(plan_sharding(m.llama()))[0].endswith("mlp")
    assert names(plan_sharding(m.llama(), {CLASSES: "LlamaAttention"}))[0].endswith("self_attn")


def test_size_makes_no_unit_of_the_model_inside_a_wrapper():
    plan = plan_sharding(m.lora(m.llama(tied=True)), {"min_num_params": 3000})
    assert len(names(plan)) == 6 and all(".layers." in name for name in names(plan))


def test_size_and_disable():
    layers = [f"blocks.{index}.{part}" for index in range(3) for part in ("up", "down")]
    assert_trunk(m.Plain(), layers, {"min_num_params": "1e3"})
    assert len(plan_sharding(m.Plain(), {"disable": True}).units) == 1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({CLASSES: "LlamaDecoderLayr"}, "nearest are LlamaDecoderLayer"),
        ({CLASSES: [3]}, "Give class names"),
        ({CLASSES: {"LlamaMLP": False}}, "Give class names"),
        ({"min_num_params": -1}, "Give a number"),
        ({"min_num_params": "many"}, "Give a number"),
        ({"min_num_params": True}, "Give a number"),
        ({"disable": "perhaps"}, "true or false"),
        ("LlamaDecoderLayer", "Pass a dict"),
        ({"wrap_policy": "LlamaDecoderLayer"}, "wrap_policy is a str"),
    ],
)
def test_bad_configs_are_refused(config, message):
    with pytest.raises(FsdpFixError, match=message):
        plan_sharding(m.llama(), config)


def test_a_model_must_be_a_module():
    with pytest.raises(FsdpFixError, match=r"torch\.nn\.Module"):
        plan_sharding("gpt2")


# Random trees

LEAVES = {
    "linear": lambda: nn.Linear(4, 3),
    "table": lambda: nn.Embedding(3, 4),
    "norm": lambda: nn.LayerNorm(4),
    "empty": nn.ReLU,
    "scalar": lambda: Holder(scale=nn.Parameter(torch.ones(()))),
    "block": m.Block,
}
BRANCHES = {
    "list": nn.ModuleList,
    "sequence": lambda parts: nn.Sequential(*parts),
    "dict": lambda parts: nn.ModuleDict({f"k{at}": part for at, part in enumerate(parts)}),
    "module": lambda parts: Holder(**{f"m{at}": part for at, part in enumerate(parts)}),
    "wrapped": lambda parts: checkpoint_wrapper(nn.Sequential(*parts)),
}
RECIPES = st.recursive(
    st.sampled_from([*LEAVES, "again"]),
    lambda inner: st.tuples(st.sampled_from([*BRANCHES]), st.lists(inner, min_size=1, max_size=4)),
    max_leaves=16,
)
CONFIGS = [None, {"min_num_params": 14}, {CLASSES: "Block,Holder,Sequential"}]


def grow(recipes, random):
    made = [m.Block()]

    def make(recipe):
        if recipe == "again":
            return random.choice(made)
        leaf = isinstance(recipe, str)
        made.append(LEAVES[recipe]() if leaf else BRANCHES[recipe[0]](list(map(make, recipe[1]))))
        return made[-1]

    model = BRANCHES["module"]([*map(make, recipes), made[0]])
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Embedding)]
    for _ in range(random.randint(0, 3)):
        random.choice(layers).weight = random.choice(layers).weight
    for param in model.parameters():
        param.requires_grad_(random.random() < 0.4)
    made[0].norm.weight.requires_grad_(False)
    return model


def paths(module, prefix=""):
    yield from ((prefix + key, p) for key, p in module._parameters.items() if p is not None)
    for key, child in module._modules.items():
        yield from paths(child, f"{prefix}{key}.")


@settings(max_examples=150)
@given(
    st.lists(RECIPES, max_size=3),
    st.randoms(use_true_random=True),
    st.sampled_from(CONFIGS),
    st.sampled_from([None, True, False]),
)
def test_random_trees(recipes, random, config, is_lora):
    model = grow(recipes, random)
    every = dict(paths(model))
    plan = plan_sharding(model, config, is_lora)

    owned = [*plan.replicated, *(name for unit in plan.units for name in unit.parameters)]
    assert sorted(id(every[name]) for name in owned) == sorted(map(id, model.parameters()))
    modules = [model.get_submodule(unit.name) for unit in plan.units]
    assert len(set(modules)) == len(modules)
    for unit, module in zip(plan.units[1:], modules[1:], strict=True):
        assert unit.parameters and not isinstance(module, nn.ModuleList | nn.ModuleDict)
        mine = {id(every[name]) for name in unit.parameters}
        for path in (path.split(".") for path, param in every.items() if id(param) in mine):
            above = (model.get_submodule(".".join(path[:end])) for end in range(len(path)))
            assert module in above, "a parameter is reached without passing through its unit"

    twins = {id(p): nn.Parameter(p.to("meta"), p.requires_grad) for p in model.parameters()}
    assert plan_sharding(copy.deepcopy(model, twins), config, is_lora) == plan


# Scale


def calls_made(function):
    count = 0

    def tally(frame, event, arg):
        nonlocal count
        count += 1

    sys.setprofile(tally)
    try:
        return function(), count
    finally:
        sys.setprofile(None)


@pytest.mark.parametrize("blocks", [8, pytest.param(80, marks=pytest.mark.slow)])
def test_planning_a_70b_model_grows_linearly(blocks):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64}
    config = hf.LlamaConfig(vocab_size=128256, num_hidden_layers=1, num_key_value_heads=8, **sizes)
    with torch.device("meta"):
        model = m.peft.get_peft_model(hf.LlamaForCausalLM(config), m.lora_config())
    layers, calls = model.get_base_model().model.layers, []
    for depth in blocks, 10 * blocks:
        while len(layers) < depth:
            layers.append(copy.deepcopy(layers[0], {id(config): config}))
        plan, count = calls_made(lambda: plan_sharding(model))
        assert len(names(plan)) == depth
        calls.append(count)
    assert calls[1] <= 10 * calls[0]


def test_one_survey_gives_the_same_plans_as_separate_calls():
    model = m.lora(m.Plain(), ["up"])
    survey = Survey(model)
    for options in {"replicate_adapters": True}, {"is_lora": False}, {}:
        assert survey.plan(**options) == plan_sharding(model, **options)
