"""Mends Wine 8 for every Python that `wine` starts.

Unlike Windows, it refuses a non-blocking send while another thread is in one. That is how threads
wake an event loop, and asyncio ignores the refusal. A loop with no timer then sleeps for ever.
"""

import socket
import sys
import threading

_send, _sending = socket.socket.send, threading.RLock()


def send_in_turn(self, *arguments):
    # At exit, a daemon thread may be stopped with the lock in hand.
    if self.getblocking() or sys.is_finalizing():
        return _send(self, *arguments)
    with _sending:
        return _send(self, *arguments)


socket.socket.send = send_in_turn
