"""Generates one kernel for a row program, and one for the heads that no projection has put in place."""

from gptserve.backends.cuda.row_operations import RowOperations
from gptserve.backends.cuda.row_writer import RowKernel, RowValue, RowWriter
from gptserve.backends.cuda.tiles import row_tile
from gptserve.backends.cuda.workspace import Workspace
from gptserve.backends.lowering.program import (
    Attend,
    Buffer,
    Heads,
    LoadLag,
    RowProgram,
    Rows,
    RowStep,
    Slice,
    StoreLag,
)


def row_program_kernel(program: RowProgram, space: Workspace) -> RowKernel:
    widths = [part.width for step in program.steps for part in step.inputs]
    widths += [step.target.width for step in program.steps if step.target]
    generator = _Generator(program.rows, max(widths), space)
    for step in program.steps:
        generator.step(step)
    return generator.writer.finish()


def heads_kernel(attend: Attend, space: Workspace) -> RowKernel:
    """It normalises and rotates the queries and keys, and stores the keys and values in the pool."""
    generator = _Generator("tokens", max(attend.queries.source.width, attend.values.width), space)
    writer, cache = generator.writer, space.pool.layers[attend.layer]
    slot = generator.slot(sliding=cache.sliding)
    writer.store(generator.heads(attend.queries), writer.row_of(space.queries(attend), "row"))
    writer.store(generator.heads(attend.keys), writer.row_of(cache.keys, slot))
    writer.store(generator.read(attend.values), writer.row_of(cache.values, slot))
    return writer.finish()


class _Generator:
    """Connects the operations to buffers and to the pool."""

    def __init__(self, rows: Rows, widest: int, space: Workspace) -> None:
        self.writer, self._space = RowWriter(rows, row_tile(widest)), space
        self._operations = RowOperations(self.writer, space.weights, space.tables.device)
        # The kernel never reads a buffer that it writes, so it needs no barrier for those.
        self._values: dict[Buffer, RowValue] = {}

    def step(self, step: RowStep) -> None:
        writer, operation, target = self.writer, step.operation, step.target
        inputs = [self.read(part) for part in step.inputs]
        if isinstance(operation, StoreLag):
            writer.store(inputs[0], writer.row_of(self._space.pool.lagged[operation.offset], self.slot()))
            return
        assert target
        if isinstance(operation, LoadLag):
            value = self._lagged(operation)
        else:
            value = self._operations.apply(operation, *inputs)
        self._values[target] = value
        if target.kind != "local":
            writer.store(value, writer.row_of(self._space.buffer(target), "row"))

    def read(self, part: Slice) -> RowValue:
        buffer = part.buffer
        if buffer.tensor is not None:
            whole = self._operations.vector(buffer.tensor)
        elif buffer in self._values:
            whole = self._values[buffer]
        else:
            address = self.writer.row_of(
                self._space.buffer(buffer), "token" if buffer.kind == "tokens" else "row"
            )
            whole = self.writer.load(address, buffer.width)
        return self._operations.strided(whole, part.start, part.width)

    def heads(self, heads: Heads) -> RowValue:
        x = self.read(heads.source)
        for operation in (heads.norm, heads.rotary) if heads.norm_first else (heads.rotary, heads.norm):
            if operation:
                x = self._operations.apply(operation, x)
        return x

    def slot(self, lag: int = 0, sliding: bool = False) -> str:
        position = f"tl.maximum(tl.load(positions + token) - {lag:d}, 0)"
        return self.writer.source.let(
            f"slot_of(lists + tl.load(row_blocks + token), {position}, {sliding:d})"
        )

    def _lagged(self, load: LoadLag) -> RowValue:
        writer, kept = self.writer, self._space.pool.lagged[load.offset]
        stored = writer.load(writer.row_of(kept, self.slot(load.lag)), kept.shape[1])
        exists = writer.source.let(f"tl.load(positions + token) >= {load.lag:d}")
        return writer.value(stored.width, lambda at: f"tl.where({exists}, {stored.at(at)}, 0.0)", stored)
