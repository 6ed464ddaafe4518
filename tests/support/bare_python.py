"""A Python with meshcoord, and neither torch nor JAX.

Where torch is installed, meshrun imports it for the TCPStore. For a test whose script uses no
framework, that would be most of its time.
"""

import sys
import sysconfig
import venv
from pathlib import Path

from tests.support.harness import BIN


def make_bare_python(folder):
    """Returns its `bin`. Its packages are links to ours."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("torch", "jax")):
            (packages / entry.name).symlink_to(entry)
    python = folder / "bin" / Path(sys.executable).name
    for command in ("meshrun", "coordinator"):
        body = (BIN / command).read_text().partition("\n")[2]
        (folder / "bin" / command).write_text(f"#!{python}\n{body}")
        (folder / "bin" / command).chmod(0o755)
    return folder / "bin"
