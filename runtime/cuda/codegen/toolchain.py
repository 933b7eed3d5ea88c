"""Compiles templates and maths functions to PTX with Numba-CUDA. It needs no GPU and no driver."""

import inspect
from collections.abc import Callable
from typing import Any

from tapegraph.opcodes.dtypes import FLOAT32, DType
from tapegraph.runtime.cuda.codegen import scatter_templates, templates
from tapegraph.runtime.cuda.codegen.attention_template import make_attention, make_attention_gradient
from tapegraph.runtime.cuda.codegen.depthwise_template import make_depthwise
from tapegraph.runtime.cuda.codegen.intrinsics import cuda, types
from tapegraph.runtime.cuda.codegen.operations import library_name
from tapegraph.runtime.cuda.codegen.product_template import make_product
from tapegraph.runtime.cuda.specs import OLDEST_CAPABILITY, TENSOR_CORE_CAPABILITY, TOTALS, KernelTemplate


def template_ptx(template: KernelTemplate) -> str:
    """PTX for the oldest GPU that can run the template. The assembler then targets the one at hand."""
    element = None if template.dtype is None else getattr(types, template.dtype.name)
    function = _function(template, element)
    special = dict.fromkeys(("indices", "reach"), types.CPointer(types.int64))
    signature = tuple(
        special.get(name) or (types.int32 if parameter.annotation is int else types.CPointer(element))
        for name, parameter in inspect.signature(function).parameters.items()
    )
    capability = TENSOR_CORE_CAPABILITY if template.tile and template.tile.rounding else OLDEST_CAPABILITY
    bounds = template.threads, template.resident_blocks
    return str(cuda.compile_ptx(function, signature, cc=capability, launch_bounds=bounds)[0])


def _function(template: KernelTemplate, element: Any) -> Callable[..., None]:
    if template.name == "attention":
        return make_attention()
    if template.name == "attention_gradient":
        return make_attention_gradient()
    if template.tile is not None:
        return make_product(template.tile, element)
    if template.name == "depthwise":
        return make_depthwise(element)
    if template.name in TOTALS:
        return templates.make_reduce(element, TOTALS[template.name])
    plain: dict[str, Callable[..., None]] = {
        "copy": templates.copy_two,
        "map": templates.map_vec4s,
        "rows": templates.map_rows,
        "long_rows": templates.map_rows,
        "scatter": scatter_templates.scatter,
        "sort_runs": scatter_templates.sort_runs,
        "merge_runs": scatter_templates.merge_runs,
    }
    return plain[template.name]


def library_ptx(operation: str, dtype: DType) -> str:
    """A module with one function of NVIDIA's maths library, under ``library_name``."""
    element, target = getattr(types, dtype.name), getattr(cuda.libdevice, operation + "f" * (dtype == FLOAT32))
    function: Callable[..., Any] = (lambda x, y: target(x, y)) if operation == "pow" else (lambda x: target(x))
    signature = (element,) * function.__code__.co_argcount
    name = {"abi_name": library_name(operation, dtype)}
    return str(cuda.compile_ptx(function, signature, device=True, cc=OLDEST_CAPABILITY, abi="c", abi_info=name)[0])
