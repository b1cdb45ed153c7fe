"""One Trainer run for any combination of options: train, save, resume and load the best."""

import dataclasses
import random
from dataclasses import dataclass

import peft
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file
from scenarios import models

import fsdpfix

from . import hf
from .common import distance, make_gloo_average, units, version

KEPT = {
    "nothing": {},
    "head": {"modules_to_save": ["norm", "lm_head"]},
    "tied tokens": {"trainable_token_indices": [3, 5, 7]},
    "embedding": {"targets": ["q_proj", "embed_tokens"]},
    "biases": {"bias": "all"},
    "magnitudes": {"use_dora": True},
    "prompt": {},
    "two adapters": {},
}
CHOICES = {
    "fsdp": ["2", "2", "1", "1 flat"],
    "files": ["FULL_STATE_DICT", "SHARDED_STATE_DICT"],
    "recomputes": [None, "accelerate", "transformers"],
    "quantised": [False, False, False, True],
    "bf16": [False, False, False, True],
    "kept": list(KEPT),
    "dropout": [0.0, 0.2],
    "accumulation": [1, 2],
    "optimizer": ["adamw_torch", "adamw_torch", "adafactor", "adamw_bnb_8bit"],
    "loads_best": [False, True],
}


@dataclass(frozen=True)
class Options:
    fsdp: str = "2"
    files: str = "FULL_STATE_DICT"
    recomputes: str | None = None
    quantised: bool = False
    bf16: bool = False
    kept: str = "nothing"
    dropout: float = 0.0
    accumulation: int = 1
    optimizer: str = "adamw_torch"
    loads_best: bool = False

    def __str__(self):
        given = dataclasses.asdict(self).items()
        return ",".join(f"{k}={v}" for k, v in given if v != getattr(Options, k)) or "defaults"

    @property
    def tolerance(self):
        return 0.25 if self.quantised or self.bf16 else 2e-3


def sample(count, seed=0):
    draw = random.Random(seed).choice
    drawn = (Options(**{key: draw(each) for key, each in CHOICES.items()}) for _ in range(count))
    # One process loads the best of only one adapter.
    return [
        dataclasses.replace(o, loads_best=o.loads_best and o.kept != "two adapters") for o in drawn
    ]


class SeededTrainer(transformers.Trainer):
    """A micro-batch gets the same dropout masks on whichever rank it runs."""

    def compute_loss(self, model, inputs, *args, **kwargs):
        torch.manual_seed(int(inputs["input_ids"].sum()))
        return super().compute_loss(model, inputs, *args, **kwargs)


def save_base(options, folder):
    torch.manual_seed(0)
    sizes = {"num_hidden_layers": 2, "attention_bias": options.kept == "biases", "use_cache": False}
    sizes |= {"hidden_size": 64, "intermediate_size": 64}  # as 4-bit kernels need
    models.llama(options.kept == "tied tokens", **sizes).save_pretrained(folder)


def build(options, base):
    loading = {}
    if options.quantised:
        half = dict.fromkeys(["bnb_4bit_compute_dtype", "bnb_4bit_quant_storage"], torch.bfloat16)
        bits = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_use_double_quant=True, **half
        )
        loading = {"quantization_config": bits, "dtype": torch.bfloat16}
    model = transformers.LlamaForCausalLM.from_pretrained(base, **loading)
    for module in () if dist.is_initialized() else model.modules():
        vars(module)["support_avx512bf16_for_cpu"] = False  # that kernel has no backward pass
    torch.manual_seed(1)
    if options.kept == "prompt":
        return models.adapt(
            model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        )
    common = {"task_type": "CAUSAL_LM", "lora_dropout": options.dropout}
    model = models.lora(model, **common, **KEPT[options.kept])
    if options.kept == "two adapters":
        model.add_adapter("other", models.lora_config(["v_proj", "up_proj"], **common))
        model.base_model.set_adapter(["default", "other"])
    return models.shake(model)


def make_trainer(options, base, folder):
    """One process takes both ranks' micro-batches in turn."""
    config = {"state_dict_type": options.files}
    config |= {"activation_checkpointing": True} if options.recomputes == "accelerate" else {}
    config |= {} if options.fsdp == "2" else {"use_orig_params": options.fsdp == "1"}
    more = {"bf16": options.quantised or options.bf16, "save_strategy": "steps", "save_steps": 2}
    if options.recomputes == "transformers" and version("transformers") >= (5, 27):
        more |= {"activation_checkpointing": True}
    elif options.recomputes == "transformers":
        kwargs = {"use_reentrant": False}
        more |= {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": kwargs}
    if options.loads_best:  # the earlier one
        more |= {"eval_strategy": "steps", "eval_steps": 2, "load_best_model_at_end": True}
        more |= {"metric_for_best_model": "earliness"}
    args = hf.arguments(
        transformers.TrainingArguments,
        folder,
        int(options.fsdp[0]),
        config,
        label_names=["labels"],
        max_steps=4,
        learning_rate=0.1 if options.kept == "prompt" else 0.01,
        optim=options.optimizer,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=options.accumulation * (1 if dist.is_initialized() else 2),
        **more,
    )
    data = {"train_dataset": hf.rows(32), "eval_dataset": hf.rows(4)}
    trainer = SeededTrainer(build(options, base), args, **data)
    trainer.compute_metrics = lambda _: {"earliness": -trainer.state.global_step}
    return trainer


@torch.no_grad()
def _logits(model):
    ids = torch.stack([row["input_ids"] for row in hf.rows(4)])
    return {"logits": model.eval()(input_ids=ids).logits.float()}


def _files(folder):
    found = folder.rglob("adapter_model.safetensors")
    return {f"{f.parent.name}/{k}": v.float() for f in found for k, v in load_file(f).items()}


def run(options, base, folder, resumes=None):
    """Return the model's logits, the gradient norms, and what `save_model` wrote."""
    if dist.is_initialized():
        make_gloo_average()
    trainer = make_trainer(options, base, folder)
    trainer.train(resume_from_checkpoint=resumes and str(resumes / "checkpoint-2"))
    trainer.save_model(str(folder / "final"))
    if dist.is_initialized():
        assert {fsdpfix.fsdp_version(unit) for unit in units(trainer.model)} == {
            int(options.fsdp[0])
        }
        dist.barrier()
    return _logits(trainer.model), hf.grad_norms(trainer), _files(folder / "final")


def start(options, base, folder):
    """What `run` would return without training."""
    (model := build(options, base)).save_pretrained(folder / "final")
    return _logits(model), None, _files(folder / "final")


def faults(got, want, first, options):
    """How `got` differs from one process's run, which went from `first` to `want`."""
    found = []
    if not (error := distance(got[0], want[0], first[0])) < options.tolerance:
        found.append(f"the model is off by {error:.2g} of the update")
    if not torch.allclose(torch.tensor(got[1]), torch.tensor(want[1]), options.tolerance):
        found.append(f"the gradient norms are {got[1]}, not {want[1]}")
    if got[2].keys() != want[2].keys():
        found.append(f"the saved adapter differs in {sorted(got[2].keys() ^ want[2].keys())[:2]}")
    elif not (error := distance(got[2], want[2], first[2])) < options.tolerance:
        found.append(f"the saved adapter is off by {error:.2g} of the update")
    return found
