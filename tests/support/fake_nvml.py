"""Constructed GPUs behind pynvml's own functions. Its constants, structs and errors are real."""

import os
from types import SimpleNamespace


class Code(int):
    """In place of a value: the code with which its query fails."""


def machine(count=4, **by_index):
    """`machine(4, g2={"ecc": 3})` gives the third GPU three errors."""
    gpus = [
        {"uuid": f"GPU-{'abcdefgh'[n] * 2}00", "bus": f"00000000:{n + 26:02X}:00.0"}
        for n in range(count)
    ]
    return [gpu | by_index.get(f"g{index}", {}) for index, gpu in enumerate(gpus)]


def functions(nvml, gpus):
    def get(gpu, key):
        if key not in gpu:
            raise nvml.NVMLError(nvml.NVML_ERROR_NOT_SUPPORTED)
        if isinstance(gpu[key], Code):
            raise nvml.NVMLError(gpu[key])
        return gpu[key]

    def fields(gpu, ids):
        """The call succeeds, and each field has a code of its own."""
        [field] = answers = (nvml.c_nvmlFieldValue_t * len(ids))()
        action = gpu.get("action") if ids == [230] else None
        if action is None or isinstance(action, Code):
            field.nvmlReturn = action or nvml.NVML_ERROR_NOT_SUPPORTED
        else:
            field.value.uiVal = action
        return answers

    def handle(index):
        if error := gpus[index].get("error"):
            raise nvml.NVMLError(getattr(nvml, f"NVML_ERROR_{error}"))
        return gpus[index]

    def fabric(gpu, reference):
        info = reference._obj
        cluster, info.cliqueId, info.state = get(gpu, "fabric")
        info.status = gpu.get("fabric_status", 0)
        info.clusterUuid[:] = bytes([cluster] * 16)

    return {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: os.environ.get("DRIVER", "570.1"),
        "nvmlShutdown": lambda: None,
        "nvmlDeviceGetCount": lambda: len(gpus),
        "nvmlDeviceGetHandleByIndex": handle,
        "nvmlDeviceGetHandleByUUID": lambda uuid: next(g for g in gpus if g["uuid"] == uuid),
        "nvmlDeviceGetUtilizationRates": lambda gpu: nvml.c_nvmlUtilization_t(get(gpu, "use"), 0),
        "nvmlDeviceGetUUID": lambda gpu: get(gpu, "uuid"),
        "nvmlDeviceGetPciInfo": lambda gpu: SimpleNamespace(busId=get(gpu, "bus")),
        "nvmlDeviceGetGpuFabricInfoV": fabric,
        "nvmlDeviceGetCudaComputeCapability": lambda gpu: (9, 0),
        "nvmlDeviceGetFieldValues": fields,
        "nvmlDeviceGetTotalEccErrors": lambda gpu, *_: get(gpu, "ecc"),
        "nvmlDeviceGetRemappedRows": lambda gpu: get(gpu, "rows"),
        "nvmlDeviceGetMaxMigDeviceCount": lambda gpu: len(get(gpu, "mig")),
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda gpu, index: gpu["mig"][index],
        "nvmlDeviceGetGpuInstanceId": lambda instance: instance["gi"],
        "nvmlDeviceGetComputeInstanceId": lambda instance: 0,
    }
