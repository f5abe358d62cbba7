"""Files of conversations, and the corpora that a run makes of them."""

import json

from gptserve_model.training.chat_runs import conversation_files, tuned_for_chat
from gptserve_model.training.data.sources import find_sources, open_sources
from gptserve_model.training.settings import TrainSettings

HELD_OUT = "Is this one held out?"


def turns(*contents):
    """Questions and answers by turns."""
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(contents)]


def talk(*contents):
    return {"messages": turns(*contents)}


def sums(count):
    return [talk(f"What is {number} and one?", f"It is {number + 1}.") for number in range(count)]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def tuned(model, *paths, **options):
    """The model as it would be saved, and its corpus. That is None if the files are read as plain text."""
    settings = TrainSettings(**options)
    sources = find_sources(paths, settings)
    with open_sources(sources, settings) as opened:
        files = conversation_files(sources, opened, settings, bool(model.defaults.chat_template))
        return tuned_for_chat(files, settings, model) if files else (model, None)


def all_learnt(model, folder, records, **options):
    """`tuned`, with a validation file, so that the records are in `training` in their order."""
    held_out = write(folder / "held.jsonl", [talk(HELD_OUT, "It is.")])
    return tuned(model, write(folder / "talks.jsonl", records), validation_file=[held_out], **options)


def exchanges(examples):
    """For each stretch of tokens with a loss, all the ids before it, and its own."""
    found = []
    for example in examples:
        ids, marks = example.ids.tolist(), [False, *example.has_loss, False]
        edges = [at for at in range(len(ids) + 1) if marks[at] != marks[at + 1]]
        found += [(ids[:start], ids[start:end]) for start, end in zip(edges[::2], edges[1::2], strict=True)]
    return found


def learnt_texts(corpus, conversations=None):
    """The text of each answer that has a loss."""
    chosen = corpus.training if conversations is None else conversations
    return [corpus.tokenizer.decode(answer) for one in chosen for _, answer in exchanges(one)]
