"""Reads a .py file or a notebook as a list of statements."""

import ast
import json
import linecache
import logging
import re
import textwrap
from importlib.util import decode_source
from pathlib import Path

from gptserve_model.errors import ModelError

log = logging.getLogger(__name__)
SHELL_OR_MAGIC = r"(?:![a-zA-Z]|%{1,2}[a-z]\w+\b(?![ \t]*[)\],])).*"
# IPython also takes `files = !ls` and `nn.Linear?`.
IPYTHON_LINE = re.compile(
    rf"^([ \t]*)(?:(?:\w+ *= *)?{SHELL_OR_MAGIC}|[\w.]+\?\??$|\?\??[\w.]+$)", re.MULTILINE
)
DEFINITION = re.compile(r"^\s*(?:class|def)\s+(\w+)", re.MULTILINE)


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
    for number, text in enumerate(texts, 1):
        try:
            statements += [ast.increment_lineno(s, len(lines)) for s in _parse(textwrap.dedent(text))]
        except SyntaxError as error:
            if definition := DEFINITION.search(text):  # An earlier draft may be used in its place.
                log.warning(
                    "Code cell %d of %s, which defines %s, is passed over: %s at its line %d.",
                    number, path.name, definition[1], error.msg, error.lineno or 1,
                )  # fmt: skip
            continue
        lines += [f"{line}\n" for line in text.split("\n")]
    # A traceback would otherwise quote the notebook's JSON in place of the line of code.
    linecache.cache[str(path)] = (0, None, lines, str(path))
    return statements


def _parse(text: str) -> list[ast.stmt]:
    try:
        return ast.parse(text).body
    except SyntaxError:
        return ast.parse(IPYTHON_LINE.sub(r"\1pass", text)).body
