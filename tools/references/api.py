"""The public names, with their signatures, docstrings and fields."""

import ast
import textwrap
from collections.abc import Iterator

from gemm_core import GemmSpec
from tools.references.markdown import code, link, table
from tools.references.source import Module, module

PUBLIC_MODULES = ("gemm_core", "gemm_core.blas", "gemm_core.torch", "gemm_core.diagnostics")
# Callers are handed the other classes, or build them from their fields.
_CONSTRUCTED = {"DeviceArray"}
_PYDANTIC_BASES = {"BaseModel", "_Frozen"}
_WIDTH = 96


def page() -> Iterator[str]:
    yield "# API"
    yield (
        "These names are public, and all else may change. Specs, environments, findings and "
        "reports are frozen Pydantic models. [Calling](../calling.md) is the guide."
    )
    exports = {
        name: sorted(module(name).exports(), key=lambda each: isinstance(each[1], ast.ClassDef))
        for name in PUBLIC_MODULES
    }
    index = [
        (link(code(name), name), ", ".join(link(code(n.name), _title(n)) for _, n in entries))
        for name, entries in exports.items()
    ]
    yield table(("Module", "Names"), index)
    for name, entries in exports.items():
        yield f"## {name}"
        yield from _docstring(module(name).tree)
        for home, node in entries:
            yield from _entry(home, node)

    yield "## Parts of results"
    yield "The fields above hold these. They are not exported."
    public = [entry for entries in exports.values() for entry in entries]
    for entry in dict.fromkeys(part for each in public for part in _parts(*each)):
        if entry not in public:
            yield from _entry(*entry)


def _title(node: ast.FunctionDef | ast.ClassDef) -> str:
    """`Plan` and `plan` need different anchors."""
    return f"class {node.name}" if isinstance(node, ast.ClassDef) else node.name


def _docstring(node: ast.Module | ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    if text := ast.get_docstring(node):
        yield text


def _entry(home: Module, node: ast.FunctionDef | ast.ClassDef) -> Iterator[str]:
    yield f"### {_title(node)}"
    if isinstance(node, ast.FunctionDef):
        yield _signature(home, node, node.name)
        yield from _docstring(node)
        return
    methods = {each.name: each for each in node.body if isinstance(each, ast.FunctionDef)}
    if node.name in _CONSTRUCTED:
        yield _signature(home, methods["__init__"], node.name)
    yield from _docstring(node)
    if bases := [name for name in map(ast.unparse, node.bases) if name not in _PYDANTIC_BASES]:
        yield f"Bases: {', '.join(map(code, bases))}."

    rows = [_field(home, node, each) for each in _public_fields(node)]
    calls = []
    for name, method in methods.items():
        if name.startswith("_") and name != "__call__":
            continue
        if any(ast.unparse(each).endswith("property") for each in method.decorator_list):
            meaning = " ".join((ast.get_docstring(method) or "").split())
            rows.append((code(name), code(_type(home, method.returns)), "", meaning))
        else:
            calls += [_signature(home, method, f"{node.name}.{name}"), *_docstring(method)]
    if rows:
        yield table(("Attribute", "Type", "Default", "Meaning"), rows)
    yield from calls


def _public_fields(node: ast.ClassDef) -> list[ast.AnnAssign]:
    fields = (each for each in node.body if isinstance(each, ast.AnnAssign))
    return [each for each in fields if not ast.unparse(each.target).startswith("_")]


def _field(home: Module, owner: ast.ClassDef, node: ast.AnnAssign) -> tuple[str, str, str, str]:
    name = ast.unparse(node.target)
    if owner.name == "GemmSpec":
        field = GemmSpec.model_fields[name]
        default, meaning = "" if field.is_required() else repr(field.default), field.description
    else:
        default, meaning = ast.unparse(node.value) if node.value else "", home.comment_above(node)
    return code(name), code(_type(home, node.annotation)), code(_quoted(default)), meaning or ""


def _parts(home: Module, node: ast.stmt) -> Iterator[tuple[Module, ast.ClassDef]]:
    """Our classes that a class's fields hold."""
    for field in _public_fields(node) if isinstance(node, ast.ClassDef) else ():
        for each in ast.walk(field.annotation):
            match isinstance(each, ast.Name) and home.find(each.id):
                case Module() as origin, ast.ClassDef() as part:
                    yield origin, part


def _quoted(text: str) -> str:
    return text.replace("'", '"')


def _type(home: Module, annotation: ast.expr | None) -> str:
    match annotation:
        case None:
            return "Any"
        case ast.Constant(str(forward_reference)):
            return forward_reference
    return _quoted(ast.unparse(home.plain(annotation)))


def _signature(home: Module, node: ast.FunctionDef, name: str) -> str:
    def parameter(argument: ast.arg, default: ast.expr | None, stars: str = "") -> str:
        text, kind = stars + argument.arg, _type(home, argument.annotation)
        value = _quoted(ast.unparse(default)) if default else ""
        # Any array will do for most of gemm's arguments, and saying so each time is noise.
        if kind == "Any":
            return f"{text}={value}" if value else text
        return f"{text}: {kind} = {value}" if value else f"{text}: {kind}"

    arguments = node.args
    if arguments.posonlyargs or arguments.vararg:
        raise NotImplementedError(f"{name} has a / or *args, which _signature cannot write")
    required = [None] * (len(arguments.args) - len(arguments.defaults))
    positional = zip(arguments.args, [*required, *arguments.defaults], strict=True)
    parts = [parameter(*each) for each in positional if each[0].arg not in ("self", "cls")]
    parts += ["*"] * bool(arguments.kwonlyargs)
    parts += map(parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parts.append(parameter(arguments.kwarg, None, "**"))

    returns = "" if node.name == "__init__" else f" -> {_type(home, node.returns)}"
    text = f"{name}({', '.join(parts)}){returns}"
    if len(text) > _WIDTH:
        # Lines break only between parameters, since the spaces within them are hidden.
        joined = ", ".join(part.replace(" ", "\0") for part in parts)
        lines = textwrap.wrap(joined, _WIDTH, break_long_words=False, break_on_hyphens=False)
        body = textwrap.indent("\n".join(lines), "    ").replace("\0", " ")
        text = f"{name}(\n{body}\n){returns}"
    return f"```pyi\n{text}\n```"
