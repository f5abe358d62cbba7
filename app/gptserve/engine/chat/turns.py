"""The one way from a conversation to engine requests, so that every API gives the same tokens."""

from functools import partial
from typing import NamedTuple

from gptserve.engine.admission import check_fits_context
from gptserve.engine.chat.conversation import ConversationFields
from gptserve.engine.chat.parts import Splitter
from gptserve.engine.decoding.grammar.unique_items import has_sets, without_repeats
from gptserve.engine.engine import Engine
from gptserve.engine.options import NO_LIMIT, GenerationOptions
from gptserve.engine.request import Request


class Turn(NamedTuple):
    """A request that is not yet submitted, and the splitter that all of its deltas must go through."""

    request: Request
    splitter: Splitter


def prepare_chat(
    engine: Engine, conversation: ConversationFields, options: GenerationOptions, choices: int = 1
) -> list[Turn]:
    """A turn for each choice. This waits for the template and compiles grammars, so keep it off the loop."""
    options = chat_options(engine, options)
    prompt = conversation.chat_prompt(engine.chat)
    if options.on_context_full != "slide":  # Cropping would drop the system message and the tools first.
        check_fits_context(prompt, engine.model.context)
    requests = engine.prepare_choices(prompt, options, choices)
    schemas = prompt.turn.calls.schemas if prompt.turn and prompt.turn.calls else {}
    finishers = {
        name: partial(without_repeats, schema)
        for name, schema in schemas.items()
        if schema and has_sets(schema)
    }
    return [Turn(request, Splitter(prompt.turn is not None, finishers)) for request in requests]


def chat_options(engine: Engine, options: GenerationOptions) -> GenerationOptions:
    """The options. Those that were not given are the model's own sampling defaults, and no limit."""
    defaults = {"max_new_tokens": NO_LIMIT, **engine.model.defaults.sampling.given}
    lacking = {name: value for name, value in defaults.items() if name not in options.model_fields_set}
    return options.model_copy(update=lacking) if lacking else options
