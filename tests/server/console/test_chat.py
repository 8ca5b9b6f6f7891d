"""One conversation: what is shown is what the model gets."""

import base64
import re

import pytest
from playwright.sync_api import expect

from tests.library.test_vision import circle
from tests.server.console.driving import (
    ask,
    box,
    button,
    chat,
    copied,
    dictate,
    enter,
    hold,
    picker,
    ramble,
    said,
    send,
    steer,
    visit,
)
from tests.support.helpers import SMOL

MARKUP = '<img src="x" onerror="alert(1)"><b>bold</b>'
CODE = f"def f(a, b):\n\treturn a**2 + b**2  # {MARKUP} and a line too wide for a phone"
REPLY = f"""## Title
{MARKUP} **strong** [link](https://example.org/a) ![image](https://example.org/b.png)

| Name | {"Wide" * 20} |
|---|--:|
| a | 1 |

1. outer
   - inner

~~~python
{CODE}
~~~
"""
AT_END = "log => log.scrollHeight - log.scrollTop - log.clientHeight < 8 && log.scrollTop > 0"


def drop(page, content, name="a.png"):
    script = """([name, content]) => {
        const data = new DataTransfer();
        const bytes = Uint8Array.from(atob(content), (letter) => letter.charCodeAt());
        data.items.add(new File([bytes], name, { type: "image/png" }));
        return data;
    }"""
    files = {
        "dataTransfer": page.evaluate_handle(script, [name, base64.b64encode(content).decode()])
    }
    page.dispatch_event("#log", "dragover", files)
    expect(page.get_by_text("Drop files")).to_be_visible()
    page.dispatch_event("#log", "drop", files)


def wait_for_more(page, characters=300):
    length = "document.querySelector('#log').textContent.length"
    goal = page.evaluate(length) + characters
    page.wait_for_function(f"() => {length} > {goal}")


def test_a_chat_streams_and_goes_on_from_its_cache(page, server):
    chat(page, server, SMOL, temperature=0, max_tokens=7)
    # No other test may have left this conversation in the cache.
    question = "Which city is the capital of France?"
    expect(ask(page, question)).to_contain_text(re.compile(r"Paris.*tokens/s"))
    expect(ask(page, "And of Italy?")).to_contain_text(re.compile(r"4\d of \d+ prompt tokens"))


def test_markdown_is_drawn_and_copied_and_markup_stays_text(page, server):
    chat(page, server, "tiny")
    dictate(page, REPLY)
    reply = ask(page, MARKUP)
    streamed = reply.locator(".prose").inner_html()
    page.reload()
    expect(reply.locator("td.right")).to_have_text("1")
    assert reply.locator(".prose").inner_html() == streamed
    expect(reply.locator("ol ul li")).to_have_text("inner")
    expect(reply.locator(".code-keyword")).to_have_text(["def", "return"])
    expect(reply.get_by_role("link")).to_have_text(["link", "image"])
    expect(reply.locator("p").first).to_contain_text(MARKUP)
    expect(page.locator("#log img, #log b")).to_have_count(0)
    assert copied(page, button(page, "Copy code")) == CODE
    assert copied(page, button(page, "Copy reply")) == REPLY
    # As on a page that is served without TLS to another machine.
    page.evaluate("""() => {
        window.clipboard = navigator.clipboard;
        Object.defineProperty(navigator, "clipboard", { value: undefined });
    }""")
    button(page, "Copy message").click()
    assert page.evaluate("clipboard.readText()") == MARKUP


@pytest.mark.parametrize(
    ("start", "place"),
    [("Keep this ", ".prose p"), ("```python\nKeep this = 1\n# ", "pre code")],
    ids=["prose", "code"],
)
def test_a_selection_lasts_while_its_block_grows(page, server, endless, start, place):
    chat(page, server, endless)
    ramble(page, start)
    block = send(page, "a").locator(place)
    expect(block).to_contain_text("Keep this ")
    block.evaluate(
        "({ firstChild }) => getSelection().setBaseAndExtent(firstChild, 0, firstChild, 9)"
    )
    wait_for_more(page)
    assert page.evaluate("String(getSelection())") == "Keep this"


