"""Chats that last."""

import json
import re

from playwright.sync_api import expect

from corral.cli.chat.conversation import Conversation
from tests.server.console.driving import ask, box, button, chat, dictate, enter, picker, said, send

DESKTOP = {"width": 1100, "height": 700}
# As the first release stored it. Every later one must open it.
VERSION_1 = {
    "version": 1,
    "id": "1-2-3-4",
    "title": "Kept",
    "updated": 1_700_000_000_000,
    "model": "gone",
    "options": {"system": "Be brief.", "reasoning": False},
    "start": 0,
    "attachments": [],
    "messages": [
        {"role": "user", "content": "One", "images": []},
        {
            "role": "assistant",
            "content": "**Two**",
            "reasoning": "",
            "model": "gone",
            "ending": {"reason": "stopped"},
        },
    ],
}


def titles(page):
    return page.locator("#chats .title")


def test_a_reload_keeps_the_chat_its_settings_the_draft_and_a_reply_so_far(page, server, endless):
    chat(page, server, endless, system="Be brief.", temperature=0.5)
    expect(send(page, "One")).to_contain_text(re.compile("[a-z]{20}"))
    enter(box(page), "A draft")
    page.reload()
    expect(page.locator(".assistant")).to_contain_text(re.compile("[a-z].*Unfinished"))
    expect(box(page)).to_have_value("A draft")
    expect(picker(page)).to_have_value(endless)
    expect(page.locator("[name=system]")).to_have_value("Be brief.")
    sent, so_far = dictate(page, "Yes"), page.locator(".prose").inner_text()
    ask(page, "Two")
    assert said(sent[0]) == ["One", so_far, "Two"]
    assert sent[0]["options"] == {"system": "Be brief.", "temperature": 0.5}


def test_chats_are_listed_renamed_exported_and_deleted_in_every_tab(page, server):
    page.set_viewport_size(DESKTOP)
    chat(page, server, "tiny", seed=3)
    dictate(page, "Yes")
    ask(page, "First <b>chat</b>")
    enter(box(page), "Its draft")
    button(page, "New chat").click()
    expect(box(page)).to_have_value("")
    ask(page, "Second chat")
    (other := page.context.new_page()).goto(server.url)
    expect(titles(other)).to_have_text(["Second chat", "First <b>chat</b>"])

    button(page, "First <b>chat</b>").click()
    expect(box(page)).to_have_value("Its draft")
    button(page, "Rename").click()
    enter(page.get_by_label("Chat name"), "Plans")
    page.keyboard.press("Enter")
    expect(titles(other)).to_have_text(["Second chat", "Plans"])

    with page.expect_download() as download:
        button(page, "Export").click()
    assert download.value.suggested_filename == "Plans.json"
    assert json.loads(download.value.path().read_text())["model"] == "tiny"
    turns = [("user", "First <b>chat</b>"), ("assistant", "Yes")]
    messages = [{"role": role, "content": content} for role, content in turns]
    assert Conversation.load(download.value.path()) == Conversation({"seed": 3}, messages)

    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(titles(other)).to_have_text(["Second chat"])
    page.reload()
    expect(titles(page)).to_have_text(["Second chat"])


def test_two_tabs_do_not_write_to_one_chat_at_once(page, server, endless):
    chat(page, server, endless)
    expect(send(page, "One")).to_contain_text(re.compile("[a-z]{20}"))
    (other := page.context.new_page()).goto(server.url)
    expect(picker(other)).to_have_value(endless)
    send(other, "Two")
    expect(other.get_by_role("alert")).to_contain_text("Another tab is writing")
    expect(box(other)).to_have_value("Two")
    button(page, "Stop").click()
    expect(other.locator(".assistant")).to_contain_text("Stopped")
    dictate(other, "Yes")
    ask(other, "Two")
    expect(page.locator(".user p")).to_have_text(["One", "Two"])


def test_the_first_format_opens_and_a_newer_one_is_left_alone(page, server):
    chat(page, server, "tiny")
    page.evaluate(
        """async (chats) => {
            const { saveChat, loadChats } = await import("./console/storage.js");
            await Promise.all(chats.map(saveChat));
            await loadChats();
        }""",
        [VERSION_1, {"version": 2, "id": "newer"}],
    )
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("saved by a newer Corral")
    button(page, "Chats").click()
    button(page, "Kept").click()
    expect(page.locator(".prose strong")).to_have_text("Two")
    expect(picker(page)).to_contain_text("gone (not here)")
    send(page, "Three")
    expect(page.locator("#chat-notes")).to_contain_text("Choose a model")
    picker(page).select_option("tiny")
    sent = dictate(page, "Four")
    ask(page, "Three")
    assert sent[0]["options"] == VERSION_1["options"]
    assert said(sent[0]) == ["One", "**Two**", "Three"]


def test_a_browser_that_stores_nothing_still_chats_and_says_so(page, server):
    page.add_init_script("indexedDB.open = () => { throw new DOMException('', 'SecurityError'); }")
    chat(page, server, "tiny")
    dictate(page, "Yes")
    expect(ask(page, "One")).to_contain_text("Yes")
    expect(page.get_by_role("alert")).to_contain_text("not keeping your chats")
