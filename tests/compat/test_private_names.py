"""The list of private names matches the source, and a torch that renames one is refused."""

import ast
import enum
import inspect
import re
import sys
import types
import warnings
from pathlib import Path

import pytest
import torch
from harness import needs_fsdp2, run_ranks
from scenarios import models as m
from torch.torch_version import TorchVersion

import fsdpfix
from fsdpfix.compat import fsdp1, fsdp2, private_names

SOURCE = Path(fsdpfix.__file__).parent
LISTED = set(re.findall(r"[A-Za-z_]\w*", " ".join(private_names.NEEDED.values())))
LISTED |= set(private_names.OPTIONAL.split())
# torch's private classes: all of their members count as private.
CLASSES = {
    *("FSDPState", "FSDPStateContext", "FSDPCommContext", "AllGatherState", "FSDPParamGroup"),
    *("FSDPParam", "ParamModuleInfo", "TrainingState", "ShardedState"),
    *("FlatParamHandle", "FlatParameter", "HandleTrainingState"),
}
# fsdpfix's own, a named tuple's and accelerate's; and a suffix of DCP's public functions.
NOT_TORCHS = {"_C", "_F", "_replace", "_hf_hook", "_state_dict"}
NOT_TORCHS |= {"_fsdpfix", "_fsdpfix_shard", "_fsdpfix_packing", "_fsdpfix_was_asked_ndim"}
NOT_TORCHS |= {"_codecs", "_getframe"}  # Python's
NOT_TORCHS |= {"_FabricModule", "_forward_module"}  # Lightning's
# transformers' and PEFT's, for tensor parallelism.
NOT_TORCHS |= {"_hf_tp_plan", "_hf_device_mesh", "_tp_info", "_device_mesh", "_mesh_manager"}
NOT_TORCHS |= {"_is_distributed_loading_by_transformers", "_fsdp_size", "_tp_size"}
# Those classes have these too, but the source reads them off public classes, or its own.
NAMESAKES = {"data", "grad", "requires_grad", "modules", "shard", "reshard"}
NAMESAKES |= {"offload_policy", "pre_backward", "mp_policy", "to_sharded"}


def fsdp_modules():
    fsdp1.api(), fsdp2.api()
    names = [name for name in sys.modules if re.match(r"torch\.distributed\..*fsdp", name)]
    return [sys.modules[name] for name in names]


def members_of_private_classes():
    found = set()
    for module in fsdp_modules():
        for cls in ast.parse(Path(module.__file__).read_text()).body:
            if getattr(cls, "name", None) not in CLASSES:
                continue
            for node in cls.body:
                target = getattr(node, "target", None) or getattr(node, "targets", [node])[0]
                found.add(getattr(target, "id", None) or getattr(target, "name", None))
            found |= {node.attr for node in ast.walk(cls) if _is_stored_on(node, "self")}
    return found


def _is_stored_on(node, name):
    stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    return stored and getattr(node.value, "id", None) == name


