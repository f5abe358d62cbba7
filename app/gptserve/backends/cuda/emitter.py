"""Turns a program's instructions into the launches of each bucket."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from gptserve.backends.cuda import attention, experts, feedback, linear, sampler
from gptserve.backends.cuda.kernel_source import STEP_TABLES
from gptserve.backends.cuda.language import word_of
from gptserve.backends.cuda.row_programs import heads_kernel, row_program_kernel
from gptserve.backends.cuda.row_writer import RowKernel
from gptserve.backends.cuda.tiles import (
    LARGEST_HEAD,
    AttentionTile,
    Chip,
    HeadShape,
    Tiles,
    attention_tile,
    default_tiles,
    linear_tile,
    rows_held,
)
from gptserve.backends.cuda.workspace import Workspace
from gptserve.backends.lowering.program import Attend, Heads, Instruction, Matmul, Program, RowProgram, Slice
from gptserve.backends.tables import COUNTS, Layout
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.graph.operations import Norm, View


class Launch(NamedTuple):
    """One call of a kernel, with all its arguments."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def enqueue(self) -> None:
        self.kernel[self.grid](**self.arguments)


class Projection(NamedTuple):
    """A matmul that also puts its attention's queries, keys and values in place."""

    matmul: Matmul
    attend: Attend
    head_gain: Tensor | None  # With a QK norm, each column of the queries and keys has a gain here.


class Grouping(NamedTuple):
    """Sorts choices by expert, for all the matmuls that follow until the next grouping."""

    choices: Slice
    experts: int


Stage = RowKernel | Matmul | Projection | Grouping | Attend


def emit(
    program: Program, space: Workspace, layouts: Sequence[Layout], chip: Chip, tiles: Tiles
) -> list[list[Launch]]:
    """The launches for each layout, from the embedding to the sampler. A usual layer has five to eight."""
    stages, logits = _stages(program, space), space.buffer(program.logits)
    emitters = [_Emitter(space, layout, chip, tiles, program.graph.context) for layout in layouts]
    return [
        [emitter.feed_back(), *chain.from_iterable(map(emitter.launches, stages)), emitter.sample(logits)]
        for emitter in emitters
    ]


def emit_without_sampling(
    program: Program, space: Workspace, layout: Layout, chip: Chip, tiles: Tiles
) -> list[Launch]:
    """They leave the results of the step before as they are, so the next step can still be fed from those."""
    emitter = _Emitter(space, layout, chip, tiles, program.graph.context)
    return list(chain.from_iterable(map(emitter.launches, _stages(program, space))))


def head_shapes(program: Program) -> set[HeadShape]:
    return {_head_shape(attend) for attend in program.instructions if isinstance(attend, Attend)}


def _stages(program: Program, space: Workspace) -> list[Stage]:
    stages: list[Stage] = []
    grouping: Grouping | None = None
    for instruction in program.instructions:
        if isinstance(instruction, RowProgram):
            stages.append(row_program_kernel(instruction, space))
        elif isinstance(instruction, Matmul):
            if instruction.choices and grouping != (instruction.choices, len(instruction.matrices)):
                grouping = Grouping(instruction.choices, len(instruction.matrices))
                stages.append(grouping)
            stages.append(instruction)
        elif instruction.projected and _fits_projection(instruction):
            matmul = stages.pop()
            assert isinstance(matmul, Matmul)
            stages += [Projection(matmul, instruction, _head_gain(instruction, space)), instruction]
        else:
            stages += [heads_kernel(instruction, space), instruction]
        if grouping and _overwrites(instruction, grouping.choices):
            grouping = None
    return stages


def _overwrites(instruction: Instruction, part: Slice) -> bool:
    writers = instruction.steps if isinstance(instruction, RowProgram) else (instruction,)
    return any(writer.target == part.buffer for writer in writers)


def _fits_projection(attend: Attend) -> bool:
    """Whether queries and keys are treated alike but for their gains, and a tile can hold what it must."""

    def treatment(heads: Heads) -> object:
        return heads.norm and replace(heads.norm, gain=None), heads.rotary, heads.norm_first

    return treatment(attend.queries) == treatment(attend.keys) and _head_to_hold(attend) <= LARGEST_HEAD


