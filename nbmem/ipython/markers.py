"""Compiles a marker before each of a cell's statements, so that allocations get their line."""

from __future__ import annotations

import ast
import builtins
import itertools
import threading

from IPython.core.interactiveshell import InteractiveShell

from nbmem.scope import Scope
from nbmem.tensors.allocations.lines import LineLog

_NUMBERS = itertools.count(1)
# A marker inside a function would outlive the cell, and split a graph that torch.compile traces.
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_LOOPS = (ast.For, ast.AsyncFor, ast.While)


class Markers(ast.NodeTransformer):
    """Marks the next cell that this thread compiles, and none that the cell itself runs.

    The markers reach `log` through a name in `builtins`. Each cell has its own, since a subshell may run
    another at the same time.
    """

    def __init__(self, shell: InteractiveShell, scope: Scope) -> None:
        self.log = LineLog()
        self._shell, self._scope, self._thread = shell, scope, threading.get_ident()
        self._name = f"__nbmem_lines_{next(_NUMBERS)}__"
        self._compiled = self._offset = 0

    def install(self) -> None:
        vars(builtins)[self._name] = self.log
        self._shell.ast_transformers.append(self)

    def remove(self, *, ended: bool) -> None:
        """A cell that has not `ended`, such as one that reloads nbmem, still needs the name."""
        if self in self._shell.ast_transformers:
            self._shell.ast_transformers.remove(self)
        if ended:
            vars(builtins).pop(self._name, None)

    def visit(self, node: ast.AST) -> ast.AST:
        if threading.get_ident() != self._thread:
            return node
        self._compiled += 1
        # `%%time` compiles its body after the cell, and counts those lines from 1.
        offset = {1: 0, 2: getattr(self._scope, "timed_offset", None)}.get(self._compiled)
        if offset is not None and isinstance(node, ast.Module):
            self._offset, preamble = offset, list(itertools.takewhile(_must_come_first, node.body))
            node.body = preamble + self._marked(node.body[len(preamble) :], None)
        return node

    def _marked(self, body: list[ast.stmt], loop: ast.stmt | None) -> list[ast.stmt]:
        """`loop` is the innermost one around `body`. Its header runs again after each round."""
        marked: list[ast.stmt] = []
        for statement in body:
            if not isinstance(statement, _DEFINITIONS):
                self._mark_inside(statement, loop)
            place = loop if loop and isinstance(statement, ast.Continue) else statement
            marked += [self._marker(place, repeated=loop is not None), statement]
        return marked

    def _mark_inside(self, statement: ast.stmt, loop: ast.stmt | None) -> None:
        for part in (statement, *getattr(statement, "handlers", ()), *getattr(statement, "cases", ())):
            for name in ("body", "orelse", "finalbody"):
                body = getattr(part, name, None)
                if body and name == "body" and isinstance(part, _LOOPS):
                    # Straight after an `if`, the jump back would have no line, and IPython cannot
                    # format an interrupt that lands on it.
                    jump = _placed(ast.Pass(), part.lineno)
                    header = [] if _only_counts(part) else [self._marker(part, repeated=True)]
                    setattr(part, name, [*self._marked(body, part), *header, jump])
                elif body:
                    setattr(part, name, self._marked(body, loop))

    def _marker(self, place: ast.stmt, *, repeated: bool) -> ast.stmt:
        log, line = self._name, place.lineno + self._offset
        # An `if` has no value, so IPython never takes a marker for something to display.
        again = f"if {log}.on and {log}.line != {line}: {log}.mark({line})"
        code = again if repeated else f"if {log}.enter({line}): pass"
        return _placed(ast.parse(code).body[0], place.lineno)


def _only_counts(loop: ast.stmt) -> bool:
    """After its first round, the header of a loop over `range(...)` makes no tensor, and needs no marker."""
    match loop:
        case ast.For(target=ast.Name(), iter=ast.Call(func=ast.Name(id="range"))):
            return True
    return False


def _must_come_first(statement: ast.stmt) -> bool:
    """A docstring, or an import from `__future__`."""
    if isinstance(statement, ast.ImportFrom):
        return statement.module == "__future__"
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _placed(statement: ast.stmt, line: int) -> ast.stmt:
    for node in ast.walk(statement):
        if isinstance(node, ast.stmt | ast.expr):
            vars(node).update(lineno=line, end_lineno=line, col_offset=0, end_col_offset=0)
    return statement