def names_in(path):
    """Attributes, keywords and strings, apart from what the file defines on its own objects."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    own = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    own |= {node.attr for node in nodes if _is_stored_on(node, "self")}
    for node in nodes:
        if isinstance(node, ast.Attribute):
            if getattr(node.value, "id", None) != "self" or node.attr not in own:
                yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Constant) and str(node.value).isidentifier():
            yield str(node.value)


def may_use_private_names():
    """The files that ruff allows to."""
    config = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    for pattern in re.findall(r'"src/fsdpfix/(.*)" = \["SLF001"\]', config):
        before, choices, after = re.fullmatch(r"([^{]*)(?:\{(.*)\})?(.*)", pattern).groups("")
        for choice in choices.split(","):
            yield from SOURCE.glob(f"{before}{choice}{after}".replace("/*", "/*.py"))


@pytest.mark.stack
def test_every_private_name_in_the_source_is_listed():
    members, allowed = members_of_private_classes(), set(may_use_private_names())
    assert {"uses_sharded_strategy", "_training_state"} <= members
    used = {name for path in allowed for name in names_in(path) if not name.startswith("__")}
    private = {name for name in used if name in members or re.match(r"_\w", name)}
    assert private - NOT_TORCHS - NAMESAKES - LISTED - {"_runtime_utils"} == set()
    # ruff sees no name that is in a string.
    elsewhere = {name for path in set(SOURCE.rglob("*.py")) - allowed for name in names_in(path)}
    hidden = {name for name in elsewhere & members if re.match(r"_[a-z]", name)}
    assert hidden == set()
    assert LISTED - used - elsewhere == set(), "listed, but no longer used"


def rename(name):
    """Rename an attribute all through FSDP's code, as a later torch might. It lasts."""

    def swap(text):
        return f"{name}_v2" if isinstance(text, str) and text == name else text

    def in_code(code):
        consts = (in_code(c) if inspect.iscode(c) else swap(c) for c in code.co_consts)
        return code.replace(co_names=tuple(map(swap, code.co_names)), co_consts=tuple(consts))

    def in_namespace(owner, home):
        if name in vars(owner):
            setattr(owner, swap(name), swap(vars(owner)[name]))
            delattr(owner, name)
        if name in (declared := vars(owner).get("__annotations__", {})):
            declared[swap(name)] = declared.pop(name)
        for key, value in list(vars(owner).items()):
            value = getattr(value, "fget", None) or getattr(value, "__func__", value)
            if isinstance(value, str) and value == name:
                setattr(owner, key, swap(value))
            elif inspect.isclass(value) and value.__module__ == home:
                if not issubclass(value, enum.Enum) and inspect.ismodule(owner):
                    in_namespace(value, home)
            elif isinstance(value, types.FunctionType) and value.__module__ == home:
                function = inspect.unwrap(value)
                function.__code__ = in_code(function.__code__)

    for module in fsdp_modules():
        in_namespace(module, module.__name__)


def renamed(owners, quick):
    # torch's other classes have these too, so renaming them in FSDP's code alone breaks torch.
    shared = {"device", "rank", "unshard", "world_size", "process_group", "lazy_init"}
    names = {name for owner in owners for name in private_names.needed(owner)} - shared
    marks = {True: [], False: [pytest.mark.slow, pytest.mark.extra]}
    return [pytest.param(name, marks=marks[name in quick]) for name in sorted(names)]


def assert_refused(apply, name):
    def rank(_):
        model = m.lora(m.Plain(), ["up"])
        before = [(type(each), *map(id, each.parameters())) for each in model.modules()]
        rename(name)
        with pytest.raises(fsdpfix.FsdpFixError, match=rf"lacks a private name.*[`']{name}[`']"):
            apply(model)
        assert before == [(type(each), *map(id, each.parameters())) for each in model.modules()]

    run_ranks(rank, 1)


# The quick ones are read with a default, so that nothing else would notice.
@needs_fsdp2
@pytest.mark.skipif(torch.__version__ < "2.7", reason="its streams need CUDA")
@pytest.mark.parametrize(
    "name",
    renamed(
        [
            *("FSDPState", "FSDPStateContext", "FSDPCommContext", "FSDPParamGroup", "FSDPParam"),
            "FSDPParam's annotations",
        ],
        {"unsharded_accumulated_grad", "_unsharded_param", "gradient_divide_factor"},
    ),
)
def test_apply_fsdp2_refuses_a_torch_that_renamed(name):
    assert_refused(fsdpfix.apply_fsdp2, name)


@pytest.mark.parametrize(
    "name",
    renamed(
        ["_runtime_utils", "FlatParamHandle", "FlatParameter", "FlatParameter's annotations"],
        {"_root_pre_forward", "_numels_with_padding", "_fsdp_flattened"},
    ),
)
def test_apply_fsdp1_refuses_a_torch_that_renamed(name):
    assert_refused(fsdpfix.apply_fsdp1, name)


@pytest.mark.stack
@pytest.mark.parametrize(("ahead", "count"), [(0, 0), (1, 1)])
def test_a_newer_torch_than_the_newest_tested_is_warned_of_once(ahead, count):
    def rank(_):
        for owner in private_names.NEEDED:  # what this torch really has
            private_names.needed(owner)
        major, minor = private_names.NEWEST_TESTED
        models = [m.Plain(), m.Plain()]
        torch.__version__ = TorchVersion(f"{major}.{minor + ahead}.1+cpu")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for model in models:
                fsdpfix.apply_fsdp1(model)
        return [str(each.message) for each in caught if "newest" in str(each.message)]

    assert len(run_ranks(rank, 1)[0]) == count
