import httpx2
import pytest
from playwright.sync_api import expect, sync_playwright

from corral.store.local import creation
from corral.store.store import Store
from tests.server.console.driving import endless_model
from tests.support.helpers import program

expect.set_options(timeout=60_000)
PHONE = {"width": 360, "height": 700}


# Playwright holds this thread's event loop, so it must not outlive a module.
@pytest.fixture(scope="module")
def browser():
    # No name resolves, so the browser itself reaches nothing but the test's server.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=offline)


@pytest.fixture(scope="module")
def endless(server, server_home, tmp_path_factory):
    """The name of a model that the shared server has for this module alone."""
    store, path = Store(server_home), endless_model(tmp_path_factory.mktemp("endless"))
    yield creation.create(store, "endless", store.get(str(path))).name
    httpx2.request("DELETE", f"{server.url}/api/delete", json={"model": "endless"}, timeout=60)


@pytest.fixture
def page(browser):
    """A phone's screen, with empty storage. Nothing may fail, leave the server or be too wide."""
    context = browser.new_context(viewport=PHONE, permissions=["clipboard-read", "clipboard-write"])
    context.set_default_timeout(60_000)
    page, faults = context.new_page(), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda note: "Security Policy" in note.text and faults.append(note.text))
    own = ("http://127.0.0.1", "blob:http://127.0.0.1")
    page.on("request", lambda request: request.url.startswith(own) or faults.append(request.url))
    yield page
    overflows = "all => all.filter(e => e.scrollWidth > e.clientWidth).map(e => e.id || e.tagName)"
    faults += page.locator("main, #log").evaluate_all(overflows)
    context.close()
    assert faults == []
