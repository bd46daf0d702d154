"""Compiles a marker before each of a cell's statements, so that allocations get their line."""

from __future__ import annotations

import ast
import builtins

from IPython.core.interactiveshell import InteractiveShell

from nbmem.scope import Scope
from nbmem.tensors.lines import LOG

_NAME = "__nbmem_lines__"
# A marker inside a function would outlive the cell, and split a graph that torch.compile traces.
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Markers(ast.NodeTransformer):
    """Marks the next cell that the shell compiles, and none that this one runs."""

    def __init__(self, shell: InteractiveShell, scope: Scope) -> None:
        self._shell, self._scope = shell, scope
        self._compiled = 0

    def install(self) -> None:
        vars(builtins)[_NAME] = LOG
        LOG.marked = True
        self._shell.ast_transformers.append(self)

    def remove(self) -> None:
        if self in self._shell.ast_transformers:
            self._shell.ast_transformers.remove(self)
            LOG.marked = False
            vars(builtins).pop(_NAME, None)

    def visit(self, node: ast.AST) -> ast.AST:
        self._compiled += 1
        # `%%time` compiles its body after the cell, and counts those lines from 1.
        offset = {1: 0, 2: getattr(self._scope, "timed_offset", None)}.get(self._compiled)
        if offset is not None and isinstance(node, ast.Module):
            node.body = _marked(node.body, None, offset)
        return node


def _marked(body: list[ast.stmt], loop: ast.stmt | None, offset: int) -> list[ast.stmt]:
    """`loop` is the innermost one around `body`. Its header runs again after each round."""
    marked: list[ast.stmt] = []
    for statement in body:
        if not isinstance(statement, _DEFINITIONS):
            _mark_inside(statement, loop, offset)
        place = loop if loop and isinstance(statement, ast.Continue) else statement
        marked += [_marker(place, offset, repeated=loop is not None), statement]
    return marked


def _mark_inside(statement: ast.stmt, loop: ast.stmt | None, offset: int) -> None:
    for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
        for name in ("body", "orelse", "finalbody"):
            body = getattr(part, name, None)
            if body and name == "body" and isinstance(part, _LOOPS):
                setattr(part, name, [*_marked(body, part, offset), _marker(part, offset, repeated=True)])
            elif body:
                setattr(part, name, _marked(body, loop, offset))


def _marker(place: ast.stmt, offset: int, *, repeated: bool) -> ast.stmt:
    line = place.lineno
    # An `if` has no value, so IPython never takes a marker for something to display.
    code = (
        f"if {_NAME}.on: {_NAME}.mark({line + offset})"
        if repeated
        else f"if {_NAME}.enter({line + offset}): pass"
    )
    marker = ast.parse(code).body[0]
    for node in ast.walk(marker):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return marker
