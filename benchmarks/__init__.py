"""Measurements that back the figures in docs/performance.md. None of them runs in CI."""
