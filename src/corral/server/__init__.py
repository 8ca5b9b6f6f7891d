"""The HTTP server: a module per dialect, each a translation onto the runtime."""