def test_a_selected_block_that_changes_shape_waits_for_the_selection(page, server):
    chat(page, server, "tiny")
    result = page.evaluate("""async () => {
        const { h, patch } = await import("./console/dom.js");
        const root = document.body.appendChild(document.createElement("div"));
        const draw = (...text) => patch(root, h("p", { steady: true }, text), h("p", null, text));
        draw("a **bold");
        getSelection().selectAllChildren(root.firstChild);
        draw("a ", h("strong", null, "bold"));
        const during = [root.firstChild.textContent, root.lastChild.textContent];
        getSelection().removeAllRanges();
        draw("a ", h("strong", null, "bold"));
        return [...during, root.firstChild.textContent];
    }""")
    assert result == ["a **bold", "a bold", "a bold"]


def test_a_double_click_sends_once_and_an_early_stop_gives_the_message_back(page, server):
    chat(page, server, "tiny")
    sent = dictate(page, "Hello")
    enter(box(page), "One")
    button(page, "Send").dblclick()
    expect(page.locator(".assistant")).to_contain_text("tokens")
    assert [said(request) for request in sent] == [["One"]]

    hold(page, "**/_corral/chat")
    send(page, "Two")
    enter(box(page), "Three")
    button(page, "Stop").dblclick()
    expect(box(page)).to_have_value("Two\n\nThree")
    expect(page.locator(".user p")).to_have_text(["One"])
    box(page).press("Enter")
    expect(box(page)).to_have_value("")
    page.reload()
    expect(box(page)).to_have_value("Two\n\nThree")
    expect(page.locator(".user p")).to_have_text(["One"])


def test_on_a_touch_screen_enter_breaks_a_line(page, server):
    touch = page.context.new_cdp_session(page)
    touch.send("Emulation.setTouchEmulationEnabled", {"enabled": True})
    chat(page, server, "tiny")
    send(page, "One")
    expect(box(page)).to_have_value("One\n")


