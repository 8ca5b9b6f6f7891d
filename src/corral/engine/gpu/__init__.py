"""Finds this machine's GPUs, and gets and tests a build of the engine for them."""
