import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyroflow as pf


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def quick(kind, *args, steps=10):
    return kind(*args, max_steps=steps, random_state=0)


@pytest.mark.parametrize("columns", [2, 20])
def test_200_gaussian_rows_are_not_memorised(rng, columns):
    x = rng.normal(size=(2200, columns)) @ rng.normal(size=(columns, columns))
    gaussian = stats.multivariate_normal(x[:200].mean(0), np.cov(x[:200].T))
    ours = pf.FlowDensity(random_state=0).fit(x[:200]).score(x[200:])
    assert ours > gaussian.logpdf(x[200:]).mean() - 0.03


def test_a_density_with_two_modes_integrates_to_one_in_the_datas_units(rng):
    x = 1e9 + 1e3 * (rng.choice([-2, 2], (2000, 1)) + 0.5 * rng.normal(size=(2000, 1)))
    density = quick(pf.FlowDensity, steps=500).fit(x)
    grid = 1e9 + 1e3 * np.linspace(-8, 8, 801)[:, None]
    assert np.exp(density.score_samples(grid)).sum() * 20 == pytest.approx(1, abs=3e-3)
    assert density.score(x) > -stats.norm(scale=500).entropy() - np.log(2) - 0.07
    assert np.mean(np.abs(density.sample(2000) - 1e9) < 500) < 0.02


def test_heavy_tails_and_an_outlier_do_not_blur_the_bulk(rng):
    x = stats.t(1.5).rvs((3000, 1), random_state=rng)
    x[0] = 1e9
    density = quick(pf.FlowDensity, steps=100).fit(x[:1000])
    assert np.median(density.score_samples(x[1000:]) - stats.t(1.5).logpdf(x[1000:, 0])) > -0.3


def test_units_change_a_density_only_by_their_jacobian(rng):
    x, scales = rng.gamma(2, size=(300, 2)), np.array([1e-9, 1e6])
    plain, scaled = (
        quick(pf.FlowDensity, steps=30).fit(rows).score_samples(rows) for rows in (x, x * scales)
    )
    assert np.allclose(scaled + np.log(scales).sum(), plain, atol=1e-3)


def test_constant_and_collinear_columns_stay_so(rng):
    x = rng.normal(size=(100, 1)) * [1, 2, 0] + [0, 1, 7]
    density = quick(pf.FlowDensity).fit(x)
    draws = density.sample(200)
    assert np.isfinite(density.score_samples(x)).all()
    assert np.allclose(draws[:, 1:], draws[:, :1] * [2, 0] + [1, 7], atol=5e-3)


def test_a_density_on_the_sphere(rng):
    truth = stats.vonmises_fisher([0, 0, 1], 10)
    x = truth.rvs(1200, random_state=rng)
    density = pf.FlowDensity(pf.Sphere(), max_steps=300, random_state=0).fit(
        x[:900], X_val=x[900:930]
    )
    assert abs(density.score(x[930:]) - truth.logpdf(x[930:]).mean()) < 0.15
    assert np.allclose(np.linalg.norm(density.sample(5), axis=1), 1)
    with pytest.raises(ValueError, match="unit vectors"):
        density.score_samples(2 * x)
    with pytest.raises(ValueError, match="X has 2 columns"):
        density.fit(x[:, :2])


def test_rotations_come_in_and_out_as_matrices():
    x = stats.special_ortho_group(3, seed=0).rvs(20)
    density = quick(pf.FlowDensity, pf.Rotations(), steps=1).fit(x)
    assert np.allclose(np.linalg.det(density.sample(4)), 1, atol=1e-5)
    assert density.score(x) == pytest.approx(-np.log(8 * np.pi**2), abs=0.05)


@pytest.mark.parametrize("targets", [(), (1,), (3,)])
def test_a_linear_gaussian_model_is_recovered(rng, targets):
    x, slopes = rng.normal(size=(3000, 2)), rng.normal(size=(2, *targets))
    y = x @ slopes + 2 * rng.normal(size=(3000, *targets))
    model, x, y = quick(pf.FlowRegressor).fit(x, y), x[:4], y[:4]
    mean, std = model.predict(x, return_std=True)
    assert mean.shape == std.shape == y.shape
    assert np.allclose(mean, x @ slopes, atol=0.2)
    assert np.allclose(std, 2, rtol=0.05)
    assert np.allclose(model.predict_interval(x, 0.8), [mean - 2.563, mean + 2.563], atol=0.15)
    expected = stats.norm(x @ slopes, 2).logpdf(y).reshape(4, -1).sum(1)
    assert np.allclose(model.log_prob(x, y), expected, atol=0.25)
    assert np.allclose(model.sample(x, 2000).mean(0), mean, atol=0.2)


def test_a_regressor_learns_a_fork(rng):
    x = rng.uniform(0, 3, (3000, 1))
    y = rng.choice([-1, 1], 3000) * x[:, 0] + 0.3 * rng.normal(size=3000)
    model = quick(pf.FlowRegressor, steps=600).fit(x[:2000], y[:2000])
    x, y = x[2000:], y[2000:]
    truth = np.log(sum(stats.norm(sign * x[:, 0], 0.3).pdf(y) for sign in (-1, 1)) / 2)
    assert model.log_prob(x, y).mean() > truth.mean() - 0.1
    low, high = model.predict_interval(x)
    assert np.mean((low < y) & (y < high)) == pytest.approx(0.9, abs=0.04)
    assert np.allclose(model.predict(x[:5]), model.predict(x[:50])[:5], atol=5e-3)


