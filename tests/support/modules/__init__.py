"""Small language models, written in the many ways that people write them.

`built(name)` gives any of them with random weights. Those in `RECORDABLE` have a graph, those in `RECURRENT`
are causal but have none, and those in `NOT_CAUSAL` must never be served.
"""

from functools import partial

import torch

from gptserve_model.language_module import LanguageModule
from tests.support.modules import attention, experts, graphless, padding, shifts, whole
from tests.support.modules.stack import CONTEXT, VOCABULARY, Stack


def _stacks(part, **kinds):
    return {name: partial(Stack, **{part: kind}) for name, kind in kinds.items()}


WHOLE = {
    "classic": whole.Classic,
    "per_head": whole.PerHead,
    "torch_encoder": whole.TorchEncoder,
    "einsums": whole.Einsums,
    "complex_rotary": whole.ComplexRotary,
    "speedrun": whole.Speedrun,
    "encoder_padding": padding.EncoderPadding,
    "kept_keys": padding.KeptKeys,
}
ATTENTIONS = _stacks(
    "mixer",
    late_window=attention.LateWindow,
    soft_cap=attention.SoftCap,
    alibi=attention.Alibi,
    alibi_by_key=attention.AlibiByKey,
    buckets=attention.Buckets,
    sinks=attention.Sinks,
    softmax_plus_one=attention.SoftmaxPlusOne,
    divided_last=attention.DividedLast,
    folded_heads=attention.FoldedHeads,
    head_temperatures=attention.HeadTemperatures,
    differential=attention.Differential,
    latent=attention.Latent,
    multihead=attention.Multihead,
    zero_key=attention.ZeroKey,
    learned_and_zero_key=attention.LearnedAndZeroKey,
    memory_slots=attention.MemorySlots,
    summed_scores=attention.SummedScores,
    summed_shared_scores=attention.SummedSharedScores,
)
SHIFTS = _stacks(
    "mixer",
    padded_shift=shifts.PaddedShift,
    rolled_shift=shifts.RolledShift,
    repeated_first=shifts.RepeatedFirst,
    depthwise=shifts.Depthwise,
    dilated=shifts.Dilated,
)
EXPERTS = _stacks(
    "mlp",
    where_loop=experts.WhereLoop,
    mask_loop=experts.MaskLoop,
    slot_loop=experts.SlotLoop,
    unique_loop=experts.UniqueLoop,
    repeated_rows=experts.RepeatedRows,
    sort_and_split=experts.SortAndSplit,
    dense_gates=experts.DenseGates,
    all_experts=experts.AllExperts,
    indexed_weights=experts.IndexedWeights,
    switch=experts.Switch,
    one_after_another=experts.OneAfterAnother,
    stacked_loop=experts.StackedLoop,
    unlike_experts=experts.UnlikeExperts,
)
RECORDABLE = WHOLE | ATTENTIONS | SHIFTS | EXPERTS
RECURRENT = _stacks(
    "mixer",
    gru=graphless.Gru,
    scan=graphless.Scan,
    running_mean=graphless.RunningMean,
    linear_attention=graphless.LinearAttention,
    chunked=graphless.Chunked,
    fixed_mixing=graphless.FixedMixing,
)
NOT_CAUSAL = _stacks(
    "mixer",
    unmasked=graphless.Unmasked,
    pooled=graphless.Pooled,
    centred_convolution=graphless.CentredConvolution,
    expert_choice=graphless.ExpertChoice,
)
MODULES = RECORDABLE | RECURRENT | NOT_CAUSAL


def with_random_weights(module, context=CONTEXT):
    """The module in eval mode, with weights that are large and unlike, so that every term matters."""
    generator = torch.Generator().manual_seed(0)
    for weight in module.parameters():
        weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return LanguageModule(module.eval(), getattr(module, "logits", module), VOCABULARY, context)


def built(name, context=CONTEXT):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return with_random_weights(MODULES[name](context=context), context)
