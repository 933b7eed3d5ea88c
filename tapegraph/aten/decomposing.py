"""Rewrites an operator that has no rule by a definition of it in simpler ones: ours, or else PyTorch's."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.fx.experimental.proxy_tensor import make_fx

from tapegraph.aten.definitions import DEFINITIONS
from tapegraph.aten.table import CHECKS, functional_form, rule_for, writes_first_argument

# Keys of a node's metadata. A decomposition is a graph that takes the node's ``all_input_nodes``.
DECOMPOSITION = "tapegraph_decomposition"
MISSING = "tapegraph_missing"
_DEEPEST = 8


def operator_nodes(module: torch.fx.GraphModule) -> Iterator[torch.fx.Node]:
    """In the blocks under ``no_grad`` and ``autocast`` too."""
    for block in module.modules():
        if isinstance(block, torch.fx.GraphModule):
            yield from (node for node in block.graph.nodes if isinstance(node.target, torch._ops.OpOverload))


def decompose(
    module: torch.fx.GraphModule, watched: Callable[[], AbstractContextManager[None]], depth: int = 0
) -> bool:
    """Marks each node that has no rule with its decomposition, or as missing. Returns whether none is missing."""
    complete = True
    for node in operator_nodes(module):
        if rule_for(node.target) is None and str(node.target.overloadpacket) not in CHECKS:
            # The node that gives a block's result shares the metadata of the one inside that computes it.
            node.meta = dict(node.meta)
            for definition in _definitions(functional_form(node.target)) if depth < _DEEPEST else ():
                graph = _traced(node, definition, watched)
                if graph is not None and decompose(graph, watched, depth + 1):
                    node.meta[DECOMPOSITION] = graph
                    break
            else:
                node.meta[MISSING], complete = True, False
    return complete


def _definitions(target: Any) -> Iterator[Callable[..., Any]]:
    if target.overloadpacket in DEFINITIONS:
        yield DEFINITIONS[target.overloadpacket]
    if target.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        yield target.decompose
    if target in decomposition_table:
        yield decomposition_table[target]
    # Those definitions end in primitives, each of which names its counterpart.
    if target.namespace == "prims" and hasattr(target, "impl_aten"):
        yield target.impl_aten


def _traced(
    node: torch.fx.Node, definition: Callable[..., Any], watched: Callable[[], AbstractContextManager[None]]
) -> torch.fx.GraphModule | None:
    def run(*values: Any) -> Any:
        by_node = dict(zip(node.all_input_nodes, values, strict=True))
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), by_node.__getitem__)
        # Otherwise tracing would take a call of the definition for one of the operator.
        with watched(), torch._C.DisableTorchFunction():
            result = definition(*args, **kwargs)
        result = tuple(result) if isinstance(result, tuple) else result
        is_in_place = writes_first_argument(node.target) and functional_form(node.target) is not node.target
        return args[0].copy_(result) if is_in_place else result

    examples = [each.meta.get("val") for each in node.all_input_nodes]
    try:
        with detect_fake_mode([*examples, node.meta.get("val")]):
            # Two nodes may share one example, which tracing would take for one input.
            distinct = [each.detach() if isinstance(each, torch.Tensor) else each for each in examples]
            graph = make_fx(run, pre_dispatch=True)(*distinct)
    except Exception:  # A definition may refuse these arguments in any way. The operator is then reported as missing.
        return None
    circular = any(each.target in (node.target, functional_form(node.target)) for each in operator_nodes(graph))
    return None if circular else graph
