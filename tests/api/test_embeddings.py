"""`/v1/embeddings` and `model.embed`, through the real `openai` package and against transformers."""

from types import SimpleNamespace

import numpy as np
import openai
import pytest
import torch
from tokenizers import processors

import gptserve
from gptserve.engine.errors import InvalidRequestError
from gptserve_model.loading import load_model
from tests.api.test_openai import sdk_of
from tests.support.clients import MODEL, is_idle, post_raw
from tests.support.folders import byte_tokenizer, save_tiny
from tests.support.running import serving, wait_until

TEXTS = ["the tide is low", "a", "naïve 雪 " * 7]


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    """A folder whose tokenizer ends each text with a token, as those of embedding models do."""
    folder, tokenizer = tmp_path_factory.mktemp("tiny"), byte_tokenizer()
    module, end = save_tiny("qwen3", folder), [("<|endoftext|>", tokenizer.eos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("$A <|endoftext|>", None, end)
    tokenizer.save_pretrained(folder)
    ids = [tokenizer(text).input_ids for text in TEXTS]
    assert ids[1][1:] == [tokenizer.eos_token_id]
    with torch.no_grad():
        states = [module.model(torch.tensor([one])).last_hidden_state[0].numpy() for one in ids]
    last, mean = np.stack([one[-1] for one in states]), np.stack([one.mean(0) for one in states])
    return SimpleNamespace(folder=folder, ids=ids, last=last, mean=mean)


@pytest.fixture(scope="module")
def client(theirs):
    with serving(load_model(theirs.folder), max_batch=4, max_queue=4) as client:
        yield client


def embed(client, given, **fields):
    answer = sdk_of(client).embeddings.create(model="any", input=given, extra_body=fields)
    assert [entry.index for entry in answer.data] == list(range(len(answer.data)))
    return np.array([entry.embedding for entry in answer.data], np.float32)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)


def test_vectors_are_transformers_hidden_states(client, theirs):
    for fields, expected in [
        ({}, unit(theirs.last)),
        ({"normalize": False}, theirs.last),
        ({"normalize": False, "pooling": "mean"}, theirs.mean),
        ({"dimensions": 5, "pooling": None}, unit(theirs.last[:, :5])),
    ]:
        np.testing.assert_allclose(embed(client, TEXTS, **fields), expected, atol=5e-5)


def test_every_form_of_input_and_output_gives_the_same_bits(client, theirs):
    expected = embed(client, TEXTS)
    assert (embed(client, theirs.ids) == expected).all()
    assert (embed(client, TEXTS[0]) == embed(client, theirs.ids[0])).all()
    assert (embed(client, TEXTS[0], add_special_tokens=False) == embed(client, theirs.ids[0][:-1])).all()
    answer = sdk_of(client).embeddings.create(model="any", input=TEXTS, encoding_format="float")
    assert [entry.embedding for entry in answer.data] == expected.tolist()
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(map(len, theirs.ids))
    assert answer.model == theirs.folder.name


def test_a_list_may_be_far_longer_than_the_queue(client):
    inputs, before = [[index % 7, 3] for index in range(2048)], client.engine.snapshot().statistics
    vectors = embed(client, inputs)
    assert (vectors == embed(client, inputs[:7])[np.arange(2048) % 7]).all()
    after = client.engine.snapshot().statistics
    assert (after.prompt_tokens - before.prompt_tokens, after.generated_tokens) == (2 * 2055, 0)


def test_the_prefix_cache_is_scoped(client):
    def cached(user):
        body = {"input": [9] * 100, "user": user}
        return client.post("/v1/embeddings", json=body).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert (cached("ann"), cached("ann") > 0, cached("bob")) == (0, True, 0)


def test_a_client_that_leaves_frees_its_places(client):
    before = client.engine.snapshot().statistics.prompt_tokens
    with client.engine.time_slicer.turn("test"):
        with post_raw(client, {"input": [[1, 2]] * 500}, path=b"/v1/embeddings"):
            wait_until(lambda: client.engine.snapshot().waiting == 4)
            assert client.post("/generate", json={"prompt": [1], "max_tokens": 0}).status_code == 200
        wait_until(lambda: len(client.server.server_state.tasks) == 0)
    client.engine.time_slicer.leave("test")
    wait_until(lambda: is_idle(client))
    assert client.engine.snapshot().statistics.prompt_tokens == before


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": ""}, "input: an empty text"),
        ({"input": []}, "input: must be text"),
        ({"input": ["a", None]}, "input: at index 1, must be text"),
        ({"input": [280]}, "input: token ids must be from 0 to 279"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": None}, "input"),
        ({"dimensions": 49}, "only 48"),
        ({"dimensions": True}, "dimensions"),
        ({"pooling": "cls"}, "pooling"),
        ({"truncate_prompt_tokens": 5}, "not supported"),
    ],
)
def test_bad_requests_are_refused_by_name(client, fields, words):
    response = client.post("/v1/embeddings", json={"input": "a"} | fields)
    assert response.status_code == 400 and words in response.json()["error"]["message"]


def test_an_input_is_never_cropped(client):
    assert embed(client, [1] * 128).shape == (1, 48)
    with pytest.raises(openai.BadRequestError, match="at index 1, it has 129 tokens") as raised:
        embed(client, [[1], [1] * 129])
    assert (raised.value.code, raised.value.param) == ("context_length_exceeded", "input")


def test_the_server_may_choose_the_pooling():
    with serving(MODEL, server={"pooling": "mean"}) as client:
        assert (embed(client, "abc") == embed(client, "abc", pooling="mean")).all()
        assert (embed(client, "abc") != embed(client, "abc", pooling="last")).any()


def test_from_python_on_a_first_start_and_a_cached_one(theirs):
    for _ in range(2):
        with gptserve.load(theirs.folder) as model:
            np.testing.assert_allclose(model.embed(TEXTS, pooling="mean"), unit(theirs.mean), atol=5e-5)
            np.testing.assert_allclose(model.embed(TEXTS[0], normalize=False), theirs.last[0], atol=5e-5)


def test_the_module_backend_says_that_it_has_none(theirs):
    with (
        gptserve.load(theirs.folder, backend="module") as model,
        pytest.raises(InvalidRequestError, match="module backend"),
    ):
        model.embed("a")
