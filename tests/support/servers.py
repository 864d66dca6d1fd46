"""Start a server for a test, and be sure that it ends."""

import socket
from contextlib import contextmanager

from tests.support.runs import Running


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def serving(command, port, **options):
    """Run the command until the block ends. The block starts once the port takes connections."""
    with Running(command, **options) as running:
        running.wait_until(lambda: listening(port))
        yield running
