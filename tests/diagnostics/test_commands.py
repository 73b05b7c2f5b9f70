"""gemm-doctor's env, check, run, tune and rules."""

import pytest

from gemm_core import Finding, register_rule
from tests.support.doctor import doctor

GEMM = "-m 16 -n 16 -k 16 --dtype fp16"
GPT2 = "-m 4096 -n 50257 -k 768 --dtype bf16 --trans-b T"
CUDA90 = "-m 2097153 -n 2 -k 2 --dtype fp32 --gpu P100 --cuda 9.0"


def test_check_as_json():
    answer = doctor(f"check {GPT2} --gpu H100 --json").json
    (report,) = answer["reports"]
    assert answer["environment"]["cc"] == "9.0"
    assert (report["spec"]["n"], report["count"]) == (50257, 1)
    assert report["plan"] == {"backend": "hopper", "remedies": []}
    assert report["findings"][0].keys() >= {"code", "severity", "message", "fix", "remedy"}
    assert {"name": "gemm_ex", "objections": []} in report["backends"]
    assert "driver-too-old" in [item["code"] for item in report["unchecked"]]


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (CUDA90, 1),
        (f"{CUDA90} --ignore cuda90-shape-bug", 0),
        (f"{CUDA90} --ignore 'k51, CUDA90-shape-bug'", 0),
        (f"{CUDA90} --ignore K999", 2),
        (f"{GPT2} --gpu H100", 0),
        (f"{GPT2} --gpu H100 --strict", 1),
        (f"{GEMM} --gpu H100 --backend legacy", 1),
        (f"{GEMM} --require-gpus 99", 1),
        (f"{GEMM} --lda 3", 2),
        (f"{GEMM} --gpu Voodoo", 2),
        (f"{GEMM} --backend nothing", 2),
        ("-m 16", 2),
        ("", 2),
        ("nowhere.csv", 2),
    ],
)
def test_exit_status(arguments, status):
    answer = doctor(f"check {arguments}", status)
    assert bool(answer.stderr) == (status == 2)


@pytest.mark.parametrize("command", [f"check {GEMM}", "env", "audit -", "fleet .", "selftest"])
def test_a_misspelt_code_is_refused(command):
    assert "Did you mean misaligned?" in doctor(f"{command} --ignore misalined", 2).stderr


def test_a_plug_in_may_have_codes_of_its_own():
    register_rule(lambda spec, env: [Finding(code="house-rule", severity="error", message="no")])
    assert "house-rule" in doctor(f"check {GEMM} --gpu H100", 1).stdout
    assert doctor(f"check {GEMM} --gpu H100 --ignore house-rule").stderr == ""
    answer = doctor(f"check {GEMM} --gpu H100 --ignore house-rule,misalined")
    assert "Did you mean misaligned?" in answer.stderr


def test_json_may_come_before_the_command():
    assert doctor("--json rules").json == doctor("rules --json").json


def test_help_describes_each_command_in_full():
    assert "..." not in doctor("--help").stdout.partition("Commands:")[2]


def test_without_a_gpu_check_still_runs_the_shape_rules(standin):
    standin.install(gpus=0)
    text = doctor(f"check {GPT2}").stdout
    assert "50264" in text
    assert "--gpu" in text


def test_a_snapshot_answers_for_its_machine(standin, tmp_path):
    (tmp_path / "node.json").write_text(doctor("env --json --gpu P100 --cuda 9.0").stdout)
    standin.install("H100")
    arguments = f"{CUDA90.partition('--gpu')[0]} --env {tmp_path}/node.json"
    assert "cuda90-shape-bug" in doctor(f"check {arguments}", 1).stdout


def test_a_stored_snapshot_opens_whole(tmp_path):
    """Users keep these files. This text must never be edited to make the test pass."""
    (tmp_path / "node.json").write_text(
        """{"schema": 1, "later": 1, "environment": {"has_gpu": true, "gpu": "NVIDIA H200",
        "cc": "9.0", "cuda": "13.0", "cublas": "13.1.0", "driver": "580.178.04", "os": "linux",
        "driver_cuda": "13.0", "device": 0, "cublas_path": "/opt/libcublas.so.13", "later": 1,
        "cublas_lt_path": "/opt/libcublasLt.so.13", "missing_symbols": ["cublasLtMatmul"],
        "variables": [["NVIDIA_TF32_OVERRIDE", "0"]], "gpu_problem": null, "cublas_problem": null}}"""
    )
    answer = doctor(f"check {GEMM} --env {tmp_path}/node.json --json").json
    assert answer["environment"]["variables"] == [["NVIDIA_TF32_OVERRIDE", "0"]]
    assert answer["reports"][0]["plan"]["backend"] == "gemm_ex"


def test_the_json_of_check_is_a_file_of_specs(tmp_path):
    first = doctor(f"check {GPT2} --gpu A100 --json")
    (tmp_path / "specs.json").write_text(first.stdout)
    assert doctor(f"check {tmp_path}/specs.json --gpu A100 --json").json == first.json


def test_text_from_outside_stays_text():
    text = doctor(f"check {GEMM} --cc 9.0 --gpu '[bold]Z[/bold]\x1b[2J'").stdout
    assert "[bold]Z[/bold]\\x1b[2J" in text


def test_run_verifies_the_plan_and_each_backend(standin):
    (report,) = doctor(f"run {GEMM} --bias --accumulate --json").json["reports"]
    assert [each["name"] for each in report["runs"] if each["verified"]][:3] == [
        "plan",
        "lt",
        "gemm_ex",
    ]
    assert "verified" in doctor(f"run {GEMM} --device cpu").stdout
    assert "use check" in doctor(f"run {GEMM} --gpu H100", 2).stderr
    assert "GiB" in doctor("run -m 999999 -n 999999 -k 8 --dtype fp32", 2).stderr


def test_run_notices_a_wrong_result_and_a_failure(standin):
    standin.number("skip_arithmetic").value = 1
    standin.fail("cublasSgemmEx", 14)
    text = doctor(f"run {GEMM}", 1).stdout
    assert "WRONG" in text
    assert "INTERNAL_ERROR" in text
    assert "verified" not in text


def test_tune(standin):
    (result,) = doctor(f"tune {GEMM} --json").json["results"]
    assert result["saved"]
    assert result["winner"]["verified"]
    assert {"lt", "gemm_ex"} <= {each["backend"] for each in result["candidates"]}
    assert "needs a GPU" in doctor(f"tune {GEMM} --device cpu", 1).stderr


def test_tune_host(standin, monkeypatch):
    monkeypatch.setattr("gemm_core.diagnostics.cli.tune._SIZE", 96)
    assert all(value > 0 for value in doctor("tune --host --json").json["host"].values())
    assert "GB/s" in doctor("tune --host").stdout
    assert "no GEMM" in doctor(f"tune --host {GEMM}", 2).stderr


def test_rules():
    assert "misaligned" in doctor("rules").stdout
    assert "50257" in doctor("rules misaligned --json").json["rules"][0]["example"]
    assert "Did you mean misaligned" in doctor("rules misalined", 2).stderr
    assert "gemm-doctor bugs K51" in doctor("rules K51", 2).stderr
