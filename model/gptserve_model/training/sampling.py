"""The samples that show how a run is getting on."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor

from gptserve_model.graph.attention import AttentionLayer
from gptserve_model.model import Model, logit_mask
from gptserve_model.training.lora.adapter import Adapter
from gptserve_model.training.passes.interpreter import TrainingInterpreter

TEMPERATURE = 0.8  # Set by hand: a little under 1 keeps a weak model's samples readable.

Cache = dict[tuple[str, int], Tensor]


@torch.no_grad()
def sample_text(
    model: Model, adapter: Adapter | None, prompt: Sequence[int], length: int, is_chat: bool
) -> str:
    """`prompt` and a continuation, or an answer alone. The noise is the same each time."""
    assert model.tokenizer
    generator = torch.Generator().manual_seed(0)
    graph, tensors, mask = model.graph, model.tensors(), logit_mask(model.info)
    device = next(iter(tensors.values())).device
    is_narrow = device.type == "cpu" and any(tensor.dtype == torch.bfloat16 for tensor in tensors.values())
    ids = list(prompt)
    cache: Cache = {}
    first = computed = max(0, len(ids) - graph.context)
    for _ in range(length):
        if len(ids) - first > graph.context:  # Cropping to a half leaves room for the cache to be of use.
            first = computed = len(ids) - max(1, graph.context // 2)
            cache = {}
        tokens = torch.tensor(ids[computed:], device=device)
        positions = torch.arange(computed - first, len(ids) - first, device=device)
        run = _Caching(graph, tensors, tokens, positions, adapter=adapter, cache=cache)
        # For one token, widening the weights would take longer than multiplying by them.
        with torch.autocast(device.type, torch.bfloat16) if is_narrow and len(tokens) == 1 else nullcontext():
            (logits,) = run.logits_at([slice(-1, None)])
        scores = logits[0].float().cpu() / TEMPERATURE + (0 if mask is None else mask)
        token = int((scores - torch.empty_like(scores).exponential_(generator=generator).log()).argmax())
        if is_chat and token in model.defaults.eos_ids:
            break
        computed = len(ids)
        ids.append(token)
    return b"".join(map(model.tokenizer.piece, ids[len(prompt) if is_chat else 0 :])).decode(errors="replace")


@dataclass
class _Caching(TrainingInterpreter):
    """Computes only the new tokens of one sequence, and adds what later ones will read to `cache`."""

    cache: Cache = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._earlier = dict(self.cache)

    def attend(self, index: int, layer: AttentionLayer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return layer.attend(q, self._with_earlier("keys", index, k), self._with_earlier("values", index, v))

    def lagged(self, index: int, x: Tensor, lag: int) -> Tensor:
        return super().lagged(index, self._with_earlier("features", index, x), lag)[-len(x) :]

    def _with_earlier(self, kind: str, index: int, new: Tensor) -> Tensor:
        earlier = self._earlier.get((kind, index))
        self.cache[kind, index] = new if earlier is None else torch.cat([earlier, new], dim=-2)
        return self.cache[kind, index]
