"""One browser and two servers for all of these tests, and a new tab for each."""

import shutil
import threading
from contextlib import ExitStack, contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from gptserve.hosting.catalog import Catalog
from tests.api.browser.models import TALKER, WRITER
from tests.api.browser.playground import KEY, Playground
from tests.support.running import open_engine, serving_catalog


def open_stepwise(model):
    """An engine that writes one token in each step."""
    return open_engine(model, lookaheads=lambda _: [], threads=1)


@pytest.fixture(scope="package")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert program, "these tests need Chromium on the PATH"
    expect.set_options(timeout=30_000)  # A busy machine delays attention maps, whose priority is low.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture(scope="package")
def catalog():
    catalog = Catalog()
    with ExitStack() as engines:
        for model in (WRITER, TALKER):
            catalog.put(model.name, engines.enter_context(open_stepwise(model)))
        yield catalog


@pytest.fixture(scope="package")
def client(catalog):
    with serving_catalog(catalog) as client:
        yield client


@pytest.fixture(scope="package")
def locked(catalog):
    with serving_catalog(catalog, api_key=KEY) as client:
        yield client


@pytest.fixture
def add_model(catalog):
    """Serves another model until the test ends."""
    with ExitStack() as stack:

        def add(model):
            catalog.put(model.name, stack.enter_context(open_stepwise(model)))
            stack.callback(catalog.remove, model.name)

        yield add


@pytest.fixture
def paused(catalog):
    """Within `paused(after=n)`, the models write n tokens and then wait."""

    @contextmanager
    def pause(after):
        allowed, resumed = threading.Semaphore(after), threading.Event()

        def gated(step):
            def wait_and_step(chunks):
                if not allowed.acquire(blocking=False):
                    resumed.wait()
                return step(chunks)

            return wait_and_step

        with pytest.MonkeyPatch.context() as patch:
            for engine in catalog.current():
                patch.setattr(engine.runner, "step", gated(engine.runner.step))
            try:
                yield
            finally:
                resumed.set()

    return pause


@pytest.fixture
def visit(browser):
    """Opens a page. A script's error, a breach of the page's policy or another host fails the test."""
    problems = []
    with ExitStack() as contexts:

        def open_page(server, path="/", **options):
            options = {"viewport": {"width": 1280, "height": 800}} | options
            context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
            page = contexts.enter_context(context).new_page()
            own = (str(server.base_url), "data:", "blob:")
            page.on("pageerror", problems.append)
            page.on("request", lambda request: request.url.startswith(own) or problems.append(request.url))
            page.on("console", lambda line: "Security Policy" in line.text and problems.append(line.text))
            page.goto(str(server.base_url.join(path)))
            return page

        yield open_page
    assert problems == []


@pytest.fixture
def text(visit, client):
    """The playground in Continue."""
    return Playground(visit(client)).choose(WRITER)


@pytest.fixture
def chat(visit, client):
    """The playground in Chat."""
    return Playground(visit(client)).choose(TALKER)
