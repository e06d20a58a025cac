"""What `load` does to Pyro's parameter store."""

import functools
import gc
import types
import weakref

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import no_guide, small_fnp
from kinds import NUMBERS
from pyro.infer import SVI, Predictive, Trace_ELBO, config_enumerate
from pyro.infer.autoguide import AutoCallable, AutoGuideList
from pyro.nn import PyroModule, PyroParam
from pyro.params.param_store import ParamStoreDict
from torch import nn
from torch.distributions import constraints, transform_to

import pyroflow as pf
from pyroflow.core import archive

X = torch.zeros(6)
STORE = pyro.get_param_store()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model"


def observe(name, x):
    """A helper that unrelated models share."""
    loc = pyro.param(name, torch.ones(()), constraint=constraints.positive)
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Normal(loc, 1e-2), obs=None if x.isnan().any() else x)
    return loc.item()


def function(name):
    return lambda x: observe(name, x)


class Program:
    def __init__(self, name):
        self.name = name

    def model(self, x):
        return observe(self.name, x)

    def guide(self, x):
        pass


def values(*names):
    return pytest.approx([pyro.param(name).item() for name in names])


def save_then_change(program, path):
    """The file has mine = 2 and other = 3; the store has 5 and 7."""
    for name, value in ("mine", 2.0), ("other", 3.0):
        pyro.param(name, torch.tensor(value), constraint=constraints.positive)
    pf.save(program, path)
    STORE["mine"], STORE["other"] = torch.tensor(5.0), torch.tensor(7.0)


@pytest.mark.parametrize(
    "build",
    [
        function,
        Program,
        lambda name: Program(name).model,
        lambda name: (function(name), no_guide),
        lambda name: types.SimpleNamespace(model=function(name), guide=no_guide),
        lambda name: config_enumerate(pf.matching(function(name))),
        lambda name: pyro.poutine.trace(function(name)),
        lambda name: torch.enable_grad()(function(name)),
        lambda name: functools.partial(function(name)),
    ],
)
def test_only_the_loaded_program_gets_a_saved_value_whose_name_is_taken(build, path):
    def run(program):
        return (program[0] if isinstance(program, tuple) else getattr(program, "model", program))(X)

    save_then_change(build("mine"), path)
    pf.load(path, into=(own := build("mine")))
    with pyro.poutine.block():
        assert values("mine", "other") == [5, 7]
        assert run(build("other")) == pytest.approx(7)
        assert run(own) == pytest.approx(2)
        assert values("mine", "other") == [2, 7]
        STORE["mine"] = torch.tensor(4.0)
        assert run(own) == pytest.approx(4)  # only once


def svi(model):
    SVI(model, no_guide, pyro.optim.SGD({"lr": 1e-8}), Trace_ELBO()).step(X + 3)
    assert 2 < pyro.param("mine") < 2.01


def fit(model):
    pf.fit(model, X + 3, epochs=2, learning_rate=1e-4, progress=False)
    assert 2 < pyro.param("mine") < 2.01


def predictive(model):
    assert Predictive(model, num_samples=2)(X * torch.nan)["x"].mean() == pytest.approx(2, abs=0.02)


def log_likelihood(model):
    assert pf.log_likelihood(model, X + 2).tolist() == pytest.approx([3.6862] * 6, abs=1e-3)


@pytest.mark.parametrize("use", [svi, fit, predictive, log_likelihood])
@pytest.mark.parametrize("taken", [False, True])
def test_every_way_of_running_the_program_starts_from_the_saved_value(use, taken, path):
    save_then_change(function("mine"), path)
    if not taken:
        del STORE["mine"]
    use(pf.load(path, into=function("mine")))
    assert values("other") == [7]
    assert pyro.param("mine").item() == pytest.approx(2, abs=0.01)


def test_free_names_are_restored_at_once_with_their_constraints(path):
    save_then_change(function("mine"), path)
    pyro.clear_param_store()
    pf.load(path, into=function("mine"))
    assert values("mine") == [2]
    assert pyro.param("mine").unconstrained().exp().item() == pytest.approx(2)


@pytest.mark.parametrize("listed", [False, True])
def test_a_parameter_of_the_guide_alone(listed, path):
    def build():
        def model():
            pyro.sample("z", dist.Normal(0, 1))

        def guide():
            return {"z": pyro.sample("z", dist.Delta(pyro.param("mine")))}

        (guides := AutoGuideList(model)).append(AutoCallable(model, guide))
        return model, guides if listed else guide

    save_then_change(build(), path)
    assert pf.load(path, into=build())[1]()["z"].item() == pytest.approx(2)
    assert values("other") == [7]


