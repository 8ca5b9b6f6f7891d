"""The same engine with no Corral in front of it."""

import contextlib
import json
import subprocess
import tempfile

import httpx2

from corral.engine.builds.probe import CHILD_COMMAND, order


@contextlib.contextmanager
def bare_engine(path, **params):
    """An HTTP client of a server that has the model."""
    with tempfile.TemporaryDirectory() as folder:
        address = f"{folder}/s.sock"
        params |= {"model.path": str(path), "hostnames": [address], "n_ctx": 16384, "verbosity": 0}
        params |= {"n_parallel": 4, "kv_unified": True, "fit_params": False, "warmup": False}
        params |= {"cpuparams.n_threads": 1, "cpuparams_batch.n_threads": 1}
        with (
            subprocess.Popen(CHILD_COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child,
            httpx2.Client(
                transport=httpx2.HTTPTransport(uds=address),
                base_url="http://engine",
                headers={"Connection": "close"},
                timeout=120,
            ) as http,
        ):
            child.stdin.write(order(None, params=params))
            child.stdin.flush()
            assert json.loads(child.stdout.readline())["address"]
            yield http
