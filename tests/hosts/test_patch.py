"""`patch` and `unpatch` themselves, on small modules under the hosts' import paths."""

import importlib
import logging
import subprocess
import sys

import pytest

import fsdpfix
from fsdpfix import FsdpFixError
from fsdpfix.hosts import settings

PURGE = "def purge_fsdp(model):\n    return 'stock'\n"
HELPERS = """
def apply_fsdp2(model, fsdp_kwargs, config): ...
def get_fsdp_wrap_policy(module, config=None, is_lora=False): ...
def collect_lora_params(module, layered_summon, base_sync_done): ...
def layered_summon_lora_params(fsdp_module): ...
def merged_lora_context(actor, backup_adapters=False): ...
def fsdp_merge_unmerge(module, do_merge): ...
def fsdp2_clip_grad_norm_(parameters, max_norm, norm_type, error_if_nonfinite, foreach): ...
def offload_fsdp2_model_to_cpu(model, empty_cache=True): ...
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Put a module on the path, hiding any real host of that name for the length of the test."""
    monkeypatch.syspath_prepend(tmp_path)

    def ours():
        return [
            name
            for name in sys.modules
            if name.split(".")[0] in ("verl", "audiocraft", "trlx", "user")
        ]

    def write(name, source):
        file = tmp_path.joinpath(*name.split(".")).with_suffix(".py")
        file.parent.mkdir(parents=True, exist_ok=True)
        for folder in file.relative_to(tmp_path).parents[:-1]:
            (tmp_path / folder / "__init__.py").touch()
        file.write_text(source)
        importlib.invalidate_caches()
        return lambda: importlib.import_module(name)

    hidden = {name: sys.modules.pop(name) for name in ours()}
    yield write
    fsdpfix.unpatch()
    for name in ours():
        del sys.modules[name]
    sys.modules.update(hidden)


def is_ours(function):
    return function.__module__.startswith("fsdpfix")


def test_a_loaded_host_is_patched_wherever_its_names_were_imported(write):
    host = write("audiocraft.optim.fsdp", PURGE)()
    user = write("user", "from audiocraft.optim.fsdp import purge_fsdp as purge")()
    stock = host.purge_fsdp
    assert fsdpfix.patch("audiocraft").patched == {"audiocraft": "purge_fsdp"}
    assert is_ours(host.purge_fsdp) and user.purge is host.purge_fsdp
    fsdpfix.unpatch()
    assert host.purge_fsdp is user.purge is stock


def test_a_host_is_patched_when_it_is_imported(write, caplog):
    load = write("audiocraft.optim.fsdp", PURGE)
    with caplog.at_level(logging.INFO, "fsdpfix"):
        assert list(fsdpfix.patch("audiocraft").pending) == ["audiocraft"]
        assert "audiocraft" not in sys.modules
        assert is_ours(load().purge_fsdp)
    assert caplog.messages == [
        "audiocraft: pending (until audiocraft.optim.fsdp is imported)",
        "audiocraft: patched (purge_fsdp)",
    ]


def test_patching_twice_needs_one_unpatch(write):
    load = write("audiocraft.optim.fsdp", PURGE)
    fsdpfix.patch("audiocraft")
    fsdpfix.patch("audiocraft")
    first = load().purge_fsdp
    assert fsdpfix.patch("audiocraft").patched and load().purge_fsdp is first
    fsdpfix.unpatch()
    assert load().purge_fsdp(None) == "stock"
    assert fsdpfix.patch("audiocraft").patched and is_ours(load().purge_fsdp)


def test_unpatch_cancels_what_is_pending(write):
    load = write("audiocraft.optim.fsdp", PURGE)
    fsdpfix.patch("audiocraft")
    fsdpfix.unpatch()
    assert load().purge_fsdp(None) == "stock"


def test_unpatch_reaches_later_imports_but_not_those_from_fsdpfix(write):
    write("audiocraft.optim.fsdp", PURGE)
    fsdpfix.patch("audiocraft")
    source = (
        "from audiocraft.optim.fsdp import purge_fsdp as theirs\nfrom fsdpfix import purge_fsdp"
    )
    user = write("user", source)()
    fsdpfix.unpatch()
    assert user.theirs(None) == "stock" and is_ours(user.purge_fsdp)


def test_an_inherited_method_is_inherited_again(write):
    source = "class AcceleratePPOTrainer:\n    def __init__(self, config): ..."
    trainer = write("trlx.trainer.accelerate_ppo_trainer", source)().AcceleratePPOTrainer
    before = dict(vars(trainer))
    assert fsdpfix.patch("trlx").patched and vars(trainer) != before
    fsdpfix.unpatch()
    assert vars(trainer) == before


