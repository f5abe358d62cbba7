"""Writes a lowered program as a table of entries."""

from typing import NamedTuple, assert_never

import numpy as np
from numpy.typing import NDArray

from gptserve.backends.cpu.emitting.buffers import Buffers, Operand
from gptserve.backends.cpu.emitting.records import Fields, RecordWriter, as_records
from gptserve.backends.cpu.emitting.row_programs import RowEmitter, Step
from gptserve.backends.cpu.layout.records import (
    ATTENTION,
    BAND,
    ENTRY,
    HEADS,
    MATMUL,
    MATRIX,
    SAMPLING,
    Format,
    Function,
    Kind,
    StepKind,
)
from gptserve.backends.cpu.layout.sizes import BAND_ROWS, GROUP, INPUT_STEP, depth_of
from gptserve.backends.cpu.layout.target import BFLOAT16_DOT, LANES
from gptserve.backends.cpu.runtime.memory import Arena, address
from gptserve.backends.cpu.runtime.workspace import Workspace
from gptserve.backends.cpu.weights.packed import Floats, Linear, Packed
from gptserve.backends.lowering.program import Attend, Buffer, Heads, Matmul, Program, RowProgram
from gptserve.backends.tables import words_in
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.graph.operations import View

# Smaller weights come from a cache, where reading them in slices would only cost time. It is an estimate.
MIN_STREAMED_BYTES = 32 << 20


class Table(NamedTuple):
    """The entries of a step, and all the memory that they refer to outside the workspace."""

    entries: NDArray[np.void]
    logits: Operand
    inputs: dict[Matmul, Operand]  # Each matmul's input is kept here, if calibration asked for it.
    weights: Packed
    arena: Arena


def emit(program: Program, weights: Packed, space: Workspace, keep_inputs: bool = False) -> Table:
    return _Emitter(program, weights, space, keep_inputs).table()


