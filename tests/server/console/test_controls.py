"""The keyboard, double clicks, and what the browser draws."""

from playwright.sync_api import expect

from tests.server.console.driving import ask, box, button, chat, dictate
from tests.server.console.test_history import DESKTOP, titles


def test_the_focus_moves_to_the_next_useful_control(page, server):
    chat(page, server, "tiny")
    dictate(page, "Yes")
    ask(page, "One")
    button(page, "Regenerate").press("Enter")
    expect(box(page)).to_be_focused()

    button(page, "Chats").press("Enter")
    expect(button(page, "New chat")).to_be_focused()
    page.keyboard.press("Escape")
    expect(button(page, "Chats")).to_be_focused()

    page.set_viewport_size(DESKTOP)
    button(page, "New chat").press("Enter")
    ask(page, "Two")
    button(page, "Rename").press("Enter")
    page.keyboard.type("Plans for May\n")
    expect(button(page, "Plans for May")).to_be_focused()
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").press("Enter")
    expect(button(page, "One")).to_be_focused()


def test_a_double_click_acts_once(page, server):
    page.set_viewport_size(DESKTOP)
    chat(page, server, "tiny")
    dictate(page, "Yes")
    for question in ("One", "Two", "Three"):
        button(page, "New chat").click()
        ask(page, question)
    # Its row moves up as the open chat's buttons go, and its own come under the pointer.
    titles(page).nth(1).dblclick(position={"x": 30, "y": 20})
    expect(page.locator(".user p")).to_have_text(["Two"])
    expect(page.get_by_label("Chat name")).to_have_count(0)


def test_formulas_are_drawn_and_arabic_runs_from_the_right(page, server):
    chat(page, server, "tiny")
    dictate(page, "- مرحبا بالعالم\n\nSo $$\\frac{a}{b}" + "+x" * 60 + "$$ and $\\text{<b>}$")
    reply = ask(page, "مرحبا")
    for element in (reply.locator("ul"), reply.locator("li p"), page.locator(".user p")):
        expect(element).to_have_css("direction", "rtl")
    top, bottom = (each.bounding_box() for each in reply.locator("mfrac > *").all())
    assert top["y"] + top["height"] <= bottom["y"]
    expect(reply.locator("mtext")).to_have_text("<b>")
