"""ArviZ data from programs, estimators and MCMC runs."""

from contextlib import nullcontext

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
from scipy import stats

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
    assert set(data.posterior.data_vars) == {"reference_u", "reference_z", "u", "z"}
    assert data.posterior["z"].dims == ("chain", "draw", "row", "z_dim_0")
    noise = fnp.likelihood(torch.tensor(data.posterior["z"].values)).cdf(
        torch.tensor(data.predictions["y"].values)
    )
    assert stats.kstest(noise.detach().flatten(), "uniform").pvalue > 0.01
    unlabelled = pf.to_arviz(fnp, x, num_samples=3)
    assert list(unlabelled.predictions.data_vars) == ["y"]
    assert "observed_data" not in unlabelled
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
    assert az.summary(data, kind="stats")["mean"].notna().all()
    report = pf.diagnose(model, X, y, num_samples=30)
    assert report.data.predictions[name].shape == (1, 30, *draws.shape[2:])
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


def test_an_estimators_replicates_come_from_its_posterior_draws():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 2))
    y, far = X[:, 0] + 0.1 * rng.normal(size=200), np.array([[0.0, 0.0], [90.0, 90.0]])
    regressor = pf.FNPRegressor(max_steps=30, random_state=0).fit(X, y)
    data = pf.to_arviz(regressor, far, np.zeros(2), num_samples=4000)
    f, draws = data.posterior["f"].values[0], data.posterior_predictive["y"].values[0]
    noise, knowledge = regressor.uncertainty(far)
    assert f.std(0) == pytest.approx(knowledge, rel=0.1)
    assert (draws - f).std(0) == pytest.approx(noise, rel=0.1, abs=1e-6)
    assert list(pf.to_arviz(regressor, far, num_samples=2).predictions.data_vars) == ["y"]

    classifier = pf.FNPClassifier(max_steps=30, random_state=0).fit(
        X, np.where(y > 0, "up", "down")
    )
    data = pf.to_arviz(classifier, X[:50], num_samples=1000)
    up, labels = data.posterior["p"].sel({"class": "up"}).values[0], data.predictions["y"].values[0]
    assert up.mean(0) == pytest.approx(classifier.predict_proba(X[:50])[:, 1], abs=0.01)
    apart = up - up.mean(0)
    assert_mean(torch.tensor(((labels - up) * apart).ravel()), 0.0)
    assert ((labels - labels.mean(0)) * apart).mean() > 0.5 * apart.var()

    flow = pf.FlowRegressor(max_steps=1, random_state=0).fit(X, y)
    data = pf.to_arviz(flow, far, np.zeros(2), num_samples=50)
    pair = data.posterior["z"][0, :, 0, 0], data.posterior_predictive["y"][0, :, 0]
    assert stats.spearmanr(*pair).statistic == pytest.approx(1)

    autoencoder = pf.FPAutoencoder(max_steps=150, random_state=0).fit(X)
    data = pf.to_arviz(autoencoder, X[:50], num_samples=30)
    codes = np.concatenate([data.posterior[name].values[0] for name in "uz"], -1).reshape(1500, -1)
    decoded, replicates = (
        autoencoder.inverse_transform(codes),
        data.posterior_predictive["x"].values,
    )
    assert np.corrcoef(decoded[:, 0], replicates[..., 0].ravel())[0, 1] > 0.4
    assert abs(np.corrcoef(decoded[:, 0], data.predictions["x"].values[..., 0].ravel())[0, 1]) < 0.1


