"""Native code that is compiled for this machine and loaded ahead of the wheel."""
