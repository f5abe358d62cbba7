"""A folder's tokenizer, special tokens and template are what transformers makes of its files."""

import codecs
import json

import pytest
import sentencepiece
import tokenizers
import transformers

from gptserve_model.errors import ModelError
from gptserve_model.formats.huggingface.loading import read_tokenizer
from gptserve_model.loading import load_model
from tests.support.folders import byte_tokenizer, edit_json, save_tiny, tiny_model

TEXTS = ["the other", " then  the\nend ", "é雪 42", "a<|endoftext|> b <tool> the", "</s>the <s> x"]


def assert_same_tokens(folder):
    theirs, ours = transformers.AutoTokenizer.from_pretrained(folder), load_model(folder)
    assert [ours.tokenizer.encode(text) for text in TEXTS] == [theirs.encode(text) for text in TEXTS]
    assert ours.defaults.chat_tokens == theirs.special_tokens_map
    return ours


@pytest.fixture
def folder(tmp_path):
    save_tiny("llama", tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "setting",
    [
        {"add_prefix_space": True},
        {"split_special_tokens": True},
        {"added_tokens_decoder": {"260": {"content": "<tool>", "lstrip": True, "special": False}}},
        {"extra_special_tokens": {"tool_token": "<tool>"}},
        {"tokenizer_class": "Qwen2Tokenizer", "pad_token": {"__type": "AddedToken", "content": "<tool>"}},
    ],
    ids=lambda setting: next(iter(setting)),
)
def test_settings_outside_tokenizer_json_are_applied(folder, setting):
    plain = load_model(folder).tokenizer
    edit_json(folder / "tokenizer_config.json", **setting)
    ours = assert_same_tokens(folder).tokenizer
    assert any(ours.encode(text) != plain.encode(text) for text in TEXTS)


def test_a_vocabulary_and_merges_from_before_tokenizer_json(tmp_path):
    save_tiny("gpt2", tmp_path)
    byte_tokenizer().backend_tokenizer.model.save(str(tmp_path))
    (tmp_path / "added_tokens.json").write_text('{"<tool>": 260}')
    (tmp_path / "tokenizer_config.json").write_text('{"add_bos_token": true}')
    assert assert_same_tokens(tmp_path).tokenizer.encode("the<tool>") == [259, 257, 260]


@pytest.mark.parametrize("legacy", [True, False])
def test_a_sentencepiece_model(legacy, tmp_path):
    tiny_model("llama", vocab_size=300).save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(["the other end of the tether", "then there were three"] * 9),
            model_writer=file, model_type="bpe", vocab_size=290, byte_fallback=True, minloglevel=2,
        )  # fmt: skip
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": legacy}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    ours = assert_same_tokens(tmp_path).tokenizer
    assert ours.decode(ours.encode("the other 雪")) == "<s>the other 雪"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_lone_tokenizer_json_of_another_kind_is_used_as_saved(family, tmp_path):
    save_tiny(family, tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({" ": 0, "a": 1, "é": 2, "\n": 3}, []))
    words.decoder = tokenizers.decoders.Fuse()
    words.save(str(tmp_path / "tokenizer.json"))
    assert load_model(tmp_path).tokenizer.encode("a é\n") == [1, 0, 2, 3]


def test_an_eos_that_only_the_tokenizer_names_also_ends_a_text(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 9]}')
    edit_json(folder / "tokenizer_config.json", eos_token="<|eot|>")
    model = load_model(folder)
    assert model.defaults.eos_ids == (7, 9, model.tokenizer.id_of("<|eot|>"))


def test_a_token_with_no_row_matters_only_if_prompts_are_given_it(tmp_path):
    tiny_model("gpt2", vocab_size=260).save_pretrained(tmp_path)
    byte_tokenizer(pad_token="[PAD]").save_pretrained(tmp_path)
    assert len(load_model(tmp_path).tokenizer.encode("the[PAD]")) == 6
    for use in ({"bos_token": "[PAD]", "add_bos_token": True}, {"chat_template": "[PAD]{{ messages }}"}):
        byte_tokenizer(pad_token="[PAD]", **use).save_pretrained(tmp_path)
        with pytest.raises(ModelError, match="only 260 rows"):
            load_model(tmp_path)


def test_the_default_template_is_chosen_as_transformers_chooses(folder):
    named = [{"name": "rag", "template": "tools"}, {"name": "default", "template": "named"}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)
    assert load_model(folder).defaults.chat_template == "named"
    (folder / "chat_template.jinja").write_bytes(b"in a\r\nfile")
    assert load_model(folder).defaults.chat_template == "in a\nfile"


def test_files_that_a_windows_editor_saved_give_the_same_model(folder):
    (folder / "chat_template.jinja").write_text("{{ eos_token }}\n")
    clean = load_model(folder)
    for file in [*folder.glob("*.json"), folder / "chat_template.jinja"]:
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    edited = load_model(folder)
    assert (edited.graph, edited.defaults) == (clean.graph, clean.defaults)
    assert edited.tokenizer.definition == clean.tokenizer.definition


def test_a_tokenizer_is_read_from_a_folder_with_no_model(tmp_path):
    with pytest.raises(ModelError, match="has no tokenizer"):
        read_tokenizer(str(tmp_path))
    theirs = byte_tokenizer(add_prefix_space=True, chat_template="hello")
    theirs.save_pretrained(tmp_path)
    for _ in ("converted", "cached"):
        tokenizer, defaults = read_tokenizer(str(tmp_path))
        assert tokenizer.encode("the end") == theirs.encode("the end")
        assert (defaults.eos_ids, defaults.chat_template) == ((259,), "hello")
