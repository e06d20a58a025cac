import signal
import subprocess
import sys
from pathlib import Path

import kinds
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import flat_weights, small_fnp, small_vae
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import pyroflow as pf


def fnp_with_batch_norm():
    encoder = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2))
    fnp, *data = small_fnp(leaves=22, encoder=encoder)
    return fnp, {"data": tuple(data), "validation": tuple(data), "batch_size": 5, "warmup": 3}


def members_on_a_loader():
    x, y = torch.randn(24, 3), torch.randn(24)
    encoder = pf.nn.PeriodicMLP(3, (4, 4), members=2)
    fnp = pf.ResidualFNP(encoder, pf.Numbers(context=4, members=2), x, y, num_data=24)
    generator = torch.Generator().manual_seed(1)
    return fnp, {"data": DataLoader(TensorDataset(x, y), 5, shuffle=True, generator=generator)}


def vae_with_flows():
    vae, x = small_vae(leaves=20, prior="flow", decoder="flow")
    return vae, {"data": x, "batch_size": 4}


def plain_functions():
    return kinds.own_program(), {"data": kinds.POINTS, "epochs": 30}


class Centre(nn.Module):
    def __init__(self):
        super().__init__()
        self.line = nn.Linear(1, 1)
        self.register_buffer("mean", torch.zeros(()))

    def shifted(self, y):
        self.mean = 0.9 * self.mean + 0.1 * y.mean()
        return self.line(self.mean[None].clone())


def assigned_buffers_and_rare_weights():
    centre = Centre()

    def model(y):
        loc = pyro.module("centre", centre).shifted(y) + (
            pyro.param("rare", y.new_ones(())) if y.max() > 18 else 0
        )
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(loc, 1), obs=y)

    return model, {"data": torch.arange(20.0), "batch_size": 4}


def run(build, checkpoint=None, stop=None, at=None):
    """All that a run leaves behind, and the steps that this call took."""
    pyro.clear_param_store()
    torch.manual_seed(0)
    (program, options), steps = build(), []

    def before_step(step):
        steps.append(step)
        if step == at:
            stop()

    options = {"epochs": 6, "validate_every": 1, "progress": False} | options
    history = pf.fit(program, checkpoint=checkpoint, before_step=before_step, **options)
    plain = not isinstance(program, nn.Module)
    state = dict(pyro.get_param_store().named_parameters()) if plain else program.state_dict()
    return [history, sorted(str(t.tolist()) for t in state.values()), torch.rand(()).item()], steps


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("at", [15, 18])
@pytest.mark.parametrize(
    "build",
    [
        fnp_with_batch_norm,
        members_on_a_loader,
        vae_with_flows,
        plain_functions,
        assigned_buffers_and_rare_weights,
    ],
)
def test_a_resumed_run_ends_exactly_as_one_that_never_stopped(build, at, tmp_path):
    expected, steps = run(build)
    checkpoint = pf.Checkpoint(tmp_path / "run", seconds=0)
    with pytest.raises(KeyboardInterrupt):
        run(build, checkpoint, interrupt, at)
    assert run(build, checkpoint.path) == (expected, steps[at:])
    assert run(build, checkpoint.path) == (expected, [])


def test_a_killed_process_is_resumed(tmp_path):
    code = f"""
import os, pyroflow, test_interruptions as t
t.run(t.fnp_with_batch_norm, pyroflow.Checkpoint({str(tmp_path / "run")!r}, 0),
      lambda: os.kill(os.getpid(), 9), 12)"""
    killed = subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=False)
    assert killed.returncode == -signal.SIGKILL
    expected, steps = run(fnp_with_batch_norm)
    assert run(fnp_with_batch_norm, tmp_path / "run") == (expected, steps[12:])


