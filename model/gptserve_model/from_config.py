"""The graph of the transformer that a `ModelConfig` describes."""

from functools import lru_cache

from gptserve_model.config import ModelConfig
from gptserve_model.graph.builder import GraphBuilder
from gptserve_model.graph.graph import Graph
from gptserve_model.graph.operations import (
    Attention,
    Dropout,
    Linear,
    Lookup,
    Norm,
    Positions,
    Rotary,
    Tokens,
    View,
)
from gptserve_model.weights import weight_shapes


@lru_cache(maxsize=16)
def graph_of(config: ModelConfig) -> Graph:
    """Its parameters are those of `weight_shapes`, and `with_derived` computes its tables."""
    return _Transformer(config).graph()


class _Transformer:
    def __init__(self, config: ModelConfig) -> None:
        self._config = config
        self._builder = builder = GraphBuilder(config.context)
        self._views = {name: builder.declare(name, shape) for name, shape in weight_shapes(config).items()}
        if config.tied:
            self._views["head.weight"] = self._views["embedding.weight"]
        if config.positions == "sinusoidal":
            self._declare_table("positions.weight", config.width)
        if config.positions == "rotary":
            self._declare_table("rotary", config.head_size)

    def graph(self) -> Graph:
        config, builder = self._config, self._builder
        x = self._embed()
        for layer in range(config.layers):
            for name, branch in (("attention", self._attention), ("mlp", self._mlp)):
                at, norm = f"layers.{layer}", f"layers.{layer}.{name}_norm"
                change = branch(self._norm(x, norm) if config.norm_placement == "pre" else x, at)
                x = builder.apply("add", x, builder.add(Dropout((change,), "residual")))
                if config.norm_placement == "post":
                    x = self._norm(x, norm)
        hidden = self._norm(x, "final_norm") if config.final_norm else x
        return builder.finish(self._linear(hidden, "head"), hidden)

    def _embed(self) -> int:
        builder = self._builder
        x = builder.add(Lookup((builder.add(Tokens(())),), self._views["embedding.weight"]))
        if self._config.embedding_scale != 1:
            x = builder.apply("mul", x, builder.scalar(self._config.embedding_scale))
        if table := self._views.get("positions.weight"):
            x = builder.apply("add", x, builder.add(Lookup((builder.add(Positions(())),), table)))
        return builder.add(Dropout((x,), "embedding"))

    def _attention(self, x: int, at: str) -> int:
        config, builder = self._config, self._builder
        qkv = self._linear(x, f"{at}.qkv")
        query_width, kv_width = config.heads * config.head_size, config.kv_heads * config.head_size
        queries = self._norm_and_rotate(builder.slice(qkv, 0, query_width), f"{at}.query_norm")
        keys = self._norm_and_rotate(builder.slice(qkv, query_width, kv_width), f"{at}.key_norm")
        values = builder.slice(qkv, query_width + kv_width, kv_width)
        attention = Attention((queries, keys, values), config.heads, config.kv_heads, config.score_scale)
        return self._linear(builder.add(attention), f"{at}.attention_out")

    def _norm_and_rotate(self, x: int, norm: str) -> int:
        config, builder = self._config, self._builder
        if config.qk_norm:
            x = builder.add(Norm((x,), config.head_size, False, config.norm_eps, *self._parameters(norm)))
        if config.positions == "rotary":
            x = builder.add(Rotary((x,), config.head_size, self._views["rotary"]))
        return x

    def _mlp(self, x: int, at: str) -> int:
        config, builder, width = self._config, self._builder, self._config.mlp_width
        inner = self._linear(x, f"{at}.mlp_in")
        activated = builder.apply(config.activation, builder.slice(inner, 0, width))
        if config.gated:
            activated = builder.apply("mul", activated, builder.slice(inner, width, width))
        return self._linear(activated, f"{at}.mlp_out")

    def _norm(self, x: int, name: str) -> int:
        config, centred = self._config, self._config.norm == "layernorm"
        return self._builder.add(Norm((x,), config.width, centred, config.norm_eps, *self._parameters(name)))

    def _linear(self, x: int, name: str) -> int:
        return self._builder.add(Linear((x,), *self._parameters(name)))

    def _parameters(self, name: str) -> tuple[View, View | None]:
        return self._views[f"{name}.weight"], self._views.get(f"{name}.bias")

    def _declare_table(self, name: str, width: int) -> None:
        self._views[name] = self._builder.declare(name, (self._config.context, width), trainable=False)
