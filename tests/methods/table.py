"""Each of PEFT's methods, used as its docs use it, and what each way of sharding makes of it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import peft
import torch
from scenarios import models as m

QV = {"target_modules": ["q_proj", "v_proj"]}
PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 4}
UNMERGEABLE = ("ADAPTION_PROMPT", "LILY", "POLY", "SHADOW", "XLORA")
REPLICATE, FSDP2 = "replicate_adapters=True", "apply_fsdp2"


@dataclass(frozen=True)
class Method:
    kind: str  # its key in PEFT_TYPE_TO_CONFIG_MAPPING
    options: dict | Callable  # or a function of a folder that gives them
    inputs: Callable = lambda batch: {}  # more of them
    penalty: Callable = lambda model: 0
    after_step: Callable = lambda model, step: None
    before: Callable = lambda base, config: None  # the adapter is added
    random_start: bool = False  # it is taken out of the base, so a load needs the same seed
    refused: dict = field(default_factory=dict)  # way of sharding -> what the message names

    @property
    def merges(self):
        """Whether the adapter is a change of weights that PEFT can make."""
        prompt = issubclass(peft.PEFT_TYPE_TO_CONFIG_MAPPING[self.kind], peft.PromptLearningConfig)
        return not prompt and self.kind not in UNMERGEABLE

    def base(self):
        torch.manual_seed(0)
        return m.llama(
            num_hidden_layers=2, use_cache=False, attention_bias=True
        )  # BEFT merges into it

    def build(self, folder, seed=0, shaken=True):
        options = self.options(folder) if callable(self.options) else self.options
        base, config = self.base(), peft.PEFT_TYPE_TO_CONFIG_MAPPING[self.kind](**options)
        torch.manual_seed(0 if self.random_start else seed)
        self.before(base, config)
        model = peft.get_peft_model(base, config).train()
        for module in model.modules():
            if sampler := vars(module).get("sampler"):
                sampler.get()  # MonteCLoRA drew this ahead; it draws the next under the call's seed
        return m.shake(model) if shaken else model


def lora(**options):
    return {"r": 4, "lora_alpha": 8, **QV, **options}


def task_ids(batch):
    return {"task_ids": torch.tensor([0, 1]).to(batch["input_ids"])[: len(batch["input_ids"])]}


def allocate(model, step):
    model.base_model.update_and_allocate(step)


def _estimate_gradients(base, config):
    ids = torch.arange(3, 19).view(2, 8)
    peft.preprocess_loraga(base, config, lambda: base(ids, labels=ids).loss.backward())


def _experts(folder):
    folders = {name: str(folder / name) for name in "01"}
    for name in folders:
        if not (folder / name).exists():
            expert = Method("LORA", lora(task_type="CAUSAL_LM")).build(folder, int(name))
            expert.save_pretrained(folders[name])
    options = {"xlora_depth": 2, "xlora_size": 8, "xlora_dropout_p": 0.0}
    return {"task_type": "CAUSAL_LM", "hidden_size": m.WIDTH, "adapters": folders, **options}


def _cpt(folder):
    masks = {"cpt_mask": [1] * 4, "cpt_tokens_type_mask": [1, 2, 3, 4]}
    radii = dict.fromkeys(["opt_projection_epsilon", "opt_projection_format_epsilon"], 0.2)
    return {"task_type": "CAUSAL_LM", "cpt_token_ids": [5, 6, 7, 8], **masks, **radii}


WHOLE = {"sharded": REPLICATE, "fsdp1": FSDP2}
ADALORA = {"init_r": 4, "target_r": 2, "total_step": 4, "tinit": 0, "tfinal": 1, **QV}
ADAMSS = {"r": 8, "num_subspaces": 2, **QV}
ASA = {"use_asa": True, "asa_target_subspaces": 4, "init_warmup": 1, "final_warmup": 2}

METHODS = {
    "LoRA": Method("LORA", lora()),
    "DoRA": Method("LORA", lora(use_dora=True)),
    "PiSSA": Method("LORA", lora(init_lora_weights="pissa_niter_2"), random_start=True),
    "LoRA-GA": Method(
        "LORA",
        lambda _: lora(init_lora_weights="lora_ga", lora_ga_config=peft.LoraGAConfig()),
        before=_estimate_gradients,
        random_start=True,
    ),
    "KaSA": Method(
        "LORA",
        lambda _: lora(kasa_config=peft.KasaConfig(beta=0.1, gamma=0.1)),
        penalty=lambda model: model._get_kasa_loss(),
        refused=WHOLE,
    ),
    "MonteCLoRA": Method(
        "LORA",
        lambda _: lora(monteclora_config=peft.MontecloraConfig(kl_loss_weight=0.01, buffer_size=1)),
        penalty=lambda model: model._get_monteclora_loss(),
        refused=WHOLE,
    ),
    "AdaLoRA": Method("ADALORA", ADALORA, after_step=allocate, refused=WHOLE),
    "AdaMSS": Method("ADAMSS", ADAMSS),
    "AdaMSS with ASA": Method(
        "ADAMSS", ADAMSS | ASA | {"mask_interval": 2}, after_step=allocate, refused=WHOLE
    ),
    "Llama-Adapter": Method(
        "ADAPTION_PROMPT", {"task_type": "CAUSAL_LM", "adapter_len": 3, "adapter_layers": 2}
    ),
    "BEFT": Method("BEFT", QV),
    "BOFT": Method("BOFT", QV),
    "C3A": Method("C3A", {"block_size": 8, **QV}),
    "Cartridges": Method("CARTRIDGE", PROMPT),
    "CPT": Method("CPT", _cpt, refused={"fsdp1": FSDP2}),
    "DEFT": Method("DEFT", {"r": 4, **QV}),
    "DeLoRA": Method("DELORA", {"r": 4, **QV}),
    "FourierFT": Method("FOURIERFT", {"n_frequency": 20, "scaling": 10.0, **QV}),
    "FRoD": Method("FROD", {"sparse_rate": 0.1, "progressbar": False, **QV}),
    "GLoRA": Method("GLORA", {"r": 4, **QV}),
    "GraLoRA": Method("GRALORA", {"r": 4, "alpha": 4, **QV}),
    "HiRA": Method("HIRA", {"r": 4, **QV}),
    "HRA": Method("HRA", {"r": 4, **QV}),
    "IA3": Method("IA3", {"task_type": "CAUSAL_LM"}),
    "Lily": Method("LILY", {"r": 4, **QV}),
    "LayerNorm tuning": Method("LN_TUNING", {"task_type": "CAUSAL_LM"}),
    "LoHa": Method("LOHA", {"r": 4, **QV}),
    "LoKr": Method("LOKR", {"r": 2, **QV}),
    "MiSS": Method("MISS", {"r": 4, **QV}),
    "Multitask prompt tuning": Method(
        "MULTITASK_PROMPT_TUNING", {"num_tasks": 2, **PROMPT}, task_ids
    ),
    "OFT": Method("OFT", {"oft_block_size": 8, **QV}),
    "Constrained OFT": Method("OFT", {"oft_block_size": 8, "coft": True, "eps": 0.3, **QV}),
    "OSF": Method("OSF", QV, refused={"fsdp1": FSDP2}),
    "PaCA": Method("PACA", {"r": 4, **QV}),
    "PEANuT": Method("PEANUT", {"r": 4, **QV}),
    "Poly": Method("POLY", {"task_type": "CAUSAL_LM", "r": 2, "n_tasks": 2, **QV}, task_ids),
    "Prefix tuning": Method("PREFIX_TUNING", PROMPT),
    "Prompt tuning": Method("PROMPT_TUNING", PROMPT),
    "PSOFT": Method("PSOFT", {"r": 4, "psoft_alpha": 4, **QV}),
    "P-tuning": Method("P_TUNING", {"encoder_hidden_size": 8, **PROMPT}),
    "PVeRA": Method("PVERA", {"r": 4, **QV}),
    "RandLoRA": Method("RANDLORA", {"r": 4, "randlora_alpha": 8, **QV}),
    "RoAd": Method("ROAD", {"group_size": 8, **QV}),
    "ShadowPEFT": Method("SHADOW", {"task_type": "CAUSAL_LM", "r": 4}),
    "SHiRA": Method("SHIRA", {"r": 2, **QV}),
    "Super-tuning": Method("SUPERTUNING", {"sparsity": 0.8, **QV}),
    "TinyLoRA": Method("TINYLORA", {"u": 4, **QV}),
    "Trainable tokens": Method(
        "TRAINABLE_TOKENS", {"token_indices": [*range(3, 40)], "target_modules": ["embed_tokens"]}
    ),
    "UniLoRA": Method("UNILORA", {"theta_d_length": 64, **QV}),
    "VB-LoRA": Method("VBLORA", {"num_vectors": 6, "vector_length": 8, **QV}),
    "VeRA": Method("VERA", {"r": 4, **QV}),
    "WaveFT": Method("WAVEFT", {"n_frequency": 20, "scaling": 2.0, **QV}),
    "X-LoRA": Method("XLORA", _experts),
}
