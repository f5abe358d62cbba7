"""Joins the chat templates of a model that has several, so that a checkpoint needs to keep only one."""

import re


def as_one_template(named: dict[str, str]) -> str | None:
    """Of a model's named templates, `tool_use` for a conversation with tools and `default` for any other."""
    if not {"default", "tool_use"} <= named.keys():
        return named.get("default", named.get("tool_use"))
    # Jinja drops a line break after a tag and at a template's end, and the + keeps the spaces before a tag.
    default, tool_use = (re.sub(r"\r?\n\Z", "", named[name]) for name in ("default", "tool_use"))
    return (
        "{% if tools or messages | selectattr('tool_calls', 'defined') | list %}"
        + "{% set tools = tools or [] %}\n" + tool_use + "{%+ else %}\n" + default + "{%+ endif %}"
    )  # fmt: skip
