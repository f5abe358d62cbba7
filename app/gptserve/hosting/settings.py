"""The options of a loaded model: those of its runner, and those that no backend needs to know."""

from pydantic import Field, field_validator

from gptserve.backends.settings import RunnerSettings
from gptserve_model.chat.template_setting import TemplateSource, template_source


class EngineSettings(RunnerSettings):
    """What `gptserve.load` takes, and the commands that chat."""

    chat_template: TemplateSource | None = Field(
        None, description="A Jinja file, to replace the model's chat template."
    )

    _read_the_template = field_validator("chat_template", mode="before")(template_source)
