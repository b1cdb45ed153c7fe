"""The forms that an argument of a diffusers model's `forward` may take, by its name."""

import re
from dataclasses import dataclass
from typing import Any

import torch

ROWS, TOKENS, SIDE = 2, 8, 16
WIDTH = -1  # in a shape, a placeholder for the input width of the layer that reads the tensor
_GRID = 8  # latents that are passed as a sequence stand for one square frame with this side
_PATCHES = _GRID**2


@dataclass(frozen=True)
class Form:
    """A tensor to draw."""

    shape: tuple[int, ...]
    fill: str = "noise"  # or "times", "positions", "integers" or "mask"
    is_list: bool = False  # pass a list of the rows, and not one tensor

    def draw(self, width: int, dtype: torch.dtype, generator: torch.Generator) -> Any:
        shape = [width if size == WIDTH else size for size in self.shape]
        if self.fill == "noise":
            value = torch.randn(shape, generator=generator).to(dtype)
        elif self.fill == "mask":
            value = torch.ones(shape, dtype=torch.bool)
        else:
            value = torch.randint(2 if self.fill == "integers" else 4, shape, generator=generator)
        if self.fill == "times":  # exact in 16 bits, also in a model that multiplies by 1,000
            value = 0.5**value
        value = value.float() if self.fill == "positions" else value
        return list(value) if self.is_list else value


def _forms(fill: str, *shapes: tuple[int, ...]) -> list[Form]:
    return [Form((ROWS, *shape), fill) for shape in shapes]


def _ids(count: int) -> list[Form]:
    shapes = [(*rows, count, axes) for rows in ((), (ROWS,)) for axes in (3, 4, 2)]
    return [Form(shape, "positions") for shape in shapes]


_VIDEOS = _forms("noise", (WIDTH, 2, SIDE, SIDE), (2, WIDTH, SIDE, SIDE), (2, SIDE, SIDE, WIDTH))
_LATENTS = _forms("noise", (WIDTH, SIDE, SIDE), (_PATCHES, WIDTH), (WIDTH, _PATCHES)) + _VIDEOS
_LATENTS += [Form((ROWS, WIDTH, 1, SIDE, SIDE), is_list=each) for each in (False, True)]
# Larger inputs, for models that downsample many times.
_PIXELS = _forms("noise", (WIDTH, 64, 64), (WIDTH, 9, 32, 32), (WIDTH, 2048))
_VECTORS = _forms("noise", (WIDTH,), (1, WIDTH))
_TEXT = _forms("noise", (TOKENS, WIDTH), (512, WIDTH), (1, WIDTH))  # Wan counts on 512 tokens
_TEXT += [Form((ROWS, TOKENS, WIDTH), is_list=True)]
_TEXT += _forms("noise", (TOKENS, 2, WIDTH), (2, TOKENS, WIDTH))  # from two layers of an encoder
_TIMES = [*_forms("times", ()), *_forms("integers", ()), *_forms("times", (1,), (2,), (_PATCHES,))]

# The first pattern that matches a name gives its forms, the likeliest first.
_BY_NAME: dict[str, list[Any]] = {
    r"sample|x": _LATENTS + _PIXELS,
    r"controlnet_cond|hint": [*_forms("noise", (WIDTH, 8 * SIDE, 8 * SIDE)), *_LATENTS],
    r"(\w+_)?(timesteps?|sigma)(_r|_ratio)?|t|guidance|ofs|fps": _TIMES,
    r"img_ids|image_cond_ids": _ids(_PATCHES),
    r"txt_ids": _ids(TOKENS),
    r"position_ids": _ids(TOKENS + _PATCHES),
    r"img_shapes": [[[(1, _GRID, _GRID)]] * ROWS],
    r"txt_seq_lens": [[TOKENS] * ROWS],
    r"text_lens": [torch.full([ROWS], TOKENS)],
    r"text_rope_pos": [torch.arange(TOKENS)],
    r"visual_rope_pos": [[torch.arange(2), torch.arange(_GRID), torch.arange(_GRID)]],
    r"height|width": [_GRID],
    r"num_frames": [1, 2],
    r"audio_num_frames": [_PATCHES],
    r"class_labels|style": [*_forms("integers", ()), *_VECTORS],
    r"(encoder|text)\w*_mask\w*": _forms("mask", (TOKENS,)) + _forms("integers", (TOKENS,)),
    r"padding_mask": [Form((1, 1, SIDE, SIDE))],
    r"attention_mask": _forms("mask", (TOKENS,), (_PATCHES,)),
    r"time_ids": _forms("positions", (6,)),
    r"aspect_ratio": _forms("positions", (1,)),
    r"resolution|(original|target)_size|crop_coords": _forms("positions", (2,)),
    r"added_time_ids|image_meta_size": _forms("positions", (WIDTH,)),
    r"\w*pooled\w*|text_embeds|timestep_cond|proj_embedding": _VECTORS,
    r"\w*encoder_hidden_states\w*|cap_feats|text_bth|clip_text": _TEXT,
    r"(image_embed|global_hidden_state)\w*": _TEXT + _VECTORS,
    r"(?!.*controlnet)\w*(hidden_states|latents)": _LATENTS,
}
# diffusers gives many arguments a default of None, though the model cannot run without them.
USUAL = re.compile(
    r"encoder_hidden_states(_mask|_t5|_llama3)?|text_\w+_mask\w*|pooled_\w+|timesteps?"
    r"|(img|txt)_ids|img_shapes|txt_seq_lens|height|width|(audio_)?num_frames|added_cond_kwargs\.\w+"
)
# The keys that the argument `added_cond_kwargs` may hold.
ADDED = ("text_embeds", "time_ids", "image_embeds", "hint", "resolution", "aspect_ratio")


def forms_of(name: str) -> list[Any]:
    """Each is a `Form`, or a value to pass as it is."""
    key = name.rpartition(".")[2]
    return next((forms for pattern, forms in _BY_NAME.items() if re.fullmatch(pattern, key)), [])
