"""A worker's slots and KV cache, and the snapshots of them in RAM and on disk."""
