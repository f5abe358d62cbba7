"""A model in memory: all that is needed to serve it, checked for consistency."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from gptserve_model.config import GenerationDefaults, ModelConfig, Origin
from gptserve_model.errors import ModelError
from gptserve_model.from_config import graph_of
from gptserve_model.graph.cost import TokenCost, token_cost
from gptserve_model.graph.graph import Graph, unused_name
from gptserve_model.graph.operations import (
    Constant,
    Elementwise,
    Norm,
    Rotary,
    TensorSpec,
    View,
    matrices_of,
    views_of,
)
from gptserve_model.tokenizers.tokenizer import Tokenizer
from gptserve_model.weights import Weights, check_weights, weight_shapes, with_derived


@dataclass(frozen=True)
class ModelInfo:
    """What the engine needs to know of a model. The weights can be freed once a backend has its own copy."""

    name: str
    vocab_size: int
    context: int
    heads: tuple[int, ...]  # Each attention layer has its own count. A model with no graph has none.
    tokenizer: Tokenizer | None  # Without one, prompts and answers are token ids.
    defaults: GenerationDefaults
    cost: TokenCost | None = None  # A model with no graph has none.

    def __post_init__(self) -> None:
        size = self.vocab_size
        if self.tokenizer and (top := max(self.tokenizer.ids)) >= size:
            raise ModelError(f"the tokenizer has ids up to {top}, but the embedding has only {size} rows")
        for id_ in (self.defaults.bos_id or 0, *self.defaults.eos_ids):
            if not 0 <= id_ < size:
                raise ModelError(f"BOS or EOS id {id_} is outside the vocabulary of {size}")

    def logit_mask(self) -> Tensor | None:
        """What is added to the logits to rule out the ids that have no text, if there are any."""
        textless = set(range(self.vocab_size)) - self.tokenizer.ids if self.tokenizer else None
        if not textless:
            return None
        return torch.zeros(self.vocab_size).index_fill(0, torch.tensor(list(textless)), -math.inf)


@dataclass(frozen=True)
class Model:
    """An architecture with its weights and its text. The weights are the tensors that a checkpoint stores."""

    name: str
    architecture: ModelConfig | Graph
    weights: Weights
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    origin: Origin | None = None

    def __post_init__(self) -> None:
        if isinstance(self.architecture, ModelConfig):
            check_weights(weight_shapes(self.architecture), self.weights)
        else:
            specs = self.architecture.tensors
            shapes = {name: spec.shape for name, spec in specs.items()}
            check_weights(shapes, self.weights, _possible_masks(self.architecture))
        _ = self.info  # It checks the tokenizer against the vocabulary.

    @cached_property
    def graph(self) -> Graph:
        return (
            graph_of(self.architecture) if isinstance(self.architecture, ModelConfig) else self.architecture
        )

    @cached_property
    def info(self) -> ModelInfo:
        graph = self.graph
        heads = tuple(layer.heads for layer in graph.layers.values())
        return ModelInfo(
            self.name,
            graph.vocab_size,
            graph.context,
            heads,
            self.tokenizer,
            self.defaults,
            token_cost(graph),
        )

    @property
    def parameters(self) -> int:
        return sum(math.prod(spec.shape) for spec in self.graph.tensors.values() if spec.trainable)

    def tensors(self) -> Weights:
        """All that the graph reads: the weights, and the position tables that a config implies."""
        if isinstance(self.architecture, ModelConfig):
            return with_derived(self.architecture, self.weights)
        return dict(self.weights)

    def for_serving(self) -> tuple[Graph, Weights]:
        """The graph and its tensors, with a last step that rules out the ids that have no text."""
        graph, tensors, mask = self.graph, self.tensors(), self.info.logit_mask()
        if mask is None:
            return graph, tensors
        name = unused_name("logit mask", graph.tensors)
        end = len(graph.nodes)
        masking = Constant((), View.whole(name, (len(mask),))), Elementwise((graph.logits, end), "add")
        specs = graph.tensors | {name: TensorSpec((len(mask),), trainable=False)}
        return replace(graph, tensors=specs, nodes=graph.nodes + masking, logits=end + 1), tensors | {
            name: mask
        }


def _possible_masks(graph: Graph) -> set[str]:
    """The tensors that may hold -inf: tables that nothing is multiplied by, such as biases by distance."""
    factors = [node for node in graph.nodes if matrices_of(node) or isinstance(node, Norm | Rotary)]
    finite = {view.name for node in factors for view in matrices_of(node) or views_of(node)}
    return {name for name, spec in graph.tensors.items() if not spec.trainable} - finite
