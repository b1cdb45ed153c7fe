"""What people do without fsdpfix, to show each fault."""

from fsdpfix.compat import fsdp2

_PLAIN = {"Block", "ExpertBlock", "AbcFirstModule"}


def _blocks(model):
    names = {n for m in model.modules() for n in getattr(m, "_no_split_modules", None) or ()}
    return [m for m in model.modules() if type(m).__name__ in names | _PLAIN]


def per_block(model, fsdp_kwargs=None, **ignored):
    """A unit for each block, then the root: verl, accelerate and torchtune."""
    for module in (*_blocks(model), model):
        fsdp2.api().fully_shard(module, **(fsdp_kwargs or {}))
    return model


def per_block_and_ends(model, fsdp_kwargs=None, **ignored):
    """As `per_block`, with a unit for an untied embedding and head too. verl does this."""
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    for module in ends if ends[0].weight is not ends[1].weight else ():
        fsdp2.api().fully_shard(module, **(fsdp_kwargs or {}))
    return per_block(model, fsdp_kwargs)


def per_matrix(model, fsdp_kwargs=None, **ignored):
    """The workaround from the bug threads: a unit for each trainable leaf as well."""
    for module in list(model.modules()):
        weight = getattr(module, "weight", None)
        if not list(module.children()) and weight is not None and weight.requires_grad:
            fsdp2.api().fully_shard(module, **(fsdp_kwargs or {}))
    return per_block(model, fsdp_kwargs)
