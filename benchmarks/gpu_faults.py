"""Broken environments for a one-GPU machine with an nvidia/cuda cudnn-devel image and a torch wheel in a venv."""

import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

SYSTEM = f"/usr/lib/{os.uname().machine}-linux-gnu"
_SMALL_SHM = ("unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m shm /dev/shm && exec "$@"', "sh")
_BROKEN_PLUGIN = "extern int fi_getinfo(void); int (*ncclNetPlugin_v8[32])(void) = {fi_getinfo};"


@dataclass(frozen=True)
class GpuFault:
    #: What a finding must say to name the cause.
    names: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    #: A command to run under.
    wrapper: tuple[str, ...] = ()


def gpu_faults(scratch: Path) -> dict[str, GpuFault]:
    stubs, plugins = scratch / "stubs", scratch / "plugins"
    stubs.mkdir()
    plugins.mkdir()
    (stubs / "libcuda.so.1").symlink_to("/usr/local/cuda/lib64/stubs/libcuda.so")
    build = ["gcc", "-x", "c", "-shared", "-fPIC", "-o", str(plugins / "libnccl-net-ofi.so"), "-"]
    subprocess.run(build, input=_BROKEN_PLUGIN, text=True, check=True)

    def first(folder: object) -> dict[str, str]:
        return {"LD_LIBRARY_PATH": f"{folder}:{os.environ.get('LD_LIBRARY_PATH', '')}".rstrip(":")}

    def preloaded(name: str) -> GpuFault:
        return GpuFault((f"x-gnu/{name}", "LD_PRELOAD"), {"LD_PRELOAD": f"{SYSTEM}/{name}"})

    return {
        "healthy": GpuFault(),
        "stub": GpuFault(("stubs/libcuda.so.1",), first(stubs)),
        "compat": GpuFault(("/usr/local/cuda/compat", r"580\.95"), first("/usr/local/cuda/compat")),
        "hidden": GpuFault(("CUDA_VISIBLE_DEVICES.{0,40}empty",), {"CUDA_VISIBLE_DEVICES": ""}),
        "ordinal": GpuFault(("CUDA_VISIBLE_DEVICES", "(1|one) GPU"), {"CUDA_VISIBLE_DEVICES": "3"}),
        "allocconf": GpuFault(
            ("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"),
            {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments=True"},
        ),
        "cudnn-path": GpuFault(("x-gnu/libcudnn_graph", "LD_LIBRARY_PATH"), first(SYSTEM)),
        "cudnn-preload": preloaded("libcudnn.so.9"),
        "cudnn-sublib": preloaded("libcudnn_graph.so.9"),
        "nccl-preload": preloaded("libnccl.so.2"),
        "badif": GpuFault(("NCCL_SOCKET_IFNAME", "eth0"), {"NCCL_SOCKET_IFNAME": "eth9"}),
        "forceib": GpuFault(("NCCL_NET",), {"NCCL_NET": "IB"}),
        "plugin": GpuFault(("libnccl-net-ofi.so", "fi_getinfo"), {"NCCL_NET_PLUGIN": "ofi", **first(plugins)}),
        "shm": GpuFault(("/dev/shm", "64 Mi?B", "shm-size|emptyDir|mount"), wrapper=_SMALL_SHM),
    }
