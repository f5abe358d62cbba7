"""Learns from a template which token ends the assistant's turn."""

from dataclasses import dataclass
from os.path import commonprefix

from gptserve_model.chat.learning import ANSWER, ANSWERED, ASKED, QUESTION
from gptserve_model.chat.prompts import ChatPrompts, Conversation, Rendered
from gptserve_model.errors import ChatError


@dataclass(frozen=True)
class TurnEnd:
    """What the template writes after a last answer, and the token with which a model should end one."""

    text: str
    token: int | None  # It is None if neither the template nor the model has such a token.


def turn_end(prompts: ChatPrompts, eos_ids: tuple[int, ...]) -> TurnEnd:
    """A token that follows every answer is best, since some templates add an EOS to the last one alone."""
    try:
        last, middle = (
            prompts.render(Conversation([ASKED, ANSWERED, *more], add_generation_prompt=False)).text
            for more in ([], [ASKED])
        )
    except ChatError as error:
        raise ChatError(f"plain questions and answers cannot be rendered: {error}") from None
    if ANSWER not in last:
        raise ChatError("the chat template does not write the assistant's messages")
    last = last.partition(ANSWER)[2]
    middle = middle.partition(ANSWER)[2].partition(QUESTION)[0]

    def control_tokens(text: str) -> list[int]:
        return [id_ for id_ in prompts.tokenize(Rendered(text, text)) if id_ in prompts.control_tokens.ids]

    def stops(text: str) -> list[int]:
        return [id_ for id_ in control_tokens(text) if id_ in eos_ids]

    always = commonprefix([last, middle])  # noqa: RUF071  # These are texts, and not paths.
    # With nothing after an answer, the token that opens the next turn may be the one that ends it.
    candidates = [*stops(always), *control_tokens(always), *stops(last), *control_tokens(last)]
    return TurnEnd(last, next(iter([*candidates, *stops(middle), *eos_ids]), None))
