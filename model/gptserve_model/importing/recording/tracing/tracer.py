"""Traces a module: one forward pass, at the full context, in which nothing is computed.

1. The module runs on tensors that have shapes and no elements, and a tape notes each call (`dispatch`,
   `decompositions`). So every branch on the length is taken as at the full context, at no cost.
2. Each call that the logits depend on becomes nodes (`translator`). Views, slices and joins make none: a few
   rows and columns are followed back through them, to the features of tokens that they are (`reader`).
3. What depends on no token is evaluated, as far as it is needed: tables (`constants`), and what an attention
   does to its scores (`scores`).
4. Where Python asked about the ids, the pass is repeated with other answers (`branches`).

Parameters and activations are never rounded to half precision. A constant keeps its author's rounding.
"""

import traceback

import torch

from gptserve_model.errors import RecordingError
from gptserve_model.graph.graph import Graph
from gptserve_model.importing.recording.calling import left_as_found, plain_torch
from gptserve_model.importing.recording.tracing.branches import QuestionedTape, check_branches
from gptserve_model.importing.recording.tracing.dispatch import Dispatcher
from gptserve_model.importing.recording.tracing.tape import LazyTensor, Tape
from gptserve_model.importing.recording.tracing.translator import Translator
from gptserve_model.importing.recording.tracing.values import Site, Source, Value, is_authors
from gptserve_model.language_module import LanguageModule
from gptserve_model.weights import Weights

# A layer takes a few dozen calls for each of its matrices. Far more is a loop over the tokens.
SPARE_CALLS = 10_000
CALLS_PER_MATRIX = 100


def trace(lm: LanguageModule) -> tuple[Graph, Weights]:
    """A graph of the module, not yet tidied or checked, and its tensors. Raises RecordingError."""
    if lm.context < 2:
        raise RecordingError("a module with a context of one token cannot be recorded")
    tape = QuestionedTape(lm)
    names = {source.name for source in tape.sources if source.name is not None}
    ids = tape.leaf(_example_ids(lm))
    ids.from_tokens = True
    try:
        logits = _forward(lm, tape, ids)
        translator = Translator(ids, names)
        with torch.no_grad():
            graph = translator.graph(logits, tape.sources)
        check_branches(tape, logits, lambda: _forward(lm, tape, ids))
    except RecordingError:
        raise
    except Exception as error:
        raise _site_of(error, tape).refusal(f"tracing it raised {type(error).__name__}: {error}") from error
    return graph, {name: translator.tensors.weights[name] for name in graph.tensors}


def _example_ids(lm: LanguageModule) -> torch.Tensor:
    """What Python sees if it looks. They avoid the vocabulary's ends, where special tokens usually are."""
    third = lm.vocab_size // 3
    order = torch.randperm(lm.context, generator=torch.Generator().manual_seed(0))
    return third + order[None] % max(third, 1)


def _forward(lm: LanguageModule, tape: Tape, ids: Source) -> Value:
    """The [tokens, vocabulary] logits."""
    matrices = sum(len(weight) if weight.ndim > 2 else 1 for weight in lm.module.parameters())
    dispatcher = Dispatcher(tape, SPARE_CALLS + CALLS_PER_MATRIX * matrices)
    # In inference mode, torch hands over operations such as attention and dropout before it splits them.
    with left_as_found(lm.module), plain_torch(), torch.inference_mode(), dispatcher:
        logits = lm.logits(LazyTensor.of(ids))
        if logits.shape[:-1] != ids.shape or logits.shape[-1] < lm.vocab_size:
            raise RecordingError(
                f"the module gives logits of shape {list(logits.shape)} for {lm.context:,} tokens"
            )
        return tape.value(logits[0, :, : lm.vocab_size])


def _site_of(error: Exception, tape: Tape) -> Site:
    """The author's line that raised, or else the last operation."""
    lines = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if is_authors(frame)]
    if not lines:
        return tape.site
    frame, line = lines[-1]
    return Site(frame.f_code.co_name, frame.f_code.co_filename, line)
