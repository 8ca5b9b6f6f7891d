import json
import socket
import stat
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import corral
from corral.core.configuration.settings import Settings
from corral.engine.builds.binaries import Binaries
from corral.engine.builds.engines import Engines
from corral.engine.builds.update import this_platform
from corral.engine.gpu.devices import Devices
from corral.engine.process import usage
from tests.support import gguf_files
from tests.support.helpers import (
    DATA,
    FRANCE,
    MARCO,
    MINILM,
    SMOL,
    corral_cli,
    is_gone,
    wait_until,
    worker_of,
)
from tests.support.registry import layer, log_in, push

ASK = ("run", SMOL, FRANCE, "--temperature", 0, "--max-tokens", 8)
INSIDE = "com.docker.llama-server.native.linux.cpu.amd64/bin/com.docker.llama-server"


def engine_cli(*arguments, fails=False):
    done = corral_cli("engine", *arguments)
    assert done.returncode == int(fails), done.stderr
    return done.stderr


def status():
    return json.loads(corral_cli("engine", "--json").stdout)


def choose(home, program):
    Binaries(home).add("mine", program)
    Binaries(home).use("mine")


def test_the_chain_needs_no_process_once_the_wheel_is_known(own_home, monkeypatch):
    native, stock = Engines(own_home, Settings()).chain()
    assert (native.name, stock.name) == ("native", "stock")
    assert native.identity != stock.identity
    assert stock.has_llguidance
    monkeypatch.setattr(subprocess, "run", None)
    assert Engines(own_home, Settings()).chain() == [native, stock]
    assert Devices(own_home).gpus(native) == ()


def test_add_use_and_remove(own_home, llama_server):
    engine_cli("add", llama_server.parent, "--name", "mine")
    assert status()["engine"] == "native"
    engine_cli("use", "mine")
    report = status()
    assert report["chain"] == ["mine", "native", "stock"]
    assert report["binaries"][0]["program"] == str(llama_server)
    assert "builtin, mine" in engine_cli("use", "other", fails=True)
    engine_cli("rm", "mine")
    assert status()["engine"] == "native"
    assert llama_server.exists()


def test_what_is_no_server_is_not_added(own_home, wrapper, tmp_path):
    assert "no program" in engine_cli("add", tmp_path / "missing", fails=True)
    assert "cannot be run" in engine_cli("add", DATA / "thinking.jinja", fails=True)
    assert "no version" in engine_cli("add", wrapper("exit 0"), fails=True)
    assert "cannot name" in engine_cli("add", wrapper(), "--name", "../x", fails=True)
    assert "self-test" in engine_cli("add", wrapper("[ $# = 1 ] || exit 3"), fails=True)
    assert Binaries(own_home).all() == []


def test_a_binary_serves_as_the_wheel_does(own_home, llama_server, tmp_path):
    choose(own_home, llama_server)
    adapter = gguf_files.adapter(corral.pull(SMOL).path, tmp_path / "a:b.gguf", 1)
    with corral.load(SMOL, template=DATA / "thinking.jinja", adapters={adapter: 0}) as model:
        worker = worker_of(model)
        assert worker.engine.name == "mine"
        assert (
            "Paris" in model.complete("The capital of France is", temperature=0, max_tokens=12).text
        )
        first, again = (model.chat(FRANCE, temperature=0, max_tokens=6) for _ in range(2))
        assert first.text == again.text
        assert again.usage.cached_tokens > 0
        schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
        assert model.chat(FRANCE, schema=schema | {"additionalProperties": False}).parsed == {
            "a": 7
        }
        command = psutil.Process(worker.process.pid).cmdline()
        address = Path(command[command.index("--host") + 1])
        assert stat.S_IMODE(address.parent.stat().st_mode) == 0o700
        assert (address.parent / "key").read_text().strip() not in " ".join(command)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(address))
            connection.sendall(b"GET /slots HTTP/1.1\r\nHost: engine\r\n\r\n")
            assert b" 401 " in connection.recv(100)
        assert len(model.complete("a", logprobs=2, max_tokens=3, ignore_eos=True).tokens) == 3


def test_a_binary_embeds_and_ranks(own_home, llama_server):
    choose(own_home, llama_server)
    texts = ["Paris is the capital of France.", "Bees make honey."]
    with corral.load(MINILM, progress=False) as model:
        question, answer, other = model.embed([FRANCE, *texts])
        assert worker_of(model).engine.name == "mine"
        assert question @ answer > 0.7 > question @ other
    with corral.load(MARCO, progress=False) as model:
        best, worst = model.rerank(FRANCE, texts)
        assert worker_of(model).engine.name == "mine"
        assert (best.index, worst.index) == (0, 1)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_binary_dies_with_a_killed_parent(own_home, llama_server, wrapper, wrapped):
    choose(own_home, wrapper() if wrapped else llama_server)
    code = f"import corral; model = corral.load({SMOL!r}); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as parent:
        parent.stdout.readline()
        below = psutil.Process(parent.pid).children(recursive=True)
        assert str(llama_server) in [child.cmdline()[0] for child in below]
        parent.kill()
    wait_until(lambda: all(map(is_gone, below)))


