"""Runs a command on a pseudo-terminal, as a person would."""

import os
import select
import subprocess
import sys
from contextlib import contextmanager, suppress

# The command makes the terminal its own, so that Ctrl-C is a signal to it.
ON_A_TERMINAL = """
import fcntl, signal, termios
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
termios.tcsetwinsize(0, (24, 100))
signal.signal(signal.SIGINT, signal.default_int_handler)
from gptserve.cli import main
main()
"""


class Terminal:
    def __init__(self, process, descriptor):
        self.process, self._descriptor, self._unread = process, descriptor, b""

    def type(self, keys):
        os.write(self._descriptor, keys.encode())

    def read_until(self, text):
        """All that is shown up to the end of `text`."""
        while text.encode() not in self._unread:
            assert select.select([self._descriptor], [], [], 120)[0], self._unread
            more = b""
            with suppress(OSError):  # The command has ended.
                more = os.read(self._descriptor, 1 << 16)
            assert more, self._unread
            self._unread += more
        shown, found, self._unread = self._unread.partition(text.encode())
        return (shown + found).decode()


@contextmanager
def on_a_terminal(*arguments):
    ours, theirs = os.openpty()
    process = subprocess.Popen(
        [sys.executable, "-c", ON_A_TERMINAL, *map(str, arguments)],
        stdin=theirs, stdout=theirs, stderr=theirs,
        start_new_session=True, env=os.environ | {"TERM": "xterm", "INPUTRC": os.devnull},
    )  # fmt: skip
    os.close(theirs)
    with process:
        try:
            yield Terminal(process, ours)
        finally:
            process.kill()
            os.close(ours)
