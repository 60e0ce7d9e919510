"""Loaded by every Python process under test. Refuses and reports any address off loopback."""

import os
import sys


def _audit(event, arguments):
    if event == "socket.connect" and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in (None, "", "localhost", "::1") and not str(host).startswith("127."):
        with open(os.environ["OFF_LOOPBACK_LOG"], "a") as log:
            log.write(f"{event} {host} by {sys.argv[0]}\n")
        raise OSError(f"{host} is not on loopback")


sys.addaudithook(_audit)
