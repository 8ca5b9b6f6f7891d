"""The page follows the server: its models, its pulls, and whether it is there at all."""

import re
import shutil
import time

import httpx2
import pytest
from playwright.sync_api import expect

import corral
from corral.engine.process.scratch import Scratch
from corral.runtime.workers import status_files
from corral.runtime.workers.status_files import Status
from corral.store.local import creation
from corral.store.store import Store
from tests.server.console.driving import (
    ask,
    box,
    button,
    dictate,
    endless_model,
    enter,
    hold,
    picker,
    send,
    visit,
)
from tests.store.hub_server import Hub
from tests.support.helpers import free_port, serving, wait_until
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    return {"llama": endless_model(folder), "moe": tiny_model(folder, "moe", layers=1)}


@pytest.fixture(scope="module")
def place(home, tmp_path_factory):
    """A home with no model, a Hub, and the variables that lead a server to both."""
    folder, hub = tmp_path_factory.mktemp("console"), Hub()
    shutil.copytree(home / "engines", folder / "home" / "engines", symlinks=True)
    env = {"CORRAL_HOME": folder / "home", "HF_ENDPOINT": hub.url, "HF_HUB_CACHE": folder / "cache"}
    env |= {"HF_TOKEN": "hf_visitor", "HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1"}
    yield folder, hub, {name: str(value) for name, value in env.items()}
    hub.stop()


@pytest.fixture(scope="module")
def server(place):
    with serving(place[0], env=place[2]) as running:
        yield running


@pytest.fixture
def hub(place):
    yield place[1]
    place[1].flowing.set()


@pytest.fixture(autouse=True)
def store(place):
    yield (store := Store(place[0] / "home"))
    for model in store.models(damaged=True):
        store.remove(model)


def publish(hub, weights, name):
    files = {"m-Q4_0.gguf": weights["llama"], "m-Q8_0.gguf": weights["moe"]}
    hub.publish(name, {file: path.read_bytes() for file, path in files.items()})


def check(page, text):
    enter(page.get_by_label("Model to add"), text)
    page.keyboard.press("Enter")
    return page.locator("#fit")


def row(page, name):
    return page.locator("#stored li", has_text=name)


def test_an_empty_console_suggests_models_and_the_first_pull_appears(page, server, hub, weights):
    offered = httpx2.get(f"{server.url}/_corral/suggestions", timeout=60).json()
    name = offered[0]["reference"]
    publish(hub, weights, name)
    hub.flowing.clear()
    page.set_viewport_size({"width": 320, "height": 480})
    page.goto(server.url)
    expect(page.get_by_label("Suggested models")).to_contain_text(offered[-1]["about"])
    expect(page.get_by_text("There is no chat model yet")).to_be_in_viewport()
    send(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("Choose a model")
    button(page, f"Pull {name}").click()
    expect(page.get_by_label("Pulls").get_by_text(name, exact=True)).to_be_in_viewport()
    hub.flowing.set()
    expect(picker(page)).to_have_value(name)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(box(page)).to_have_value("Hello")
    dictate(page, "Yes")
    expect(ask(page, "Hello")).to_contain_text("Yes")


def test_rows_follow_what_others_do(page, server, store, weights, monkeypatch, place):
    page.goto(f"{server.url}/#models")
    creation.create(store, "other", store.get(str(weights["llama"])))
    expect(button(page, "Load other")).to_be_visible()
    httpx2.post(f"{server.url}/api/generate", json={"model": "other"}, timeout=60)
    expect(row(page, "other")).to_contain_text(re.compile("loaded.*Runs on: .*CPU"))
    httpx2.post(f"{server.url}/api/generate", json={"model": "other", "keep_alive": 0}, timeout=60)
    expect(row(page, "other")).not_to_contain_text("loaded")
    monkeypatch.setenv("CORRAL_HOME", place[2]["CORRAL_HOME"])
    with corral.load("other", progress=False):
        expect(row(page, "other")).to_contain_text("loaded by another program")
    store.remove(store.get("other"))
    expect(row(page, "other")).to_have_count(0)


def test_a_damaged_model_has_a_row_that_mends_it(page, server, store, hub, weights):
    publish(hub, weights, "acme/frail")
    httpx2.post(f"{server.url}/api/pull", json={"model": "acme/frail"}, timeout=60)
    page.goto(f"{server.url}/#models")
    expect(button(page, "Load acme/frail")).to_be_visible()
    store.get("acme/frail").weights[0].unlink()
    expect(row(page, "frail")).to_contain_text("Its weights file is damaged")
    expect(button(page, "Load acme/frail")).to_have_count(0)
    button(page, "Pull again acme/frail").click()
    expect(button(page, "Load acme/frail")).to_be_visible()


def test_a_model_is_sized_pulled_loaded_and_removed_by_keyboard(page, server, hub, weights):
    publish(hub, weights, name := "acme/keys")
    page.goto(f"{server.url}/#models")
    expect(check(page, name)).to_contain_text(re.compile(r"fits: \d+ slots.*download of.*weights"))
    button(page, f"Pull {name}").press("Enter")
    button(page, f"Load {name}").press("Enter")
    expect(unload := button(page, f"Unload {name}")).to_be_focused()
    unload.press("Enter")
    expect(button(page, f"Load {name}")).to_be_focused()
    page.once("dialog", lambda dialog: dialog.accept())
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator("#models-view")).not_to_contain_text(name)
    expect(page.get_by_role("status")).to_contain_text(f"Removed {name}.")
    expect(page.get_by_label("Model to add")).to_be_focused()


