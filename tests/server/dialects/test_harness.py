"""lm-evaluation-harness, with the manual's command, on a small task of local files.

Run as a program, this is the part inside a network namespace that has only loopback.
"""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.store.real_ollama import raise_loopback
from tests.support.helpers import SMOL, program, serving

ROOT = Path(__file__).parents[3]
QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "東京"], 0),
    ("Two plus two equals", ["a horse", "four"], 1),
    ("The sun rises in the", ["spoon", "refrigerator door", "east"], 2),
]
TASKS = {
    "choices": {
        "output_type": "multiple_choice",
        "doc_to_choice": "options",
        "doc_to_target": "answer",
    },
    "perplexity": {
        "output_type": "loglikelihood_rolling",
        "doc_to_text": "",
        "doc_to_target": "question",
    },
    "written": {
        "output_type": "generate_until",
        "doc_to_target": "{{options[answer]}}",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 8},
    },
}


def test_the_harness_gets_the_librarys_scores(own_home, smol, tmp_path):
    data, tasks = tmp_path / "questions.jsonl", tmp_path / "tasks"
    rows = (dict(zip(("question", "options", "answer"), row, strict=True)) for row in QUESTIONS)
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    tasks.mkdir()
    for name, fields in TASKS.items():
        source = {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(data)}}}
        task = {"task": name, "test_split": "test", "doc_to_text": "question"} | source | fields
        (tasks / f"{name}.yaml").write_text(json.dumps(task))
    inside = [program("unshare"), "--net", "--map-root-user", sys.executable, "-m"]
    inside.append("tests.server.dialects.test_harness")
    done = subprocess.run([*inside, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-3000:]

    def samples(task):
        (path,) = tmp_path.rglob(f"samples_{task}_*.jsonl")
        return [json.loads(line) for line in path.read_text().splitlines()]

    for sample, (question, options, _) in zip(samples("choices"), QUESTIONS, strict=True):
        expected = smol.score(question, [f" {option}" for option in options])
        logprobs, greedy = zip(*sample["filtered_resps"], strict=True)
        assert list(map(float, logprobs)) == pytest.approx([s.logprob for s in expected], abs=0.5)
        assert list(greedy) == [str(scored.is_greedy) for scored in expected]
        assert sample["acc"] == 1
    for sample, (question, *_) in zip(samples("perplexity"), QUESTIONS, strict=True):
        (expected,) = smol.score("<|im_start|>", [question])
        assert float(sample["filtered_resps"][0]) == pytest.approx(expected.logprob, abs=0.5)
    assert samples("written")[0]["filtered_resps"] == [" Paris"]


def _evaluate(folder):
    raise_loopback()
    shown = re.search(r"^lm_eval .*?[^\\]$", (ROOT / "docs/http.md").read_text(), re.M | re.S)[0]
    with serving(folder, "--model", SMOL) as server:
        line = re.sub(r"http://[\w.:]+", server.url, shown).replace("\\\n", "")
        arguments = shlex.split(line.replace("hellaswag", ",".join(TASKS)))[1:]
        arguments += ["--include_path", "tasks", "--log_samples", "--output_path", "results"]
        env = {"HOME": str(folder), "HF_HUB_OFFLINE": "1"}
        command = [sys.executable, "-m", "lm_eval", *arguments]
        subprocess.run(command, env=env, cwd=folder, check=True)


if __name__ == "__main__":
    _evaluate(Path(sys.argv[1]))
