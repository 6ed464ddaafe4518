"""What counts as a save. `tests/e2e` has the scripts' own ways of saving."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from meshcoord_agent.workers.saves import SaveWatch


@pytest.mark.parametrize("is_ours", [True, False])
def test_a_threads_write_is_a_save_unless_it_is_our_dump(tmp_path, is_ours):
    with ThreadPoolExecutor(1) as pool:
        pid, thread = os.getpid(), pool.submit(threading.get_native_id).result()
        watch = SaveWatch({pid: thread} if is_ours else {})
        watch.look([pid], 0, 0)
        pool.submit((tmp_path / "dump").write_bytes, bytes(2**24)).result()
        watch.look([pid], 0, 0)
    assert watch.is_saving([], may_pause=True) != is_ours
