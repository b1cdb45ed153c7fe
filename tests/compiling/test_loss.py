"""The loss in chunks equals the model's own, and whoever reads the logits gets them."""

import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness import BACKEND, device, needs_fsdp2, run_alone, run_ranks
from harness.compiling import Graphs, needs_compile
from harness.layouts import refusal
from harness.memory import track_memory
from scenarios import in_turn
from scenarios import models as m
from torch.utils.checkpoint import checkpoint

from fsdpfix.compiling import logits
from fsdpfix.compiling.function import Compiler

from .test_blocks import assert_same_gradients, ids, loss, pair

pytestmark = [needs_fsdp2, needs_compile, pytest.mark.device(extra="if slow")]
SIZES = m.SIZES | {"num_key_value_heads": 2, "initializer_range": 0.3, "num_hidden_layers": 2}
LONG = 150  # two rows of it are three chunks


def causal(name, *targets, lora=None, **options):
    def build():
        config = getattr(hf, f"{name}Config")(**SIZES, **options)
        base = hf.AutoModelForCausalLM.from_config(config)
        return m.lora(base, targets or ["q_proj"], **lora or {})

    return build


MODELS = {
    "capped": causal("Gemma2", head_dim=8, final_logit_softcapping=2.0),
    "scaled": causal("Cohere", logit_scale=0.5, eos_token_id=1, bos_token_id=1),
    "divided": causal("Granite", logits_scaling=3.0),
    "router-loss": causal("Mixtral", num_local_experts=4, output_router_logits=True),
    "bias": causal("Phi"),
    "adapter-on-the-head": causal("Llama", "q_proj", "lm_head"),
    "trained-head": causal("Llama", lora={"modules_to_save": ["lm_head"]}),
    "gpt2": lambda: m.lora(m.gpt2(), ["c_attn"], fan_in_fan_out=True),
    "t5": lambda: m.lora(m.t5(), ["q", "v"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", in_turn(list(map(pytest.param, MODELS)), 0, 3))
def test_models(name):
    def rank(_):
        graphs = Graphs()
        labels = ids(LONG).masked_fill(ids(LONG) % 5 == 0, -100)
        model, plain = pair(MODELS[name])
        got, want = (each(input_ids=ids(LONG), labels=labels) for each in (model, plain))
        got.loss.backward(), want.loss.backward()
        assert got.logits.state.is_pending and got.logits.state.bypassed
        assert not any("the loss" in line for line in graphs.lines), graphs.lines
        assert_same_gradients(model, plain)
        torch.optim.SGD(model.parameters(), 1.0).step()
        torch.testing.assert_close(got.loss, want.loss)
        torch.testing.assert_close(got.logits.clone(), want.logits, rtol=1e-3, atol=1e-4)

    run_ranks(rank)


@pytest.mark.slow
def test_a_second_loss_from_the_logits():
    def rank(_):
        Graphs()
        models = pair(MODELS["trained-head"])
        for each in models:
            output = each(input_ids=ids(LONG), labels=ids(LONG))
            (output.loss + output.logits.logsumexp(-1).square().mean()).backward()
        assert_same_gradients(*models)

    run_ranks(rank)


@pytest.mark.slow
def test_ranks_may_have_few_and_many_tokens():
    def rank(index):
        Graphs()
        model, plain = pair()
        for each, lengths in (model, [(4, LONG)[index]]), (plain, (4, LONG)):
            (sum(loss(each, n) + loss(each, n + 1) for n in lengths) / len(lengths)).backward()
        assert_same_gradients(model, plain)

    run_ranks(rank, timeout=30)


def test_a_step_holds_no_logits():
    """Under the tracker nothing is compiled, so this is the larger, eager form of a chunk."""
    vocab, tokens = 2048, 2048

    def rank(_):
        peaks = []
        for each in pair(lambda: m.lora(m.llama(vocab_size=vocab, num_hidden_layers=2))):
            batch = ids(32).repeat(tokens // 64, 1)
            with track_memory() as memory:
                each(input_ids=batch, labels=batch).loss.backward()
            peaks.append(memory.peak / (4 * vocab * tokens))
        return peaks

    ours, plain = run_ranks(rank)[0]
    assert ours < 0.9 and plain > 3


class Doubling(torch.autograd.Function):
    """As the fused losses of Liger and flash-attn do, it takes the logits whole."""

    @staticmethod
    def forward(ctx, value):
        assert value.data_ptr()
        return 2 * value

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def shifted(z, y, **options):
    return F.cross_entropy(z[..., :-1, :].contiguous().view(-1, 11), y[:, 1:].flatten(), **options)


def edited_through_a_view(z, y):
    flat = z.view(-1, 11)
    z[:, 0].mul_(3)
    return F.cross_entropy(flat, y.flatten()) + z.sum()


def edited_after_a_product(z, y):
    scaled = z * 2
    z.add_(torch.arange(11, device=z.device))
    return shifted(scaled, y) + shifted(z, y)


def as_a_target(z, y):
    with torch.no_grad():
        target = z / 2
    return ((target / 2).softmax(-1) * z).sum()


class Reversing(torch.autograd.Function):
    forward = staticmethod(lambda ctx, value: value * 1.0)
    backward = staticmethod(lambda ctx, grad: -grad)


def stored(z, y):
    torch.save(z, file := io.BytesIO())
    file.seek(0)
    assert torch.equal(torch.load(file), z) and torch.equal(copy.deepcopy(z.detach()), z)
    return z.sum()


# Each takes logits and labels. The first ones must not compute the logits.
CHUNKED = {
    "shifted": shifted,
    "summed": lambda z, y: shifted(z.float(), y, reduction="sum", ignore_index=3),
    "each": lambda z, y: shifted(z, y, reduction="none", label_smoothing=0.1).square().sum(),
    "no-labels": lambda z, y: shifted(z, y * 0 - 100).nan_to_num(),
    "capped": lambda z, y: shifted(2 * torch.tanh(z / 2), y),
    "biased": lambda z, y: shifted(z + torch.arange(11.0, device=z.device)[None], y),
    "times-itself": lambda z, y: shifted(z * z.sigmoid(), y),
    "one-sequence": lambda z, y: F.cross_entropy(z[1].to(dtype=torch.float64), y[1]),
    "module": lambda z, y: torch.nn.CrossEntropyLoss()(z.flatten(0, 1).to(y.device), y.flatten()),
}
WHOLE = {
    "weighted": lambda z, y: shifted(z, y, weight=torch.arange(11.0, device=z.device)),
    "fewer-words": lambda z, y: F.cross_entropy(z[..., :7].flatten(0, 1), y.flatten() % 7),
    "masked": lambda z, y: F.cross_entropy(z[y > 3], y[y > 3]),
    "transposed": lambda z, y: F.cross_entropy(z.transpose(1, 2), y),
    "by-token": lambda z, y: shifted(z * y[..., None], y),
    "soft-labels": lambda z, y: F.cross_entropy(z[0], z[1].softmax(-1)),
    "joined": lambda z, y: torch.cat([z, z * 2]).square().mean(),
    "custom-function": lambda z, y: Doubling.apply(z.tanh()).square().mean(),
    "edited-through-a-view": edited_through_a_view,
    "edited-after-a-product": edited_after_a_product,
    "stored": stored,
    "as-a-target": as_a_target,
    "reversed-gradient": lambda z, y: shifted(Reversing.apply(z), y),
    "recomputed": lambda z, y: checkpoint(lambda: z.tanh().softmax(-1).max(), use_reentrant=False),
}


def head(tokens, make, autocast=False, frozen=False):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in [(2, tokens, 8), (11, 8), (11,)]]
    inputs = [
        each.to(device()).requires_grad_(not (frozen and at)) for at, each in enumerate(inputs)
    ]
    labels = torch.randint(11, (2, tokens), generator=generator).to(device())
    with torch.autocast(device().type, torch.bfloat16, autocast):
        return inputs[: 1 if frozen else None], make(*inputs), labels


def deferred(*inputs):
    return logits.of_linear(Compiler("the loss", device()), *inputs)


@pytest.mark.parametrize(("tokens", "frozen"), [(3, False), (LONG, False), (LONG, True)])
def test_each_use_equals_that_of_real_logits(tokens, frozen):
    def check():
        torch.compiler.set_stance("force_eager")
        for name, use in (CHUNKED | WHOLE).items():
            results = []
            for make in F.linear, deferred:
                inputs, z, labels = head(tokens, make, frozen=frozen)
                value = use(z, labels)
                results.append({name: [value, *torch.autograd.grad(value, inputs)]})
            torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)
            assert name not in CHUNKED or (z.state.is_pending and z.state.bypassed), name

    run_alone(check)


@pytest.mark.stack
def test_a_frozen_head_takes_no_more_arithmetic_than_with_real_logits():
    from torch.utils.flop_counter import FlopCounterMode  # torch 2.0 has none

    def flops(make):
        with FlopCounterMode(display=False) as counter:
            _, z, labels = head(LONG, make, frozen=True)
            F.cross_entropy(z.flatten(0, 1), labels.flatten()).backward()
        return counter.get_total_flops()

    assert run_alone(partial(flops, deferred)) == run_alone(partial(flops, F.linear)) > 0


def test_a_loss_scale_keeps_small_float16_gradients():
    def gradient(make):
        weight = torch.eye(11, 8, device=device(), dtype=torch.float16)
        labels = torch.arange(LONG, device=device()) % 8
        hidden = (20 * weight[labels]).requires_grad_()  # each wrong word has a chance of 2e-9
        loss = F.cross_entropy(make(hidden, weight, None).float(), labels)
        return torch.autograd.grad(2**20 * loss, hidden)[0]

    def check():
        torch.compiler.set_stance("force_eager")
        wanted = gradient(F.linear)
        assert wanted.any()
        torch.testing.assert_close(gradient(deferred), wanted, rtol=1e-2, atol=0)

    run_alone(check)


@pytest.mark.stack
def test_a_frozen_head_inside_a_checkpoint():
    """`torch.func` does not run under saved-tensor hooks, so the logits are recomputed there."""

    def gradient(make, is_checkpointed):
        (hidden,), _, labels = head(LONG, F.linear, frozen=True)

        def compute():
            return shifted(make(hidden, torch.eye(11, 8, device=device()), None), labels)

        (checkpoint(compute, use_reentrant=False) if is_checkpointed else compute()).backward()
        return hidden.grad

    def check():
        graphs = Graphs()
        for is_checkpointed in False, True:
            torch.testing.assert_close(
                gradient(deferred, is_checkpointed), gradient(F.linear, False)
            )
        assert graphs.compiled and not graphs.lines, graphs.lines

    run_alone(check)


@pytest.mark.skipif(BACKEND == "sim", reason="the simulated device has no autocast")
def test_logits_keep_the_dtype_that_autocast_gave_them():
    def check():
        got, want = (head(LONG, make, autocast=True)[1] for make in (deferred, F.linear))
        assert got.dtype == want.dtype == torch.bfloat16
        assert torch.equal(got.float(), want.float())

    run_alone(check)


def test_what_cannot_be_followed_is_refused():
    def check():
        torch.compiler.set_stance("force_eager")
        _, z, labels = head(LONG, deferred)
        value = shifted(z, labels) + z.sum()
        assert "without labels" in refusal(z.register_hook, print)
        assert "without labels" in refusal(torch.autograd.grad, value, z)
        _, z, labels = head(LONG, deferred)
        z * 2
        assert "without labels" in refusal(z.retain_grad)
        (hidden, *_), z, _ = head(LONG, deferred)
        with torch.no_grad():
            hidden.mul_(2)
        assert "logits.clone()" in refusal(z.sum)
        inputs, z, labels = head(LONG, deferred, frozen=True)
        twice = partial(torch.autograd.grad, create_graph=True)
        assert "create_graph=True" in refusal(twice, shifted(z, labels), inputs)
        _, z, _ = head(LONG, deferred)
        z.div_(2)
        assert "custom autograd function" in refusal(Doubling.apply(z).sum().backward)

    run_alone(check)
