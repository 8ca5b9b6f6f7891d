"""A Ray cluster of two nodes on this machine."""

import contextlib
import os
import tempfile
from unittest import mock

from ray.cluster_utils import Cluster


@contextlib.contextmanager
def two_nodes(**env):
    """Gives its address. Each node has one CPU, and its replicas inherit `env`."""
    quiet = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_enable_worker_prestart": "0"}
    node = {"num_cpus": 1, "object_store_memory": 10**8, "node_ip_address": "127.0.0.1"}
    with tempfile.TemporaryDirectory(prefix="ray") as folder:
        cluster = Cluster()
        try:
            with mock.patch.dict(os.environ, quiet | env):
                cluster.add_node(**node, include_dashboard=False, temp_dir=folder)
                cluster.add_node(**node)
            yield cluster.address
        finally:
            cluster.shutdown()
