"""The playground's Continue mode, its controls and its list of models; and other uses of a browser."""

import json

import pytest
from playwright.sync_api import expect

from tests.api.browser.models import CONTEXT, SCRIPT, TALKER, TEMPLATE, WRITER, reciter
from tests.api.browser.playground import KEY, PHONE, Playground
from tests.support.clients import is_idle
from tests.support.running import serving, wait_until

pytestmark = pytest.mark.browser


def test_output_streams_as_text_and_shows_alternatives(text):
    page = text.page
    text.ask("a")
    expect(text.answers).to_have_text("a" + SCRIPT)
    expect(text.figures).to_contain_text("tokens/s · first token in")
    assert page.locator("#output :is(script, img, b), header b").count() == 0
    assert page.evaluate("window.ran") is None

    page.locator(".token").nth(1).hover()
    expect(page.locator("#tip .picked")).to_have_text("s100.0%")
    expect(page.locator("#tip div")).to_have_count(5)
    text.output.press("ArrowRight")
    expect(page.locator("#tip .picked")).to_have_text("c100.0%")
    expect(page.locator("#announcer")).to_contain_text("c 100.0%. Others:")


@pytest.mark.parametrize("size", [1, 7, 1000])
def test_each_token_shows_its_own_text_however_events_group_them(text, size):
    page = text.page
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


def test_escape_closes_the_alternatives_and_then_stops_the_work(text, client, paused):
    tip = text.page.get_by_role("tooltip")
    text.limit.fill("30000")
    with paused(after=9):
        text.start("a")
        text.page.locator(".token").first.hover()
        expect(tip).to_be_visible()
        text.page.keyboard.press("Escape")
        expect(tip).to_be_hidden()
        expect(text.button("Stop")).to_be_enabled()
        text.page.keyboard.press("Escape")
        expect(text.caveats).to_have_text("Stopped.")
    wait_until(lambda: is_idle(client))
    assert client.catalog.current()[0].snapshot().statistics.generated_tokens < 30000
    expect(text.button("Generate")).to_be_enabled()
    expect(text.error).to_be_hidden()


def test_the_alternatives_do_not_stay_behind_when_their_token_scrolls_away(text):
    tip = text.page.get_by_role("tooltip")
    text.ask("a\n" * 60)
    for scroll in ("output.scrollTop = 0", "scrollTo(0, 10)"):
        text.page.set_viewport_size({"width": 600, "height": 800})
        text.page.locator(".token").nth(3).scroll_into_view_if_needed()
        text.page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
        text.page.locator(".token").nth(3).hover()
        expect(tip).to_be_visible()
        text.page.evaluate(scroll)
        expect(tip).to_be_hidden()


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_the_answer_to_a_long_prompt_is_in_view(visit, client, device):
    text = Playground(visit(client, **device)).choose(WRITER)
    text.ask("a\n" * 36)
    expect(text.page.locator(".token").last).to_be_in_viewport()
    expect(text.button("Stop")).to_be_in_viewport()
    assert text.page.evaluate("document.documentElement.scrollWidth") <= text.page.viewport_size["width"]


def test_a_reader_who_scrolls_up_is_left_there(text, paused):
    with paused(after=5):
        text.start("a\n" * 40)
        expect(text.page.locator(".token").last).to_be_in_viewport()
        text.output.evaluate("(log) => new Promise((done) => { log.onscrollend = done; log.scrollTop = 0; })")
    text.wait()
    expect(text.figures).not_to_be_in_viewport()
    assert text.output.evaluate("(log) => log.scrollTop") == 0


@pytest.mark.parametrize("model", [WRITER, TALKER], ids=["text", "chat"])
def test_a_large_seed_is_sent_and_shown_as_typed(text, model):
    text.choose(model).page.get_by_label("Seed").fill(str(seed := 2**63 - 1))
    assert text.ask("a")["seed"] == seed
    expect(text.figures).to_contain_text(f"seed {seed}")
    assert text.copied_request()[1]["seed"] == seed


def test_a_bad_setting_is_pointed_out(text):
    seed = text.page.get_by_label("Seed")
    seed.fill("1e30")
    text.button("Generate").click()
    expect(seed).to_be_focused()
    seed.fill(str(2**63))
    text.button("Generate").click()
    expect(text.error).to_contain_text("seed")
    expect(text.answers).to_have_count(0)


def test_a_cropped_prompt_and_a_cut_answer_are_said_to_be(text):
    text.limit.fill("3")
    text.ask("a" * (CONTEXT + 22))
    expect(text.caveats).to_contain_text("the model did not see its first 22.")
    expect(text.caveats).to_contain_text("Cut off at the limit of 3 new tokens.")


def test_copy_as_curl_quotes_the_prompt(text):
    text.prompt.fill(prompt := "it's $(here) `too`")
    assert text.copied_request()[1]["prompt"] == prompt


