"""Which model each GPU on the PCI bus is, and which driver holds it."""

import posixpath

from envdoctor.model.facts import GpuSlot, GpuSlots, KernelDriver
from envdoctor.model.wiring import collector
from envdoctor.sources.filesystem import Target


@collector
def gpu_slots(target: Target, kernel: KernelDriver) -> GpuSlots:
    slots = []
    for pci in kernel.pci_gpus:
        model = target.fs.text(f"/sys/bus/pci/devices/{pci}/device", 16)
        driver = target.fs.resolve(f"/sys/bus/pci/devices/{pci}/driver")
        slots.append(GpuSlot(pci, model and model.strip(), driver and posixpath.basename(driver)))
    return GpuSlots(tuple(slots))
