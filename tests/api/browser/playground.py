"""The playground's controls, found as a user finds them."""

import json
import shlex

from playwright.sync_api import expect

from tests.api.browser.models import SCRIPT_TOKENS

KEY = "open sesame"
PHONE = {"viewport": {"width": 340, "height": 700}, "is_mobile": True, "has_touch": True}


class Playground:
    def __init__(self, page):
        self.page = page
        self.model = page.get_by_role("combobox", name="Model")
        self.prompt = page.get_by_role("textbox", name="Prompt")
        self.limit = page.get_by_label("New tokens")
        self.output = page.get_by_role("log")
        self.error = page.locator("#error")
        self.answers = page.locator(".answer")
        self.caveats = page.locator(".caveats").last
        self.figures = page.locator(".figures").last

    def choose(self, model):
        self.model.select_option(model.name)
        self.limit.fill(str(SCRIPT_TOKENS))
        return self

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def slider(self, name):
        return self.page.get_by_role("slider", name=name, exact=True)

    def switch_to(self, mode):
        self.page.get_by_text(mode, exact=True).click()

    def start(self, text):
        """Run a prompt, and return the body of its request."""
        self.prompt.fill(text)
        with self.page.expect_request(
            lambda request: "/generate" in request.url or "/chat" in request.url
        ) as sent:
            self.prompt.press("Control+Enter")
        return sent.value.post_data_json

    def wait(self):
        expect(self.output).to_have_attribute("aria-busy", "false")

    def ask(self, text):
        body = self.start(text)
        self.wait()
        return body

    def copied_request(self):
        """The address and the body of the command that Copy as curl gives."""
        self.button("Copy as curl").click()
        expect(self.button("Copied")).to_be_visible()
        words = shlex.split(self.page.evaluate("navigator.clipboard.readText()"))
        return words[2], json.loads(words[-1])


def contents(body):
    return [message["content"] for message in body["messages"]]