def _head_size(attend: Attend) -> int:
    return attend.queries.source.width // attend.attention.heads


def _head_shape(attend: Attend) -> HeadShape:
    node = attend.attention
    return HeadShape(node.heads // node.kv_heads, _head_size(attend), attend.values.width // node.kv_heads)


def _head_to_hold(attend: Attend) -> int:
    """The head's size if a tile must be one head, for a norm or to keep pairs together. Otherwise 0."""
    size = _head_size(attend)
    return size if attend.queries.norm or (attend.queries.rotary and size % 2) else 0


def _head_gain(attend: Attend, space: Workspace) -> Tensor | None:
    def gains(norm: Norm, width: int) -> Tensor:
        if norm.gain:
            return space.weights.contiguous(norm.gain.name).repeat(width // norm.size)
        return torch.ones(width, device=space.tables.device)

    parts = [gains(heads.norm, heads.source.width) for heads in (attend.queries, attend.keys) if heads.norm]
    return torch.cat(parts) if parts else None


class _Emitter:
    """Gives each stage its grid and its arguments in one bucket."""

    def __init__(self, space: Workspace, layout: Layout, chip: Chip, tiles: Tiles, context: int) -> None:
        self._space, self._layout, self._context = space, layout, context
        self._chip, self._tiles = chip, tiles
        self._tables = {name: space.tables[where] for name, where in layout.sections.items()}

    def launches(self, stage: Stage) -> list[Launch]:
        match stage:
            case RowKernel():
                return [self._row_kernel(stage)]
            case Matmul(choices=Slice() as choices):
                return [self._expert_linear(stage, choices)]
            case Matmul():
                return self._with_norm(stage, self._linear(stage))
            case Projection():
                return self._with_norm(stage.matmul, self._project_qkv(*stage))
            case Grouping():
                return [self._group_choices(stage)]
            case Attend():
                return self._attention(stage)

    def feed_back(self) -> Launch:
        tables = self._inputs("counts", "tokens", "positions", "row_blocks", "spans", "specs")
        return _launch(feedback.feed_back, (1,), **tables, results=self._space.results, context=self._context)

    def sample(self, logits: Tensor) -> Launch:
        rows, size = logits.shape
        room = round_up(size, sampler.LANES.value)
        scratch = self._space.zeros("sampler", rows, sampler.SCRATCH_ROWS.value * room)
        return _launch(
            sampler.sample, (self._layout.max_specs,), count=self._count("samples"),
            **self._inputs("specs", "lists"), logits=logits, size=size, scratch=scratch, room=room,
            results=self._space.results, num_warps=8,
            maxnreg=128,  # With no limit named, the assembler spills a few to fit a third program.
        )  # fmt: skip

    def _row_kernel(self, stage: RowKernel) -> Launch:
        tile, tensors = stage.tile, dict(stage.tensors)
        if stage.scratch_width:
            rows = round_up(self._space.most_rows(stage.rows), tile.rows)
            tensors["scratch"] = self._space.zeros("scratch", rows * stage.scratch_width)
        return _launch(
            stage.kernel, (ceil_div(self._rows(stage.rows), tile.rows), stage.programs_per_row),
            count=self._count(stage.rows), **self._inputs(*STEP_TABLES), **tensors,
            num_warps=tile.warps, enable_fp_fusion=False,
        )  # fmt: skip

    def _with_norm(self, matmul: Matmul, fused: Launch) -> list[Launch]:
        """In a large bucket, the norm is taken out of the matmul's launch and is done once, before it."""
        kind, given = matmul.target.kind, fused.arguments
        if matmul.norm is None or self._rows(kind) <= self._tiles.fused_norm_rows:
            return [fused]
        width, dtype = given["INPUTS"], given["weight"].dtype
        normalized = self._space.zeros("normalized", self._space.most_rows(kind), width, dtype=dtype)
        norm = _launch(
            linear.normalize, (ceil_div(self._rows(kind), linear.NORM_ROWS.value),),
            **{name: given[name] for name in ("count", "x", "INPUTS", "STRIDE")}, **self._norm(matmul.norm),
            out=normalized, num_warps=linear.NORM_ROWS.value, enable_fp_fusion=False,
        )  # fmt: skip
        return [norm, fused._replace(arguments=given | self._norm(None) | {"x": normalized, "STRIDE": width})]

    def _linear(self, matmul: Matmul) -> Launch:
        kind, residual = matmul.target.kind, matmul.residual
        product = self._product(matmul, self._rows(kind))
        grid = ceil_div(self._rows(kind), product["ROWS"]), ceil_div(product["outputs"], product["COLUMNS"])
        return _launch(
            linear.linear, grid, count=self._count(kind), **product, **self._norm(matmul.norm),
            **self._result(matmul), residual=residual and self._space.part(residual),
            residual_stride=residual and residual.buffer.width,
        )  # fmt: skip

    def _project_qkv(self, matmul: Matmul, attend: Attend, head_gain: Tensor | None) -> Launch:
        rows, heads, cache = self._layout.rows, attend.queries, self._space.pool.layers[attend.layer]
        product = self._product(matmul, rows, _head_to_hold(attend))
        step = _head_to_hold(attend) or product["COLUMNS"]
        return _launch(
            linear.project_qkv, (ceil_div(rows, product["ROWS"]), ceil_div(product["outputs"], step)),
            count=self._count("tokens"), **product, **self._norm(matmul.norm), **self._cache(attend),
            query_width=heads.source.width, key_width=cache.keys.shape[1],
            **self._inputs("positions", "row_blocks", "lists"),
            head_gain=head_gain, head_eps=heads.norm and float(heads.norm.eps), NORM_FIRST=heads.norm_first,
            rotary=self._tensor(heads.rotary.table) if heads.rotary else None,
            TURNED=heads.rotary.table.columns if heads.rotary else 0, STEP=step, HEAD_SIZE=_head_size(attend),
        )  # fmt: skip

    def _attention(self, attend: Attend) -> list[Launch]:
        """Spans that are too long for the tile that decodes have a launch of their own."""
        tiles, longest = self._tiles, self._layout.span_rows
        short = min(longest, rows_held(tiles.decode, _head_shape(attend)))
        decode = self._attend(attend, tiles.decode, 1, short)
        if short == longest:
            return [decode]
        least_rows = decode.arguments["QUERIES"] // decode.arguments["HEADS"] + 1
        return [decode, self._attend(attend, tiles.prefill, least_rows, longest)]

    def _attend(self, attend: Attend, entry: AttentionTile, least_rows: int, most_rows: int) -> Launch:
        node, shape, layout = attend.attention, _head_shape(attend), self._layout
        split = self._tiles.keys
        tile = attention_tile(entry, split, self._chip, shape, most_rows)
        value_parts = ceil_div(shape.value_size, tile["VALUE_LANES"])
        parts = node.kv_heads * ceil_div(shape.group, tile["HEADS"]) * value_parts
        window = node.window or self._context

        # A bucket that may be a long prompt has programs enough, and its partials would take much memory.
        sharers = 1
        if layout.rows < self._tiles.prefill_rows:
            stripes = min(ceil_div(self._context, split.stripe), ceil_div(window, split.stripe) + 1)
            affordable = self._tiles.attention_programs // (layout.rows * parts)
            sharers = max(1, min(split.splits, stripes, affordable))
        partials = arrivals = None
        if sharers > 1:
            size = split.splits * (attention.PARTIAL_HEADER.value + tile["VALUE_LANES"])
            partials = self._space.zeros("partials", layout.rows * node.heads * value_parts * size)
            arrivals = self._space.zeros("arrivals", layout.max_spans * parts, dtype=torch.int32)
        return _launch(
            attention.attend, (parts, sharers, layout.max_spans),
            count=self._count("spans"), **self._inputs("spans", "lists"), **self._cache(attend),
            out=self._space.buffer(attend.target), least_wanted=int(attend.samples_only),
            least_rows=least_rows, partials=partials, arrivals=arrivals, window=window,
            scale=float(node.scale), soft_cap=node.soft_cap and float(node.soft_cap),
            sinks=self._tensor(node.sinks), distance_bias=self._tensor(node.distance_bias),
            distances=node.distance_bias and node.distance_bias.columns, KV_HEADS=node.kv_heads,
            GROUP=shape.group, KEY_SIZE=shape.key_size, VALUE_SIZE=shape.value_size, **tile,
        )  # fmt: skip

    def _group_choices(self, grouping: Grouping) -> Launch:
        choices = grouping.choices
        return _launch(
            experts.group_choices, (grouping.experts,), count=self._count(choices.buffer.kind),
            chosen=self._space.part(choices), stride=choices.buffer.width, CHOICES=choices.width,
            **self._groups(grouping),
        )  # fmt: skip

    def _expert_linear(self, matmul: Matmul, choices: Slice) -> Launch:
        count, total = len(matmul.matrices), self._rows(matmul.target.kind) * choices.width
        product = self._product(matmul, ceil_div(total, count), matrices=min(count, total))
        tiles = min(total, total // product["ROWS"] + count)  # Each expert may have one that is not full.
        return _launch(
            experts.expert_linear, (tiles, ceil_div(product["outputs"], product["COLUMNS"])),
            **self._groups(Grouping(choices, count)), **product, **self._result(matmul),
            EXPERTS=next_power_of_2(count), CHOICES=choices.width,
            CHOICE_STRIDE=product["INPUTS"] if matmul.source.width > product["INPUTS"] else 0,
        )  # fmt: skip

    def _groups(self, grouping: Grouping) -> dict[str, Tensor]:
        choices, zeros = grouping.choices, self._space.zeros
        return {
            "order": zeros(
                "order", self._space.most_rows(choices.buffer.kind) * choices.width, dtype=torch.int32
            ),
            "sizes": zeros(("sizes", grouping.experts), next_power_of_2(grouping.experts), dtype=torch.int32),
        }

    def _product(self, matmul: Matmul, rows: int, head_size: int = 0, matrices: int = 1) -> dict[str, Any]:
        """The arguments that every kind of matmul has, if at least `matrices` each get about `rows` rows."""
        weight, bias, transposed = self._space.weights.linear(matmul)
        _, outputs, inputs = weight.shape
        exact = weight.dtype != self._space.precision  # A router stays in float32 whatever the dtype.
        tiles = default_tiles(self._chip, weight.itemsize) if exact else self._tiles
        return {
            "x": self._space.part(matmul.source), "weight": weight, "bias": bias, "outputs": outputs,
            "INPUTS": inputs, "STRIDE": matmul.source.buffer.width, "TRANSPOSED": transposed,
            **linear_tile(tiles, self._chip, rows, outputs * matrices, head_size),
        }  # fmt: skip

    def _norm(self, norm: Norm | None) -> dict[str, Any]:
        if norm is None:
            return {"eps": None, "gain": None, "shift": None, "CENTRED": False}
        gain, shift = self._tensor(norm.gain), self._tensor(norm.bias)
        return {"eps": float(norm.eps), "gain": gain, "shift": shift, "CENTRED": norm.centred}

    def _result(self, matmul: Matmul) -> dict[str, Any]:
        return {
            "out": self._space.buffer(matmul.target),
            "ACTIVATION": matmul.activation,
            "GATED": matmul.gated,
        }

    def _cache(self, attend: Attend) -> dict[str, Any]:
        keys, values, sliding = self._space.pool.layers[attend.layer]
        return {
            "queries": self._space.queries(attend),
            "keys": keys,
            "values": values,
            "sliding": int(sliding),
        }

    def _tensor(self, view: View | None) -> Tensor | None:
        return self._space.weights.contiguous(view.name) if view else None

    def _inputs(self, *names: str) -> dict[str, Tensor]:
        return {name: self._tables[name] for name in names}

    def _rows(self, kind: str) -> int:
        """The most rows of this kind that the bucket can have."""
        return self._layout.max_specs if kind == "samples" else self._layout.rows

    def _count(self, kind: str) -> Tensor:
        """Where the device finds how many tokens, samples or spans the step really has."""
        field = {"tokens": "rows", "samples": "specs", "spans": "spans"}[kind]
        return self._tables["counts"][word_of(COUNTS, field).value :]


def _launch(kernel: Any, grid: tuple[int, ...], **arguments: Any) -> Launch:
    return Launch(kernel, grid, arguments)
