"""meshcoord as users install it, with no framework. See install_environments.sh."""

import re

import pytest

from tests.support.harness import ROOT

pytestmark = pytest.mark.packaging


@pytest.fixture(params=["oldest", "newest", "git"])
def installed(request, lab):
    for name in ("agent", "client", "common", "coordinator", "hooks", "protos"):
        lab.write(f"{name}.py", "WHOSE = 'the user'")
    return ROOT / "build/environments" / request.param / "bin"


def test_a_job_runs_beside_the_users_own_modules(lab, installed):
    script = lab.script("""
        import importlib.util, os, agent, client, coordinator, cues, meshcoord
        assert not any(map(importlib.util.find_spec, ["torch", "jax", "numpy"]))
        with meshcoord.init(groups=False) as s:
            s.agree("modules", [agent.WHOSE, client.WHOSE, coordinator.WHOSE])
            s.step()
            assert (s.generation, s.rank) != (0, 3)
            s.barrier()
            cues.tell(home=meshcoord.__file__)
    """)
    serve = ("serve", "--listen", lab.address, "--http", "127.0.0.1:0")
    lab.start(installed / "coordinator", *serve).wait_for("listening on")
    flags = ("--coordinator", lab.address, "--job", "job", "--nnodes", 2, "--nproc-per-node", 2)
    agents = [lab.start(installed / "meshrun", *flags, "--max-restarts", 1, script) for _ in "ab"]
    for agent in agents:
        assert [str(installed.parent) in told["home"] for told in agent.exits(0).facts] == [
            True
        ] * 2
    for command, expected in (("status", "succeeded"), ("why", "rank 3 on host")):
        asking = lab.start(installed / "coordinator", command, "job", "--coordinator", lab.address)
        assert expected in asking.exits(0).out

    code = "import meshcoord, os; print(meshcoord.launch(lambda: os.environ['RANK'], devices=2))"
    assert lab.start(installed / "python", "-c", code).exits(0).out == "['0', '1']\n"


def test_a_missing_extra_is_named_with_its_install_command(lab, installed):
    serve = ("serve", "--listen", lab.address, "--store", "etcd://127.0.0.1:1")
    lab.start(installed / "coordinator", *serve).is_refused("pip install 'meshcoord[etcd]'")
    for extra in ("torch", "jax", "xla"):
        code = f"import meshcoord; meshcoord.init(runtime='{extra}')"
        failed = lab.start(installed / "python", "-c", code).exits(1)
        assert f"pip install 'meshcoord[{extra}]'" in failed.err


def test_every_package_is_typed_and_nothing_else_is_installed(installed):
    [record] = installed.parent.glob("lib/*/site-packages/meshcoord-*.dist-info/RECORD")
    packages = set(re.findall(r"(?m)^(\w+)[/.]", record.read_text()))
    assert packages == set(re.findall(r"(?m)^(meshcoord\w*)/py\.typed,", record.read_text()))
    assert len(packages) == 6
