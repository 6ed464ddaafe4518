"""Cgroups for a node: one in each hierarchy of cgroup v1, below ours so that our limits hold."""

import contextlib
from pathlib import Path

from tests.support.harness import wait_until


def our_cgroups():
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    return {
        controllers: Path("/sys/fs/cgroup", controllers.removeprefix("name="), path.lstrip("/"))
        for _, controllers, path in lines
        if controllers
    }


class Cgroups:
    def __init__(self, name):
        self._folders = [parent / name for parent in our_cgroups().values()]
        for folder in self._folders:
            folder.mkdir()
            # A new cpuset has no CPU and no memory.
            for file in (folder / "cpuset.cpus", folder / "cpuset.mems"):
                if file.exists():
                    file.write_text((folder.parent / file.name).read_text())

    @property
    def prefix(self):
        """For a command to run in them."""
        entering = "".join(f"echo $$ > {folder}/cgroup.procs; " for folder in self._folders)
        return "sh", "-ec", f'{entering}exec "$@"', "sh"

    def remove(self):
        def are_gone():
            for folder in filter(Path.exists, self._folders):
                for each in sorted(folder.glob("**/"), reverse=True):
                    with contextlib.suppress(OSError):  # Its last process has yet to go.
                        each.rmdir()
            return not any(map(Path.exists, self._folders))

        wait_until(are_gone, "the cgroups to be empty")
