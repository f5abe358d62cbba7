"""What the tensors cannot show is tested by loss: the author's constants, and the vocabulary."""

import json
import re

import pytest
import tokenizers
import torch
from torch.nn import functional as F

from gptserve_model.errors import ModelError
from tests.importing.checking import assert_same_model, imported, random_ids, save_reference, through_source
from tests.importing.homemade import CONTEXT, Homemade
from tests.importing.trained import CHARS, TEXT, build, source, train, trained

FLAGS = {
    "heads": 2, "context": 64, "activation": "relu", "attention_scale": "head", "embedding_scale": 1,
    "norm": "rmsnorm", "norm_placement": "pre", "norm_eps": 1e-7, "positions": "rotary", "rotary_base": 100,
    "qkv_order": "qkv", "qkv_layout": "stacked",
}  # fmt: skip
NO_EXTRAS = ["WINDOW=None", "SHARPNESS=1.0"]


def text_file(folder, text=TEXT):
    (folder / "input.txt").write_text(text, encoding="utf-8")
    return folder / "input.txt"


def vocabulary_file(folder, tokens=CHARS):
    (folder / "tokens.json").write_text(json.dumps(tokens))
    return folder / "tokens.json"


def with_chars(folder, text=TEXT):
    return {"chars": text_file(folder, text), "tokenizer": None}


def by_reference(folder, model, **settings):
    reference = save_reference(folder, model, random_ids(0, 64, 64))
    return imported(folder, model.state_dict(), reference=reference, context=64, **settings)


def test_a_stale_head_count_is_corrected_on_english_when_there_is_no_text(tmp_path, said):
    ours = through_source(
        tmp_path, trained(), source(N_HEADS=4), set=NO_EXTRAS, tokenizer=vocabulary_file(tmp_path)
    )
    assert_same_model(ours, trained())
    assert "a sample of English shows that heads is 2, and not 4" in said.text


def test_two_stale_constants_are_both_corrected(tmp_path):
    ours = through_source(
        tmp_path, trained(), source(N_HEADS=8, ROPE_BASE=5e5), set=NO_EXTRAS, **with_chars(tmp_path)
    )
    assert_same_model(ours, trained())


@pytest.mark.parametrize(
    ("training", "constants", "wanted"),
    [
        ({}, {"SHARPNESS": 0.125}, "--set SHARPNESS=VALUE"),
        ({"WINDOW": 4}, {}, "--set WINDOW=VALUE"),
        ({}, {"BLOCK_SIZE": 256}, r"context would be 256 .*\n  --context N"),
    ],
)
def test_a_stale_number_that_loss_cannot_pin_down_is_asked_for(training, constants, wanted, tmp_path):
    others = [setting for setting in NO_EXTRAS if setting.partition("=")[0] not in wanted]
    known = {"heads": 2, "set": ["ROPE_BASE=100.0", *others]}
    with pytest.raises(ModelError, match=wanted):
        through_source(tmp_path, trained(**training), source(**constants), **known, **with_chars(tmp_path))


def test_a_stored_value_that_the_loss_speaks_against_is_kept_with_a_warning(tmp_path, said):
    (tmp_path / "model.py").write_text(source())
    saved, known = {"model": trained().state_dict(), "n_head": 4}, {"set": NO_EXTRAS, "rotary_base": 100}
    ours = imported(tmp_path, saved, source=tmp_path / "model.py", **known, **with_chars(tmp_path))
    assert ours.info.heads == (4, 4)
    assert "Check --heads: the loss on your text speaks against heads = 4 (2: " in said.text


def test_english_decides_nothing_for_a_model_of_something_else(tmp_path, said):
    scrambled = vocabulary_file(tmp_path, CHARS[::-1])
    ours = through_source(tmp_path, trained(), source(N_HEADS=4), tokenizer=scrambled)
    assert ours.info.heads == (4, 4)
    assert "matches your own class" not in said.text
    unproven = said.text.partition("Unproven: ")[2]
    for value in ("heads = 4", "ROPE_BASE = 100.0", "SHARPNESS = 1.0", "WINDOW = None", "context of 64"):
        assert value in unproven
    assert "the vocabulary" in unproven


def test_a_flag_that_the_loss_speaks_against_is_kept_and_named(tmp_path, said):
    ours = imported(tmp_path, trained().state_dict(), **FLAGS | {"heads": 4}, **with_chars(tmp_path))
    assert ours.architecture.heads == 4
    assert "Check --heads: the loss on your text speaks against --heads 4 (2: " in said.text


def test_right_flags_draw_no_objection_and_the_loss_is_shown(tmp_path, said):
    text = TEXT[1000:1065]
    settings = {"tokenizer": vocabulary_file(tmp_path), "text": text_file(tmp_path, text + "\N{SNOWMAN}")}
    imported(tmp_path, trained().state_dict(), **FLAGS, **settings)
    ids = torch.tensor([CHARS.index(char) for char in text])
    loss = F.cross_entropy(trained()(ids[None, :-1])[0], ids[1:]).item()
    assert float(re.search(r"loss on your text is (\S+) nats", said.text)[1]) == pytest.approx(loss, abs=0.01)
    assert "Check" not in said.text
    assert "--norm-eps" in said.text.partition("Unproven: ")[2]


def test_an_overfitted_model_is_not_blamed_for_text_that_surprises_it(tmp_path, said):
    settings = {"tokenizer": vocabulary_file(tmp_path), "text": text_file(tmp_path, TEXT[50_000:60_000])}
    imported(tmp_path, trained(600, characters=5000).state_dict(), **FLAGS, **settings)
    assert float(re.search(r"loss on your text is (\S+) nats", said.text)[1]) > 3
    assert "Check" not in said.text


