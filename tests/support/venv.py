"""A small environment in the shape of a CUDA build of torch: a real venv, real ELF files and wheels' metadata.

Its torch really imports, through the real loader, so a test can compare a prediction with what happens.
"""

import base64
import hashlib
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.support.cli import clean_env, envdoctor
from tests.support.elf import library

TAG = f"python{sys.version_info.major}.{sys.version_info.minor}"
SUFFIX = sysconfig.get_config_var("EXT_SUFFIX")
TORCH_RPATH = ":".join(f"$ORIGIN/../../nvidia/{name}/lib" for name in ("cudnn", "nccl", "cu13")) + ":$ORIGIN"
CUDNN_PARTS = ("ops", "cnn", "adv", "engines_runtime_compiled", "engines_precompiled", "heuristic")
#: Preloads as torch 2.14 does, in the forms by which the inventory reads that from torch's source.
TORCH_INIT = """
import ctypes, glob, os, sys
def _preload_cuda_deps(required=True):
    for wheel, name in [("cublas", "libcublasLt.so.*[0-9]"), ("cublas", "libcublas.so.*[0-9]"),
                        ("cudnn", "libcudnn.so.*[0-9]"), ("nccl", "libnccl.so.*[0-9]")]:
        places = [f"{path}/nvidia/{part}/lib/{name}" for path in sys.path for part in (wheel, f"cu{13}")]
        for found in [found for place in places for found in glob.glob(place)][:1]:
            ctypes.CDLL(found)
here = os.path.dirname(__file__)
ctypes.CDLL(here + "/lib/libtorch_global_deps.so", ctypes.RTLD_GLOBAL)
def _preload():
    try:
        _maps = open("/proc/self/maps").read()
        if "libcudart.so" not in _maps:
            return
        _preload_cuda_deps(required=False)
    except Exception:
        pass
_preload()
native = ctypes.CDLL(glob.glob(here + "/_C.*so")[0])
"""


def nccl(path, version, cuda="13.0", resumes=True):
    major, minor, patch = map(int, version.split("."))
    source = f'const char *banner = "NCCL version {version}+cuda{cuda}"; char room[{minor * 4000}] = {{1}};'
    source += f"int ncclGetVersion(int *v) {{ *v = {major * 10000 + minor * 100 + patch}; return 0; }}"
    return library(path, source + ("int ncclCommResume(void) { return 0; }" if resumes else ""), soname="libnccl.so.2")


def cudnn(folder, version):
    """All of cuDNN 9, with RUNPATH as up to 9.19."""
    major, minor, patch = map(int, version.split("."))
    number = major << 16 | minor << 8 | patch
    graph = library(folder / "libcudnn_graph.so.9", f"const int cudnn_graph_version = {number};", runpath="$ORIGIN")
    parts = [library(folder / f"libcudnn_{part}.so.9", needs=[graph], runpath="$ORIGIN") for part in CUDNN_PARTS]
    return [library(folder / "libcudnn.so.9", "int cudnnCreate(void) { return 0; }", runpath="$ORIGIN"), graph, *parts]


def cublas(folder, version):
    major, minor, patch = map(int, version.split("."))
    source = f"long cublasLtGetVersion(void) {{ return {major * 10000 + minor * 100 + patch}; }}"
    light = library(folder / "libcublasLt.so.13", source)
    return [light, library(folder / "libcublas.so.13", needs=[light], runpath="$ORIGIN")]


def wheel(site, name, version, files=(), requires=()):
    """Write the metadata of a wheel whose `files` are in place."""
    about = Path(site, f"{name.replace('-', '_')}-{version}.dist-info")
    about.mkdir(parents=True)
    fields = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {line}" for line in requires)]
    (about / "METADATA").write_text("\n".join(fields) + "\n\nRequires-Dist: torch==0 (this is prose)\n")
    (about / "INSTALLER").write_text("pip\n")
    rows = []
    for file in files:
        digest = base64.urlsafe_b64encode(hashlib.sha256(file.read_bytes()).digest()).decode().rstrip("=")
        rows.append(f"{file.relative_to(site)},sha256={digest},{file.stat().st_size}\n")
    (about / "RECORD").write_text("".join(rows))
    return about


