"""A chat's input and output. Answers go to standard output, and all else to standard error."""

import io
import os
import sys
from contextlib import suppress

from gptserve.cli.terminal import without_control_characters, write_output

QUOTES = '"""'
DIM, PLAIN = "\x1b[2m", "\x1b[0m"


class Console:
    """Reads messages, with line editing on a terminal, and keeps reasoning and notes apart from answers."""

    def __init__(self) -> None:
        self.interactive = sys.stdin.isatty()
        self._dims = (
            sys.stderr.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        )
        self._reasoning = self._answering = False
        if isinstance(sys.stdin, io.TextIOWrapper):
            if self.interactive:  # Erasing a character can leave some of its bytes behind.
                sys.stdin.reconfigure(errors="replace")
            else:  # A pipe is UTF-8, as our output is, and may have any system's line ends.
                sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
        if self.interactive and sys.stdout.isatty():
            _enable_line_editing()

    def read_line(self, prompt: str = ">>> ") -> str:
        """Raises EOFError at the end of the input, and UnicodeDecodeError if a pipe is not UTF-8."""
        if self.interactive and sys.stdout.isatty():
            return input(prompt)
        if self.interactive:  # `input` would write the prompt among the answers.
            print(prompt, end="", file=sys.stderr, flush=True)
        return input()

    def read_message(self, line: str) -> str:
        """The message that begins on this line: the line itself, or all that is between triple quotes."""
        if not line.startswith(QUOTES):
            return line
        text = line.removeprefix(QUOTES)
        with suppress(EOFError):
            while not text.rstrip().endswith(QUOTES):
                text += "\n" + self.read_line("... ")
        return text.rstrip().removesuffix(QUOTES).strip("\n")

    def reasoning(self, text: str) -> None:
        self._aside(text if self._reasoning else f"Thinking: {text}")
        self._reasoning = True

    def answer(self, text: str) -> None:
        self._end_reasoning()
        self._answering = True
        write_output(_printable(text))

    def end_answer(self) -> None:
        """An empty answer gets its line too, so that a program can count them."""
        self._end_reasoning()
        if self._answering or not self.interactive:
            write_output("\n")
        self._answering = False

    def note(self, text: str = "") -> None:
        self._aside(f"{text}\n")

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning = False
            self._aside("\n\n")

    def _aside(self, text: str) -> None:
        text = _printable(text)
        print(f"{DIM}{text}{PLAIN}" if self._dims else text, end="", file=sys.stderr, flush=True)


def _printable(text: str) -> str:
    """A pipe may end at a terminal too, as with `tee`. Windows' line ends become plain ones."""
    return without_control_characters(text.replace("\r", ""))


def _enable_line_editing() -> None:
    with suppress(ImportError):  # Windows has no readline, and its console edits lines by itself.
        import readline

        if "libedit" not in (readline.__doc__ or ""):
            readline.parse_and_bind("set enable-bracketed-paste on")  # A pasted text is then one message.
            readline.parse_and_bind("set disable-completion on")
