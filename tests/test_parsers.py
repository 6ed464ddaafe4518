"""Whatever a parser of ours is given, it reads it or refuses it clearly. It never falls over."""

import contextlib
import ipaddress
from urllib.parse import quote

import click
import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_agent.config import rdzv_conf, torchrun_flags
from meshcoord_agent.core import exit_diagnosis
from meshcoord_agent.devices.cuda import visible_gpus
from meshcoord_agent.devices.nvml import Gpu
from meshcoord_agent.preload import command, select
from meshcoord_agent.workers import stack_parsing
from meshcoord_common.cli import commandline
from meshcoord_common.rpc import credentials
from meshcoord_common.schedulers import detect
from meshcoord_common.schedulers.hostfile import read_hostfile
from meshcoord_coordinator.stores.etcd.url import EtcdUrl
from meshcoord_protocol import codec, framing
from meshcoord_protocol.address import Address, parse_addresses
from meshcoord_protocol.agent import AgentMessage
from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.failure import FailureKind
from meshcoord_protocol.job import Runtime
from meshcoord_protocol.storage import Record
from meshcoord_protocol.worker import WorkerRequest


def made_of(*pieces):
    """Text that gets deep into a grammar, which random text wouldn't."""
    numbers = st.sampled_from(["0", "1", "2", "08", "-1", "65536", "9" * 5000, "²", "٣"])
    piece = st.sampled_from(pieces) | numbers | st.text(max_size=1)
    return st.lists(piece, max_size=10).map("".join)


def refusal_allowed():
    return contextlib.suppress(UsageError, click.BadParameter)


@given(made_of("node", ".", ":", "[", "]", "::1", ",", " ", "%"))
def test_addresses_read_back_the_same(text):
    with refusal_allowed():
        addresses = parse_addresses(text)
        assert parse_addresses(",".join(map(str, addresses))) == addresses


@given(st.ip_addresses(), st.integers(0, 2**16 - 1))
def test_every_ip_is_an_address(ip, port):
    assert ipaddress.ip_address(Address.parse(str(Address(str(ip), port))).host) == ip


@given(made_of("user", ":", "@", "a:2379", ",", "/", "%", "[::1]"))
def test_a_store_url_reads_back_the_same_less_its_login(text):
    with refusal_allowed():
        url = EtcdUrl.parse(f"etcd://{text}")
        again = EtcdUrl.parse(str(url))
        assert (again.endpoints, again.prefix, again.user) == (url.endpoints, url.prefix, "")


@given(st.text(min_size=1).filter(str.isprintable))
def test_any_password_can_be_written_and_is_never_shown(password):
    url = EtcdUrl.parse(f"etcd://me:secret{quote(password, safe='')}@a,b:1/p")
    assert url.password == f"secret{password}"
    assert "secret" not in f"{url} {url!r}"


@given(made_of(":", " ", ".", "e", "inf", "nan", "_"))
def test_numbers_on_the_command_line(text):
    with refusal_allowed():
        assert min(torchrun_flags.host_range(text)) >= 0
    with refusal_allowed():
        assert 0 < commandline.seconds(text) < float("inf")


@given(made_of(",", ":", "=", "auto", "SIGUSR1", "is_host", "join_timeout", " "))
def test_torchruns_flags(text):
    for name in ("device_count", "streams", "local_ranks", "filters", "signals"):
        with refusal_allowed():
            assert getattr(torchrun_flags, name)(text) is not None
    with refusal_allowed():
        assert rdzv_conf.read_rdzv_conf(torchrun_flags.settings(text), print).join_timeout > 0


@given(made_of("n", "[1-3]", " ", "\n", "slots=", "topology=", "z/r", ":", "#", "\ufeff", "\r"))
def test_hostfiles(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "hosts").write_text(text)
    with refusal_allowed():
        hosts = read_hostfile(file, None)
        assert len({host.id for host in hosts}) == len(hosts) > 0


