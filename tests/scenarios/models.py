"""Tiny models with real architectures, and a batch for each."""

import abc
import contextlib
import importlib

import peft
import torch
import transformers as hf
from torch import nn

VOCAB, WIDTH = 67, 32  # a vocabulary that no number of ranks divides
LLAMA_LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}

# Imported here, once, so that forked ranks find them loaded.
for _name in (
    "bitsandbytes",  # where it would start CUDA, `before_fork` hides it
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.tensor",
    *(f"transformers.models.{name}.modeling_{name}" for name in ("llama", "t5", "bert", "llava")),
):
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)


def adapt(model, config, dtype=None, name="default"):
    """Add a PEFT adapter with no zeros in it, so that every part of it gets a gradient."""
    model = peft.get_peft_model(model.to(dtype), config, adapter_name=name)
    for key, param in model.named_parameters():
        if dtype and "lora_" in key:
            param.data = param.data.float()  # as newer PEFT does by itself
    return shake(model)


def shake(model):
    with torch.no_grad():
        for param in model.parameters():
            if param.requires_grad and not param.any():
                param.normal_(std=0.1)
    return model


def lora_config(targets=("q_proj", "v_proj"), **options):
    return peft.LoraConfig(r=3, lora_alpha=6, target_modules=list(targets), **options)


def lora(model, targets=("q_proj", "v_proj"), dtype=None, **options):
    return adapt(model, lora_config(targets, **options), dtype)


def llama_config(tied=False, **options):
    sizes = {**SIZES, "num_key_value_heads": 2, "initializer_range": 0.1, **options}
    return hf.LlamaConfig(tie_word_embeddings=tied, eos_token_id=None, pad_token_id=0, **sizes)


def llama(tied=False, **options):
    return hf.LlamaForCausalLM(llama_config(tied, **options))


def mixtral():
    config = hf.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=4)
    return hf.MixtralForCausalLM(config)


def gpt2():
    drops = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    sizes = {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=VOCAB, **sizes, **drops))


def t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    config = hf.T5Config(vocab_size=VOCAB, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def bert(cls="BertForSequenceClassification"):
    drops = dict.fromkeys(["hidden_dropout_prob", "attention_probs_dropout_prob"], 0.0)
    return getattr(hf, cls)(hf.BertConfig(**SIZES, **drops))


def pix2struct():
    shared = {"hidden_size": WIDTH, "d_kv": 8, "d_ff": 48, "dropout_rate": 0.0}
    text = {"vocab_size": VOCAB, "num_layers": 2, "num_heads": 4, **shared}
    vision = {"patch_embed_hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = hf.Pix2StructConfig(
        text_config=text, vision_config={**vision, **shared, "seq_len": 16}, initializer_range=0.1
    )
    return hf.Pix2StructForConditionalGeneration(config)


def _bart_sizes(side):
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 48}
    return {f"{side}_{key}": value for key, value in sizes.items()}


def donut():
    sizes = {"image_size": 16, "patch_size": 2, "embed_dim": 16, "window_size": 2}
    swin = hf.DonutSwinConfig(depths=[1, 1], num_heads=[2, 2], drop_path_rate=0.0, **sizes)
    bart = hf.MBartConfig(vocab_size=VOCAB, d_model=WIDTH, dropout=0.0, **_bart_sizes("decoder"))
    config = hf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(swin, bart)
    config.decoder_start_token_id, config.pad_token_id = 0, 1
    return hf.VisionEncoderDecoderModel(config)


def bart_with_layerdrop():
    sizes = {**_bart_sizes("encoder"), **_bart_sizes("decoder"), "encoder_layerdrop": 0.5}
    config = hf.BartConfig(vocab_size=VOCAB, d_model=WIDTH, dropout=0.0, **sizes)
    return hf.BartForConditionalGeneration(config)


