"""Reads a .py file or a notebook, and keeps the statements that only define things."""

import ast
import json
import re
from collections.abc import Iterator
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from gptserve_model.errors import ModelError

SHELL_OR_MAGIC = re.compile(r"^([ \t]*)(?:![a-zA-Z]|%{1,2}[a-z]\w+\b(?![ \t]*[)\],])).*", re.MULTILINE)
SETTINGS_CLASS = re.compile(r"\w*(Config|Configuration|Args|Params|Hyperparameters|Settings)")
PURE_CALLS = re.compile(
    r"int|float|bool|str|len|min|max|round|abs|dict|tuple|getattr|hasattr|math\.\w+|torch\.device"
    r"|torch\.(cuda|backends\.mps)\.is_available|(\w+\.)?(SimpleNamespace|Namespace|namedtuple|TypeVar|getLogger)"
    rf"|{SETTINGS_CLASS.pattern}"
)


def parse(path: Path) -> list[ast.stmt]:
    """A notebook's cells are read in order, and one that is not Python is passed over."""
    try:
        if path.suffix.lower() != ".ipynb":
            return _parse(decode_source(path.read_bytes()))
        cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
    except SyntaxError as error:
        raise ModelError(
            f"{path.name} is not valid Python at line {error.lineno or 1}: {error.msg}"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path.name} cannot be read as UTF-8 Python or as a notebook: {error}") from None
    statements = []
    for cell in cells:
        try:
            statements += _parse("".join(cell["source"]))
        except SyntaxError:
            continue
    return statements


def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except SyntaxError:
        return ast.parse(SHELL_OR_MAGIC.sub(r"\1pass", text)).body


def is_definition(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return statement.value is not None and is_constant(statement)
    return isinstance(statement, ast.Import | ast.ImportFrom | ast.FunctionDef | ast.ClassDef)


def is_constant(node: ast.AST) -> bool:
    """Whether it calls nothing but arithmetic and the constructors of settings."""
    if isinstance(node, ast.Call) and not PURE_CALLS.fullmatch(ast.unparse(node.func)):
        return False
    defines_function = isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)
    return defines_function or all(map(is_constant, ast.iter_child_nodes(node)))


def constructor_arguments(statements: list[ast.stmt]) -> Iterator[tuple[str, ast.expr | None]]:
    """What the script itself passes to its classes, as in `GPT(65, heads=8)`. None is a function's local."""
    classes = {s.name: _parameter_names(s) for s in statements if isinstance(s, ast.ClassDef)}
    for statement in (s for s in statements if not isinstance(s, ast.ClassDef)):
        nodes = list(ast.walk(statement))
        assigned = {n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
        local = assigned | {n.arg for n in nodes if isinstance(n, ast.arg)}
        for call in (n for n in nodes if isinstance(n, ast.Call) and getattr(n.func, "id", "") in classes):
            passed = [*zip(classes[ast.unparse(call.func)], call.args, strict=False)]
            for name, value in passed + [(k.arg, k.value) for k in call.keywords if k.arg]:
                hidden = isinstance(statement, ast.FunctionDef) and getattr(value, "id", "") in local
                yield name, None if hidden else value


def _parameter_names(definition: ast.ClassDef) -> list[str]:
    for part in definition.body:
        if isinstance(part, ast.FunctionDef) and part.name == "__init__":
            return [parameter.arg for parameter in part.args.args[1:]]
    return [ast.unparse(part.target) for part in definition.body if isinstance(part, ast.AnnAssign)]


def calls_in_constructor(statements: list[ast.stmt], class_name: str) -> list[ast.Call]:
    definitions = [s for s in statements if isinstance(s, ast.ClassDef) and s.name == class_name]
    methods = [s for last in definitions[-1:] for s in last.body if getattr(s, "name", "") == "__init__"]
    return [node for method in methods for node in ast.walk(method) if isinstance(node, ast.Call)]


def choices(statements: list[ast.stmt], name: str, default: str) -> list[str]:
    """The strings that the code tests the setting `name` against, or lists beside its default."""
    found = [default]
    for node in (node for statement in statements for node in ast.walk(statement)):
        if isinstance(node, ast.Compare) and name in ast.unparse(node):
            found += _strings([node])
        elif isinstance(node, ast.Match) and name in ast.unparse(node.subject):
            found += _strings([case.pattern for case in node.cases])
        elif isinstance(node, ast.Dict) and default in (keys := _strings(list(filter(None, node.keys)))):
            found += keys
    return list(dict.fromkeys(found))


def _strings(roots: list[ast.AST]) -> list[str]:
    nodes = [node for root in roots for node in ast.walk(root)]
    return [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]


def names_reached(statements: list[ast.stmt], roots: set[str]) -> set[str]:
    """The names, attributes and keys that the definitions called `roots` mention, directly or not."""
    reached, pending = set(roots), roots
    while pending:
        definitions = [s for s in statements if not pending.isdisjoint(_names_defined(s))]
        nodes = [node for definition in definitions for node in ast.walk(definition)]
        mentioned = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        pending = (mentioned | names_used(definitions) | set(_strings(list(definitions)))) - reached
        reached |= pending
    return reached


def _names_defined(statement: ast.stmt) -> list[str]:
    if isinstance(statement, ast.ClassDef | ast.FunctionDef):
        return [statement.name]
    is_function = isinstance(statement, ast.Assign) and isinstance(statement.value, ast.Lambda)
    return [ast.unparse(target) for target in getattr(statement, "targets", ()) if is_function]


def names_used(statements: list[ast.stmt]) -> set[str]:
    nodes: list[Any] = [node for statement in statements for node in ast.walk(statement)]
    return {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
