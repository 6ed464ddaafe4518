import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshcoord_common.schedulers import detect
from meshcoord_protocol.errors import UsageError
from tests.support.fuzzing import made_of, refusal_allowed

SLURM = (
    "SLURM_JOB_ID=7 SLURM_STEP_ID=1 SLURM_JOB_NODELIST=n[01-09] SLURM_STEP_NODELIST=n[02-03].x "
    "SLURM_NODEID=1"
)
MPI = "OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_RANK=1"
WORKERS = "XRT_WORKERS=w:0;grpc://a:1|w:1;b:1"
GPU_0 = "XRT_DEVICE_MAP=GPU:0;/job:w/replica:0/task:0/device:XLA_GPU:0"


def read(text):
    return detect(dict(pair.split("=", 1) for pair in text.split()))


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (
            f"{SLURM} SLURM_RESTART_COUNT=2 SLURM_GPUS_ON_NODE=4 SLURM_TOPOLOGY_ADDR=s0.s1.n03.x "
            "SLURM_TOPOLOGY_ADDR_PATTERN=switch.switch.node",
            {"hosts": ("n02.x", "n03.x"), "index": 1, "job": "slurm-7.1.2", "devices": (4, 4)}
            | {"first_machine": "n02.x", "topology": "s0/s1", "runs_everywhere": True},
        ),
        (
            f"{SLURM} SLURM_STEP_TASKS_PER_NODE=2(x2) SLURM_LOCALID=1",
            {"hosts": ("n02.x", "n02.x-2", "n03.x", "n03.x-2"), "index": 3},
        ),
        ("SLURM_JOB_NODELIST=n[1-2] SLURM_NODEID=0", {"runs_everywhere": False}),
        (f"{MPI} {SLURM}", {"source": "Open MPI", "index": 1, "first_machine": "n01"}),
        (f"{MPI} OMPI_COMM_WORLD_LOCAL_SIZE=2", {"first_machine": "127.0.0.1"}),
        (
            "JOB_COMPLETION_INDEX=1 JOB_COMPLETIONS=2 HOSTNAME=gpt-1",
            {"hosts": ("gpt-0", "gpt-1"), "index": 1, "job": "gpt", "first_machine": "gpt-0.gpt"},
        ),
        (
            "JOB_COMPLETION_INDEX=0 JOB_COMPLETIONS=2 HOSTNAME=set-w-1-0 JOBSET_NAME=set "
            "JOB_INDEX=1 REPLICATED_JOB_REPLICAS=2 JOBSET_RESTART_ATTEMPT=3",
            {"index": 2, "job": "set-w.3", "first_machine": "set-w-0-0.set"},
        ),
        (
            "TPU_WORKER_HOSTNAMES=a,b TPU_WORKER_ID=1 TPU_CHIPS_PER_HOST_BOUNDS=2,2,1 "
            "TPU_ACCELERATOR_TYPE=tpu7x-16 JOB_COMPLETION_INDEX=1",
            {"hosts": ("a", "b"), "index": 1, "devices": (8, 8), "first_machine": "a"},
        ),
        ("TPU_WORKER_HOSTNAMES=localhost HOSTNAME=gpt-0", {"job": "tpu-gpt-0"}),
        (
            "TPU_WORKER_HOSTNAMES=c,d TPU_WORKER_ID=0 MEGASCALE_NUM_SLICES=2 MEGASCALE_SLICE_ID=1 "
            "MEGASCALE_COORDINATOR_ADDRESS=a:8080",
            {"index": 2, "first_machine": "a"},
        ),
        (
            "XRT_WORKERS=localservice:0;grpc://localhost:40934 GPU_NUM_DEVICES=1 "
            "XRT_DEVICE_MAP=CPU:0;/job:localservice/replica:0/task:0/device:XLA_CPU:0",
            {"hosts": ("localhost",), "index": 0, "devices": (1,)},
        ),
        (
            "XRT_TPU_CONFIG=w;0;a:8470|w;1;b:8470 XRT_LOCAL_WORKER=w:1",
            {"index": 1, "devices": (8, 8)},
        ),
        (f"XRT_WORKERS=w;a:1 {GPU_0}", {"devices": (1,)}),
        ("TPU_NUM_DEVICES=4", {"hosts": ("localhost",), "devices": (4,)}),
    ],
)
def test_each_source(variables, expected):
    cluster = read(variables)
    assert {key: getattr(cluster, key) for key in expected} == expected


def test_pjrt_turns_xrt_off():
    assert read("PJRT_DEVICE=CPU GPU_NUM_DEVICES=2") is None


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        (f"{SLURM} SLURM_NODEID=2", "SLURM_NODEID is '2', but must be a number from 0 to 1"),
        (f"{SLURM} SLURM_STEP_NUM_NODES=3", "SLURM_STEP_NUM_NODES is 3, but"),
        (f"{SLURM} SLURM_STEP_TASKS_PER_NODE=1", "must cover 2 nodes"),
        ("OMPI_COMM_WORLD_SIZE=2", "OMPI_COMM_WORLD_RANK is not set"),
        ("JOB_COMPLETION_INDEX=1 JOB_COMPLETIONS=2 HOSTNAME=gpt", "must end in -1"),
        ("TPU_WORKER_HOSTNAMES=a:80", "must be like host0,host1"),
        ("XRT_WORKERS=localhost:1", "each must be like localservice:0;grpc://HOST:40934"),
        ("XRT_WORKERS=w:0;a:1|w:0;b:1", "names a worker twice"),
        ("GPU_NUM_DEVICES=two", "GPU_NUM_DEVICES is 'two'"),
        ("GPU_NUM_DEVICES=1 TPU_NUM_DEVICES=1", "are both set"),
        (f"XRT_WORKERS=w;a:1 {GPU_0} GPU_NUM_DEVICES=2", r"XRT_DEVICE_MAP gives \[1\]"),
        (f"{WORKERS} {GPU_0}", "must give every task"),
        (f"{WORKERS} XRT_LOCAL_WORKER=w:2", "must be a listed NAME:TASK"),
    ],
)
def test_a_bad_value_is_named_with_the_expected_form(variables, complaint):
    with pytest.raises(UsageError, match=complaint):
        read(variables)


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
def test_any_schedulers_variables_are_read_or_refused(variables, data):
    name = data.draw(st.sampled_from(sorted(variables)))
    value = variables[name]
    start = data.draw(st.integers(0, len(value)))
    splice = data.draw(made_of(",", "(x", ")", "|", ";", ":", ".", "[", "]", "-"))
    changed = value[:start] + splice + value[data.draw(st.integers(start, len(value))) :]
    with refusal_allowed():
        if (cluster := detect(variables | {name: changed})) and cluster.hosts:
            assert (cluster.index or 0) < len(cluster.hosts)
