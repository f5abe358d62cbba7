"""Chat samples as the model says, and takes another template if it is given one."""

import json
import re
from dataclasses import replace

import pytest
import transformers

import gptserve
from gptserve_model.chat.template_files import read_template
from gptserve_model.config import Origin, SamplingDefaults
from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import checkpoint_metadata, model_from, save_checkpoint
from gptserve_model.formats.huggingface.named_templates import as_one_template
from gptserve_model.formats.huggingface.tokenizer import defaults_from
from tests.chat.test_tools import called
from tests.support.chats import HERMES, PLAIN, QUESTION, TOOLS, Family, babbling, prompt_text, tokenizer_of
from tests.support.running import serving

GENERATION = {"do_sample": True, "temperature": 0.3, "top_k": 4, "top_p": 0.9, "repetition_penalty": 1.3}
SAMPLING = {name: value for name, value in GENERATION.items() if name != "do_sample"}


def test_chat_and_only_chat_takes_the_models_sampling_where_a_request_has_none():
    model = babbling(PLAIN)
    sampling = defaults_from([GENERATION], None, 1).sampling
    model = replace(model, defaults=model.defaults.model_copy(update={"sampling": sampling}))
    fixed = {"seed": 1, "max_tokens": 30}
    with serving(model) as client:
        prompt = client.post("/tokenize", json={"messages": QUESTION}).json()["tokens"]

        def chat(**fields):
            answer = client.post("/v1/chat/completions", json={"messages": QUESTION} | fixed | fields)
            return answer.json()["choices"][0]["message"]["content"]

        def generate(**fields):
            return client.post("/generate", json={"prompt": prompt} | fixed | fields).json()["text"]

        assert chat() == chat(temperature=None) == generate(**SAMPLING) != generate()
        assert chat(temperature=1, top_k=0) == generate(top_p=0.9, repetition_penalty=1.3) != chat()


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"do_sample": False, "temperature": 0.7}, {"temperature": 0}),
        ({"temperature": "warm", "top_p": 3, "top_k": 20, "min_p": None, "num_beams": 2}, {"top_k": 20}),
    ],
)
def test_an_odd_generation_config_still_loads(config, expected):
    assert SamplingDefaults.from_generation_config(config).given == expected


def test_an_older_checkpoint_has_its_sampling_in_its_origin():
    model = replace(babbling(PLAIN), origin=Origin(config={}, generation_config=GENERATION))
    metadata = checkpoint_metadata(model)
    assert "sampling" not in metadata["generation"]
    assert model_from("old", model.weights, metadata).defaults.sampling.given == SAMPLING


def test_a_given_template_holds_for_its_own_start_only(tmp_path):
    model, path, file = babbling(PLAIN), tmp_path / "m.safetensors", tmp_path / "t.jinja"
    save_checkpoint(replace(model, defaults=model.defaults.model_copy(update={"chat_template": None})), path)
    file.write_bytes(b"\xef\xbb\xbf{{ messages[0].content }}\r\n{{ eos_token }}\r\n")
    for given, prompt in (
        (file, "a\n<|im_end|>"),
        (str(file), "a\n<|im_end|>"),
        ("{{ messages | length }}", "1"),
    ):
        with gptserve.load(path, chat_template=given, speculation=False) as loaded:
            expected = loaded.generate(prompt, max_tokens=9, seed=1)
            assert loaded.chat("a", max_tokens=9, seed=1).token_ids == expected.token_ids
    with (
        gptserve.load(path, speculation=False) as loaded,
        pytest.raises(GptserveError, match="no chat template"),
    ):
        loaded.chat("a")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "no Jinja template"),
        (b'{"eos_token": "{{ messages }}"}', "no Jinja template"),
        (b'{"chat_template": "{{ messages }}",}', "not valid JSON"),
        (b"{{ .Prompt }}", "Go template"),
        ("{{ messages }}".encode("utf-16"), "not UTF-8"),
        (b"{{ messages }}\n{% for %}", "not valid Jinja: line 2"),
    ],
)
def test_a_file_that_is_no_template_is_refused_before_the_model_loads(tmp_path, content, words):
    if content is not None:
        (tmp_path / "t").write_bytes(content)
    with pytest.raises(GptserveError, match=f"chat_template: .*{re.escape(words)}"):
        gptserve.load(tmp_path / "no model", chat_template=tmp_path / "t")


def test_named_templates_are_chosen_as_transformers_chooses_them(tmp_path):
    named = {"default": f"\n {PLAIN.template}\n  \n", "tool_use": f"\n{HERMES.template}\n\n"}
    entries = [{"name": name, "template": source} for name, source in named.items()]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": entries}))
    assert read_template(tmp_path / "tokenizer_config.json") == as_one_template(named)
    family = Family(as_one_template(named))
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer_of(PLAIN).inner, chat_template=named
    )
    for tools in (None, TOOLS):
        expected = theirs.apply_chat_template(
            QUESTION, tools=tools, add_generation_prompt=True, tokenize=False
        )
        assert prompt_text(family, {"messages": QUESTION, "tools": tools}) == expected
    assert '"name": "weather_map"' in prompt_text(family, {"messages": called("a")})