def test_a_changed_nanogpt_is_not_taken_for_the_usual_one(tmp_path):
    theirs = Homemade(tied=True, post_norm=True, scale_embedding=True)
    ids = torch.tensor([CHARS.index(char) % 53 for char in TEXT])
    weights = [tensor.requires_grad_() for name, tensor in theirs.state.items() if "mask" not in name]
    optimizer = torch.optim.AdamW(set(weights), 1e-2)
    for start in range(0, 120 * 400, 400):
        windows = ids[start : start + 400].view(16, CONTEXT + 1)
        F.cross_entropy(theirs(windows[:, :-1]).mT, windows[:, 1:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    state = {f"transformer.{name}": tensor.detach() for name, tensor in theirs.state.items()}
    state["transformer.wpe.weight"] = state.pop("transformer.wpe")[0]
    sizes = {"n_layer": 2, "n_head": 3, "n_embd": 48, "block_size": CONTEXT, "vocab_size": 53, "bias": False}
    text = "".join(CHARS[id_] for id_ in ids.tolist())
    with pytest.raises(ModelError, match=r"speaks against .* which is what nanoGPT does"):
        imported(tmp_path, {"model": state, "model_args": sizes}, **with_chars(tmp_path, text))


@pytest.mark.parametrize("missing", ["!(", "XZ", "xz"])
def test_a_text_that_lacks_two_characters_is_refused_unless_overruled(missing, tmp_path, said):
    settings = with_chars(tmp_path, TEXT.translate(dict.fromkeys(map(ord, missing))))
    with pytest.raises(ModelError, match=r"does not explain your text.*--trust-vocabulary"):
        by_reference(tmp_path, trained(), **settings)
    assert len(by_reference(tmp_path, trained(), trust_vocabulary=True, **settings).tokenizer.ids) == 62
    assert "Unproven: the vocabulary" in said.text


WRONG_ORDERS = {
    "first appearance": list(dict.fromkeys(TEXT[64:] + TEXT)),
    "ignoring case": sorted(CHARS, key=str.lower),
    "two letters swapped": [{"m": "u", "u": "m"}.get(char, char) for char in CHARS],
}


@pytest.mark.parametrize("order", WRONG_ORDERS)
def test_a_vocabulary_in_another_order_is_refused_only_on_the_users_text(order, tmp_path):
    tokenizer = vocabulary_file(tmp_path, WRONG_ORDERS[order])
    assert by_reference(tmp_path, trained(), tokenizer=tokenizer).tokenizer.id_of("m") == WRONG_ORDERS[
        order
    ].index("m")
    with pytest.raises(ModelError, match="does not explain your text"):
        by_reference(tmp_path, trained(), tokenizer=tokenizer, text=text_file(tmp_path))


def test_word_pieces_of_the_right_size_from_other_text_are_refused(tmp_path):
    right, wrong = tokenizers.ByteLevelBPETokenizer(), tokenizers.ByteLevelBPETokenizer()
    for name, pieces, text in (("right", right, TEXT), ("wrong", wrong, TEXT[:50_000])):
        pieces.train_from_iterator([text], 600, show_progress=False)
        pieces.save(str(tmp_path / f"{name}.json"))
    theirs = train(build(source(), 600), right.encode(TEXT).ids, steps=150)
    ours = by_reference(tmp_path, theirs, tokenizer=tmp_path / "right.json", text=text_file(tmp_path))
    assert ours.tokenizer.encode("the value") == right.encode("the value").ids
    with pytest.raises(ModelError, match="does not explain your text"):
        by_reference(tmp_path, theirs, tokenizer=tmp_path / "wrong.json", text=text_file(tmp_path))


@pytest.mark.parametrize("steps", [3, 10, 30])
def test_the_right_vocabulary_passes_however_short_the_training(steps, tmp_path):
    ours = by_reference(tmp_path, trained(steps), **with_chars(tmp_path))
    assert ours.tokenizer.encode("".join(CHARS)) == list(range(64))


def test_random_weights_say_nothing_against_a_vocabulary(tmp_path, said):
    untrained = build(source())
    untrained.head.weight.data *= 10  # sure of itself, and far worse than guessing
    by_reference(tmp_path, untrained, **with_chars(tmp_path))
    assert "Unproven: the vocabulary (the weights look untrained)" in said.text


def test_a_file_that_only_lists_the_characters_is_not_taken_for_text(tmp_path, said):
    by_reference(tmp_path, trained(), **with_chars(tmp_path, "".join(CHARS)))
    assert "The loss on a sample of English is" in said.text


def test_a_text_in_another_script_is_refused(tmp_path):
    text = text_file(tmp_path, "\N{GREEK SMALL LETTER LAMDA}\N{GREEK SMALL LETTER PI} " * 500)
    with pytest.raises(ModelError, match="tokens for only 33%"):
        by_reference(tmp_path, trained(), tokenizer=vocabulary_file(tmp_path), text=text)


@pytest.mark.parametrize("setting", ["chars", "text", "tokenizer"])
def test_an_empty_file_is_named(setting, tmp_path):
    settings = {"tokenizer": vocabulary_file(tmp_path) if setting == "text" else None}
    with pytest.raises(ModelError, match=r"input\.txt is empty"):
        by_reference(tmp_path, trained(), **settings | {setting: text_file(tmp_path, "")})
