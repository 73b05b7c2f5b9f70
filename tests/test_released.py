"""What a release promised: its public surface, and the files that it stored. Never edit released/."""

import inspect
import json
import pickle
import pkgutil
import re
import shutil
from functools import cache
from pathlib import Path

import pytest

import gemm_core.diagnostics
from gemm_core import Environment, Finding, GemmSpec, Report, configure, plan
from gemm_core.backends.cublas.handles import session_for
from gemm_core.backends.cublas.lt import _heuristic
from gemm_core.compiler import compile_schedule
from tests.support.doctor import invoke

RELEASED = Path(__file__).with_name("released")
PROMISES = (RELEASED / "surface.txt").read_text().splitlines()
TUNING = next(RELEASED.glob("tuning-v1-*.json"))


def keeps(promise):
    """A promise is a flag, a dotted name, or something about one argument of a function."""
    if promise.startswith("gemm-doctor "):
        _, command, flag = promise.split()
        return re.search(f"{flag}(?![a-z-])", help_of(command))
    name, argument, claim = re.fullmatch(r"([\w.]+)(?:\((\w+)\) ?(.*))?", promise).groups()
    owner, _, member = name.rpartition(".")
    owner = pkgutil.resolve_name(owner)
    if argument is None:
        if inspect.ismodule(owner):
            return member in owner.__all__
        return hasattr(owner, member) or member in getattr(owner, "model_fields", ())
    parameters = inspect.signature(getattr(owner, member)).parameters
    if claim == "is optional":
        return parameters[argument].default is not inspect.Parameter.empty
    if claim:
        positional = [each.name for each in parameters.values() if each.kind != each.KEYWORD_ONLY]
        return claim == f"is argument {positional.index(argument)}"
    return argument in parameters


@cache
def help_of(command):
    return invoke(command, "--help").stdout


@pytest.mark.parametrize("with_torch", [False, True])
def test_the_public_surface(with_torch):
    if with_torch:
        pytest.importorskip("torch")
    promises = [each for each in PROMISES if each.startswith("gemm_core.torch") == with_torch]
    assert promises
    assert [promise for promise in promises if not keeps(promise)] == []


def test_a_broken_promise_is_noticed():
    broken = ["gemm_core.registry", "gemm_core.gemm(d)", "gemm_core.gemm(a) is optional", "gemm_core.gemm(b) is argument 0", "gemm-doctor env --js"]  # fmt: skip
    assert not any(map(keeps, broken))


def test_specs():
    for fields in json.loads((RELEASED / "specs.json").read_text()):
        assert fields.items() <= GemmSpec(**fields).model_dump(mode="json").items()
    stored = (RELEASED / "spec.pickle").read_bytes()
    assert pickle.loads(stored) == GemmSpec(m=4, n=5, k=6, dtype="bf16", trans_b=True)


def test_pickles_name_the_classes_where_they_were():
    homes = {"spec": [GemmSpec], "environment": [Environment], "findings": [Finding, Report]}
    for home, classes in homes.items():
        assert {each.__module__ for each in classes} == {f"gemm_core.{home}"}
    assert gemm_core.diagnostics.Audit.__module__ == "gemm_core.diagnostics.logs.auditing"


def test_a_model():
    torch = pytest.importorskip("torch")
    model = torch.load(RELEASED / "model.pt", weights_only=False)
    assert model(torch.ones(2, 8, dtype=torch.bfloat16)).shape == (2, 9)


def test_a_snapshot():
    stored = json.loads((RELEASED / "snapshot.json").read_text())["environment"]
    answer = invoke("check", RELEASED / "specs.json", "--env", RELEASED / "snapshot.json", "--json")
    assert (stored | {"device": None}).items() <= answer.json["environment"].items()


@pytest.mark.filterwarnings("ignore::gemm_core.GemmWarning")
@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_the_choices_of_a_tuning_cache_still_decide(request, tmp_path, cublas_alone, real):
    content = json.loads(TUNING.read_text())
    if not real:
        request.getfixturevalue("standin").install(content["gpu"])
    env = Environment.current()
    if (env.gpu, env.cublas) != (content["gpu"], content["cublas"]):
        pytest.skip("the cache is another machine's")
    classic, second, unpadded = (GemmSpec(**entry["spec"]) for entry in content["entries"])

    def choices():
        decision, session = plan(second)._decision, session_for(0)
        matmul = compile_schedule(decision, session.gpu).launches[-1]
        suggestions = [tuple(each.algo) for each in _heuristic(session, second, 8)]
        place = suggestions.index(matmul.arguments[12].fields)
        return plan(classic).backend, place, plan(unpadded).remedies

    assert choices() == ("lt", 0, ("realign",))
    shutil.copy(TUNING, tmp_path)
    configure(cache_dir=tmp_path)
    assert choices() == ("gemm_ex", 1, ())
    plan(GemmSpec(m=8, n=8, k=8, dtype="fp32"), tune=True)
    *kept, _ = json.loads((tmp_path / TUNING.name).read_text())["entries"]
    assert kept == [entry | {"config": None, "own_kernels": False} for entry in content["entries"]]
