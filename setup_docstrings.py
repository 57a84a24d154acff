"""Compiles the docstrings of a stub into its Cython module, so that `help()` shows them.

Editors and the reference pages read the stub, so the stub holds the only copy of that text. Cython
has no option for this, so the docstrings are put into its parse tree. tests/test_docstrings.py
fails if a new version of Cython drops them.
"""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from Cython.Build import cythonize
from Cython.Compiler import Nodes
from Cython.Compiler.Main import Context
from Cython.Compiler.StringEncoding import EncodedString

_DEFINITIONS = (ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def cythonize_with_docstrings(extensions: list[Any], *, build_dir: str, **options: Any) -> Any:
    """Call `cythonize`, giving each module the docstrings of the stub beside its `.pyx` file."""
    docstrings: dict[str, dict[str, str]] = {}
    for extension in extensions:
        source = Path(extension.sources[0])
        stub, generated = source.with_suffix(".pyi"), Path(build_dir, source).with_suffix(".c")
        if stub.exists():
            docstrings[extension.name] = dict(_read(ast.parse(stub.read_bytes())))
            # Cython does not know that its output depends on the stub.
            if generated.exists() and generated.stat().st_mtime < stub.stat().st_mtime:
                generated.unlink()

    plain_parse = Context.parse

    def parse(context: Any, source: Any, scope: Any, pxd: bool, full_module_name: str) -> Any:
        tree = plain_parse(context, source, scope, pxd, full_module_name)
        _attach(tree.body, docstrings.get(full_module_name, {}))
        return tree

    with mock.patch.object(Context, "parse", parse):
        return cythonize(extensions, build_dir=build_dir, **options)


def _read(scope: ast.Module | ast.ClassDef, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the qualified name and the docstring of everything that has one in a stub."""
    for node in scope.body:
        if isinstance(node, _DEFINITIONS) and (text := ast.get_docstring(node)):
            yield prefix + node.name, text
        if isinstance(node, ast.ClassDef):
            yield from _read(node, f"{prefix}{node.name}.")


def _attach(node: Any, docstrings: dict[str, str], prefix: str = "") -> None:
    """Set the docstring of every definition in this part of Cython's parse tree."""
    if isinstance(node, Nodes.StatListNode):
        for statement in node.stats:
            _attach(statement, docstrings, prefix)
    elif name := _defined_name(node):
        if text := docstrings.get(prefix + name):
            node.doc = EncodedString(text)
        if isinstance(node, Nodes.CClassDefNode | Nodes.PyClassDefNode):
            _attach(node.body, docstrings, f"{prefix}{name}.")


def _defined_name(node: Any) -> str | None:
    name = None
    if isinstance(node, Nodes.CClassDefNode):
        name = node.class_name
    elif isinstance(node, Nodes.PyClassDefNode | Nodes.DefNode | Nodes.CEnumDefNode):
        name = node.name
    elif isinstance(node, Nodes.CFuncDefNode):
        name = node.declared_name()
    # Attributes that are declared on one line would all get the same docstring.
    elif isinstance(node, Nodes.CVarDefNode) and len(node.declarators) == 1:
        name = node.declarators[0].declared_name()
    return name
