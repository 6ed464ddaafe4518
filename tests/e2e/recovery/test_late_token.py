"""A coordinator that starts along with its agents makes its token while they dial it."""

import contextlib
import select
import socket
import threading

from meshcoord_protocol.address import Address
from tests.support.harness import PATIENCE


def test_a_token_that_appears_during_an_attempt_is_used_for_the_next(lab):
    lab.serve(env={"MESHCOORD_TOKEN": "late"})
    there, file = Address.parse(lab.address), lab.folder / "token"

    def relay(listener):
        while True:
            try:
                caller, _ = listener.accept()
            except OSError:
                return
            file.write_text("late")
            threading.Thread(target=pass_on, args=[caller], daemon=True).start()

    def pass_on(caller):
        server = socket.create_connection((there.host, there.port))
        with caller, server, contextlib.suppress(OSError):
            while ready := select.select([caller, server], [], [], PATIENCE)[0]:
                if not (data := ready[0].recv(2**16)):
                    return
                (server if ready[0] is caller else caller).sendall(data)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        flags = (f"--coordinator=127.0.0.1:{listener.getsockname()[1]}", f"--token-file={file}")
        try:
            lab.meshrun(*flags, lab.script("pass")).exits(0)
        finally:
            listener.shutdown(socket.SHUT_RDWR)
