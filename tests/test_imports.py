"""The layers of docs/architecture.md, held by the import statements of the source."""

import ast
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {
    "tapegraph": "tapegraph",
    "cli": "tapegraph.cli",
    "opcodes": "tapegraph.opcodes",
    "runtime": "tapegraph.runtime",
}
# A tensor's methods are the package's functions, which need the class themselves. They are looked up when called.
ALLOWED_CIRCLE = "tapegraph.ops.methods", "tapegraph"


def imported_by(node, modules):
    """Inside functions too, but not what is imported only for type checking."""
    if isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        assert not node.level, "imports are absolute"
        yield from (name if (name := f"{node.module}.{alias.name}") in modules else node.module for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imported_by(child, modules)


@cache
def imports():
    paths = {
        ".".join([package, *path.relative_to(ROOT / folder).with_suffix("").parts]).removesuffix(".__init__"): path
        for folder, package in PACKAGES.items()
        for path in (ROOT / folder).rglob("*.py")
    }
    return {name: set(imported_by(ast.parse(path.read_text()), paths)) for name, path in paths.items()}


def within(module, *packages):
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def edges_from(*packages):
    edges = [(module, other) for module, others in imports().items() if within(module, *packages) for other in others]
    assert edges
    return edges


def test_there_are_no_import_circles():
    graph = {
        module: {other for other in others if (module, other) != ALLOWED_CIRCLE} for module, others in imports().items()
    }
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("tapegraph.tape") < order.index("tapegraph.session")


@pytest.mark.parametrize(
    ("layer", "allowed"),
    [
        ("opcodes", ["opcodes"]),
        ("opcodes.primitives", [f"opcodes.{name}" for name in ("primitives", "dtypes", "limits", "operands", "sizes")]),
        ("runtime", ["opcodes", "runtime"]),
    ],
)
def test_a_layer_imports_only_those_below_it(layer, allowed):
    ours = [edge for edge in edges_from(f"tapegraph.{layer}") if within(edge[1], "tapegraph")]
    assert [edge for edge in ours if not within(edge[1], *(f"tapegraph.{name}" for name in allowed))] == []


def test_only_the_command_line_imports_the_command_line():
    outside = [edge for edge in edges_from("tapegraph") if not within(edge[0], "tapegraph.cli")]
    assert [edge for edge in outside if within(edge[1], "tapegraph.cli", "click")] == []


@pytest.mark.parametrize("backend", ["reference", "cpu", "cuda"])
def test_a_back_end_knows_no_opcode_and_no_other_back_end(backend):
    others = [f"tapegraph.runtime.{name}" for name in ("reference", "cpu", "cuda") if name != backend]
    opcodes = [f"tapegraph.opcodes.{name}" for name in ("native", "dart", "instruction", "catalog")]
    assert [edge for edge in edges_from(f"tapegraph.runtime.{backend}") if within(edge[1], *others, *opcodes)] == []


@pytest.mark.parametrize(
    ("start", "forbidden"),
    [
        ("tapegraph.runtime.cpu.planning", ["numba", "llvmlite"]),
        ("tapegraph.runtime.cuda.planning", ["numba", "llvmlite", "cuda"]),
        ("tapegraph.runtime.cuda.codegen", ["tapegraph.runtime.cuda.driver", "tapegraph.runtime.cuda.libraries"]),
        ("tapegraph.runtime.reference", ["tapegraph.runtime.implicit_gemm"]),
    ],
)
def test_what_a_package_must_do_without(start, forbidden):
    reached, found = set(), {start}
    while found:
        reached |= found
        found = {other for module in imports() if within(module, *found) for other in imports()[module]} - reached
    assert [module for module in reached if within(module, *forbidden)] == []


def test_what_importers_share_knows_no_format():
    assert [edge for edge in edges_from("tapegraph.importing") if within(edge[1], "onnx", "tapegraph.onnx")] == []
