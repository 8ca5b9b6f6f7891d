import csv
import json
import signal
import subprocess

import pytest
from openai.types.chat import ChatCompletion

import corral
from corral.cli.batch import job
from corral.cli.batch.rows import Row
from tests.support.helpers import COMMAND, FRANCE, SMOL, failing, succeeding, wait_until

pytestmark = pytest.mark.usefixtures("home")
CAPITAL = ("--prompt", "What is the capital of {country}?", "--temperature", "0")


def results(path):
    return sorted(map(json.loads, path.read_text().splitlines()), key=lambda each: each["row"])


def test_killed_and_interrupted_it_ends_with_each_row_once(tmp_path):
    (file := tmp_path / "in.csv").write_text("n\n" + "".join(f"{n}\n" for n in range(150)))
    (out := tmp_path / "out.jsonl").touch()
    arguments = ["batch", SMOL, file, "--prompt", "Say {n}.", "--max-tokens", "3", "-o", out]
    for count, number in ((10, signal.SIGKILL), (50, signal.SIGINT)):
        with subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE) as process:
            wait_until(lambda count=count: out.read_text().count("\n") > count)
            process.send_signal(signal.SIGSTOP)
            assert "Another batch is writing" in failing(*arguments)
            process.send_signal(number)
            process.send_signal(signal.SIGCONT)
            told = process.stderr.read().decode()
    assert ("Run it again to go on" in told, "Traceback" in told) == (True, False)
    before = out.read_text()
    assert before.count("\n") < 150
    succeeding(*arguments)
    assert out.read_text().startswith(before)
    assert [(r["row"], r["input"]["n"]) for r in results(out)] == [
        (n + 1, str(n)) for n in range(150)
    ]


def test_failed_rows_are_recorded_and_can_be_mended(tmp_path):
    rows = [{"id": "a", "country": "France"}, {"country": "x " * 9000}, {"id": 7, "country": ""}]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    arguments = ("batch", SMOL, file, *CAPITAL, "--max-tokens", 9, "-o", out := tmp_path / "out")
    assert "2 failed" in failing(*arguments)
    good, long, empty = results(out)
    assert (good["id"], "Paris" in good["text"], good["error"]) == ("a", True, None)
    assert ("too long" in long["error"], empty["id"]) == (True, 7)
    rows[1:] = [{"country": name} for name in ("Italy", "Spain", "Japan")]
    file.write_text("\n".join(map(json.dumps, rows)))
    assert "not this job's output" in failing(*arguments)
    succeeding(*arguments, "--retry-failed")
    assert (results(out)[0], "Tokyo" in results(out)[3]["text"]) == (good, True)


def test_a_schemas_fields_become_columns_and_another_jobs_output_is_left_alone(tmp_path):
    (file := tmp_path / "in.csv").write_text("Country;Note\nFrance;=1+1\n")
    city = {"city": {"enum": ["Paris"]}}
    schema = json.dumps({"type": "object", "properties": city, "required": ["city"]})
    start, out = ("batch", SMOL, file, *CAPITAL), tmp_path / "out.csv"
    succeeding(*start, "--schema", schema, "-o", out)
    (row,) = csv.DictReader(out.read_text("utf-8-sig").splitlines(), delimiter=";")
    assert (row["Country"], row["Note"], row["answer.city"]) == ("France", "'=1+1", "Paris")
    (notes := tmp_path / "notes.jsonl").write_text("Mine")
    for path, more in ((out, ("--seed", 1)), (file, ()), (notes, ())):
        before = path.read_bytes()
        assert "not this job's output" in failing(*start, "--schema", schema, *more, "-o", path)
        assert path.read_bytes() == before


@pytest.mark.parametrize("where", ["here", "server"])
def test_openais_lines(request, tmp_path, where):
    chat = {"model": "gpt-4o", "messages": [{"role": "user", "content": FRANCE}], "temperature": 0}
    lines = [
        {"custom_id": "a", "url": "/v1/chat/completions", "body": chat | {"max_tokens": 9}},
        {"custom_id": "b", "url": "/v1/chat/completions", "body": chat | {"top_p": 7}},
        {"custom_id": "c", "url": "/api/delete", "body": {}},
    ]
    (file := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    place = ("--server", request.getfixturevalue("server").url) if where == "server" else ()
    out = tmp_path / "out.jsonl"
    assert "2 failed" in failing(*place, "batch", SMOL, file, "-o", out)
    good, bad, foreign = results(out)
    reply = ChatCompletion.model_validate(good["response"]["body"])
    assert (good["custom_id"], reply.model) == ("a", SMOL)
    assert "Paris" in reply.choices[0].message.content
    assert ("top_p" in bad["error"]["message"], foreign["response"]) == (True, None)


def test_a_model_that_keeps_failing_marks_no_row_as_done():
    def answer(row):
        if row.number == 2 or row.number > 20:
            raise corral.EngineError("It died.")
        return {}

    seen = []
    with pytest.raises(corral.Unavailable, match=r"keeps failing.*It died"):
        seen.extend(job._outcomes((Row(n, {}) for n in range(1, 10**9)), answer, 1))
    numbers = {row.number for row, _ in seen}
    assert set(range(1, 21)) <= numbers <= set(range(1, 23))