class Venv:
    def __init__(self, root):
        self.root = Path(root)
        self.python = self.root / "bin" / "python3"
        self.site = self.root / "lib" / TAG / "site-packages"
        self.nccl = self.site / "nvidia/nccl/lib/libnccl.so.2"
        self.cudnn = self.site / "nvidia/cudnn/lib"
        self.torch_cpu = self.site / "torch/lib/libtorch_cpu.so"

    @classmethod
    def empty(cls, root):
        subprocess.run([sys.executable, "-m", "venv", "--without-pip", root], check=True)
        return cls(root)

    @classmethod
    def with_torch(cls, root):
        self = cls.empty(root)
        site, shared, own = self.site, self.site / "nvidia/cu13/lib", self.site / "torch/lib"
        runtime = library(shared / "libcudart.so.13")
        blas, dnn = cublas(shared, "13.1.1"), cudnn(self.cudnn, "9.19.0")
        wheel(site, "nvidia-cuda-runtime", "13.0.96", [runtime])
        wheel(site, "nvidia-cublas", "13.1.1.3", blas)
        wheel(site, "nvidia-cudnn-cu13", "9.19.0.56", dnn)
        wheel(site, "nvidia-nccl-cu13", "2.30.7", [nccl(self.nccl, "2.30.7")])
        extras = ['nvidia-cublas==13.1.1.3.*; extra == "cublas"', 'nvidia-cufft==12.*; extra == "cufft"']
        wheel(site, "cuda-toolkit", "13.0.3.0", requires=extras)
        uses = "int ncclCommResume(void), cudnnCreate(void); int run(void) { return ncclCommResume() + cudnnCreate(); }"
        cpu = library(self.torch_cpu, "int _ZN3c104Blob5resetEv(void) { return 0; }")
        cuda = library(own / "libtorch_cuda.so", uses, needs=[self.nccl, dnn[0], blas[1], cpu], rpath=TORCH_RPATH)
        flags = 'const char *flags = "sm_80 sm_90 compute_90", *other = "sm_50";'
        bindings = library(own / "libtorch_python.so", flags, needs=[cuda], rpath=TORCH_RPATH)
        first = library(own / "libtorch_global_deps.so", needs=[runtime], rpath=TORCH_RPATH)
        module = library(site / "torch" / f"_C{SUFFIX}", needs=[bindings], rpath="$ORIGIN/lib", soname=False)
        (site / "torch/__init__.py").write_text(TORCH_INIT)
        (site / "torch/version.py").write_text("__version__ = '2.14.1+cu130'\ncuda: str = '13.0'\nhip = None\n")
        pins = ["cuda-toolkit[cublas]==13.0.3", "nvidia-cudnn-cu13==9.19.0.56", "filelock"]
        pins += ['nvidia-nccl-cu13==2.30.7; platform_system == "Linux"', 'triton==1; platform_system == "Windows"']
        wheel(site, "torch", "2.14.1", [cpu, cuda, bindings, first, module], pins)
        return self

    def copy(self, root):
        return Venv(shutil.copytree(self.root, root, symlinks=True))

    def add_package(self, module):
        (self.site / module).mkdir(exist_ok=True, parents=True)
        (self.site / module / "__init__.py").touch()
        return self.site / module

    def check(self, *args, **env):
        """The static checks of packages and libraries."""
        subjects = "library,cudnn.mixed-copies,python,torch.build,transformer-engine.*s,nvfuser.torch,driver.stub"
        options = ["--level", "static", "--only", subjects, "--format", "json", "--python", self.python]
        return envdoctor("check", *options, *args, env=env)

    def run(self, code, **env):
        return subprocess.run([self.python, "-c", code], env=clean_env(**env), capture_output=True, text=True)


def after_pasting(fix, **env):
    """The environment that a shell has after running a fix."""
    done = subprocess.run(
        ["sh", "-ec", f"{fix}\nenv -0"], env=clean_env(**env), capture_output=True, text=True, check=True
    )
    return dict(entry.split("=", 1) for entry in done.stdout.split("\0") if entry)
