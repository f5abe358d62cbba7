"""Each layout gives the same messages, from any kind of file, and a bad record is named by its place."""

import gzip
import json
import math
import os
import re

import pytest

from gptserve_model.errors import GptserveError, TextError
from gptserve_model.training.data.conversations import records
from gptserve_model.training.data.conversations.dialogue import read_dialogues
from gptserve_model.training.data.texts import open_texts
from tests.support.chats import PLAIN, babbling
from tests.support.models import random_model
from tests.training.conversations.talks import learnt_texts, sums, talk, tuned, turns, write

SYSTEM = {"role": "system", "content": "Be brief."}
CALL = {"name": "weather", "arguments": {"city": "Oslo"}}
ALPACA = {"instruction": "Add.", "input": "1, 2", "output": "3"}


def read(path):
    with open_texts([path], None, "text") as texts:
        return list(read_dialogues(texts.files))


def shared(*pairs):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in pairs]}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (talk(parts("a", "b\r\n"), "c\r\nd"), turns("a\nb\n", "c\nd")),
        ({"messages": [SYSTEM | {"role": "developer"}, *turns("a", "b")]}, [SYSTEM, *turns("a", "b")]),
        (shared(("system", "Be brief."), ("human", "a"), ("gpt", "b")), [SYSTEM, *turns("a", "b")]),
        (shared(("User", "a"), ("chatgpt", "b")) | {"system": "Be brief."}, [SYSTEM, *turns("a", "b")]),
        (ALPACA, turns("Add.\n\n1, 2", "3")),
        (ALPACA | {"input": None, "output": 3, "system": "", "messages": None}, turns("Add.", "3")),
        (
            ALPACA | {"input": "", "system": "Be brief.", "history": [["a", "b"]]},
            [SYSTEM, *turns("a", "b", "Add.", "3")],
        ),
        ({"instruction": "Who?", "context": "Ann.", "response": "Ann"}, turns("Who?\n\nAnn.", "Ann")),
        (ALPACA | {"input": math.nan, "system": math.nan, "images": math.nan}, turns("Add.", "3")),
        (ALPACA | {"context": "In tens."}, turns("Add.\n\n1, 2\n\nIn tens.", "3")),
        ({"question": "a", "answer": "b"}, turns("a", "b")),
        ({"question": "Who?", "context": "Ann.", "answer": "Ann"}, turns("Who?\n\nAnn.", "Ann")),
        ({"system_prompt": "Be brief.", "question": "a", "response": "b"}, [SYSTEM, *turns("a", "b")]),
        ({"problem": "a", "solution": "So 2.", "answer": 2}, turns("a", "So 2.")),
        ({"input": "a", "output": "b"}, turns("a", "b")),
        ({"prompt": "Who?", "context": "Ann.", "response": "Ann"}, turns("Who?\n\nAnn.", "Ann")),
        ({"prompt": "Q: Who?", "question": "Who?", "answer": "Ann"}, turns("Q: Who?", "Ann")),
        (ALPACA | {"prompt": "### Add. 1, 2 ### 3"}, turns("Add.\n\n1, 2", "3")),
        ({"prompt": "a", "completion": "b", "label": True}, turns("a", "b")),
        ({"prompt": "a\n\n###\n\n", "completion": " b END"}, turns("a", "b")),
        ({"prompt": "a ->", "completion": " WEEKEND\n"}, turns("a", "WEEKEND")),
        ({"prompt": "a", "completion": " THE END"}, turns("a", " THE END")),
        (
            {"system": "Be brief.", "prompt": [SYSTEM, *turns("a")], "completion": "b"},
            [SYSTEM, *turns("a", "b")],
        ),
        ({"prompt": turns("a", "b", "c"), "completion": turns("", "d")[1:]}, turns("a", "b", "c", "d")),
        (talk("a", "b") | {"chosen": turns("a", "b"), "rejected": turns("a", "c")}, turns("a", "b")),
    ],
)
def test_each_layout_gives_the_messages_of_a_request(tmp_path, record, expected):
    ((_, dialogue),) = read(write(tmp_path / "a.jsonl", [record]))
    assert [message.for_template() for message in dialogue.messages] == expected