def test_a_double_click_makes_one_request_and_a_wait_is_explained(page, server, store, weights):
    for name in ("first", "twin"):
        creation.create(store, name, store.get(str(weights["llama"])))
    page.goto(f"{server.url}/#models")
    button(page, "Load twin").click()
    button(page, "Load first").click()
    expect(row(page, "first").first).to_contain_text("Shares its worker and memory with twin")
    held = hold(page, "**/api/generate")
    button(page, "Unload twin").click()
    expect(page.get_by_role("status")).to_contain_text("once its running requests have finished")
    wait_until(lambda: page.evaluate("1") and held).pop().continue_()
    expect(button(page, "Load twin")).to_be_visible()

    button(page, "Unload first").hover()
    page.mouse.down()
    page.mouse.up()
    wait_until(lambda: page.evaluate("1") and held).pop().continue_()
    expect(button(page, "Load first")).to_be_visible()
    held = hold(page, "**/models/load")
    button(page, "Load first").hover()
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    with page.expect_response("**/_corral/models"):
        pass
    assert held == []


def test_the_newer_check_wins_and_a_pull_outlasts_the_page(page, server, hub, weights, place):
    for name in ("acme/slow", "acme/quick"):
        publish(hub, weights, name)
    page.goto(f"{server.url}/#models")
    held = hold(page, "**/_corral/fit")
    expect(check(page, "acme/slow")).to_contain_text("Reading the header")
    wait_until(lambda: page.evaluate("1") and held)
    page.route("**/_corral/fit", lambda route: route.continue_())
    expect(card := check(page, "acme/quick")).to_contain_text("acme/quick fits")
    held[0].fulfill(response=held[0].fetch())
    with page.expect_response("**/_corral/models"):
        pass
    expect(card).to_contain_text("acme/quick fits")

    hub.flowing.clear()
    hub.downloads.clear()
    button(page, "Pull acme/quick").click()
    wait_until(lambda: page.evaluate("1") and hub.downloads)
    expect(page.locator("#pulls")).to_contain_text("m-Q4_0.gguf")
    button(page, "Cancel acme/quick").click()
    button(page, "Resume acme/quick").click()
    expect(page.get_by_label("Pulling acme/quick")).to_be_visible()
    page.reload()
    expect(page.get_by_label("Pulling acme/quick")).to_be_visible()
    hub.flowing.set()
    expect(pull := page.locator("#pulls li", has_text="acme/quick")).to_contain_text("ready")
    button(page, "Dismiss acme/quick").click()
    expect(pull).to_have_count(0)


def test_pasted_links_are_pulled_and_blank_text_gets_a_hint(page, server, store, hub, weights):
    publish(hub, weights, "acme/link")
    page.goto(f"{server.url}/#models")
    expect(check(page, "   ")).to_have_text("Type a model's name, or paste a link to its page.")
    assert "names no model" in httpx2.post(f"{server.url}/_corral/fit", json={"model": ""}).text
    card = check(page, "https://huggingface.co/acme/link/blob/main/m-Q4_0.gguf")
    card.get_by_label("Quantisation").select_option("Q8_0")
    card.get_by_role("button", name="Pull").click()
    expect(button(page, "Load acme/link:Q8_0")).to_be_visible()
    assert store.get("acme/link:Q8_0").weights[0].read_bytes() == weights["moe"].read_bytes()
    check(page, "https://huggingface.co/acme/link/tree/main")
    button(page, "Pull acme/link").click()
    expect(button(page, "Load acme/link")).to_be_visible()


