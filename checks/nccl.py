"""NCCL at work on this node."""

from collections.abc import Iterator
from dataclasses import replace

from envdoctor.api import Allreduce, Category, Outcome, Status, check, count, ok, skip, warn

from ._ranks import rank_problem
from ._remedies import experiment_lines, in_words, meaning, workaround

_READ_THE_LOG = "Run the job with NCCL_DEBUG=INFO, and give its log to envdoctor explain."


@check(
    "nccl.allreduce",
    Category.UNKNOWN,
    after=[
        "driver.*",
        "gpu.context",
        "gpu.fabric",
        "gpu.nvlink",
        "arch.nccl",
        "library.files",
        "library.shared-files",
        "library.unresolved",
        "settings.interface",
        "settings.network",
        "container.shm",
        "container.numa",
        "container.imex",
        "p2p.pairs",
    ],
)
def allreduce(run: Allreduce) -> Iterator[Outcome]:
    """An allreduce between processes gives the right sums, with the job's own NCCL and settings.

    One process a GPU reduces messages of three sizes, and compares every value. A lone GPU takes two ranks that pose as
    two hosts, which runs NCCL's bootstrap, plugin and network code, but no P2P.

    When it fails or hangs, it is run again with one change at a time: without the job's own NCCL settings, then without
    cuMem host memory, cuMem, NVLS, each plugin, InfiniBand, P2P and SHM. The finding gives the smallest change that
    passes, what it costs, and the likely real cause. Such a change is a way round the fault, and seldom its cure.
    """
    if run.trouble is None:
        on = count(len(run.gpus), "GPU") if run.several_gpus else f"{count(len(run.gpus), 'rank')} of 1 GPU"
        yield ok(f"{run.version}, allreduce correct on {on}", evidence=[f"{run.path}, network {run.network}"])
        return
    problem = rank_problem(
        run.trouble, f"The allreduce of NCCL {run.version}" if run.version else "NCCL", run.gpus, _READ_THE_LOG
    )
    problem = replace(problem, evidence=(*problem.evidence, *experiment_lines(run)))
    if run.trouble.step.name == "load" and run.version is None and problem.status is Status.FAIL:
        yield replace(problem, category=Category.LIBRARY, subject=run.path, fix=f"Reinstall the package of {run.path}.")
    elif run.remedy is None or problem.status is not Status.FAIL:
        yield problem
    elif not run.remedy:
        yield replace(
            problem, summary=f"{problem.summary.rstrip('.')}; it passed when run again, so the fault comes and goes."
        )
    else:
        gravest = meaning(run.remedy[-1])
        summary = f"{problem.summary.rstrip('.')}; it passes {in_words(run.remedy)}."
        fix = workaround(run.remedy)
        yield replace(problem, summary=summary, fix=fix, category=gravest.category, action=gravest.action, log="")


@check("nccl.send-receive", Category.P2P, after=["nccl.allreduce"])
def send_receive(run: Allreduce) -> Iterator[Outcome]:
    """Each rank can send to every other one through NCCL.

    An allreduce connects only neighbours. Pipeline and expert parallelism use the other pairs too. An error here, such
    as too little /dev/shm for all the connections, only warns, since a data-parallel job never makes them.
    """
    trouble = run.exchange_trouble
    if not run.passed or len(run.gpus) < 2:
        yield skip(f"Not examined: {'there was one rank' if run.passed else 'the allreduce did not pass'}.")
    elif trouble:
        problem = rank_problem(trouble, "NCCL's send and receive between all ranks", run.gpus, _READ_THE_LOG)
        if problem.status is Status.FAIL and trouble.step.error.startswith("NcclError"):
            yield warn(problem.summary, evidence=problem.evidence, fix=_READ_THE_LOG, category=Category.UNKNOWN)
        else:
            yield problem
