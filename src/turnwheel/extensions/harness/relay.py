"""The MCP server that a harness starts. It only joins its standard streams to the bridge, so it needs no package."""

import contextlib
import os
import socket
import sys
import threading

TOKEN_VARIABLE = "TURNWHEEL_BRIDGE_TOKEN"


def _send(bridge: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 65536):
            bridge.sendall(data)
        bridge.shutdown(socket.SHUT_WR)


def _relay(port: int) -> None:
    with socket.create_connection(("127.0.0.1", port)) as bridge:
        bridge.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bridge.sendall(f"{os.environ[TOKEN_VARIABLE]}\n".encode())
        threading.Thread(target=_send, args=(bridge,), daemon=True).start()
        with contextlib.suppress(OSError):
            while data := bridge.recv(65536):
                sys.stdout.buffer.write(data)
                sys.stdout.buffer.flush()


if __name__ == "__main__":
    _relay(int(sys.argv[1]))
