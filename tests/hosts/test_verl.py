"""verl's FSDP engine, unpatched and with `model.external_lib=fsdpfix.auto`, against one process."""

# ruff: noqa: E402

import copy
import inspect

import pytest
import torch

pytest.importorskip("verl")

from . import verl_on_cpu

verl_on_cpu.install()

import peft
import transformers
from harness import RankError, count_collectives, run_ranks
from harness.compiling import Graphs
from scenarios import models
from verl.utils import fsdp_utils
from verl.utils.model import get_hf_auto_model_class
from verl.workers.engine.fsdp import transformer_impl

import fsdpfix
import fsdpfix.hosts.verl as ours
from fsdpfix.compat import tensors
from fsdpfix.fsdp2.runtime import runtimes_in

from .common import distance, run_example, said, trainables, version
from .verl_on_cpu import build_engine, train_step

pytestmark = pytest.mark.slow
VERL = version("verl")
WITH_HEAD = {"target_modules": ["q_proj", "v_proj", "lm_head"]}
MERGE = {"lora": {"merge": True}}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    model = models.llama(num_hidden_layers=2)
    model.save_pretrained(folder)
    # Both import a lot on first use, which each forked rank would otherwise do again.
    get_hf_auto_model_class(model.config)
    torch.nested.as_nested_tensor([torch.ones(1)], layout=torch.jagged)
    return folder


def batch(step, rank):
    return models.text(torch.Generator().manual_seed(1000 * step + rank), step, rank)["input_ids"]


def train(engine, steps=range(3)):
    return [train_step(engine, batch(step, engine.rank)) for step in steps]


def trained(path, **options):
    def run(rank):
        engine = build_engine(path, **options)
        start, norms = trainables(engine.module), train(engine)
        return trainables(engine.module), start, norms

    return run_ranks(run, timeout=20)


def oracle(path, start, dtype=torch.float32, target_modules="all-linear", r=3):
    """Plain PEFT in this process, from the engine's starting adapter."""
    base = transformers.LlamaForCausalLM.from_pretrained(path).to(dtype).float()
    model = peft.get_peft_model(
        base, peft.LoraConfig(r=r, lora_alpha=6, target_modules=target_modules)
    )
    model.load_state_dict(start, strict=False)
    optimizer, norms = torch.optim.AdamW(model.parameters(), 1e-2, eps=1e-3, weight_decay=0), []
    for step in range(3):
        for ids in (batch(step, 0), batch(step, 1)):
            (model(input_ids=ids, labels=ids).loss / 2).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1).item())
        optimizer.step()
        optimizer.zero_grad()
    return model, norms


def assert_right(results, path, tolerance=2e-4, **options):
    model, norms = oracle(path, results[0][1], **options)
    for weights, start, got in results:
        assert distance(weights, trainables(model), start) < tolerance
        assert got == pytest.approx(norms, rel=tolerance)


def assert_same_tensors(got, want, **tolerance):
    assert got.keys() == want.keys()
    torch.testing.assert_close(dict(got), dict(want), **tolerance)


