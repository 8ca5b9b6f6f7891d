"""Whatever the user types or chooses stays, whichever chat or tab is open meanwhile."""

import re

import pytest
from playwright.sync_api import expect

from corral.cli.chat.conversation import Conversation
from tests.library.test_vision import circle
from tests.server.console.driving import (
    ask,
    box,
    button,
    chat,
    dictate,
    enter,
    hold,
    picker,
    send,
    steer,
)
from tests.server.console.test_history import DESKTOP, titles
from tests.support import pdfs
from tests.support.helpers import SMOL, wait_until

REFUSAL = {"status": 400, "json": {"error": "It broke."}}


@pytest.fixture
def page(page):
    page.set_viewport_size(DESKTOP)
    return page


def begun(page, server, *questions, model="tiny"):
    chat(page, server, model)
    sent = dictate(page, "Yes")
    for question in questions:
        ask(page, question)
    return sent


def editors(page):
    return page.get_by_label("Edited message")


def refuse(page, held):
    wait_until(lambda: page.wait_for_timeout(20) or held).pop().fulfill(**REFUSAL)


def test_a_new_chat_waits_as_it_was_left(page, server):
    begun(page, server, "Old")
    button(page, "New chat").click()
    picker(page).select_option(SMOL)
    button(page, "Settings").click()
    enter(system := page.locator("[name=system]"), "Be brief.")
    button(page, "Old").click()
    expect(system).to_have_value("")
    button(page, "New chat").click()
    expect(system).to_have_value("Be brief.")
    expect(picker(page)).to_have_value(SMOL)


def test_a_failure_waits_in_its_own_chat(page, server):
    begun(page, server, "Old")
    held = hold(page, "**/_corral/chat")
    button(page, "Edit").click()
    page.keyboard.type(" and edited")
    page.keyboard.press("Enter")
    button(page, "New chat").click()
    refuse(page, held)
    send(page, "First")
    button(page, "Old").click()
    refuse(page, held)
    expect(editors(page)).to_have_value("Old and edited")
    expect(page.get_by_role("alert")).to_have_text("It broke.")
    expect(page.locator("#chats li").first).to_have_text("FirstNot sent")
    button(page, "First").click()
    expect(box(page)).to_have_value("First")
    expect(page.get_by_role("alert")).to_have_text("It broke.")


def test_new_chats_in_two_tabs_are_two(page, server):
    begun(page, server)
    enter(box(page), "Mine")
    begun(other := page.context.new_page(), server, "Theirs")
    expect(box(page)).to_have_value("Mine")
    ask(page, "Mine")
    expect(page.locator(".user p")).to_have_text(["Mine"])
    expect(titles(other)).to_have_text(["Mine", "Theirs"])


def test_a_change_holds_while_another_tab_streams(page, server, endless):
    chat(page, server, endless)
    expect(send(page, "One")).to_contain_text(re.compile("[a-z]{20}"))
    (other := page.context.new_page()).set_viewport_size(DESKTOP)
    other.goto(server.url)
    button(other, "Rename").click()
    other.keyboard.type("Plans\n")
    picker(other).select_option("tiny")
    expect(picker(page)).to_have_value("tiny")
    button(page, "Stop").click()
    expect(other.locator(".assistant")).to_contain_text("Stopped")
    other.reload()
    expect(titles(other)).to_have_text(["Plans"])
    expect(picker(other)).to_have_value("tiny")

    picker(page).select_option(endless)
    expect(send(page, "Two")).to_contain_text(re.compile("[a-z]{20}"))
    other.once("dialog", lambda dialog: dialog.accept())
    button(other, "Delete").click()
    expect(titles(page)).to_have_count(0)
    page.reload()
    expect(page.locator("#chats")).to_contain_text("Your chats will be listed here")


def test_open_edits_outlast_each_other_the_title_and_a_reload(page, server):
    begun(page, server, "One", "Two")
    for _ in range(2):
        button(page, "Edit").first.click()
        page.keyboard.type("!")
    button(page, "One").click()
    page.reload()
    expect(editors(page).first).to_have_value("One!")
    expect(editors(page).last).to_have_value("Two!")
    editors(page).last.press("Escape")
    expect(editors(page)).to_have_count(1)
    editors(page).press("Enter")
    expect(page.locator(".user p")).to_have_text(["One!"])


def test_a_message_waits_for_its_photo(page, server):
    sent = begun(page, server, model="seer")
    page.evaluate(
        """() => {
            const decode = createImageBitmap;
            const held = new Promise((resolve) => (window.release = resolve));
            window.createImageBitmap = (file) => held.then(() => decode(file));
        }"""
    )
    photo = {"name": "a.png", "mimeType": "image/png", "buffer": circle("red")}
    page.locator("#files").set_input_files(photo)
    reply = send(page, "What?")
    expect(page.locator("#chat-notes")).to_contain_text("Reading the file")
    page.evaluate("release()")
    expect(reply).to_contain_text("Yes")
    assert len(sent[0]["messages"][0]["images"]) == 1


def test_a_pdf_is_attached_answered_from_and_exported(page, server):
    chat(page, server, SMOL)
    expect(page.locator("#messages")).to_contain_text("This model cannot see images")
    steer(page, temperature=0, max_tokens=20)
    content = pdfs.pdf("The meeting is in Lisbon.")
    for name, buffer in (("bad.pdf", content[:400]), ("plan.pdf", content)):
        with page.expect_file_chooser() as chooser:
            button(page, "Attach").click()
        chooser.value.set_files({"name": name, "mimeType": "application/pdf", "buffer": buffer})
    send(page, "Where is the meeting?")
    expect(page.get_by_role("alert")).to_contain_text("bad.pdf: it is damaged")
    button(page, "Remove bad.pdf").click()
    box(page).press("Enter")
    expect(page.locator(".assistant")).to_contain_text(re.compile("Lisbon.*tokens"))
    page.reload()
    expect(page.locator(".user .file")).to_have_text("plan.pdf")
    with page.expect_download() as download:
        button(page, "Export").click()
    first = Conversation.load(download.value.path()).messages[0]
    assert first["content"][0]["file"]["filename"] == "plan.pdf"