def test_a_full_context_leaves_out_the_oldest_messages_and_says_so(page, server):
    chat(page, server, "tiny")
    sent = dictate(page, "Yes")
    send(page, "x" * 100_000)
    expect(alert := page.get_by_role("alert")).to_contain_text("too long")
    expect(box(page)).to_have_value(re.compile("^xxx"))
    limit = int(re.search(r"the limit is (\d+)", alert.inner_text())[1])
    first, second = "a" * (limit * 6 // 10), "b" * (limit * 6 // 10)
    for text in (first, second, "More"):
        expect(ask(page, text)).to_contain_text("Yes")
    assert said(sent[-1]) == [second, "Yes", "More"]
    expect(page.locator(".cut + .user")).to_contain_text("bbb")
    expect(alert).to_have_count(0)

    button(page, "Edit").nth(1).click()
    enter(page.get_by_label("Edited message"), "Short")
    page.keyboard.press("Enter")
    expect(page.locator(".assistant")).to_have_text([re.compile("tokens")] * 2)
    assert said(sent[-1]) == [first, "Yes", "Short"]
    expect(page.locator(".cut")).to_have_count(0)


def test_images_are_dropped_removed_and_left_out_for_a_text_model(page, server):
    chat(page, server, "seer", temperature=0, max_tokens=8)
    drop(page, b"Hello", "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("notes.png is no image")
    with page.expect_file_chooser() as chooser:
        button(page, "Attach").click()
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": circle("blue")})
    expect(removers := button(page, "Remove image")).to_have_text(["×"])
    drop(page, circle("red"))
    expect(removers).to_have_count(2)
    removers.first.click()
    sent = steer(page)
    expect(ask(page, "What colour is the circle?")).to_contain_text("red", ignore_case=True)
    assert len(sent[0]["messages"][0]["images"]) == 1
    expect(removers).to_have_count(0)

    picker(page).select_option("tiny")
    expect(page.locator(".user")).to_contain_text("This model cannot see images")
    expect(ask(page, "Go on")).to_contain_text("8 tokens")
    drop(page, circle("red"))
    expect(page.get_by_role("alert")).to_contain_text("tiny cannot see images")


@pytest.mark.parametrize("size", [(320, 480), (568, 320)], ids=["upright", "sideways"])
def test_a_long_reply_is_followed_under_the_settings_until_escape(page, server, endless, size):
    page.set_viewport_size({"width": size[0], "height": size[1]})
    chat(page, server, endless)
    ramble(page, "A long reply.\n\n" * 12)
    enter(box(page), "a")
    button(page, "Send").click()
    wait_for_more(page)
    button(page, "Settings").click()
    wait_for_more(page)
    log = page.get_by_role("log")
    assert log.evaluate(AT_END)
    assert log.bounding_box()["height"] >= 90
    expect(button(page, "Stop")).to_be_in_viewport(ratio=1)
    log.evaluate("log => log.scrollTop = 0")
    wait_for_more(page)
    assert log.evaluate("log => log.scrollTop") == 0
    page.keyboard.press("Escape")
    expect(page.locator(".assistant")).to_contain_text("Stopped")


def test_the_live_view_sees_a_reply_run_and_stop(page, server, endless):
    chat(page, server, endless)
    expect(send(page, "a")).to_contain_text(re.compile("[a-z]{20}"))
    visit(page, "Live")
    expect(page.locator("#loaded li", has_text=endless)).to_contain_text(
        re.compile(r"1 of \d+ slots")
    )
    expect(page.locator("#rate")).not_to_have_text("0")
    visit(page, "Chat")
    button(page, "Stop").click()
    expect(page.locator(".assistant")).to_contain_text("Stopped")
    visit(page, "Live")
    expect(page.locator("#slots")).to_have_text(re.compile("^0 of"))


def test_a_long_message_shows_how_far_it_has_been_read(page, server, endless):
    chat(page, server, endless)
    expect(send(page, "a" * 100_000)).to_contain_text(re.compile(r"Reading the chat… [1-9]\d?%"))
    page.keyboard.press("Escape")
    expect(box(page)).to_have_value("a" * 100_000)


def test_edit_and_regenerate_replace_nothing_until_the_model_answers(page, server):
    chat(page, server, "tiny")
    dictate(page, "First")
    ask(page, "One")
    ask(page, "Two")
    sent = dictate(page, "Second")
    button(page, "Regenerate").click()
    expect(replies := page.locator(".prose")).to_have_text(["First", "Second"])
    assert said(sent[0]) == ["One", "First", "Two"]

    steer(page, temperature=-1)
    expect(button(page, "Regenerate")).to_be_visible()
    button(page, "Edit").first.click()
    enter(page.get_by_label("Edited message"), "Uno")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("temperature")
    expect(replies).to_have_text(["First", "Second"])
    sent = dictate(page, "Third")
    button(page, "Send again").click()
    expect(replies).to_have_text(["Third"])
    assert said(sent[0]) == ["Uno"]


def test_reasoning_is_shown_apart_and_folds_when_the_answer_begins(page, server):
    chat(page, server, "thinker")
    steer(page, reasoning=4, choices=["Answer"], temperature=0)
    reply = ask(page, "Hello")
    expect(reply.locator(".prose")).to_have_text("Answer")
    expect(thoughts := reply.locator("details p")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(thoughts).to_be_visible()


def test_a_setting_that_cannot_apply_is_named_and_blocks_no_message(page, server):
    chat(page, server, "tiny")
    button(page, "Settings").click()
    page.locator("[name=reasoning]").select_option("on")
    page.get_by_label("Temperature").press_sequentially("1e")
    expect(page.locator("#chat-notes p")).to_contain_text(
        ["not reason", "Temperature is no number"]
    )
    sent = dictate(page, "Yes")
    expect(ask(page, "Hello")).to_contain_text("Yes")
    assert sent[0]["options"] == {}
