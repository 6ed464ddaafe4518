"""A copy waits while another connection has bytes for the same link, but not for ever."""

import os
import socket
from types import SimpleNamespace

import pytest

from meshcoord_agent.network import right_of_way
from meshcoord_agent.network.tcp_sockets import TcpSocket, tcp_sockets
from tests.support.harness import wait_until

OURS = TcpSocket(1, b"here", b"peer", 10**6, 0, False)


@pytest.mark.parametrize(
    ("other", "moves_until", "waits"),
    [
        (OURS._replace(inode=2), 9, 2.0),
        (OURS._replace(inode=2), 0, 1.0),
        (OURS._replace(inode=2, waiting=100), 9, 0),
        (OURS._replace(inode=2, here=b"another link"), 9, 0),
        (OURS._replace(inode=2, there=b"here"), 9, 0),
        (OURS, 9, 0),
    ],
    ids=["a transfer", "a stuck one", "a message", "elsewhere", "local", "our own"],
)
def test_how_long_it_waits_for(monkeypatch, other, moves_until, waits):
    clock = SimpleNamespace(now=0.0, thread_time=float)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda s: setattr(clock, "now", clock.now + s)

    def sockets():
        return [OURS, other._replace(moved=int(10**6 * min(clock.now, moves_until)))]

    monkeypatch.setattr(right_of_way, "time", clock)
    monkeypatch.setattr(right_of_way, "tcp_sockets", sockets)
    (link := right_of_way.RightOfWay()).bulk.add(OURS.inode)
    link.wait()
    assert clock.now == pytest.approx(waits, abs=0.05)


def test_the_kernels_figures_are_read_rightly():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
    ):
        sender.setblocking(False)
        sent = sender.send(bytes(2**26))

        def figures(connection):
            inode = os.fstat(connection.fileno()).st_ino
            return next(each for each in tcp_sockets() if each.inode == inode)

        wait_until(lambda: figures(sender).waiting + figures(receiver).moved == sent)
        assert figures(sender).waiting > 0 < figures(receiver).moved
        assert figures(sender).there.endswith(socket.inet_aton("127.0.0.1"))
