"""What NVML, the CUDA driver and torch saw on this machine."""

from dataclasses import dataclass

from envdoctor.model.fact import Fact, Level
from envdoctor.model.step import Step

__all__ = ["CudaDevice", "CudaDriver", "Gpu", "Nvml", "TorchRun"]


@dataclass(frozen=True)
class Gpu:
    """One GPU as NVML lists it, whatever CUDA_VISIBLE_DEVICES says."""

    index: int
    #: As sysfs writes it: "0000:3b:00.0".
    pci: str | None = None
    uuid: str | None = None
    name: str | None = None
    #: "9.0".
    capability: str | None = None
    memory: int | None = None


@dataclass(frozen=True)
class Nvml(Fact, key="nvml", level=Level.QUICK):
    #: Loading and initialising the library.
    start: Step
    driver_version: str | None = None
    gpus: tuple[Gpu, ...] = ()


@dataclass(frozen=True)
class CudaDevice:
    """One GPU that the job can see."""

    ordinal: int
    pci: str | None = None
    uuid: str | None = None
    name: str | None = None
    capability: str | None = None
    #: A context and a verified copy worked, and there is room to run more.
    usable: bool = False
    #: Its compute mode allows one process at a time.
    exclusive: bool = False
    #: The driver's attribute DMA_BUF_SUPPORTED.
    dma_buf: bool | None = None


@dataclass(frozen=True)
class CudaDriver(Fact, key="cuda-driver", level=Level.QUICK):
    #: Loading libcuda and cuInit.
    start: Step
    #: The newest CUDA that the loaded libcuda supports: "13.0".
    cuda_version: str | None = None
    devices: tuple[CudaDevice, ...] = ()


@dataclass(frozen=True)
class TorchRun(Fact, key="torch-run", level=Level.STANDARD):
    """Each library's smallest real job, in the examined interpreter."""

    steps: tuple[Step, ...] = ()
    #: The modules that imported: "torch", "transformer_engine", ...
    imported: tuple[str, ...] = ()
    #: Real paths of the shared libraries that were mapped in the end.
    mapped: tuple[str, ...] = ()
    #: torch ran a kernel on the GPU and got the right values.
    computed: bool = False
