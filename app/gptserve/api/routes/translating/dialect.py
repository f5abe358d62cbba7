"""A turn as a list of blocks, each of which starts, grows and ends before the next."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from gptserve.api.streaming.dialect import NamedEventsDialect
from gptserve.engine.chat.parts import CallArguments, CallEnd, CallStart, Reasoning, Text
from gptserve.engine.chat.turns import Turn
from gptserve.engine.results import Completion, Delta

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    """The reasoning, the text or one call of a turn. A call's text is its arguments."""

    kind: BlockKind
    index: int
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    complete: bool = False  # It stays false if the answer was cut short inside this block.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockDialect(NamedEventsDialect):
    """Keeps a turn's blocks. A subclass gives the events for each step, and the body of the whole turn."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._blocks: list[Block] = []
        self._open: Block | None = None

    @abstractmethod
    def block_started(self, block: Block) -> list[object]: ...

    @abstractmethod
    def block_grew(self, block: Block, piece: str) -> list[object]: ...

    @abstractmethod
    def block_ended(self, block: Block) -> list[object]: ...

    @abstractmethod
    def finished(self, end: Completion) -> object:
        """The body for the turn, once all of its blocks have ended."""

    def whole(self, answers: Sequence[Completion]) -> object:
        """A whole answer takes the way of a stream with one delta, so that the two cannot differ."""
        (answer,) = answers
        self.events(0, answer)
        return self.finished(answer)

    def events(self, index: int, delta: Delta) -> list[object]:
        events: list[object] = []
        for part in self._turn.splitter.split(delta):
            match part:
                case Text():
                    events += self._extend("text", part.text)
                case Reasoning():
                    events += self._extend("reasoning", part.text)
                case CallStart():
                    events += self._start("call", part.id, part.name)
                case CallArguments():
                    events += self._extend("call", part.text)
                case CallEnd():
                    events += self._end(complete=True)
        if isinstance(delta, Completion):
            if not self._blocks:  # Programs take the first block without looking.
                events += self._start("text")
            events += self._end(complete=self._turn.splitter.finish_reason(delta) != "length")
        return events

    def _start(self, kind: BlockKind, call_id: str = "", name: str = "") -> list[object]:
        events = self._end(complete=True)
        self._open = Block(kind, len(self._blocks), call_id, name)
        self._blocks.append(self._open)
        return events + self.block_started(self._open)

    def _extend(self, kind: BlockKind, piece: str) -> list[object]:
        events = [] if self._open and self._open.kind == kind else self._start(kind)
        block = self._blocks[-1]
        block.pieces.append(piece)
        return events + self.block_grew(block, piece)

    def _end(self, complete: bool) -> list[object]:
        block, self._open = self._open, None
        if block is None:
            return []
        block.complete = complete
        return self.block_ended(block)
