"""One script and one command line, under torchrun and under meshrun."""

import json
import re
import shlex
import shutil
import sys

import pytest

from tests.support.harness import BIN, free_port

pytestmark = pytest.mark.ecosystem

SCRIPT = """
    import json, os, sys
    with open(f"seen-{os.environ['RANK']}.json", "w") as file:
        json.dump({"argv": sys.argv, "name": __name__, "environment": dict(os.environ)}, file)
    os.write(1, f"out {os.environ['RANK']}\\nout apple\\n".encode())
    os.write(2, f"err {os.environ['RANK']}\\n".encode())
"""
# docs/torchrun.md gives the reason for each.
MAY_DIFFER = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
OURS = {"MESHCOORD_AGENT", "GLOO_SOCKET_IFNAME", "PYTHONPATH", "TORCH_FR_BUFFER_SIZE"}
OURS |= {"MESHCOORD_AGENT_RUNTIME_IS_DEFAULT"}


def observe(lab, launcher, line, variables, hosts):
    """All that a script or its user could see of a launch."""
    port, folder = free_port(), lab.folder
    agents = [
        lab.start(
            BIN / launcher,
            *shlex.split(line.format(port=port, host=host, folder=folder)),
            env={name: value.format(port=port, host=host) for name, value in variables.items()},
        )
        for host in range(hosts)
    ]
    shown = [
        sorted(re.findall(r"(?m)^.*\b(?:out|err) (?:\d|apple)$", text))
        for text in ("".join(a.exits(0).out for a in agents), "".join(a.err for a in agents))
    ]

    def general(text):
        return re.sub(r"logs/[^/]*_\w{8}", "logs/RUN", str(text)).replace(str(port), "PORT")

    workers = {}
    for file in folder.glob("seen-*"):
        seen = workers[file.name] = json.loads(file.read_text())
        seen["environment"] = {name: general(value) for name, value in seen["environment"].items()}
        file.unlink()
    logs = {
        general(path): path.is_file() and sorted(path.read_text().splitlines())
        for path in folder.glob("logs/**/*")
        if not path.match("logs/run-*.json")  # The run's record is ours alone.
    }
    shutil.rmtree(folder / "logs", ignore_errors=True)
    return workers, shown, logs


