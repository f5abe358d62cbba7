"""The option --chat-template, which serving and training share."""

from typing import Any, NewType

TemplateSource = NewType("TemplateSource", str)  # A user names a file, and the setting holds its text.


def template_source(given: Any) -> str | None:
    """A validator that reads the file, and checks the template in it."""
    if given is None:
        return None
    from gptserve_model.chat.template_files import read_template  # --help should not wait for tokenizers.

    return read_template(given)
