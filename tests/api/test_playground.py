"""The playground and EventSource, in a real browser."""

import json
import shlex
import shutil
import time
from dataclasses import replace

import pytest
from playwright.sync_api import expect, sync_playwright

from gptserve_model.config import GenerationDefaults
from tests.support.models import reciting_model
from tests.support.running import serving, wait_until

pytestmark = pytest.mark.browser
SCRIPT = "<script>window.ran=1</script><img src=x onerror='window.ran=1'> 雪"
CHAT = GenerationDefaults(chat_template="{{ messages[-1].content }}")
MODEL = replace(reciting_model(SCRIPT + "." * 60, context=128), name="<b>mine</b>", defaults=CHAT)


@pytest.fixture(scope="module")
def client():
    with serving(MODEL) as client:
        yield client


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser, client):
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("request", lambda r: r.url.startswith(str(client.base_url)) or problems.append(r.url))
        page.goto(str(client.base_url))
        expect(page.get_by_label("Model")).to_have_value(MODEL.name)
        page.get_by_role("textbox", name="Prompt").fill("a")
        page.get_by_label("New tokens").fill(str(len(SCRIPT.encode())))
        yield page
    assert problems == []


def test_output_streams_as_text_and_shows_alternatives(page):
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("log")).to_have_text("a" + SCRIPT)
    expect(page.locator("#stats")).to_contain_text("tokens/s · first token in")
    assert page.locator("#output script, #output img, header b").count() == 0
    assert page.evaluate("window.ran") is None

    page.locator(".token").nth(1).hover()
    expect(page.locator("#tip .picked")).to_have_text("s100.0%")
    expect(page.locator("#tip div")).to_have_count(5)
    page.get_by_role("log").focus()
    page.keyboard.press("ArrowRight")
    expect(page.locator("#tip .picked")).to_have_text("c100.0%")


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_each_token_shows_its_own_text_however_events_group_them(page, size):
    pieces = [(" so", "so"), (" \\xe9", " "), ("\\x9b", ""), ("\\xaa", "雪"), (" ", " "), ("<|tool|>", "")]
    pieces += [("\\xe9", ""), ("\\x9b\\xaa!", "雪!"), ("\\xff", "\ufffd"), ("\\", "\\"), (" so", " so")]
    events = [
        {
            "text": "".join(text for _, text in pieces[at : at + size]),
            "logprobs": [{"token": label, "logprob": -1, "top": []} for label, _ in pieces[at : at + size]],
        }
        for at in range(0, len(pieces), size)
    ]
    stream = "".join(f"data: {data}\n\n" for data in [*map(json.dumps, events), "[DONE]"])
    page.evaluate("(stream) => { window.fetch = async () => new Response(stream); }", stream)
    page.keyboard.press("Control+Enter")
    expect(page.locator(".token")).to_have_count(len(pieces))
    assert page.locator(".token").all_text_contents() == [text for _, text in pieces]


def test_stop_ends_the_work(page, client, monkeypatch):
    step, before = client.engine.runner.step, client.engine.snapshot().statistics.generated_tokens
    monkeypatch.setattr(client.engine.runner, "step", lambda chunks: time.sleep(0.1) or step(chunks))
    page.get_by_label("New tokens").fill("30000")
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("log")).to_contain_text("<script>")
    page.keyboard.press("Escape")
    expect(page.get_by_role("button", name="Generate")).to_be_enabled()
    wait_until(lambda: client.get("/health").json()["running"] == 0)
    assert client.engine.snapshot().statistics.generated_tokens - before < 30000
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_output_scrolls_with_a_long_answer(page):
    page.get_by_label("New tokens").fill("6000")
    page.keyboard.press("Control+Enter")
    expect(page.locator("#stats")).to_contain_text("6000 tokens", timeout=60_000)
    at_end = "(log) => log.scrollTop > 0 && log.scrollTop + log.clientHeight >= log.scrollHeight - 1"
    wait_until(lambda: page.get_by_role("log").evaluate(at_end))


