"""The program for embeddings: a model without its head, which gives the final hidden state of every token."""

from dataclasses import replace

from gptserve.backends.lowering.program import (
    Attend,
    Buffer,
    Instruction,
    Matmul,
    Program,
    RowProgram,
    RowStep,
    Slice,
    StoreLag,
)
from gptserve_model.graph.operations import Select, Span


def without_head(program: Program) -> Program:
    """It has no samples, and its `logits` are the hidden states, with a row for each token.

    It leaves the same keys and values as the whole program, so the two share the prefix cache.
    """
    source, norm = program.hidden
    needed = [
        position
        for position, instruction in enumerate(program.instructions)
        if _fills_the_cache(instruction) or source.buffer in _targets(instruction)
    ]
    states = Buffer("tokens", -1, source.width)  # No other buffer has this number.
    last_step = RowStep(norm or Select((), (Span(0, 0, source.width),)), (_slice(source),), states)
    body = map(_for_every_token, program.instructions[: needed[-1] + 1])
    return replace(program, instructions=(*body, RowProgram("tokens", (last_step,))), logits=states)


def matmul_for_every_token(matmul: Matmul) -> Matmul:
    """What a matmul of the whole program is in the one without its head."""
    return replace(
        matmul,
        source=_slice(matmul.source),
        target=_buffer(matmul.target),
        residual=matmul.residual and _slice(matmul.residual),
        choices=matmul.choices and _slice(matmul.choices),
    )


def _for_every_token(instruction: Instruction) -> Instruction:
    if isinstance(instruction, Matmul):
        return matmul_for_every_token(instruction)
    if isinstance(instruction, Attend):
        return replace(instruction, samples_only=False)
    steps = [
        RowStep(step.operation, tuple(map(_slice, step.inputs)), step.target and _buffer(step.target))
        for step in instruction.steps
    ]
    return RowProgram("tokens", tuple(steps))


def _buffer(buffer: Buffer) -> Buffer:
    return replace(buffer, kind="tokens") if buffer.kind == "samples" else buffer


def _slice(part: Slice) -> Slice:
    return replace(part, buffer=_buffer(part.buffer))


def _targets(instruction: Instruction) -> list[Buffer | None]:
    if isinstance(instruction, RowProgram):
        return [step.target for step in instruction.steps]
    return [instruction.target]


def _fills_the_cache(instruction: Instruction) -> bool:
    if isinstance(instruction, RowProgram):
        return any(isinstance(step.operation, StoreLag) for step in instruction.steps)
    return isinstance(instruction, Attend)
