"""TRL's trainers under FSDP, patched, against one process. Plain PEFT loads what they save."""

# ruff: noqa: E402

import functools
import os

import pytest
import torch

trl = pytest.importorskip("trl", "1.0")

import accelerate
import datasets
import peft
import tokenizers
import transformers
from harness import RankError, count_collectives, parallel, run_alone, run_ranks
from harness.compiling import Graphs
from harness.layouts import seeded
from quantization.schemes import Source
from scenarios import models
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer
from trl.distributed import DistributedBackend
from trl.experimental.gkd import GKDConfig, GKDTrainer
from trl.generation.vllm_generation import VLLMGeneration

import fsdpfix
from fsdpfix.fsdp2.runtime import runtimes_in

from . import combinations, hf, test_presharded, test_quantized
from .combinations import Options
from .common import (
    SILENT,
    assert_stock_fault,
    distance,
    make_accelerator,
    run_example,
    trainables,
    units,
)

pytestmark = pytest.mark.slow


def tokenizer():
    words = ["<pad>", "<eos>", *(f"w{number}" for number in range(2, models.VOCAB))]
    core = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: at for at, word in enumerate(words)}, "<pad>")
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<eos>"
    )


def dataset(*columns):
    generator = torch.Generator().manual_seed(0)

    def text():
        return "".join(f" w{n}" for n in torch.randint(2, models.VOCAB, (4,), generator=generator))

    return datasets.Dataset.from_list([{column: text() for column in columns} for _ in range(12)])


def reward(completion_ids, **unused):
    return [float(sum(ids) % 7) for ids in completion_ids]


def sample_by_row():
    """Draw by the distribution and the row's place in its group, so that ranks do not matter."""

    def multinomial(probabilities, num_samples, **unused):
        marks = 0.3 + 0.4 * (torch.arange(len(probabilities)) % 2)
        return (probabilities.cumsum(-1) < marks[:, None]).sum(-1, keepdim=True)

    torch.multinomial = multinomial


METHODS = {
    "sft": (SFTTrainer, SFTConfig, ["text"], {}, {}),
    "dpo": (DPOTrainer, DPOConfig, ["prompt", "chosen", "rejected"], {}, {}),
    "grpo": (
        GRPOTrainer,
        GRPOConfig,
        ["prompt"],
        {"num_generations": 2, "max_completion_length": 4, "beta": 0.1},
        {"reward_funcs": reward},
    ),
}


def base():
    torch.manual_seed(0)
    return models.llama()


def train(method, folder, fsdp, fsdp_config=None, adapted=False, kept=None, **more):
    """Given an `adapted` model, TRL copies its adapter as the reference."""
    cls, config, columns, options, extras = METHODS[method]
    sample_by_row()
    args = hf.arguments(config, folder, fsdp, fsdp_config, bf16=False, **options, **more)
    lora = models.lora_config(["q_proj", "v_proj"], task_type="CAUSAL_LM", modules_to_save=kept)
    trainer = cls(
        models.adapt(base(), lora) if adapted else base(),
        args=args,
        train_dataset=dataset(*columns),
        processing_class=tokenizer(),
        peft_config=None if adapted else lora,
        **extras,
    )
    start = trainables(trainer.model)
    trainer.train()
    trainer.save_model()
    if torch.distributed.is_initialized():
        assert {fsdpfix.fsdp_version(unit) for unit in units(trainer.model)} == {fsdp}
        assert bool(runtimes_in(trainer.model)) == (fsdp == 2)
    return trainables(trainer.model), start, hf.grad_norms(trainer)


@pytest.mark.parametrize("fsdp", [2, 1])
@pytest.mark.parametrize("method", METHODS)
def test_trains_like_one_process_and_saves_a_plain_adapter(method, fsdp, tmp_path):
    want, start, norms = run_alone(lambda: train(method, tmp_path / "alone", fsdp))
    report = fsdpfix.patch("trl")
    assert set(report.patched) == {"trl", "transformers", "accelerate", "peft"}
    for weights, _, got in run_ranks(lambda rank: train(method, tmp_path, fsdp), timeout=30):
        assert distance(weights, want, start) < 1e-3
        assert got == pytest.approx(norms, rel=1e-3)
    loaded = run_alone(lambda: trainables(peft.PeftModel.from_pretrained(base(), tmp_path)))
    assert distance(loaded, want, start) < 1e-3


