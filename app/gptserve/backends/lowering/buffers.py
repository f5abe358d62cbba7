"""Lets values whose lives do not overlap share a buffer, so that all the layers work in the same few."""

from collections import defaultdict
from dataclasses import replace
from itertools import count

from gptserve.backends.lowering.program import (
    Attend,
    Buffer,
    Instruction,
    Matmul,
    Program,
    RowProgram,
    RowStep,
    Slice,
)


def reads(instruction: Instruction) -> list[Slice]:
    if isinstance(instruction, RowProgram):
        return [source for step in instruction.steps for source in step.inputs]
    if isinstance(instruction, Matmul):
        return [part for part in (instruction.source, instruction.residual, instruction.choices) if part]
    return [instruction.queries.source, instruction.keys.source, instruction.values]


def share_buffers(program: Program) -> Program:
    """Only values of one width share a buffer, so whatever pads its rows stays as it is."""
    allocator = _Allocator(program)
    instructions = tuple(allocator.assign(*numbered) for numbered in enumerate(program.instructions))
    source = program.hidden.source
    hidden = program.hidden._replace(source=replace(source, buffer=allocator.buffers[source.buffer]))
    return replace(
        program, instructions=instructions, logits=allocator.buffers[program.logits], hidden=hidden
    )


def _rounds_its_source(matmul: Matmul) -> bool:
    return matmul.source == matmul.source.buffer.whole and not (matmul.norm or matmul.exact)


class _Allocator:
    """A value is the buffer that `ordering` gave it."""

    def __init__(self, program: Program) -> None:
        self.buffers: dict[Buffer, Buffer] = {}
        self._logits = program.logits
        self._numbers = count()
        self._free: defaultdict[Buffer, list[Buffer]] = defaultdict(list)  # The keys have the number 0.
        self._last_reader: dict[Buffer, int] = {}
        outputs = program.logits, program.hidden.source.buffer
        self._needs_float32 = set(outputs)
        for position, instruction in enumerate(program.instructions):
            self._last_reader |= dict.fromkeys((part.buffer for part in reads(instruction)), position)
            others = reads(instruction)
            if isinstance(instruction, Matmul) and _rounds_its_source(instruction):
                others = others[1:]
            self._needs_float32.update(part.buffer for part in others)
        self._last_reader |= dict.fromkeys(outputs, len(program.instructions))

    def assign(self, position: int, instruction: Instruction) -> Instruction:
        ending = {
            part.buffer: None for part in reads(instruction) if self._last_reader[part.buffer] == position
        }
        assigned: Instruction
        if isinstance(instruction, RowProgram):
            assigned = self._row_program(position, instruction)
        elif isinstance(instruction, Matmul):
            assigned = self._matmul(instruction, ending)
        else:
            assigned = self._attend(instruction)
        for value in ending:
            self._release(value)
        return assigned

    def _row_program(self, position: int, program: RowProgram) -> RowProgram:
        last_step = {part.buffer: index for index, step in enumerate(program.steps) for part in step.inputs}
        steps = []
        for index, step in enumerate(program.steps):
            inputs, value = tuple(map(self._slice, step.inputs)), step.target
            target = value and self._take(value, local=self._last_reader.get(value, position) == position)
            steps.append(RowStep(step.operation, inputs, target))
            for part, source in zip(step.inputs, inputs, strict=True):
                if source.buffer.kind == "local" and last_step[part.buffer] == index:
                    self._release(part.buffer)
        return RowProgram(program.rows, tuple(steps))

    def _matmul(self, matmul: Matmul, ending: dict[Buffer, None]) -> Matmul:
        source, choices = self._slice(matmul.source), matmul.choices and self._slice(matmul.choices)
        residual = matmul.residual and self._slice(matmul.residual)
        if (
            matmul.residual
            and matmul.residual == matmul.residual.buffer.whole
            and matmul.residual.buffer in ending
            and matmul.residual.buffer != matmul.source.buffer
            and matmul.target != self._logits
        ):
            target = self.buffers[matmul.target] = self.buffers.pop(matmul.residual.buffer)
        else:
            target = self._take(matmul.target)
        return replace(matmul, source=source, target=target, residual=residual, choices=choices)

    def _attend(self, attend: Attend) -> Attend:
        queries, keys = (replace(h, source=self._slice(h.source)) for h in (attend.queries, attend.keys))
        values = self._slice(attend.values)
        return replace(attend, queries=queries, keys=keys, values=values, target=self._take(attend.target))

    def _slice(self, part: Slice) -> Slice:
        return part if part.buffer.kind == "constant" else replace(part, buffer=self.buffers[part.buffer])

    def _take(self, value: Buffer, local: bool = False) -> Buffer:
        feeds_matmuls = not local and value not in self._needs_float32
        sort = Buffer("local" if local else value.kind, 0, value.width, feeds_matmuls=feeds_matmuls)
        reusable = self._free[sort] and value != self._logits
        self.buffers[value] = (
            self._free[sort].pop() if reusable else replace(sort, number=next(self._numbers))
        )
        return self.buffers[value]

    def _release(self, value: Buffer) -> None:
        if buffer := self.buffers.pop(value, None):
            self._free[replace(buffer, number=0)].append(buffer)
