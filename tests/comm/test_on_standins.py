"""The probes' own code and the checks, from the command line, on stand-ins for the driver and NCCL."""

from pathlib import Path

import pytest

from tests.support.standins import pci

NCCL = ["nccl"]


def by_id(result):
    return {finding["id"]: finding for finding in result.json["findings"]}


def test_eight_healthy_gpus(check, node):
    result = check("nvls=16")
    found = by_id(result)

    assert (result.code, result.alarms) == (0, [])
    assert found["nccl.allreduce"]["summary"] == "2.28.9, allreduce correct on 8 GPUs"
    assert found["p2p.pairs"]["summary"] == "56 of 56 directions copy correctly"
    assert found["p2p.transports"]["evidence"][2].split() == ["1", pci(1), "P2P", "-", *["P2P"] * 6]
    assert found["p2p.nvls"]["summary"] == "NVLS on 16 channels"
    assert result.json["components"]["nccl"] == {"version": "2.28.9", "path": f"{node}/libnccl.so.2", "how": "observed"}


def test_one_gpu_runs_two_processes_and_skips_the_pairs(check):
    found = by_id(check("numa=0", gpus=1))

    assert found["nccl.allreduce"]["summary"] == "2.28.9, allreduce correct on 2 ranks of 1 GPU"
    assert found["p2p.handles"]["summary"] == "memory shared by cuMem and legacy IPC"
    assert (found["p2p.pairs"]["status"], found["p2p.host-memory"]["status"]) == ("skip", "info")


@pytest.mark.parametrize(("gpus", "on"), [(1, "1 rank of 1 GPU"), (3, "3 GPUs")])
def test_exclusive_mode_is_respected(check, gpus, on):
    result = check("mode=3", gpus=gpus)

    assert result.code == 0
    assert by_id(result)["nccl.allreduce"]["summary"] == f"2.28.9, allreduce correct on {on}"


def test_gpus_without_p2p_are_no_alarm(check):
    result = check("peers=0", gpus=2)

    assert (result.code, result.alarms) == (0, [])
    assert by_id(result)["p2p.transports"]["summary"] == "NCCL uses SHM"


def test_a_pair_that_hangs_is_one_finding_under_a_short_timeout(check):
    result = check("to3@2=hang", "to2@3=hang", options=["--timeout", "10"])
    [alarm] = result.alarms

    assert (result.code, alarm["id"], alarm["action"]) == (1, "p2p.pairs", "drain-node")
    assert alarm["summary"].startswith(f"Copies between GPUs {pci(2)} and {pci(3)} hang")


def test_a_pair_that_corrupts_is_one_finding_with_the_way_round(check):
    [alarm] = check("to3@2=corrupt").alarms

    assert alarm["summary"].startswith(f"Copies between GPUs {pci(2)} and {pci(3)} arrive corrupted")
    assert alarm["fix"].startswith("export NCCL_P2P_DISABLE=1\n# Cost: ")
    assert ["2", pci(2), "ok", "ok", "-", "CORRUPT", *["ok"] * 4] in [line.split() for line in alarm["evidence"]]
    assert "passed allreduce with NCCL_P2P_DISABLE=1" in [" ".join(line.split()) for line in alarm["evidence"]]


def test_the_way_round_a_broken_pair_works(check):
    result = check("to1@0=corrupt", gpus=2, NCCL_P2P_DISABLE="1")

    assert (result.code, [alarm["status"] for alarm in result.alarms]) == (0, ["warn"])


def test_a_fault_of_cumem_alone_costs_only_cumem(check):
    [alarm] = check("cumem_to1@0=corrupt", gpus=2).alarms

    assert alarm["fix"].startswith("export NCCL_CUMEM_ENABLE=0\n")


def test_the_other_pairs_are_still_tried_after_a_crash(check):
    [alarm] = check("to1@0=crash", gpus=3).alarms

    assert f"{pci(0)} to {pci(1)} by cuMem: SIGSEGV" in alarm["evidence"]
    assert not any("?" in line for line in alarm["evidence"])


