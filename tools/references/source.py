"""Reads the package's source without importing it, so that PyTorch need not be installed."""

import ast
import copy
from functools import cache
from itertools import takewhile
from pathlib import Path

import gemm_core

_ROOT = Path(gemm_core.__file__).parent.parent
Definition = ast.FunctionDef | ast.ClassDef | ast.Assign


class Module:
    def __init__(self, name: str) -> None:
        stem = _ROOT.joinpath(*name.split("."))
        path = stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py")
        text = path.read_text(encoding="utf-8")
        self.tree, self._lines = ast.parse(text), text.split("\n")

    def find(self, name: str) -> "tuple[Module, Definition] | None":
        """Where a name is defined, if that is in gemm_core."""
        for node in self.tree.body:
            match node:
                case (
                    ast.FunctionDef(name=found)
                    | ast.ClassDef(name=found)
                    | ast.Assign(targets=[ast.Name(id=found)])
                ) if found == name:
                    return self, node
        for statement in ast.walk(self.tree):
            match statement:
                case ast.ImportFrom(module=str(origin), names=names) if origin.startswith(
                    "gemm_core"
                ) and name in [each.name for each in names]:
                    return module(origin).find(name)
        return None

    def exports(self) -> "list[tuple[Module, ast.FunctionDef | ast.ClassDef]]":
        match self.find("__all__"):
            case _, ast.Assign(value=names):
                return [self.definition(name) for name in ast.literal_eval(names)]
        raise LookupError("a public module needs an __all__")

    def definition(self, name: str) -> "tuple[Module, ast.FunctionDef | ast.ClassDef]":
        match self.find(name):
            case Module() as home, (ast.FunctionDef() | ast.ClassDef()) as node:
                return home, node
        raise LookupError(f"{name} is not a function or a class of gemm_core")

    def comment_above(self, node: ast.stmt) -> str:
        above = (line.strip() for line in reversed(self._lines[: node.lineno - 1]))
        comment = list(takewhile(lambda line: line.startswith("#"), above))
        return " ".join(line.lstrip("# ") for line in reversed(comment))

    def plain(self, annotation: ast.expr) -> ast.expr:
        """A type as a caller knows it: our aliases written out, and no validators."""
        result: ast.expr = _Plain(self).visit(copy.deepcopy(annotation))
        return result


@cache
def module(name: str) -> Module:
    return Module(name)


class _Plain(ast.NodeTransformer):
    def __init__(self, home: Module) -> None:
        self._home = home

    def visit_Name(self, node: ast.Name) -> ast.AST:
        match self._home.find(node.id):
            case Module() as home, ast.Assign(
                value=ast.Call(keywords=[ast.keyword("bound", bound)])
            ):
                return home.plain(bound)
            case Module() as home, ast.Assign(value=alias):
                return home.plain(alias)
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        match node:
            case ast.Subscript(ast.Name("Annotated"), ast.Tuple([kind, *_])):
                return self._home.plain(kind)
        return self.generic_visit(node)
