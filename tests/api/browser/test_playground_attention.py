"""The playground's attention map. The models attend evenly, so row n gives each token 1/n."""

import pytest
from playwright.sync_api import expect

from tests.api.browser.models import CONTEXT, SCRIPT, SCRIPT_TOKENS, WRITER
from tests.api.browser.playground import PHONE, Playground

pytestmark = pytest.mark.browser


def fold_or_unfold(playground):
    playground.page.get_by_text("Attention", exact=True).click()


def mapped_text(playground, action):
    """The text of the map that `action` brings."""
    with playground.page.expect_response("**/attention") as answered:
        action()
    return WRITER.tokenizer.decode(answered.value.json()["token_ids"])


def test_the_keys_and_the_pointer_read_the_map(text):
    text.prompt.fill("abcd")
    fold_or_unfold(text)
    cell = text.page.locator("#cell")
    expect(cell).to_have_text("“d” attends to “d”: 25.0%")
    text.page.locator("#map").press("ArrowUp")
    expect(cell).to_have_text("“c” attends to “c”: 33.3%")
    text.page.locator("canvas").hover(position={"x": 30, "y": 48})
    expect(cell).to_have_text("“b” attends to “a”: 50.0%")


def test_a_layer_out_of_range_is_corrected_and_no_field_starts_a_run(text):
    fold_or_unfold(text)
    for name, value in (("Layer", "99"), ("Head", "-1"), ("Layer", ""), ("Head", "0.4")):
        text.page.get_by_role("spinbutton", name=name).fill(value)
        text.page.keyboard.press("Enter")
        expect(text.page.get_by_role("spinbutton", name=name)).to_have_value("0")
    for name in ("New tokens", "Seed"):
        text.page.get_by_label(name).press("Enter")
    expect(text.output).to_be_empty()
    text.page.get_by_role("spinbutton", name="Layer").fill("99")
    fold_or_unfold(text)
    text.prompt.fill("a")
    text.button("Generate").click()
    expect(text.answers).to_have_text("a" + SCRIPT)


def test_the_map_is_of_the_question_and_the_answer_that_are_showing(chat, paused):
    chat.ask("a")
    assert mapped_text(chat, lambda: fold_or_unfold(chat)) == "a" + SCRIPT
    expect(chat.page.locator("#coverage")).to_contain_text(f"All {1 + SCRIPT_TOKENS} tokens.")
    with paused(after=9):
        chat.start("b")
        expect(chat.answers.nth(1)).to_contain_text("<script")
        expect(chat.page.locator("#map")).to_be_hidden()
        assert mapped_text(chat, chat.button("Stop").click) == "b" + chat.answers.nth(1).text_content()
    expect(chat.page.locator("#map")).to_be_visible()
    chat.button("Clear").click()
    expect(chat.page.locator("#map")).to_be_hidden()
    expect(chat.page.locator("#coverage")).to_have_text("There is no text to map yet.")


def test_a_long_map_says_what_it_leaves_out_and_is_readable_on_a_phone(visit, client):
    text = Playground(visit(client, **PHONE)).choose(WRITER)
    text.prompt.fill("a" * CONTEXT + "xyz")
    fold_or_unfold(text)
    expect(text.page.locator("#coverage")).to_contain_text(f"The last {CONTEXT} of {CONTEXT + 3} tokens")
    text.page.locator("#map").press("End")
    expect(text.page.locator("#cell")).to_have_text("“z” attends to “z”: 0.8%")
    label_pixels = text.page.locator("canvas").evaluate("""(canvas) => {
        const pen = canvas.getContext("2d");
        return (parseFloat(pen.font) * Math.abs(pen.getTransform().b) * canvas.clientWidth) / canvas.width;
    }""")
    assert label_pixels >= 12
    assert text.page.evaluate("document.documentElement.scrollWidth") <= PHONE["viewport"]["width"]
