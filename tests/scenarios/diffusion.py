"""Tiny diffusers pipelines with random weights. diffusers is imported only when one is built."""

from collections.abc import Callable
from dataclasses import dataclass

import peft
import torch
import transformers as hf
from torch import nn

WIDTH = 16
ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
SDXL = {
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
}


def clip(cls=None):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 24, "projection_dim": WIDTH}
    tokens = {"vocab_size": 20, "bos_token_id": 0, "eos_token_id": 2}
    config = hf.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens)
    return (cls or hf.CLIPTextModel)(config)


def unet(**options):
    from diffusers import UNet2DConditionModel

    settings = {
        "block_out_channels": (8, 16),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2),
        "layers_per_block": 1,
        "norm_num_groups": 4,
        "attention_head_dim": 2,
        "cross_attention_dim": WIDTH,
        "sample_size": 8,
    }
    return UNet2DConditionModel(**settings | options)


def _vae(channels=4):
    from diffusers import AutoencoderKL

    return AutoencoderKL(block_out_channels=(4,), norm_num_groups=2, latent_channels=channels)


def _sd():
    import diffusers as d

    scheduler = d.DDIMScheduler(steps_offset=1, clip_sample=False)
    return d.StableDiffusionPipeline(
        _vae(), clip(), None, unet(), scheduler, None, None, requires_safety_checker=False
    )


def _sdxl():
    import diffusers as d

    added = {"addition_time_embed_dim": 4, "projection_class_embeddings_input_dim": 24 + WIDTH}
    encoders = clip(), clip(hf.CLIPTextModelWithProjection)
    denoiser = unet(addition_embed_type="text_time", **added)
    return d.StableDiffusionXLPipeline(_vae(), *encoders, None, None, denoiser, d.DDIMScheduler())


def _flux():
    import diffusers as d

    denoiser = d.FluxTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(2, 2, 4),
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    return d.FluxPipeline(scheduler, _vae(1), clip(), None, None, None, denoiser)


def _wan():
    import diffusers as d

    denoiser = d.WanTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=12,
        in_channels=4,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=8,
        ffn_dim=16,
        num_layers=2,
        rope_max_seq_len=16,
    )
    scheduler = d.FlowMatchEulerDiscreteScheduler()
    return d.WanPipeline(None, None, None, scheduler, transformer=denoiser)


@dataclass(frozen=True)
class Family:
    build: Callable
    denoiser: str
    options: dict
    pools: bool = False


FAMILIES = {
    "sd": Family(_sd, "unet", {"height": 8, "width": 8}),
    "sdxl": Family(_sdxl, "unet", {"height": 8, "width": 8}, pools=True),
    "flux": Family(_flux, "transformer", {"height": 8, "width": 8}, pools=True),
    "wan": Family(_wan, "transformer", {"height": 32, "width": 32, "num_frames": 5}),
}


def pipeline(family):
    torch.manual_seed(0)
    pipe = FAMILIES[family].build()
    pipe.set_progress_bar_config(disable=True)
    for model in pipe.components.values():
        if isinstance(model, nn.Module):
            model.eval().requires_grad_(False)
    return pipe


def lora(**options):
    return peft.LoraConfig(**{"r": 2, "lora_alpha": 7, "target_modules": ATTENTION} | options)


def adapt(model, config, inject=True, seed=1):
    """As if it had been trained."""
    torch.manual_seed(seed)
    if inject:
        model.add_adapter(config)
    else:
        model = peft.get_peft_model(model, config)
    with torch.no_grad():
        for param in (param for param in model.parameters() if param.requires_grad):
            param.add_(0.05 * torch.randn_like(param))
    return model.eval()


@torch.no_grad()
def picture(pipe, family):
    """The latents after two steps. Every text encoder has a say in them."""
    generator = torch.Generator().manual_seed(0)
    text, ids = torch.randn(1, 5, WIDTH, generator=generator), torch.tensor([[0, 5, 9, 7, 2]])
    where = pipe.components[FAMILIES[family].denoiser].device
    text = text.to(where)
    for name in "text_encoder", "text_encoder_2":
        if (encoder := getattr(pipe, name, None)) is not None:
            text = text + encoder(ids.to(where)).last_hidden_state
    pooled = {"pooled_prompt_embeds": text.mean(1)} if FAMILIES[family].pools else {}
    return pipe(
        prompt_embeds=text,
        guidance_scale=1.0,
        num_inference_steps=2,
        generator=generator,
        output_type="latent",
        **pooled,
        **FAMILIES[family].options,
    )[0].cpu()