def test_chat_keeps_the_conversation_and_sends_the_key(page):
    page.get_by_text("Chat", exact=True).click()
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Generate").click()
    expect(page.locator(".assistant")).to_have_text(SCRIPT)
    page.get_by_role("textbox", name="Prompt").fill("b")
    with page.expect_request("**/v1/chat/completions") as sent:
        page.get_by_role("button", name="Generate").click()
    assert [message["content"] for message in sent.value.post_data_json["messages"]] == ["a", SCRIPT, "b"]
    assert sent.value.headers["authorization"] == "Bearer secret"


def test_copy_as_curl_quotes_the_prompt_and_omits_the_key(page):
    page.get_by_role("textbox", name="Prompt").fill(prompt := "it's $(here) `too`")
    page.get_by_label("API key").fill("secret")
    page.get_by_role("button", name="Copy as curl").click()
    expect(page.locator("#curl")).to_have_text("Copied")
    command = page.evaluate("navigator.clipboard.readText()")
    assert json.loads(shlex.split(command)[-1])["prompt"] == prompt
    assert "secret" not in command


def test_the_attention_map_and_errors(page):
    page.get_by_role("textbox", name="Prompt").fill("abcd")
    page.get_by_text("Attention", exact=True).click()
    expect(page.locator("#cell")).to_have_text("“d” attends to “d”: 25.0%")  # this model attends evenly
    page.locator("#map").press("ArrowUp")
    expect(page.locator("#cell")).to_have_text("“c” attends to “c”: 33.3%")
    page.get_by_label("Seed").fill("1e30")
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("alert")).to_contain_text("seed")


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 340, "height": 700})
    page.get_by_role("button", name="Generate").click()
    expect(page.get_by_role("log")).to_have_text("a" + SCRIPT)
    assert page.evaluate("document.documentElement.scrollWidth") <= 340


def test_an_event_source_gets_one_answer_and_then_stops(page):
    received = page.evaluate("""() => new Promise((resolve) => {
        const source = new EventSource("generate?prompt=a&max_tokens=8"), received = [];
        source.onmessage = ({ data }) => received.push(data);
        source.onerror = () => source.readyState === EventSource.CLOSED && resolve(received);
    })""")
    assert received[-1] == "[DONE]"
    assert "".join(json.loads(data)["text"] for data in received[:-1]) == "<script>"


def test_the_playground_works_with_a_key(browser):
    with serving(MODEL, server={"api_key": "open sesame"}) as client, browser.new_context() as context:
        page = context.new_page()
        page.goto(str(client.base_url))
        expect(page.get_by_text("the API key is missing")).to_be_visible()
        page.get_by_label("API key").fill("open sesame")
        page.keyboard.press("Tab")
        expect(page.get_by_label("Model")).to_have_value(MODEL.name)
        expect(page.get_by_text("the API key is missing")).to_be_hidden()


@pytest.mark.parametrize("allowed", [False, True])
def test_another_sites_page_gets_work_done_only_if_it_is_allowed(browser, client, allowed):
    attempts = """async (url) => {
        const body = JSON.stringify({ prompt: "a", max_tokens: 2 });
        await fetch(url, { method: "POST", mode: "no-cors", body });
        const image = Object.assign(new Image(), { src: `${url}?prompt=a&max_tokens=2` });
        await new Promise((done) => (image.onerror = done));
        const headers = { "Content-Type": "application/json" };
        return fetch(url, { method: "POST", headers, body }).then((answer) => answer.status, () => "blocked");
    }"""
    site = f"http://localhost:{client.base_url.port}"
    with serving(MODEL, server={"cors_origin": [site] * allowed}) as target, browser.new_context() as context:
        page = context.new_page()
        page.goto(f"{site}/health")
        assert page.evaluate(attempts, str(target.base_url.join("/generate"))) == (
            200 if allowed else "blocked"
        )
        assert target.engine.snapshot().statistics.prompt_tokens == 2 * allowed  # an image names no origin