def wav2vec2_with_layerdrop():
    drops = ["hidden", "activation", "attention", "final"]
    convolutions = {"conv_dim": [8], "conv_stride": [4], "conv_kernel": [4]}
    config = hf.Wav2Vec2Config(
        **SIZES,
        **convolutions,
        **{f"{name}_dropout": 0.0 for name in drops},
        num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2,
        mask_time_prob=0.0,
        layerdrop=0.5,
    )
    return hf.Wav2Vec2ForSequenceClassification(config)


def _vision_sizes():
    sizes = {key: value for key, value in SIZES.items() if key != "vocab_size"}
    return {**sizes, "num_hidden_layers": 2, "image_size": 8, "patch_size": 4}


def llava():
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**_vision_sizes()),
        text_config=llama_config(),
        image_token_index=VOCAB - 1,
        image_seq_length=4,
        vision_feature_layer=-1,
    )
    return hf.LlavaForConditionalGeneration(config)


def clip():
    config = hf.CLIPConfig(text_config=SIZES, vision_config=_vision_sizes(), projection_dim=8)
    return hf.CLIPModel(config)


def quantized(model, storage=torch.uint8):
    """Real bitsandbytes 4-bit layers in every block."""
    import bitsandbytes as bnb
    from harness import device

    for block in model.model.layers:
        for parent in (block.self_attn, block.mlp):
            for name, layer in list(parent.named_children()):
                if isinstance(layer, nn.Linear):
                    small = bnb.nn.Linear4bit(
                        *layer.weight.shape[::-1], False, torch.float32, True, "nf4", storage
                    )
                    small.load_state_dict(layer.state_dict())
                    setattr(parent, name, small.to(device()))
    model.is_loaded_in_4bit = True
    return model


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x, expert=None):
        return x + self.down(self.up(self.norm(x)).tanh())


class AbcFirstModule(abc.ABC, nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Block()

    def forward(self, x, expert=None):
        return self.inner(x)


class ExpertBlock(nn.Module):
    """The batch names the one expert that runs."""

    def __init__(self):
        super().__init__()
        self.shared = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, expert):
        return x + self.experts[expert](self.shared(x).tanh())


class Plain(nn.Module):
    """A language model with no config and no hints."""

    def __init__(self, block=Block, depth=3):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.ModuleList(block() for _ in range(depth))
        self.head = nn.Linear(WIDTH, VOCAB)

    def hidden(self, input_ids, experts=None):
        x = self.embed(input_ids)
        for index, block in enumerate(self.blocks):
            x = block(x, experts and experts[index])
        return x

    def logits(self, x):
        return self.head(x)

    def forward(self, input_ids, labels, experts=None):
        logits = self.logits(self.hidden(input_ids, experts))
        return nn.functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    @torch.no_grad()
    def generate(self, input_ids, max_new_tokens, **ignored):
        for _ in range(max_new_tokens):
            following = self.logits(self.hidden(input_ids))[:, -1:].argmax(-1)
            input_ids = torch.cat([input_ids, following], 1)
        return input_ids


class FusedLoss(Plain):
    """Reads its embedding and head without calling them."""

    def hidden(self, input_ids, experts=None):
        return super().hidden(input_ids) + self.padding

    def logits(self, x):
        return x @ self.head.weight.t() + self.head.bias

    def forward(self, input_ids, labels):
        self.padding = self.embed.weight[0].clone()
        return super().forward(input_ids, labels)


class Opaque:
    def __init__(self, loss):
        self.loss = loss


class HidesItsLoss(Plain):
    def forward(self, input_ids, labels):
        return Opaque(super().forward(input_ids, labels))


class PlainWithTower(Plain):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(Block(), Block())

    def forward(self, input_ids, labels, image=None):
        x = self.embed(input_ids)
        x = x if image is None else x + self.tower(image)
        for block in self.blocks:
            x = block(x)
        return nn.functional.cross_entropy(self.head(x).flatten(0, 1), labels.flatten())


