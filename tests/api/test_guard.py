"""Who may use a server. browser/test_playground.py tries the same from a real browser."""

import json
import re
import socket

import openai
import pytest
from pydantic import ValidationError

from gptserve.api.app import create_app
from gptserve.api.settings import ServerSettings
from gptserve.api.variables import read_variables
from gptserve.hosting.catalog import Catalog
from tests.support.clients import MODEL, connect
from tests.support.running import serving

KEY = "sk-open-sesame"
BODY = {"prompt": "a", "max_tokens": 1}
BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}


@pytest.fixture(scope="module")
def client():
    with serving(MODEL) as client:
        yield client


@pytest.fixture(scope="module")
def locked():
    with serving(MODEL, server={"api_key": f"{KEY}\n", "cors_origin": ["https://Good.example/"]}) as client:
        yield client


def test_the_defaults_are_loopback_and_no_cors(client):
    assert ServerSettings().host == "127.0.0.1"
    preflight = {"Origin": "https://other.example", "Access-Control-Request-Method": "POST"}
    for response in (
        client.options("/generate", headers=preflight),
        client.get("/health", headers=preflight),
    ):
        assert not [name for name in response.headers if name.startswith("access-control")]


def test_a_key_guards_everything_but_health_and_the_pages(locked):
    paths = locked.get("/openapi.json", headers={"Authorization": f"Bearer {KEY}"}).json()["paths"]
    routes = [(method, re.sub("{.*}", "x", path)) for path in paths for method in paths[path]]
    routes += [("get", path) for path in ("/nowhere", "/playground/..%2fapp.py", "/docs/..%2fcore.py")]
    public = ["/health", "/", "/playground/main.js", "/docs", "/docs/swagger-ui.css", "/openapi.json"]
    routes += [("get", path) for path in public]
    statuses = {path: locked.request(method, path).status_code for method, path in routes}
    assert {"/metrics", "/generate", "/v1/models"} < statuses.keys()
    assert {path: status for path, status in statuses.items() if status != 401} == dict.fromkeys(public, 200)


def test_the_public_document_marks_what_needs_the_key_and_tells_nothing_more(client, locked):
    document = locked.get("/openapi.json").json()
    assert document["components"].pop("securitySchemes") == {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            assert operation.pop("security", None) == (None if path == "/health" else [{"key": []}])
    assert document == client.get("/openapi.json").json() == create_app(Catalog(), ServerSettings()).openapi()


@pytest.mark.parametrize(
    "given", ["", "Bearer", f"Bearer {KEY[:-1]}", f"Bearer {KEY}e", f"Basic {KEY}", "Bearer é"]
)
def test_a_wrong_key_is_a_401(locked, given):
    response = locked.post("/generate", json=BODY, headers={"Authorization": given.encode()})
    assert (response.status_code, response.headers["www-authenticate"]) == (401, "Bearer")
    assert response.json()["error"]["code"] == "unauthorized"


def test_the_openai_package_sends_the_key_and_then_any_name_or_site_will_do(locked):
    headers = {"Host": "llm.example", "Origin": "https://other.example"}
    sdk = openai.OpenAI(base_url=str(locked.base_url.join("/v1")), api_key=KEY, default_headers=headers)
    assert [model.id for model in sdk.models.list()] == ["random"]
    with pytest.raises(openai.AuthenticationError):
        sdk.with_options(api_key="wrong").models.list()


def test_cors_is_for_the_named_sites_alone_and_needs_no_key_to_ask(locked):
    def granted(origin):
        asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        response = locked.options("/generate", headers={"Origin": origin} | asking)
        return response.headers.get("access-control-allow-origin")

    assert [granted("https://good.example"), granted("https://good.example.org")] == [
        "https://good.example",
        None,
    ]
    refusal = locked.post("/generate", json=BODY, headers={"Origin": "https://good.example"})
    assert (refusal.status_code, refusal.headers["access-control-allow-origin"]) == (
        401,
        "https://good.example",
    )


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:1"}, 200),
        ({"Host": "0.0.0.0:1"}, 200),
        ({"Host": "rebound.example"}, 403),
        (
            {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
            403,
        ),
        ({"Host": "127.0.0.1.rebound.example"}, 403),
        ({"Host": "notlocalhost"}, 403),
        ({"Host": "[oops"}, 403),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:2"}, 403),
        ({"Origin": "https://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Referer": "https://other.example/page"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Sec-Fetch-Site": "same-site"}, 403),
        ({"Sec-Fetch-Site": "same-origin", "Origin": "https://a-proxy.example"}, 200),
        ({"Sec-Fetch-Site": "none"} | BROWSER, 200),
    ],
)
def test_with_no_key_another_sites_page_is_refused(client, headers, status):
    assert client.post("/generate", json=BODY, headers=headers).status_code == status
    assert client.get("/generate", params=BODY, headers=headers).status_code == status
    assert client.get("/", headers=headers).status_code == 200  # Any site may link to the playground.


def test_a_browser_that_hides_its_page_gets_no_work_done(client):
    assert client.get("/generate", params=BODY, headers=BROWSER).status_code == 403
    assert client.get("/v1/models", headers=BROWSER).status_code == 200


def test_a_name_can_be_allowed():
    with serving(MODEL, server={"allowed_host": "a.example, B.example"}) as client:
        hosts = ("b.example:80", "localhost", "c.example")
        assert [client.get("/v1/models", headers={"Host": h}).status_code for h in hosts] == [200, 200, 403]


@pytest.mark.parametrize(
    "settings",
    [{"api_key": " "}, {"api_key": "é"}, {"cors_origin": ["a.example"]}, {"allowed_host": ["a:1"]}],
)
def test_a_setting_that_could_never_match_is_refused(settings):
    with pytest.raises(ValidationError, match="must be"):
        ServerSettings(**settings)


def test_an_empty_variable_does_not_quietly_mean_no_key(monkeypatch):
    monkeypatch.setenv("GPTSERVE_API_KEY", "")
    with pytest.raises(ValidationError, match="is empty"):
        ServerSettings(**read_variables())


def test_a_request_cannot_name_a_path_or_start_a_download(client, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps({"type": "null"}))
    for name in ("shakespeare", "openai-community/gpt2", "checkpoints/shakespeare.safetensors"):
        assert client.post("/generate", json=BODY | {"model": name}).status_code == 404
    with socket.create_server(("127.0.0.1", 0)) as ours:
        for place in (
            f"http://127.0.0.1:{ours.getsockname()[1]}/schema.json",
            (tmp_path / "schema.json").as_uri(),
        ):
            assert client.post("/generate", json=BODY | {"json_schema": {"$ref": place}}).status_code == 400
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()
    with connect(client) as connection:
        connection.sendall(b"GET /playground/../app.py HTTP/1.1\r\nHost: localhost\r\n\r\n")
        assert b" 404 " in connection.recv(100)
