import copy
import random
from unittest import mock

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import flat_weights, small_fnp, small_vae
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from test_interruptions import climbing, fnp_with_batch_norm, members_on_a_loader, vae_with_flows
from torch import nn

import pyroflow as pf
from pyroflow.training import replay
from pyroflow.training.elbo import PathwiseELBO


@pytest.fixture
def replays(monkeypatch):
    """The number of steps that have been replayed."""
    steps, call = [], replay.Replayer.__call__

    def counted(replayer, batch):
        with mock.patch.object(replayer, "step", wraps=replayer.step) as ordinary:
            result = call(replayer, batch)
        steps.append(not ordinary.called)
        return result

    monkeypatch.setattr(replay.Replayer, "__call__", counted)
    return lambda: sum(steps)


def flow_on_a_sphere():
    x = nn.functional.normalize(torch.randn(200, 3))
    return pf.Flow(pf.Sphere(), hidden=4), {"data": x, "batch_size": 50}


def flow_whose_units_settle():
    return pf.Flow(1, hidden=2), {"data": 5 + torch.randn(1000, 1), "batch_size": 200}


def classifier():
    fnp, *data = small_fnp(classes=3)
    return fnp, {"data": tuple(data), "batch_size": 2}


def outcome(build, **options):
    torch.manual_seed(0)
    program, given = build()
    history = pf.fit(program, **given, epochs=20, progress=False, **options)
    return history, [t.tolist() for t in program.state_dict().values()], torch.rand(()).item()


@pytest.mark.parametrize(
    "build",
    [
        fnp_with_batch_norm,
        members_on_a_loader,
        vae_with_flows,
        flow_on_a_sphere,
        flow_whose_units_settle,
        classifier,
    ],
)
def test_replay_is_the_default_and_changes_no_bit(build, replays):
    expected = outcome(build, replay=False)
    assert not replays()
    assert outcome(build) == expected
    assert replays() > 20


@pytest.mark.parametrize("estimator", [pf.FNPRegressor, pf.FlowRegressor, pf.FPAutoencoder])
def test_the_estimators_replay(estimator, replays):
    X = torch.randn(100, 2).numpy()
    estimator(max_steps=60, random_state=0).fit(X, np.sign(X[:, 0]) + 0.1 * X[:, 1] ** 2)
    assert replays()


def test_a_coupling_outside_torch_is_not_frozen_into_a_recording():
    def build():
        flow = pf.Flow(2, hidden=4, coupling=pf.OptimalTransport(), times=1)
        flow.units.settle()
        return flow, {"data": torch.randn(8, 2), "batch_size": 2}

    assert outcome(build) == outcome(build, replay=False)


def test_a_users_layer_or_hook_is_not_replayed_unless_asked(replays):
    class Mine(nn.Linear):
        pass

    hooked, with_gradient_hook = nn.Linear(3, 4), nn.Linear(3, 4)
    with_gradient_hook.bias.register_hook(lambda gradient: gradient)
    hooked.register_forward_hook(lambda *_: None)
    for encoder in hooked, with_gradient_hook, Mine(3, 4):
        fnp, *data = small_fnp(encoder=encoder)
        pf.fit(fnp, tuple(data), epochs=15, progress=False)
    for wrap in pf.matching, pyro.poutine.scale(scale=0.5), pyro.poutine.trace:
        pf.fit(wrap(climbing), torch.ones(3), epochs=15, progress=False)
    assert not replays()
    pf.fit(fnp, tuple(data), epochs=15, replay=True, progress=False)
    assert replays()


def test_settings_that_a_callback_changes_are_followed(replays):
    def run(replay):
        torch.manual_seed(0)
        fnp, *data = small_fnp(free_bits=0)

        def before_step(step):
            fnp.process.temperature, fnp.process.kl_weight = 0.5 / (1 + step // 20), step / 60
            fnp.likelihood.requires_grad_(step < 30)
            if step == 45:
                fnp.process.set_reference(*data)

        pf.fit(fnp, tuple(data), epochs=60, before_step=before_step, replay=replay, progress=False)
        return flat_weights(fnp)

    assert torch.equal(run(None), run(False))
    assert replays() > 10


# A branch and a mask are replayed for as long as they come out the same. The rest leave torch.
@pytest.mark.parametrize(
    ("fault", "replayed"),
    [("branch", True), ("mask", True), ("python noise", False), ("numpy", False), ("list", False)],
)
def test_a_users_program_replays_rightly_or_not_at_all(fault, replayed, replays):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0, 10))
        term = {
            "branch": lambda: -mean.square() if pyro.param("AutoNormal.locs.mean") > 1 else mean,
            "mask": lambda: -(mean - y)[y > mean].mean().nan_to_num(),
            "python noise": lambda: mean * random.random(),
            "list": lambda: mean * (5.0 if mean.tolist() > 1 else 1.0),
            "numpy": lambda: mean * float(np.sin(mean.detach().numpy())),
        }[fault]
        pyro.factor("term", term() if "AutoNormal.locs.mean" in pyro.get_param_store() else mean)
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    def run(replay):
        pyro.clear_param_store()
        torch.manual_seed(0)
        random.seed(0)
        y, options = 3 + torch.randn(20), {"epochs": 150, "replay": replay, "progress": False}
        return pf.fit((model, AutoNormal(model)), y, **options).loss

    assert run(True) == run(False)
    assert bool(replays()) == replayed


def test_a_bad_row_late_in_the_first_epoch_is_still_refused(replays):
    x = torch.randn(400, 1)
    x[-1] = torch.nan
    (flow := pf.Flow(1, hidden=2)).units.settle()
    with pytest.raises(ValueError, match="must be finite"):
        pf.fit(flow, torch.utils.data.DataLoader(x, 4), epochs=1, progress=False)
    assert replays() > 50


@pytest.mark.parametrize("temperature", [0.0, 0.3])
@pytest.mark.parametrize("build", [small_fnp, small_vae])
def test_fits_elbo_is_trace_elbo(build, temperature):
    original, *data = build(temperature=temperature)
    found = []
    for elbo in PathwiseELBO(), Trace_ELBO():
        program = copy.deepcopy(original)
        torch.manual_seed(1)
        loss = elbo.differentiable_loss(program.model, program.guide, *(d[:5] for d in data))
        gradients = torch.autograd.grad(loss, [*program.parameters()])
        found.append(torch.cat([loss[None], *map(torch.flatten, gradients)]))
    assert torch.allclose(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("place", ["record", "settings"])
def test_any_failure_of_replay_itself_leaves_the_ordinary_step(place, monkeypatch):
    expected = outcome(classifier, replay=False)
    monkeypatch.setattr(replay, place, mock.Mock(side_effect=AttributeError("a private name")))
    assert outcome(classifier, replay=True) == expected
    assert getattr(replay, place).called
