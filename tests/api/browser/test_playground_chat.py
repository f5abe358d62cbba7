"""A chat in the playground: what is sent, what is kept, and what is shown."""

from dataclasses import replace

import pytest
from playwright.sync_api import expect

from gptserve_model.config import SamplingDefaults
from tests.api.browser.models import CONTEXT, SCRIPT, TALKER, TEMPLATE, WRITER, reciter
from tests.api.browser.playground import PHONE, Playground, contents
from tests.support.chats import QUESTION, QWEN, saying

pytestmark = pytest.mark.browser


def test_enter_sends_the_chat_so_far(chat):
    chat.page.get_by_label("System message").fill("Be brief.")
    chat.ask("a")
    expect(chat.answers).to_have_text(SCRIPT)
    chat.prompt.fill("<img src=x>")
    chat.prompt.press("Shift+Enter")
    with chat.page.expect_request("**/v1/chat/completions") as sent:
        chat.prompt.press("Enter")
    assert contents(sent.value.post_data_json) == ["Be brief.", "a", SCRIPT, "<img src=x>\n"]
    expect(chat.page.locator(".user")).to_have_text(["a", "<img src=x>"])


def test_a_chat_that_is_cleared_in_mid_answer_is_gone(chat, paused):
    chat.ask("a")
    with paused(after=9):
        chat.start("b")
        expect(chat.answers.nth(1)).to_contain_text("<script")
        chat.button("Clear").click()
        expect(chat.output).to_be_empty()
        assert contents(chat.start("c")) == ["c"]
    chat.wait()
    expect(chat.answers).to_have_text([SCRIPT])
    assert contents(chat.ask("d")) == ["c", SCRIPT, "d"]


@pytest.mark.parametrize("device", [{}, PHONE], ids=["desktop", "phone"])
def test_each_new_turn_is_in_view_with_the_prompts_box(visit, client, device):
    chat = Playground(visit(client, **device)).choose(TALKER)
    for _ in range(4):
        chat.output.evaluate("(log) => { log.scrollTop = 0; }")
        chat.ask("a\n" * 8)
        expect(chat.figures).to_be_in_viewport()
        expect(chat.prompt).to_be_in_viewport(ratio=1)
    expect(chat.page.locator(".user").first).not_to_be_in_viewport()


def test_a_lost_server_is_named_and_its_cut_turn_is_not_kept(chat, client, paused):
    chat.ask("a")
    with paused(after=9):
        chat.start("b")
        expect(chat.answers.nth(1)).to_contain_text("<script")
        chat.page.route("**/v1/**", lambda route: route.abort("connectionrefused"))
        for connection in list(client.server.server_state.connections):
            connection.loop.call_soon_threadsafe(connection.transport.abort)
        expect(chat.error).to_contain_text("The server cannot be reached")
    expect(chat.caveats).to_have_text("The answer broke off. This turn is left out of the chat.")
    expect(chat.prompt).to_have_value("b")
    chat.page.unroute("**/v1/**")
    expect(chat.error).to_be_hidden()
    assert contents(chat.ask("b")) == ["a", SCRIPT, "b"]
    expect(chat.answers).to_have_text([SCRIPT, SCRIPT])


def test_a_turn_that_is_stopped_before_its_first_token_is_not_sent_again(chat, paused):
    with paused(after=0):
        chat.start("a")
        chat.button("Stop").click()
    assert contents(chat.ask("b")) == ["b"]


def test_retry_replaces_the_last_answer(chat):
    chat.ask("a")
    chat.ask("b")
    with chat.page.expect_request("**/v1/chat/completions") as sent:
        chat.button("Retry").click()
    assert contents(sent.value.post_data_json) == ["a", SCRIPT, "b"]
    expect(chat.answers).to_have_text([SCRIPT, SCRIPT])


def test_copy_as_curl_gives_the_answered_request_until_another_is_typed(chat, client):
    chat.ask("a")
    sent = chat.ask("b")
    url, body = chat.copied_request()
    expect(chat.figures).to_contain_text(f"seed {body['seed']}")
    assert {name: sent.get(name) for name in body} == body
    assert (
        client.post(url, json=body | {"stream": False}).json()["choices"][0]["message"]["content"] == SCRIPT
    )
    chat.prompt.fill("c")
    assert contents(chat.copied_request()[1]) == ["a", SCRIPT, "b", SCRIPT, "c"]


