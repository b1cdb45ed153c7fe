"""The scenario table. To extend it, add a row: every engine then runs it against the oracle."""

import functools
import zlib
from dataclasses import replace
from importlib import metadata

import peft
import pytest
import torch
from harness import device
from harness.oracle import Scenario, sgd
from packaging.version import Version
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)

from fsdpfix.compat import fsdp2, tensors

from . import loops
from . import models as m
from .loops import between_steps

BF16 = torch.bfloat16
NEW_PEFT = {"peft": "0.18"}
NEW_HF = {"transformers": "4.53"}


def llama(*targets, tied=False, dtype=None, base=None, **options):
    targets = targets or ("q_proj", "v_proj")
    return Scenario(lambda: m.lora(m.llama(tied, **base or {}), targets, dtype, **options), m.text)


def method(config, needs=NEW_PEFT, slow=True, **options):
    """A PEFT method other than LoRA."""

    def build():
        return m.adapt(m.llama(), getattr(peft, config)(**options))

    return Scenario(build, m.text, needs=needs, slow=slow)


def plain(cls=m.Plain, block=m.Block, targets=("up", "down"), batch=m.text):
    return Scenario(lambda: m.lora(cls() if block is m.Block else cls(block), targets), batch)


def changed(scenario, change, **fields):
    """`scenario`, with `change(model)` applied before sharding."""

    def build():
        model = scenario.build()
        change(model)
        return model

    return replace(scenario, build=build, **fields)


def low(scenario, **fields):
    """bf16 rounds differently in each order of summing, and AdamW amplifies that."""
    return replace(scenario, optimizer=sgd, tolerance=0.08, **fields)


def unfreeze(part):
    return lambda model: [p.requires_grad_() for n, p in model.named_parameters() if part in n]


def checkpointing(reentrant):
    def change(model):
        model.config.use_cache = False
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        if reentrant:
            model.enable_input_require_grads()

    return change


def wrap_blocks(wrapper):
    def change(model):
        blocks = model.get_base_model().blocks
        for index, block in enumerate(blocks):
            blocks[index] = wrapper(block)

    return change


def second_adapter(model):
    model.add_adapter("other", m.lora_config(["v_proj", "embed_tokens"], init_lora_weights=False))


def shard_columns():
    return {"shard_placement_fn": lambda param: tensors.dtensor_api().Shard(1)}


def offload():
    return {"offload_policy": fsdp2.api().CPUOffloadPolicy(pin_memory=device().type != "cpu")}


def qlora(storage, **fields):
    def build():
        return m.shake(peft.get_peft_model(m.quantized(m.llama(), storage), m.lora_config()))

    return Scenario(build, m.text, needs={"bitsandbytes": "0.48"}, **fields)


LORA, TIED = llama(), llama(tied=True)
ENDS = ("embed_tokens", "lm_head", "q_proj")
SAVED = ["embed_tokens", "lm_head"]
FULL = Scenario(m.llama, m.text)
PLAIN = plain()
EXPERTS = plain(block=m.ExpertBlock, targets=[f"experts.{i}" for i in range(4)], batch=m.own_expert)
FULL_EXPERTS = Scenario(lambda: m.Plain(m.ExpertBlock), m.own_expert)
TWO = changed(LORA, second_adapter, needs={"peft": "0.13"})
POLICY = Scenario(lambda: m.Policy(LORA.build()), m.text)
CHECKPOINTED = changed(LORA, checkpointing(False), needs={"transformers": "4.35"})
LLAVA = Scenario(lambda: m.lora(m.llava()), m.image_on_one_rank, needs=NEW_HF)
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
QV = {"target_modules": ["q_proj", "v_proj"]}
NON_REENTRANT = functools.partial(checkpoint_wrapper, checkpoint_impl=CheckpointImpl.NO_REENTRANT)

