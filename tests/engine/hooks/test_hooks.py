import json
import re
import shutil
import sys
import time

import pytest

import corral
from corral.core.configuration.home import find_home
from corral.core.configuration.settings import Settings
from corral.core.util.progress import silent
from corral.engine.builds.engines import Engines
from corral.engine.builds.setup import tune
from corral.engine.hooks import build
from corral.engine.hooks.build import HOOKS
from tests.support.helpers import FRANCE, SMOL, corral_cli, free_port, worker_of

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("c++"), reason="needs Linux and a compiler"
)


@pytest.fixture
def change(own_home, tmp_path, monkeypatch):
    """Edits a copy of a hook's source, which the next load then builds."""
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "c"))

    def edit(name, old, new):
        path = build.SOURCES / f"{name}.c"
        source = path.read_text()
        assert old in source
        path.write_text(source.replace(old, new))

    return edit


def engine_that_answers():
    tune(Engines(find_home(), Settings()), silent)
    with corral.load(SMOL, progress=False) as model:
        assert "Paris" in model.chat(FRANCE, temperature=0, max_tokens=8).text
        engine = worker_of(model).engine
    return engine.name, {library.stem for library in engine.hooks}


def test_every_hook_proves_itself_and_is_reported(home):
    report = json.loads(corral_cli("engine", "--json").stdout)
    assert (report["hooks"], report["hooks_left_out"]) == (list(HOOKS), {})


def uncalled(function):
    return f" {function}(", f" not_{function}("


def renamed(function):
    return f"__asm__({function})", f'__asm__("not_{function}")'


@pytest.mark.parametrize(
    ("name", "edit", "cause"),
    [
        ("lazy_memory", uncalled("ggml_backend_buffer_clear"), "still takes its memory"),
        ("token_text", uncalled("llama_detokenize"), "misreads"),
        ("prefix_sharing", uncalled("llama_state_seq_load_file"), "refused"),
        ("prefix_sharing", ("slot, 0, order.count)", "slot, 20, order.count)"), "share|logprobs"),
        ("drafts", renamed("DRAFT"), "drafted 15 tokens"),
        ("drafts", renamed("BEGIN"), "drafted 15 tokens"),
        ("drafts", renamed("ACCEPT"), "drafted"),
        ("drafts", ("bool drafting;", "bool drafting; int32_t added;"), "drafted|changes|killed"),
        ("drafts", ("_Z25common_speculative_accept", "_Z25common_speculative_gone"), "cannot find"),
        ("scoring", renamed("OUTPUT_LIMITS"), "no room"),
        ("scoring", renamed("CAN_REMOVE"), "gave 0 logprobs"),
        ("scoring", uncalled("llama_batch_ext_set_pos"), "gave 0 logprobs"),
        ("scoring", ("largest + log(sum)", "largest"), "changes the model's logprobs"),
        ("scoring", ("scoring.slot = slot;", "__builtin_trap();"), "killed by SIG"),
        ("scoring", ("#include", "#error"), "did not compile"),
    ],
)
def test_a_hook_that_is_not_called_or_is_wrong_is_left_out_alone(change, caplog, name, edit, cause):
    change(name, *edit)
    assert engine_that_answers() == ("native", {*HOOKS} - {name})
    (warning,) = caplog.messages
    assert re.search(f"hook `{name}` is left out: .*({cause})", warning)


def test_a_load_that_fails_only_with_the_hooks_is_not_blamed_on_the_kernels(
    change, own_home, caplog
):
    # Only a real model's KV cache is this large.
    change(
        "lazy_memory",
        "    if (!value",
        "    if (size > 80 << 20) __builtin_trap();\n    if (!value",
    )
    assert engine_that_answers() == ("native", set())
    assert "worked without" in caplog.text
    assert "kernels" not in caplog.text
    assert Engines(own_home, Settings()).chain()[0].hooks == ()


def test_a_compiler_that_cannot_be_fetched_is_named_and_asked_for_again_after_a_day(
    own_home, monkeypatch
):
    shutil.rmtree(own_home / "engines" / "hooks")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setenv("PIP_INDEX_URL", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setattr("corral.store.downloads.retries._FIRST_PAUSE_SECONDS", 0)
    tune(engines := Engines(own_home, Settings()), silent)
    assert not engines.needs_tuning
    assert "connection to 127.0.0.1 failed" in corral_cli("engine").stdout
    later = time.time() + 25 * 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert engines.needs_tuning
