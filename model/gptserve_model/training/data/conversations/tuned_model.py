"""Gives a model what it needs to be taught conversations: a chat template, and a token at which it stops."""

import logging
import re
from collections.abc import Callable
from dataclasses import replace

from gptserve_model.chat.plain_template import plain_template
from gptserve_model.chat.prompts import ChatPrompts
from gptserve_model.chat.template_files import with_template
from gptserve_model.chat.turn_end import turn_end
from gptserve_model.errors import ChatError
from gptserve_model.info import ModelInfo

log = logging.getLogger(__name__)

END_OF_TEXT_BYTE = "\x03"  # This is ASCII's own end of text, which any byte-level tokenizer can spell.
UNKNOWN_NAME = re.compile("unk", re.IGNORECASE)


def ready_to_chat(model: ModelInfo, template: str | None, characters: Callable[[], set[str]]) -> ModelInfo:
    """The model with `template`, its own or the plain one, and with the end of a turn among its EOS ids.

    `characters` gives those that the conversations use. It is called only for a model with no special tokens.
    """
    assert model.tokenizer
    tokenizer = model.tokenizer
    if template:
        model = with_template(model, template)
    if model.defaults.chat_template:
        end = turn_end(ChatPrompts(model), model.defaults.eos_ids).token
    else:
        end = next(iter(model.defaults.eos_ids), None)
    if end is None:
        end = _spare_token(model, characters)
        log.info(
            "The model has no EOS token, so it is taught to end an answer with %a.", tokenizer.label(end)
        )
    elif end not in model.defaults.eos_ids:
        log.warning(
            "The chat template ends a turn with %s, so the model will now stop there too. If it is a base "
            "model that has never written that token, --lora may not be enough to teach it.",
            tokenizer.label(end),
        )
    if end not in model.defaults.eos_ids:
        eos_ids = (*model.defaults.eos_ids, end)
        model = replace(model, defaults=model.defaults.model_copy(update={"eos_ids": eos_ids}))
    if not model.defaults.chat_template:
        log.info("The model has no chat template, so it gets a plain one, which is saved with it.")
        model = with_template(model, plain_template(tokenizer, end))
    return model


def _spare_token(model: ModelInfo, characters: Callable[[], set[str]]) -> int:
    """A special token, or else a sign that no conversation has, and if possible one that is rare in text."""
    tokenizer = model.tokenizer
    assert tokenizer
    special = [id_ for id_ in sorted(tokenizer.special_ids) if not UNKNOWN_NAME.search(tokenizer.label(id_))]
    if special:
        return next((id_ for id_ in special if id_ != model.defaults.bos_id), special[0])
    used = characters() | set(model.defaults.chat_template or ":")
    labels = {tokenizer.label(id_): id_ for id_ in sorted(tokenizer.ids, reverse=True)}
    spare = [
        one for one in labels if len(one) == 1 and one not in used and not (one.isalnum() or one.isspace())
    ]
    if not spare:
        raise ChatError(
            f"{model.name} has no EOS token, and the conversations use every sign that could end an answer "
            "in its place; take one sign out of them, or save the model with eos_ids"
        )
    return labels[min(spare, key=lambda one: (one != END_OF_TEXT_BYTE, one in ".,;:!?'\"-()", one))]
