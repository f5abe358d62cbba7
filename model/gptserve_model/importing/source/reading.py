"""Reads a .py file or a notebook as a list of statements."""

import ast
import json
import linecache
import re
from importlib.util import decode_source
from pathlib import Path

from gptserve_model.errors import ModelError

SHELL_OR_MAGIC = re.compile(r"^([ \t]*)(?:![a-zA-Z]|%{1,2}[a-z]\w+\b(?![ \t]*[)\],])).*", re.MULTILINE)


def read_statements(path: Path) -> list[ast.stmt]:
    """A notebook's cells are read in order, and one that is not Python is passed over."""
    try:
        if path.suffix.lower() != ".ipynb":
            return _parse(decode_source(path.read_bytes()))
        cells = [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]
        texts = ["".join(cell["source"]).replace("\r\n", "\n") for cell in cells]
    except SyntaxError as error:
        raise ModelError(
            f"{path.name} is not valid Python at line {error.lineno or 1}: {error.msg}"
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path.name} cannot be read as UTF-8 Python or as a notebook: {error}") from None
    statements: list[ast.stmt] = []
    lines: list[str] = []
    for text in texts:
        try:
            statements += [ast.increment_lineno(statement, len(lines)) for statement in _parse(text)]
        except SyntaxError:
            continue
        lines += [f"{line}\n" for line in text.split("\n")]
    # A traceback would otherwise quote the notebook's JSON in place of the line of code.
    linecache.cache[str(path)] = (0, None, lines, str(path))
    return statements


def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except SyntaxError:
        return ast.parse(SHELL_OR_MAGIC.sub(r"\1pass", text)).body
