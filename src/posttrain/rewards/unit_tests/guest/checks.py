"""Finds the checks in tests, makes each one say when it runs, and keeps the code from changing what it expects."""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator
from typing import Any

# Builtins of the tests' process. The first returns its argument, and the second a copy of it.
COUNTER, COPIER = "__count_check__", "__copy_argument__"
_EXPECTING = ("raises", "warns", "deprecated_call")
_EXITING = ("exit", "_exit", "quit")


def counting_checks(module: ast.Module) -> tuple[ast.Module, int]:
    """The module, changed in place, and how many checks it has."""
    counter = _Counting()
    return ast.fix_missing_locations(counter.visit(module)), counter.found


def protecting_arguments(module: ast.Module) -> ast.Module:
    """In `assert total(items) == sum(items)`, code could empty `items` and return 0. Such a call gets a copy."""
    functions = [node for node in ast.walk(module) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    for scope in (module, *functions):
        _protect_in([node for part in scope.body for node in _walk_scope(part)])
    return module


def _protect_in(nodes: list[Any]) -> None:
    assigned: dict[str, list[ast.expr]] = {}
    for node in nodes:
        if isinstance(node, ast.Assign) and isinstance(node.targets[0], ast.Name):
            assigned.setdefault(node.targets[0].id, []).append(node.value)

    def sources(side: ast.expr) -> list[Any]:
        """Its nodes, and those of what was last assigned to its variables."""
        found = list(ast.walk(side))
        for name in {node.id for node in found if isinstance(node, ast.Name)} & assigned.keys():
            for value in [value for value in assigned[name] if value.lineno < side.lineno][-1:]:
                found += ast.walk(value)
        return found

    pairs = [pair for left, right in filter(None, map(_compared, nodes)) for pair in ((left, right), (right, left))]
    # If tests look at an argument itself, they want to see its changes.
    inspected = {
        _name(side.value if isinstance(side, ast.Subscript) else side)
        for side, other in pairs
        if isinstance(side, ast.Name) or not any(isinstance(node, ast.Call) for node in sources(other))
    }
    for answer, expected in pairs:
        later = sources(expected)
        for call in (node for node in sources(answer) if isinstance(node, ast.Call) and node not in later):
            if _name(call.func) in (COPIER, *(_name(node.func) for node in later if isinstance(node, ast.Call))):
                continue
            end = (call.end_lineno or 0, call.end_col_offset or 0)
            used = {node.id for node in later if isinstance(node, ast.Name) and (node.lineno, node.col_offset) >= end}
            for place, argument in enumerate(call.args):
                variable = argument.value if isinstance(argument, ast.Starred) else argument
                if isinstance(variable, ast.Name) and variable.id in used - inspected:
                    copier = ast.copy_location(ast.Name(COPIER, ast.Load()), variable)
                    copied = ast.copy_location(ast.Call(copier, [variable], []), variable)
                    call.args[place] = copied if variable is argument else ast.Starred(copied, ast.Load())


def _walk_scope(node: ast.AST) -> Iterator[ast.AST]:
    if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk_scope(child)


def _compared(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Eq):
        return node.left, node.comparators[0]
    if isinstance(node, ast.Call) and _name(node.func) == "abs" and node.args and isinstance(node.args[0], ast.BinOp):
        return node.args[0].left, node.args[0].right
    if isinstance(node, ast.Call) and len(node.args) >= 2 and _name(node.func).lower().endswith(("equal", "close")):
        return node.args[0], node.args[1]
    return None


def copy_argument(value: Any, copies: dict[int, Any] | None = None) -> Any:
    """Of its containers. Other objects stay the same ones."""
    copies = {} if copies is None else copies
    if type(value) is tuple:
        return tuple(copy_argument(item, copies) for item in value)
    if id(value) not in copies and type(value).__name__ in ("list", "dict", "set", "bytearray", "deque", "ndarray"):
        copies[id(value)] = copied = copy.copy(value)
        for key in range(len(value)) if type(value) is list else value if type(value) is dict else ():
            copied[key] = copy_argument(value[key], copies)
    return copies.get(id(value), value)


class _Counting(ast.NodeTransformer):
    found = 0

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        node.test = self._counted(node.test)
        return node

    def visit_If(self, node: ast.If) -> ast.AST:
        if any(map(_fails, node.body + node.orelse)):
            node.test = self._counted(node.test)
        return self.generic_visit(node)

    def visit_Try(self, node: ast.Try) -> ast.AST:
        handled = [statement for handler in node.handlers for statement in handler.body]
        if any(map(_swallows_failures, node.handlers)) and not any(map(_fails, node.orelse)):
            return node
        if any(map(_fails, node.body + handled + node.orelse)):
            node.body.insert(0, ast.copy_location(ast.Expr(self._counted(ast.Constant(None))), node))
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        name = _name(node.func)
        deciding = (ast.Compare, ast.IfExp, ast.UnaryOp, ast.BoolOp)
        exits_by_outcome = name in _EXITING + ("SystemExit",) and any(isinstance(part, deciding) for part in node.args)  # noqa: RUF005
        if name.startswith("assert") or name in _EXPECTING or exits_by_outcome:
            node.func = self._counted(node.func)
        return node

    def _counted(self, node: ast.expr) -> ast.expr:
        self.found += 1
        return ast.Call(ast.Name(COUNTER, ast.Load()), [node], [])


def _name(node: Any) -> str:
    return getattr(node, "attr", None) or getattr(node, "id", "")


def _fails(statement: ast.stmt) -> bool:
    """Whether running it is a failure."""
    if isinstance(statement, ast.Assert):
        return isinstance(statement.test, ast.Constant) and not statement.test.value
    if isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call):
        is_success = all(isinstance(part, ast.Constant) and not part.value for part in call.args)
        return _name(call.func) == "fail" or (_name(call.func) in _EXITING and not is_success)
    return isinstance(statement, ast.Raise) and _name(getattr(statement.exc, "func", statement.exc)) != "SkipTest"


def _swallows_failures(handler: ast.ExceptHandler) -> bool:
    caught = getattr(handler.type, "elts", [handler.type])
    catches = handler.type is None or {"AssertionError", "Exception", "BaseException"} & set(map(_name, caught))
    return bool(catches) and all(map(_only_talks, handler.body))


def _only_talks(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call):
        return _name(statement.value.func) in ("print", "print_exc")
    return isinstance(statement, (ast.Pass, ast.Continue))
