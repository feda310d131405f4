import pytest

from envdoctor.api import (
    Action,
    Allreduce,
    Arrival,
    Bandwidth,
    Ending,
    NcclTests,
    PeerCopies,
    PeerCopy,
    Policy,
    Route,
    Sharing,
    Status,
    Step,
    Timing,
    Trouble,
)
from envdoctor.checks import nccl, nccl_bandwidth, p2p
from envdoctor.model.policy import Floors
from envdoctor.probes.nccl_tests_output import parse_nccl_tests
from envdoctor.probes.peer_copies import plan
from envdoctor.testing import judge
from tests.support.nccl_tests import table
from tests.support.standins import pci

GPUS = tuple(map(pci, range(4)))
H100, A100 = "NVIDIA H100 80GB HBM3", "NVIDIA A100-SXM4-80GB"


def peers(arrival, where=lambda copy: True, gpus=GPUS):
    copies = (PeerCopy(*copy, arrival if where(copy) else Arrival.CORRECT, "why") for copy in plan(len(gpus)))
    return PeerCopies(gpus, tuple(copies))


def routed(via, **fields):
    routes = tuple(Route(one, other, via) for one in range(4) for other in range(4) if one != other)
    return Allreduce(True, "2.28.9", gpus=GPUS, routes=routes, **fields)


@pytest.mark.parametrize("members", range(2, 17))
def test_the_plan_has_every_ordered_pair_and_nobody_busy_twice_in_a_round(members):
    copies = plan(members)

    assert sum(copy.sharing is Sharing.CUMEM for copy in copies) == members * (members - 1)
    assert len({(copy.round, copy.source) for copy in copies}) == len(copies)
    assert len({(copy.round, copy.target) for copy in copies}) == len(copies)


def test_a_gpu_that_is_in_every_broken_pair_is_the_subject():
    [finding] = judge(p2p.pairs, peers(Arrival.HUNG, lambda copy: copy.target == 2))

    assert finding.summary.startswith(f"Copies between GPU {pci(2)} and 3 others hang")
    assert (finding.subject, finding.action) == (pci(2), Action.DRAIN_NODE)


@pytest.mark.parametrize(("via", "status"), [("P2P/CUMEM", Status.WARN), ("P2P/IPC/read", Status.FAIL)])
def test_a_broken_path_fails_only_if_nccl_takes_it(via, status):
    [finding] = judge(p2p.pairs, peers(Arrival.CORRUPT, lambda copy: copy.sharing is Sharing.IPC), routed(via))

    assert finding.status is status


def test_pairs_that_were_not_reached_are_no_pass():
    [finding] = judge(p2p.pairs, peers(Arrival.UNTRIED, lambda copy: copy.source == 3))

    assert finding.unfinished


def test_a_handle_that_nccl_does_not_need_may_be_refused():
    [finding] = judge(
        p2p.handles, peers(Arrival.REFUSED, lambda copy: copy.sharing is Sharing.IPC), routed("P2P/CUMEM")
    )

    assert (finding.status, "legacy IPC" in finding.summary) == (Status.INFO, True)


def test_garbage_between_two_processes_on_one_gpu_fails():
    [finding] = judge(p2p.handles, peers(Arrival.CORRUPT, gpus=(pci(0), pci(0))))

    assert (finding.status, finding.subject) == (Status.FAIL, pci(0))


def test_host_memory_that_corrupts_warns():
    [finding] = judge(p2p.host_memory, peers(Arrival.CORRUPT, lambda copy: copy.sharing is Sharing.HOST))

    assert finding.fix.startswith("export NCCL_CUMEM_HOST_ENABLE=0")


@pytest.mark.parametrize(("via", "status"), [("NET/Socket/0", Status.WARN), ("NET/IB/0/GDRDMA", Status.PASS)])
def test_tcp_within_a_node_warns(via, status):
    assert [finding.status for finding in judge(p2p.transports, routed(via))] == [status]


