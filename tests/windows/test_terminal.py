import json
import os
import subprocess

from tests.store.hub_server import serving_hub
from tests.support import pdfs
from tests.support.helpers import COMMAND, FRANCE, SMOL, failing, succeeding, wait_until
from tests.support.tiny import tiny_model

RUN = ("run", SMOL, "--temperature", 0, "--max-tokens", 12)


def test_the_first_answer_comes_with_no_advice_that_cannot_work():
    done = succeeding(*RUN, FRANCE)
    assert ("Paris" in done.stdout, done.stderr) == (True, "")
    report = succeeding("engine").stdout
    assert ("only on Linux" in report, "engine tune" in report) == (True, False)


def test_arguments_and_output_stay_as_they_are(folder):
    (folder / "a.py").touch()
    for text in ("*.py", "~ $$x^2$$ %PATH% $PATH Привет 你好"):
        assert (
            succeeding(*RUN, "Hi", "--max-tokens", 99, "--choice", text, cwd=folder).stdout.strip()
            == text
        )


def test_a_pdf_by_its_path(folder):
    (path := folder / "план.pdf").write_bytes(pdfs.pdf("The meeting is in Lisbon."))
    assert "Lisbon" in succeeding(*RUN, f'Read "{path}". Where is the meeting?').stdout


def test_a_batch_resumes(folder):
    (file := folder / "in.csv").write_bytes("Land;Note\r\nFrance;é\r\n".encode("utf-8-sig"))
    flags = ("--prompt", "What is the capital of {land}?", "--temperature", 0, "--max-tokens", 9)
    succeeding("batch", SMOL, file, *flags, "-o", out := folder / "out.csv")
    out.write_bytes((whole := out.read_bytes())[:-30])
    succeeding("batch", SMOL, file, *flags, "-o", out)
    assert (out.read_bytes(), b"Paris" in whole) == (whole, True)


def test_a_pull_that_is_cut_off_resumes_and_a_file_runs_by_its_path(folder, monkeypatch):
    content = (path := tiny_model(folder, "llama", width=512)).read_bytes()
    succeeding("run", path, "Hi", "--max-tokens", 2)
    with serving_hub(folder, monkeypatch) as hub:
        hub.publish("acme/tiny", {"tiny-F16.gguf": content})
        slowly = os.environ | {"CORRAL_DOWNLOAD_LIMIT": str(len(content) // 30)}
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with subprocess.Popen([*COMMAND, "pull", "acme/tiny"], env=slowly, **quiet) as first:
            wait_until(lambda: any(p.stat().st_size for p in folder.rglob("*.partial")))
            first.kill()
        succeeding("pull", "acme/tiny")
        assert hub.downloads == ["tiny-F16.gguf"]
    assert json.loads(succeeding("verify", "acme/tiny", "--json").stdout) == {"acme/tiny": "intact"}
    succeeding("rm", "acme/tiny")
    assert "not found" in failing("show", "acme/tiny")