def test_what_is_typed_before_the_first_token_stays(chat, paused):
    with paused(after=0):
        chat.start("a")
        chat.prompt.press_sequentially("next")
    chat.wait()
    expect(chat.answers).to_have_text(SCRIPT)
    expect(chat.prompt).to_have_value("next")


def test_an_empty_message_is_not_sent(chat):
    for blank in ("", " \n"):
        chat.prompt.fill(blank)
        expect(chat.button("Send")).to_be_disabled()
        chat.prompt.press("Enter")
        chat.prompt.press("Control+Enter")
        chat.button("Send").click(force=True)
    assert contents(chat.ask("a")) == ["a"]
    expect(chat.answers).to_have_count(1)


def test_each_mode_keeps_its_text_through_a_change_of_mode_or_model(chat):
    chat.ask("a")
    chat.prompt.fill("draft")
    chat.switch_to("Continue")
    chat.ask("b")
    chat.choose(WRITER)
    expect(chat.answers).to_have_text("b" + SCRIPT)
    chat.choose(TALKER)
    expect(chat.prompt).to_have_value("draft")
    assert contents(chat.ask("c")) == ["a", SCRIPT, "c"]


def test_all_is_as_it_was_after_a_visit_to_another_page(chat, client):
    chat.slider("Temperature").fill("1.5")
    chat.ask("a")
    chat.prompt.fill("draft")
    chat.page.goto(str(client.base_url.join("/health")))
    for come_back in (chat.page.go_back, chat.page.reload):
        come_back()
        expect(chat.model).to_have_value(TALKER.name)
        expect(chat.slider("Temperature")).to_have_value("1.5")
        expect(chat.page.locator(".slider span").first).to_have_text("1.5")
        expect(chat.prompt).to_have_value("draft")
        expect(chat.page.locator(".token").nth(1)).to_have_text("s")
    sent = chat.ask("b")
    assert (contents(sent), sent["temperature"]) == (["a", SCRIPT, "b"], 1.5)


def test_a_chat_that_outgrows_the_context_says_so_and_keeps_the_message(chat):
    chat.ask("a" * (CONTEXT - 5))
    expect(chat.caveats).to_have_text(f"Cut off: the context of {CONTEXT} tokens is full.")
    chat.ask(too_long := "a" * (CONTEXT + 1))
    expect(chat.error).to_contain_text("no longer fits the model's context")
    expect(chat.prompt).to_have_value(too_long)
    expect(chat.answers).to_have_count(1)


def test_reasoning_is_shown_and_sent_apart_from_the_answer(chat, add_model):
    thought, answer = "It is <b>Oslo</b>.\nSo yes.", "Very wet."
    model = saying(QWEN, {"messages": QUESTION}, f"<think>\n{thought}\n</think>\n\n{answer}")
    add_model(thinker := replace(model, name="thinker"))
    chat.model.hover()
    chat.choose(thinker).ask(QUESTION[0]["content"])
    assert chat.page.locator(".reasoning").text_content() == thought
    assert chat.answers.text_content() == answer
    expect(chat.caveats).to_be_hidden()
    for part, first_letter in ((".reasoning", "I"), (".answer", "V")):
        chat.page.locator(f"{part} .token", has_text=first_letter).first.hover()
        expect(chat.page.locator("#tip .picked")).to_contain_text(first_letter)
    chat.page.get_by_text("Reasoning").click()
    expect(chat.page.locator(".reasoning")).to_be_hidden()
    earlier = chat.ask("b")["messages"][1]
    assert earlier == {"role": "assistant", "content": answer, "reasoning_content": thought}


def test_the_sliders_start_from_the_models_defaults_even_off_their_scales(chat, add_model):
    own = {"temperature": 0.62, "top_k": 500, "top_p": 0.95}
    add_model(model := reciter("tuned", chat_template=TEMPLATE, sampling=SamplingDefaults(**own)))
    chat.model.hover()
    chat.choose(model)
    numbers = chat.page.locator(".slider span")
    expect(numbers).to_have_text(["0.62", "500", "0.95", "0", "1"])
    chat.slider("Temperature").press("End")
    sent = chat.ask("a")
    assert {name: sent[name] for name in own} == own | {"temperature": 2}
    chat.choose(TALKER)
    expect(numbers).to_have_text(["2", "40", "1", "0", "1"])
    chat.page.get_by_role("button", name="Reset").click()
    expect(numbers.first).to_have_text("0.8")
