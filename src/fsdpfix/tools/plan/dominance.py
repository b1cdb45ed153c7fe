"""Noticing that one unit holds so much of a model that sharding saves little."""

from collections import Counter

from torch import nn

from ...compat import modules
from ...errors import size
from ...planning import Plan
from ...planning.config import CLASSES, WrapConfig
from .costs import Costs

# A unit dominates if it has this share of the model, this many times the next unit's size, and at
# least this many bytes.
_SHARE, _TIMES_THE_NEXT, _LEAST_BYTES = 1 / 3, 1.5, 256 * 2**20


def notes(model: nn.Module, plan: Plan, costs: Costs, wrap: WrapConfig) -> list[str]:
    """A warning if the root or one block is too large, as a list of at most one note."""
    named = dict(modules.named_parameters(model))
    # No plan can divide an embedding table, and the adapters are in the root on purpose.
    left_out = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding)}
    left_out |= {id(named[name]) for name in plan.adapters}
    owned = {
        unit.name: [named[name] for name in unit.parameters if id(named[name]) not in left_out]
        for unit in plan.units
        if unit.kind in ("root", "block")
    }
    sizes = Counter({name: costs.job.unsharded_bytes(params) for name, params in owned.items()})
    (name, most), *others = sizes.most_common(2)
    unit = next(each for each in plan.units if each.name == name)
    model_bytes = costs.job.unsharded_bytes(named.values())
    limit = max(_LEAST_BYTES, _SHARE * model_bytes, *(_TIMES_THE_NEXT * each for _, each in others))
    if most < limit or costs.is_resident(name):
        return []
    share = unit.numel / sum(each.numel for each in plan.units)
    held = costs.job.unsharded_bytes(named[each] for each in unit.parameters)
    remedy = _remedy(model.get_submodule(name), owned[name], most, costs, wrap)
    return [
        f"{name or 'The root'} holds {share:.0%} of the parameters, and every rank unshards its "
        f"{size(held)} at once. {remedy}"
    ]


def _remedy(
    unit: nn.Module, params: list[nn.Parameter], total: int, costs: Costs, wrap: WrapConfig
) -> str:
    """Advice on splitting the unit, which names the class of submodule that holds most of it."""
    if wrap.disable:
        return "The wrap config sets `disable`. Turn that off."
    owned = set(map(id, params))
    classes = Counter[str]()
    for module in unit.modules():
        held = costs.job.unsharded_bytes(p for p in module.parameters() if id(p) in owned)
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential)
        if 0 < held <= total / 2 and any(module.children()) and not is_container:
            classes[type(module).__name__] += 0 if hasattr(module, "base_layer") else held
    example = "".join(f", such as {name}," for name, held in classes.most_common(1) if held)
    return (
        f"If every rank runs its submodules, name their classes{example} with those of the other "
        f"blocks under {CLASSES} in --config, or give min_num_params there."
    )
