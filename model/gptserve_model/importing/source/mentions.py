"""What the text of the author's code says about its settings, without running it."""

import ast
from collections.abc import Iterable, Iterator
from typing import Any

from gptserve_model.importing.source.filtering import SETTINGS_CLASS, names_changed

MISSING: Any = object()


def literal(expression: ast.expr) -> Any:
    """Its value, or MISSING if that has to be computed."""
    try:
        return ast.literal_eval(expression)
    except (ValueError, TypeError):
        return MISSING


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


def written_dicts(statements: list[ast.stmt]) -> Iterator[dict[str, ast.expr]]:
    """The entries of each dict or settings object that is written out, other than in a class."""
    for node in _nodes(s for s in statements if not isinstance(s, ast.ClassDef)):
        if isinstance(node, ast.Dict):
            keys = [getattr(key, "value", None) for key in node.keys]
            yield {key: value for key, value in zip(keys, node.values, strict=True) if isinstance(key, str)}
        elif isinstance(node, ast.Call):
            name = getattr(node.func, "id", "")
            if name == "dict" or SETTINGS_CLASS.fullmatch(name):
                yield {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}


def calls_in_constructor(statements: list[ast.stmt], class_name: str) -> list[ast.Call]:
    definitions = [s for s in statements if isinstance(s, ast.ClassDef) and s.name == class_name]
    methods = [s for last in definitions[-1:] for s in last.body if getattr(s, "name", "") == "__init__"]
    return [node for node in _nodes(methods) if isinstance(node, ast.Call)]


def optional_attributes(statements: list[ast.stmt]) -> dict[str, Any]:
    """Those that are read by `getattr` with a default, with that default, or tested by `hasattr`."""
    found: dict[str, Any] = {}
    for call in (node for node in _nodes(statements) if isinstance(node, ast.Call)):
        if (getattr(call.func, "id", ""), len(call.args)) in (("getattr", 3), ("hasattr", 2)):
            default = literal(call.args[2]) if len(call.args) == 3 else MISSING
            found |= dict.fromkeys(_strings([call.args[1]]), default)
    return found


class Choices:
    """The strings that the code tests a setting against, or lists beside its value."""

    def __init__(self, statements: list[ast.stmt]) -> None:
        self._tests: list[tuple[set[str], list[str]]] = []  # Each has the words tested, and the strings.
        self._tables: list[list[str]] = []
        for node in _nodes(statements):
            if isinstance(node, ast.Compare):
                self._tests.append((_words([node]), _strings([node])))
            elif isinstance(node, ast.Match):
                self._tests.append((_words([node.subject]), _strings(case.pattern for case in node.cases)))
            elif isinstance(node, ast.AnnAssign) and "Literal" in _words([node.annotation]):
                self._tests.append((_words([node.target]), _strings([node.annotation])))
            elif isinstance(node, ast.Dict):
                self._tables.append(_strings(filter(None, node.keys)))

    def of(self, name: str, value: Any) -> list[str]:
        lists = [strings for words, strings in self._tests if name in words]
        lists += [keys for keys in self._tables if isinstance(value, str) and value in keys]
        return list(dict.fromkeys(string for strings in lists for string in strings if string != name))


def names_reached(statements: list[ast.stmt], roots: set[str]) -> set[str]:
    """The names, attributes and keys that building and calling the classes in `roots` may read."""
    parts: list[tuple[set[str], str | None, ast.AST]] = []  # Each has its names, and perhaps a method's.
    for statement in statements:
        if isinstance(statement, ast.ClassDef):
            for part in [*statement.bases, *statement.body]:
                name = getattr(part, "name", "forward")
                parts.append(({statement.name}, None if name.startswith(("forward", "__")) else name, part))
        elif not isinstance(statement, ast.Expr | ast.For | ast.While | ast.Import | ast.ImportFrom):
            parts.append((names_changed(statement), None, statement))
    reached = set(roots)
    while found := [p for p in parts if not reached.isdisjoint(p[0]) and (p[1] is None or p[1] in reached)]:
        parts = [part for part in parts if part not in found]
        reached |= _words(node for _, _, node in found)
    return reached


def _words(roots: Iterable[ast.AST]) -> set[str]:
    words = (getattr(node, field, None) for node in _nodes(roots) for field in ("id", "attr", "value"))
    return {word for word in words if isinstance(word, str)}


def _strings(roots: Iterable[ast.AST]) -> list[str]:
    return [n.value for n in _nodes(roots) if isinstance(n, ast.Constant) and isinstance(n.value, str)]


def _nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    return (node for root in roots for node in ast.walk(root))
