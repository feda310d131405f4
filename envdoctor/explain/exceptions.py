"""What can be said of an exception that no signature knows, from where it was raised."""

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
    "An installed package could not be imported, or could not call another: {exception}",
    "Install versions of these packages that were released for each other. This lists the declared conflicts:\n"
    "python -m pip check",
)
_IN_A_GPU_LIBRARY = _unknown(
    "python.library-exception",
    Category.LIBRARY_BUG,
    "A GPU library failed in its own code: {exception}",
    "Try the release of that library that goes with this torch, and report the traceback to its project.",
)
_GPU_LIBRARY = re.compile(r"/(?:transformer_engine|triton|flash_attn|apex|nvfuser\w*|xformers|torch/_inductor)/")
#: A library refuses bad input with a ValueError, a RuntimeError or an assertion. These mean that it tripped.
_SLIP = re.compile(r"(?:Attribute|Index|Key|Name|Type|UnboundLocal)Error|StopIteration")
_CHANGED_INTERFACE = re.compile(
    r"unexpected keyword argument|incompatible function arguments|positional arguments? but"
)


def is_unknown(signature: Signature) -> bool:
    return not signature.match


def classify(raised: Raised) -> Signature:
    innermost = raised.raised_in.text if raised.raised_in else ""
    installed = "-packages/" in innermost
    if raised.importing or ("__init__.py" in innermost and _GPU_LIBRARY.search(innermost)):
        return _BETWEEN_PACKAGES
    if installed and _CHANGED_INTERFACE.search(raised.headline) and "torch/nn/modules" not in innermost:
        return _BETWEEN_PACKAGES
    if installed and _GPU_LIBRARY.search(innermost) and _SLIP.match(raised.headline):
        return _IN_A_GPU_LIBRARY
    return _IN_THE_PROGRAM