def test_grpo_gathers_once_to_generate_and_takes_resident_auto(tmp_path, monkeypatch):
    def run(rank):
        gathers, original = [], transformers.GenerationMixin.generate

        def generate(*args, **kwargs):
            with count_collectives() as counts:
                output = original(*args, **kwargs)
            gathers.append(
                (output.size(1) - kwargs["input_ids"].size(1), counts.calls["allgather"])
            )
            return output

        transformers.GenerationMixin.generate = functools.wraps(original)(generate)
        return train("grpo", tmp_path, 2)[0], gathers

    want, start, _ = run_alone(lambda: train("grpo", tmp_path / "alone", 2))
    monkeypatch.setenv("FSDPFIX_RESIDENT", "auto")
    fsdpfix.patch("trl")
    for weights, gathers in run_ranks(run, timeout=30):
        assert distance(weights, want, start) < 1e-3
        assert set(gathers) == {(4, 4)}  # three blocks and the head, for four tokens


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("sft", {}),  # with TRL's own loss in chunks
        ("sft", {"loss_type": "nll"}),  # TRL reads the logits for its metrics
        pytest.param("dpo", {}, marks=pytest.mark.extra),
        pytest.param("grpo", {}, marks=pytest.mark.extra),
    ],
)
def test_compile(method, options, tmp_path):
    def run(rank):
        graphs, result = Graphs(), train(method, tmp_path, 2, **options)
        assert graphs.compiled and not graphs.lines, graphs.lines
        return result

    want, start, norms = run_alone(lambda: train(method, tmp_path / "alone", 2, **options))
    fsdpfix.patch("trl", compile=True)
    for weights, _, got in run_ranks(run):
        assert distance(weights, want, start) < 1e-3
        assert got == pytest.approx(norms, rel=1e-3)


@pytest.mark.parametrize(
    ("method", "originals", "options", "stock_error"),
    [
        ("sft", True, {"kept": ["lm_head"]}, "mat2 must be a matrix"),
        ("sft", False, {"kept": ["lm_head"]}, "is a view and its base"),
        ("dpo", True, {"adapted": True, "activation_checkpointing": True}, "Recomputed values"),
        ("grpo", False, {"adapted": True, "kept": ["lm_head"]}, "storage of size 0"),
    ],
    ids=["sft-head", "sft-head-flat", "dpo-reference", "grpo-head-flat"],
)
def test_what_plain_fsdp1_cannot_run(method, originals, options, stock_error, tmp_path):
    def run(rank):
        return train(method, tmp_path, 1, {"use_orig_params": originals}, **options)

    want, start, norms = run_alone(lambda: run(0))
    with pytest.raises(RankError, match=stock_error):
        run_ranks(run, timeout=20)
    fsdpfix.patch("trl")
    for weights, _, got in run_ranks(run, timeout=30):
        assert distance(weights, want, start) < 1e-3
        assert got == pytest.approx(norms, rel=1e-3)


class Receiver:
    """Stands in for the client of a vLLM server."""

    def __init__(self):
        self.weights = {}

    def update_named_params(self, announced, params):
        self.weights = {name: value.detach().clone() for name, value in params}
        sent = [(k, str(v.dtype)[6:], list(v.shape)) for k, v in self.weights.items()]
        assert sent == announced

    def reset_prefix_cache(self):
        pass

    reset_encoder_cache = reset_prefix_cache