def test_a_parameter_inside_a_users_encoder(path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.module = nn.Identity()

        def forward(self, x):
            return self.module(x) * pyro.param("mine", torch.tensor(2.0), constraints.positive)

    fnp, x, _ = small_fnp(encoder=Encoder())
    expected = fnp.process.embed(x)
    save_then_change(fnp, path)
    assert torch.equal(pf.load(path, into=Encoder()).process.embed(x), expected)
    assert values("mine", "other") == [2, 7]


def test_the_programs_layers_take_their_names_and_other_layers_keep_theirs(path):
    class Model(PyroModule):
        def __init__(self):
            super().__init__()
            self.line, self.gain = nn.Linear(1, 1), PyroParam(torch.rand(()), constraints.positive)

        def forward(self):
            return self.gain * self.line(torch.ones(1))

    other, saved = pyro.module("other", nn.Linear(1, 1)), Model()
    expected = saved().item()
    pf.save(saved, path)
    saved.gain, bias = torch.tensor(9.0), other.bias.data.fill_(7)
    loaded = pf.load(path, into=Model())
    assert loaded().item() == expected
    assert pyro.param("line$$$bias") is loaded.line.bias
    assert pyro.param("other$$$bias") is other.bias
    assert bias == 7


def test_saving_again_before_a_run_keeps_each_programs_own_values(path):
    save_then_change(function("mine"), path)
    loaded, unrelated = pf.load(path, into=function("mine")), function("other")
    pf.save(loaded, path)
    pf.save(unrelated, path.with_name("unrelated"))
    assert values("mine", "other") == [5, 7]
    for file, name, expected in (path, "mine", 2), (path.with_name("unrelated"), "other", 7):
        pyro.clear_param_store()
        pf.load(file, into=function(name))
        assert values(name) == [expected]


def test_the_latest_load_wins_and_each_program_gets_its_own(path):
    first, second = Program("mine"), Program("mine")
    pyro.param("mine", torch.ones(()))
    for value in "2", "3", "4":
        STORE["mine"] = torch.tensor(float(value))
        pf.save(first, path.with_name(value))
    for value, program in ("4", first), ("3", second), ("2", first):
        pf.load(path.with_name(value), into=program)
    with pyro.poutine.block():
        assert [each.model(X) for each in (first, first, second)] == [2, 2, 3]
    assert values("mine") == [3]
    assert type(STORE) is ParamStoreDict


@pytest.mark.parametrize(
    ("change", "expected"),
    [(pyro.clear_param_store, 1), (lambda: STORE.__setitem__("mine", torch.tensor(9.0)), 9)],
)
def test_clearing_or_assigning_after_load_has_the_last_word(change, expected, path):
    save_then_change(function("mine"), path)
    model = pf.load(path, into=function("mine"))
    change()
    assert pyro.poutine.block(model)(X) == pytest.approx(expected)


def test_a_waiting_value_outlasts_a_scope_and_does_not_keep_its_program_alive(path):
    save_then_change(Program("mine"), path)
    program = pf.load(path, into=Program("mine"))
    with pyro.poutine.block():
        with STORE.scope():
            assert program.model(X) == 1
        assert program.model(X) == pytest.approx(2)
    held = weakref.ref(program)
    del program
    gc.collect()
    assert held() is None


@pytest.mark.parametrize(
    "build",
    [
        lambda: small_fnp()[0],
        lambda: ((flow := pf.Flow(2, hidden=2)).model, flow.guide),
        lambda: pf.FlowDensity(max_steps=1, random_state=0).fit(NUMBERS),
    ],
)
def test_a_model_with_no_code_of_the_users_carries_no_parameter(build, path):
    save_then_change(build(), path)
    assert archive.read(path, "model of pf.save")[1]["store"] == {}


def test_a_constraint_of_the_users_own_comes_from_the_store_or_is_announced(path):
    class Mine(constraints.Constraint):
        pass

    transform_to.register(Mine, lambda _: dist.transforms.ExpTransform())
    pyro.param("mine", torch.tensor(2.0), constraint=Mine())
    pf.save(function("mine"), path)
    STORE["mine"] = torch.tensor(5.0)
    assert pyro.poutine.block(pf.load(path, into=function("mine")))(X) == pytest.approx(2)
    pyro.clear_param_store()
    with pytest.warns(UserWarning, match="'mine'.* is not restored"):
        pf.load(path, into=function("other"))
    assert "mine" not in STORE
