"""Runs torch and each library's smallest real job in the examined interpreter.

Importing torch takes most of a whole examination. So one probe starts the child as soon as torch is found, and a
second gives it a GPU once the driver has been tried.
"""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from envdoctor.model.fact import Component, How, Level
from envdoctor.model.facts import CudaDevice, CudaDriver, Interpreter, Libraries, Nvml, Torch, TorchRun
from envdoctor.model.step import Ending, Step
from envdoctor.model.versions import from_code, same_release
from envdoctor.model.wiring import probe
from envdoctor.probes.lab import Lab
from envdoctor.probes.resume import resumed
from envdoctor.probes.run import Child, Run

#: Seconds. An import from a cold network file system is slow, and Transformer Engine's job includes its import.
IMPORT_LIMIT, JOB_LIMIT = 120, 60
#: Where Triton, Inductor and nvFuser keep their caches.
_CACHE_VARIABLES = ("TMPDIR", "TRITON_HOME", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
_CODE = "from envdoctor_probe.torch_steps import main; main()"
_COMPONENTS = {
    "torch": "torch",
    "triton": "triton",
    "transformer_engine": "transformer-engine",
    "nvfuser": "nvfuser",
    "nvfuser_direct": "nvfuser",
    "flash_attn": "flash-attn",
}


@dataclass(frozen=True)
class Importing:
    """The child that is importing torch."""

    child: Child


def _start(lab: Lab, interpreter: Interpreter, level: Level, done: Sequence[Step] = ()) -> Child:
    args = {
        "done": {step.name: step.ending in (Ending.PASSED, Ending.SKIPPED) for step in done},
        "full": level is Level.FULL,
        "scratch": bool(lab.scratch),
        "import_limit": IMPORT_LIMIT,
        "job_limit": JOB_LIMIT,
    }
    env = dict.fromkeys(_CACHE_VARIABLES, lab.scratch) if lab.scratch else {}
    return lab.start(_CODE, args=args, interpreter=interpreter, env=env)


@probe("torch")
def importing(lab: Lab, interpreter: Interpreter, torch: Torch, level: Level) -> Importing:
    return Importing(_start(lab, interpreter, level))


@probe("torch and its libraries")
def torch_run(
    lab: Lab,
    importing: Importing,
    interpreter: Interpreter,
    torch: Torch,
    level: Level,
    cuda: CudaDriver | None,
    nvml: Nvml | None,
    libraries: Libraries | None,
) -> TorchRun:
    device = _idlest(cuda, nvml) if torch.cuda else None
    reason = "no GPU is usable" if torch.cuda else "torch is not a CUDA build"

    def finish(child: Child) -> Run:
        with ExitStack() as stack:
            # At the full level others measure bandwidth, which these jobs would disturb.
            if device and (device.exclusive or level is Level.FULL) and child.receive():
                stack.enter_context(lab.gpus)
            child.send({"device": device.ordinal if device else None, "reason": reason})
            return child.finish()

    run = resumed(finish(importing.child), lambda done: finish(_start(lab, interpreter, level, done)), "torch.import")
    kernel = run.step("torch.kernel")
    modules = _noted(run, "module ")
    return TorchRun(
        steps=run.steps,
        imported=tuple(modules),
        mapped=tuple(run.values.get("mapped", ())),
        computed=bool(kernel and kernel.passed),
        observed=dict([*_packages(modules), *_libraries(_noted(run, "library "), libraries or Libraries())]),
        device=device.ordinal if device else None,
    )


def _idlest(cuda: CudaDriver | None, nvml: Nvml | None) -> CudaDevice | None:
    busy = {gpu.pci for gpu in nvml.gpus if gpu.busy} if nvml else set()
    usable = [device for device in cuda.devices if device.usable] if cuda else []
    return min(usable, key=lambda device: device.pci in busy, default=None)


def _noted(run: Run, prefix: str) -> dict[str, Any]:
    return {name.removeprefix(prefix): value for name, value in run.values.items() if name.startswith(prefix)}


def _packages(modules: Mapping[str, Any]) -> Iterator[tuple[str, Component]]:
    for module, seen in modules.items():
        if module in _COMPONENTS and isinstance(seen["version"], str) and seen["file"]:
            yield _COMPONENTS[module], Component(seen["version"], os.path.dirname(seen["file"]), How.OBSERVED)


def _libraries(answers: Mapping[str, Any], predicted: Libraries) -> Iterator[tuple[str, Component]]:
    for name, answer in answers.items():
        parts, path = answer["numbers"], answer["path"]
        version = from_code(name, parts[0]) if len(parts) == 1 else ".".join(map(str, parts))
        if known := predicted.at(path):
            path = known.path
            if known.version and same_release(known.version, version):  # NVRTC answers 13.0, and its file 13.0.88
                version = max(version, known.version, key=len)
        yield name, Component(version or None, path, How.OBSERVED)
