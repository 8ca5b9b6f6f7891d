"""The web console: its page in `static/`, and the work that the server does for it."""
