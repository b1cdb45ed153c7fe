"""Run `fsdpfix check` on many architectures, and print a Markdown table.

python benchmarks/architectures.py [type or family ...] [-- flags of `fsdpfix check`]

Each starts from its library's default config and the settings below, so nothing is downloaded.
"""

import gc
import json
import os
import sys
import tempfile
import warnings
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", USE_HUB_KERNELS="0")

import transformers as hf

from fsdpfix import FsdpFixError
from fsdpfix.tools import parser
from fsdpfix.tools.check import command

FAMILIES = {
    "decoder": "llama mistral qwen2 qwen3 gemma2 gemma3_text phi phi3 gpt2 gpt_neo gpt_neox gptj "
    "gpt_bigcode opt bloom falcon mpt olmo2 cohere starcoder2",
    "encoder": "bert roberta albert distilbert electra deberta-v2 modernbert longformer xlm",
    "encoder-decoder": "t5 mt5 bart pegasus marian m2m_100 t5gemma",
    "mixture of experts": "mixtral qwen2_moe qwen3_moe deepseek_v3 gpt_oss olmoe granitemoe "
    "llama4_text switch_transformers nllb-moe",
    "state-space and hybrid": "mamba mamba2 falcon_mamba jamba bamba zamba2 falcon_h1 nemotron_h "
    "qwen3_next lfm2 recurrent_gemma rwkv",
    "vision": "vit deit beit dinov2 swin convnext segformer resnet",
    "audio": "whisper wav2vec2 hubert wavlm audio-spectrogram-transformer speech_to_text moonshine",
    "multimodal": "clip siglip blip blip-2 git pix2struct llava llava_next paligemma gemma3 "
    "idefics3 mllama mistral3 internvl qwen2_vl qwen2_5_vl qwen3_vl qwen3_vl_moe qwen3_5 "
    "qwen2_audio voxtral",
}
QWEN_TEXT = {
    "hidden_size": 3584,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "rope_scaling": {"rope_type": "default", "mrope_section": [16, 24, 24]},
}
# Where the default config is not that of a working model, or lacks what the family is about.
SETTINGS = {
    "bamba": {"attn_layer_indices": [9, 18, 27]},
    "lfm2": {"full_attn_idxs": [2, 5, 8]},
    "qwen2_vl": {"text_config": QWEN_TEXT},
    "qwen2_5_vl": {"text_config": QWEN_TEXT},
    "qwen3_vl": {"vision_config": {"out_hidden_size": 4096}},
    "qwen3_vl_moe": {"vision_config": {"out_hidden_size": 2048}},
    "qwen3_5": {"vision_config": {"out_hidden_size": 4096}},
    "blip-2": {"image_token_index": 50265},
    "voxtral": {"audio_token_id": 24},
    "t5": {"decoder_start_token_id": 0},
}
SDXL = {
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SD2 = {
    "attention_head_dim": [5, 10, 20, 20],
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
}
SD35 = {
    "num_layers": 24,
    "num_attention_heads": 24,
    "caption_projection_dim": 1536,
    "pos_embed_max_size": 384,
    "qk_norm": "rms_norm",
    "dual_attention_layers": list(range(13)),
}
VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
WAN_I2V = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
# diffusers has no model types. These names are this table's own.
DIFFUSERS = {
    "ddpm": ("UNet2DModel", {}),
    "sd-1.5": ("UNet2DConditionModel", {"cross_attention_dim": 768}),
    "sd-2": ("UNet2DConditionModel", SD2),
    "sdxl": ("UNet2DConditionModel", SDXL),
    "controlnet": ("ControlNetModel", {"cross_attention_dim": 768}),
    "svd": ("UNetSpatioTemporalConditionModel", {}),
    "dit": ("DiTTransformer2DModel", {}),
    "pixart": ("PixArtTransformer2DModel", {"caption_channels": 4096}),
    "sd-3": ("SD3Transformer2DModel", {}),
    "sd-3.5": ("SD3Transformer2DModel", SD35),
    "flux-schnell": ("FluxTransformer2DModel", {}),
    "flux-dev": ("FluxTransformer2DModel", {"guidance_embeds": True}),
    "flux-2": ("Flux2Transformer2DModel", {}),
    "chroma": ("ChromaTransformer2DModel", {}),
    "qwen-image": ("QwenImageTransformer2DModel", {}),
    "z-image": ("ZImageTransformer2DModel", {}),
    "sana": ("SanaTransformer2DModel", {}),
    "lumina-2": ("Lumina2Transformer2DModel", {}),
    "auraflow": ("AuraFlowTransformer2DModel", {}),
    "cogview-4": ("CogView4Transformer2DModel", {}),
    "wan": ("WanTransformer3DModel", {}),
    "wan-i2v": ("WanTransformer3DModel", WAN_I2V),
    "cogvideox": ("CogVideoXTransformer3DModel", {}),
    "hunyuan-video": ("HunyuanVideoTransformer3DModel", {}),
    "ltx": ("LTXVideoTransformer3DModel", {}),
    "ltx-2": ("LTX2VideoTransformer3DModel", {}),
    "mochi": ("MochiTransformer3DModel", {}),
    "stable-audio": ("StableAudioDiTModel", {}),
    "vae": ("AutoencoderKL", VAE),
}
FAMILIES["diffusers"] = " ".join(DIFFUSERS)


def row(kind, flags):
    with tempfile.TemporaryDirectory() as folder:
        if kind in hf.CONFIG_MAPPING:
            hf.AutoConfig.for_model(kind, **SETTINGS.get(kind, {})).save_pretrained(folder)
        else:
            name, settings = DIFFUSERS.get(kind, (kind, {}))  # or any class of diffusers
            Path(folder, "config.json").write_text(json.dumps({"_class_name": name, **settings}))
        try:
            report, facts = command.examine(parser.parser().parse_args(["check", folder, *flags]))
        except FsdpFixError as error:
            return False, ["", "", "", "", f"not run: {' '.join(str(error).split())[:400]}"]
    gap = f"{report.worst.share:.1g}" if report.worst else ""
    if report.traceback:
        print(report.traceback, file=sys.stderr)
    kinds = " / ".join(facts["batches"]) + "".join(f" (no {k})" for k in facts["inputs_not_tried"])
    kinds += " (some layers idle)" * any("No made-up" in note for note in facts["notes"])
    cells = [facts["architecture"], facts["blocks"], kinds, gap]
    return report.ok, [*cells, "pass" if report else str(report)]


def main(argv):
    at = argv.index("--") if "--" in argv else len(argv)
    family_of = {kind: family for family, kinds in FAMILIES.items() for kind in kinds.split()}
    kinds = [kind for each in argv[:at] for kind in FAMILIES.get(each, each).split()]
    kinds = kinds or [kind for kind in family_of if kind in hf.CONFIG_MAPPING or kind in DIFFUSERS]
    warnings.simplefilter("ignore")
    hf.logging.set_verbosity_error()
    print("| Family | Type | Class | Blocks | Batches | Worst gap | Result |")
    print("|---|---|---|--:|---|--:|---|")
    passed = 0
    for kind in kinds:
        gc.freeze()  # or each forked rank walks, and so copies, all that was imported
        ok, cells = row(kind, argv[at + 1 :])
        passed += ok
        print("|", " | ".join(map(str, [family_of.get(kind, ""), kind, *cells])), "|", flush=True)
    print(f"\n{passed} of {len(kinds)} pass.")
    return passed < len(kinds)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
