import re

import pytest
from playwright.sync_api import expect, sync_playwright

from corral.store.store import Store
from tests.helpers import FRANCE, SMOL, program, serving
from tests.library.test_vision import circle
from tests.tiny import tiny_model

MARKUP = '<img src="x" onerror="alert(1)"><b>bold</b>'
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    # No name resolves, so the browser itself reaches nothing but the test's server.
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=offline)


@pytest.fixture
def page(browser):
    page, faults = browser.new_page(viewport={"width": 360, "height": 700}), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda note: "Security Policy" in note.text and faults.append(note.text))
    page.on("request", lambda r: r.url.startswith("http://127.0.0.1") or faults.append(r.url))
    yield page
    assert page.evaluate("document.querySelector('main').scrollWidth") <= 360
    page.close()
    assert faults == []


def chat(page, server, model, **settings):
    page.goto(server.url)
    page.get_by_label("Model", exact=True).select_option(model)
    page.get_by_role("button", name="Settings").click()
    for name, value in settings.items():
        page.locator(f"[name={name}]").fill(str(value))


def send(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")
    return page.locator(".assistant").last


def test_a_chat_streams_and_goes_on_from_its_cache(page, server):
    chat(page, server, SMOL, temperature=0, max_tokens=7)
    expect(send(page, FRANCE)).to_contain_text(re.compile(r"Paris.*tokens/s"))
    expect(send(page, "And of Italy?")).to_contain_text(re.compile(r"4\d of \d+ prompt tokens"))
    expect(send(page, "word " * 9000)).to_contain_text("too long")
    expect(page.get_by_label("Message", exact=True)).to_have_value(re.compile("^word"))


def test_the_live_view_sees_a_reply_run_and_stop(page, server):
    chat(page, server, "tiny")
    expect(send(page, "a")).to_contain_text(re.compile("[a-z]{20}"))
    page.get_by_role("link", name="Live").click()
    expect(page.locator("#loaded li", has_text="tiny").first).to_contain_text("1 of 8 slots busy")
    expect(page.locator("#rate")).not_to_have_text("0")
    page.get_by_role("link", name="Chat").click()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    page.get_by_role("link", name="Live").click()
    expect(page.locator("#slots")).to_have_text(re.compile("^0 of"))


def test_an_image(page, server):
    chat(page, server, "seer", temperature=0, max_tokens=8)
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Image").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": circle("red")})
    expect(page.get_by_label("Remove image")).to_be_visible()
    expect(send(page, "What colour is the circle?")).to_contain_text("red", ignore_case=True)


def test_markup_stays_text(page, server):
    def dictate(route):
        choice = {"choices": [f"{MARKUP}\n\n**a** `{MARKUP}`"]}
        route.continue_(post_data=route.request.post_data_json | {"options": choice})

    chat(page, server, SMOL)
    page.route("**/generate", dictate)
    expect(send(page, MARKUP).locator("code")).to_have_text(MARKUP)
    expect(page.locator("#log strong")).to_have_text("a")
    assert page.locator("#log img, #log b").count() == 0


def test_a_model_is_sized_pulled_loaded_and_removed_by_keyboard(page, server, registry, tmp_path):
    store, name = Store(tmp_path), f"{registry.host}/team/moe"
    store.push(store.get(str(tiny_model(tmp_path, "moe", layers=1))), name)
    page.goto(f"{server.url}/#models")
    page.get_by_label("Model to add").press_sequentially(f"{name}\n")
    expect(page.locator("#fit")).to_contain_text(re.compile(r"fits: \d+ slots.*weights"))
    expect(page.get_by_label(f"Load {name}")).to_have_count(0)
    page.get_by_role("button", name="Pull").press("Enter")
    page.get_by_label(f"Load {name}").press("Enter")
    expect(page.get_by_label(f"Unload {name}")).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.get_by_label(f"Load {name}", exact=True)).to_be_focused()
    page.once("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#stored")).not_to_contain_text(name)


def test_it_asks_for_the_key_and_follows_the_colour_scheme(page, own_home, tmp_path):
    with serving(tmp_path, "--api-key", "right") as server:
        page.goto(server.url)
        page.get_by_label("API key", exact=True).press_sequentially("wrong\n")
        expect(page.get_by_text("That key was refused.")).to_be_visible()
        page.get_by_label("API key", exact=True).press_sequentially("right\n")
        expect(page.get_by_label("Model", exact=True)).to_contain_text(SMOL)
    for scheme, is_bright in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", colour)[0]) > 128) == is_bright
