"""Run `fsdpfix check` on many transformers architectures, and print a Markdown table.

python benchmarks/architectures.py [model_type ...] [-- flags of `fsdpfix check`]

Each starts from transformers' default config for its type, so nothing is downloaded.
"""

import gc
import os
import sys
import tempfile
import warnings

os.environ.update(HF_HUB_OFFLINE="1", OMP_NUM_THREADS="1", USE_HUB_KERNELS="0")

import transformers as hf

from fsdpfix import FsdpFixError
from fsdpfix.cli import check, options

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


def row(kind, flags):
    with tempfile.TemporaryDirectory() as folder:
        hf.AutoConfig.for_model(kind, **SETTINGS.get(kind, {})).save_pretrained(folder)
        try:
            report, facts = check.examine(options.parser().parse_args(["check", folder, *flags]))
        except FsdpFixError as error:
            return False, ["", "", "", "", f"not run: {' '.join(str(error).split())[:400]}"]
    gap = f"{report.worst.share:.1g}" if report.worst else ""
    if report.traceback:
        print(report.traceback, file=sys.stderr)
    kinds = " / ".join(facts["batches"]) + "".join(f" (no {k})" for k in facts["inputs_not_tried"])
    cells = [facts["architecture"], facts["blocks"], kinds, gap]
    return report.ok, [*cells, "pass" if report else str(report)]


def main(argv):
    at = argv.index("--") if "--" in argv else len(argv)
    family_of = {kind: family for family, kinds in FAMILIES.items() for kind in kinds.split()}
    kinds = argv[:at] or [kind for kind in family_of if kind in hf.CONFIG_MAPPING]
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
