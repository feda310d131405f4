"""Each GPU's NVLinks, its place in the NVSwitch fabric, and its PCIe link."""

import re
from collections.abc import Iterator

from envdoctor.api import (
    Action,
    Category,
    CudaDriver,
    Gpu,
    GpuSlots,
    Nvml,
    Outcome,
    Policy,
    check,
    count,
    fail,
    info,
    listed,
    numbers,
    warn,
)

from ._cuda_errors import CAUSES
from ._gpus import COMPAT_UNSUPPORTED, INVALID_DEVICE, MISMATCH, NO_DEVICE, STUB, for_each_gpu

#: The models that sit on an NVSwitch: the NVLinks of each, and the GPUs of a whole board, from NVIDIA's data sheets.
_ON_A_SWITCH = {r"\bA100\b": (12, 8), r"\b(H100|H200|B200)\b": (18, 8), r"\bGB200\b": (18, 2)}
_REPAIR_LINKS = (
    "Drain the node and reboot it. If `nvidia-smi nvlink --status` still shows inactive links, send the output of "
    "`nvidia-bug-report.sh` to the hardware's vendor."
)
FABRIC_COMPLETED, SYSTEM_NOT_READY = 3, 802
#: The fabric's health mask has two bits for each of these, by their shift. The value 1 means true.
_FABRIC_FAULTS = {0: "has degraded bandwidth", 2: "is recovering its routes", 4: "has an unhealthy route"}
#: From this performance state on, a GPU saves power, and may narrow its PCIe link.
POWER_SAVING = 5


def _same_model(gpu: Gpu, nvml: Nvml) -> list[Gpu]:
    return [other for other in nvml.gpus if other.name == gpu.name and not other.mig]


def _usual_links(gpu: Gpu, nvml: Nvml, slots: GpuSlots | None) -> int:
    alike = _same_model(gpu, nvml)
    most = max((len(other.nvlinks_up) for other in alike), default=0)
    if not any(other.on_switch for other in alike):
        may_lack_a_bridge = not gpu.nvlinks_up and "SXM" not in (gpu.name or "")
        # Before Ampere, eight GPUs form an uneven mesh, so a virtual machine with some of them sees unequal counts.
        part_of_a_mesh = numbers(gpu.capability or "") < (8,) and len(alike) < 8
        return 0 if may_lack_a_bridge or part_of_a_mesh else most
    # A virtual machine with part of a board may have part of its switches, and then only the links that lead to those.
    present = max(len(nvml.gpus), len(slots.slots) if slots else 0)
    built = [
        links for model, (links, board) in _ON_A_SWITCH.items() if re.search(model, gpu.name or "") and present >= board
    ]
    return max([most, *built]) if most else 0


@check("gpu.nvlink", Category.GPU_HARDWARE, after=["gpu.count", "gpu.fabric"])
def nvlink(nvml: Nvml, cuda: CudaDriver | None, policy: Policy, slots: GpuSlots | None) -> Iterator[Outcome]:
    """Each GPU has all of its NVLinks.

    With `nvlinks` under [expect] in --config, fewer is a failure. Without it, a GPU with fewer than the others of its
    model, or than its model has on an NVSwitch, gets a warning. A card with no bridge has no active link, and a
    virtual machine with part of a board may have few or none, which is normal. MIG turns a GPU's links off.
    """

    def due(gpu: Gpu) -> int:
        return policy.expect.nvlinks or _usual_links(gpu, nvml, slots)

    def judge(gpu: Gpu, name: str) -> Outcome | None:
        wanted = due(gpu)
        if len(gpu.nvlinks_up) >= wanted or gpu.mig:
            return None
        alarm = fail if policy.expect.nvlinks else warn
        return alarm(
            f"NVLink is degraded on {name}: {len(gpu.nvlinks_up)} of {count(wanted, 'link')} are active.",
            evidence=[f"inactive: link {listed(gpu.nvlinks_down, 18)}"] if gpu.nvlinks_down else [],
            fix=_REPAIR_LINKS,
        )

    def tells(gpu: Gpu) -> bool:
        answered = gpu.reading is None or gpu.reading.passed
        return answered and bool(gpu.nvlinks_up or gpu.nvlinks_down or due(gpu))

    yield from for_each_gpu(nvml, cuda, tells, judge)


