"""The plain text of conversations, from which a vocabulary is made or checked."""

from collections.abc import Iterator
from itertools import compress

import numpy as np
from numpy.typing import NDArray

from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.training.data import tokenizing
from gptserve_model.training.data.conversations.corpus import ConversationFiles
from gptserve_model.training.data.conversations.dialogue import read_dialogues
from gptserve_model.training.data.conversations.holding_out import SUMMARY, split_conversations, summary_of
from gptserve_model.training.data.texts import Part, TextFile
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


def new_tokenizer(files: ConversationFiles, settings: TrainSettings) -> Tokenizer:
    """The tokenizer that a new model would get for the text of the conversations that it learns."""
    is_learnt = _learnt(files, settings)

    def parts() -> Iterator[Part]:
        return ((True, text) for text in compress(plain_texts(files.training), is_learnt))

    if settings.tokenizer == "bpe":
        return tokenizing.by_bpe(parts, settings.vocab_size or DEFAULT_VOCAB_SIZE).tokenizer
    characters = tokenizing.Characters()
    for piece in tokenizing.composed_pieces(parts()):
        characters.add(piece)
    return Tokenizer.from_characters(*characters)


def _learnt(files: ConversationFiles, settings: TrainSettings) -> NDArray[np.bool_]:
    """Which conversations are not held out. Those that turn out too long can still move a few across."""
    summaries = (
        summary_of(dialogue, group is files.validation)
        for group in (files.training, files.validation)
        for _, dialogue in read_dialogues(group)
    )
    table = np.fromiter(summaries, SUMMARY)
    return np.isin(
        np.arange(len(table)), split_conversations(table, settings, bool(files.validation)).training
    )
