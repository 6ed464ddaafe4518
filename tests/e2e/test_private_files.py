"""No other user can read what we create, whatever the umask."""

import signal
from pathlib import Path

import pytest


def readable_by_others(*paths):
    assert paths
    return [path for path in paths if path.stat().st_mode & 0o077]


@pytest.mark.frameworks(False)
def test_a_store_is_private_and_an_old_one_becomes_so(lab):
    flags = ("serve", "--listen", lab.address)
    coordinator = lab.coordinator(*flags, umask=0)
    coordinator.wait_for("listening on")
    files = list((folder := lab.home / ".local/state/meshcoord").iterdir())
    assert (len(files), readable_by_others(folder, *files)) == (4, [])
    coordinator.signal(signal.SIGKILL), coordinator.exits(-signal.SIGKILL)
    for file in files:
        file.chmod(0o644)
    lab.coordinator(*flags).wait_for("listening on")
    assert readable_by_others(*files) == []


@pytest.mark.faults
@pytest.mark.parametrize("flags", [["--log-dir", "logs/new"], []], ids=["--log-dir", "temporary"])
def test_logs_stacks_and_dumps_are_private_and_the_scripts_files_are_as_before(lab, flags):
    script = lab.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo"), open("checkpoint", "w").close()
        dist.barrier() if dist.get_rank() else dist.all_gather_object([0, 0], 0)
    """)
    variables = {"TORCHELASTIC_ERROR_FILE": str(error := lab.folder / "error.json")}
    lab.meshrun("--nproc-per-node", 2, "--tee", 3, *flags, script, env=variables, umask=0).exits(1)
    made = [*lab.folder.glob("logs/**/*"), *Path(lab.environment["TMPDIR"]).glob("meshrun*/**/*")]
    assert {"stdout.log", "stacks_rank_0-1.txt", "gloo_trace_rank_0"} <= {
        each.name for each in made
    }
    assert readable_by_others(error, *made) == []
    assert (lab.folder / "checkpoint").stat().st_mode & 0o777 == 0o666
