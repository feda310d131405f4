"""What can be said of an exception that no signature knows, from its subject and from where it was raised."""

import re

from envdoctor.explain.signatures import Signature
from envdoctor.explain.tracebacks import Raised
from envdoctor.model.finding import Category


def _unknown(name: str, category: Category, summary: str, fix: str) -> Signature:
    return Signature(name, summary, match=[], source="the traceback", category=category, fix=fix)


_IN_THE_PROGRAM = _unknown(
    "python.exception",
    Category.APPLICATION,
    "The program raised {exception}",
    "Start from this exception's traceback: nothing in the logs points at the environment.",
)
_BETWEEN_PACKAGES = _unknown(
    "python.packages-disagree",
    Category.LIBRARY,
    "A package is missing, could not be loaded, or does not fit another: {exception}",
    "Install versions of these packages that were released for each other. This lists the declared conflicts:\n"
    "python -m pip check",
)
_IN_A_GPU_LIBRARY = _unknown(
    "python.library-exception",
    Category.LIBRARY_BUG,
    "A GPU library failed in its own code: {exception}",
    "Try the release of that library that goes with this torch, and report the traceback to its project.",
)
_NO_GPU = _unknown(
    "python.no-gpu",
    Category.CONTAINER,
    "The program found no GPU to use: {exception}",
    "Give the job and its container the GPUs. If it has them, this tells why torch does not see them:\nenvdoctor check",
)
_WRONG_GPU = _unknown(
    "python.gpu-unsupported",
    Category.GPU_ARCH,
    "A library does not support this kind of GPU: {exception}",
    "Install a build of that library for this GPU, or turn off the feature that needs another.",
)
_IN_THE_LAUNCH = _unknown(
    "python.launch-exception",
    Category.LAUNCH,
    "The job's ranks could not be set up: {exception}",
    "Compare the launcher's options, the number of ranks and the rendezvous address with what the job was given.",
)
#: Libraries refuse an environment in words of their own, and these are the words that they have in common.
_SUBJECTS = [
    (re.compile(pattern, re.IGNORECASE), signature)
    for pattern, signature in (
        (r"compute capabilit|\bsm_?\d{2,3}\b|\b(?:gpu|cuda) arch|\b(?:ampere|hopper|blackwell)\b", _WRONG_GPU),
        (
            r"\bno (?:cuda |nvidia )?gpus?\b|\bno cuda devices?\b|\b(?:cuda|gpus?) (?:is |are )?(?:not |un)available",
            _NO_GPU,
        ),
        (r"\b(?:rendezvous|master_addr|master_port|nproc.per.node|hostfile)\b", _IN_THE_LAUNCH),
        (
            r"\b(?:not installed|please install|pip install|not (?:compiled|built) with|version mismatch)\b"
            r"|\b(?:requires?|required|needs)\b.{0,60}(?:>= ?|version )\d{1,3}\.\d"
            r"|\b(?:torch|cuda|cudnn|cublas|nccl|triton|engine|attn)\b[ a-z>=]{1,12}\d{1,3}\.\d.{0,40}\brequired\b",
            _BETWEEN_PACKAGES,
        ),
    )
]
_BUILDER = re.compile(r"/(?:torch/utils/cpp_extension\.py|op_builder/|triton/runtime/build\.py)")
_GPU_LIBRARY = re.compile(r"/(?:transformer_engine|triton|flash_attn|apex|nvfuser\w*|xformers|torch/_inductor)/")
#: A library refuses bad input with a ValueError, a RuntimeError or an assertion. These mean that it tripped.
_SLIP = re.compile(r"(?:Attribute|Index|Key|Name|Type|UnboundLocal)Error|StopIteration")
_CHANGED_INTERFACE = re.compile(
    r"unexpected keyword argument|incompatible function arguments|positional arguments? but|takes no arguments"
)


def is_unknown(signature: Signature) -> bool:
    return not signature.match


def classify(raised: Raised) -> Signature:
    innermost = raised.raised_in.text if raised.raised_in else ""
    installed = "-packages/" in innermost
    if subject := next((signature for words, signature in _SUBJECTS if words.search(raised.headline)), None):
        return subject
    no_program = "in _execute_child" in innermost and raised.headline.startswith("FileNotFoundError")
    if no_program or _BUILDER.search(innermost):
        return _BETWEEN_PACKAGES
    if raised.compiling:
        return _IN_A_GPU_LIBRARY
    if raised.importing or ("__init__.py" in innermost and _GPU_LIBRARY.search(innermost)):
        return _BETWEEN_PACKAGES
    if installed and _CHANGED_INTERFACE.search(raised.headline) and "torch/nn/modules" not in innermost:
        return _BETWEEN_PACKAGES
    if installed and _GPU_LIBRARY.search(innermost) and _SLIP.match(raised.headline):
        return _IN_A_GPU_LIBRARY
    return _IN_THE_PROGRAM