TWO = "--nnodes 2 --nproc-per-node 2"
LINES = [
    ("train.py", {}, 1, ()),
    ("--standalone --nproc_per_node=3 --max_restarts 2 train.py --nnodes 9 -m -h", {}, 1, ()),
    ("--nproc-per 2 --role trainer -m train --tee=x --id ${{local_rank}} -- last", {}, 1, ()),
    ("--nproc-per-node cpu --no-python python train.py x", {"OMP_NUM_THREADS": "3"}, 1, ()),
    ("--nproc-per-node auto --run-path {folder}/train.py x", {}, 1, ()),
    ("train.py", {"PYTHON_EXEC": sys.executable.replace("/bin/", "/bin/../bin/")}, 1, ()),
    ("--nproc-per-node 2 --master-port {port} train.py", {}, 1, ("MASTER_ADDR", "MASTER_PORT")),
    ("--monitor-interval 1 --start-method fork --signals-to-handle SIGUSR1 train.py", {}, 1, ()),
    (
        "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint localhost:{port} --rdzv-id gpt "
        "--log-dir logs --redirects 3 train.py",
        {},
        1,
        ("TORCHELASTIC_RUN_ID",),
    ),
    (
        "--nproc-per-node 3 --log_dir {folder}/logs -r 0:1,2:2 -t 1:3,2:1 "
        "--duplicate-stdout-filters apple,pear train.py",
        {},
        1,
        ("TORCHELASTIC_ERROR_FILE",),
    ),
    (
        "--nproc-per-node 3 --log-dir logs --tee 1 --local-ranks-filter 0,2 train.py",
        {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "<${{role_name}} ${{rank}}> "},
        1,
        (),
    ),
    (
        f"{TWO} --node-rank {{host}} --master-addr 127.0.0.1 --master-port {{port}} "
        "--role role{host} train.py {host}",
        {},
        2,
        ("MASTER_ADDR", "MASTER_PORT"),
    ),
    # As TorchX writes it.
    (
        "--rdzv_backend c10d --rdzv_endpoint localhost:0 --rdzv_id gpt --nnodes 1 "
        "--nproc_per_node 2 --tee 3 --role '' --log-dir logs train.py ''",
        {},
        1,
        ("TORCHELASTIC_RUN_ID",),
    ),
    (
        "--rdzv-endpoint '' --rdzv-conf '' --log-dir '' --local-addr '' --master-addr '' "
        "--local-ranks-filter '' --virtual-local-rank train.py",
        {"PET_ROLE": "", "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "", "MASTER_ADDR": ""},
        1,
        (),
    ),
    (
        "--rdzv-endpoint 127.0.0.1:{port} --rdzv-conf join_timeout=x train.py",
        {},
        1,
        ("MASTER_PORT",),
    ),
    (
        f"{TWO} --rdzv-backend c10d --rdzv-endpoint {{folder}}/f{{port}} --local-addr 127.0.0.1 "
        "--rdzv-conf \"store_type=file,'join_timeout=80,timeout=80'\" train.py",
        {},
        2,
        (),
    ),
    (
        f"{TWO} --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{{port}} --rdzv-id gpt "
        "--local-addr 127.0.0.1 --rdzv-conf join_timeout=80,last_call_timeout=1 train.py",
        {},
        2,
        ("TORCHELASTIC_RUN_ID", "MASTER_ADDR"),
    ),
    (
        "train.py",
        {
            "PET_NNODES": "2",
            "PET_NPROC_PER_NODE": "auto",
            "PET_NODE_RANK": "{host}",
            "PET_MASTER_ADDR": "127.0.0.1",
            "PET_MASTER_PORT": "{port}",
            "PET_MAX_RESTARTS": "4",
            "PET_MODULE": "0",
            "WORLD_SIZE": "99",
        },
        2,
        ("MASTER_ADDR", "MASTER_PORT"),
    ),
]


@pytest.mark.parametrize(("line", "variables", "hosts", "also_equal"), LINES)
def test_a_script_cannot_tell_the_launchers_apart(lab, line, variables, hosts, also_equal):
    lab.script(SCRIPT)
    del lab.environment["MESHCOORD_RESTART_BACKOFF"]
    theirs, ours = (observe(lab, name, line, variables, hosts) for name in ("torchrun", "meshrun"))
    for workers, *_ in (theirs, ours):
        for seen in workers.values():
            assert set(seen["environment"]) >= MAY_DIFFER
            for name in MAY_DIFFER.difference(also_equal) | OURS:
                seen["environment"].pop(name, None)
    assert ours == theirs
    assert "seen-0.json" in ours[0]


def test_we_have_every_flag_and_variable_that_torchrun_has():
    from torch.distributed.run import get_args_parser

    from meshcoord_agent.cli import meshrun

    ours = {flag: option for option in meshrun.params for flag in option.opts}
    for action in get_args_parser()._actions[1:]:
        for flag in action.option_strings:
            option = ours[flag.replace("_", "-")]
            assert f"PET_{action.dest.upper()}" in option.envvar
            assert option.is_flag == (action.nargs == 0)


def test_record_writes_its_file_and_the_cause_reaches_the_agents_own(lab):
    script = lab.script("""
        import os, sys
        from torch.distributed.elastic.multiprocessing.errors import record

        @record
        def main():
            sys.stderr = open(os.devnull, "w")
            assert os.environ["RANK"] != "1", "bad batch"

        main()
    """)
    flags = ("--nproc-per-node", 2, "--log-dir", "logs")
    agent = lab.meshrun(*flags, script, env={"TORCHELASTIC_ERROR_FILE": "agent.json"}).exits(1)
    assert "raised AssertionError: bad batch" in agent.err
    [workers] = lab.folder.glob("logs/*/attempt_0/1/error.json")
    for file in (workers, lab.folder / "agent.json"):
        error = json.loads(file.read_text())["message"]
        assert "bad batch" in error["message"]
        assert "line 7, in main" in error["extraInfo"]["py_callstack"]
