"""The layout that CONTRIBUTING.md describes."""

import ast
import graphlib
import inspect

import pytest
from support import ROOT

import streamblr
from streamblr.checks.verify import verify

LAYERS = """errors runtime linalg summaries inference design io ledger results checkpoint checks plots sequential groups
    keyed contents model loading ingest report server integrations""".split()  # noqa: SIM905
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text())
    for path in (ROOT / "streamblr").rglob("*.py")
    if path.parent.name != "streamblr" or not path.name.startswith("__")
}


def imports_of(module):
    """Lazy ones and those for annotations too."""
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "streamblr":
            for name in node.names:
                yield inner if (inner := f"{node.module}.{name.name}") in MODULES else node.module


def layer(module):
    return module.split(".")[1]


def test_imports_run_down_and_never_in_a_circle():
    graph = {module: set(imports_of(module)) for module in MODULES}
    for module, used in graph.items():
        if layer(module) == "integrations":
            assert used <= {"streamblr"}, f"{module} goes past the public names"
        else:
            assert all(LAYERS.index(layer(other)) <= LAYERS.index(layer(module)) for other in used), module
    assert list(graphlib.TopologicalSorter(graph).static_order())


def test_only_the_commands_print_or_spell_flags():
    for module, tree in MODULES.items():
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        for node in ast.walk(tree):
            assert not (isinstance(node, ast.Name) and node.id in ("print", "click")), module
            if isinstance(node, ast.Constant) and isinstance(node.value, str) and id(node) not in docstrings:
                assert not any(word[:2] == "--" and word[2:3].isalpha() for word in node.value.split()), module


def test_only_the_solver_sees_how_a_summary_is_stored():
    for module, tree in MODULES.items():
        if layer(module) not in ("linalg", "summaries", "inference"):
            used = {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
            assert not used & {"triangle", "centre", "settled", "recent", "schedules"}, module


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (streamblr.Model, ["y"]),
        (streamblr.SequentialPosterior, [1]),
        (streamblr.fit, ["data"]),
        (streamblr.Model("y").tune, []),
        (streamblr.SequentialPosterior(1).tune, []),
        (streamblr.Model("y").evaluate, ["data"]),
        (streamblr.Model("y").plot, []),
        (verify, [None, "data"]),
    ],
)
def test_signatures_are_explicit_and_a_misspelt_argument_is_named(function, arguments):
    parameters = inspect.signature(function).parameters.values()
    assert all(one.kind is not one.VAR_KEYWORD and one.annotation is not one.empty for one in parameters)
    name = next(one.name for one in parameters if one.kind is one.KEYWORD_ONLY)
    with pytest.raises(streamblr.UsageError, match=f"'{name}s'. Did you mean '{name}'"):
        function(*arguments, **{f"{name}s": 1})


def test_fit_takes_every_argument_of_a_model():
    assert set(inspect.signature(streamblr.Model).parameters) < set(inspect.signature(streamblr.fit).parameters)
