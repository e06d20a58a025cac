"""ArviZ data from programs, estimators and MCMC runs."""

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import assert_mean, small_fnp
from pyro.infer import HMC, MCMC, NUTS
from pyro.infer.autoguide import AutoNormal
from pyro.infer.reparam import LocScaleReparam

import pyroflow as pf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:arviz", "ignore:.*more chains")


def groups_model(y):
    with pyro.plate("groups", 2):
        effect = pyro.sample("effect", dist.Normal(0, 3))
    with pyro.plate("data", len(y)):
        z = pyro.sample("z", dist.Normal(0, 1))
        pyro.sample(
            "y", dist.Normal(effect.sum() + z[:, None], 1).expand([len(y), 2]).to_event(1), obs=y
        )


def stored(data, path):
    data.to_netcdf(path / "data.nc")
    return az.from_netcdf(path / "data.nc")


def test_plain_functions_give_every_group_with_plates_and_labels_as_dimensions(tmp_path):
    def guide(y):
        with pyro.plate("groups", 2):
            pyro.sample("effect", dist.Normal(5, 0.1))
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(y[:, 0], 0.01))

    index = pd.date_range("2020", periods=600, tz="UTC")
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(600, 2)), index, ["$a$", "b"])
    data = stored(pf.to_arviz((groups_model, guide), table, num_samples=100), tmp_path)
    assert data.posterior["effect"].dims == ("chain", "draw", "groups")
    assert np.allclose(data.posterior["z"].mean("draw")[0], table["$a$"], atol=0.01)
    assert np.allclose(data.observed_data["y"].sel(y_dim_0="b", row="2020-01-03"), table.b.iloc[2])
    assert data.posterior_predictive["y"].mean() == pytest.approx(10, abs=0.1)
    shared = data.prior_predictive["y"].mean(["row", "y_dim_0"]) - data.prior["effect"].sum(
        "groups"
    )
    assert np.abs(shared).max() < 0.3 < data.prior["effect"].std() / 5
    assert az.summary(data, var_names=["effect"], kind="stats").shape[0] == 2


def test_an_autoguides_latents_are_not_given_the_labels_of_other_rows():
    guide = AutoNormal(groups_model)
    guide(torch.randn(5, 2))
    data = pf.to_arviz((groups_model, guide), torch.randn(5, 2), num_samples=3)
    assert data.posterior["z"].dims == ("chain", "draw", "data")


def test_an_fnp_gives_its_latents_without_its_graphs_and_too_many_draws_are_refused():
    fnp, x, y = small_fnp()
    data = pf.to_arviz(fnp, x, y, num_samples=3)
    assert set(data.posterior.data_vars) == {"reference_u", "reference_z"}
    assert data.predictions["z"].dims == ("chain", "draw", "row", "z_dim_0")
    with pytest.raises(ValueError, match="The limit is"):
        pf.to_arviz(fnp, x, y, num_samples=10**8)


@pytest.mark.parametrize(
    "kind", ["FNPRegressor", "FlowRegressor", "FNPClassifier", "FlowDensity", "FPAutoencoder"]
)
def test_estimators_are_exported_and_diagnosed_in_the_tables_terms(kind, tmp_path):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(1000, 1, (60, 2)), [f"id{k}" for k in range(60)], ["a", "b"])
    y = {"FNPClassifier": np.where(X.a > 1000, "high", "low")}.get(kind)
    y = X.add_prefix("next ") + rng.normal(size=(60, 2)) if "Regressor" in kind else y
    model = getattr(pf, kind)(max_steps=2, random_state=0).fit(X, y)
    flipped = y[y.columns[::-1]] if "Regressor" in kind else y
    data = stored(pf.to_arviz(model, X[["b", "a"]], flipped, num_samples=20), tmp_path)
    name = "x" if y is None else "y"
    observed, draws = data.observed_data[name], data.posterior_predictive[name]
    assert list(observed["row"].values) == list(X.index)
    if kind == "FNPClassifier":
        assert (model.classes_[observed] == y).all()
    else:
        table = X if y is None else y
        assert np.allclose(observed.sel(column=table.columns[0]), table.iloc[:, 0])
        assert abs(draws.mean() - 1000) < 1
    report = pf.diagnose(model, X, y, num_samples=30)
    scores = (
        model.score_samples(X, *[30][: kind == "FPAutoencoder"])
        if y is None
        else model.log_prob(X, y)
    )
    assert report.table.value["log density"] == pytest.approx(scores.mean())


def test_an_mcmc_run_gives_the_conjugate_posterior_and_a_likelihood_for_loo(tmp_path):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0, 1))
        pyro.deterministic("twice", 2 * mean)
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    y, run = 2 + torch.randn(9), MCMC(NUTS(model), 200, 50, disable_progbar=True)
    with pytest.raises(ValueError, match="not been run"):
        pf.to_arviz(run)
    run.run(y)
    data = stored(pf.to_arviz(run, num_samples=50), tmp_path)
    assert data.posterior["twice"].mean() == pytest.approx(2 * y.sum().item() / 10, abs=0.2)
    assert_mean(torch.tensor(data.prior_predictive["y"].values[0]), 0.0)
    assert (data.posterior_predictive["y"] - data.posterior["mean"]).std() == pytest.approx(
        1, abs=0.1
    )
    assert data.sample_stats["diverging"].shape == (1, 200)
    exact = dist.Normal((y.sum() - y) / 9, (1 + 1 / 9) ** 0.5).log_prob(y).sum().item()
    loo = az.loo(data)
    assert (loo.elpd if hasattr(loo, "elpd") else loo.elpd_loo) == pytest.approx(exact, abs=0.6)
    assert "log_likelihood" not in pf.to_arviz(run, y[:3], num_samples=2)
    new = y.sum() / 10 + torch.randn(100)
    assert not pf.diagnose(run, new).problems
    assert pf.diagnose(run, new + 1.5).problems


def test_a_run_on_new_rows_redraws_their_latents_and_keeps_its_keywords():
    @pyro.poutine.reparam(config={"z": LocScaleReparam(0.0)})
    def model(y, noise=10.0):
        mean = pyro.sample("mean", dist.Normal(0, 1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mean, 1)), noise), obs=y)

    y = torch.randn(20)
    stuck = HMC(model, step_size=9.0, num_steps=1, adapt_step_size=False, adapt_mass_matrix=False)
    run = MCMC(stuck, 40, 0, disable_progbar=True)
    run.run(y, noise=0.1)
    own, new = pf.to_arviz(run, num_samples=2), pf.to_arviz(run, y, num_samples=2)
    assert "z" in own.posterior
    assert list(own.log_likelihood.data_vars) == list(new.observed_data.data_vars) == ["y"]
    assert own.posterior_predictive["y"].std("draw").mean() == pytest.approx(0.1, abs=0.02)
    assert new.posterior_predictive["y"].std("draw").mean() == pytest.approx(1, abs=0.15)
    assert {"split R-hat", "divergent draws"} <= set(pf.diagnose(run, y, num_samples=30).problems)