TABLE = {
    # Adapters
    "lora": LORA,
    "lora-sgd": replace(LORA, optimizer=sgd),
    "lora-tied-all-linear": llama(*m.LLAMA_LINEARS, tied=True),
    "dora": replace(llama(use_dora=True), needs={"peft": "0.13"}),
    "dora-on-ends": replace(llama(*ENDS, use_dora=True), needs=NEW_PEFT),
    "lora-on-ends": llama(*ENDS),
    "lora-on-tied-ends": llama(*ENDS, tied=True),
    "ensure-weight-tying": replace(
        llama(*ENDS, tied=True, ensure_weight_tying=True), needs=NEW_PEFT
    ),
    "saved-ends": llama(modules_to_save=SAVED),
    "saved-tied-ends": llama(tied=True, modules_to_save=SAVED),
    "saved-ends-kept-tied": replace(
        llama(tied=True, modules_to_save=SAVED, ensure_weight_tying=True), needs=NEW_PEFT
    ),
    "saved-norms": llama(modules_to_save=["input_layernorm"]),
    "trainable-tokens": replace(
        llama(tied=True, trainable_token_indices=[4, 5, 6]), needs=NEW_PEFT
    ),
    "last-block-only": llama(layers_to_transform=[2]),
    "pissa-own-seed": replace(
        llama(init_lora_weights="pissa_niter_2"), start="own seed", needs={"peft": "0.13"}
    ),
    "fused-experts": Scenario(
        lambda: m.lora(m.mixtral(), ["q_proj"], target_parameters=["experts.down_proj"]),
        m.text,
        needs={"transformers": "5.0"},
    ),
    "qlora": qlora(torch.uint8),
    "qlora-own-seed": qlora(torch.uint8, start="own seed"),
    "qlora-float-storage": qlora(BF16),
    "prompt-tuning": method("PromptTuningConfig", {}, False, **PROMPT),
    "p-tuning": method("PromptEncoderConfig", {}, encoder_hidden_size=8, **PROMPT),
    "prefix-tuning": method("PrefixTuningConfig", **PROMPT),
    "ia3": method("IA3Config", {}, False, feedforward_modules=[], **QV),
    "adalora": method("AdaLoraConfig", init_r=4, target_r=2, total_step=9, **QV),
    "adaption-prompt": method("AdaptionPromptConfig", adapter_len=2, adapter_layers=2),
    "layernorm-tuning": method("LNTuningConfig", target_modules=["input_layernorm", "norm"]),
    "loha": method("LoHaConfig", r=2, **QV),
    "lokr": method("LoKrConfig", r=2, **QV),
    "oft": method("OFTConfig", r=0, oft_block_size=4, **QV),
    "vera": method("VeraConfig", r=4, **QV),
    "vb-lora": method("VBLoRAConfig", r=2, num_vectors=6, vector_length=8, **QV),
    "fourier": method("FourierFTConfig", n_frequency=9, scaling=10.0, **QV),
    "hand-written-lora": Scenario(m.hand_written_lora, m.text, options={"is_lora": True}),
    "adapters-with-blocks": replace(LORA, options={"is_lora": False}),
    "no-adapter": FULL,
    "no-adapter-tied": Scenario(lambda: m.llama(True), m.text),
    # Models
    "gpt2-with-biases": Scenario(
        lambda: m.lora(m.gpt2(), ["c_attn"], bias="all", fan_in_fan_out=True), m.text
    ),
    "t5": Scenario(lambda: m.lora(m.t5(), ["q", "v"]), m.text),
    "bert": Scenario(lambda: m.lora(m.bert(), ["query", "value"], task_type="SEQ_CLS"), m.classes),
    "bert-masked": Scenario(lambda: m.lora(m.bert("BertForMaskedLM"), ["query", "value"]), m.text),
    "pix2struct": Scenario(lambda: m.lora(m.pix2struct(), ["query", "value"]), m.patches),
    "donut": Scenario(lambda: m.lora(m.donut(), ["query", "v_proj"]), m.page),
    "clip-with-scalar": changed(
        Scenario(lambda: m.lora(m.clip()), m.captions), unfreeze("logit_scale"), loop=loops.clipped
    ),
    "mixtral": Scenario(lambda: m.lora(m.mixtral()), m.text, needs={"transformers": "4.36"}),
    "plain": PLAIN,
    "abc-before-module": plain(block=m.AbcFirstModule),
    "weights-read-directly": plain(m.FusedLoss),
    "weights-read-directly-no-adapter": Scenario(m.FusedLoss, m.text),
    "opaque-output": plain(m.HidesItsLoss, targets=["head"]),
    "value-head": replace(POLICY, loop=between_steps(loops.hydra)),
    # Precision
    "bf16-base": low(llama(dtype=BF16)),
    "bf16-tied-base": low(llama(tied=True, dtype=BF16)),
    "bf16-base-with-policy": low(llama(dtype=BF16), param_dtype=BF16),
    "fp32-with-policy": low(LORA, param_dtype=BF16),
    "bf16-biases": low(Scenario(lambda: m.lora(m.Plain(), ["up"], BF16, bias="all"), m.text)),
    "bf16-saved-head": low(llama(dtype=BF16, modules_to_save=["lm_head"])),
    "bf16-biases-with-policy": low(
        Scenario(lambda: m.lora(m.Plain(), ["up"], BF16, bias="all"), m.text),
        param_dtype=BF16,
        loop=loops.accumulate(sync=False),
    ),
    "qlora-with-policy": low(qlora(torch.float32, param_dtype=BF16)),
    # Ranks that differ
    "skipped-experts": EXPERTS,
    "skipped-experts-sgd": replace(EXPERTS, optimizer=sgd),
    "skipped-experts-no-sync": replace(EXPERTS, loop=loops.accumulate(sync=False)),
    "skipped-experts-no-sync-policy": low(EXPERTS, loop=loops.accumulate(False), param_dtype=BF16),
    "skipped-experts-no-adapter": FULL_EXPERTS,
    "skipped-experts-no-adapter-no-sync": replace(FULL_EXPERTS, loop=loops.accumulate(False)),
    "skipped-experts-no-adapter-accumulated": replace(FULL_EXPERTS, loop=loops.accumulate(True)),
    "backward-depth": plain(block=m.ExpertBlock, targets=["experts.0"], batch=m.own_first_adapter),
    "no-image": LLAVA,
    "no-image-projector-only": replace(
        LLAVA, build=lambda: m.lora(m.llava(), ["linear_1", "o_proj"])
    ),
    "no-image-plain": plain(m.PlainWithTower, batch=m.features_on_one_rank),
    "layerdrop": Scenario(lambda: m.lora(m.bart_with_layerdrop()), m.own_layerdrop),
    "layerdrop-named-blocks": Scenario(
        lambda: m.lora(m.wav2vec2_with_layerdrop()),
        lambda generator, step, rank: m.sound(generator, step, 0),  # the same layers on all ranks
        options={"config": {"transformer_layer_cls_to_wrap": "Wav2Vec2EncoderLayer"}},
        needs=NEW_HF,
        slow=True,
    ),
    "layerdrop-audio": Scenario(lambda: m.lora(m.wav2vec2_with_layerdrop()), m.sound, needs=NEW_HF),
    "own-seed": replace(LORA, start="own seed"),
    "own-adapter": replace(TWO, loop=loops.own_adapter),
    "meta": replace(LORA, start="meta", needs={"torch": "2.5"}),
    "meta-tied": replace(TIED, start="meta", needs={"torch": "2.5"}),
    "generate": replace(LORA, loop=between_steps(loops.generate)),
    "generate-unsynced": replace(
        LORA, loop=between_steps(functools.partial(loops.generate, synced_gpus=False))
    ),
    "generate-by-hand": replace(PLAIN, loop=between_steps(loops.generate)),
    "generate-through-policy": replace(POLICY, loop=between_steps(loops.generate)),
    "generate-gathered": replace(TIED, loop=between_steps(loops.generate_gathered)),
    # Loops
    "checkpointing": CHECKPOINTED,
    "checkpointing-reentrant": changed(LORA, checkpointing(True), needs={"transformers": "4.35"}),
    "checkpointing-reentrant-no-adapter": changed(FULL, checkpointing(True), needs=NEW_HF),
    "checkpoint-wrapper": changed(PLAIN, wrap_blocks(NON_REENTRANT)),
    "clipping": replace(LORA, loop=loops.clipped, optimizer=sgd),
    "accumulation": replace(LORA, loop=loops.accumulate(sync=True)),
    "accumulation-no-sync": replace(
        llama(modules_to_save=["lm_head"]), loop=loops.accumulate(False)
    ),
    "accumulation-abandoned": replace(LORA, loop=loops.abandon_accumulation(True)),
    "accumulation-abandoned-zeroed": replace(LORA, loop=loops.abandon_accumulation(False)),
    "reference-before": replace(LORA, loop=loops.reference("before")),
    "reference-between": replace(LORA, loop=loops.reference("between")),
    "reference-between-checkpointing": replace(CHECKPOINTED, loop=loops.reference("between")),
    "reference-between-saved": replace(
        llama(modules_to_save=["lm_head"]), loop=loops.reference("between"), needs={"peft": "0.13"}
    ),
    "reference-after": replace(LORA, loop=loops.reference("after")),
    "reference-first-bf16": low(
        llama(dtype=BF16), loop=loops.reference("before"), param_dtype=BF16
    ),
    "inference-mode-first": replace(TIED, loop=loops.evaluate_first(torch.inference_mode)),
    "forward-without-backward": replace(TIED, loop=loops.evaluate_first(torch.enable_grad)),
    "two-forwards": replace(LORA, loop=loops.two_forwards),
    "two-forwards-no-adapter": replace(FULL_EXPERTS, loop=loops.two_forwards),
    "two-backwards": replace(TIED, loop=loops.two_backwards),
    "switch-adapters": replace(TWO, loop=loops.switch_adapters),
    "add-adapter": replace(LORA, loop=loops.add_adapter(), needs={"peft": "0.13"}),
    "add-adapter-saving-a-norm": replace(
        LORA, loop=loops.add_adapter(modules_to_save=["input_layernorm"]), needs=NEW_PEFT
    ),
    "add-dora": replace(LORA, loop=loops.add_adapter(use_dora=True), needs={"peft": "0.13"}),
    "add-pissa": replace(
        LORA, loop=loops.add_adapter(init="pissa_niter_1"), needs={"peft": "0.13"}
    ),
    "add-adapter-to-qlora": qlora(torch.uint8, loop=loops.add_adapter()),
    "generate-before-backward": replace(PLAIN, loop=loops.generate_before_backward),
    "generate-in-forward": plain(m.GeneratesInForward, batch=m.own_length),
    "assisted-generation": replace(
        LORA, batch=m.one_prompt, loop=between_steps(loops.assisted), needs=NEW_HF, slow=True
    ),
    "purge-with-an-unused-block": replace(
        plain(m.WithUnusedBlock), loop=loops.purge_before_backward, options={"is_lora": False}
    ),
    "load-inside-gathered": replace(LORA, loop=between_steps(loops.load_inside_gathered)),
    "zero-grad-inside-gathered": replace(LORA, loop=between_steps(loops.zero_inside_gathered)),
    "untie-head": replace(TIED, loop=between_steps(loops.untie_head)),
    "unshard-by-hand": replace(TIED, loop=between_steps(loops.unshard_by_hand)),
    "combine-adapters": replace(
        LORA, loop=between_steps(loops.combine_adapters), needs={"peft": "0.13"}, slow=True
    ),
    "load-adapter": replace(LORA, loop=loops.load_adapter, needs={"peft": "0.13"}),
    "load-over-adapter": replace(LORA, loop=between_steps(loops.load_over_adapter)),
    "delete-adapter": replace(TWO, loop=loops.delete_adapter),
    "ema": replace(LORA, loop=loops.swap_ema()),
    "ema-saved-head": replace(llama(modules_to_save=["lm_head"]), loop=loops.swap_ema()),
    "ema-by-assignment": replace(LORA, loop=loops.swap_ema(assign=True)),
    "ema-with-grad-enabled": replace(LORA, loop=loops.swap_ema(mode=torch.enable_grad)),
    "edit-base": replace(TIED, loop=between_steps(loops.edit_base)),
    "reload-base": replace(LORA, loop=between_steps(loops.reload_base)),
    "unfreeze": replace(LORA, loop=between_steps(loops.unfreeze)),
    "move-inner-model": replace(TIED, loop=between_steps(loops.move_inner_model)),
    "cast-model": replace(TIED, loop=between_steps(loops.cast_model)),
    "merge": replace(LORA, loop=between_steps(loops.merge)),
    "merge-dora": replace(llama(use_dora=True), loop=between_steps(loops.merge), needs=NEW_PEFT),
    "merge-gathered": replace(LORA, loop=between_steps(loops.merge_gathered)),
    "purge": replace(TIED, loop=between_steps(loops.purge)),
    "purge-before-backward": replace(TIED, loop=loops.purge_before_backward),
    "parts-called-directly": replace(llama(*ENDS), loop=loops.call_parts),
    "logits-changed-in-place": replace(llama("lm_head"), loop=loops.scale_logits_in_place),
    "forward-called-directly": replace(LORA, loop=loops.call_forward),
    "compiled-blocks": changed(
        PLAIN,
        wrap_blocks(functools.partial(torch.compile, backend="aot_eager")),
        needs={"torch": "2.6"},
        slow=True,
    ),
    "compiled-model": replace(PLAIN, loop=loops.compiled, needs={"torch": "2.6"}, slow=True),
    "retry-forward": replace(LORA, loop=loops.retry("forward")),
    "retry-interrupt": replace(LORA, loop=loops.retry("forward", KeyboardInterrupt)),
    "retry-backward": replace(LORA, loop=loops.retry("backward")),
    "retry-backward-model-zero-grad": replace(LORA, loop=loops.retry("backward", clear="model")),
    "retry-backward-no-adapter": replace(FULL, loop=loops.retry("backward", clear="model")),
    # Meshes and FSDP's own options
    "one-rank": replace(LORA, world=1),
    "more-ranks-than-rows": Scenario(
        lambda: m.adapt(m.llama(), peft.LoraConfig(r=1, **QV)), m.text, loop=loops.clipped
    ),
    "three-ranks": replace(llama(*ENDS), world=3, loop=loops.clipped),
    "three-ranks-experts": replace(EXPERTS, world=3),
    "hybrid": replace(EXPERTS, world=4, replicas=2, loop=loops.clipped, needs={"torch": "2.9"}),
    "hybrid-one-shard": replace(LORA, replicas=2, needs={"torch": "2.9"}),
    "hybrid-own-seed": replace(LORA, world=4, replicas=2, start="own seed", needs={"torch": "2.9"}),
    "no-reshard": replace(LORA, fsdp_kwargs=lambda: {"reshard_after_forward": False}),
    "reshard-to-two": replace(
        PLAIN, world=4, fsdp_kwargs=lambda: {"reshard_after_forward": 2}, needs={"torch": "2.9"}
    ),
    "reshard-to-two-adapters-with-blocks": replace(
        PLAIN,
        world=4,
        fsdp_kwargs=lambda: {"reshard_after_forward": 2},
        options={"is_lora": False},
        needs={"torch": "2.9"},
        slow=True,
    ),
    "reshard-to-two-generate": replace(
        PLAIN,
        world=4,
        loop=between_steps(loops.generate),
        fsdp_kwargs=lambda: {"reshard_after_forward": 2},
        needs={"torch": "2.9"},
        slow=True,
    ),
    "shard-columns": replace(LORA, fsdp_kwargs=shard_columns, needs={"torch": "2.6"}),
    "offload": replace(LORA, fsdp_kwargs=offload, loop=loops.clipped),
    "forward-prefetch": replace(
        LORA, options={"config": {"forward_prefetch": True}}, loop=between_steps(loops.generate)
    ),
    "size-policy": replace(LORA, options={"config": {"wrap_policy": {"min_num_params": 2000}}}),
    "nested-units": replace(
        LORA, options={"config": {"transformer_layer_cls_to_wrap": "LlamaDecoderLayer, LlamaMLP"}}
    ),
}


