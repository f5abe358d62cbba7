"""The examples of many conversations, in files that are written as a stream and read through a mapping."""

import json
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO, overload

import numpy as np
from numpy.typing import NDArray

from gptserve_model.progress import working
from gptserve_model.training.data.conversations.dialogue import read_dialogues
from gptserve_model.training.data.conversations.holding_out import SUMMARY, summary_of
from gptserve_model.training.data.conversations.omissions import Omissions
from gptserve_model.training.data.conversations.rendering import Renderer
from gptserve_model.training.data.examples import Example
from gptserve_model.training.data.texts import TextFile

# `end` counts the examples of this conversation and of all before it. `tokens` counts only its own.
CONVERSATION = np.dtype([("end", "<i8"), ("tokens", "<i8"), ("summary", SUMMARY)])
ARRAYS = {
    "tokens": np.dtype("<u4"),
    "has_loss": np.dtype("?"),
    "ends": np.dtype("<i8"),
    "table": CONVERSATION,
}


def write_store(
    create: Callable[[str], IO[bytes]], renderer: Renderer, files: list[TextFile], validation: list[TextFile]
) -> None:
    """Render the conversations of the files into the ones that `create` opens by name."""
    # This first pass finds a bad line at once, and not after minutes of rendering.
    with working("Reading the conversations"):
        omissions = Omissions(conversations=sum(1 for _ in read_dialogues(files + validation)))
    with ExitStack() as stack:
        advance = stack.enter_context(working("Rendering the conversations", omissions.conversations))
        out = {name: stack.enter_context(create(name)) for name in ARRAYS}
        token_count = example_count = 0
        renderings = (
            (group is validation, *one)
            for group in (files, validation)
            for one in renderer.render(read_dialogues(group))
        )
        for is_validation, where, dialogue, rendering in renderings:
            for kind in rendering.omitted:
                omissions.add(kind, where)
            omissions.needed_context = max(omissions.needed_context, rendering.excess_length)
            first_token = token_count
            for example in rendering.examples:
                token_count += len(example.ids)
                example_count += 1
                for name, values in (("tokens", example.ids), ("has_loss", example.has_loss)):
                    out[name].write(values.astype(ARRAYS[name]).tobytes())
                out["ends"].write(np.array(token_count, ARRAYS["ends"]).tobytes())
            if rendering.examples:
                row = (example_count, token_count - first_token, summary_of(dialogue, is_validation))
                out["table"].write(np.array(row, CONVERSATION).tobytes())
            advance()
    with create("omissions.json") as file:
        file.write(json.dumps(omissions.model_dump()).encode())


class Store:
    """The files that `write_store` made."""

    def __init__(self, folder: Path) -> None:
        self._tokens, self._has_loss, self._ends, self.table = (
            np.memmap(folder / name, kind, "r") if (folder / name).stat().st_size else np.zeros(0, kind)
            for name, kind in ARRAYS.items()
        )
        self.omissions = Omissions(**json.loads((folder / "omissions.json").read_bytes()))
        self.longest = int(np.diff(self._ends, prepend=0).max(initial=0))

    def examples(self, conversation: int) -> list[Example]:
        first = int(self.table["end"][conversation - 1]) if conversation else 0
        examples = []
        for number in range(first, int(self.table["end"][conversation])):
            span = slice(self._ends[number - 1] if number else 0, self._ends[number])
            examples.append(Example(self._tokens[span].astype(np.int64), np.array(self._has_loss[span])))
        return examples

    @property
    def arrays(self) -> list[NDArray[np.generic]]:
        """All that decides the examples."""
        return [self._tokens, self._has_loss, self._ends, np.ascontiguousarray(self.table["end"])]


class Conversations(Sequence[Sequence[Example]]):
    """Some of a store's conversations, each as its examples."""

    def __init__(self, store: Store, numbers: NDArray[np.intp]) -> None:
        self._store, self._numbers = store, numbers
        self.sizes: NDArray[np.int64] = store.table["tokens"][numbers]  # These count all examples' tokens.

    def __len__(self) -> int:
        return len(self._numbers)

    @overload
    def __getitem__(self, index: int) -> Sequence[Example]: ...
    @overload
    def __getitem__(self, index: slice) -> "Conversations": ...
    def __getitem__(self, index: int | slice) -> "Sequence[Example] | Conversations":
        if isinstance(index, slice):
            return Conversations(self._store, self._numbers[index])
        return self._store.examples(int(self._numbers[index]))
