"""A real pseudo-terminal, and the screen that its output draws."""

import contextlib
import os
import time

import pexpect
import pyte

from tests.support.helpers import COMMAND

_IDLE = ">>> Send a message, or /help"


class Terminal:
    def __init__(self, *arguments, env=None, cwd=None):
        self.screen = pyte.Screen(90, 60)
        self._stream = pyte.ByteStream(self.screen)
        self.raw = b""
        inherited = {k: v for k, v in os.environ.items() if not k.endswith(("COLOR", "COLUMNS"))}
        self.process = pexpect.spawn(
            COMMAND[0],
            [*COMMAND[1:], *map(str, arguments)],
            dimensions=(self.screen.lines, self.screen.columns),
            env=inherited | {"TERM": "xterm-256color"} | (env or {}),
            cwd=cwd,
        )
        self.screen.write_process_input = self.process.send

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display).strip()

    def wait_for(self, condition):
        deadline = time.monotonic() + 60
        while not condition(self.text):
            assert time.monotonic() < deadline, self.text
            with contextlib.suppress(pexpect.TIMEOUT):
                self.raw += (block := self.process.read_nonblocking(65536, 0.05))
                self._stream.feed(block)
        return self.text

    def idle(self):
        return self.wait_for(lambda text: text.endswith(_IDLE))

    def say(self, keys):
        """What appears between sending those keys with Enter, and the next prompt."""
        before = self.idle().removesuffix(_IDLE)
        self.process.send(keys + "\r")
        self.wait_for(lambda text: text != before + _IDLE)
        return self.idle().removeprefix(before).removesuffix(_IDLE)

    def leave(self):
        self.idle()
        self.process.sendeof()
        self.process.expect(pexpect.EOF)
        return self.process.wait()
