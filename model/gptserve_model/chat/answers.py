"""The tokens that a model must write after a served prompt, to give a certain answer and stop."""

from dataclasses import dataclass, replace
from typing import Literal

from gptserve_model.chat.formats import TAG, ReasoningFormat
from gptserve_model.chat.history import Message
from gptserve_model.chat.learning import ANSWER, ANSWERED, ASKED, QUESTION
from gptserve_model.chat.prompts import ChatPrompts, Conversation, ReasoningState, Rendered
from gptserve_model.chat.turn_end import turn_end
from gptserve_model.errors import ChatError
from gptserve_model.info import ModelInfo

Part = Literal["system", "reasoning", "text"]


@dataclass(frozen=True)
class Exchange:
    """A served prompt, and the answer to it up to and with its end of turn."""

    prompt: list[int]
    answer: list[int]
    unwritten: list[Part]  # The template has no place for these.


class Answers:
    """Finds each answer in what the template writes. The model's EOS ids must include its end of turn."""

    def __init__(self, prompts: ChatPrompts, model: ModelInfo) -> None:
        assert model.tokenizer
        eos_ids = model.defaults.eos_ids
        self._prompts = prompts
        self._tokenizer = model.tokenizer
        self._eos_ids = frozenset(eos_ids)
        self._end = turn_end(prompts, eos_ids)

    def exchange(self, answered: Conversation, prompt: Rendered | None, whole: Rendered | None) -> Exchange:
        """The tokens of the last message, and of its prompt. Either text is rendered unless it is given."""
        prompts, asked, answer = self._prompts, before_answer(answered), answered.messages[-1]
        prompt = prompt or prompts.render(asked)
        prompt_ids = prompts.tokenize(prompt)
        if not prompt_ids:
            raise ChatError("the model's chat template made an empty prompt of them")
        thought, text = str(answer.get("reasoning_content") or "").strip(), answer["content"].strip()
        whole = whole or prompts.render(answered)
        said = Rendered(whole.text.removeprefix(prompt.text), whole.escaped.removeprefix(prompt.escaped))
        follows = whole.text.startswith(prompt.text) and whole.escaped.startswith(prompt.escaped)
        if not follows:
            said = self._on_its_own(asked, answer)
        if prompts.reasoning:
            said = self._with_reasoning(said, thought, prompts.reasoning_after(asked, prompt_ids), follows)
        ids, rest = self._ids_after(prompt, prompt_ids, self._without_closing_turn(said))
        self._check_nothing_follows(answer, ids, rest)

        first = asked.messages[0]
        written: dict[Part, bool] = {
            "system": first["role"] != "system" or first["content"].strip() in prompt.text,
            "reasoning": self._has_thought(said, thought),
            "text": text in said.text,
        }
        unwritten = [part for part, is_written in written.items() if not is_written]
        return Exchange(prompt_ids, ids, unwritten)

    def with_reasoning_apart(self, answer: Message) -> Message:
        """Reasoning that was saved within the content moves to its own field, as the server would give it."""
        markers, content = self._prompts.reasoning, answer["content"].lstrip()
        if not markers or answer.get("reasoning_content"):
            return answer
        thought, closing, text = content.partition(markers.closing)
        # Where the prompt opens the reasoning, only its closing marker was saved.
        if not (closing and (thought.startswith(markers.opening) or thought.endswith("\n"))):
            return answer
        thought = thought.removeprefix(markers.opening).strip()
        return answer | {"content": text.lstrip(), "reasoning_content": thought, "thinking": thought}

    def _has_thought(self, said: Rendered, thought: str) -> bool:
        """Whether the reasoning, if there is any, is written, and before the marker that ends it."""
        markers = self._prompts.reasoning
        return thought in (said.text.rpartition(_closing_tag(markers))[0] if markers else said.text)

    def _without_closing_turn(self, said: Rendered) -> Rendered:
        """Some templates close each conversation with a turn of their own, and do not end calls before it."""
        assert self._end.token is not None
        end = self._tokenizer.label(self._end.token)
        after_end = self._end.text.partition(end)[2]
        is_turn = end in after_end and after_end.strip() != end
        return said.without_suffix(after_end) if is_turn else said

    def _on_its_own(self, asked: Conversation, answer: Message) -> Rendered:
        """The answer after a bare question, for a template that changes a prompt once it is answered."""
        bare = replace(asked, messages=[ASKED])
        opened, plain, whole = map(
            self._prompts.render, (bare, _answered(bare, ANSWERED), _answered(bare, answer))
        )
        header = _after_question(opened.text)
        headers = [header, _after_question(plain.text).partition(ANSWER)[0], header.rstrip()]
        if markers := self._prompts.reasoning:
            headers.insert(1, header.partition(markers.opening)[0].partition(markers.closing)[0])
        text, escaped = _after_question(whole.text), _after_question(whole.escaped)
        for header in headers:
            if text and text.startswith(header):
                return Rendered(text.removeprefix(header), escaped.removeprefix(header))
        raise ChatError("the chat template writes this answer in a way that cannot follow its own prompt")

    def _with_reasoning(self, said: Rendered, thought: str, state: ReasoningState, follows: bool) -> Rendered:
        """Many templates cut reasoning out of every answer, although their models must write and close it."""
        markers = self._prompts.reasoning
        assert markers
        is_closed = state != "open" or _closing_tag(markers) in said.text
        if self._has_thought(said, thought) and is_closed and (follows or state == "possible"):
            return said
        escape = self._prompts.control_tokens.escaped

        def rewritten(turn: str, thought: str) -> str:
            if markers.closing in turn:
                turn = turn.partition(markers.closing)[2].lstrip()
            if state == "over":
                return turn
            # The closing marker may end with the tag that opens an answer's text, which is written once.
            turn = turn.removeprefix(markers.closing.removeprefix(_closing_tag(markers)))
            opening = "" if state == "open" else f"{markers.opening}\n"
            lines = f"{thought}\n" if thought else ""
            return opening + lines + markers.closing + markers.gap + turn

        return Rendered(rewritten(said.text, thought), rewritten(said.escaped, escape(thought)))

    def _ids_after(
        self, prompt: Rendered, prompt_ids: list[int], said: Rendered
    ) -> tuple[list[int], list[int]]:
        """The ids of `said` as far as the token at which the served model stops, and those after it."""
        end, ends = self._end, self._eos_ids & self._prompts.control_tokens.ids
        assert end.token is not None
        ids = self._continuation(prompt, prompt_ids, said)
        last = next((index for index, id_ in enumerate(ids) if id_ in ends), None)
        if last is None:
            # The template writes no end, or an ordinary token, which could merge with the answer's last one.
            ids = [*self._continuation(prompt, prompt_ids, said.without_suffix(end.text)), end.token]
            last = len(ids) - 1
        if early := self._eos_ids.intersection(ids[:last]):
            stop = self._tokenizer.label(min(early))
            raise ChatError(f"an answer holds {stop!a}, at which the served model stops")
        return ids[: last + 1], ids[last + 1 :]

    def _check_nothing_follows(self, answer: Message, ids: list[int], rest: list[int]) -> None:
        """A few templates end a message between an answer's reasoning, its text and its calls."""
        unsaid = self._tokenizer.decode(rest)
        if unsaid in self._end.text:
            return
        said = self._tokenizer.decode(ids)
        names = [call["function"]["name"] for call in answer.get("tool_calls") or ()]
        if any(part in unsaid and part not in said for part in [answer["content"].strip(), *names]):
            end = self._tokenizer.label(ids[-1])
            raise ChatError(
                f"the chat template writes {end} inside an answer, and the served model stops there"
            )

    def _continuation(self, prompt: Rendered, prompt_ids: list[int], said: Rendered) -> list[int]:
        """A model cannot take back the prompt's last token, so an answer that merges with it starts anew."""
        ids = self._prompts.tokenize(Rendered(prompt.text + said.text, prompt.escaped + said.escaped))
        if ids[: len(prompt_ids)] == prompt_ids:
            return ids[len(prompt_ids) :]
        return self._prompts.tokenize(said)


def before_answer(answered: Conversation) -> Conversation:
    """The request to which the last message is the answer."""
    return Conversation(answered.messages[:-1], answered.variables, tools=answered.tools)


def _closing_tag(markers: ReasoningFormat) -> str:
    """The first tag of the closing marker. Any others open the answer's text, so calls come without them."""
    tag = TAG.match(markers.closing)
    return tag[0] if tag else markers.closing


def _answered(asked: Conversation, answer: Message) -> Conversation:
    return replace(asked, messages=[*asked.messages, answer], add_generation_prompt=False)


def _after_question(text: str) -> str:
    return text.partition(QUESTION)[2]
