"""Finds the rule for an ATen operator.

A rule takes the operator's positional arguments, with their defaults filled in, and its keyword arguments but for
those that say where and how to store the result. One with a keyword ``traced`` gets the type that export found for
the result. The walker converts the result to that type, and an in-place operator uses its functional form's rule.
"""

from collections.abc import Callable
from typing import Any

import torch

from tapegraph.aten import rules_creation, rules_elementwise, rules_layers, rules_reductions, rules_shapes

# A key is one or more names of overloads, in which ``.default`` is left out.
RULES: dict[str, Callable[..., Any]] = {
    name: rule
    for module in (rules_creation, rules_elementwise, rules_layers, rules_reductions, rules_shapes)
    for names, rule in module.RULES.items()
    for name in names.split()
}
# Assertions, and sizes, which are taken from their symbolic values.
CHECKS = {
    f"aten.{name}"
    for name in (
        *("_assert_async", "_assert_scalar", "_assert_tensor_metadata"),
        *("sym_constrain_range", "sym_constrain_range_for_size"),
        *("sym_numel", "sym_size", "sym_storage_offset", "sym_stride"),
    )
}


def name_of(target: torch._ops.OpOverload) -> str:
    return str(target).removeprefix("aten.").removesuffix(".default")


def writes_first_argument(target: torch._ops.OpOverload) -> bool:
    """``unsqueeze_`` and its like change only a tensor's shape, and the graph treats them as views."""
    return any(each.is_write for each in target._schema.arguments[:1]) and torch.Tag.inplace_view not in target.tags


def named_arguments(node: torch.fx.Node) -> dict[str, Any]:
    """Those that the node gives."""
    names = (each.name for each in node.target._schema.arguments)
    return dict(zip(names, node.args, strict=False), **node.kwargs)


def functional_form(target: torch._ops.OpOverload) -> torch._ops.OpOverload:
    """``add.Tensor`` for ``add_.Tensor``, and the operator itself if it has no other form."""
    name = target.overloadpacket.__name__
    if name_of(target) in RULES or not name.endswith("_"):
        return target
    plain = "__" + name[3:] if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(torch.ops.aten, plain, None) if target.namespace == "aten" else None
    forms = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((form for form in forms if _parameters(form) == _parameters(target)), target)


def _parameters(target: torch._ops.OpOverload) -> list[tuple[str, str]]:
    return [(each.name, str(each.type)) for each in target._schema.arguments]


def rule_for(target: torch._ops.OpOverload) -> Callable[..., Any] | None:
    return RULES.get(name_of(functional_form(target)))