def test_every_control_has_a_name(chat):
    chat.page.get_by_text("Attention", exact=True).click()
    chat.ask("a")
    expect(chat.page.locator("#map")).to_be_visible()
    tree = chat.page.context.new_cdp_session(chat.page).send("Accessibility.getFullAXTree")["nodes"]
    roles = {"slider", "spinbutton", "textbox", "button", "radio", "combobox", "log", "application"}
    controls = [
        (node["role"]["value"], node["name"]["value"]) for node in tree if node["role"]["value"] in roles
    ]
    assert {role for role, _ in controls} == roles
    assert all(name for _, name in controls)
    sliders = [name for role, name in controls if role == "slider"]
    assert sliders == ["Temperature", "Top-k", "Top-p", "Min-p", "Repetition penalty"]


def test_the_key_is_asked_for_and_enter_uses_it(visit, locked):
    text = Playground(visit(locked))
    key, alert = text.page.get_by_label("API key"), text.page.get_by_role("alert")
    expect(alert).to_have_text("This server needs an API key.")
    expect(key).to_be_focused()
    text.button("Generate").click(force=True)
    expect(key).to_be_focused()
    for wrong in ("wrong", "雪"):
        key.fill(wrong)
        key.press("Enter")
        expect(alert).to_have_text("The server does not accept that key.")
    key.fill(KEY)
    key.press("Enter")
    expect(text.prompt).to_be_focused()
    expect(alert).to_have_count(0)
    text.choose(WRITER).ask("a")
    expect(text.answers).to_have_text("a" + SCRIPT)
    text.copied_request()
    command = text.page.evaluate("navigator.clipboard.readText()")
    assert "Bearer $GPTSERVE_API_KEY" in command
    assert KEY not in command


def regain_focus(page):
    """Playwright pretends that every page has the focus. Without that pretence, another tab takes it."""
    page.context.new_cdp_session(page).send("Emulation.setFocusEmulationEnabled", {"enabled": False})
    with page.context.new_page() as other:
        other.bring_to_front()
        wait_until(lambda: not page.evaluate("document.hasFocus()"))
        page.bring_to_front()


def test_the_models_refresh_when_the_page_regains_focus(chat, catalog, add_model):
    names = chat.model.locator("option")
    chat.ask("a")
    add_model(reciter("newcomer"))
    expect(names).to_have_text([WRITER.name, TALKER.name])
    regain_focus(chat.page)
    expect(names).to_have_text([WRITER.name, "newcomer", TALKER.name])
    expect(chat.model).to_have_value(TALKER.name)
    expect(chat.answers).to_have_text(SCRIPT)

    chat.model.select_option("newcomer")
    add_model(reciter("newcomer", context=96))
    regain_focus(chat.page)
    expect(chat.page.locator("#about")).to_contain_text("context 96")

    catalog.remove("newcomer")
    regain_focus(chat.page)
    expect(chat.error).to_contain_text("newcomer is no longer served")
    expect(chat.model).to_have_value(WRITER.name)


def test_the_models_refresh_when_the_user_reaches_for_the_list(text, add_model):
    add_model(reciter("newcomer"))
    text.model.hover()
    expect(text.model.locator("option")).to_have_count(3)


def test_a_chat_model_opens_in_chat(visit, client, add_model):
    add_model(reciter("0-first", chat_template=TEMPLATE))
    chat = Playground(visit(client))
    expect(chat.page.get_by_role("radio", name="Chat")).to_be_checked()
    expect(chat.prompt).to_have_value("")
    chat.switch_to("Continue")
    expect(chat.prompt).to_have_value("")
    chat.choose(WRITER)
    expect(chat.page.get_by_role("radio", name="Chat")).to_be_disabled()
    expect(chat.prompt).to_have_value("ROMEO:")


def test_an_event_source_gets_one_answer_and_then_stops(text):
    received = text.page.evaluate("""() => new Promise((resolve) => {
        const source = new EventSource("generate?prompt=a&max_tokens=8"), received = [];
        source.onmessage = ({ data }) => received.push(data);
        source.onerror = () => source.readyState === EventSource.CLOSED && resolve(received);
    })""")
    assert received[-1] == "[DONE]"
    assert "".join(json.loads(data)["text"] for data in received[:-1]) == "<script>"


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
    with (
        serving(WRITER, server={"cors_origin": [site] * allowed}) as target,
        browser.new_context() as context,
    ):
        page = context.new_page()
        page.goto(f"{site}/health")
        assert page.evaluate(attempts, str(target.base_url.join("/generate"))) == (
            200 if allowed else "blocked"
        )
        assert target.engine.snapshot().statistics.prompt_tokens == 2 * allowed  # an image names no origin