def test_tables_as_they_come(rng):
    kind = rng.choice(["a", "b$", None], 300)
    table = pd.DataFrame(
        {
            "size": pd.array(
                np.where(rng.random(300) < 0.1, None, rng.normal(size=300)), "Float64"
            ),
            "kind": kind,
            "level": pd.Categorical(rng.integers(3, size=300)),
            "flag": pd.array(rng.choice([True, False, None], 300), "boolean"),
            "when": pd.date_range("2020", periods=300, tz="UTC"),
            "id": [f"row {k}" for k in range(300)],
            "same": 1e9,
            "nothing": np.nan,
        }
    )
    y = (
        3.0 * (kind == "a")
        + np.arange(300) / 100
        + (table["level"] == 1)
        + 0.1 * rng.normal(size=300)
    )
    with pytest.warns(UserWarning, match=r"\['id'\] of X are ignored"):
        model = quick(pf.FlowRegressor).fit(table, y, groups=np.arange(300) // 10)
    expected = model.predict(table[:20])
    assert np.allclose(expected, y[:20], atol=0.4)
    assert np.array_equal(
        model.predict(table[:20].iloc[:, ::-1].astype({"level": float})), expected
    )
    assert np.isfinite(model.predict(table[:2].assign(kind="new", size=None))).all()
    with pytest.raises(ValueError, match=r"lacks the columns \['kind'\]"):
        model.predict(table.drop(columns="kind"))
    with pytest.raises(ValueError, match="'size' of X must hold numbers"):
        model.predict(table.assign(size="big"))


def test_a_seed_repeats_and_nothing_leaks(rng):
    x = rng.normal(size=(40, 2))
    x.setflags(write=False)
    state, model = torch.get_rng_state(), quick(pf.FlowRegressor).fit(x, x[:, 0] ** 2)
    expected = model.sample(x, 2)
    for twin in (clone(model).fit(x, x[:, 0] ** 2), pickle.loads(pickle.dumps(model))):
        assert np.array_equal(twin.sample(x, 2), expected)
    with ThreadPoolExecutor(4) as pool:
        assert all(np.array_equal(y, expected) for y in pool.map(model.sample, [x] * 8, [2] * 8))
    assert not np.array_equal(model.sample(x, 2, random_state=1), expected)
    assert torch.equal(torch.get_rng_state(), state)


def test_they_work_in_scikit_learns_tools(rng):
    x = rng.normal(size=(60, 2))
    pipeline = make_pipeline(StandardScaler(), quick(pf.FlowRegressor, steps=1))
    assert cross_val_score(pipeline, x, x.sum(1), cv=2).min() > 0.99
    assert cross_val_score(quick(pf.FlowDensity, steps=1), x, cv=2).min() > -3.3


def test_errors_name_their_cause_and_a_refused_fit_changes_nothing(rng):
    x = rng.normal(size=(20, 2))
    model = quick(pf.FlowRegressor, steps=1).fit(x, x[:, 0])
    before = model.predict(x)
    for call, message in (
        (lambda: model.predict(x[:, :1]), "X has 1 features"),
        (lambda: model.predict(x * np.inf), "holds infinity"),
        (lambda: model.predict_interval(x, 90), "level is 90"),
        (lambda: model.log_prob(x, x), r"y has shape \(20, 2\)"),
        (lambda: model.fit(x, x[:5, 0]), "y has 5 rows but X has 20"),
        (lambda: model.fit(x[:3], x[:3, 0]), "3 sample"),
        (lambda: model.fit(x, x[:, 0], groups=np.zeros(20)), "groups has one value"),
        (lambda: model.fit(x, x[:, 0] * np.nan), "y contains NaN"),
        (lambda: pf.FlowDensity().fit(x * np.nan), "X contains NaN"),
        (lambda: pf.FlowDensity().fit(pd.DataFrame({"a": ["x"] * 9})), r"Columns \['a'\]"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert np.array_equal(model.predict(x), before)


def test_the_moments_reach_into_the_models_tail(rng):
    model = quick(pf.FlowRegressor).set_params(target="real")
    model.fit(rng.normal(size=(2000, 1)), rng.lognormal(0, 1.5, 2000))
    mean, std = model.predict([[0.0]], return_std=True)
    y = np.sinh(np.linspace(-11, 11, 4001))
    mass = np.exp(model.log_prob(np.zeros((len(y), 1)), y)) * np.gradient(y)
    assert mean.item() == pytest.approx(mass @ y, rel=0.03)
    assert std.item() == pytest.approx(np.sqrt(mass @ (y - mass @ y) ** 2), rel=0.1)


@pytest.mark.parametrize("rows", [8, 200])
def test_a_flat_factor_of_a_curved_space_keeps_its_units(rng, rows):
    x = np.stack([rng.uniform(-3.14, 3.14, 500), 1.7e9 + 20 * rng.normal(size=500)], 1)
    density = quick(pf.FlowDensity, pf.Product(pf.Torus(1), pf.Euclidean(1)), steps=1).fit(x[:rows])
    assert density.score(x) == pytest.approx(
        -np.log(2 * np.pi) - stats.norm(0, 20).entropy(), abs=0.5
    )


def test_numbers_and_dates_in_disguise_stay_numbers(rng):
    y = rng.permutation(100).astype(float)
    days = pd.Timestamp("2020") + pd.to_timedelta(y, "D")
    for X in (
        [[value, "a"] for value in y],
        pd.DataFrame({"day": days.date}),
        pd.DataFrame({"day": days.to_period("D")}),
        pd.DataFrame({"text": y.astype(str)}),
    ):
        assert quick(pf.FlowRegressor, steps=1).fit(X, y).score(X[:9], y[:9]) > 0.999
    numbered, targets = pd.DataFrame({0: y, 1: y % 7}), pd.DataFrame({"a": y, "b": y % 7})
    model = quick(pf.FlowRegressor, steps=1).fit(numbered, targets)
    assert model.score(numbered[[1, 0]][:9], targets[["b", "a"]][:9]) > 0.999
