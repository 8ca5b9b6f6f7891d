import json

import pytest

import corral
from corral.cli.inputs import Record, records
from tests.support.helpers import DATA, FRANCE, MARCO, MINILM, SMOL, corral_cli

GREEDY = ("--temperature", 0, "--max-tokens", 60)


def test_run_under_a_schema_file(home, tmp_path):
    schema = {"properties": {"city": {"enum": ["Paris"]}}, "required": ["city"], "type": "object"}
    (tmp_path / "city.json").write_bytes(json.dumps(schema).encode("utf-16"))
    done = corral_cli("run", SMOL, FRANCE, "--schema", tmp_path / "city.json", "-n", 2, *GREEDY)
    assert [json.loads(line) for line in done.stdout.splitlines()] == [{"city": "Paris"}] * 2


def test_run_prints_calls_and_keeps_reasoning_off_standard_output(home):
    tools = ("--tools", '{"name": "now"}', "--tool-choice", "now")
    thinking = ("--template", DATA / "thinking.jinja", "--reasoning", 4)
    done = corral_cli("run", SMOL, "Time?", *tools, *thinking, *GREEDY)
    assert json.loads(done.stdout) == {"name": "now", "arguments": {}}
    assert done.stderr.strip()


def test_run_raw_with_logprobs(home):
    options = ("--raw", "--logprobs", 2, "--max-tokens", 1, "--temperature", 0)
    (token,) = json.loads(corral_cli("run", SMOL, "The United States of", *options).stdout)[
        "tokens"
    ]
    assert (token["text"], len(token["alternatives"])) == (" America", 2)


def test_tokenize(smol):
    assert corral_cli("tokenize", SMOL, stdin="hi there").stdout.split() == [
        *map(str, smol.tokenize("hi there"))
    ]


def test_embed_prints_what_came_before_a_long_line_and_names_it(home):
    lines = [{"id": "a", "text": "hello"}, {"text": "word " * 600}]
    source = "\n\n".join(map(json.dumps, lines))
    done = corral_cli("embed", MINILM, "--dimensions", 8, stdin=source)
    first = json.loads(done.stdout)
    assert (first["line"], first["id"], len(first["embedding"])) == (1, "a", 8)
    assert done.returncode == 1
    assert "Line 3 has 602 tokens" in done.stderr
    assert len(corral_cli("embed", MINILM, "--truncate", stdin=source).stdout.splitlines()) == 2


def test_rerank(home):
    documents = "Bread needs yeast.\nParis is the capital of France.\n"
    ranked = json.loads(corral_cli("rerank", MARCO, FRANCE, "--json", stdin=documents).stdout)
    assert [item["line"] for item in ranked] == [2, 1]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines", [["café", " ", "b"], ['{"Text": "café"}', "", '{"text": "b"}']])
def test_files_as_people_save_them(tmp_path, encoding, ending, lines):
    (tmp_path / "texts").write_bytes(ending.join(lines).encode(encoding))
    assert list(records(tmp_path / "texts", None)) == [Record(1, "café"), Record(3, "b")]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        pytest.param(b"a" * 2**22 + b"\ncaf\xe9", "line 2: .* Save it as UTF-8", id="mixed"),
        (b'{"text": "a"}\n{"text": ', "line 2: it is not JSON"),
        (b'{"body": "a"}', "line 1: .* --field"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, cause):
    (tmp_path / "texts").write_bytes(content)
    with pytest.raises(corral.InvalidRequest, match=cause):
        list(records(tmp_path / "texts", None))


def test_bench(home):
    done = corral_cli("bench", SMOL, "--rounds", "1", "--json", env={"CORRAL_CTX": "256"})
    speeds = json.loads(done.stdout)["speeds"]
    assert list(speeds) == ["decode", "prefill", "crowd"]
    assert all(0 < speed["least"] <= speed["median"] <= speed["most"] for speed in speeds.values())
