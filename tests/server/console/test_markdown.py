import html

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.server.console.highlighting import highlight
from corral.server.console.markdown import GrowingText, render

CODE = "x = a**2 + b**2\n\n\t# *not* <b>a</b> `list`:\n- _y_  "


def spelled(tree):
    """As HTML, which is easier to read."""
    if isinstance(tree, str):
        return html.escape(tree, quote=False)
    tag, attributes, *children = tree
    opening = " ".join([tag, *(f"{name}={value}" for name, value in attributes.items())])
    return f"<{opening}>{''.join(map(spelled, children))}</{tag}>"


def shown(text):
    return "".join(map(spelled, render(text)))


def text_of(trees):
    return "".join(tree if isinstance(tree, str) else text_of(tree[2:]) for tree in trees)


def found(tag, trees):
    for tree in trees:
        if not isinstance(tree, str):
            yield from [tree] if tree[0] == tag else found(tag, tree[2:])


def test_a_table():
    assert shown("Sizes:\n| a | b |\n|:-:|--:|\n| `x\\|y` | **2** |\n| 3 |") == (
        "<p>Sizes:</p><table>"
        "<thead><tr><th align=center>a</th><th align=right>b</th></tr></thead><tbody>"
        "<tr><td align=center><code>x|y</code></td><td align=right><strong>2</strong></td></tr>"
        "<tr><td align=center>3</td><td align=right></td></tr></tbody></table>"
    )


@pytest.mark.parametrize("margin", ["", "> "])
@pytest.mark.parametrize("row", ["| or | `a || b` |", "or | `a || b`"])
def test_a_row_with_too_many_cells_loses_none(margin, row):
    trees = render("\n".join(margin + line for line in ("| x | y |", "|-|-|", row)))
    assert [text_of([cell]) for cell in found("td", trees)] == ["or", "a || b"]


def test_nested_lists():
    assert shown("3. a\n   - b\n     * c\n\n       d\n   - e\n4. f") == (
        "<ol start=3><li><p>a</p><ul><li><p>b</p><ul><li><p>c</p><p>d</p></li></ul></li>"
        "<li><p>e</p></li></ul></li><li><p>f</p></li></ol>"
    )


def test_two_spaces_nest_under_a_number():
    assert shown("1. a\n  - b\n  - c\n2. d\n  ```\n  e\n  ```\nf") == (
        "<ol><li><p>a</p><ul><li><p>b</p></li><li><p>c</p></li></ul></li></ol>"
        "<ol start=2><li><p>d</p><pre language=>e</pre></li></ol><p>f</p>"
    )


def indented(margin, text):
    return "\n".join(margin + line for line in text.split("\n"))


FENCES = {
    "backticks": (f"```python\n{CODE}\n```", "python", CODE),
    "tildes": (f"~~~python\n{CODE}\n~~~", "python", CODE),
    "no language": (f"```\n{CODE}\n```", "", CODE),
    "an unknown language": (f"```nonesuch\n{CODE}\n```", "nonesuch", CODE),
    "more than a language": (f"``` Python title=a.py\n{CODE}\n```", "Python", CODE),
    "unclosed": (f"```python\n{CODE}", "python", CODE),
    "empty": ("```\n```", "", ""),
    "blank lines at its ends": ("```c\n\n\nint a;\n\n```", "c", "\n\nint a;\n"),
    "longer, around another": ("````md\n```c\na\n```\n````", "md", "```c\na\n```"),
    "tildes around backticks": ("~~~\n```\na\n```\n~~~", "", "```\na\n```"),
    "with a longer end": ("```\na\n`````\nb", "", "a"),
    "straight after a line": ("Run:\n```sh\nls *.a *.b\n```", "sh", "ls *.a *.b"),
    "in a list": ("1. Run:\n" + indented("   ", f"```py\n{CODE}\n```"), "py", CODE),
    "in a nested list": ("- a\n  - b\n" + indented("    ", f"~~~\n{CODE}\n~~~"), "", CODE),
    "in a quote": (indented("> ", f"```py\n{CODE}\n```"), "py", CODE),
    "indented": (indented("  ", "```\na\n  b\n```"), "", "a\n  b"),
    "by indentation alone": (indented("    ", CODE), "", CODE),
    "an unclosed formula": ("$$\na\n\nb", "latex", "$$\na"),
    "with CRLF": ("```py\r\na\r\nb\r\n```\r\n", "py", "a\nb"),
}


@pytest.mark.parametrize(("text", "language", "code"), FENCES.values(), ids=FENCES)
def test_every_kind_of_fence(text, language, code):
    (block,) = found("pre", render(text))
    assert (block[1]["language"], text_of([block])) == (language, code)


def test_code_is_highlighted():
    assert shown("```python\ndef f(): return 'a' # b\n```") == (
        "<pre language=python><span class=keyword>def</span> <span class=name>f</span>(): "
        "<span class=keyword>return</span> <span class=string>'a'</span> "
        "<span class=comment># b</span></pre>"
    )