def _may_stop_cuda(cuda: CudaDriver | None) -> bool:
    """Whether CUDA failed, and in a way for which the fabric can be to blame."""
    if cuda is None:
        return True
    if cuda.start.passed:
        return any(one.error_code for one in cuda.devices) and not any(one.usable for one in cuda.devices)
    return bool(cuda.library) and cuda.error_code not in (STUB, NO_DEVICE, INVALID_DEVICE, MISMATCH, COMPAT_UNSUPPORTED)


@check("gpu.fabric", Category.DRIVER, after=["gpu.lost"])
def fabric(nvml: Nvml, cuda: CudaDriver | None) -> Iterator[Outcome]:
    """Each GPU has joined the NVSwitch fabric.

    From Hopper on, Fabric Manager on the host registers each GPU with the switches. Until it has, CUDA fails with
    error 802. If CUDA starts all the same, as in some virtual machines, only a job across GPUs is at risk. A GPU in MIG
    mode does without the fabric.
    """

    def judge(gpu: Gpu, name: str) -> Outcome | None:
        assert gpu.fabric
        state, status, health = gpu.fabric.state, gpu.fabric.status, gpu.fabric.health
        evidence = [f"fabric state {state} (3 is completed), status {status}, health mask {health:#x}"]
        if state != FABRIC_COMPLETED or status:
            summary = f"Fabric Manager has not finished setting up the NVSwitch fabric for {name}"
            stopped = _may_stop_cuda(cuda)
            if not stopped and len(nvml.gpus) == 1:
                return info(f"{summary}, which a single GPU can do without.", evidence=evidence)
            alarm = fail if stopped else warn
            return alarm(f"{summary}.", evidence=evidence, fix=CAUSES[SYSTEM_NOT_READY].fix, action=Action.DRAIN_NODE)
        if faults := [fault for shift, fault in _FABRIC_FAULTS.items() if health >> shift & 3 == 1]:
            summary = f"The NVSwitch fabric {listed(faults)} at {name}."
            return warn(summary, evidence=evidence, fix=_REPAIR_LINKS, category=Category.GPU_HARDWARE)
        return None

    yield from for_each_gpu(nvml, cuda, lambda gpu: gpu.fabric and not gpu.mig, judge)


@check("gpu.pcie", Category.GPU_HARDWARE, after=["driver.present"])
def pcie(nvml: Nvml, cuda: CudaDriver | None) -> Iterator[Outcome]:
    """No GPU's PCIe link has lost lanes.

    Many healthy servers give every card half of its lanes, and a GPU that is saving power may narrow its link. So the
    warning is for an active GPU that has fewer lanes than another of its model, or a quarter of its own or less. A
    GeForce gets none, as a desktop's second slot often has four lanes.
    """

    def judge(gpu: Gpu, name: str) -> Outcome | None:
        width, most = gpu.pcie_width or 0, gpu.pcie_max_width or 0
        if width >= most:
            return None
        summary = f"The PCIe link of {name} runs at x{width} of x{most}"
        if (gpu.performance_state or 0) >= POWER_SAVING:
            return info(f"{summary} while the GPU is saving power, and may widen under load.")
        even = width * 4 > most and all((other.pcie_width or 0) <= width for other in _same_model(gpu, nvml))
        if even or "GeForce" in (gpu.name or ""):
            return info(f"{summary}, which is how many machines are wired.")
        fix = "Drain the node and reboot it. If the link stays narrow, have the GPU reseated, or moved to a wider slot."
        return warn(f"{summary}, which slows copies to the host and the network.", fix=fix)

    def tells(gpu: Gpu) -> bool:
        return bool(gpu.pcie_width and gpu.pcie_max_width and not gpu.chip_to_chip)

    yield from for_each_gpu(nvml, cuda, tells, judge)
