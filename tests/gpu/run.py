"""`make test-gpu`: run this folder's tests in the calling Python, with nothing installed into it.

It needs no network. An environment in build/gpu sees that Python's packages, this checkout, and
the wheels that `make gpu-wheels` has fetched. Other arguments go to pytest.
"""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
HOME, WHEELS = ROOT / "build/gpu", ROOT / "build/wheels"
SOURCE = [ROOT / name for name in ("agent", "client", "common", "coordinator", "hooks", "protos")]
COMMANDS = {"meshrun": "meshcoord_agent.cli", "coordinator": "meshcoord_coordinator.cli.main"}
NEEDS = (
    "import cryptography.x509, grpc_health, grpc_reflection, hypothesis, pynvml, pytest_timeout, "
    "xdist, xxhash, meshcoord"
)


def make_environment():
    shutil.rmtree(HOME, ignore_errors=True)
    venv.create(HOME, symlinks=True)
    python = HOME / "bin/python"
    packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": HOME}))
    carried = HOME / "carried/site-packages"
    for wheel in WHEELS.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(carried)
    folders = [*SOURCE, *filter(None, sys.path[1:]), carried]
    (packages / "paths.pth").write_text("".join(f"{folder}\n" for folder in folders))
    for name, module in COMMANDS.items():
        (HOME / "bin" / name).write_text(f"#!{python}\nfrom {module} import main\nmain()\n")
        (HOME / "bin" / name).chmod(0o755)
    return python


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=ROOT / "build/gpu-report.md")
    ours, pytests = parser.parse_known_args()
    python = make_environment()
    if subprocess.run([python, "-c", NEEDS]).returncode:
        sys.exit("Run `make gpu-wheels` where there is a network, and bring build/wheels along.")
    variables = {"TESTS_DEVICE": ours.device, "TESTS_REPORT": str(ours.report.resolve())}
    # The machine's own plugins have no part in this.
    variables["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    plugins = ("-p", "pytest_timeout", "-p", "xdist")
    command = [python, "-m", "pytest", *plugins, "tests/gpu", "--tb=short", *pytests]
    sys.exit(subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode)


if __name__ == "__main__":
    main()
