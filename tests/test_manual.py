"""The manual's examples work, its links lead somewhere, and its command reference is current.

`make records` rewrites that reference.
"""

import json
import re
import shlex
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import typer

from corral import cli
from tests.support.helpers import SMOL, serving

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
REFERENCE = ROOT / "docs" / "commands.md"
COMMAND = typer.main.get_command(cli.app)


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def commands(command=COMMAND, name="corral"):
    yield name, command
    for word, inner in getattr(command, "commands", {}).items():
        if not inner.hidden:
            yield from commands(inner, f"{name} {word}")


def help_rows(command, context):
    """Each argument's and flag's line of `--help`, in Markdown."""
    for parameter in command.params:
        if record := parameter.get_help_record(context):
            form, meaning = record
            is_argument = parameter.param_type_name == "argument"
            form = re.sub(
                r"<list\[(\w+)\]>|<(\w+) range>", lambda m: f"<{m[1] or m[2]}>".lower(), form
            )
            # The usage line shows what is required.
            meaning = " ".join(meaning.replace("[required]", "").split())
            form = re.sub(r" <(str|path)>$", "", form) if is_argument else form
            yield f"- `{form}` {meaning}".strip()


def reference():
    sections = []
    for name, command in commands():
        context = typer.Context(command, info_name=name)
        sections.append((name, command, context, list(help_rows(command, context))))
    counts = Counter(row for *_, rows in sections for row in rows)
    shared = [row for row, count in counts.items() if count > 2]
    parts = [
        "# Commands\n\n```sh\ncorral --help\ncorral run --help\n```",
        "This page is generated from `--help`, by `make records`. Many commands share these:",
        "\n".join(shared),
    ]
    for name, command, context, rows in sections:
        usage = [piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
        usage += [f"[{row.split('`')[1]}]" for row in rows if row in shared and "`--" in row]
        own = "\n".join(row for row in rows if row not in shared)
        parts += [f"## `{' '.join([name, *usage])}`", command.help, own]
    return "\n\n".join(filter(None, parts)) + "\n"


def test_the_command_reference_is_current():
    assert REFERENCE.read_text() == reference(), "Run: make records"


@pytest.fixture(scope="module")
def url(home, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("manual"), "--model", SMOL) as server:
        yield server.url


@pages_with("python")
def test_python_blocks_run(url, page):
    subprocess.run([sys.executable, "-c", "\n".join(blocks(page, "python"))], check=True, cwd=ROOT)


def shortened(value, shown):
    """`value`, with only the fields that the manual shows."""
    if isinstance(value, dict) and isinstance(shown, dict):
        return {key: shortened(value.get(key), part) for key, part in shown.items()}
    if isinstance(value, list) and isinstance(shown, list):
        return [shortened(*pair) for pair in zip(value, shown, strict=True)]
    return value


@pages_with("console")
def test_console_blocks_print_what_they_show(url, page, tmp_path):
    for exchange in re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        line, shown = re.split(r"\n(?! )", exchange.strip(), maxsplit=1)
        script = f'corral() {{ {shlex.quote(sys.executable)} -m corral "$@"; }}; {line}'
        script = script.replace("http://127.0.0.1:11434", url)
        printed = subprocess.check_output(
            ["bash", "-c", script], stdin=subprocess.DEVNULL, text=True, cwd=tmp_path
        ).strip()
        if shown.startswith("{") and "…" not in shown:
            assert shortened(json.loads(printed), json.loads(shown)) == json.loads(shown), line
        else:
            assert re.fullmatch(".*".join(map(re.escape, shown.split("…"))), printed, re.S), printed


@pages_with("sh")
def test_commands_that_cannot_run_here_have_real_flags(page):
    known = dict(commands())
    for line in re.findall(r"^(?:\w+=\S+ )?(corral .*)", "".join(blocks(page, "sh")), re.M):
        words = shlex.split(line.partition(" -- ")[0], comments=True)
        name = max((n for n in known if n.split() == words[: len(n.split())]), key=len)
        assert name != "corral" or words[1].startswith("-"), line
        name = f"corral {words[2]}" if words[1] == "-v" else name
        flags = {flag for each in (name, "corral") for p in known[each].params for flag in p.opts}
        assert {word for word in words if word.startswith("-")} <= flags | {"--help"}, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


if __name__ == "__main__":
    REFERENCE.write_text(reference())
