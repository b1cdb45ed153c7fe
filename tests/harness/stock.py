"""What people do without fsdpfix, to show each fault."""

from fsdpfix.compat import fsdp2


def _blocks(model):
    names = {n for m in model.modules() for n in getattr(m, "_no_split_modules", None) or ()}
    return [m for m in model.modules() if type(m).__name__ in names | {"Block", "ExpertBlock"}]


def per_block(model, fsdp_kwargs=None, **ignored):
    """A unit for each block, then the root: verl, accelerate and torchtune."""
    for module in (*_blocks(model), model):
        fsdp2.api().fully_shard(module, **(fsdp_kwargs or {}))
    return model


def per_matrix(model, fsdp_kwargs=None, **ignored):
    """The workaround from the bug threads: a unit for each trainable leaf as well."""
    for module in list(model.modules()):
        weight = getattr(module, "weight", None)
        if not list(module.children()) and weight is not None and weight.requires_grad:
            fsdp2.api().fully_shard(module, **(fsdp_kwargs or {}))
    return per_block(model, fsdp_kwargs)
