"""Which runtimes, modes, devices and kinds of group go together. Every side refuses alike."""

from meshcoord_protocol.errors import UsageError
from meshcoord_protocol.job import DeviceKind, JobSpec, Mode, Runtime
from meshcoord_protocol.mesh import INFERRED

LAZY_WITH_SPLIT = (
    "a lazy group can't be split. Every rank must take part in a split at the same moment, "
    "and a lazy group connects whenever its own members first use it."
)
POD_ADVICE = "Give every host --nnodes, and worker 0's address as --rdzv-endpoint."
XLA_ON_CPU = (
    "PyTorch/XLA can't run {processes} processes on CPU: its collectives would silently return "
    "each one's own value.\nUse one host in mode spmd, or a TPU."
)


def default_mode(runtime: Runtime) -> Mode:
    return Mode.PER_DEVICE if runtime is Runtime.TORCH else Mode.SPMD


def check_spec(spec: JobSpec) -> None:
    if spec.eager is False and spec.split:
        raise UsageError(f"--lazy with --split: {LAZY_WITH_SPLIT}")
    if spec.split and spec.runtime is not Runtime.TORCH:
        raise UsageError(f"--split is for torch's process groups; {spec.runtime} makes its own.")
    if spec.auto_sharding and spec.runtime is not Runtime.XLA:
        raise UsageError(f"--auto-sharding is for --runtime xla, and this is {spec.runtime}.")
    if spec.is_elastic and INFERRED not in spec.mesh.shape:
        raise UsageError(
            f"--nnodes {spec.min_nodes}:{spec.nnodes} needs an axis to grow and shrink along, and "
            f"mesh {spec.mesh} has none.\nGive one axis the size -1."
        )
    if spec.is_elastic and spec.device is DeviceKind.TPU:
        raise UsageError("a TPU slice can't grow or shrink. Give --nnodes one number.")
    if spec.device is DeviceKind.TPU and spec.runtime is Runtime.TORCH:
        raise UsageError(
            "torch alone can't drive a TPU. Use --runtime xla or jax, or --device cpu."
        )


def check_mode(spec: JobSpec, mode: Mode, devices: int, not_per_device: str = "") -> None:
    """Refuse a mode in which this job, with this many devices in all, would not work."""
    if spec.runtime is Runtime.TORCH and mode is Mode.SPMD:
        raise UsageError(
            "torch runs one process for each device. Mode spmd is for --runtime jax or xla."
        )
    if mode is Mode.PER_DEVICE and not_per_device:
        raise UsageError(f"mode per-device can't be used: {not_per_device}")
    processes = spec.nnodes if mode is Mode.SPMD else devices
    if spec.runtime is Runtime.XLA and spec.device is DeviceKind.CPU and processes > 1:
        raise UsageError(XLA_ON_CPU.format(processes=processes))


def mode_change(current: Mode, wanted: Mode) -> str:
    return (
        f"this process is in mode {current}, and can't change to {wanted}: the mode decides how "
        "many processes a host runs, and SPMD mode can't be undone inside a process. Launch "
        f"with --mode {wanted}; or call init() without mode=, then start the next generation with "
        f"session.restart(mode='{wanted}') or `coordinator restart JOB --mode {wanted}`."
    )


def pod_is_larger(processes: int, workers: int) -> str:
    """The words for a TPU runtime that spans more hosts than the job does."""
    return f"this TPU slice has {processes} processes, but the job has {workers}.\n{POD_ADVICE}"
