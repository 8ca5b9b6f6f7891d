"""Corral on Ray Serve. `serve run corral.cluster:app model=NAME` starts it."""

from corral.core.errors import InvalidSetting

try:
    import ray.serve  # noqa: F401
except ImportError:
    raise InvalidSetting("A cluster needs Ray Serve. Install Corral's extra: cluster") from None

from corral.cluster.deployments import app

__all__ = ["app"]
