"""The plain text of conversations, from which a vocabulary is made or checked."""

from collections.abc import Iterator

from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.data import tokenizing
from gptserve_model.training.data.conversations.dialogue import read_dialogues
from gptserve_model.training.data.texts import TextFile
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
    if settings.tokenizer == "bpe":
        vocab_size = settings.vocab_size or DEFAULT_VOCAB_SIZE
        return tokenizing.by_bpe(lambda: ((True, text) for text in plain_texts(files)), vocab_size).tokenizer
    characters = tokenizing.Characters()
    for piece in tokenizing.composed_pieces((True, text) for text in plain_texts(files)):
        characters.add(piece)
    return Tokenizer.from_characters(*characters)
