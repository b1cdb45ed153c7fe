"""What a mixed batch would get wrong is refused by name, and the model goes on afterwards."""

from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers as hf
from harness import device, needs_fsdp2, run_ranks
from harness.layouts import refusal
from scenarios import checkpointing
from scenarios import models as m

import fsdpfix

from .jobs import BASE, CONFIGS, Jobs, activate, own, rows, train_step
from .test_training import needs_new_peft, targeting, with_b, with_images

pytestmark = [needs_fsdp2, needs_new_peft, pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def opt():
    sizes = {"word_embed_proj_dim": m.WIDTH, "ffn_dim": 48, "dropout": 0.0}
    return hf.OPTForCausalLM(hf.OPTConfig(**m.SIZES, **sizes))


def experts():
    config = {"r": 2, "target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}
    return Jobs(m.mixtral, {"b": config})


ADAPTERS = {
    "dora": (lambda: Jobs(configs=with_b(use_dora=True)), "'b', which is a variant of LoRA"),
    "bias": (lambda: Jobs(configs=with_b(bias="all")), "bias='all', which changes the base"),
    "pissa": (lambda: Jobs(configs=with_b(init_lora_weights="pissa")), "changes the base"),
    "norm": (lambda: Jobs(configs=with_b(modules_to_save=["norm"])), "PEFT cannot mix"),
    "tokens": (lambda: Jobs(configs=with_b(trainable_token_indices=[3])), "PEFT cannot mix"),
    "flattened": (lambda: Jobs(opt, targeting("fc1", "q_proj")), "flattens or routes tokens"),
    "experts": (experts, "a ParamWrapper on MixtralExperts"),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(k, marks=[pytest.mark.extra] * (k != "dora")) for k in ADAPTERS]
)
def test_an_adapter_that_cannot_be_mixed(kind):
    def on_rank(rank):
        jobs = ADAPTERS[kind][0]()
        model = jobs.engine().shard(jobs.build(), jobs.sharding)
        assert ADAPTERS[kind][1] in refusal(model, **rows(0, 0, ["b", BASE]))
        if kind != "flattened":
            on_one_rank = rows(0, 0, ["b" if rank else BASE] * 2)
            assert ADAPTERS[kind][1] in refusal(fsdpfix.adapter_losses, model, on_one_rank)
        if kind in ("dora", "norm", "tokens"):  # the others do not mind that it is there
            batch, without = rows(0, 0, ["a", BASE]), Jobs().start()[0]
            torch.testing.assert_close(model(**batch).logits, without(**batch).logits)

    run_ranks(on_rank)


def test_another_method_which_peft_would_run_with_the_active_adapter():
    def build():
        torch.manual_seed(0)
        config = peft.IA3Config(target_modules=["v_proj"], feedforward_modules=[])
        config.init_ia3_weights = False
        return peft.get_peft_model(m.llama(), config).to(device()).train()

    def on_rank(_):
        batch, plain = rows(0, 0, [BASE, BASE]), build()
        assert plain(**batch).logits.equal(plain(batch["input_ids"]).logits)
        assert "'default' is IA3" in refusal(fsdpfix.apply_fsdp2(build()), **batch)

    run_ranks(on_rank)


def test_bad_arguments():
    def on_rank(rank):
        model, _, optimizers = Jobs().start()
        train_step(model, optimizers, [batch := rows(0, rank, ["a", "b"])])
        for names, message in [
            (["a", "typo"], "'typo', and the model has no such adapter"),
            (["a"], "has 1 names"),
            ([], "has 0 names"),
            ("ab", "Pass a list"),
        ]:
            assert message in refusal(model, **batch | {"adapter_names": names})
            on_one_rank = batch | {"adapter_names": names} if rank else batch
            assert message in refusal(fsdpfix.adapter_losses, model, on_one_rank)
        assert "needs labels" in refusal(fsdpfix.adapter_losses, model, batch | {"labels": None})
        assert "logits_to_keep" in refusal(
            fsdpfix.adapter_losses, model, batch | {"logits_to_keep": 1}
        )
        assert "apply_fsdp2" in refusal(fsdpfix.adapter_losses, Jobs().build(), batch)
        assert "['a', 'b', 'c']" in refusal(fsdpfix.adapter_parameters, model, "typo")
        model.base_model.merge_adapter(["a"])
        assert "unmerge_adapter" in refusal(model, **batch)
        model.unmerge_adapter()
        assert train_step(model, optimizers, [batch]).keys() == {"a", "b"}

    run_ranks(on_rank)


def test_an_adapter_that_peft_has_frozen_does_not_silently_stop_training():
    def on_rank(rank):
        model, _, optimizers = Jobs().start()
        batch, reference = rows(0, rank, ["a", "b", "c"]), optimizers.pop("c")
        model.set_adapter("a")
        model.set_requires_grad("b")
        train_step(model, optimizers, [batch])  # "c" is frozen, and has no optimizer
        assert not reference.state and all(p.grad is None for p in own(model, "c").values())
        with model.disable_adapter():
            pass
        assert "'b' was in adapter_names" in refusal(train_step, model, optimizers, [batch])
        train_step(model, optimizers, [rows(0, rank, ["a", "c"])])  # "b" only waits
        activate(model, "ab")
        train_step(model, optimizers, [batch])

    run_ranks(on_rank)


def test_a_loss_that_is_not_the_next_tokens_cross_entropy():
    def bart():
        sizes = {"decoder_layers": 2, "decoder_attention_heads": 4, "decoder_ffn_dim": 48}
        config = hf.BartConfig(vocab_size=m.VOCAB, d_model=m.WIDTH, dropout=0.0, **sizes)
        return hf.BartForCausalLM(config)

    def on_rank(_):
        batch = rows(0, 0, ["a", "a"])
        model, *_ = Jobs(m.mixtral, targeting("q_proj", "v_proj")).start()
        routed = batch | {"output_router_logits": True}
        assert "output_router_logits" in refusal(fsdpfix.adapter_losses, model, routed)
        model, *_ = Jobs(bart, targeting("q_proj", "v_proj")).start()
        assert "shift_labels" in refusal(fsdpfix.adapter_losses, model, batch)
        losses = fsdpfix.adapter_losses(model, batch | {"shift_labels": batch["labels"]})
        torch.testing.assert_close(losses["a"], model(**batch).loss)

    run_ranks(on_rank)


@pytest.mark.extra
@pytest.mark.device
def test_recomputing_the_calls_of_two_threads():
    def on_rank(_):
        model, losses = Jobs(change=checkpointing(False)).start()[0], []
        for names in "ab", "ba":
            with ThreadPoolExecutor(1) as thread:
                losses.append(thread.submit(model, **rows(0, 0, list(names))).result().loss)
        assert "two threads" in refusal(sum(losses).backward)

    run_ranks(on_rank)


@pytest.mark.extra
def test_tensor_parallelism():
    def on_rank(_):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import parallel as tp

        def base():
            mesh = init_device_mesh(device().type, (1, 2), mesh_dim_names=("dp", "tp"))
            plan = {"gate_proj": tp.ColwiseParallel(), "up_proj": tp.ColwiseParallel()}
            for block in (model := m.llama().to(device())).model.layers:
                tp.parallelize_module(
                    block.mlp, mesh["tp"], plan | {"down_proj": tp.RowwiseParallel()}
                )
            return model

        model = fsdpfix.apply_fsdp2(Jobs(base, targeting("q_proj", "v_proj")).build())
        assert "tensor or expert parallelism" in refusal(model, **rows(0, 0, ["a", "b"]))

    run_ranks(on_rank)


@pytest.mark.extra
def test_two_images_in_one_row_and_none_in_the_other():
    def on_rank(_):
        batch = with_images(0, 0, ["a", "b"])
        batch["input_ids"][0, 1:], batch["input_ids"][1, 5:] = m.VOCAB - 1, 3
        for target in "linear_1", "fc1":  # the projector, and the encoder
            model, *_ = Jobs(m.llava, targeting(target, "o_proj")).start()
            assert "Only some rows of the batch have image tokens" in refusal(model, **batch)
        model, *_ = Jobs(m.llava, targeting("o_proj", "lm_head")).start()
        assert model(**batch).loss.isfinite()

    run_ranks(on_rank)


@pytest.mark.extra
def test_a_classifier_has_a_head_for_each_adapter_and_a_loss_of_the_users_own():
    options = {"r": 2, "target_modules": ["query"], "task_type": "SEQ_CLS"}
    jobs = Jobs(m.bert, dict.fromkeys(CONFIGS, options))

    def on_rank(_):
        model, batch = jobs.start()[0], rows(0, 0, ["b", "a", "b"])
        classes = batch | {"labels": batch["labels"][:, 0] % 2}
        assert "For another loss" in refusal(fsdpfix.adapter_losses, model, classes)
        logits = model(batch["input_ids"], adapter_names=batch["adapter_names"]).logits
        for row, name in enumerate(batch["adapter_names"]):
            alone = jobs.build([name]).to(device())
            torch.testing.assert_close(logits[row], alone(batch["input_ids"]).logits[row])

    run_ranks(on_rank)


def xlnet():
    return hf.XLNetLMHeadModel(
        hf.XLNetConfig(vocab_size=m.VOCAB, d_model=16, n_layer=2, n_head=2, d_inner=16)
    )


def longformer():
    return hf.LongformerForMaskedLM(hf.LongformerConfig(**m.SIZES, attention_window=4))


@pytest.mark.extra
@pytest.mark.parametrize(
    ("base", "target", "width"),
    [(xlnet, "layer_1", 4), (longformer, "query", 4), (longformer, "query", 3)],  # it pads to 4
)
def test_a_layer_that_takes_the_sequence_first_when_the_shape_does_not_show_it(base, target, width):
    def on_rank(_):
        jobs = Jobs(base, {"a": {"r": 2, "target_modules": [target]}})
        model, names = jobs.start()[0], ["a", BASE, "a", BASE]
        assert "has the sequence first" in refusal(model, **rows(0, 0, names, width))
        assert "has the shape" in refusal(model, **rows(0, 0, names, 8))

    run_ranks(on_rank)


@pytest.mark.extra
@pytest.mark.device(extra=True)
def test_torchs_batch_first_attention_may_follow_the_adapted_layers():
    def base():
        model = m.llama()
        model.pool = torch.nn.MultiheadAttention(m.WIDTH, 2, batch_first=True)
        model.model.norm.register_forward_hook(lambda _, __, x: model.pool(x, x, x)[0])
        return model

    def on_rank(_):
        jobs = Jobs(base, {"a": {"r": 2, "target_modules": ["q_proj"]}})
        model, unsharded = jobs.start()[0], jobs.build().to(device())
        batch = rows(0, 0, ["a", BASE, "a", BASE], 4)
        alone = unsharded(input_ids=batch["input_ids"]).logits
        torch.testing.assert_close(model(**batch).logits[::2], alone[::2])

    run_ranks(on_rank)
