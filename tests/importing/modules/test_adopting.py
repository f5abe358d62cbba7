from pathlib import Path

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
    ("kind", "cause", "code"),
    [
        (classes.Unmasked, "is not causal", "attended = F.scaled_dot_product_attention"),
        (classes.PoolsPairs, "is not causal", "x = x + x[:, partners]"),
        (classes.LooksAheadLate, "is not causal", "x = x + x.roll(-1, 1)"),
        (classes.MixesRows, "mixes the rows", "x = x - x.mean(0)"),
        (classes.LacksBatchFirst, "mixes the rows", "x = self.lstm(self.hidden(ids))[0]"),
        (classes.AlwaysDrops, "other logits each time", "x = F.dropout("),
        (classes.TakesARoot, "not numbers", "x = self.hidden(ids).sqrt()"),
        (classes.Broken, "raised KeyError", 'return self.plain(ids) * {}["scale"]'),
    ],
)
def test_a_refusal_names_the_cause_and_the_line(kind, cause, code):
    lines = Path(classes.__file__).read_text().splitlines()
    (number,) = [number for number, line in enumerate(lines, 1) if code in line]
    with pytest.raises(ModelError, match=rf"{kind.__name__} .*{cause}.*classes.py:{number} "):
        language_module(built(kind), CONTEXT)


def test_hidden_states_are_not_taken_for_logits():
    with pytest.raises(ModelError, match=r"returns \[2, 7, 16\], and no logits.*call=lambda"):
        language_module(built(classes.Headless), CONTEXT)


def test_call_says_how_to_get_the_logits():
    module = built(classes.Headless)
    lm = language_module(module, CONTEXT, lambda module, ids: module.head(module(ids)))
    assert_same_distribution(lm.logits(IDS), module.eval().plain(IDS))


def test_float32_parameters_are_shared_and_ties_are_kept():
    module = built(classes.Tiny)
    module.head.weight = module.tokens.weight
    stand_in = language_module(module, CONTEXT).module
    assert stand_in.head.weight is stand_in.tokens.weight
    assert stand_in.head.weight.data_ptr() == module.head.weight.data_ptr()


@pytest.mark.parametrize("kind", [classes.WithRotation, classes.InsistsOnBfloat16])
def test_a_module_in_bfloat16_is_run_in_float32(kind):
    module = built(kind).bfloat16()
    lm = language_module(module, CONTEXT)
    assert {tensor.dtype for tensor in module.state_dict().values()} == {torch.bfloat16}
    exact = built(kind).eval()
    exact.load_state_dict(module.state_dict())
    assert_same_distribution(lm.logits(IDS), exact(IDS))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_a_norm_with_no_epsilon_keeps_that_of_its_own_dtype(dtype):
    module = built(classes.Tiny).to(dtype)
    faint = torch.full((1, classes.WIDTH), 2.0**-13)  # Its square is an eighth of float32's epsilon.
    normed = language_module(module, CONTEXT).module.norm(faint)
    torch.testing.assert_close(normed, module.norm(faint.to(dtype)).float(), rtol=0.01, atol=0)


def refuse(graph, inputs):
    raise AssertionError("it was compiled")


def test_a_compiled_method_runs_as_it_is_written_and_stays_compiled_for_its_author():
    class Decorated(classes.Tiny):
        hidden = torch.compile(classes.Tiny.hidden, backend=refuse)

    module = built(Decorated)
    assert_same_distribution(language_module(module, CONTEXT).logits(IDS), built(classes.Tiny).eval()(IDS))
    with pytest.raises(Exception, match="it was compiled"):
        module(IDS)


def test_a_transformers_model_runs_without_its_cache_and_its_flash_kernels():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    module = LlamaForCausalLM(LlamaConfig(vocab_size=VOCAB, max_position_embeddings=CONTEXT, **sizes))
    expected = module.eval()(IDS).logits
    module.config._attn_implementation = "flash_attention_2"
    lm = language_module(module)
    assert (lm.context, module.config._attn_implementation) == (CONTEXT, "flash_attention_2")
    assert_same_distribution(lm.logits(IDS), expected)


def test_wrappers_are_taken_off_and_nothing_is_compiled():
    module = built(classes.Tiny)
    expected, names = module.eval()(IDS), list(module.state_dict())
    module.qkv = torch.compile(module.qkv, backend=refuse)
    module.forward = torch.compile(module.forward, backend=refuse)
    module.compile(backend=refuse)
    lm = language_module(torch.nn.DataParallel(torch.compile(module, backend=refuse)).train(), CONTEXT)
    assert list(lm.module.state_dict()) == names
    assert_same_distribution(lm.logits(IDS), expected)


def test_the_callers_autocast_and_inference_mode_change_nothing():
    module = built(classes.Tiny)
    with torch.autocast("cpu"), torch.inference_mode():
        lm = language_module(module, CONTEXT)
        logits = lm.logits(IDS)
    assert_same_distribution(logits, module.eval()(IDS))
    assert torch.equal(lm.logits(IDS), logits)


def test_a_learned_table_of_positions_shows_the_context():
    assert language_module(built(classes.Tiny)).context == CONTEXT
    with pytest.raises(ModelError, match="Give context=N"):
        language_module(built(classes.Recurrent))


@pytest.mark.parametrize("context", [CONTEXT + 1, 100_000])
def test_a_context_that_the_module_cannot_run_is_refused(context):
    with pytest.raises(ModelError, match=f"cannot run a context of {context:,} tokens.*IndexError"):
        language_module(built(classes.Tiny), context)
