"""The forward pass's operations, which here write down one bucket's launches instead of computing."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gptserve.backends.cuda import attention, linear, rowwise, sampler
from gptserve.backends.cuda.language import STRIP, word_of
from gptserve.backends.cuda.tiles import BLOCK_SIZE, Chip, attention_tile, linear_tile
from gptserve.backends.interface import Capacity
from gptserve.backends.tables import COUNTS, Layout
from gptserve_model.arithmetic import ceil_div, round_up
from gptserve_model.config import ModelConfig
from gptserve_model.weights import Weights


class Launch(NamedTuple):
    """One call of a kernel, with all its arguments."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]

    def enqueue(self) -> None:
        self.kernel[self.grid](**self.arguments)


class Buffer(NamedTuple):
    """Rows of activations on the device."""

    rows: Tensor
    picked: bool  # It has only the rows that are sampled from.


@dataclass
class Workspace:
    """The device memory that all buckets share. Nothing is allocated once they are recorded."""

    config: ModelConfig
    capacity: Capacity
    weights: Weights  # These are packed.
    pool: Tensor  # [layers, keys or values, slots, KV heads * head size]
    tables: Tensor  # These words are laid out for the current step's bucket.
    results: Tensor
    chip: Chip
    buffers: dict[tuple[str, bool], Tensor] = field(default_factory=dict)

    def buffer(self, role: str, width: int, picked: bool, dtype: torch.dtype = torch.float32) -> Buffer:
        """Every layer uses the same buffer for the same role."""
        if (role, picked) not in self.buffers:
            rows = self.capacity.samples if picked else self.capacity.step_tokens
            self.buffers[role, picked] = self.pool.new_zeros((rows, width), dtype=dtype)
        return Buffer(self.buffers[role, picked], picked)