def test_a_pull_that_fails_says_why(page, server):
    httpx2.post(f"{server.url}/_corral/pulls", json={"model": "hf.co/acme/absent"})
    page.goto(f"{server.url}/#models")
    expect(page.locator("#pulls")).to_contain_text("Hugging Face has no model acme/absent")
    button(page, "Dismiss hf.co/acme/absent").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_server_that_stops_and_comes_back_with_a_key(page, place, store, hub, weights):
    (folder, _, env), port = place, free_port()
    creation.create(store, "mine", store.get(str(weights["llama"])))
    publish(hub, weights, "acme/cut")
    hub.flowing.clear()
    shutil.rmtree(folder / "cache", ignore_errors=True)
    with serving(folder, "--port", port, env=env | {"CORRAL_DRAIN_TIMEOUT": "0"}) as first:
        httpx2.post(f"{first.url}/_corral/pulls", json={"model": "acme/cut"})
        page.goto(first.url)
        expect(send(page, "One")).to_contain_text(re.compile("[a-z]{20}"))
    expect(banner := page.locator("#banner")).to_contain_text("corral serve")
    expect(page.locator(".assistant .fault")).to_be_visible()
    send(page, "Two")
    expect(box(page)).to_have_value("Two")
    visit(page, "Live")
    expect(page.locator("#figures dd")).to_have_text(["–"] * 4)
    expect(page.locator("#loaded li")).to_have_count(0)
    visit(page, "Models")
    button(page, "Load mine").click()
    expect(button(page, "Load mine")).to_be_enabled()

    hub.flowing.set()
    with serving(folder, "--port", port, "--api-key", "right", env=env):
        enter((key := page.get_by_label("API key", exact=True)), "wrong")
        key.press("Enter")
        expect(page.get_by_text("That key was refused.")).to_be_visible()
        enter(key, "right")
        key.press("Enter")
        expect(banner).to_be_empty()
        page.reload()
        expect(page.locator("#pulls")).to_contain_text("The server stopped during this pull")
        button(page, "Resume acme/cut").click()
        button(page, "Load mine").click()
        expect(button(page, "Unload mine")).to_be_visible()
        expect(button(page, "Load acme/cut")).to_be_visible()


def test_it_says_where_a_model_runs_and_why_it_is_slow(page, server, store, weights, place):
    creation.create(store, "slow", store.get(str(weights["llama"])))
    device, slowdown = "GPU 0 and CPU", "The GPU holds 1 of 2 layers."
    worker = Status("slow", 1, "wheel", 512, 1, 2**20, 2**30, 0, 0, None, 0, (), device, slowdown)
    folder = Scratch(place[0] / "home" / "run")
    try:
        status_files.publish(folder.path, worker)
        page.goto(server.url)
        expect(page.locator("#chat-notes")).to_have_text(slowdown)
        visit(page, "Models")
        expect(row(page, "slow")).to_contain_text(f"Runs on: {device}{slowdown}")
        visit(page, "Live")
        expect(page.locator("#loaded")).to_contain_text(re.compile(f"{device}.*on GPU.*{slowdown}"))
    finally:
        folder.remove()
    expect(page.locator("#loaded li", has_text="slow")).to_have_count(0)


def test_notices_are_listed_and_shown_under_their_reply(page, server, store, weights, place):
    creation.create(store, "short", store.get(str(weights["llama"])))
    config = "version = 1\n[models.short]\nctx = 512\ntruncate = true\n"
    (place[0] / "home" / "config.toml").write_text(config)
    page.goto(server.url)
    dictate(page, "Yes")
    ask(page, "a" * 300)
    expect(ask(page, "b" * 300)).to_contain_text("oldest 2 messages were left out")
    visit(page, "Live")
    body = {"model": "short", "prompt": "a", "max_tokens": 1, "<b>odd</b>": 1}
    for _ in range(2):
        httpx2.post(f"{server.url}/v1/completions", json=body, timeout=60).raise_for_status()
    expect(page.locator("#notices li").first).to_contain_text(
        re.compile(rf"<b>odd</b>.*/v1/completions.*2 times.*{time.strftime('%Y')}")
    )


def test_a_new_chat_prefers_a_model_that_has_a_template(page, server, store, weights, tmp_path):
    creation.create(store, "base", store.get(str(tiny_model(tmp_path, "llama", template=""))))
    creation.create(store, "tuned", store.get(str(weights["llama"])))
    page.goto(server.url)
    expect(picker(page)).to_have_value("tuned")


def test_in_a_cluster_it_only_chats(page, server, store, weights):
    creation.create(store, "shared", store.get(str(weights["llama"])))
    refusal = {"error": "A cluster refuses it.", "kind": "Unsupported"}
    page.route("**/_corral/status", lambda route: route.fulfill(status=400, json=refusal))
    page.goto(server.url)
    expect(picker(page)).to_have_value("shared")
    expect(page.get_by_role("alert")).to_have_count(0)
    visit(page, "Models")
    expect(row(page, "shared")).to_be_visible()
    expect(page.locator("#models-view").get_by_role("button")).to_have_count(0)


def test_it_follows_the_colour_scheme(page, server):
    page.goto(server.url)
    for scheme, is_bright in (("light", True), ("dark", False)):
        page.emulate_media(color_scheme=scheme)
        colour = page.evaluate("getComputedStyle(document.body).backgroundColor")
        assert (int(re.search(r"\d+", colour)[0]) > 128) == is_bright


def test_a_key_that_is_not_the_owners_is_offered_only_what_it_may_do(page, place, store, weights):
    folder, _, env = place
    creation.create(store, "mine", store.get(str(weights["llama"])))
    with serving(folder, "--api-key", "owner", "--api-key", "guest", env=env) as server:
        page.goto(server.url)
        page.get_by_label("API key", exact=True).press_sequentially("guest")
        page.keyboard.press("Enter")
        visit(page, "Models")
        button(page, "Load mine").click()
        expect(page.locator("#stored")).to_contain_text("loaded")
        expect(page.locator("#models-view").get_by_role("button")).to_have_count(0)
