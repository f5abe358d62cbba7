"""The options of a loaded model: those of its runner, and those that no backend needs to know."""

from typing import Any, NewType

from pydantic import Field, field_validator

from gptserve.backends.settings import RunnerSettings

TemplateSource = NewType("TemplateSource", str)  # A user names a file, and the setting holds its text.


class EngineSettings(RunnerSettings):
    """What `gptserve.load` takes, and the commands that chat."""

    chat_template: TemplateSource | None = Field(
        None, description="A Jinja file, to replace the model's chat template."
    )

    @field_validator("chat_template", mode="before")
    @classmethod
    def _read_the_file(cls, given: Any) -> str | None:
        from gptserve_model.chat.template_files import read_template  # --help should not wait for tokenizers.

        return None if given is None else read_template(given)
