"""`/docs`, which must reach no other host."""

import json

import pytest
from playwright.sync_api import expect

from tests.api.browser.models import WRITER
from tests.api.browser.playground import KEY, Playground

pytestmark = pytest.mark.browser


def open_generate(page):
    operation = page.locator(".opblock-post", has=page.locator('[data-path="/generate"]'))
    operation.locator(".opblock-summary-control").click()
    operation.locator("textarea").fill(json.dumps({"prompt": "a", "max_tokens": 8}))
    return operation


def expect_answer(operation, part):
    operation.get_by_role("button", name="Execute").click()
    expect(operation.locator(".live-responses-table")).to_contain_text(part)


def test_it_sends_a_request_even_behind_a_proxys_prefix(visit, client):
    def proxy(route):
        before, prefix, path = route.request.url.partition("/llm/")
        if prefix:
            route.continue_(url=f"{before}/{path}")
        else:
            route.abort()

    page = visit(client, "/health")
    page.route("**/*", proxy)
    page.goto(str(client.base_url.join("/llm/docs")))
    expect_answer(open_generate(page), '"text": "<script>"')
    expect(page.get_by_role("button", name="Authorize")).to_have_count(0)


def test_it_opens_without_the_key_and_sends_it_once_authorized(visit, locked):
    page = visit(locked, "/docs")
    operation = open_generate(page)
    expect_answer(operation, "the API key is missing or wrong")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".modal-ux input").fill(KEY)
    page.keyboard.press("Enter")
    page.locator(".modal-ux .btn-done").click()
    expect_answer(operation, '"text": "<script>"')


def test_the_playgrounds_link_brings_its_key_along(visit, locked):
    page = visit(locked)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    expect(Playground(page).model).to_have_value(WRITER.name)
    page.get_by_role("link", name="API").click()
    expect_answer(open_generate(page), '"text": "<script>"')
    page.get_by_role("link", name="Playground").click()
    expect(Playground(page).model).to_have_value(WRITER.name)
