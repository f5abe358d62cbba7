"""The docs name only tests that exist."""

import re
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent


def test_every_promise_has_its_test():
    named = re.findall(r"`(\w+)::(\w+)`", (HERE.parent / "docs" / "promises.md").read_text())
    named.remove(("file", "test"))
    assert len(named) > 50
    sources = defaultdict(str)
    for path in HERE.rglob("test_*.py"):  # Two folders may each have a file of one name.
        sources[path.stem] += path.read_text(encoding="utf-8")
    assert [(file, test) for file, test in named if f"def test_{test}(" not in sources[f"test_{file}"]] == []
