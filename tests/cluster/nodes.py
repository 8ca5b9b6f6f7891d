"""A Ray cluster of two nodes on this machine, which listens and speaks only on loopback."""

import contextlib
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

# In a process of its own, since Ray reads its variables on import. It ends when its input does.
_SCRIPT = """
import sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for extra in ({"include_dashboard": False}, {}):
    cluster.add_node(num_cpus=1, object_store_memory=10**8, **extra)
print("address", cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@contextlib.contextmanager
def ray_environment():
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as folder:
        # Without this file, Ray asks the clouds' metadata addresses where it runs.
        Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            "HOME": folder,
            "RAY_TMPDIR": folder,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
        }


@contextlib.contextmanager
def two_nodes(home):
    """Gives its address, and the variables that a client needs. Each node has one CPU."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ray_environment() as env:
        inherited = os.environ | env | {"CORRAL_HOME": str(home)}
        with subprocess.Popen([sys.executable, "-c", _SCRIPT], env=inherited, **pipes) as process:
            yield (
                next(line for line in process.stdout if line.startswith("address")).split()[1],
                env,
            )
