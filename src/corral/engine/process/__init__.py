"""Starts and ends a worker's process."""
