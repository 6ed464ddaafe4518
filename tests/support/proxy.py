"""A TCP proxy on loopback, such as a load balancer in front of a coordinator."""

import contextlib
import socket
import threading


class Proxy:
    def __init__(self, upstream, on_connect=lambda: None):
        # One for each connection, of which the last is for all that follow.
        self.upstreams = [upstream]
        self._on_connect = on_connect
        self._server = socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.getsockname()[1]}"
        self.is_up = True
        self._open = []
        threading.Thread(target=self._accept, daemon=True).start()

    def close_connections(self):
        connections, self._open = self._open, []
        for connection in connections:
            with contextlib.suppress(OSError), connection:
                connection.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown(socket.SHUT_RDWR)
        self._server.close()
        self.close_connections()

    def _accept(self):
        while True:
            try:
                client, _ = self._server.accept()
            except OSError:
                return
            if not self.is_up:
                client.close()
                continue
            self._on_connect()
            upstream = self.upstreams.pop(0) if self.upstreams[1:] else self.upstreams[0]
            with contextlib.suppress(OSError):
                self._open.append(client)
                self._open.append(server := socket.create_connection(upstream.split(":")))
                for ends in ((client, server), (server, client)):
                    threading.Thread(target=_copy, args=ends, daemon=True).start()


def _copy(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(2**16):
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
