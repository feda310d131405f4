"""The real CUDA build of torch, healthy and broken."""

import json
import re
import shutil
import subprocess

import pytest

from benchmarks.library_faults import FAULTS, Fault
from benchmarks.measure import RIG
from tests.support.cli import clean_env, envdoctor
from tests.support.venv import after_pasting

pytestmark = [pytest.mark.wheels, pytest.mark.skipif(not (RIG / "wheels").exists(), reason="needs `make rig`")]


@pytest.fixture
def root(request):
    """Beside the CUDA venv, as hard links cannot cross file systems."""
    path = RIG / f"fault-{re.sub(r'[^a-z0-9]', '', request.node.name)}"
    shutil.rmtree(path, ignore_errors=True)
    yield path
    shutil.rmtree(path, ignore_errors=True)


def static(python, env):
    return envdoctor(
        "check", "--level", "static", "--format", "json", "--python", python, "--skip", "container", env=env
    )


@pytest.mark.parametrize("name", FAULTS)
def test_the_cause_is_named_once(name, root):
    fault = FAULTS[name]
    python, env = fault.make(root)
    result = static(python, env)

    if not fault.names:
        assert (result.code, result.alarms) == (0, [])
        return
    [alarm] = result.alarms
    assert alarm["category"] == "library"
    assert all(re.search(words, json.dumps(alarm)) for words in fault.names), alarm
    assert result.code == 1 or not fault.fatal
    if alarm["action"] == "fix-launch":
        assert static(python, after_pasting(alarm["fix"], **env)).alarms == []


@pytest.mark.parametrize("name", ["healthy", "nccl-preloaded-links", "nvjitlink-on-library-path", "cudnn-preloaded"])
def test_the_prediction_is_what_torch_maps(name, root):
    python, env = FAULTS[name].make(root)
    code = "import torch; print(open('/proc/self/maps').read())"
    maps = subprocess.check_output([python, "-c", code], env=clean_env(**env), text=True)
    facts = envdoctor("snapshot", "--level", "static", "--python", python, env=env).json["facts"]

    predicted = {one["real_path"] for one in facts["libraries"]["loads"] if not one["late"]}
    assert {path for path in predicted if "/nvidia/" in path} == set(re.findall(r"/\S+/nvidia/\S+", maps))


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="needs a machine with no driver")
def test_with_no_driver_that_is_the_one_failure():
    result = envdoctor("check", "--format", "json", "--python", RIG / "cuda/bin/python")

    assert [(one["id"], one["category"]) for one in result.findings("fail")] == [("driver.present", "driver")]


@pytest.mark.parametrize(
    ("wheels", "words"),
    [
        (["transformer_engine-2.21.0"], "no core package"),
        (["transformer_engine-2.21.0", "transformer_engine_cu13-2.21.0"], "transformer-engine-torch is not installed"),
    ],
)
def test_transformer_engine_without_all_its_packages(wheels, words, root):
    [alarm] = static(*Fault(install=tuple(wheels)).make(root)).alarms

    assert (alarm["id"], alarm["status"]) == ("transformer-engine.packages", "fail")
    assert words in alarm["summary"]


def test_transformer_engines_core_links_in_the_model_as_it_really_does(root):
    python, _ = Fault(install=["transformer_engine-2.21.0", "transformer_engine_cu13-2.21.0"]).make(root)
    facts = envdoctor("snapshot", "--level", "static", "--python", python).json["facts"]
    real = subprocess.run(
        [python, "-c", "import torch, transformer_engine.common"], env=clean_env(), capture_output=True, text=True
    )

    [engine] = [one for one in facts["libraries"]["extensions"] if one["module"] == "transformer_engine"]
    loader_failed = bool(re.search(r"cannot open shared object|undefined symbol|shared object not found", real.stderr))
    assert bool(engine["problems"]) == loader_failed, (engine["problems"], real.stderr)
    assert any(arch.startswith("sm_90") for arch in engine["architectures"])