class _Emitter:
    def __init__(self, program: Program, weights: Packed, space: Workspace, keep_inputs: bool) -> None:
        self._program, self._weights, self._pool = program, weights, space.pool
        self._keep_inputs = keep_inputs
        self._from_memory = weights.panel_bytes >= MIN_STREAMED_BYTES
        self._arena = arena = Arena()
        narrow = set() if keep_inputs else _narrow_buffers(program, weights)
        self._buffers = Buffers(arena, space.capacity, space.threads, weights.floats, narrow)
        self._records = RecordWriter(arena)
        self._row_program = RowEmitter(weights, space.pool, self._buffers, self._records)
        self._picked = False  # This is of the row program that is still open.
        self._entries: list[Fields] = []
        self._inputs: dict[Matmul, Operand] = {}
        self._reversed_biases: dict[str, Floats] = {}

    def table(self) -> Table:
        for instruction in self._program.instructions:
            match instruction:
                case RowProgram():
                    self._close_row_program()
                    self._open_row_program(instruction.rows == "samples")
                    for step in instruction.steps:
                        self._row_program.add(step)
                case Matmul():
                    self._matmul(instruction)
                case Attend():
                    self._attend(instruction)
                case _:
                    assert_never(instruction)
        logits = self._buffers.of(self._program.logits.whole)
        self._close_row_program()
        if logits.kind == "samples":  # A program without its head samples nothing.
            self._add(Kind.SAMPLING, SAMPLING, logits.fields("source") | {"size": logits.width}, True)
        return Table(as_records(ENTRY, self._entries), logits, self._inputs, self._weights, self._arena)

    def _matmul(self, matmul: Matmul) -> None:
        layers, picked = (
            self._weights.linears[matmul],
            matmul.target.kind == "samples",
        )
        first, target = layers[0], self._buffers.of(matmul.target.whole)
        self._open_row_program(picked)
        source, choice_stride = self._operand(matmul, first)
        self._close_row_program()
        matrices = [{"weight": address(layer.panels), "bias": address(layer.bias)} for layer in layers]
        fields = {
            **source.fields("source"),
            **target.fields("target"),
            **(self._buffers.of(matmul.residual).fields("residual") if matmul.residual else {}),
            **first.fields(),
            **_stream_fields(first, self._from_memory),
            "size": first.shape[0] // (2 if matmul.gated else 1),
            "matrices": self._records.write(MATRIX, *matrices),
            "activation": Function[matmul.activation.upper()] if matmul.activation else 0,
            "gated": matmul.gated,
            "narrow": target.narrow,
        }
        if matmul.choices:
            fields |= self._expert_fields(self._buffers.of(matmul.choices), len(layers))
            fields |= {"source_words": _input_words(first), "choice_stride": choice_stride}
        self._add(Kind.MATMUL, MATMUL, fields, picked)

    def _expert_fields(self, choices: Operand, experts: int) -> dict[str, int]:
        most = len(choices.memory) * choices.width
        words = {
            "expert_starts": experts,
            "order": most,
            "bands": (experts + most // BAND_ROWS) * words_in(BAND),
        }
        fields = {name: self._buffers.for_role(name, "local", size).address for name, size in words.items()}
        return fields | choices.fields("choices") | {"experts": experts, "choice_count": choices.width}

    def _operand(self, matmul: Matmul, layer: Linear) -> tuple[Operand, int]:
        """The source in the layer's format, and the words from one choice's vector to the next one's.

        The steps that this takes join the row program before the matmul, if there is one.
        """
        rows, buffers, source = self._row_program, self._buffers, self._buffers.of(matmul.source)
        inputs, words, narrow = layer.shape[1], _input_words(layer), _reads_narrow(layer)
        vectors, kind, norm = source.width // inputs, source.kind, matmul.norm
        if self._keep_inputs:
            kept = self._inputs[matmul] = buffers.for_role(matmul, kind, source.width)
            if norm:
                rows.compute(norm, [source], kept)
            else:
                rows.steps.append(Step(StepKind.COPY, kept, [source]))

        # A pair of weights would multiply whatever follows an odd number of inputs, so that must be a zero.
        fits = not (layer.is_integer or narrow) and words == inputs
        if norm or not (source.narrow or fits):
            target = buffers.for_role((layer.format, inputs), kind, vectors * round_up(inputs, GROUP), narrow)
            if norm and not layer.is_integer:
                rows.compute(norm, [source], target.part(0, inputs))
                return target, 0
            if norm:
                normalized = buffers.for_role("normalized", "local", inputs)
                rows.compute(norm, [source], normalized)
                source = normalized
            conversion = StepKind.QUANTIZE if layer.is_integer else StepKind.COPY
            for index in range(vectors):
                old, new = source.part(index * inputs, inputs), target.part(index * words, inputs)
                fields = {"format": layer.format, "smoothing": address(layer.smoothing)}
                rows.steps.append(Step(conversion, new, [old], fields))
            source = target
        return source, words if vectors > 1 else 0

    def _attend(self, attend: Attend) -> None:
        self._close_row_program()
        node, layer = attend.attention, self._program.cache.layers[attend.layer]
        target = self._buffers.of(attend.target.whole)
        fields = {
            "queries": self._heads(attend.queries),
            "keys": self._heads(attend.keys),
            **self._buffers.of(attend.values).fields("values"),
            **target.fields("target"),
            **self._pool.layer_fields(attend.layer),
            "group": node.heads // node.kv_heads,
            "kv_heads": node.kv_heads,
            "key_size": layer.key_size,
            "value_size": layer.value_size,
            "window": node.window or self._program.graph.context,
            "sinks": self._address(node.sinks),
            "scale": node.scale,
            "soft_cap": node.soft_cap or 0,
            "narrow": target.narrow,
        }
        if bias := node.distance_bias:
            if bias.name not in self._reversed_biases:
                reversed_ = _reversed_bias(self._weights.floats[bias.name])
                self._reversed_biases[bias.name] = self._arena.floats(reversed_)
            fields |= {"distance_bias": address(self._reversed_biases[bias.name]), "distances": bias.columns}
        self._add(Kind.STORE_KV, ATTENTION, fields, False)
        self._entries.append({**self._entries[-1], "kind": Kind.ATTENTION, "picked": attend.samples_only})

    def _heads(self, heads: Heads) -> int:
        fields: dict[str, float] = {"norm_first": heads.norm_first}
        fields |= self._buffers.of(heads.source).fields("source")
        if norm := heads.norm:
            gain = self._address(norm.gain) or self._buffers.filled(1, norm.size).address
            fields |= {"gain": gain, "eps": norm.eps}
        if rotary := heads.rotary:
            fields |= {"rotary": self._address(rotary.table), "turned": rotary.table.columns}
        return self._records.write(HEADS, fields)

    def _address(self, view: View | None) -> int:
        return address(self._weights.floats[view.name]) if view else 0

    def _add(self, kind: Kind, dtype: np.dtype[np.void], details: Fields, picked: bool) -> None:
        self._close_row_program()
        self._entries.append({"kind": kind, "details": self._records.write(dtype, details), "picked": picked})

    def _open_row_program(self, picked: bool) -> None:
        if picked != self._picked:
            self._close_row_program()
        self._picked = picked

    def _close_row_program(self) -> None:
        if self._row_program.steps:
            details = self._row_program.finish(self._picked)
            self._entries.append({"kind": Kind.ROW_PROGRAM, "details": details, "picked": self._picked})


def _reversed_bias(bias: Floats) -> Floats:
    """Each head's bias in the order of the keys, after a vector of what serves all greater distances."""
    return np.pad(bias[:, ::-1], ((0, 0), (LANES, 0)), mode="edge")


def _reads_narrow(layer: Linear) -> bool:
    return layer.format == Format.PAIRS and BFLOAT16_DOT


def _input_words(layer: Linear) -> int:
    """The words that a layer reads of one input vector."""
    inputs = layer.shape[1]
    if layer.is_integer:
        return ceil_div(inputs, GROUP) * INPUT_STEP
    if layer.format == Format.FLOATS:
        return inputs
    return depth_of(inputs, True) * (1 if _reads_narrow(layer) else 2)


def _stream_fields(layer: Linear, from_memory: bool) -> dict[str, int]:
    """These were measured on a Zen 3. With more rows, moving the sums at each slice costs what it gains."""
    depth = layer.panels.shape[1]
    if not from_memory:
        rows, slice_depth = int(not layer.is_integer), depth
    elif layer.is_integer:
        rows, slice_depth = 2, depth // ceil_div(layer.shape[1], GROUP)
    else:
        rows, slice_depth = (4, 8) if layer.format == Format.FLOATS else (2, 16)
    slice_inputs = _input_words(layer) * slice_depth // depth
    return {"streamed_rows": rows, "slice_depth": slice_depth, "slice_inputs": slice_inputs}


def _narrow_buffers(program: Program, weights: Packed) -> set[Buffer]:
    """The buffers that are written straight in bfloat16, because all their readers can take them so."""
    sources, wide = set(), set()
    for matmul in program.instructions:
        if isinstance(matmul, Matmul) and matmul.source.buffer.feeds_matmuls:
            layer = weights.linears[matmul][0]
            splits_a_word = matmul.source.width > layer.shape[1] and layer.shape[1] % 2
            sources.add(matmul.source.buffer)
            if splits_a_word or not _reads_narrow(layer):
                wide.add(matmul.source.buffer)
    return sources - wide
