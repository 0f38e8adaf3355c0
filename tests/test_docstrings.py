"""The docstrings of the source: their presence, their parameters and their examples."""

import ast
import doctest
import inspect
import re
import textwrap
from importlib import import_module
from pathlib import Path

import pytest

import ksvd_denoise
from ksvd_denoise.sklearn import KSVD

PACKAGE_DIRECTORY = Path(ksvd_denoise.__file__).parent
SOURCES = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts): path.read_bytes()
    for path in sorted(PACKAGE_DIRECTORY.rglob("*.py"))
}


def list_public_objects():
    """Yield each public function and class, and the public methods that the classes define."""
    for public in [*(getattr(ksvd_denoise, name) for name in ksvd_denoise.__all__), KSVD]:
        yield public
        for name in vars(public) if inspect.isclass(public) else ():
            member = getattr(public, name)
            is_own = inspect.isroutine(member) and member.__module__ == public.__module__
            if is_own and not name.startswith("_"):
                yield member


def read_written_docstring(public):
    """Return the docstring in the source, never one that a dataclass or named tuple generates."""
    return ast.get_docstring(ast.parse(textwrap.dedent(inspect.getsource(public))).body[0])


@pytest.mark.parametrize("module_name", [name for name in SOURCES if b">>> " in SOURCES[name]])
def test_examples_print_their_documented_output(module_name):
    results = doctest.testmod(import_module(module_name), verbose=False)
    assert results.attempted and not results.failed


@pytest.mark.parametrize("public", [*list_public_objects()], ids=lambda public: public.__qualname__)
def test_every_public_parameter_is_documented(public):
    docstring = read_written_docstring(public)
    assert docstring
    if public is ksvd_denoise.InputError:
        return
    # A numpydoc entry is an unindented list of names, followed by an indented description.
    entries = re.findall(r"^\**(\w+(?:, \w+)*)(?: : .*)?\n    \S", docstring, re.MULTILINE)
    documented = {name for entry in entries for name in entry.split(", ")}
    assert inspect.signature(public).parameters.keys() - {"self"} - documented == set()


def list_definitions(node):
    """Yield `node` and the classes and functions in it, except those nested in a function."""
    yield node
    for child in () if isinstance(node, ast.FunctionDef) else node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef) and not child.name.startswith("__"):
            yield from list_definitions(child)


def test_every_module_class_and_function_has_a_docstring():
    undocumented = [
        f"{module_name}.{getattr(node, 'name', '')}"
        for module_name, source in SOURCES.items()
        for node in list_definitions(ast.parse(source))
        if not ast.get_docstring(node)
    ]
    assert undocumented == []
