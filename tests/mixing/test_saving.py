"""Checkpoints and merged weights of one adapter among several."""

import pytest
import torch
import transformers as hf
from harness import needs_fsdp2, run_alone, run_ranks
from harness.layouts import refusal
from harness.oracle import Scenario
from scenarios import models as m

import fsdpfix

from .jobs import CONFIGS, Jobs, activate, add, rows, train_step, weights
from .test_training import fsdp2, needs_new_peft, with_b

pytestmark = [needs_fsdp2, pytest.mark.filterwarnings("ignore"), pytest.mark.device(extra=True)]
slow, extra = pytest.mark.slow, pytest.mark.extra


def train(model, optimizers, *numbers):
    """All ranks have the same rows, so their number does not matter."""
    for number in numbers:
        train_step(model, optimizers, [rows(number, 0, list(model.peft_config))])


def all_weights(model):
    return {name: weights(model, name) for name in model.peft_config}


def same(one, other):
    torch.testing.assert_close(one, other, atol=0, rtol=0)


@pytest.mark.stack
def test_loading_one_adapter_touches_no_other(tmp_path):
    def on_rank(_):
        model, _, optimizers = Jobs().start()
        train(model, optimizers, 0)
        fsdpfix.save_checkpoint(model, optimizers["a"], tmp_path / "a", extra=1, adapter_name="a")
        fsdpfix.save_checkpoint(model, optimizers["a"], tmp_path / "all", extra=1)
        before = all_weights(model)
        for folder in "a", "all":
            train(model, optimizers, 1)
            torch.rand(1)
            after, generator = all_weights(model), torch.get_rng_state()
            arguments = model, optimizers["a"], tmp_path / folder
            cause = "only the adapter 'a'" if folder == "a" else "roll back the adapter b, c"
            assert cause in refusal(fsdpfix.load_checkpoint, *arguments)
            same(all_weights(model), after)
            assert fsdpfix.load_checkpoint(*arguments, adapter_name="a") == 1
            same(all_weights(model), after | {"a": before["a"]})
            same(torch.get_rng_state(), generator)
        fsdpfix.load_checkpoint(model, None, tmp_path / "all")  # the remedy for a full rollback
        fsdpfix.load_checkpoint(model, optimizers["a"], tmp_path / "all")
        same(all_weights(model), before)

    run_ranks(on_rank)
    (index,) = tmp_path.glob("a/*/.metadata")
    assert b"lora_A.a." in index.read_bytes() and b"lora_A.b." not in index.read_bytes()


@slow
def test_a_new_process_does_not_resume_one_adapter_over_another(tmp_path):
    def save(_):
        model, _, optimizers = Jobs().start()
        for number, name in enumerate("ab"):
            train(model, optimizers, number)
            fsdpfix.save_checkpoint(model, optimizers[name], tmp_path / name)

    def resume(_):
        model, _, optimizers = Jobs().start()
        fsdpfix.load_checkpoint(model, optimizers["b"], tmp_path / "b")
        return refusal(fsdpfix.load_checkpoint, model, optimizers["a"], tmp_path / "a")

    run_ranks(save)
    assert all("roll back the adapter b," in message for message in run_ranks(resume))


