"""Runs with a validation file, an existing tokenizer, other sizes or a prompt, and how they resume."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, processors

from gptserve_model.errors import GptserveError
from gptserve_model.formats.checkpoint import load_checkpoint, read_safetensors, write_safetensors
from gptserve_model.training.data.corpus import Corpus
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.settings import TrainSettings
from tests.training.fruit import SMALL, TEXT, run

pytestmark = pytest.mark.usefixtures("brief_reports")
TEMPLATE = "{% for message in messages %}{{ message.content }}</s>{% endfor %}"


def assert_same_weights(first, second):
    torch.testing.assert_close(
        load_checkpoint(first).weights, load_checkpoint(second).weights, rtol=0, atol=0
    )


@pytest.fixture
def tokenizer_folder(tmp_path):
    tokens = ["<s>", "</s>", *sorted(set(TEXT)), "an"]
    inner = Tokenizer(models.BPE({token: id_ for id_, token in enumerate(tokens)}, [("a", "n")]))
    inner.add_special_tokens(tokens[:2])
    inner.decoder = decoders.Fuse()
    inner.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    (folder := tmp_path / "tokenizer").mkdir()
    inner.save(str(folder / "tokenizer.json"))
    return folder


def test_an_existing_tokenizer_is_kept_with_its_template_and_is_not_needed_to_resume(
    text_file, tokenizer_folder
):
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (tokenizer_folder / "tokenizer_config.json").write_text(json.dumps(config))
    options = {"tokenizer": str(tokenizer_folder), "steps": 6}
    whole, _, _ = run(text_file, "whole", **options)
    run(text_file, stop_after=3, **options)
    shutil.rmtree(tokenizer_folder)
    out, _, _ = run(text_file, resume=True, **options)
    assert_same_weights(out, whole)
    model = load_checkpoint(out)
    assert [model.tokenizer.label(id_) for id_ in model.tokenizer.encode("banana")] == [
        "<s>",
        "b",
        "an",
        "an",
        "a",
    ]
    assert (model.defaults.bos_id, model.defaults.eos_ids, model.defaults.chat_template) == (
        0,
        (1,),
        TEMPLATE,
    )


def test_documents_end_and_begin_as_the_tokenizers_texts_do(tmp_path, tokenizer_folder):
    (tmp_path / "a.jsonl").write_text('{"text": "apple"}\n{"text": "cherry"}')
    (tmp_path / "b.txt").write_text("banana")
    settings = TrainSettings(tokenizer=str(tokenizer_folder), validation_file=[tmp_path / "b.txt"])
    corpus = Corpus(find_sources([tmp_path / "a.jsonl"], settings), settings)
    assert corpus.tokenizer.decode(corpus.training.tolist()) == "<s>apple</s><s>cherry"
    assert corpus.tokenizer.decode(corpus.validation.tolist()) == "<s>banana"


def test_what_a_tokenizer_cannot_do_is_named(text_file, tokenizer_folder):
    with pytest.raises(GptserveError, match=r"--sample-prompt: .* no token for 'z'"):
        run(text_file, tokenizer=str(tokenizer_folder), sample_prompt="az")
    with pytest.raises(GptserveError, match=r"--tokenizer .*gone\.json: No such file.*char, bpe"):
        run(text_file, tokenizer=str(tokenizer_folder / "gone.json"))
    text_file.write_text(TEXT + "\nfig\n" + TEXT)
    with pytest.raises(GptserveError, match=r"fruit\.txt, line 2001: .* no token for 'f'"):
        run(text_file, tokenizer=str(tokenizer_folder))


@pytest.mark.parametrize("option", ["tokenizer", "validation_file"])
def test_no_output_replaces_these_inputs(option, text_file):
    (taken := text_file.with_name("fruit.log.jsonl")).write_text("apple\nbanana\n")
    with pytest.raises(GptserveError, match=r"fruit\.log\.jsonl is an input"):
        run(text_file, overwrite=True, **{option: str(taken) if option == "tokenizer" else [taken]})


def test_kv_heads_and_the_width_of_the_mlp(text_file):
    out, _, _ = run(text_file, steps=2, heads=None, width=48, kv_heads=3, mlp_width=40)
    config = load_checkpoint(out).architecture
    assert (config.heads, config.kv_heads, config.mlp_width) == (3, 3, 40)
    shared, _, _ = run(text_file, "shared", steps=2, kv_heads=1)
    assert load_checkpoint(shared).architecture.kv_heads == 1
    for options, message in (
        ({"heads": 4, "kv_heads": 3}, "--heads 4 is not a multiple of --kv-heads 3"),
        ({"heads": None, "kv_heads": 3}, "--width 32 is not a multiple of --kv-heads 3"),
        ({"shape": {}, "init": str(out), "mlp_width": 8}, "--mlp-width cannot be changed"),
    ):
        with pytest.raises(GptserveError, match=message):
            run(text_file, "refused", **options)


def test_the_sample_prompt_may_change_on_resuming(text_file):
    with pytest.raises(GptserveError, match="--sample-prompt has 'z', which is nowhere in the text"):
        run(text_file, sample_prompt="lazy")
    long = "cherry\n" * 5
    assert len(long) > SMALL["context"]
    *_, reports = run(text_file, steps=6, stop_after=2, sample_prompt=long)
    assert reports[-1].sample.startswith(long)
    *_, reports = run(text_file, resume=True, stop_after=4, sample_prompt="dam")
    assert reports[-1].sample.startswith("dam")
    *_, reports = run(text_file, resume=True)
    assert reports[-1].sample.startswith("dam")


def test_a_run_resumes_only_with_its_validation_text(text_file, tmp_path):
    (held := tmp_path / "held.txt").write_text("banana\napple\n" * 9)
    whole, _, _ = run(text_file, "whole", steps=6, validation_file=[held])
    run(text_file, steps=6, stop_after=2, validation_file=[held])
    moved = held.rename(tmp_path / "moved.txt")
    held.write_text("apple\nbanana\n" * 9)
    with pytest.raises(GptserveError, match=r"held\.txt is not the text that it was validated on"):
        run(text_file, resume=True)
    run(text_file, resume=True, stop_after=4, validation_file=[moved])
    assert_same_weights(run(text_file, resume=True)[0], whole)


def test_a_state_from_before_the_choice_resumes_with_the_last_tenth_of_the_prose(text_file, tmp_path):
    (folder := tmp_path / "texts").mkdir()
    shutil.copy(text_file, folder)
    (folder / "prepare.py").write_text("print('fruit')\n")
    whole, _, _ = run(text_file, "whole", steps=6, split="last")
    out, _, _ = run(text_file, steps=6, stop_after=3, split="last")
    tensors, metadata = read_safetensors(out.with_suffix(".resume"))
    status = json.loads(metadata["position"])
    del status["settings"]["split"], status["settings"]["file_kinds"]
    write_safetensors(out.with_suffix(".resume"), tensors, metadata | {"position": json.dumps(status)})
    with pytest.raises(GptserveError, match="--split was last"):
        run(folder, resume=True, split="spread")
    assert_same_weights(run(folder, resume=True)[0], whole)