def test_nvls_that_was_given_up_is_the_node_s_fault():
    [finding] = judge(p2p.nvls, routed("P2P/CUMEM", nvls_failure="Failed to bind NVLink SHARP (NVLS) Multicast memory"))

    assert (finding.status, finding.action) == (Status.WARN, Action.DRAIN_NODE)


def test_a_full_gpu_is_no_failure_of_nccl():
    step = Step("join", Ending.FAILED, error="NcclError: error 1", output="NCCL WARN Cuda failure 2 'out of memory'")

    [finding] = judge(nccl.allreduce, Allreduce(False, "2.28.9", gpus=GPUS, trouble=Trouble(step, (0,))))

    assert finding.unfinished


NO_MPI = "all_reduce_perf: error while loading shared libraries: libmpi.so.40: cannot open shared object file"
FAILURE = "node: Test NCCL failure common.cu:222 'invalid usage / '"


@pytest.mark.parametrize(
    ("text", "ending", "named", "status", "unfinished"),
    [
        (table(), Ending.PASSED, False, Status.PASS, False),
        (table(wrong="7"), Ending.FAILED, False, Status.FAIL, False),
        (FAILURE, Ending.FAILED, False, Status.FAIL, False),
        (table()[:700], Ending.HUNG, False, Status.FAIL, False),
        (table(), Ending.CRASHED, False, Status.FAIL, False),
        (table(), Ending.FAILED, False, Status.SKIP, True),
        (table(ranks=1), Ending.PASSED, False, Status.SKIP, True),
        (table(nccl=22803), Ending.PASSED, False, Status.SKIP, True),
        (NO_MPI, Ending.FAILED, False, Status.SKIP, False),
        (NO_MPI, Ending.FAILED, True, Status.SKIP, True),
    ],
    ids=range(10),
)
def test_nccl_tests(text, ending, named, status, unfinished):
    run = NcclTests(
        ("all_reduce_perf",), named, 8, Step("command", ending, output=text), parse_nccl_tests(text), "2.28.9"
    )

    assert [(one.status, one.unfinished) for one in judge(nccl_bandwidth.tests, run)] == [(status, unfinished)]


def sweep(name, gpus, mebibytes, speed):
    return Bandwidth("nccl-tests", (name,) * gpus, (Timing(1 << 20, 1, 1), Timing(mebibytes << 20, 1, speed)))


@pytest.mark.parametrize(
    ("name", "gpus", "mebibytes", "speed", "status"),
    [
        (A100, 8, 1024, 231.72, Status.PASS),
        (A100, 8, 64, 210.68, Status.PASS),
        (A100, 8, 1024, 115, Status.WARN),
        (A100, 2, 1024, 75, Status.PASS),
        (H100, 8, 1024, 25, Status.WARN),
        ("NVIDIA B200", 8, 16, 254.96, Status.PASS),
        ("NVIDIA B200", 8, 1024, 254.96, Status.WARN),
        ("NVIDIA H200 NVL", 8, 1024, 25, Status.INFO),
        ("NVIDIA A100 80GB PCIe", 4, 1024, 25, Status.INFO),
        (H100, 1, 64, 0, Status.INFO),
    ],
)
def test_the_floor_follows_the_gpu_and_the_size(name, gpus, mebibytes, speed, status):
    assert [one.status for one in judge(nccl_bandwidth.bandwidth, sweep(name, gpus, mebibytes, speed))] == [status]


@pytest.mark.parametrize(("floor", "status"), [(450, Status.FAIL), (20, Status.PASS)])
def test_the_site_s_floor_replaces_ours(floor, status):
    [finding] = judge(nccl_bandwidth.bandwidth, sweep(H100, 8, 1024, 25), Policy(bandwidth=Floors(node=floor)))

    assert finding.status is status


@pytest.mark.parametrize(("via", "action"), [("P2P/CUMEM", Action.DRAIN_NODE), ("SHM/direct", Action.FIX_LAUNCH)])
def test_a_node_is_not_blamed_for_p2p_that_is_switched_off(via, action):
    [finding] = judge(nccl_bandwidth.bandwidth, sweep(H100, 4, 1024, 25), routed(via))

    assert finding.action is action
