import json
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name, *arguments, stdin=""):
    command = [sys.executable, EXAMPLES / name, *arguments]
    return subprocess.check_output(command, input=stdin, text=True).splitlines()


def test_extract(home):
    lines = run("extract.py", stdin="Send 12 lamps to Anna.\n\nPeter would like 3 chairs.\n")
    orders = [tuple(json.loads(line).values()) for line in lines]
    assert orders == [("Anna", 12, "lamps"), ("Peter", 3, "chairs")]


def test_retrieve(home, tmp_path):
    facts = ["The shop opens at nine.", "The shop's cat is named Biscuit.", "Dogs wait outside."]
    (tmp_path / "facts.txt").write_text("\n\n".join(facts))
    source, answer, *_ = run("retrieve.py", tmp_path / "facts.txt", "What is the cat's name?")
    assert (source, "Biscuit" in answer) == (f"Source: {facts[1]}", True)


def test_tools(home):
    first, *rest = run("tools.py", "How many chairs are in stock?")
    assert first == 'count_stock({"product": "chairs"}): There are 42 chairs in stock.'
    assert rest