def schools(sigma, y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    pyro.deterministic("signs", torch.stack([mu, -mu]))
    with pyro.plate("schools", 3):
        theta = pyro.sample("theta", dist.Normal(mu, 3.0))
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def test_coords_and_dims_label_every_group(tmp_path):
    data, guide = (torch.full((3,), 0.01), torch.randn(3)), AutoNormal(schools, init_scale=1.0)
    coords = {"schools": ["Choate", "Deerfield", "Hotchkiss"], "sign": ["plus", "minus"]}
    found = pf.to_arviz((schools, guide), data, coords=coords, dims={"signs": ["sign"]})
    found = stored(found, tmp_path)
    assert found.observed_data["y"].sel(schools="Deerfield") == data[1][1].item()
    assert (found.posterior["signs"].sel(sign="minus") == -found.posterior["mu"]).all()
    assert np.abs(found.posterior_predictive["y"] - found.posterior["theta"]).max() < 0.06
    assert (found.predictions["y"] - found.posterior["mu"]).std() == pytest.approx(3, abs=0.3)
    assert found.prior["signs"].dims == ("chain", "draw", "sign")
    assert found.posterior.attrs["inference_library"] == "pyro"
    assert "theta[Choate]" in az.summary(found, kind="stats").index
    with pytest.raises(ValueError, match="2 different labels for 'schools'"):
        pf.to_arviz((schools, guide), data, coords={"schools": ["a", "b"]}, num_samples=1)
    with pytest.raises(ValueError, match=r"dims has \['a', 'b'\] for 'theta'"):
        pf.to_arviz((schools, guide), data, dims={"theta": ["a", "b"]}, num_samples=1)


def test_global_sites_need_no_rows():
    def guide(sigma, y):
        pyro.sample("mu", dist.Normal(2.0, 0.1))

    (auto := AutoNormal(schools))(torch.ones(3), torch.ones(3))
    assert pf.to_arviz((schools, guide)).posterior["mu"].mean() == pytest.approx(2, abs=0.03)
    assert set(pf.to_arviz((schools, auto)).posterior.data_vars) == {"mu", "theta"}
    assert "reference_z" in pf.to_arviz(small_fnp()[0], num_samples=2).posterior
    with pytest.raises(TypeError, match="Pass the data as X"):
        pf.to_arviz((schools, lambda sigma, y: guide(len(sigma), y)))


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("size", [None, 4])
def test_deterministic_sites_keep_their_rows_wherever_they_stand(size, parallel):
    def model(x):
        plate = pyro.plate("data", len(x), subsample_size=size)
        x = x[plate.indices]
        pyro.deterministic("outside", 2 * x)
        pyro.deterministic("constant", torch.arange(4.0))
        with plate:
            pyro.deterministic("inside", torch.stack([x, -x]))
            pyro.sample("x", dist.Normal(0, 1), obs=x)

    x = torch.randn(601 if size is None else 9)
    posterior = pf.to_arviz(model, x, num_samples=2, parallel=parallel).posterior
    assert np.array_equal(posterior["outside"][0, 1], 2 * x)
    assert np.array_equal(posterior["constant"][0, 1], range(4))
    assert np.array_equal(posterior["inside"][0, 1].transpose("row", ...), torch.stack([x, -x], 1))


def test_what_follows_a_draw_from_the_prior_is_no_posterior():
    def guide(sigma, y):
        pyro.sample("mu", dist.Normal(2.0, 0.1))

    def model(sigma, y):
        trace = pyro.poutine.trace(schools).get_trace(sigma, y)
        pyro.deterministic("best", trace.nodes["theta"]["value"].max())

    found = pf.to_arviz((model, guide), torch.ones(3), torch.ones(3), num_samples=2)
    assert set(found.posterior.data_vars) == {"mu", "signs"}
    assert "best" in found.prior


@pytest.mark.parametrize("how", ["handler", "distribution", "entries"])
def test_masked_rows_are_left_out_of_the_log_likelihood(how):
    def model(y, present):
        normal = dist.Normal(pyro.sample("mean", dist.Normal(0, 1)), 1)
        pairs = pyro.plate("pairs", 2, dim=-2) if how == "entries" else nullcontext()
        with pyro.plate("data", 5), pairs, pyro.poutine.mask(mask=how == "distribution" or present):
            pyro.sample("y", normal.mask(present) if how == "distribution" else normal, obs=y)

    y = torch.randn(2, 5) if how == "entries" else torch.randn(5)
    present = torch.arange(y.numel()).view(y.shape) % 3 > 0
    (run := MCMC(NUTS(model), 10, 2, disable_progbar=True)).run(y, present)
    found = pf.to_arviz(run, num_samples=2).log_likelihood["y"].values[0]
    expected = dist.Normal(run.get_samples()["mean"][:, None], 1).log_prob(y[present])
    assert found == pytest.approx(expected.numpy())


def test_a_site_that_a_run_summed_out_gets_its_posterior():
    def model(y):
        gap = pyro.sample("gap", dist.Normal(20, 0.1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(gap * pyro.sample("high", dist.Bernoulli(0.5)), 1), obs=y)

    y = torch.tensor([0.0, 20, 20, 0])
    (run := MCMC(NUTS(model, max_plate_nesting=1), 10, 10, disable_progbar=True)).run(y)
    data = pf.to_arviz(run, num_samples=2)
    assert (data.posterior["high"].values == [0, 1, 1, 0]).all()
    assert np.abs(data.posterior_predictive["y"] - y.numpy()).max() < 5
    assert "log_likelihood" not in data


def test_repeated_labels_do_not_break_a_summary():
    def model(x):
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(3, 0.01).expand([1]).to_event(1), obs=x)

    data = pf.to_arviz(model, pd.DataFrame({"a": [1.0, 2, 3]}, [7, 7, 8]))
    assert az.summary(data, kind="stats")["mean"].astype(float).tolist() == pytest.approx(
        [3] * 3, abs=0.01
    )


def test_a_run_keeps_its_settings_for_new_rows_but_never_its_own_rows():
    def model(x, y=None, scale=1.0, offset=0.0):
        slope = pyro.sample("line/slope", dist.Normal(0, 0.01))
        pyro.sample("y", dist.Normal(slope * x + offset, scale).to_event(1), obs=y)

    def finished(*args, **kwargs):
        (run := MCMC(NUTS(model), 20, 5, disable_progbar=True)).run(*args, **kwargs)
        return run

    x, y = torch.randn(2, 30)
    run = finished(x, y, 5.0)
    assert pf.to_arviz(run, x, y, num_samples=1).predictions["y"].std() == pytest.approx(5, abs=0.5)
    own = pf.to_arviz(run, num_samples=1)
    assert "line.slope" in own.posterior
    each = dist.Normal(run.get_samples()["line/slope"][:, None] * x, 5).log_prob(y)
    assert own.log_likelihood["y"].values[0] == pytest.approx(each.numpy())
    unlabelled = pf.to_arviz(finished(x, y=y), x, num_samples=1)
    assert "observed_data" not in unlabelled
    assert unlabelled.predictions["y"].shape == (1, 20, 30)
    with pytest.raises(ValueError, match="'offset' has an entry for each of its own rows"):
        pf.to_arviz(finished(x, y, offset=x), x, y)
