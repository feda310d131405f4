"""What each GPU reports of its own memory and clocks, and what the kernel logged of it."""

from collections.abc import Iterator

from envdoctor.api import (
    Category,
    CudaDriver,
    Gpu,
    KernelLog,
    Nvml,
    Outcome,
    Xid,
    check,
    count,
    fail,
    info,
    listed,
    warn,
)

from ._gpus import NO_READING, RESET, for_each_gpu, named, of_the_job

#: By nvmlDeviceGpuRecoveryAction_t.
_RECOVERY = {
    1: "a reset of the GPU",
    2: "a reboot of the node",
    3: "an end to all P2P traffic",
    4: "a reset of the GPU once its work has ended",
    5: "a recovery of the IMEX domain",
    6: "a reset of the bus",
    7: "a reboot of the system",
}
#: By bit of the clock event reasons. The first is set along with the second and the third.
_SLOWDOWNS = {0x40: "overheating", 0x80: "the power brake", 0x20: "its temperature limit", 0x8: "a hardware slowdown"}
#: The Xids after which NVIDIA's catalog asks for a reset or a reboot. The others end a program at most.
_GRAVE_XIDS = {
    **dict.fromkeys([48, 95, 140, 171, 172], "an uncorrectable memory error"),
    **dict.fromkeys([46, 62, 109, 110, 143, 156, 158], "a fault of the GPU"),
    **dict.fromkeys([119, 120], "a fault of the GPU's firmware"),
    **dict.fromkeys([74, 136, 155, *range(144, 151)], "an NVLink error"),
    54: "a missing power cable",
    64: "a failed repair of its memory",
    79: "a fall off the PCI bus",
}
RECENT_HOURS = 24


@check("gpu.memory-errors", Category.GPU_HARDWARE, after=["gpu.lost"])
def memory_errors(nvml: Nvml, cuda: CudaDriver | None) -> Iterator[Outcome]:
    """No GPU has uncorrected memory errors, or a repair that failed or is waiting.

    The count of uncorrected ECC errors starts again when the driver is loaded. Corrected errors, lifetime counts and
    rows that have been remapped are history, and raise no alarm.
    """

    def judge(gpu: Gpu, name: str) -> Outcome | None:
        if gpu.repair_failed:
            fix = "Drain the node and have the GPU replaced. The vendor will ask for `nvidia-bug-report.sh`."
            return fail(f"Row remapping has failed on {name}: its faulty memory cannot be repaired.", fix=fix)
        if gpu.uncorrected_errors:
            errors = count(gpu.uncorrected_errors, "uncorrected ECC error")
            evidence = ["a repair is waiting for a reset"] if gpu.repair_pending else []
            return fail(f"NVML counts {errors} on {name} since the driver was loaded.", evidence=evidence, fix=RESET)
        if gpu.repair_pending:
            return warn(f"Faulty memory on {name} is waiting for a reset to be remapped.", fix=RESET)
        return None

    yield from for_each_gpu(nvml, cuda, lambda gpu: (gpu.uncorrected_errors, gpu.repair_pending) != (None, None), judge)


@check("gpu.recovery", Category.GPU_HARDWARE, after=["gpu.memory-errors"])
def recovery(nvml: Nvml, cuda: CudaDriver | None) -> Iterator[Outcome]:
    """The driver asks for no recovery action.

    Recent drivers say what a GPU needs after a fault. `nvidia-smi -q` shows it as GPU Recovery Action.
    """

    def judge(gpu: Gpu, name: str) -> Outcome | None:
        if not gpu.recovery_action:
            return None
        action = _RECOVERY.get(gpu.recovery_action, f"recovery action {gpu.recovery_action}")
        # After action 4 the GPU goes on working, with less memory.
        alarm = warn if gpu.recovery_action == 4 else fail
        return alarm(f"After a fault on {name}, the driver asks for {action}.", fix=RESET)

    yield from for_each_gpu(nvml, cuda, lambda gpu: gpu.recovery_action is not None, judge)


@check("gpu.slowdown", Category.GPU_HARDWARE, after=["driver.present"])
def slowdown(nvml: Nvml, cuda: CudaDriver | None) -> Iterator[Outcome]:
    """No GPU is slowed down by heat or by its power supply.

    One slow GPU sets the pace of a whole job. A slowdown counts if it lasts through three samples. Idling and the
    software power cap, which is usual under load, do not count.
    """

    def judge(gpu: Gpu, name: str) -> Outcome | None:
        reason = next((reason for bit, reason in _SLOWDOWNS.items() if (gpu.clock_reasons or 0) & bit), None)
        if reason is None:
            return None
        return warn(
            f"The clocks of {name} are held down by {reason}.",
            evidence=[f"clock event reasons: {gpu.clock_reasons:#x}"],
            fix="Drain the node, and have its cooling and power supplies checked. "
            "`nvidia-smi -q -d PERFORMANCE,TEMPERATURE` shows the details.",
        )

    yield from for_each_gpu(nvml, cuda, lambda gpu: gpu.clock_reasons is not None, judge)


def _entry(xid: Xid) -> str:
    minutes = xid.seconds_ago // 60
    age = count(minutes, "minute") if minutes < 120 else count(minutes // 60, "hour")
    return f"Xid {xid.code}: {count(xid.times, 'time')}, last {age} ago"


@check("gpu.xid", Category.GPU_HARDWARE, after=["gpu.count", "gpu.recovery"])
def xids(log: KernelLog, nvml: Nvml, cuda: CudaDriver | None) -> Iterator[Outcome]:
    """The kernel has logged no grave error of the job's GPUs in the last day.

    The driver logs each fault under a number, its Xid. Most, such as 13, 31 and 43, come from a program's own bug.
    The log does not tell whether a GPU has been reset since, so a grave one is a warning. Most containers may not read
    the log, and the check is then skipped.
    """
    if not nvml.gpus:
        yield NO_READING
    for gpu in nvml.gpus:
        own = [xid for xid in log.xids if xid.pci == gpu.pci and of_the_job(gpu, cuda)]
        grave = [xid for xid in own if xid.code in _GRAVE_XIDS and not xid.nonfatal]
        if recent := [xid for xid in grave if xid.seconds_ago < RECENT_HOURS * 3600]:
            summary = f"The kernel logged {_GRAVE_XIDS[recent[0].code]} (Xid {recent[0].code}) on {named(gpu)}."
            yield warn(summary, evidence=map(_entry, own), fix=RESET, subject=gpu.pci)
        elif own:
            why = "which is over a day old" if grave else "which needs no repair of the GPU"
            summary = f"The kernel logged Xid {listed(xid.code for xid in grave or own)} on {named(gpu)}, {why}."
            yield info(summary, evidence=map(_entry, own), subject=gpu.pci)