def sent_to_vllm(model, accelerator):
    generation = object.__new__(VLLMGeneration)  # its constructor needs vLLM
    vars(generation).update(model=model, accelerator=accelerator, mode="server", lora_sync=False)
    vars(generation).update(_dist=DistributedBackend(accelerator), _weight_metadata=None)
    generation.vllm_client = Receiver()
    generation.sync_weights()
    return generation.vllm_client.weights


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        (Options("1", kept="head"), SILENT),
        (Options("1 flat", kept="biases", recomputes="accelerate"), "uniform `requires_grad`"),
        (Options("2", quantised=True), "Attempting to broadcast a dimension"),
        (Options("1", quantised=True), "uniform dtype"),
    ],
    ids=lambda value: str(value) if isinstance(value, Options) else "",
)
def test_vllm_is_sent_the_merged_model(options, fault, tmp_path):
    def sync(rank):
        trainer = combinations.make_trainer(options, tmp_path / "base", tmp_path)
        trainer.evaluate()  # which shards the model
        return sent_to_vllm(trainer.model, trainer.accelerator)

    def merged():
        model = combinations.build(options, tmp_path / "base")
        if options.quantised:  # PEFT's merge would quantise again, and TRL's does not
            return sync(0)
        return dict(model.merge_and_unload().named_parameters())

    def is_right(got):
        close = (torch.allclose(got[k], want[k], 0.02 * options.quantised, 2e-3) for k in want)
        return got.keys() == want.keys() and all(close)

    run_alone(lambda: combinations.save_base(options, tmp_path / "base"))
    want = run_alone(merged)
    assert_stock_fault(fault, lambda: is_right(run_ranks(sync, timeout=20)[0]))
    fsdpfix.patch("trl")
    assert is_right(run_ranks(sync)[0])