def test_a_binary_that_breaks_or_goes_is_passed_over(own_home, wrapper):
    choose(own_home, wrapper())
    before = Engines(own_home, Settings()).chain()[0].identity
    program = wrapper("[ $# = 1 ] || exit 3")
    assert Engines(own_home, Settings()).chain()[0].identity != before
    for cause in ("self-test", "cannot be run"):
        done = corral_cli(*ASK)
        assert "Paris" in done.stdout
        (warning,) = done.stderr.splitlines()
        assert "`mine` failed" in warning
        assert cause in warning
        assert cause in status()["problem"]
        program.unlink(missing_ok=True)


def test_update(own_home, locked_registry, docker_config, wrapper):
    image = f"{locked_registry.host}/engines/llamacpp:latest-cpu"

    def release(lines):
        return push(image, [layer({INSIDE: wrapper(lines).read_bytes()})], [this_platform()])

    def installed():
        return Binaries(own_home).chosen.program

    assert "docker login" in engine_cli("update", image, fails=True)
    log_in(docker_config, locked_registry.host)
    release("# one")
    assert "Installed" in engine_cli("update", image)
    first = installed()
    assert "up to date" in engine_cli("update", image)

    release("[ $# = 1 ] || exit 3")
    assert "self-test" in engine_cli("update", image, fails=True)
    stored = locked_registry.stored(release("# two").layers[0].digest)
    stored.write_bytes(stored.read_bytes()[::-1])
    assert "digest" in engine_cli("update", image, fails=True)
    push(image, [layer({"readme": b"no engine"})])
    assert "no `llama-server`" in engine_cli("update", image, fails=True)
    assert installed() == first
    done = corral_cli(*ASK)
    assert ("Paris" in done.stdout, done.stderr) == (True, "")

    release("# three")
    # With no image named, it follows the last one. Without that record it would ask Docker Hub.
    assert (Binaries(own_home).folder("image") / "source").read_text() == image
    assert "Installed" in engine_cli("update")
    last = installed()
    assert "# three" in last.read_text()
    assert not first.exists()
    assert status()["binaries"][0]["disk_bytes"] > 0
    engine_cli("rm", "image")
    assert not last.exists()


def test_update_from_an_image_that_holds_a_whole_system(own_home, registry, llama_server, tmp_path):
    """llama.cpp's own are like this: the server needs libraries that are elsewhere in the image."""

    def built(name, code, *flags):
        command = ["cc", "-xc", "-", "-xnone", *flags, "-o", tmp_path / name]
        subprocess.run(command, input=code.encode(), check=True)
        return (tmp_path / name).read_bytes()

    def release(library_folder):
        code = f'#include <unistd.h>\nint go(char **v) {{ return execv("{llama_server}", v); }}'
        library = built("libgo.so", code, "-shared", "-fPIC")
        main = "int go(char **); int main(int n, char **v) { return go(v); }"
        files = {
            f"usr/lib/{loader.parent.name}/{loader.name}": loader.read_bytes(),
            f"{library_folder}/libgo.so": library,
            "app/llama-server": built("server", main, f"-L{tmp_path}", "-lgo"),
        }
        push(image, [layer(files)], [this_platform()])
        engine_cli("update", image)
        return Binaries(own_home).chosen.program.name

    image = f"{registry.host}/ggml-org/llama.cpp:server-cuda"
    loader = next(Path("/usr/lib").glob("*-linux-gnu/ld-linux*.so.*"))
    assert release("usr/local/cuda/lib64") == "with-system-libc"
    assert release(f"usr/lib/{loader.parent.name}") == "with-image-libc"
    assert "Paris" in corral_cli(*ASK).stdout


def test_what_runs_below_a_wrapper_script_counts_as_its_work(own_home, wrapper):
    choose(own_home, wrapper())
    with corral.load(SMOL, ctx=2048, slots=2) as model:
        worker = worker_of(model)
        family = worker.process.family
        before = usage.cpu_seconds(family)
        model.complete("word " * 200, max_tokens=1)
        assert usage.cpu_seconds(family) > before
        assert usage.private_bytes(family) > worker.plan.devices[0].kv_bytes


@pytest.mark.parametrize("lines", ["", "[ $# = 1 ] || { setsid sleep 40 & }"])
def test_a_killed_script_is_replaced_though_what_it_started_holds_its_pipes(
    own_home, wrapper, llama_server, lines
):
    choose(own_home, wrapper(lines))
    with corral.load(SMOL, ctx=512) as model:
        process = worker_of(model).process
        [server] = [each for each in process.family if llama_server.samefile(each.exe())]
        process.family[0].kill()
        wait_until(lambda: process.ended.done() and is_gone(server), 30)
        assert "Paris" in model.chat(FRANCE, temperature=0, max_tokens=9).text


def test_a_script_that_leaves_its_server_in_the_background_is_refused(own_home, wrapper):
    script = wrapper('[ $# = 1 ] || { "$REAL" "$@" & exit 0; }')
    assert "status 0" in engine_cli("add", script, fails=True)