@settings(max_examples=150)
@given(
    st.text("ab1 \t\n\"'`#$<>/*{}\\=:-é\ufeff", max_size=40),
    st.sampled_from(["python", "console", "html", "yaml", "make", "markdown", "pycon", "raw"]),
)
def test_highlighting_never_changes_code(code, language):
    assert text_of(highlight(code, language)) == code


@pytest.mark.parametrize(
    "text",
    [
        "a**2 + b**2",
        "(a+b)**2 - x[0]**2, 2*3*4",
        "f(*args, **kwargs) in __init__.py of snake_case_name",
        r"\(\nonesuch a_1 * b_1 * c\), and $$x^*y^*{$$",
        "__name__ is __main__, self.__hidden__, __custom__(), x**y**z and main.py at example.org",
        "$$" + "{" * 999 + "x" + "}" * 999 + "$$",
        "$$" + "x^" * 500 + "x$$ $$" + r"\not" * 490 + "x$$",
        r"C:\Users\me\.config, \\host\share and \d+\.\d+",
        '<img src="x" onerror="alert(1)"><b>bold</b>',
        "[a](javascript:alert(1)) [b](/api/tags) ![c](data:image/png;base64,AA) [d](//host/e)",
        "[1]: example.org/source",
        "one line\nand the next",
        "*long* " * 40_000,
        ">" * 300 + " deep",
        "*" * 600 + "deep" + "*" * 600,
    ],
    ids=lambda text: text[:20],
)
def test_what_stays_as_it_was_written(text):
    (block,) = orjson.loads(orjson.dumps(render(text)))
    assert (block[0], "".join(block[2:])) == ("p", text)


def test_inline_marks():
    assert shown("**N**ew *a* _b_ ~~c~~ `**d**` 这是**重点**啊 ![e](https://example.org/e)") == (
        "<p><strong>N</strong>ew <em>a</em> <em>b</em> <s>c</s> <code>**d**</code> "
        "这是<strong>重点</strong>啊 <a href=https://example.org/e>e</a></p>"
    )


def test_bold_in_both_spellings_and_bare_links():
    assert shown("__Bold__, __two words__, Un**believ**able (https://example.org/a_b_c).") == (
        "<p><strong>Bold</strong>, <strong>two words</strong>, Un<strong>believ</strong>able "
        "(<a href=https://example.org/a_b_c>https://example.org/a_b_c</a>).</p>"
    )


@pytest.mark.parametrize(
    ("text", "display", "symbols"),
    [
        (r"So $x^*y^*$.", None, "x∗y∗"),
        (r"So \(\frac{a_1}{2} < 50% b\).", None, "a12<50%b"),
        ("So:\n$$\na\n=\n- b\n$$\nDone", "block", "a=−b"),
        ("- So:\n  \\[\n  + b\n  \\]\n- c", "block", "+b"),
    ],
)
def test_formulas(text, display, symbols):
    (math,) = found("math", render(text))
    assert (math[1].get("display"), text_of([math])) == (display, symbols)


@pytest.mark.parametrize("bracket", ["(", "[", r"\{"])
def test_a_formula_with_many_open_brackets(bracket):
    (math,) = found("math", render(f"$${bracket * 200}x$$"))
    assert text_of([math]) == bracket[-1] * 200 + "x"


@pytest.mark.parametrize("definition", [r"\newcommand{\a}{xx}", r"\def\a{xx}", r"\let\a\pi"])
def test_a_formula_that_defines_a_macro_stays_source(definition):
    assert definition in text_of(render(rf"$${definition}\a\a$$"))


def test_a_formulas_lines_stay_apart():
    assert len(list(found("mtr", render(r"$$a = 1 \\ b = 2$$")))) == 2


def test_prices_are_no_formula_and_escapes_still_work():
    assert shown(r"$5 or **$6**/**$7**, `$a` `b$` \*c\* 1\.") == (
        "<p>$5 or <strong>$6</strong>/<strong>$7</strong>, "
        "<code>$a</code> <code>b$</code> *c* 1.</p>"
    )


PIECES = ["a", "1", ". ", "- ", "> ", "# ", "  ", "    ", "```", "**", "|", "a|b\n", "-|-\n", "="]
PIECES += ["1. a\n", "$$", "\\", "-", "\r", *"\n" * 6]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=30), st.integers(1, 5))
def test_a_text_that_arrives_in_pieces_renders_as_the_whole(pieces, size):
    text, growing, blocks = "".join(pieces), GrowingText(), []
    for at in range(0, len(text), size):
        kept, more = growing.add(text[at : at + size])
        blocks[kept:] = more
        assert blocks == render(text[: at + size])


def test_earlier_blocks_are_not_sent_again():
    growing = GrowingText()
    growing.add("A paragraph.\n\n" * 100)
    kept, blocks = growing.add("More")
    assert (kept, len(blocks)) == (98, 3)