@pytest.mark.parametrize(
    ("version", "has_fault"), [("1.2.0", True), ("1.3.0", False), ("1.10.0a1", False)]
)
def test_a_host_without_the_fault_is_left_alone(write, version, has_fault):
    host = write("audiocraft.optim.fsdp", PURGE)()
    sys.modules["audiocraft"].__version__ = version
    assert list(fsdpfix.patch("audiocraft").not_needed) == ([] if has_fault else ["audiocraft"])
    assert is_ours(host.purge_fsdp) is has_fault


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("merged_lora_context", "renamed", "has no merged_lora_context"),
        ("base_sync_done", "base_sync_done, extra", "collect_lora_params takes .*extra"),
    ],
)
def test_a_changed_host_is_reported_and_untouched(write, old, new, reason):
    host = write("verl.utils.fsdp_utils", HELPERS.replace(old, new))()
    before = dict(vars(host))
    with pytest.warns(UserWarning, match=f"left verl unpatched.*{reason}"):
        report = fsdpfix.patch("verl")
    assert list(report.failed) == ["verl"] and not report.patched
    assert vars(host) == before


def test_a_changed_second_module_undoes_the_first(write):
    helpers = write("verl.utils.fsdp_utils", HELPERS)()
    load = write(
        "verl.workers.engine.fsdp.transformer_impl", "from verl.utils.fsdp_utils import apply_fsdp2"
    )
    assert fsdpfix.patch("verl").patched
    with pytest.warns(UserWarning, match="left verl unpatched"):
        engine = load()
    assert not is_ours(helpers.apply_fsdp2) and not is_ours(engine.apply_fsdp2)


@pytest.mark.parametrize(
    ("hosts", "options", "message"),
    [
        (["audiocraft", "verll"], {}, "Did you mean 'verl'"),
        ([["verl"]], {}, "each as a string of its own"),
        (["audiocraft"], {"resident": "lots"}, "resident is 'lots'"),
        (["audiocraft"], {"replicate_adapters": "some"}, "replicate_adapters is 'some'"),
    ],
)
def test_bad_arguments_change_nothing(write, hosts, options, message):
    host = write("audiocraft.optim.fsdp", PURGE)()
    with pytest.raises(FsdpFixError, match=message):
        fsdpfix.patch(*hosts, **options)
    assert not is_ours(host.purge_fsdp)


@pytest.mark.parametrize(
    ("source", "taker"),
    [
        ("def new(model): ...", "user.new"),
        ("new = functools.wraps(host.purge_fsdp)(lambda model: None)", "user.<lambda>"),
        ("old = host.purge_fsdp\ndef new(model): return old(model)", None),
        ("new = (lambda old: lambda model: old(model))(host.purge_fsdp)", None),
        ("new = functools.partial(host.purge_fsdp)", None),
    ],
)
def test_the_report_names_who_took_a_name_unless_it_still_calls_ours(write, source, taker):
    write("audiocraft.optim.fsdp", PURGE)()
    fsdpfix.patch("audiocraft")
    imports = "import functools, audiocraft.optim.fsdp as host"
    write("user", f"{imports}\n{source}\nhost.purge_fsdp = new")()
    report = fsdpfix.patch("audiocraft")
    assert report.overridden == ({"audiocraft": f"purge_fsdp by {taker}"} if taker else {})
    assert report.patched == ({} if taker else {"audiocraft": "purge_fsdp"})


@pytest.mark.parametrize("fails_first", [False, True])
def test_a_half_imported_host_is_patched_when_its_import_ends(write, fails_first):
    start = "import fsdpfix\nfsdpfix.patch('audiocraft')\nfsdpfix.patch('audiocraft')\n"
    if fails_first:
        with pytest.raises(ZeroDivisionError):
            write("audiocraft.optim.fsdp", start + "1 / 0")()
    host = write("audiocraft.optim.fsdp", PURGE if fails_first else start + PURGE)()
    assert is_ours(host.purge_fsdp) and type(host.__spec__) is importlib.machinery.ModuleSpec


def test_the_residency_argument_outranks_the_variable_and_outlasts_a_plain_patch(monkeypatch):
    monkeypatch.setenv("FSDPFIX_RESIDENT", "2GiB")
    fsdpfix.patch("trlx", resident=False)
    fsdpfix.patch("trlx")
    assert settings.resident() is False
    fsdpfix.unpatch()
    assert settings.resident() == "2GiB"


@pytest.mark.slow
def test_only_importing_auto_patches_and_it_imports_no_host():
    pytest.importorskip("peft")
    script = """
import sys, fsdpfix.auto
assert not {"peft", "transformers", "accelerate", "trl", "verl"} & set(sys.modules)
import peft.utils.other as other
assert other.fsdp_auto_wrap_policy.__module__.startswith("fsdpfix")
fsdpfix.unpatch()
import fsdpfix.hosts
assert other.fsdp_auto_wrap_policy.__module__.startswith("peft")
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=300)
