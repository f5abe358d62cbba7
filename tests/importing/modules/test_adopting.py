import pytest
import torch

from gptserve_model.errors import ModelError
from gptserve_model.importing.modules.adopting import language_module
from tests.importing.modules import classes
from tests.importing.modules.classes import CONTEXT, VOCAB, built

IDS = torch.randint(VOCAB, (3, CONTEXT), generator=torch.Generator().manual_seed(1))


def assert_same_distribution(logits, expected):
    torch.testing.assert_close(logits.log_softmax(-1), expected.log_softmax(-1), atol=1e-5, rtol=0)


@pytest.mark.parametrize("kind", [*classes.CONVENTIONS, classes.Recurrent])
def test_the_usual_conventions_are_found(kind):
    module = built(kind)
    lm = language_module(module, CONTEXT)
    assert (lm.vocab_size, lm.context) == (VOCAB, CONTEXT)
    assert (lm.last_logits is not None) == (kind is classes.OnlyLast)
    for ids in (IDS, IDS[:1, :1], IDS[:2, :2], IDS[:, :13]):
        assert_same_distribution(lm.logits(ids), module.eval().plain(ids))


def test_the_module_is_left_as_it_was_found():
    module = built(classes.Untidy)
    module.norm.eval()
    module.head.weight.grad = torch.ones_like(module.head.weight)
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    modes, generator = [part.training for part in module.modules()], torch.get_rng_state()
    lm = language_module(module, CONTEXT)
    assert torch.equal(torch.get_rng_state(), generator)
    logits = lm.logits(IDS)
    torch.testing.assert_close(module.state_dict(), state, atol=0, rtol=0)
    assert [part.training for part in module.modules()] == modes
    assert (module.lengths, module.cache) == ([], None)
    assert module.head.weight.grad.eq(1).all()
    assert_same_distribution(logits, module.eval()(IDS))


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        (classes.Unmasked, "is not causal"),
        (classes.MixesRows, "mixes the rows"),
        (classes.AlwaysDrops, "other logits each time"),
    ],
)
def test_a_module_that_cannot_generate_is_refused(kind, cause):
    with pytest.raises(ModelError, match=f"{kind.__name__} .*{cause}"):
        language_module(built(kind), CONTEXT)