def gemma():
    """Its checkpoints have other names than its modules."""
    text = {**models.SIZES, "num_key_value_heads": 2, "head_dim": 8}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    vision |= {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    config = transformers.Gemma3Config(
        text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def with_a_buffer():
    """Its experts are fused in memory, and not in its checkpoints."""
    model = models.mixtral()
    model.model.layers[0].mlp.register_buffer("balance", torch.arange(4.0))
    return model


@pytest.mark.parametrize("build", [gemma, with_a_buffer])
@pytest.mark.parametrize("fsdp", [2, 1, "before the host"])
def test_vllm_is_sent_the_names_that_one_process_sends(build, fsdp):
    def sync(rank=None):
        model = models.lora(seeded(build), ["q_proj"])
        if rank is None or fsdp == "before the host":
            os.environ["MASTER_ADDR"] = "127.0.0.1"
            model = model if rank is None else fsdpfix.apply_fsdp2(model)
            return sent_to_vllm(model, accelerate.Accelerator(cpu=True))
        accelerator = make_accelerator(fsdp_version=fsdp)
        model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
        return sent_to_vllm(model, accelerator)

    want = run_alone(sync)
    assert want.keys() - dict(seeded(build).named_parameters()).keys(), "TRL renamed nothing"
    fsdpfix.patch("trl")
    torch.testing.assert_close(run_ranks(sync)[0], want)


def distil(folder, fsdp, generates):
    def chat(row):
        turns = zip(("user", "assistant"), row.values(), strict=True)
        return {"messages": [{"role": role, "content": text} for role, text in turns]}

    words, student = tokenizer(), models.lora(base(), task_type="CAUSAL_LM")
    words.chat_template = "{% for m in messages %}{{ m.content }}{% endfor %}"
    student.get_output_embeddings().weight.data[:2] = 0  # so it never picks a special token
    options = {"lmbda": float(generates), "temperature": 1e-4 if generates else 1.0}
    config = {"use_orig_params": False} if fsdp == 1 else {}
    args = hf.arguments(GKDConfig, folder, fsdp, config, bf16=False, max_new_tokens=4, **options)
    data = dataset("a", "b").map(chat, remove_columns=["a", "b"])
    trainer = GKDTrainer(student, models.llama(), args, train_dataset=data, processing_class=words)
    start = trainables(trainer.model)
    trainer.train()
    return trainables(trainer.model), start, hf.grad_norms(trainer)


@pytest.mark.parametrize(("fsdp", "fault"), [(2, SILENT), (1, "storage of size 0")])
def test_gkd_scales_its_loss_and_generates(fsdp, fault, tmp_path):
    def is_right():
        got = run_ranks(lambda rank: distil(tmp_path, fsdp, fsdp == 1), timeout=20)[0]
        return distance(got[0], want, start) < 1e-3 and got[2] == pytest.approx(norms, rel=1e-3)

    want, start, norms = run_alone(lambda: distil(tmp_path, fsdp, fsdp == 1))
    assert_stock_fault(fault, is_right)
    fsdpfix.patch("trl")
    assert is_right()


@pytest.mark.parametrize("fsdp", [2, 1])
def test_grpo_with_continuous_batching_when_one_rank_finishes_first(fsdp, tmp_path):
    def run(rank):
        generate_batch = transformers.LlamaForCausalLM.generate_batch

        @functools.wraps(generate_batch)
        def briefly(model, *args, **kwargs):
            return generate_batch(model, *args, **kwargs, max_new_tokens=2 + 2 * rank)

        transformers.LlamaForCausalLM.generate_batch = briefly
        cache = {"num_blocks": 16, "block_size": 16, "max_batch_tokens": 32}
        options = {"transformers_continuous_batching_config": cache, "max_steps": 2}
        return train("grpo", tmp_path, fsdp, use_transformers_continuous_batching=True, **options)

    with pytest.raises(RankError, match={2: "got mixed", 1: "Python error: Aborted"}[fsdp]):
        run_ranks(run, timeout=10)
    fsdpfix.patch("trl")
    (weights, start, _), (others, _, _) = run_ranks(run, timeout=30)
    assert distance(others, weights, start) == 0


def test_the_example(tmp_path):
    run_example("trl", tmp_path)
    assert (tmp_path / "out/trl/adapter_model.safetensors").exists()


@pytest.mark.extra
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "bf16"), [("nf4", False), ("nf4", True), ("fp8", False)])
def test_sft_takes_a_quantised_model_that_was_loaded_in_shards(name, bf16, tmp_path):
    """With bf16, TRL casts the adapters of a bitsandbytes base, which are shards by then."""

    def make(model, args):
        return SFTTrainer(model, args, train_dataset=dataset("text"), processing_class=tokenizer())

    options = {"make": make, "cls": SFTConfig, "bf16": bf16, "share": 0.1 if bf16 else 2e-4}
    test_quantized.check(Source(name, tmp_path), tmp_path / "run", "in shards", **options)


@pytest.mark.extra
@pytest.mark.parametrize("layout", ["fsdp", "tp2", "ep2"])
def test_sft_on_a_model_that_transformers_sharded(layout, tmp_path):
    experts = "ep" in layout
    build = parallel.moe if experts else parallel.llama
    path = parallel.saved(lambda: build(num_hidden_layers=2), tmp_path / "base")
    lora = parallel.lora_config(experts, task_type="CAUSAL_LM")

    def run(layout, folder, resume=None):
        # The router's loss on a whole batch is not the mean of that on its parts.
        options = {"cls": SFTConfig, "bf16": False, "router_aux_loss_coef": 0.0}
        args = test_presharded.arguments(tmp_path / folder, layout, **options)
        model = parallel.load(path, layout)
        torch.manual_seed(1)
        data = dataset("text")
        trainer = SFTTrainer(
            model, args, train_dataset=data, processing_class=tokenizer(), peft_config=lora
        )
        start = {} if layout else trainables(trainer.model)
        trainer.train(resume_from_checkpoint=resume)
        return trainables(trainer.model), start, hf.grad_norms(trainer)

    def twice(rank):
        return run(layout, "first"), run(layout, "second", str(tmp_path / "first/checkpoint-2"))

    expected = run_alone(lambda: run(None, "alone"))
    fsdpfix.patch("trl")
    for results in run_ranks(twice, 4):
        test_presharded.assert_same(results, expected)
