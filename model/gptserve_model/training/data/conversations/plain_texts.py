"""The plain text of conversations, from which a vocabulary is made or checked."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from gptserve_model.storage.files import writing
from gptserve_model.tokenizers.tokenizer import END_OF_TEXT, Tokenizer
from gptserve_model.training.data import tokenizing
from gptserve_model.training.data.conversations.dialogue import read_dialogues
from gptserve_model.training.data.texts import TextFile, open_texts
from gptserve_model.training.data.token_cache import DEFAULT_VOCAB_SIZE
from gptserve_model.training.settings import TrainSettings


def plain_texts(files: list[TextFile]) -> Iterator[str]:
    """Each conversation, much as the plain template writes it."""
    for _, dialogue in read_dialogues(files):
        turns = [str(tool.for_template()) for tool in dialogue.tools]
        for message in dialogue.messages:
            calls = "".join(call.function.model_dump_json() for call in message.tool_calls or ())
            turns.append(f"{message.role.title()}:\n{message.content or ''}{calls}")
        yield "\n\n".join(turns)


def characters_in(files: list[TextFile]) -> set[str]:
    characters: set[str] = set()
    for text in plain_texts(files):
        characters.update(text)
    return characters


def new_tokenizer(files: list[TextFile], settings: TrainSettings) -> Tokenizer:
    """The tokenizer that a new model would get for the text of these conversations."""
    with tempfile.TemporaryDirectory(prefix="gptserve-") as folder:
        path = Path(folder, "conversations.txt")
        with writing(path), path.open("w", encoding="utf-8") as file:
            file.writelines(text.replace("\0", "") + END_OF_TEXT for text in plain_texts(files))
        with open_texts([path], None, settings.text_field) as texts:
            if settings.tokenizer == "bpe":
                return tokenizing.by_bpe(texts, settings.vocab_size or DEFAULT_VOCAB_SIZE)[0]
            return tokenizing.by_character(texts)[0]