@slow
def test_turns_with_optimizers_that_each_hold_every_parameter(tmp_path):
    def on_rank(_):
        model, *_ = Jobs().start(["a", "b"])
        optimizers = {name: torch.optim.AdamW(model.parameters()) for name in "ab"}
        for name, optimizer in optimizers.items():
            model.set_adapter(name)
            model(input_ids=(ids := rows(0, 0, "aa")["input_ids"]), labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            fsdpfix.save_checkpoint(model, optimizer, tmp_path / name)
        load = fsdpfix.load_checkpoint
        assert "roll back the adapter b" in refusal(load, model, optimizers["a"], tmp_path / "a")
        load(model, optimizers["b"], tmp_path / "b")  # "a" is as it was then

    run_ranks(on_rank)


@pytest.mark.parametrize(
    "jobs",
    [
        pytest.param(Jobs(), marks=slow, id="lora"),
        pytest.param(
            Jobs(configs=with_b(modules_to_save=["lm_head"]), engine=fsdp2(resident=True)),
            marks=[extra, needs_new_peft],
            id="saved-head",
        ),
        pytest.param(Jobs(engine=fsdp2(replicate_adapters=True)), marks=extra, id="replicated"),
    ],
)
def test_a_job_resumes_on_other_ranks_among_other_adapters(jobs, tmp_path):
    def steps(model, optimizers, numbers):
        for number in numbers:
            train_step(model, optimizers, [rows(number, 0, ["b", "c", "b"])])
        return weights(model, "b")

    def first(_):
        model, _, optimizers = jobs.start()
        steps(model, optimizers, [0, 1])
        fsdpfix.save_checkpoint(model, optimizers["b"], tmp_path, adapter_name="b")
        return steps(model, optimizers, [2, 3])

    def resumed(_):
        torch.manual_seed(0)
        model = add(m.llama(), "c", **CONFIGS["c"])
        saved = jobs.configs["b"].get("modules_to_save")
        add(model, "new", r=2, target_modules=["embed_tokens"], modules_to_save=saved)
        jobs.engine().shard(model, three)
        add(model, "b", **jobs.configs["b"])  # it joins late
        activate(model, "bc")
        optimizer = jobs.optimizer(fsdpfix.adapter_parameters(model, "b"))
        fsdpfix.load_checkpoint(model, optimizer, tmp_path, adapter_name="b")
        return steps(model.train(), {"b": optimizer}, [2, 3])

    three = Scenario(None, None, world=3)
    want = run_ranks(first)[0]
    for got in run_ranks(resumed, 3):
        torch.testing.assert_close(got, want)


@slow
def test_refusals(tmp_path):
    def on_rank(_):
        model, _, optimizers = Jobs().start()
        save, load = fsdpfix.save_checkpoint, fsdpfix.load_checkpoint
        save(model, optimizers["a"], tmp_path, adapter_name="a")
        shared = torch.optim.SGD(model.parameters(), lr=0.1)
        for call, optimizer, name, message in [
            (save, optimizers["b"], "b", "replace a checkpoint of the adapter 'a'"),
            (load, optimizers["b"], "b", "holds only the adapter 'a'"),
            (save, optimizers["b"], "a", "also trains the adapter b."),
            (load, shared, "a", "also trains the adapter b, c"),
            (save, None, "typo", "no adapter named 'typo'"),
            (load, None, "typo", "no adapter named 'typo'"),
        ]:
            assert message in refusal(call, model, optimizer, tmp_path, adapter_name=name)
        late = {"target_modules": ["q_proj"], "modules_to_save": ["lm_head"]}
        assert "before sharding" in refusal(add, model, "late", **late)
        assert list(model.peft_config) == list(CONFIGS)
        assert load(model, None, tmp_path / "new", adapter_name="b", missing_ok=True) is None
        assert "no adapter named" in refusal(fsdpfix.save_merged, model, tmp_path / "m", "typo")
        model.base_model.merge_adapter(["a"])
        assert "unmerge_adapter" in refusal(fsdpfix.save_merged, model, tmp_path / "m", "b")

    run_ranks(on_rank)


@slow
@needs_new_peft
def test_merging_one_adapter_whichever_are_active(tmp_path):
    jobs = Jobs(lambda: m.llama(tied=True), with_b(modules_to_save=["lm_head"]))

    def on_rank(_):
        model, *_ = jobs.start()
        model.set_adapter("c")
        for name in "ab":
            fsdpfix.save_merged(model, tmp_path / name, adapter_name=name)
        merged = {n: dict(fsdpfix.iter_merged_weights(model, adapter_name=n)) for n in "ab"}
        assert model.active_adapters == ["c"]
        return merged

    got = run_ranks(on_rank)[0]
    want = run_alone(lambda: {n: jobs.build([n]).merge_and_unload().state_dict() for n in "ab"})
    for name, state in want.items():
        saved = hf.LlamaForCausalLM.from_pretrained(tmp_path / name)
        assert saved.config.tie_word_embeddings == (name == "a")
        torch.testing.assert_close([got[name], dict(saved.state_dict())], [dict(state)] * 2)