SCHEDULERS = [
    {
        "SLURM_STEP_NODELIST": "n[1-2]",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_NODEID": "1",
        "SLURM_LOCALID": "0",
        "SLURM_GPUS_ON_NODE": "8",
        "SLURM_TOPOLOGY_ADDR": "s.n2",
        "SLURM_TOPOLOGY_ADDR_PATTERN": "switch.node",
    },
    {"OMPI_COMM_WORLD_SIZE": "2", "OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_LOCAL_SIZE": "1"},
    {"JOB_COMPLETION_INDEX": "1", "JOB_COMPLETIONS": "2", "HOSTNAME": "j-1", "JOB_INDEX": "0"},
    {"TPU_WORKER_HOSTNAMES": "a,b", "TPU_WORKER_ID": "1", "TPU_CHIPS_PER_HOST_BOUNDS": "2,2,1"},
    {
        "XRT_WORKERS": "localservice:0;grpc://a:1",
        "XRT_DEVICE_MAP": "GPU:0;/job:localservice/replica:0/task:0/device:XLA_GPU:0",
        "XRT_LOCAL_WORKER": "localservice:0",
    },
]


@pytest.mark.parametrize("variables", SCHEDULERS, ids=min)
@given(data=st.data())
def test_schedulers_variables(variables, data):
    name = data.draw(st.sampled_from(sorted(variables)))
    value = variables[name]
    start = data.draw(st.integers(0, len(value)))
    splice = data.draw(made_of(",", "(x", ")", "|", ";", ":", ".", "[", "]", "-"))
    changed = value[:start] + splice + value[data.draw(st.integers(start, len(value))) :]
    with refusal_allowed():
        if (cluster := detect(variables | {name: changed})) and cluster.hosts:
            assert (cluster.index or 0) < len(cluster.hosts)


@given(made_of(",", " ", "GPU-", "aa", "MIG-", "+"))
def test_cuda_visible_devices(text):
    gpus = [Gpu("GPU-aa"), Gpu("GPU-ab"), Gpu("GPU-b")]
    visible = [gpu for _, gpu in visible_gpus(text, gpus)]
    assert len(set(visible) & set(gpus)) == len(visible)


@pytest.mark.parametrize("kind", [AgentMessage, WorkerRequest, Record])
@given(data=st.binary(max_size=40))
def test_bytes_from_the_wire_or_a_store(kind, data):
    with refusal_allowed():
        assert framing.body_length(data[:4]) <= 2**22
    with refusal_allowed():
        assert isinstance(codec.from_bytes(kind, data), kind)


@given(st.binary(max_size=20))
def test_token_files(tmp_path_factory, data):
    (file := tmp_path_factory.getbasetemp() / "token").write_bytes(data)
    with refusal_allowed():
        assert credentials.find_token(file).isascii()


@given(made_of("Traceback (most recent call last):\n", "  File", "\n", "\r", "E: x", "\x1b[1m"))
def test_a_workers_last_output(text):
    output = text.encode()
    assert exit_diagnosis.diagnose(1, output).detail.isprintable()
    lines = exit_diagnosis.last_lines(output, output, FailureKind.EXCEPTION)
    assert all(line.isprintable() for line in lines)


@given(made_of("f", "\\x00", "\\ud800", "\\U00110000", '"', "\n"), made_of("1"))
def test_stack_dumps(name, line):
    for frame in stack_parsing.read_frames(f'  File "{name}", line {line} in {name}\n'):
        assert codec.from_bytes(type(frame), codec.to_bytes(frame)).file.isprintable()


@given(
    made_of("import torch\n", "import os\n", "os.environ['A']", " = ", "if x:\n ", "(", ")", "\n")
)
def test_scripts(tmp_path_factory, text):
    (file := tmp_path_factory.getbasetemp() / "train.py").write_text(text)
    preloads = select.plan_preloads(command.script(str(file), []), Runtime.TORCH, {})
    assert {preload.module for preload in preloads} <= {"numpy", "torch"}
