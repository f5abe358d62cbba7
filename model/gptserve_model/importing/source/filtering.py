"""Sorts a file's top-level statements: those that only define things, and those that must never be run."""

import ast
import re
from collections.abc import Iterable, Iterator

SETTINGS_CLASS = re.compile(r"\w*(Config|Configuration|Args|Params|Hyperparameters|Settings)")
PURE_CALLS = re.compile(
    r"int|float|bool|str|len|min|max|round|abs|dict|tuple|getattr|hasattr|math\.\w+|torch\.device"
    r"|torch\.(cuda|backends\.mps)\.is_available|(\w+\.)?(SimpleNamespace|Namespace|namedtuple|TypeVar|getLogger)"
    rf"|{SETTINGS_CLASS.pattern}"
)
PREPARES_IMPORTS = re.compile(r"sys\.(path|modules)\b|site\.addsitedir|torch\.serialization\.")
# A call with one of these names trains, writes, downloads, waits for someone or ends the process.
WORK = re.compile(
    r"backward|step|fit|train\w*|\w*Trainer|DataLoader|Adam\w*|SGD|run\w*|main|generate|launch|spawn|Fire"
    r"|\w*save\w*|dump|write\w*|tofile|makedirs|mkdir|remove|unlink|rmtree|rename"
    r"|parse_(known_)?args|input|_?exit|quit|system|Popen|init|init_process_group|login"
    r"|\w*download\w*|urlretrieve|urlopen|load_dataset"
)
DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def is_definition(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return statement.value is not None and is_constant(statement)
    return isinstance(statement, (ast.Import, ast.ImportFrom, *DEFINITIONS))


def is_constant(node: ast.AST) -> bool:
    """Whether it calls nothing but arithmetic and the constructors of settings."""
    calls = (part for part in _executed(node) if isinstance(part, ast.Call))
    return all(PURE_CALLS.fullmatch(ast.unparse(call.func)) for call in calls)


def prepares_imports(statement: ast.stmt) -> bool:
    """Whether it is like `sys.path.append("..")`, without which the imports after it fail."""
    is_simple = isinstance(statement, ast.Expr | ast.Assign | ast.AugAssign)
    return is_simple and PREPARES_IMPORTS.match(ast.unparse(statement)) is not None


def is_main_guard(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.If) and "__name__" in names_read(statement.test)


def is_script(statements: list[ast.stmt]) -> bool:
    """Whether importing the file would set it to work."""
    return any(does_work(s, statements) for s in statements if not is_main_guard(s))


def does_work(statement: ast.stmt, file: list[ast.stmt]) -> bool:
    """Whether it looks like training or writing, itself or in a function of its file that it calls."""
    if isinstance(statement, ast.While):
        return True
    functions = {s.name: s for s in file if isinstance(s, ast.FunctionDef)}
    pending = list(_executed(statement))
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Call):
            name = ast.unparse(node.func).rpartition(".")[2]
            if WORK.fullmatch(name) or (name == "open" and _has_writing_mode(node)):
                return True
            if name in functions:
                pending += ast.walk(functions.pop(name))
    return False


def _has_writing_mode(call: ast.Call) -> bool:
    modes = [getattr(value, "value", None) for value in [*call.args, *(k.value for k in call.keywords)]]
    return any(isinstance(mode, str) and re.fullmatch(r"([wax]|r.?\+)[bt+]*", mode) for mode in modes)


def names_read(node: ast.AST) -> set[str]:
    """Those that running it reads at once, which leaves out the bodies of functions and classes."""
    return {n.id for n in _executed(node) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)}


def names_changed(statement: ast.stmt) -> set[str]:
    """Those that it binds, and those whose items it sets or whose methods it calls for their effect."""
    names = set()
    for node in _executed(statement):
        if isinstance(node, DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
            names |= _root(node.value.func) if isinstance(node.value.func, ast.Attribute) else set()
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            names |= _root(node)
    return names


def _root(node: ast.AST) -> set[str]:
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return {node.id} if isinstance(node, ast.Name) else set()


def _executed(node: ast.AST) -> Iterator[ast.AST]:
    yield node
    children: Iterable[ast.AST] = ast.iter_child_nodes(node)
    if isinstance(node, (*DEFINITIONS, ast.Lambda)):
        children = ()
    elif isinstance(node, ast.comprehension):  # Its variable is its own.
        children = [node.iter, *node.ifs]
    for child in children:
        yield from _executed(child)
