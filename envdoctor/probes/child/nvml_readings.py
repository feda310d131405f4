"""Reads each GPU's identity and health through pynvml. The keys are the fields of the fact `Gpu`."""

from __future__ import annotations

import ctypes
import glob
import os
import time
from typing import Any, Callable

import pynvml as nvml

from . import args, note, step
from .loaded import file_of

#: Answers that mean a sick GPU, from whichever call. Any other error leaves one reading unknown.
_SICK = (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)
#: The clock event reasons for hardware slowdown, software and hardware thermal slowdown, and the power brake.
_SLOWDOWNS = 0x8 | 0x20 | 0x40 | 0x80
_FIELD_SWITCH_LINKS, _FIELD_C2C_LINKS, _FIELD_RECOVERY_ACTION = 147, 170, 230
_FABRIC_FIELDS = (
    ("cluster", ctypes.c_ubyte * 16),
    ("status", ctypes.c_int),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_ubyte),
)


class _FabricV1(ctypes.Structure):
    """nvmlGpuFabricInfo_t. Older releases of pynvml give this and the next too long a cluster UUID."""

    _fields_ = _FABRIC_FIELDS


class _FabricV2(ctypes.Structure):
    """nvmlGpuFabricInfo_v2_t"""

    _fields_ = (("version", ctypes.c_uint), *_FABRIC_FIELDS, ("health", ctypes.c_uint))


def _known(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    try:
        return function(*arguments, **options)
    except nvml.NVMLError as error:
        if error.value in _SICK:
            raise
        return None
    except UnicodeDecodeError:  # under WSL, driver 555 gives a name that is no text
        return None


def _field(handle: Any, field: int) -> int | None:
    values = _known(nvml.nvmlDeviceGetFieldValues, handle, [field])
    return values[0].value.uiVal if values and values[0].nvmlReturn == nvml.NVML_SUCCESS else None


def _identity(handle: Any) -> dict[str, Any]:
    pci = _known(nvml.nvmlDeviceGetPciInfo, handle)
    capability = _known(nvml.nvmlDeviceGetCudaComputeCapability, handle)
    return {
        "pci": pci and f"{pci.domain:04x}:{pci.bus:02x}:{pci.device:02x}.0",
        "uuid": _known(nvml.nvmlDeviceGetUUID, handle),
        "name": _known(nvml.nvmlDeviceGetName, handle),
        "capability": capability and "{}.{}".format(*capability),
    }


def _use(handle: Any) -> dict[str, Any]:
    # The first version, which is all that drivers before 510 have, counts the driver's own reserve as used.
    memory = _known(nvml.nvmlDeviceGetMemoryInfo, handle, version=nvml.nvmlMemory_v2)
    memory = memory or _known(nvml.nvmlDeviceGetMemoryInfo, handle)
    mig = _known(nvml.nvmlDeviceGetMigMode, handle)
    return {
        "memory": memory and memory.total,
        "memory_used": memory and memory.used,
        "processes": [process.pid for process in _known(nvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()],
        "mig": bool(mig and mig[0]),
    }


def _memory_errors(handle: Any) -> dict[str, Any]:
    uncorrected = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
    rows = _known(nvml.nvmlDeviceGetRemappedRows, handle)
    pending = rows[2] if rows else _known(nvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)
    return {
        "uncorrected_errors": _known(nvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected),
        "repair_pending": None if pending is None else bool(pending),
        "repair_failed": rows and bool(rows[3]),
        "recovery_action": _field(handle, _FIELD_RECOVERY_ACTION),
    }


def _clocks(handle: Any) -> dict[str, Any]:
    reasons = _known(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle)
    for _ in range(2):  # a change of clocks shows as a slowdown for a moment
        if reasons and reasons & _SLOWDOWNS:
            time.sleep(0.05)
            reasons &= _known(nvml.nvmlDeviceGetCurrentClocksThrottleReasons, handle) or 0
    return {"clock_reasons": reasons, "performance_state": _known(nvml.nvmlDeviceGetPerformanceState, handle)}


def _links(handle: Any) -> dict[str, Any]:
    states = [_known(nvml.nvmlDeviceGetNvLinkState, handle, link) for link in range(nvml.NVML_NVLINK_MAX_LINKS)]
    return {
        "nvlinks_up": [link for link, state in enumerate(states) if state],
        "nvlinks_down": [link for link, state in enumerate(states) if state == 0],
        "on_switch": bool(_field(handle, _FIELD_SWITCH_LINKS)),
        "chip_to_chip": bool(_field(handle, _FIELD_C2C_LINKS)),
        "pcie_width": _known(nvml.nvmlDeviceGetCurrPcieLinkWidth, handle),
        "pcie_max_width": _known(nvml.nvmlDeviceGetMaxPcieLinkWidth, handle),
    }


def _fabric(handle: Any) -> dict[str, Any]:
    versions = (
        (nvml.nvmlDeviceGetGpuFabricInfoV, _FabricV2(ctypes.sizeof(_FabricV2) | 2 << 24)),
        (nvml.nvmlDeviceGetGpuFabricInfo, _FabricV1()),
    )
    for function, info in versions:
        if _known(function, handle, ctypes.byref(info)) is not None and info.state:
            return {"fabric": {"state": info.state, "status": info.status, "health": getattr(info, "health", 0)}}
    return {}


def _read(index: int) -> None:
    gpu: dict[str, Any] = {}
    try:
        handle = nvml.nvmlDeviceGetHandleByIndex(index)
        for part in (_identity, _use, _memory_errors, _clocks, _links, _fabric):
            gpu.update(part(handle))
            note(**{f"gpu {index}": gpu})
    except nvml.NVMLError as error:
        note(**{f"gpu {index}": {**gpu, "error_code": error.value}})
        raise


def _start() -> int:
    # access(2) also asks the device cgroup, by which Slurm withholds GPUs whose nodes are in plain sight.
    note(granted=sum(os.access(node, os.R_OK | os.W_OK) for node in glob.glob("/dev/nvidia[0-9]*")))
    library = ctypes.CDLL("libnvidia-ml.so.1")  # pynvml would drop the loader's reason
    note(library=file_of(library.nvmlInitWithFlags))
    try:
        nvml.nvmlInit()
        count: int = nvml.nvmlDeviceGetCount()
    except nvml.NVMLError as error:
        note(error_code=error.value)
        raise
    note(count=count, driver_version=_known(nvml.nvmlSystemGetDriverVersion))
    return count


def main() -> None:
    count = 0
    with step("start", args["start_limit"]):
        count = _start()
    for index in range(count):
        if f"gpu {index}" not in args["done"]:
            with step(f"gpu {index}", args["gpu_limit"]):
                _read(index)
    note(finished=True)
