"""Asks NVML for the machine's GPUs and their health."""

from collections.abc import Sequence

from envdoctor.model.facts import Fabric, Gpu, Nvml
from envdoctor.model.step import Step
from envdoctor.model.wiring import probe
from envdoctor.probes.lab import Lab
from envdoctor.probes.resume import resumed, step_of
from envdoctor.probes.run import Run

#: Seconds. Without persistence mode, the first process to come has to wake every GPU.
START_LIMIT, GPU_LIMIT = 45, 10


@probe("NVML")
def nvml(lab: Lab) -> Nvml:
    def ask(done: Sequence[Step] = ()) -> Run:
        args = {"done": [step.name for step in done], "start_limit": START_LIMIT, "gpu_limit": GPU_LIMIT}
        return lab.run("from envdoctor_probe.nvml_readings import main; main()", args=args, modules=["pynvml"])

    run = resumed(ask(), ask, "start")
    return Nvml(
        start=step_of(run, "start"),
        driver_version=run.values.get("driver_version"),
        gpus=tuple(_gpu(run, index) for index in range(run.values.get("count", 0))),
        library=run.values.get("library"),
        error_code=run.values.get("error_code"),
        granted=run.values.get("granted", 0),
    )


def _gpu(run: Run, index: int) -> Gpu:
    readings = dict(run.values.get(f"gpu {index}", {}))
    for name, value in readings.items():
        if isinstance(value, list):
            readings[name] = tuple(value)
    if "fabric" in readings:
        readings["fabric"] = Fabric(**readings["fabric"])
    return Gpu(index, reading=step_of(run, f"gpu {index}"), **readings)
