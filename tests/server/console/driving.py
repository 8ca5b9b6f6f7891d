"""What a user does in the console."""

import json

from playwright.sync_api import expect

from tests.support.tiny import layout_of, write_model


def endless_model(folder):
    """A tiny model fills a usual context in seconds, which a slow browser might take for a step."""
    layout = layout_of("llama", layers=1)
    layout.keys["context_length"] = 2**17
    return write_model(folder / "endless.gguf", layout)


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_label("Message", exact=True)


def picker(page):
    return page.get_by_label("Model", exact=True)


def enter(field, text):
    """In place of what it holds, key by key. A long text is pasted."""
    field.click()
    field.press("ControlOrMeta+a")
    field.press("Delete")
    if len(text) > 100 or "\n" in text:
        field.page.keyboard.insert_text(text)
    else:
        field.press_sequentially(text)


def visit(page, view):
    page.get_by_role("navigation").get_by_role("link", name=view).click()


def chat(page, server, model, **settings):
    page.goto(server.url)
    picker(page).select_option(model)
    if settings:
        button(page, "Settings").click()
        for name, value in settings.items():
            enter(page.locator(f"[name={name}]"), str(value))
        button(page, "Settings").click()


def send(page, text):
    """The reply, which may still be running."""
    count = page.locator(".assistant").count()
    enter(box(page), text)
    box(page).press("Enter")
    return page.locator(".assistant").nth(count)


def ask(page, text):
    """The reply, once it has ended."""
    expect(reply := send(page, text)).to_have_attribute("aria-busy", "false")
    return reply


def steer(page, **options):
    """Adds to the options of each request, and returns the list of those that are sent."""
    sent = []

    def forward(route):
        sent.append(body := route.request.post_data_json)
        route.continue_(post_data=body | {"options": body["options"] | options})

    page.unroute("**/_corral/chat")
    page.route("**/_corral/chat", forward)
    return sent


def dictate(page, text):
    return steer(page, choices=[text])


def ramble(page, start):
    """After `start`, the tiny model writes words until it is stopped."""
    return steer(page, grammar=f'root ::= {json.dumps(start)} ([a-z]{{5}} " ")* "!"')


def hold(page, pattern):
    """Keeps requests from the server, and returns the list of them."""
    held = []
    page.route(pattern, lambda route: held.append(route))
    return held


def said(request):
    return [message["content"] for message in request["messages"]]


def copied(page, control):
    control.click()
    expect(control).to_have_attribute("data-copied", "")
    return page.evaluate("navigator.clipboard.readText()")
