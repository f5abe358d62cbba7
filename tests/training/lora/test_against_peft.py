"""LoRA on conversations, against transformers with peft on a padded batch that they tokenize themselves."""

import json
import time
from dataclasses import replace
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional as F

from gptserve.cli import export
from gptserve_model.loading import load_model
from gptserve_model.training import starting
from gptserve_model.training.data.sources import find_sources
from gptserve_model.training.feeds import feed_for
from gptserve_model.training.lora.exporting.folder import export_adapter
from gptserve_model.training.process_group import ProcessGroup
from gptserve_model.training.saving.adapter_file import SavedAdapter
from gptserve_model.training.settings import TrainSettings
from gptserve_model.training.stepping import Stepper
from tests.support.families import tiny_family
from tests.support.folders import byte_tokenizer
from tests.support.models import logits
from tests.training.fruit import run
from tests.training.lora.adapters import randomise
from tests.training.lora.test_runs import assert_same_run

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}<|endoftext|>\n{% endfor %}"
    "{% if add_generation_prompt %}assistant\n{% endif %}"
)
TALKS = [
    ["Name a fruit.", "The damson."],
    ["Name a fruit that is red.", "A cherry, of course.", "And another?", "An apple."],
    ["Hello", "Good day to the both of you."],
    ["What is the sea made of?", "Water and salt."],
]
FAMILIES = {
    "llama": {"num_hidden_layers": 2},  # It has half as many KV heads as heads.
    "gpt2": {"n_layer": 2},
    "mixtral": {"num_hidden_layers": 2, "num_local_experts": 4},
    "mistral": {"num_hidden_layers": 2, "sliding_window": 10},
    "lfm2": {"num_hidden_layers": 2, "layer_types": ["conv", "full_attention"]},
}


def messages_of(talk):
    return [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(talk)]


def write_talks(path, talks):
    path.write_text("".join(json.dumps({"messages": messages_of(talk)}) + "\n" for talk in talks))
    return path


def save_base(family, folder, template=TEMPLATE):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], tokenizer.eos_token_id)
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 128}
    tiny_family(family, **FAMILIES[family] | sizes | ends).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def padded_batch(tokenizer):
    """The labels of each answer run from the end of its prompt to the token that ends its turn."""
    rows, labels = [], []
    for messages in map(messages_of, TALKS):
        ids = tokenizer.apply_chat_template(messages)["input_ids"]
        wanted = [-100] * len(ids)
        for turn in range(1, len(messages), 2):
            start = len(
                tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)["input_ids"]
            )
            end = ids.index(tokenizer.eos_token_id, start) + 1
            wanted[start:end] = ids[start:end]
        rows.append(torch.tensor(ids))
        labels.append(torch.tensor(wanted))
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "input_ids": pad(rows, batch_first=True),
        "attention_mask": pad([torch.ones_like(row) for row in rows], batch_first=True),
        "labels": pad(labels, batch_first=True, padding_value=-100),
    }


def keep_gradient(copy, weight):
    """The step goes on to clip it and to clear it."""
    copy.copy_(weight.grad)


def our_step(init, rank, size, folder):
    """The loss of a step on all of TALKS. The adapter and its gradients are exported in the same layout."""
    held_out = write_talks(folder / "held.jsonl", [["Why?", "Because."]])
    sources = replace(find_sources([write_talks(folder / "talks.jsonl", TALKS)]), validation_files=[held_out])
    settings = TrainSettings(init=init, lora=rank, batch=len(TALKS), dropout=0.0, precision="float32")
    group = ProcessGroup(0, 1, torch.device("cpu"))
    state, corpus = starting.begin(sources, folder / "unused.safetensors", settings, group)
    randomise(state.adapter, size)
    saved = SavedAdapter(state.model, state.adapter, state.base)
    export_adapter(saved, folder / "adapter")

    stepper = Stepper(state, feed_for(corpus, state, group.device), group, time.monotonic)
    gradients = {name: torch.zeros_like(weight) for name, weight in state.trained.items()}
    for name, weight in state.trained.items():
        weight.register_post_accumulate_grad_hook(partial(keep_gradient, gradients[name]))
    loss = stepper.step(0, 0.0)
    export_adapter(replace(saved, adapter=replace(state.adapter, weights=gradients)), folder / "gradients")
    return loss, load_file(folder / "gradients" / "adapter_model.safetensors")


