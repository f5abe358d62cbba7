"""The docs name only tests that exist."""

import re
from pathlib import Path

HERE = Path(__file__).parent


def test_every_promise_has_its_test():
    named = re.findall(r"`(\w+/)?(\w+)::(\w+)`", (HERE.parent / "docs" / "promises.md").read_text())
    named.remove(("", "file", "test"))
    assert len(named) > 50
    missing = [
        (file, test)
        for folder, file, test in named
        if f"def test_{test}(" not in (HERE / f"{folder}test_{file}.py").read_text(encoding="utf-8")
    ]
    assert not missing
