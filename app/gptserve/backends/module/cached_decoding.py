"""Decodes a recurrent model of transformers from its state, so that a token does not cost the whole text."""

import inspect
import logging
import re
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gptserve_model.importing.modules.blame import described
from gptserve_model.language_module import LanguageModule

log = logging.getLogger(__name__)

# Its families and its versions take and return the cache under these names.
STATE_NAMES = ("cache", "cache_params", "state", "past_key_values")
RECURRENT_LAYER = re.compile(r"(?i:mamba|rwkv|lstm|rglru|lightningatt|linearatt)|Delta(Net|Att)|Mixer$")
FOLLOWS_THE_LENGTH = re.compile("Indexer|longrope|dynamic")
# The check prefills each of these lengths, and then decodes. They are on both sides of a convolution's width.
CHECKED_PROMPTS, CHECKED_TOKENS = (1, 7), 5
TOLERANCE = 1e-4  # This is a share of the largest logit, and well above float32's rounding.


@dataclass(frozen=True)
class CachedDecoder:
    """The way to call one module with a state."""

    module: nn.Module
    state_name: str

    def advance(self, ids: Tensor, state: Any) -> tuple[Tensor, Any]:
        """The logits after each of `ids`, and the next state. The old one is spent, and None is the start."""
        with torch.no_grad():
            output = self.module(input_ids=ids[None], use_cache=True, **{self.state_name: state})
        return output["logits"][0].float(), output[self.state_name]


def is_recurrent(module: nn.Module) -> bool:
    return any(RECURRENT_LAYER.search(type(part).__name__) for part in module.modules())


def find_cached_decoder(lm: LanguageModule, device: str) -> CachedDecoder | None:
    """None unless it is a recurrent module of transformers, whose state gives what the whole text does.

    A short check cannot see a past that changes once the text is long. That is so with some rotations, with
    indexers that choose keys, and perhaps with any other code.
    """
    if not (type(lm.module).__module__.startswith("transformers.") and is_recurrent(lm.module)):
        return None
    parts = [f"{type(part).__name__} {getattr(part, 'rope_type', '')}" for part in lm.module.modules()]
    if any(map(FOLLOWS_THE_LENGTH.search, parts)):
        return None
    parameters = inspect.signature(lm.module.forward).parameters
    for name in filter(parameters.__contains__, STATE_NAMES):
        decoder = CachedDecoder(lm.module, name)
        try:
            if all(_agrees(decoder, lm, prompt, device) for prompt in CHECKED_PROMPTS):
                return decoder
        except Exception as error:  # The model's code can raise anything, and the slow way still works.
            log.debug("The module cannot decode from its %s: %s", name, described(error))
    return None


def _agrees(decoder: CachedDecoder, lm: LanguageModule, prompt: int, device: str) -> bool:
    """Two texts take turns, which shows any state that the module keeps in itself."""
    generator, length = torch.Generator().manual_seed(0), min(lm.context, prompt + CHECKED_TOKENS)
    texts = torch.randint(lm.vocab_size, (2, length), generator=generator, device="cpu").to(device)
    expected, states = [lm.logits(text[None])[0] for text in texts], [None, None]
    for end in range(prompt, length + 1):
        for index, text in enumerate(texts):
            logits, states[index] = decoder.advance(text[end - 1 if end > prompt else 0 : end], states[index])
            right = expected[index][end - 1]
            if not (logits[-1] - right).abs().max() <= TOLERANCE * right.abs().max():
                return False
    return True
