"""Decides whether a run's files hold conversations or plain text, by the first records of each."""

import logging
import re
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Literal

from gptserve_model.errors import TextError
from gptserve_model.training.data.compression import unpacked_name
from gptserve_model.training.data.conversations.layouts import LAYOUTS, is_conversation, no_layout_error
from gptserve_model.training.data.conversations.records import Record, read_records
from gptserve_model.training.data.file_kinds import JSON_LINES
from gptserve_model.training.data.texts import TextFile
from gptserve_model.training.settings import TrainSettings

log = logging.getLogger(__name__)

Kind = Literal["empty", "text", "conversations", "both"]
START_CHARACTERS = 4096  # Set by hand, to reach past an id and other short fields.
INSPECTED_RECORDS = 8  # Set by hand. A faulty first record must not make raw text of all the others.
OPENS_RECORD = re.compile(r"[\s\ufeff]*(\[\s*)?\{")
LAYOUT_FIELD = re.compile(r"""["'](messages|conversations|instruction|completion|answer)["']\s*:""")
TABLE_SUFFIXES = (".csv", ".tsv")


def holds_conversations(files: list[TextFile], settings: TrainSettings, is_chat_model: bool) -> bool:
    """Records that have the text field too are conversations only for a run that is plainly about chat."""
    if settings.read_as:
        return settings.read_as == "conversations"
    first: dict[Kind, TextFile] = {}
    for file in files:
        first.setdefault(_kind_of(file, settings.text_field), file)
    if "conversations" in first and "text" in first:
        raise TextError(
            f"{first['conversations'].name} holds conversations and {first['text'].name} holds plain text, "
            "and a run takes one kind; name only one of them, or train on the text first and give that "
            "model as --init"
        )
    for_chat = is_chat_model or settings.lora or settings.chat_template
    wants_conversations = bool(for_chat) and "text_field" not in settings.model_fields_set
    if "text" in first and wants_conversations:
        _check_meant_as_text(first["text"], settings.text_field)
    if "both" not in first or "conversations" in first or "text" in first:
        return "conversations" in first
    kinds = ("conversations", "text") if wants_conversations else ("text", "conversations")
    log.warning(
        "%s has conversations and also the field %r. It is read as %s; the other way is --read-as %s.",
        first["both"].name, settings.text_field, *kinds,
    )  # fmt: skip
    return wants_conversations


def _check_meant_as_text(file: TextFile, text_field: str) -> None:
    """In a run about chat, records or a table were probably meant as conversations."""
    if unpacked_name(file.name).suffix.lower() in TABLE_SUFFIXES:
        log.warning(
            "%s is learnt as raw text. To learn it as conversations, save it as JSON Lines.", file.name
        )
        return
    records, _ = _first_records(file)
    if any(is_conversation(record.value) for record in records):
        log.warning(
            "%s is learnt as raw text, since it is not named .jsonl or .json. To learn its conversations, "
            "give --read-as conversations.", file.name,
        )  # fmt: skip
    elif not file.json_lines and (records or is_json(file.name)):
        log.warning("%s is learnt as raw text, since its first records have no %s.", file.name, LAYOUTS)
    elif records and isinstance(fields := records[0].value, dict) and text_field not in fields:
        raise TextError(f"{records[0].where}: {no_layout_error(fields)}; for plain text, give --text-field")


def may_hold_conversations(path: Path) -> bool:
    """For a file of a folder. One that cannot be read may, and reading it will then give the cause."""
    try:
        return _kind_of(TextFile(path, path, None, False), "") == "conversations"
    except TextError:
        return True


def is_json(path: Path) -> bool:
    return unpacked_name(path).suffix.lower() in (".json", *JSON_LINES)


def _kind_of(file: TextFile, text_field: str) -> Kind:
    is_piped = file.path != file.name
    if not (is_piped or is_json(file.name)):
        return "text" if file.path.stat().st_size else "empty"
    start = _start_of(file)
    if "".join(start.split()) in ("", "[]"):
        return "empty"
    records, fault = _first_records(file)
    talks = [record.value for record in records if is_conversation(record.value)]
    if talks:
        return "both" if all(isinstance(talk.get(text_field), str) for talk in talks) else "conversations"
    if fault and LAYOUT_FIELD.search(start):  # As raw text, a broken array would teach the model its JSON.
        raise fault
    return "text"


def _first_records(file: TextFile) -> tuple[list[Record], TextError | None]:
    """The first records of a file that seems to be JSON, and any error that ended the reading."""
    found: list[Record] = []
    if is_json(file.name) or OPENS_RECORD.match(_start_of(file)):
        try:
            with closing(read_records(file)) as records:
                for record in islice(records, INSPECTED_RECORDS):
                    found.append(record)
        except TextError as fault:
            return found, fault
    return found, None


def _start_of(file: TextFile) -> str:
    with file.open() as text:
        return text.read(START_CHARACTERS)
