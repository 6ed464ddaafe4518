"""A coordinator that starts along with its agents makes its token while they dial it."""

import contextlib

from tests.support.proxy import Proxy


def test_a_token_that_appears_during_an_attempt_is_used_for_the_next(lab):
    lab.serve(env={"MESHCOORD_TOKEN": "late"})
    file = lab.folder / "token"
    with contextlib.closing(Proxy(lab.address, lambda: file.write_text("late"))) as proxy:
        flags = (f"--coordinator={proxy.address}", f"--token-file={file}")
        lab.meshrun(*flags, lab.script("pass")).exits(0)
