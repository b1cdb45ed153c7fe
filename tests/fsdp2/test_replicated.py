"""`replicate_adapters=True`: what the user holds, what travels, and the calls that take it."""

import pytest
import torch
from harness import count_collectives, device, needs_fsdp2, needs_simulated, run_ranks
from harness.layouts import batch, logits, lora_llama, refusal, seeded
from scenarios import models as m
from scenarios.autograd import trained

import fsdpfix
from fsdpfix.compat import fsdp2, tensors
from fsdpfix.planning import sizes

pytestmark = [needs_fsdp2, pytest.mark.device]


def test_the_adapters_stay_the_users_own_and_the_base_is_sharded():
    def rank(r):
        model = seeded(lambda: m.lora(m.llama(), modules_to_save=["norm"]), r).to(device())
        own = trained(model)
        fsdpfix.apply_fsdp2(model, replicate_adapters=True)
        assert list(map(id, trained(model))) == list(map(id, own))
        assert all(tensors.is_dtensor(p) != p.requires_grad for p in model.parameters())
        return [param.detach().cpu() for param in own]

    torch.testing.assert_close(*run_ranks(rank), rtol=0, atol=0)


@pytest.mark.parametrize(("limit", "buckets"), [(2**27, 1), (2000, 3)])
def test_a_resident_step_sends_the_mask_and_a_few_buckets(limit, buckets, monkeypatch):
    monkeypatch.setattr(sizes, "_BUCKET_BYTES", limit)

    def rank(r):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama), resident=True, replicate_adapters=True)
        model(**batch(0, r)).loss.backward()
        loss = model(**batch(1, r)).loss
        with count_collectives() as seen:
            loss.backward()
        assert seen.calls == {"allreduce": buckets + (device().type == "cpu")}  # else between hosts

    run_ranks(rank)


def test_the_policy_casts_the_adapters_in_passes_alone():
    def rank(r):
        model, seen = seeded(lora_llama), []
        layer = model.base_model.model.model.layers[0].self_attn.q_proj.lora_A["default"]
        layer.register_forward_hook(lambda layer, *_: seen.append(layer.weight.dtype))
        policy = fsdp2.api().MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        fsdpfix.apply_fsdp2(model, {"mp_policy": policy}, replicate_adapters=True)
        model(**batch(0, r)).loss.backward()
        outside = logits(model)
        with fsdpfix.gathered(model):
            assert layer.weight.dtype == layer.weight.grad.dtype == torch.float32
            assert logits(model).equal(outside)
            layer.weight.data.mul_(2)
            inside = logits(model)
        assert logits(model).equal(inside) and not inside.equal(outside)
        assert set(seen) == {torch.bfloat16}

    run_ranks(rank)


def test_a_second_derivative_through_grad_is_that_of_one_process():
    """As AdaHessian and Sophia take it."""

    def product(model, ranks):
        loss = sum(model(**batch(0, rank)) for rank in ranks) / len(ranks)
        loss.backward(create_graph=True)
        params = trained(model)
        grads = [param.grad for param in params]
        return grads, torch.autograd.grad(grads, params, list(map(torch.ones_like, grads)))

    def rank(r):
        model, twin = (seeded(lambda: m.lora(m.Plain(), ["up"])).to(device()) for _ in range(2))
        fsdpfix.apply_fsdp2(model, replicate_adapters=True)
        torch.testing.assert_close(product(model, [r]), product(twin, [0, 1]))

    run_ranks(rank)


def test_ranks_that_change_their_adapters_differently_are_stopped():
    def rank(r):
        model = fsdpfix.apply_fsdp2(seeded(lora_llama), replicate_adapters=True)
        optimizer = torch.optim.SGD(trained(model), 0.1)

        def train(steps):
            for step in range(steps):
                model(**batch(step, r)).loss.backward()
                optimizer.step(), optimizer.zero_grad()

        train(6)
        torch.manual_seed(r)
        torch.nn.init.normal_(trained(model)[0])  # as ReLoRA does
        assert "differ between the ranks" in refusal(train, 2)

    run_ranks(rank)


@needs_simulated
def test_offloaded_adapters_are_on_the_cpu_with_the_shards():
    def rank(r):
        offload = {"offload_policy": fsdp2.api().CPUOffloadPolicy()}
        model = fsdpfix.apply_fsdp2(seeded(lora_llama), offload, replicate_adapters=True)
        before = logits(model)
        model(**batch(0, r)).loss.backward()
        assert all(param.is_cpu for param in model.parameters())
        assert all(param.grad.is_cpu for param in trained(model))
        model.merge_adapter()
        torch.testing.assert_close(logits(model), before, rtol=1e-4, atol=1e-4)

    run_ranks(rank, backend="sim")


def test_a_bad_value_or_ranks_that_differ_are_refused():
    def rank(r):
        message = refusal(fsdpfix.apply_fsdp2, lora_llama(), replicate_adapters="maybe")
        assert "True or False" in message
        assert "differ" in refusal(fsdpfix.apply_fsdp2, lora_llama(), replicate_adapters=bool(r))

    run_ranks(rank)


def test_from_pretrained_takes_it(tmp_path):
    def rank(r):
        if r == 0:
            m.llama().save_pretrained(tmp_path)
        torch.distributed.barrier()
        model = fsdpfix.from_pretrained(tmp_path, adapter=m.lora_config(), replicate_adapters=True)
        assert all(tensors.is_dtensor(p) != p.requires_grad for p in model.parameters())

    run_ranks(rank)
