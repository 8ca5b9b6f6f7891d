import json

from corral.cli.attachments import named_in
from corral.core.types.messages import File, Image
from tests.cli.terminal import Terminal
from tests.support import pdfs
from tests.support.helpers import SMOL, failing, succeeding

NOTE, QUESTION = "The meeting is in Lisbon.", "Where is the meeting?"
RUN = ("run", SMOL, "--temperature", 0, "--max-tokens", 20)


def test_by_flag_by_name_and_by_pipe(home, tmp_path):
    (tmp_path / "note.pdf").write_bytes(content := pdfs.pdf(NOTE))
    assert "Lisbon" in succeeding(*RUN, QUESTION, "--file", tmp_path / "note.pdf").stdout
    named = succeeding(*RUN, f"See ./note.pdf. {QUESTION}", cwd=tmp_path)
    assert ("Lisbon" in named.stdout, named.stderr) == (True, "Attached ./note.pdf.\n")
    assert "Lisbon" in succeeding(*RUN, QUESTION, stdin=content).stdout
    assert "Attached" not in succeeding(*RUN, stdin="See ./note.pdf", cwd=tmp_path).stderr
    assert "no prompt" in failing(*RUN, stdin=content)
    assert "gone.pdf: No such file" in failing("run", "absent", "Hi", "--file", "gone.pdf")


def test_which_words_of_a_prompt_are_files(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".aws").mkdir()
    for name in ("my cat.PNG", "a b.txt", "main.py", "id_rsa", ".env", ".aws/keys.txt"):
        (tmp_path / name).write_text(name)
    (tmp_path / "x.zip").write_bytes(b"PK\3\4\0\0\xff\xfe\0\x80")
    words = "like dog.png? It's (main.py), 'a b.txt', `main.py` ./id_rsa ./.env .aws/keys.txt x.zip"
    rest, found = named_in(f"my\\ cat.PNG {words}", "it", sees=True)
    files = [File(name.encode(), name) for name in ("main.py", "a b.txt")]
    assert (rest, found) == (words, [Image(b"my cat.PNG"), *files])
    assert "x.zip cannot be attached" in capsys.readouterr().err


def test_a_chat_keeps_its_file_when_that_has_gone(home, tmp_path):
    (path := tmp_path / "note.pdf").write_bytes(pdfs.pdf(NOTE))
    terminal = Terminal(*RUN, cwd=tmp_path)
    assert "Attached note.pdf" in terminal.say("Read note.pdf")
    path.unlink()
    assert "Lisbon" in terminal.say(QUESTION)
    terminal.say("/save chat.json")
    assert "Loaded 4 messages" in terminal.say("/load chat.json")
    assert terminal.leave() == 0
    first = json.loads((tmp_path / "chat.json").read_text())["messages"][0]
    assert first["content"][0]["file"]["filename"] == "note.pdf"
