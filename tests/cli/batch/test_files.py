"""Reading rows and writing results, which need no model."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import corral
from corral.cli.batch.formats import CsvFormat, JsonLinesFormat
from corral.cli.batch.ledger import Ledger, fingerprint_of
from corral.cli.batch.rows import open_rows
from corral.cli.batch.template import fields_of, filled

CLEAN = 'id,city,note\n1,Zürich,"old, ""grand""\nand dear"\n2,Köln,\n'
ROWS = [["1", "Zürich", 'old, "grand"\nand dear'], ["2", "Köln", ""]]
SEMICOLONS = 'id;city;note\n1;Zürich;"old, ""grand""\nand dear"\n2;Köln;\n'


def read(tmp_path, content, name="a.csv", fields=("city",)):
    (path := tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return list(open_rows(path, fields))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        SEMICOLONS.encode("cp1252"),
        f"sep=;\n{SEMICOLONS}",
        SEMICOLONS.replace(";", "\t").encode("utf-16"),
        f"City\n\nAs of May,,\n{CLEAN},,\n\n",
        CLEAN.replace("id,city,note", "ID, City ,Note,,"),
        CLEAN.replace("2,Köln,\n", "\ufeffid,city,note\n2,Köln"),
    ],
)
def test_csv_as_spreadsheets_save_it(tmp_path, content):
    rows = read(tmp_path, content)
    assert [(row.number, row.id, row.fault) for row in rows] == [(1, "1", None), (2, "2", None)]
    assert [list(row.values.values()) for row in rows] == ROWS


def test_a_lone_column_keeps_its_commas(tmp_path):
    rows = read(tmp_path, 'city\nParis, Texas\n"Rome, Italy"\na;b\ncity\n')
    assert [row.values["city"] for row in rows] == ["Paris, Texas", "Rome, Italy", "a;b", "city"]


def test_a_bad_row_is_its_own_fault(tmp_path):
    wide, _ = read(tmp_path, "id,city\n1,Paris, Texas\n2,Rome\n")
    assert "Line 2 has more cells" in wide.fault
    rows = read(tmp_path, '{"City": "a"}\n\n{"city": \n[1]\n{"city": 2}', "a.txt")
    assert [bool(row.fault) for row in rows] == [False, True, True, False]


@pytest.mark.parametrize(
    ("content", "name", "cause"),
    [
        ("id,citty\n1,a\n", "a.csv", "no column city. Did you mean citty"),
        ('{"town": "a"}', "a.jsonl", "no column city.* It has: town"),
        ("city,City\na,b\n", "a.csv", "two columns named city"),
        ('id,city\n1,a\n2,"b\n3,c\n', "a.csv", "line 3: .* quotes do not pair up"),
        ('[\n{"city": "a"}\n]', "a.json", "one object on each line"),
        ("PK", "a.xlsx", "Save it as CSV"),
        ("\n", "a.csv", "is empty"),
    ],
)
def test_a_bad_file_is_refused_whole(tmp_path, content, name, cause):
    with pytest.raises(corral.InvalidRequest, match=cause):
        read(tmp_path, content, name)


def test_values_and_json_in_a_prompt_stay_text():
    template = 'Is { Home Town } like {{x}}? Say {"a": {"b": 1}} or {}. {n}'
    assert fields_of(template) == ["home town", "n"]
    text = filled(template, {"home town": r"{n} \1", "n": [1]})
    assert text == r'Is {n} \1 like {x}? Say {"a": {"b": 1}} or {}. [1]'


def result(row, text):
    mark = fingerprint_of(bytes([row]))
    return {"row": row, "input": {"error": text}, "text": text, "error": None, "fingerprint": mark}


def test_no_cell_is_a_formula():
    form = CsvFormat(["error"], [], ",")
    texts = ["=1+1", " @a", "-2+3", "\tb", "-2.5", "a;=b"]
    content = form.header + b"".join(form.encode(result(1, text)) for text in texts)
    rows = list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"))))
    expected = ["'=1+1", "' @a", "'-2+3", "'\tb", "-2.5", "a;=b"]
    assert [row["answer"] for row in rows] == [row["input.error"] for row in rows] == expected


@pytest.mark.parametrize("form", [JsonLinesFormat(), CsvFormat(["error"], [], ";")])
@given(texts=st.lists(st.text('a";\n\r\u2028é1'), min_size=1, max_size=4), cut=st.floats(0, 1))
def test_an_output_that_is_cut_anywhere_ends_whole(tmp_path, form, texts, cut):
    results = [result(row, text) for row, text in enumerate(texts, 1)]
    whole = form.header + b"".join(map(form.encode, results))
    (path := tmp_path / "out").write_bytes(whole[: int(cut * len(whole))])
    (ledger := Ledger(path, form, retry=False)).read(len(results))
    ledger.check(each["fingerprint"] for each in results if ledger.has(each["row"]))
    with ledger.appending() as append:
        for each in results:
            if not ledger.has(each["row"]):
                append(each)
    assert path.read_bytes().replace(b"\r\n", b"\n") == whole.replace(b"\r\n", b"\n")