def _missing(needs):
    for package, least in needs.items():
        try:
            if Version(Version(metadata.version(package)).base_version) < Version(least):
                return f"needs {package} {least}"
        except metadata.PackageNotFoundError:
            return f"needs {package}"
    return None


# One of each kind: what runs on every stack of the version matrix.
SAMPLE = [
    *("lora-on-ends", "saved-ends", "t5", "abc-before-module", "qlora"),
    *("bf16-base", "bf16-tied-base", "bf16-biases-with-policy", "skipped-experts-no-sync-policy"),
    *("skipped-experts-no-adapter-no-sync", "backward-depth", "own-seed", "meta", "no-image"),
    *("generate", "generate-by-hand", "generate-gathered", "checkpointing-reentrant"),
    *("reference-between-checkpointing", "inference-mode-first", "ema-by-assignment"),
    *("edit-base", "move-inner-model", "merge", "retry-backward", "three-ranks", "add-adapter"),
]


def rows(names=None, *marks):
    """The table, or the rows in `names`, as parameters for `pytest.mark.parametrize("name")`."""
    params = []
    for name in names or TABLE:
        reason = _missing(TABLE[name].needs)
        own = [pytest.mark.skip(reason)] if reason else []
        own += [pytest.mark.slow] * TABLE[name].slow
        params.append(pytest.param(name, marks=[*own, *marks]))
    return params


def in_turn(params, turn, turns):
    """Leave about one row in `turns` to .ci/run, and mark the others as `extra`.

    A row's own values decide, so a new row changes nothing for the others.
    """

    def marks(row):
        assert all(isinstance(value, str) for value in row.values)
        is_due = zlib.crc32(" ".join(row.values).encode()) % turns == turn
        return [*row.marks, *[pytest.mark.extra] * (not is_due)]

    return [pytest.param(*row.values, marks=marks(row)) for row in params]
