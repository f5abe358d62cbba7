"""Makes a command's flags and help from the pydantic models that it takes."""

import inspect
from collections.abc import Callable, Collection
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo
from typer.core import TyperCommand

from gptserve.api.settings import AccessSettings, ServerSettings
from gptserve.backends.settings import RunnerSettings
from gptserve.engine.options import GenerationOptions
from gptserve.hosting.settings import EngineSettings
from gptserve_model.errors import GptserveError, first_problem
from gptserve_model.importing.settings import ImportSettings, flag

Command = Callable[..., None]
MODEL_HELP = (
    "A checkpoint, a Hugging Face folder or a hub name, NAME[@REVISION]. By default, the bundled shakespeare."
)
Out = Annotated[Path, typer.Option(help="The checkpoint to write, ending in .safetensors.")]
Overwrite = Annotated[
    bool, typer.Option("--overwrite", help="Replace the file if it exists and is not an input.")
]
METAVARS = {
    "int": "N",
    "float": "X",
    "ByteSize": "SIZE",
    "dict": "JSON",
    "Path": "FILE",
    "TemplateSource": "FILE",
    "SecretStr": "KEY",
    "IPvAnyNetwork": "ADDRESS",
}
# In --help, a flag goes under the first of these classes that its command takes and that has its field.
GROUPS: dict[type[BaseModel], str] = {
    GenerationOptions: "Generation",
    AccessSettings: "Address and access",
    RunnerSettings: "Running the model",
    EngineSettings: "Running the model",
    ServerSettings: "Requests and the log",
    ImportSettings: "A checkpoint that other code saved",
}


class GroupedCommand(TyperCommand):
    """Lists flags under their groups. Typer does that only with rich, which `--help` should not wait for."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            title: [] for title in ("Arguments", "Options", *GROUPS.values())
        }
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                usual = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[getattr(parameter, "rich_help_panel", None) or usual].append(record)
        for title, records in sections.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)


def flags(
    parameter: str, kind: type[BaseModel], show_defaults: bool = True, only: Collection[str] = ()
) -> Callable[[Command], Command]:
    """Replace the command's `parameter` by one flag for each field of `kind`, or for `only` some."""
    chosen = {name: field for name, field in kind.model_fields.items() if not only or name in only}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def run(**values: Any) -> None:
            own = {name: values.pop(name) for name in chosen}
            given = {name: value for name, value in own.items() if value is not None}
            try:
                values[parameter] = kind(**given)
            except ValidationError as error:
                field, message = first_problem(error)
                raise GptserveError(f"{flag(field or parameter)}: {message}") from None
            command(**values)

        kept = [p for p in inspect.signature(command).parameters.values() if p.name != parameter]
        declared = inspect.get_annotations(kind)  # Its own fields are listed before those that it inherits.
        fields = sorted(chosen.items(), key=lambda item: item[0] not in declared)
        added = [_parameter(name, field, _group(kind, name), show_defaults) for name, field in fields]
        run.__signature__ = inspect.Signature([*kept, *added])  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in [*kept, *added]}
        return run

    return decorate


def _group(kind: type[BaseModel], name: str) -> str | None:
    return next(
        (GROUPS[base] for base in GROUPS if issubclass(kind, base) and name in base.model_fields), None
    )


def _parameter(name: str, field: FieldInfo, group: str | None, show_default: bool) -> inspect.Parameter:
    """Values stay text here: pydantic converts and checks them, as it does for the other interfaces."""
    is_list = list in map(get_origin, (field.annotation, *get_args(field.annotation)))
    kind: Any = bool if field.annotation is bool else list[str] if is_list else str
    default = (
        f" [default: {'on' if kind is bool else field.default}]" if field.default and show_default else ""
    )
    option = typer.Option(
        f"{flag(name)}/{flag(f'no_{name}')}" if field.default is True else flag(name),
        help=f"{field.description}{default}",
        metavar=None if kind is bool else _metavar(field.annotation),
        rich_help_panel=group,
    )
    annotation = Annotated[kind | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _metavar(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(get_args(annotation))
    if get_origin(annotation) in (Annotated, list):
        return _metavar(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return "|".join(_metavar(part) for part in get_args(annotation) if part is not NoneType)
    return METAVARS.get(annotation.__name__, "TEXT")