def test_sharegpts_calls_and_results_are_those_of_openai(tmp_path):
    function = {"name": "weather", "description": "Rain?", "parameters": {"type": "object"}}
    theirs = shared(("human", "a"), ("function_call", json.dumps(CALL)), ("observation", "wet"), ("gpt", "b"))
    messages = turns("a", "b")
    messages[1:1] = [
        {"role": "assistant", "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "wet"},
    ]
    both = [
        theirs | {"tools": json.dumps([function])},
        {"messages": messages, "tools": [{"type": "function", "function": function}]},
    ]
    (_, first), (_, second) = read(write(tmp_path / "a.jsonl", both))
    assert first == second
    assert first.messages[1].tool_calls[0].function.arguments == {"city": "Oslo"}


def test_the_nulls_that_arrow_adds_are_taken_out_and_those_that_were_written_stay(tmp_path):
    def record(properties, arguments, **variables):
        call = {"role": "assistant", "tool_calls": [{"function": CALL | {"arguments": arguments}}]}
        tool = {"name": "weather", "parameters": {"type": "object", "properties": properties}}
        return {"messages": [*turns("a"), call], "tools": [tool], "chat_template_kwargs": variables}

    records = [
        record({"city": {"type": "string"}}, {"city": "Oslo"}),
        record(
            {"city": {"type": "string", "enum": None}, "zoom": None}, {"city": "Oslo", "zoom": None}, a=None
        ),
        record({"city": {"default": None}}, {"city": None}),
    ]
    (_, plain), (_, padded), (_, written) = read(write(tmp_path / "a.jsonl", records))
    assert padded == plain
    assert written.tools[0].function.parameters["properties"] == {"city": {"default": None}}
    assert written.messages[1].tool_calls[0].function.arguments == {"city": None}


def test_taking_out_the_old_separators_is_reported(tmp_path, caplog):
    records = [*sums(2), {"prompt": "a ->", "completion": " b\n"}]
    tuned(babbling(PLAIN), write(tmp_path / "a.jsonl", records))
    assert re.search(r"The separator after the prompt.* 1 of 3 conversations: .*line 3", caplog.text)


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (shared(("human", "a"), ("narrator", "b")), "message 2: the role 'narrator' is unknown"),
        ({"messages": ["a"]}, "message 1: it must be an object"),
        ({"messages": [{"content": "a"}]}, "message 1: it has no role"),
        (talk("a", 5), "message 2: content: input should be a valid string"),
        (talk([{"type": "image_url", "image_url": {"url": "a.png"}}], "b"), "message 1: content: only parts"),
        (talk("a", "b") | {"images": ["a.png"]}, "it has the field images"),
        ({"messages": [turns("a")[0] | {"weight": 0.5}]}, "message 1: weight: it must be 0 or 1"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "it is a preference pair"),
        (shared(("human", "a")) | {"chosen": "b", "rejected": "c"}, "it is a preference pair"),
        ({"prompt": "a", "completion": "b", "label": False}, "its label is false"),
        ({"text": "a"}, "it is no conversation"),
        ({"question": "a", "choices": ["b", "c"], "answer": 1}, "its choices would not be shown"),
        ({"instruction": {"0": "a"}, "output": {"0": "b"}}, "its field instruction is a whole column"),
        (ALPACA | {"history": ["a"]}, "its history must be a list of pairs"),
        (ALPACA | {"output": ["a"]}, "its field output must be a string"),
        (talk("a", "b") | {"tools": [{"function": {}}]}, "tool 1: function: name: field required"),
        (
            shared(("human", "a"), ("function_call", "f(1)")),
            "message 2: the text of its function_call is not",
        ),
        (talk("a", "\ud83e"), "it holds half of a surrogate pair"),
        (7, "it is a number"),
    ],
)
def test_a_bad_record_is_named_by_its_line_or_its_item(tmp_path, record, cause):
    with pytest.raises(TextError, match=re.escape(f"a.jsonl, line 2: {cause}")):
        read(write(tmp_path / "a.jsonl", [ALPACA, record]))
    (tmp_path / "a.json").write_text(json.dumps([ALPACA, record], indent=1))
    with pytest.raises(TextError, match=re.escape(f"a.json, item 2 (line 7): {cause}")):
        read(tmp_path / "a.json")


