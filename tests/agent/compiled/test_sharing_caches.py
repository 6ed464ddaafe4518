"""What goes from one host's compile cache to another's, and where it may land."""

import asyncio
import os
import socket
from dataclasses import replace

import pytest

from meshcoord_agent.compiled.caches import Caches
from meshcoord_agent.compiled.folders import Folder, find_folders
from meshcoord_agent.snapshots.peers import compiled_files
from meshcoord_agent.snapshots.peers.compiled_files import CacheSharing
from meshcoord_agent.snapshots.peers.listener import Listener
from meshcoord_agent.snapshots.store import PartStore
from meshcoord_protocol.compiled import EXECUTABLES, CompiledFile, GetCompiled
from meshcoord_protocol.snapshots import Peer
from tests.support.harness import PATIENCE


def put(path, data=b"code", age=60):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    os.utime(path, (path.stat().st_mtime - age,) * 2)
    return path


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def fetch(source, receiver):
    """Returns the warnings."""

    async def run():
        listening, has_fetched = socket.create_server(("127.0.0.1", 0)), asyncio.Event()
        sharing = CacheSharing(source, print)
        listener = Listener(PartStore(print), listening, "127.0.0.1", False, print, sharing)
        work = CacheSharing(receiver, said.append).keep_fetching
        task = asyncio.create_task(work(Peer("a", listener.endpoint), lambda _: has_fetched.set()))
        await asyncio.wait_for(has_fetched.wait(), PATIENCE)
        task.cancel()
        await listener.close()

    said = []
    asyncio.run(run())
    return said


@pytest.fixture
def hosts(tmp_path):
    return [Caches({"inductor": tmp_path / name}) for name in "ab"]


def test_only_finished_files_land_and_none_replaces_another(tmp_path, hosts):
    a, b = tmp_path / "a", tmp_path / "b"
    put(a / "xy/kernel.so").chmod(0o755)
    for name in ("locks/k", "k.lock", "xy/.1.2.tmp", "triton/tmp.pid_1/k.cubin", "own"):
        put(a / name)
    put(a / "just now", age=0), put(b / "own", b"its own")
    (a / "link").symlink_to(put(tmp_path / "secrets/key"))
    (a / "folder").symlink_to(tmp_path / "secrets")
    hosts[0].answer_worker(CompiledFile(EXECUTABLES, "jit_step", b"executable"))
    with put(a / "open").open("ab"):
        assert fetch(*hosts) == []
    fetch(*hosts)
    assert files_in(b) == {"xy/kernel.so": b"code", "own": b"its own"}
    assert os.access(b / "xy/kernel.so", os.X_OK)
    assert (
        hosts[1].answer_worker(GetCompiled(EXECUTABLES, "jit_step")).files[0].data == b"executable"
    )


def test_a_file_that_a_kill_may_have_cut_short_stays_where_it_is(tmp_path, hosts):
    put(tmp_path / "a/used", age=80), put(tmp_path / "a/cut", age=30)
    hosts[0]._started_at -= 100 * 10**9
    hosts[0].on_workers_killed(seconds_since_step=50)
    fetch(*hosts)
    assert list(files_in(tmp_path / "b")) == ["used"]


def test_a_file_that_has_changed_on_its_way_is_left_out(tmp_path, hosts, monkeypatch):
    async def give_damaged(*arguments):
        answer = await give(*arguments)
        return replace(answer, files=tuple(replace(f, data=f.data[:-1]) for f in answer.files))

    give = compiled_files.CacheSharing.give
    monkeypatch.setattr(CacheSharing, "give", give_damaged)
    put(tmp_path / "a/kernel.so")
    assert "has changed on its way" in fetch(*hosts)[0]
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("path", ["../out/x", "/tmp/x", "a/../../out/x", "link/x", "", "a\0"])
def test_no_path_leads_out_of_a_cache(tmp_path, path):
    put(tmp_path / "out/x"), put(tmp_path / "cache/a/y")
    (tmp_path / "cache/link").symlink_to(tmp_path / "out")
    before, folder = files_in(tmp_path), Folder("inductor", tmp_path / "cache", ())
    with pytest.raises((PermissionError, NotADirectoryError)):
        folder.add(CompiledFile("inductor", f"{path}2" * bool(path), b"code"))
    with pytest.raises((PermissionError, NotADirectoryError)):
        folder.read(path)
    assert files_in(tmp_path) == before


@pytest.mark.torch
def test_inductors_folder_is_where_torch_has_it():
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    assert str(find_folders({})["inductor"]) == default_cache_dir()