class Recorder:
    """Records five launches for each pre-norm layer. The residual stream and the logits are float32."""

    def __init__(self, workspace: Workspace, layout: Layout) -> None:
        self.launches: list[Launch] = []
        self._space, self._layout = workspace, layout
        self._config, self._weights, self._precision = (
            workspace.config,
            workspace.weights,
            workspace.pool.dtype,
        )
        self._tables = {name: workspace.tables[where] for name, where in layout.sections.items()}

    def embed(self) -> Buffer:
        x = self._space.buffer("residual", self._config.width, picked=False)
        self._over_rows(
            rowwise.embed, x, **self._inputs("tokens", "positions"), embedding=self._weights["embedding"],
            position_table=self._weights.get("positions.weight"), scale=self._config.embedding_scale,
        )  # fmt: skip
        return x

    def normalize(self, x: Buffer, norm: str) -> Buffer:
        grid = (ceil_div(self._rows(x), rowwise.ROWS.value),)
        self._launch(
            rowwise.normalize,
            grid,
            count=self._count(x),
            x=x.rows,
            WIDTH=self._config.width,
            **self._norm(norm),
        )
        return x

    def project(self, x: Buffer, linear: str, norm: str | None, activate: bool = False) -> Buffer:
        config, (layer, _, role) = self._config, linear.rpartition(".")
        if role == "qkv":
            return self._project_qkv(x, layer, norm)
        if activate:
            out = self._space.buffer("hidden", config.mlp_width, x.picked, self._precision)
            return self._linear(x, linear, norm, out, activation=config.activation)
        return self._linear(x, linear, norm, self._space.buffer("logits", config.vocab_size, x.picked))

    def attend(self, qkv: Buffer, layer: int) -> Buffer:
        config, group = self._config, self._config.heads // self._config.kv_heads
        out = self._space.buffer("attended", qkv.rows.shape[1], False, self._precision)
        self._launch(
            attention.attend, (self._layout.max_spans, config.kv_heads),
            span_count=self._counted("spans"), **self._inputs("spans", "lists"), **self._cache(layer),
            queries=qkv.rows, out=out.rows, scale=config.score_scale,
            least_wanted=float(layer == config.layers - 1),  # As a float, 0 and 1 share a kernel.
            GROUP=group, **attention_tile(group, config.head_size, self._precision.itemsize),
        )  # fmt: skip
        return out

    def add_projection(self, x: Buffer, y: Buffer, linear: str) -> Buffer:
        return self._linear(y, linear, None, x, add=True)

    def pick(self, x: Buffer) -> Buffer:
        out = self._space.buffer(f"from {x.rows.data_ptr()}", x.rows.shape[1], True, x.rows.dtype)
        self._over_rows(rowwise.pick, out, **self._inputs("specs"), x=x.rows)
        return out

    def sample(self, logits: Buffer) -> None:
        size = self._config.vocab_size
        room = round_up(size, sampler.LANES.value)
        scratch = self._space.buffer("sampler", sampler.SCRATCH_ROWS.value * room, picked=True)
        self._launch(
            sampler.sample, (self._layout.max_specs,), count=self._count(logits),
            **self._inputs("specs", "lists"), logits=logits.rows, size=size, scratch=scratch.rows, room=room,
            results=self._space.results, num_warps=8,
        )  # fmt: skip

    def _project_qkv(self, x: Buffer, layer: str, norm: str | None) -> Buffer:
        """Keys and values go straight into the pool, so only the queries come back."""
        config = self._config
        queries = self._space.buffer("queries", config.heads * config.head_size, False, self._precision)
        self._matmul(
            linear.project_qkv, x, f"{layer}.qkv", norm, config.head_size if config.qk_norm else 0,
            queries=queries.rows, query_width=queries.rows.shape[1],
            **self._cache(int(layer.partition(".")[2])), **self._inputs("positions", "row_blocks", "lists"),
            head_gain=self._weights.get(f"{layer}.head_gain"), rotary=self._weights.get("rotary"),
        )  # fmt: skip
        return queries

    def _linear(
        self,
        x: Buffer,
        name: str,
        norm: str | None,
        out: Buffer,
        activation: str | None = None,
        add: bool = False,
    ) -> Buffer:
        gated = bool(activation) and self._config.gated
        self._matmul(
            linear.linear, x, name, norm, 0, out=out.rows, ACTIVATION=activation, GATED=gated, ADD=add
        )
        return out

    def _matmul(
        self, kernel: Any, x: Buffer, name: str, norm: str | None, head_size: int, **rest: Any
    ) -> None:
        weight, rows = self._weights[f"{name}.weight"], self._rows(x)
        outputs, inputs = weight.shape
        tile = linear_tile(rows, outputs, weight.itemsize, self._space.chip, head_size)
        self._launch(
            kernel, (ceil_div(rows, tile["ROWS"]), ceil_div(outputs, head_size or tile["COLUMNS"])),
            count=self._count(x), x=x.rows, weight=weight, bias=self._weights[f"{name}.bias"],
            outputs=outputs, INPUTS=inputs, **self._norm(norm), **tile, **rest,
        )  # fmt: skip

    def _over_rows(self, kernel: Any, out: Buffer, **rest: Any) -> None:
        width = out.rows.shape[1]
        grid = (ceil_div(self._rows(out), rowwise.ROWS.value), ceil_div(width, STRIP.value))
        self._launch(kernel, grid, count=self._count(out), out=out.rows, width=width, **rest)

    def _launch(self, kernel: Any, grid: tuple[int, ...], **arguments: Any) -> None:
        self.launches.append(Launch(kernel, grid, arguments))

    def _norm(self, name: str | None) -> dict[str, Any]:
        centred = bool(name) and self._config.norm == "layernorm"
        return {
            "norm": self._weights[name] if name else None,
            "eps": self._config.norm_eps,
            "CENTRED": centred,
        }

    def _cache(self, layer: int) -> dict[str, Any]:
        keys, values = self._space.pool[layer]
        sizes = {"kv_width": keys.shape[1], "HEAD_SIZE": self._config.head_size, "BLOCK_SIZE": BLOCK_SIZE}
        return {"keys": keys, "values": values, **sizes}

    def _inputs(self, *names: str) -> dict[str, Tensor]:
        return {name: self._tables[name] for name in names}

    def _rows(self, x: Buffer) -> int:
        """The most rows that `x` can have in this bucket."""
        return self._layout.max_specs if x.picked else self._layout.rows

    def _count(self, x: Buffer) -> Tensor:
        """Where the device finds how many it really has."""
        return self._counted("specs" if x.picked else "rows")

    def _counted(self, what: str) -> Tensor:
        return self._tables["counts"][word_of(COUNTS, what).value :]
