"""What a probe saw working beats any table."""

from envdoctor.api import TorchRun


def job_ran(run: TorchRun | None, package: str) -> bool:
    """Whether a package's own job, such as `flash-attn.attention`, gave the right values on the GPU."""
    return run is not None and any(step.passed and step.name.startswith(f"{package}.") for step in run.steps)
