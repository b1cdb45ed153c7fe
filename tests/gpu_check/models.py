"""Llamas with random weights, built from configs so that nothing is downloaded."""

import peft
import torch
import transformers as hf

BLOCKS, VOCAB = 3, 67  # two ranks do not divide the vocabulary


def llama(width=64, blocks=BLOCKS, vocab=VOCAB, tied=False, attention="eager"):
    """Eager attention, because the backward of CUDA's fused kernels differs from run to run."""
    torch.manual_seed(0)
    config = hf.LlamaConfig(
        vocab_size=vocab,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=blocks,
        num_attention_heads=max(2, width // 64),
        initializer_range=width**-0.5,
        tie_word_embeddings=tied,
        use_cache=False,
        attn_implementation=attention,
    )
    return hf.LlamaForCausalLM(config)


def lora_config():
    # Random in place of zeros, so that both matrices get a gradient from the first step.
    return peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)


def lora(base=None):
    return peft.get_peft_model(llama() if base is None else base, lora_config())


def trainable(model):
    return [param for param in model.parameters() if param.requires_grad]


def batch(device, step, rank, shape=(2, 16)):
    ids = torch.randint(VOCAB, shape, generator=torch.Generator().manual_seed(1000 * step + rank))
    return dict.fromkeys(["input_ids", "labels"], ids.to(device.where))
