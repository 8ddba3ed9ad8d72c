import re
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import triton

from tests.cli.support import tkernels
from tests.support import each_op, grad_output_for, has_matmul, is_detection, plainest
from tkernels import __version__
from tkernels.catalog import OPS
from tkernels.catalog.spec import Sampler
from tkernels.launcher.execute import executing_with, run_on_device
from tkernels.perf.steps import launches_of


def test_explain_prints_grid_configuration_source_and_bytes():
    output = tkernels("explain", "hinge_loss", "--shape", 1000000).output
    assert re.search(r"forward +hinge_loss +\(489,\) +BLOCK=2048 num_warps=4 +heuristic +9,001,956\n", output)
    assert re.search(r"backward +from_byte_grads .* 5,000,004\n", output)
    assert "Minimum: 12,000,000 bytes" in output
    assert (
        "Minimum: 8,000,000 bytes" in tkernels("explain", "hinge_loss", "--shape", 1000000, "--frozen", "input").output
    )


def test_explain_compiles_for_a_target():
    output = tkernels("explain", "target_assign", "--shape", "32,8732,4", "--target", "SM_90").output
    assert re.search(r"assign_matches .* 0 +[\d,]+ +128 +128\n", output)


@pytest.mark.parametrize("shape", ["4096x1000", "(4096, 1000)", "[4_096,1000]", "4096 X 1000", "4096 1000"])
def test_explain_reads_a_shape_as_people_type_it(shape):
    assert (
        tkernels("explain", "NLL_Loss", "--shape", shape).output
        == tkernels("explain", "nll_loss", "--shape", "4096,1000").output
    )


@each_op(lambda op: not is_detection(op) and not has_matmul(op))
def test_the_bytes_that_explain_prints_are_those_that_the_meter_counts(interpreted, op):
    arguments = plainest(op).make(Sampler(torch.float32, "cpu"), plainest(op).shape)
    interpreted.run(op.step, op.function, arguments, grad_output_for(op, arguments))
    predicted = [launch.min_bytes for name, launch in launches_of(op, arguments) if name != "fused"]
    assert predicted == [event.distinct for event in interpreted.meter.events]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["bench", "hinge"], "unknown op 'hinge'; the known ones are " + ", ".join(map(repr, OPS))),
        (["tune", "hinge"], "unknown op 'hinge'; the known ones are 'hinge_loss'"),
        (["tune", "--target", "h100"], "target must be one of sm_75, sm_80"),
        (["tune", "--budget", 0], "budget must be a positive number of seconds"),
        (["tune", "--recipe", "none.toml"], "cannot read the recipe none.toml: No such file"),
        (["plot", "none.json"], "cannot read none.json: No such file"),
        (["bench", "--compare", "none.json"], "cannot read none.json: No such file"),
        (["explain", "loss", "--shape", 1], "unknown op 'loss'"),
        (["explain", "mean", "--shape", "1,000,000"], "without thousands separators"),
        (["explain", "mean", "--shape", "-4"], "--shape takes sizes"),
        (["explain", "mean", "--shape", 10**15], "at most 2^40 elements"),
        (["explain", "nll_loss", "--shape", 7], "rows, classes and any further axes, such as [13, 101]"),
        (["explain", "mean", "--shape", 7, "--dtype", "int8"], "unknown dtype 'int8'"),
        (["explain", "mean", "--shape", 7, "--case", "outer axes"], "dim must name each axis once"),
        (["explain", "mean", "--shape", 7, "--target", "sm_1"], "target must be one of sm_75, sm_80"),
    ],
)
def test_mistakes_get_a_message_and_no_traceback(words, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = tkernels(*words)
    assert result.exit_code == 2
    assert message in result.output


def test_doctor(monkeypatch, tmp_path):
    monkeypatch.setenv("TKERNELS_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TKERNELS_BACKEND", "Triton")
    facts = dict(re.split(r"  +", line) for line in tkernels("doctor").output.splitlines())
    assert (facts["torch"], facts["triton"], facts["cache folder"]) == (
        torch.__version__,
        triton.__version__,
        str(tmp_path),
    )
    assert facts["backend"].startswith("triton")
    assert ("no GPU" in facts["device"]) != torch.cuda.is_available()


def no_compiler(launch):
    raise RuntimeError("Failed to find C compiler.")


@pytest.mark.parametrize(
    ("executor", "status", "words"),
    [
        (run_on_device, 0, "A kernel ran on the GPU"),
        (no_compiler, 1, "could not run on the GPU. RuntimeError: Failed to find C compiler."),
        (lambda launch: subprocess.check_call(["false"]), 1, "false failed, as printed above. It needs Python.h"),
        (lambda launch: [tensor.zero_() for tensor in launch.tensors.values()], 1, "It gave 0.0"),
    ],
)
def test_doctor_launches_a_kernel_on_a_gpu_and_names_what_stops_it(monkeypatch, executor, status, words):
    cuda = SimpleNamespace(device_count=lambda: 1, get_device_name=lambda index: "Test Card")
    on_the_cpu = SimpleNamespace(cuda=cuda, device={"cuda": "cpu"}.get, arange=torch.arange, __version__="2")
    monkeypatch.setattr(sys.modules["tkernels.cli.doctor"], "torch", on_the_cpu)
    with executing_with(executor):
        result = tkernels("doctor")
    assert (result.exit_code, words in result.output) == (status, True)


def test_version_and_flags_in_the_help():
    assert tkernels("--version").output == f"tkernels {__version__}\n"
    assert re.search(r"--quick +Two small sizes", tkernels("bench", "--help").output)


def test_doctor_names_a_bad_variable(monkeypatch):
    monkeypatch.setenv("TKERNELS_CHECK", "maybe")
    assert "unknown TKERNELS_CHECK" in tkernels("doctor").output


def test_explain_shows_the_schedule_that_a_budget_leads_to():
    command = ["explain", "linear_cross_entropy", "--shape", "16384,4096,128256", "--dtype", "bfloat16"]
    output = tkernels(*command).output
    assert "Schedule: grad_in_forward, with the FLOPs of 3.51 matmuls" in output
    assert ("Counted peak: 1,3" in output, output.count("tile_powers")) == (True, 1)
    assert "for 128,256 of the 128,256 classes" in tkernels(*command, "--memory-budget", "2GB").output


@pytest.mark.parametrize("budget", ["1GB", "1e9", "1_000_000_000", "0.932 GiB", "1000mb"])
def test_explain_takes_sizes_and_types_as_people_type_them(budget):
    words = "--shape", "8192,4096,128256", "--dtype", "BF16", "--memory-budget", budget
    output = tkernels("explain", "linear_cross_entropy", *words).output
    assert "tokens = 8192, hidden size = 4096, classes = 128256" in output
    assert "the FLOPs of 3.07 matmuls" in output


def test_explain_says_which_axis_it_takes_for_the_classes():
    output = tkernels("explain", "cross_entropy", "--shape", "8,2048,32000").output
    assert "rows = 8, classes = 2048, further axes = 32000" in output


@pytest.mark.slow
@pytest.mark.versions
@pytest.mark.parametrize("target", ["sm_75", "sm89", "9.0", "sm_120"])
def test_explain_compiles_for_any_architecture_from_sm_75(target):
    assert "registers" in tkernels("explain", "mean", "--shape", "64", "--target", target).output