class HandLora(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base = base.requires_grad_(False)
        self.a = nn.Parameter(torch.randn(base.in_features, 2) / 4)
        self.b = nn.Parameter(torch.randn(2, base.out_features) / 4)

    def forward(self, x):
        return self.base(x) + x @ self.a @ self.b


def hand_written_lora():
    model = Plain().requires_grad_(False)
    for block in model.blocks:
        block.up = HandLora(block.up)
    return model


class Policy(nn.Module):
    """trlx's shape: a language model, a value head, and a second way in."""

    def __init__(self, base):
        super().__init__()
        self.base_model = base
        self.v_head = nn.Sequential(nn.Linear(WIDTH, 8), nn.Tanh(), nn.Linear(8, 1))

    def forward(self, input_ids, labels):
        out = self.base_model(input_ids=input_ids, labels=labels, output_hidden_states=True)
        return out.loss + self.v_head(out.hidden_states[-1].float()).square().mean()

    def forward_hydra(self, input_ids):
        with self.base_model.disable_adapter():
            return self.base_model(input_ids=input_ids).logits

    def generate(self, *args, **kwargs):
        return self.base_model.generate(*args, **kwargs)


def text(generator, step, rank):
    ids = torch.randint(3, VOCAB - 1, (2, 6), generator=generator)
    return {"input_ids": ids, "labels": ids}


def classes(generator, step, rank):
    return {**text(generator, step, rank), "labels": torch.randint(2, (2,), generator=generator)}


def patches(generator, step, rank):
    flat = torch.randn(2, 4, 14, generator=generator)
    flat[..., :2] = torch.randint(1, 4, (2, 4, 2), generator=generator)
    return {"flattened_patches": flat, "labels": text(generator, step, rank)["labels"]}


def page(generator, step, rank):
    pixels = torch.randn(2, 3, 16, 16, generator=generator)
    return {"pixel_values": pixels, "labels": text(generator, step, rank)["labels"]}


def captions(generator, step, rank):
    pixels = torch.randn(2, 3, 8, 8, generator=generator)
    ids = text(generator, step, rank)["input_ids"]
    return {"input_ids": ids, "pixel_values": pixels, "return_loss": True}


def image_on_one_rank(generator, step, rank):
    """In the last step no rank has one."""
    batch = text(generator, step, rank)
    if rank == step:
        batch["input_ids"][:, :4] = VOCAB - 1
        batch["pixel_values"] = torch.randn(2, 3, 8, 8, generator=generator)
    return batch


def features_on_one_rank(generator, step, rank):
    image = torch.randn(2, 1, WIDTH, generator=generator) if rank == step else None
    return {**text(generator, step, rank), "image": image}


def own_expert(generator, step, rank):
    """No rank ever uses the last expert."""
    return {**text(generator, step, rank), "experts": [(rank + step) % 3] * 3}


def own_first_adapter(generator, step, rank):
    """Only expert 0 has an adapter, and each rank first meets it in another block."""
    return {**text(generator, step, rank), "experts": [int(i < 2 * rank) for i in range(3)]}


def own_layerdrop(generator, step, rank):
    torch.manual_seed(10 * step + rank)
    return text(generator, step, rank)


def sound(generator, step, rank):
    labels = classes(generator, step, rank)["labels"]
    torch.manual_seed(10 * step + rank)  # for LayerDrop
    return {"input_values": torch.randn(2, 32, generator=generator), "labels": labels}


class WithUnusedBlock(Plain):
    def hidden(self, input_ids, experts=None):
        x = self.blocks[0](self.embed(input_ids))
        self.blocks[1](x)  # its output does not reach the loss
        return self.blocks[2](x)


def one_prompt(generator, step, rank):
    return {key: value[:1] for key, value in text(generator, step, rank).items()}


class GeneratesInForward(Plain):
    def forward(self, input_ids, labels, tokens):
        x = self.blocks[0](self.embed(input_ids))
        self.generate(input_ids, tokens)
        return self.head(self.blocks[2](self.blocks[1](x))).square().mean()


def own_length(generator, step, rank):
    return {**text(generator, step, rank), "tokens": rank * step}