def test_another_runs_checkpoint_is_refused(tmp_path):
    x, options = torch.randn(9, 1), {"epochs": 2, "checkpoint": tmp_path / "run", "progress": False}
    pf.fit(pf.Flow(1, hidden=2), x, **options)
    with pytest.raises(ValueError, match="with other data"):
        pf.fit(pf.Flow(1, hidden=2), x + 1, **options)
    with pytest.raises(ValueError, match="with other classes"):
        pf.fit(pf.Flow(1, hidden=2, path=pf.TrigonometricPath()), x, **options)
    with pytest.raises(ValueError, match="with other validation"):
        pf.fit(pf.Flow(1, hidden=2), x, validation=x, **options)
    with pytest.raises(ValueError, match="with other learning_rate"):
        pf.fit(pf.Flow(1, hidden=2), x, learning_rate=0.1, **options)
    with pytest.raises(ValueError, match=r"program differs .* at \['0\.field"):
        pf.fit(pf.Flow(1, hidden=3), x, **options)
    with pytest.raises(pf.FileError, match=r"holds a checkpoint of pf\.fit"):
        pf.load(tmp_path / "run")
    with pytest.raises(FileNotFoundError, match="does not exist"):
        pf.fit(pf.Flow(1), x, checkpoint=tmp_path / "missing" / "run")


def test_a_run_resumes_after_its_layers_were_unfrozen(tmp_path):
    def fit(stop_at=None, **options):
        torch.manual_seed(0)
        fnp, *data = small_fnp()
        fnp.likelihood.requires_grad_(False)

        def before_step(step):
            fnp.likelihood.requires_grad_(step >= 3)
            return step == stop_at and interrupt()

        pf.fit(fnp, tuple(data), epochs=9, before_step=before_step, progress=False, **options)
        return flat_weights(fnp)

    with pytest.raises(KeyboardInterrupt):
        fit(6, checkpoint=pf.Checkpoint(tmp_path / "run", 0))
    assert torch.equal(fit(checkpoint=tmp_path / "run"), fit())


def climbing(y):
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1), obs=y)


def test_ctrl_c_keeps_the_best_weights_or_else_the_progress_of_a_long_first_epoch():
    def stop_at(step):
        return lambda done: interrupt() if done == step else None

    y, options = torch.full((1000,), 100.0), {"batch_size": 10, "progress": False}
    with pytest.raises(KeyboardInterrupt):
        pf.fit(climbing, y, before_step=stop_at(30), **options)
    assert pyro.param("loc").item() == pytest.approx(30 * 0.03, rel=0.15)
    pyro.clear_param_store()
    with pytest.raises(KeyboardInterrupt):
        pf.fit(climbing, y, validation=torch.zeros(3), before_step=stop_at(250), **options)
    best = pyro.param("loc").item()
    pyro.clear_param_store()
    pf.fit(climbing, y, validation=torch.zeros(3), patience=1, **options)
    assert best == pyro.param("loc").item()


def test_a_gradient_that_turns_nan_names_the_site_and_leaves_good_weights():
    def model(y):
        loc = pyro.param("loc", torch.zeros(()))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(loc + 0 * (2 - loc).sqrt().nan_to_num(), 1), obs=y)

    with pytest.raises(FloatingPointError, match=r"loss is nan .* sites \['y'\]"):
        pf.fit(model, torch.full((1000,), 100.0), batch_size=1, progress=False)
    assert 1 < pyro.param("loc") < 2


def test_a_diverging_fnp_says_so_and_keeps_finite_weights():
    fnp, x, y = small_fnp()
    with pytest.raises(FloatingPointError, match="learning_rate"):
        pf.fit(fnp, (x, y), learning_rate=1e4, progress=False)
    assert flat_weights(fnp).abs().max() < 10


def test_a_failed_warm_start_keeps_the_earlier_model():
    X, y = kinds.NUMBERS, kinds.STEPS
    model = pf.FNPRegressor(max_steps=1, warm_start=True).fit(X, y)
    before = model.predict(X)
    with pytest.raises(ValueError, match="y has 39 rows"):
        model.fit(X, y[1:])
    assert (model.predict(X) == before).all()
