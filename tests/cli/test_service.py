"""`corral service`, in a home of its own, with a stand-in for the system's service manager."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx2
import pytest

from corral.cli.commands.service.managers import Job, unit_of
from tests.support.helpers import corral_cli, failing, free_port, program, serving, succeeding

FAKE = Path(__file__).with_name("fake_manager.py")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in reads /proc")


@pytest.fixture
def user(tmp_path, monkeypatch):
    """Nothing is on PATH, so no real manager can be reached."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("CORRAL_HOME", str(tmp_path / '100% "my" home'))
    monkeypatch.setenv("CORRAL_NATIVE", "off")
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    yield tmp_path
    subprocess.run([sys.executable, FAKE, "bootout", "all"], check=True)


def provide(user, name, script=f'exec "{sys.executable}" -IS "{FAKE}" "$@"'):
    (path := user / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.parametrize("manager", ["systemctl", "launchctl"])
def test_the_service_is_installed_changed_and_removed(user, manager):
    provide(user, manager)
    url = f"http://127.0.0.1:{(port := free_port())}"
    assert f"running at {url}" in succeeding("service", "install", "--port", port).stderr
    assert httpx2.get(f"{url}/api/tags").status_code == 200
    carried = {"CORRAL_API_KEY": "sesame", "ROCM_PATH": "/rocm", "CUDA_VISIBLE_DEVICES": ""}
    told = succeeding("service", "install", "--port", port, env=carried).stderr
    assert (httpx2.get(f"{url}/api/tags").status_code, "sesame" in told) == (401, False)
    status = json.loads(succeeding("service", "status", "--json").stdout)
    assert (status["state"], status["address"]) == ("running", url)
    assert (file := Path(status["file"])).stat().st_mode & 0o077 == 0
    assert all(name in file.read_text() for name in carried)
    assert manager == "launchctl" or '"enable"' in (user / "calls").read_text()
    succeeding("service", "remove")
    assert (file.exists(), corral_cli("service", "status").returncode) == (False, 3)
    with pytest.raises(httpx2.ConnectError):
        httpx2.get(url)


def test_what_would_stop_the_service_is_told_at_once(user):
    assert "neither systemd nor launchd" in failing("service", "install")
    provide(user, "systemctl")
    assert "CORRAL_API_KEY" in failing("service", "install", "--host=0.0.0.0", "--port=0")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "is taken" in failing("service", "install", "--port", taken.getsockname()[1])
    assert not (user / ".config").exists()
    dying = {"OLLAMA_KEEP_ALIVE": "soon"}
    with serving(user):
        # A server that was started by hand must not pass for the service.
        assert "journalctl" in failing("service", "install", "--port=0", env=dying)
    provide(user, "systemctl", "echo 'Failed to connect to bus: No medium found' >&2; exit 1")
    assert "a login of your own" in failing("service", "install", "--port=0")
    (unit := user / ".config/systemd/user/corral.service").write_text("[Service]\n")
    assert "did not write" in failing("service", "remove")
    assert unit.read_text() == "[Service]\n"


def test_systemd_reads_the_unit_as_it_is_meant(tmp_path):
    (python := tmp_path / "100% $my python").symlink_to(sys.executable)
    job = Job([str(python), "--model=a b"], {"CORRAL_HOME": '/a "b" \\ 5% $c'}, 60)
    (unit := tmp_path / "corral.service").write_text(unit_of(job))
    command = [program("systemd-analyze"), "verify", "--user", "--generators=no", unit]
    env = {"HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    quiet = subprocess.run(command, env=env, capture_output=True, text=True)
    assert (quiet.returncode, "corral.service" in quiet.stderr) == (0, False), quiet.stderr
    env["SYSTEMD_LOG_LEVEL"] = "debug"
    dump = subprocess.run(command, env=env, capture_output=True, text=True).stdout
    assert 'Environment: CORRAL_HOME=/a "b" \\ 5% $c\n' in dump
