"""The loop of a chat: read a message or a command, and stream the answer."""

import re

from gptserve.cli.chat.console import Console
from gptserve.cli.chat.history import History
from gptserve.engine.chat.parts import Reasoning, Text
from gptserve.engine.engine import Engine
from gptserve.engine.results import Completion
from gptserve_model.errors import GptserveError

# A path such as /etc/hosts is no command.
COMMAND = re.compile(r"/([a-z]+|\?)(?:\s+(.*))?", re.DOTALL)
HELP = '''/clear         Forget the conversation
/system TEXT   Replace the system prompt, or remove it
/exit          End, as Ctrl-D does
"""            Begin or end a message of several lines
Ctrl-C         Stop an answer, and keep the chat'''


def converse(engine: Engine, history: History) -> bool:
    """Chat until the input ends. Returns False if piped input had a message that got no answer."""
    console, all_answered = Console(), True
    if console.interactive:
        console.note(f"Chatting with {engine.model.name}. /help lists the commands, and Ctrl-D ends.\n")
    while True:
        try:
            line = console.read_line()
            if line.rstrip() in ("/exit", "/quit", "/bye"):
                return all_answered
            if command := COMMAND.fullmatch(line.rstrip()):
                _obey(history, console, command[1], command[2] or "")
            elif (message := console.read_message(line)).strip():
                _answer(engine, history, console, message)
            else:
                continue
        except UnicodeDecodeError:
            raise GptserveError("the input is not UTF-8 text; save it as that, or convert it") from None
        except EOFError:
            if console.interactive:
                console.note()
            return all_answered
        except KeyboardInterrupt:
            if not console.interactive:
                raise
            console.note()
            continue
        except GptserveError as error:
            if engine.status != "ok":
                raise
            console.note(f"error: {error}")
            all_answered = console.interactive
        if console.interactive:
            console.note()


def _obey(history: History, console: Console, command: str, argument: str) -> None:
    match command, argument:
        case "clear", "":
            history.exchanges.clear()
            console.note("The conversation is cleared.")
        case "system", _:
            history.system = console.read_message(argument)
            console.note(f"The system prompt is {'replaced' if history.system else 'removed'}.")
        case "help" | "?", "":
            console.note(HELP)
        case _:
            which = f"/{command} that takes a text" if argument else f"/{command}"
            raise GptserveError(f"there is no command {which}; see /help, or put a space before a message")


def _answer(engine: Engine, history: History, console: Console, question: str) -> None:
    """An answer that is interrupted stays in the history as far as it was shown."""
    (request, splitter), dropped = history.prepare(question)
    if dropped:
        forgotten = "the oldest exchange is" if dropped == 1 else f"the {dropped} oldest exchanges are"
        console.note(f"The context of {history.context} tokens is nearly full, so {forgotten} forgotten.")
    text = ""
    try:
        engine.submit(request)
        for delta in engine.follow(request):
            for part in splitter.split(delta):
                if isinstance(part, Reasoning):
                    console.reasoning(part.text)
                elif isinstance(part, Text):
                    text += part.text
                    console.answer(part.text)
    finally:
        engine.cancel(request)
        console.end_answer()
        if text:
            history.exchanges.append((question, text))
    if isinstance(delta, Completion) and delta.finish_reason == "length":
        is_full = delta.usage.prompt_tokens + delta.usage.completion_tokens >= history.context
        console.note(
            f"The answer was cut short: {'the context is full' if is_full else 'it reached its limit'}."
        )
