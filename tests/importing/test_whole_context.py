"""An import is compared at every position, and says how far."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from gptserve_model.errors import ModelError
from gptserve_model.importing.verifying.comparing import CHUNK_LOGITS, Reference, compare
from tests.importing.checking import assert_same_model, imported, random_ids, save_reference, through_source
from tests.importing.trained import build, source

GIVEN = {"heads": 2, "set": ["ROPE_BASE=100.0", "SHARPNESS=1.0", "WINDOW=None"]}
LATE_CHANGES = {
    "a window": (200, "seen.triu(1 - WINDOW) if WINDOW else seen", "seen.triu(-199)"),
    "positions that stop counting": (151, "torch.arange(length)", "torch.arange(length).clamp(max=150)"),
    "the last position's logits": (
        299,
        "self.head(x)",
        "self.head(x) * (torch.arange(x.shape[1]) != 299)[:, None]",
    ),
}


@pytest.mark.parametrize("change", LATE_CHANGES)
def test_what_begins_late_is_recorded_from_a_class_and_refused_from_a_reference(change, tmp_path):
    position, old, new = LATE_CHANGES[change]
    code = source().replace(old, new)
    theirs = build(code)
    assert_same_model(through_source(tmp_path, theirs, code, context=300, **GIVEN), theirs)
    reference = save_reference(tmp_path, theirs, random_ids(0, length=300)[:1])
    known = {"heads": 2, "positions": "rotary", "rotary_base": 100, "activation": "relu", "norm": "rmsnorm"}
    with pytest.raises(ModelError, match=f"all 300 tokens.* differ from position {position} on"):
        imported(tmp_path, theirs.state_dict(), reference=reference, **known)


def test_the_message_gives_the_length_and_rmsnorm_keeps_float32s_epsilon(tmp_path, said):
    theirs = build(source())
    theirs.tok.weight.data *= 1e-3  # so that the epsilon matters
    ours = through_source(tmp_path, theirs, source(), context=300, **GIVEN)
    assert "matches your own class over 300 tokens, its whole context" in said.text
    assert_same_model(ours, theirs)


def test_the_message_says_when_less_than_the_context_was_compared(tmp_path, said):
    assert through_source(tmp_path, build(source()), source(), context=2100, **GIVEN).graph.context == 2100
    assert "over 2,048 tokens, with its masks and tables read for all 2,100" in said.text


def test_every_row_and_position_of_a_reference_counts(tmp_path):
    theirs, ids = build(source()), torch.cat([random_ids(seed, length=1100) for seed in range(3)])

    def spoiled(ids):
        logits = theirs(ids)
        logits[5, 1090, 7] += 0.05
        return logits

    with pytest.raises(ModelError, match="differ from position 1,090 on"):
        imported(tmp_path, theirs.state_dict(), reference=save_reference(tmp_path, spoiled, ids))


def test_a_short_reference_leaves_the_rest_of_the_context_unproven(tmp_path, said):
    theirs = build(source())
    imported(tmp_path, theirs.state_dict(), reference=save_reference(tmp_path, theirs), context=100)
    assert "over 24 tokens" in said.text
    assert "Unproven: positions past 24 in its context of 100" in said.text


def test_what_the_start_of_a_reference_cannot_show_is_settled_on_the_rest(tmp_path):
    theirs, ids = build(source(ROPE_BASE=1e3)), random_ids(0, length=80)
    ids[:, :20] = 0  # padding, on which all attention gives the same
    reference = save_reference(tmp_path, theirs, ids)
    known = {"heads": 2, "positions": "rotary", "qkv_order": "qkv"}
    assert_same_model(imported(tmp_path, theirs.state_dict(), reference=reference, **known), theirs)


class LargestTensor(TorchFunctionMode):
    size = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


def test_our_side_is_compared_in_chunks(tmp_path):
    theirs = build(source(), 50_000)
    reference = save_reference(tmp_path, theirs, random_ids(0, length=4))
    known = {"heads": 2, "positions": "rotary", "rotary_base": 100, "activation": "relu", "norm": "rmsnorm"}
    ours = imported(tmp_path, theirs.state_dict(), reference=reference, context=300, **known)
    ids = random_ids(0, 50_000, 100)[:1]
    whole = Reference(ids, theirs(ids).detach())
    with LargestTensor() as largest:
        assert compare(ours.architecture, ours.weights, whole).first_mismatch is None
    assert largest.size <= CHUNK_LOGITS < whole.logits.numel()