def test_the_job_s_own_setting_is_singled_out(check):
    [alarm] = check(
        "nccl=init", "cure=NCCL_NET:", gpus=1, only=NCCL, NCCL_NET="IB", NCCL_ALGO="Ring", NCCL_PROTO="LL"
    ).alarms

    assert alarm["summary"] == (
        "The allreduce of NCCL 2.28.9 failed: Failed to initialize any NET plugin; it passes without NCCL_NET."
    )
    assert (alarm["category"], alarm["fix"].splitlines()[0]) == ("launch", "unset NCCL_NET")


def test_a_setting_in_a_conf_file_is_named_with_its_file(check, tmp_path):
    (tmp_path / "nccl.conf").write_text("NCCL_ALGO=NVLS\n")

    [alarm] = check("nccl=corrupt", "cure=NCCL_ALGO:", gpus=2, only=NCCL, NCCL_CONF_FILE=tmp_path / "nccl.conf").alarms

    assert alarm["summary"].endswith("it passes without NCCL_ALGO.")
    assert f"# Or remove NCCL_ALGO from {tmp_path}/nccl.conf." in alarm["fix"]


def test_a_hang_is_cured_by_one_switch(check):
    [alarm] = check("nccl=hang", "cure=NCCL_CUMEM_HOST_ENABLE:0", gpus=2, only=NCCL, options=["--timeout", "12"]).alarms

    assert " hung: " in alarm["summary"]
    assert alarm["summary"].endswith("it passes with NCCL_CUMEM_HOST_ENABLE=0.")
    assert "SYS_NICE" in alarm["fix"]


def test_wrong_sums_that_do_not_return(check):
    [alarm] = check("nccl=corrupt", "once=1", gpus=2, only=NCCL).alarms

    assert "gave wrong values: element 512 of 1024 sums is -1, not 25" in alarm["summary"]
    assert alarm["summary"].endswith("the fault comes and goes.")


@pytest.mark.parametrize(
    ("fault", "words"), [("ncclCommInitRank@1=crash", "crashed with SIGSEGV"), ("nccl@1=async", "status=12")]
)
def test_the_rank_at_fault_is_named_while_the_others_wait(check, fault, words):
    [alarm] = check(fault, gpus=2, only=NCCL).alarms

    assert words in alarm["summary"]
    assert alarm["evidence"][0].startswith(f"rank 1 ({pci(1)}), while ")


def test_a_slow_start_under_a_short_timeout_is_inconclusive(check):
    result = check("ncclCommInitRank=hang", gpus=2, only=NCCL, options=["--timeout", "4"])

    assert (result.code, result.alarms) == (3, [])


def test_an_error_in_sends_alone_only_warns(check):
    result = check("nccl=send", gpus=2, only=NCCL)

    assert [(alarm["id"], alarm["status"]) for alarm in result.alarms] == [("nccl.send-receive", "warn")]
    assert by_id(result)["nccl.allreduce"]["status"] == "pass"


def test_nothing_is_left_in_dev_shm(check, tmp_path):
    [alarm] = check("nccl=shm", gpus=1, only=NCCL).alarms
    made = [line for note in tmp_path.glob("segments-*") for line in note.read_text().split()]

    assert "No space left on device" in alarm["summary"]
    assert made and not any(Path(path).exists() for path in made)


@pytest.mark.parametrize("in_file", [False, True])
def test_the_job_is_neither_joined_nor_written_over(check, tmp_path, in_file):
    log, dump, conf = tmp_path / "job.log", tmp_path / "topo.xml", tmp_path / "nccl.conf"
    log.write_text("the job's log")
    settings = {"NCCL_DEBUG_FILE": log, "NCCL_TOPO_DUMP_FILE": dump, "NCCL_COMM_ID": "localhost:9"}
    conf.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))

    result = check(gpus=1, only=NCCL, **{"NCCL_CONF_FILE": conf} if in_file else settings)

    assert by_id(result)["nccl.allreduce"]["status"] == "pass"
    assert (log.read_text(), dump.exists()) == ("the job's log", False)


def test_sends_that_go_wrong_are_experimented_on_too(check):
    [alarm] = check("cumem_to2@0=corrupt", gpus=3, only=NCCL).alarms

    assert (alarm["id"], alarm["evidence"][0][:21]) == ("nccl.send-receive", f"rank 2 ({pci(2)})")
    assert "values from rank 0 is -1" in alarm["summary"]
    assert alarm["summary"].endswith("it passes with NCCL_CUMEM_ENABLE=0.")