def merged_by_peft(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def synced(engine, **options):
    return dict(engine.get_per_tensor_param(**options)[0])


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_checkpoints_load_with_and_without_the_patch(strategy, path, tmp_path):
    """Part of each run is unpatched, so this also shows that the patch changes no result."""
    # At rank 1, `fsdpfix.apply_fsdp2` by itself would cut `lora_A` along the other dimension.
    options = {"strategy": strategy, "model": {"lora_rank": 1}}
    for patched in (True, False):
        folder = str(tmp_path / str(patched))

        def save(rank, patched=patched, folder=folder):
            engine = build_engine(path, patched=patched, **options)
            start, norms = trainables(engine.module), train(engine, [0, 1])
            engine.save_checkpoint(folder)
            return start, norms

        def resume(rank, patched=patched, folder=folder):
            engine = build_engine(path, patched=not patched, **options)
            engine.load_checkpoint(folder, del_local_after_load=False)
            norms = train(engine, [2])
            return trainables(engine.module), norms

        (start, first), (weights, last) = run_ranks(save)[0], run_ranks(resume)[0]
        assert_right([(weights, start, first + last)], path, r=1)


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_fp32_adapters_on_a_bf16_base(strategy, path):
    options = {"dtype": "bf16", "strategy": strategy}
    if VERL >= (0, 9):
        stock = trained(path, patched=False, **options)[0][0]
        assert {each.dtype for each in stock.values()} == {torch.bfloat16}
    elif version("torch") < (2, 8) and strategy == "fsdp2":
        with pytest.raises(RankError, match="uniform original parameter dtype"):
            trained(path, patched=False, **options)
    results = trained(path, patched=True, **options)
    assert {each.dtype for each in results[0][0].values()} == {torch.float32}
    assert_right(results, path, tolerance=0.05, dtype=torch.bfloat16)


@pytest.mark.parametrize("param_offload", [False, True])
def test_resident_auto_leaves_the_memory_to_a_rollout_engine(param_offload, tmp_path, monkeypatch):
    (tmp_path / "vllm.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("FSDPFIX_RESIDENT", "auto")

    def run(rank):
        from fsdpfix.hosts.verl import apply_fsdp2

        with said() as lines:
            model = apply_fsdp2(models.lora(models.llama()), {}, {"param_offload": param_offload})
        return runtimes_in(model)[0].auto is not None, "keeps nothing" in "".join(lines)

    assert run_ranks(run) == [(param_offload, not param_offload)] * 2


@pytest.mark.parametrize(
    ("strategy", "how"), [("fsdp2", "FSDP2"), ("fsdp", "plain FSDP1, under fsdpfix's wrap policy")]
)
def test_one_line_says_how_the_model_was_sharded(strategy, how, path):
    def run(rank):
        with said() as lines:
            build_engine(path, patched=True, strategy=strategy)
        return lines

    [line], others = run_ranks(run)
    assert f"with {how}: 2 ranks" in line and not others


def test_lora_on_an_untied_head(path):
    with pytest.raises(RankError, match="object layout differs"):
        trained(path, patched=False, model=WITH_HEAD)
    assert_right(trained(path, patched=True, model=WITH_HEAD), path, **WITH_HEAD)


@pytest.mark.parametrize("strategy", ["fsdp2", pytest.param("fsdp", marks=pytest.mark.extra)])
def test_ulysses(strategy, path):
    def run(rank):
        options = {"strategy": strategy, "ulysses_sequence_parallel_size": 2}
        engine = build_engine(path, patched=True, **options)
        start, lengths = trainables(engine.module), set()
        embedding = fsdpfix.unwrap(engine.module).get_input_embeddings()
        embedding.register_forward_hook(lambda _, args, output: lengths.add(output.size(1)))
        norms = [train_step(engine, batch(step, rank // 2)) for step in range(3)]
        assert lengths == {(batch(0, 0).size(1) + 1) // 2}
        return trainables(engine.module), start, norms

    results = run_ranks(run, 4)
    # Only the first rank of a sequence's two reports the norm.
    assert_right([(weights, start, results[0][2]) for weights, start, _ in results], path)


def test_ignored_params_are_passed_on():
    def run(rank):
        torch.manual_seed(0)
        model = models.lora(models.llama())
        own = model.base_model.model.model.norm.weight
        own.data.fill_(rank)
        fsdp_utils.apply_fsdp2(model, {"ignored_params": {own}}, {})
        assert model.base_model.model.model.norm.weight is own and runtimes_in(model)
        return own.mean().item()

    fsdpfix.patch("verl")
    assert run_ranks(run) == [0, 1]


def test_full_fine_tuning_gives_the_same_result(path):
    def run(rank, patched):
        engine = build_engine(path, patched=patched, model={"lora_rank": 0})
        return train(engine), synced(engine)

    stock, patched = (run_ranks(lambda rank, on=on: run(rank, on))[0] for on in (False, True))
    torch.testing.assert_close(patched, stock, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_adapter_and_base_sync(strategy, path):
    def run(rank, patched):
        # Under FSDP1, verl's own helpers rely on `.cpu()` making a copy, which it does not here.
        kind = strategy if patched else "fsdp2"
        engine = build_engine(path, patched=patched, strategy=kind, param_offload=True)
        start, norms = trainables(engine.module), train(engine, [0])
        base = synced(engine, base_sync_done=False)
        norms += train(engine, [1, 2])  # verl's own base sync moves the shards
        sent = [synced(engine, base_sync_done=True, layered_summon=on) for on in (False, True)]
        layered = fsdp_utils.layered_summon_lora_params(engine.module)
        return (trainables(engine.module), start, norms), base, [*sent, layered]

    _, stock_base, (_, stock_sent, stock_layered) = run_ranks(lambda rank: run(rank, False))[0]
    if version("peft") >= (0, 21):
        assert len(stock_layered) == 0
        assert len(stock_sent) == (0 if VERL < (0, 8) else 28)
    for result, base, adapters in run_ranks(lambda rank: run(rank, True)):
        assert_right([result], path)
        assert_same_tensors(base, stock_base, rtol=0, atol=0)
        want = peft.get_peft_model_state_dict(oracle(path, result[1])[0])
        assert len(want) == 28
        for adapter in adapters:
            assert_same_tensors(adapter, want)


@pytest.mark.parametrize("strategy", ["fsdp2", "fsdp"])
def test_merged_sync(strategy, path):
    def run(rank):
        engine = build_engine(path, patched=True, strategy=strategy, model=WITH_HEAD | MERGE)
        start, norms = trainables(engine.module), train(engine, [0])
        synced(engine)
        with fsdp_utils.merged_lora_context(engine.module, backup_adapters=True):
            pass
        norms += train(engine, [1, 2])
        with fsdp_utils.merged_lora_context(engine.module, backup_adapters=True):
            state = fsdp_utils.normalize_peft_param_name(engine.module.state_dict())
        whole = {
            name: tensors.full_tensor(value) for name, value in state.items()
        }  # as late as 0.7.1
        collected = ours.collect_merged_lora_params(engine.module)
        return (trainables(engine.module), start, norms), synced(engine), whole, collected

    for result, sent, whole, collected in run_ranks(run):
        assert_right([result], path, **WITH_HEAD)
        want = merged_by_peft(oracle(path, result[1], **WITH_HEAD)[0])
        assert_same_tensors(whole, want)
        assert_same_tensors(collected, want)
        assert_same_tensors(sent, {name: value.bfloat16() for name, value in want.items()})


def test_our_layout_alone_is_enough_for_merged_sync(path):
    """verl's own merge visits the units below the root, and misses an adapter outside them."""

    def run(rank, guarded):
        merge, transformer_impl.apply_fsdp2 = fsdp_utils.fsdp_merge_unmerge, fsdpfix.apply_fsdp2
        engine = build_engine(tied, patched=False, model=WITH_HEAD | MERGE)
        if not guarded:
            fsdp_utils.fsdp_merge_unmerge = merge
        start = trainables(engine.module)
        train(engine)
        return start, synced(engine)["lm_head.weight"].float()

    tied = path / "tied"
    models.llama(tied=True, num_hidden_layers=2).save_pretrained(tied)
    start, stock = run_ranks(lambda rank: run(rank, False))[0]
    head = oracle(tied, start, **WITH_HEAD)[0].base_model.model.lm_head
    want = (head.weight + head.get_delta_weight("default")).detach().bfloat16().float()
    assert torch.equal(stock, head.weight.bfloat16().float())
    assert not torch.allclose(stock, want, atol=1e-3)
    got = run_ranks(lambda rank: run(rank, True))[0][1]
    torch.testing.assert_close(got, want, atol=1e-3, rtol=0)


def test_our_layout_alone_is_enough_for_a_layered_summon(path):
    def run(rank):
        transformer_impl.apply_fsdp2 = fsdpfix.apply_fsdp2
        module = build_engine(path, patched=False, model=WITH_HEAD).module
        got = fsdp_utils.collect_lora_params(module, layered_summon=True, base_sync_done=True)
        assert_same_tensors(got, fsdpfix.adapter_state_dict(module))

    run_ranks(run)


def test_compile(path, monkeypatch, tmp_path):
    def run(rank):
        graphs, engine = Graphs(), build_engine(path, patched=True)
        start, norms = trainables(engine.module), train(engine, range(2))
        engine.save_checkpoint(str(tmp_path))
        engine = build_engine(path, patched=True)
        engine.load_checkpoint(str(tmp_path), del_local_after_load=False)
        fsdp_utils.offload_fsdp_model_to_cpu(engine.module)
        norms += train(engine, [2])
        assert graphs.compiled and not graphs.lines, graphs.lines
        sent = synced(engine, base_sync_done=True)
        assert len(sent) == len(start)
        return trainables(engine.module), start, norms

    monkeypatch.setenv("FSDPFIX_COMPILE", "true")
    assert_right(run_ranks(run), path)


def test_resident_weights_are_dropped_when_verl_offloads(path, monkeypatch):
    def run(rank):
        engine = build_engine(path, patched=True)
        model, gathers = engine.module, []
        for offload in (False, False, True):
            if offload:
                fsdp_utils.offload_fsdp_model_to_cpu(model)
            with count_collectives() as counted, torch.no_grad():
                model(input_ids=batch(0, rank))
            gathers.append(counted.calls["allgather"])
        return gathers

    monkeypatch.setenv("FSDPFIX_RESIDENT", "true")
    first, second, after_offload = run_ranks(run)[0]
    assert second == 1 < first <= after_offload


def test_the_helpers_have_verls_signatures():
    for edit in ours._helpers(fsdp_utils):
        if not edit.around and hasattr(fsdp_utils, edit.name):
            theirs, mine = (
                inspect.signature(getattr(m, edit.name)).parameters.values()
                for m in (fsdp_utils, ours)
            )
            assert [(p.name, p.default) for p in mine] == [(p.name, p.default) for p in theirs]


def test_unpatch_restores_every_name():
    places = (fsdp_utils, transformer_impl, transformer_impl.FSDPEngine)
    before = [dict(vars(place)) for place in places]
    assert "apply_fsdp2" in fsdpfix.patch("verl").patched["verl"]
    assert transformer_impl.apply_fsdp2.__module__ == "fsdpfix.hosts.verl"
    fsdpfix.unpatch()
    assert [dict(vars(place)) for place in places] == before


def test_the_example(tmp_path):
    assert "8 adapter tensors" in run_example("verl", tmp_path)