def assert_same_step(init, folder, rank=4, size=0.1):
    loss, gradients = our_step(init, rank, size, folder)
    base = transformers.AutoModelForCausalLM.from_pretrained(init, dtype=torch.float32)
    theirs = peft.PeftModel.from_pretrained(base, folder / "adapter", is_trainable=True).eval()
    batch = padded_batch(transformers.AutoTokenizer.from_pretrained(init))
    output = theirs(**batch)
    assert loss == pytest.approx(output.loss.item(), rel=1e-5)
    # Over a real vocabulary, torch's float32 softmax alone would move a gradient by up to 2e-4 of its norm.
    F.cross_entropy(output.logits[:, :-1].double().flatten(0, 1), batch["labels"][:, 1:].flatten()).backward()
    trained = {name.replace(".default", ""): x for name, x in theirs.named_parameters() if x.requires_grad}
    assert gradients.keys() == trained.keys()
    for name, weight in trained.items():
        assert (gradients[name] - weight.grad).norm() < 1e-4 * weight.grad.norm(), name
    return theirs


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_has_the_loss_and_the_gradients_of_peft(family, tmp_path):
    init = save_base(family, tmp_path / "base")
    theirs = assert_same_step(init, tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(init)
    config = peft.LoraConfig(target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    all_linear = peft.get_peft_model(base, config)
    assert sorted(theirs.targeted_module_names) == sorted(all_linear.targeted_module_names)


@pytest.mark.network
def test_a_step_of_a_real_chat_model_has_the_loss_and_the_gradients_of_peft(tmp_path):
    assert_same_step("HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path, rank=16, size=0.01)


@pytest.mark.usefixtures("brief_reports")
def test_a_base_model_is_taught_to_chat_and_its_exports_chat_alike(tmp_path):
    talks = write_talks(tmp_path / "talks.jsonl", TALKS)
    init = save_base("llama", tmp_path / "base", template=None)
    # The base stops at one token, and the template that it is taught ends a turn with another.
    tokenizer = transformers.AutoTokenizer.from_pretrained(init)
    tokenizer.add_special_tokens({"extra_special_tokens": ["Ġthe"]})
    tokenizer.save_pretrained(init)
    (tmp_path / "template.jinja").write_text(TEMPLATE.replace("<|endoftext|>", "Ġthe"))
    options = {"init": init, "lora": 4, "steps": 6, "batch": 2, "learning_rate": 0.01, "device": "cpu"}
    options["chat_template"] = str(tmp_path / "template.jinja")
    out = run(talks, shape=options, stop_after=3)[0]
    run(talks, shape={}, resume=True)
    assert_same_run(out, run(talks, "unbroken", shape=options)[0])

    tuned, ids = load_model(out), torch.arange(40)[None]
    assert tuned.defaults.eos_ids == (259, 258) and "Ġthe" in tuned.defaults.chat_template
    export.run(str(out), tmp_path / "adapter", adapter=True)
    export.run(str(out), tmp_path / "merged")
    for folder in (tmp_path / "adapter", tmp_path / "merged"):
        served = load_model(folder)
        assert served.defaults == tuned.defaults
        assert (
            transformers.AutoTokenizer.from_pretrained(folder).chat_template == tuned.defaults.chat_template
        )
        torch.testing.assert_close(logits(served, ids), logits(tuned, ids), rtol=0, atol=1e-4)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    torch.testing.assert_close(theirs(ids).logits, logits(tuned, ids), rtol=0, atol=1e-4)
    assert (logits(tuned, ids) - logits(load_model(init), ids)).abs().max() > 0.01