@pytest.mark.parametrize("piece", [1, 7, 1000])
def test_records_are_the_same_wherever_the_reading_pauses(tmp_path, monkeypatch, piece):
    monkeypatch.setattr(records, "PIECE_CHARACTERS", piece)
    values = [{"a": ['🦊 "]\\', True, None, -1.5e10], "b": "\u2028" * number} for number in range(30)]
    texts = {
        "lines": "\r\n\n".join("\ufeff" + json.dumps(value, ensure_ascii=False) for value in values),
        "array": json.dumps(values),
        "indented": json.dumps(values, indent=2),
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode())
        with open_texts([tmp_path / name], None, "text") as opened:
            found = list(records.read_records(opened.files[0]))
        assert [record.value for record in found] == values
        last = {"lines": "line 59", "array": "item 30 (line 1)", "indented": "item 30 (line 263)"}[name]
        assert found[-1].where.endswith(last)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('X\n{"messages": [\nX\n', "line 2 is not JSON"),
        ('X\n\n{"instruction": "a', "line 3 is not JSON .Unterminated string"),
        ("[X,\nX", "item 2 .line 2. is the last, and the array is not closed"),
        ("[X,\n", "item 2 .line 2.: the file ends inside its array"),
        ("```json\n[X]\n```", "line 1 is not JSON"),
        ("[X\nX]", "item 1 .line 1. is followed by neither a comma"),
        ('[{"instruction": null, "output": "a"}, X]', "item 1 .line 1.: it is no conversation.*has 'output'"),
        ("[{'instruction': 'a', 'output': 'b'}]", "item 1 .line 1. is not JSON"),
    ],
)
def test_broken_json_is_never_taken_for_text_or_for_a_shorter_file(tmp_path, text, cause):
    (tmp_path / "a.json").write_text(text.replace("X", json.dumps(ALPACA)))
    with pytest.raises(TextError, match=f"a.json, {cause}"):
        tuned(babbling(PLAIN), tmp_path / "a.json")


def test_an_array_a_compressed_file_a_pipe_and_a_folder_give_the_same_corpus(tmp_path):
    model, talks = babbling(PLAIN), sums(12)
    lines = write(tmp_path / "a.jsonl", talks)
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps(talks, indent=2).encode()))
    (folder := tmp_path / "set").mkdir()
    write(folder / "1.jsonl", talks[:5])
    (folder / "2.json").write_text(json.dumps(talks[5:]))
    (folder / "README.md").write_text("Sums, as conversations.")
    (folder / "dataset_info.json").write_text('{"size": 12}')
    reading, writing = os.pipe()
    os.write(writing, lines.read_bytes())
    os.close(writing)
    sources = [lines, tmp_path / "a.json.gz", folder, tmp_path.joinpath("/dev/fd", str(reading))]
    try:
        assert len({tuned(model, source)[1].digest for source in sources}) == 1
    finally:
        os.close(reading)


def test_text_and_conversations_do_not_mix(tmp_path, text_file):
    talks = write(tmp_path / "a.jsonl", sums(3))
    with pytest.raises(TextError, match=r"a\.jsonl holds conversations and .*fruit\.txt holds plain text"):
        tuned(babbling(PLAIN), talks, text_file)
    with pytest.raises(TextError, match="holds plain text"):
        tuned(babbling(PLAIN), talks, validation_file=[text_file])
    with pytest.raises(GptserveError, match="--chat-template is for conversations"):
        tuned(babbling(PLAIN), text_file, chat_template=PLAIN.template)


@pytest.mark.parametrize(
    ("name", "text", "advice"),
    [
        ("a.json", '[{"q": "a", "a": "b"}]', "its first records have no messages"),
        ("a", '{"q": "a", "a": "b"}', "its first records have no messages"),
        ("a.txt", json.dumps(ALPACA), "--read-as conversations"),
        ("a.csv", "question,answer\na,b", "save it as JSON Lines"),
    ],
)
def test_a_run_about_chat_is_told_of_records_that_it_reads_as_raw_text(tmp_path, caplog, name, text, advice):
    (tmp_path / name).write_text(text)
    assert tuned(babbling(PLAIN), tmp_path / name)[1] is None
    assert re.search(f"{name} is learnt as raw text.*{advice}", caplog.text)


def test_a_run_about_chat_names_the_layouts_for_lines_that_have_none_and_no_text(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", [{"q": "a", "a": "b"}])
    with pytest.raises(
        TextError, match=r"line 1: it is no conversation: it needs .*has 'q', 'a'.*--text-field"
    ):
        tuned(babbling(PLAIN), path)
    assert tuned(babbling(PLAIN), path, text_field="q")[1] is None
    assert tuned(babbling(PLAIN), write(path, [{"text": "a"}]))[1] is None
    assert not caplog.text


def test_records_that_have_the_text_field_too_are_conversations_only_in_a_run_about_chat(tmp_path, caplog):
    path = write(tmp_path / "a.jsonl", [record | {"text": "All of it."} for record in sums(3)])
    chat = babbling(PLAIN)
    base = random_model(chat.tokenizer, chat.defaults.eos_ids, vocab_size=chat.info.vocab_size, context=256)
    assert tuned(base, path)[1] is None
    assert "It is read as text; the other way is --read-as conversations" in caplog.text
    assert tuned(chat, path, text_field="text")[1] is None
    assert tuned(chat, path, read_as="text")[1] is None
    for model, options in [(chat, {}), (base, {"read_as": "conversations"}), (base, {"lora": 4})]:
        assert learnt_texts(tuned(model, path, **options)[1])[0].startswith("It is")
