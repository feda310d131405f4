"""What the checks on the driver and the GPUs share."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from envdoctor.api import CudaDevice, CudaDriver, Gpu, Nvml, Outcome, Status, Torch, count, info, skip

# The CUresult codes with which cuInit says that it has no GPU to offer.
NO_DEVICE, INVALID_DEVICE = 100, 101

RESET = (
    "Drain the node. Reset the GPU with `nvidia-smi --gpu-reset` on the host, or reboot. If the fault comes back, "
    "send the output of `nvidia-bug-report.sh` to the hardware's vendor."
)


def named(gpu: Gpu | CudaDevice) -> str:
    """`GPU 3 (0000:44:00.0)` as nvidia-smi counts, or `cuda:3 (0000:44:00.0)` as the job does."""
    name = f"GPU {gpu.index}" if isinstance(gpu, Gpu) else f"cuda:{gpu.ordinal}"
    return f"{name} ({gpu.pci})" if gpu.pci else name


def without_gpu(outcome: Outcome, torch: Torch | None) -> Outcome:
    """Having no usable GPU is a failure only where the interpreter has a torch that would use one."""
    if outcome.status is Status.FAIL and not (torch and torch.cuda):
        return replace(outcome, status=Status.WARN)
    return outcome


def of_the_job(gpu: Gpu, cuda: CudaDriver | None) -> bool:
    """False only for a GPU that CUDA is known to leave out."""
    seen = [device.pci for device in cuda.devices] if cuda else []
    return not seen or None in seen or gpu.pci is None or gpu.pci in seen


def for_each_gpu(
    nvml: Nvml,
    cuda: CudaDriver | None,
    tells: Callable[[Gpu], object],
    judge: Callable[[Gpu, str], Outcome | None],
) -> Iterator[Outcome]:
    """Judge each GPU for which NVML `tells` enough. `judge` is given the words that name the GPU.

    A fault that all GPUs share is one finding, and one on a GPU that the job leaves out is no alarm.
    """
    gpus = [gpu for gpu in nvml.gpus if tells(gpu)]
    if not gpus:
        yield skip("Not examined: NVML gives no such reading here.")
    elif shared := _shared(gpus, nvml.gpus, judge):
        yield shared
    else:
        for gpu in gpus:
            outcome = judge(gpu, named(gpu))
            if outcome and not of_the_job(gpu, cuda):
                outcome = info(f"{outcome.summary} The job does not use that GPU.", evidence=outcome.evidence)
            if outcome:
                yield replace(outcome, subject=gpu.pci)


def _shared(gpus: Sequence[Gpu], every: Sequence[Gpu], judge: Callable[[Gpu, str], Outcome | None]) -> Outcome | None:
    outcomes = {judge(gpu, f"each of the {count(len(gpus), 'GPU')}") for gpu in gpus}
    return outcomes.pop() if len(outcomes) == 1 and 1 < len(gpus) == len(every) else None
