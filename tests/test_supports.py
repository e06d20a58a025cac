"""Bounds, grids and heaps: what is inferred, and that masses and density total 1."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import scoringrules
import torch
from examples import assert_mean
from scipy import stats
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyroflow as pf
from pyroflow.nn.support import Support
from pyroflow.processes.residual.observed import Observed
from pyroflow.processes.residual.student import StudentMixture
from pyroflow.tables.schema import Matrix
from pyroflow.tables.supports import describe, infer_support

RNG, ROWS = np.random.default_rng(0), 400
X = RNG.normal(size=(ROWS, 2))
NOISE, SOMETIMES = RNG.normal(size=ROWS), RNG.random(ROWS) < 0.4
TARGETS = {
    "real": NOISE,
    "from 0": RNG.gamma(1.5, 2, ROWS),
    "from 0 to 1": RNG.beta(2, 1.5, ROWS),
    "from 0, in steps of 1": RNG.poisson(np.exp(0.5 * X[:, 0])),
    "from 0.01, in steps of 0.01": RNG.lognormal(2, 0.7, ROWS).round(2).astype(np.float32),
    "in steps of 0.5": (2 * NOISE).round() / 2 + 0.25,
    "from 1 to 5, in steps of 1": RNG.integers(1, 6, ROWS),
    "from 0, a mass at 0": RNG.exponential(3, ROWS) * SOMETIMES,
    "to 0.7, a mass at 0.7": np.minimum(NOISE, 0.7),
    "from 0 to 1, a mass at 0, a mass at 1": (0.5 + 0.5 * NOISE).clip(0, 1),
    "a mass at 0": NOISE * SOMETIMES,
    "from 0, a mass at 40": np.where(SOMETIMES, 40, RNG.gamma(9, 4, ROWS)),
    "from 99, in steps of 100": 99 + 100 * RNG.poisson(3, ROWS),
}
REGRESSORS = pf.FNPRegressor, pf.FlowRegressor


def support_of(name):
    return infer_support(TARGETS[name].astype(float))


def fitted(kind, y, steps=20, **options):
    return kind(max_steps=steps, random_state=0, **options).fit(X, y)


def possible_values(support, points=1500):
    """Values, and the weights that turn their exponentiated scores into probabilities."""
    low, high = max(support.low, -400), min(support.high, 400 * max(1, support.spread))
    if support.step:
        cells = np.arange(-40_000, 40_000) * support.step + support.anchor
        values = cells[(cells > low - 1e-9) & (cells < high + 1e-9)]
        return values, np.full(len(values), support.step)
    masses = [
        *{support.low, support.high} & {low, high},
        *[support.atom] * bool(support.atom_width),
    ]
    ends = sorted({low, high, *masses, *[0.0] * (low < 0 < high)})
    share, weight = 1 / (1 + np.exp(-(grid := np.linspace(-24, 24, points)))), grid[1] - grid[0]
    parts = [
        (a + (b - a) * share, (b - a) * share * (1 - share) * weight)
        for a, b in itertools.pairwise(ends)
    ]
    values, weights = (np.concatenate(each) for each in zip(*parts, strict=True))
    return np.r_[values, masses], np.r_[weights, np.ones(len(masses))]


@pytest.mark.parametrize("name", TARGETS)
def test_the_support_is_read_off_the_values(name):
    assert describe(support_of(name)) == name


def test_no_bound_is_taken_from_an_extreme_that_is_not_heaped():
    for seed in range(20):
        rng = np.random.default_rng(seed)
        assert describe(infer_support(rng.uniform(3, 7, 50))) == "from 0"
        assert describe(infer_support(rng.poisson(2, 300) + 0.0)) == "from 0, in steps of 1"


def test_trends_groups_and_stray_values_make_no_caps_heaps_or_grids():
    steps, counts = np.arange(300.0), RNG.poisson(2, 300) + 0.0
    for values, expected in (
        (100 + steps // 10, "from 0, in steps of 1"),
        (5 + steps // 30, "from 0, in steps of 1"),
        (NOISE[:15].repeat(20), "real"),
        (1e7 * np.exp(NOISE[:300]), "from 0"),
        (np.r_[2.04, counts[1:]], "from 0, in steps of 1"),
        (np.r_[1200, 3000, np.zeros(298)], "from 0, in steps of 1, a mass at 0"),
    ):
        assert describe(infer_support(values, context=Matrix([steps]))) == expected
    for choice in "count", "positive":
        assert infer_support(np.full(9, 3.0), choice).high == np.inf


@pytest.mark.parametrize("steps", [1, 400])
def test_a_flows_probabilities_of_many_discrete_columns_total_one(steps):
    bits = (RNG.normal(size=(2000, 1)) + RNG.normal(size=(2000, 6)) > 0.7).astype(int)
    model = pf.FlowDensity(max_steps=steps, random_state=0).fit(bits)
    assert bool(model.history_.best_epoch) == (steps > 1)
    mass = np.exp(model.score_samples([*itertools.product([0, 1], repeat=6)]))
    assert mass.sum() == pytest.approx(1, abs=0.01 if steps == 1 else 0.2)
    if steps == 1:
        assert mass[0] == pytest.approx(np.mean(~model.sample(8000).any(1)), abs=0.02)


def test_the_autoencoder_keeps_tiny_positive_values_apart():
    tiny = 10 ** -RNG.exponential(3, (300, 1))
    draws = pf.FPAutoencoder(max_steps=20, random_state=0).fit(tiny).sample(1000)
    assert draws.min() > 0
    assert len(np.unique(draws[draws < 1e-9])) > 10


@pytest.mark.parametrize("name", TARGETS)
def test_a_student_mixtures_scores_moments_and_quantiles_are_those_of_its_draws(name):
    column, y = support_of(name), TARGETS[name]
    parts = [[-1.0, -0.4587], [[12.0], [30.0]], [[y.min()], [y.mean()]], [[0.1], [y.std()]]]
    latent = StudentMixture(*(torch.tensor(part, dtype=torch.float64) for part in parts), (1,))
    values, weights = map(torch.tensor, possible_values(column, 9000))
    support = Support.stack([column])
    each = Observed(latent.expand((len(values),)), support)
    mass = each.log_prob(values[:, None]).exp() * weights
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    one = Observed(latent.expand((1,)), support)
    draws = one.draw(40_000, np.random.default_rng(0)).ravel()
    assert not support.is_outside(draws[:, None]).any()
    assert_mean(draws[:, None], (mean := mass @ values)[None])
    assert one.mean.item() == pytest.approx(mean.item(), abs=0.01 * float(y.std()))
    assert one.variance.item() == pytest.approx(float(mass @ (values - mean) ** 2), rel=0.03)
    for level in 0.2, 0.7:
        below = one.cdf(quantile := one.icdf(level)).item()
        assert below == pytest.approx(np.mean(draws.numpy() <= quantile.item()), abs=0.01)
        assert below > level - 1e-6 > one.cdf(quantile - 1e-3).item()


@pytest.mark.parametrize("name", TARGETS)
def test_dequantised_values_lead_back_and_their_weights_give_the_cells_probability(name):
    support, y = Support.stack([support_of(name)]), torch.tensor(TARGETS[name][:40, None]).double()
    uniform = (torch.arange(4000.0).double().view(-1, 1, 1) + 0.5) / 4000
    latents, log_weights = support.dequantise(y.expand(4000, -1, -1), uniform)
    for each in latents, support.dequantise(y.expand(4000, -1, -1), uniform, 2)[0]:
        assert torch.allclose(support.observe(each), y, atol=1e-5)
    # A Normal, cut where the latents of an end cell grow too sparse for 4,000 points.
    loc, scale, reach = y.mean().item(), y.std().item(), 0.8 * support.step.item() or np.inf
    ends = np.array([support.low.item() - reach, support.high.item() + reach])
    normal = stats.truncnorm(*(ends - loc) / scale, loc, scale)
    cells = support.cells(y)
    density = normal.pdf(cells.point) * cells.log_slope.exp().numpy()
    mass = (normal.cdf(cells.upper) - normal.cdf(cells.lower)) / cells.log_unit.exp().numpy()
    estimate = (normal.pdf(latents) * log_weights.exp().numpy()).mean(0)
    np.testing.assert_allclose(estimate, np.where(mass > 0, mass, density), 5e-3)


@pytest.mark.parametrize("kind", REGRESSORS)
@pytest.mark.parametrize(
    "name", [*[*TARGETS][2:11:2], "from 0, in steps of 1", "from 0, a mass at 0"]
)
def test_a_regressors_answers_respect_the_support_and_agree(kind, name):
    model, x = fitted(kind, y := TARGETS[name]), X[:1]
    assert model.schema_.support["y"] == name
    values, weights = possible_values(model.schemas_["y"].columns[0].support)
    values, weights = (part[np.abs(values) < 100] for part in (values, weights))
    mass = np.exp(model.log_prob(x.repeat(len(values), 0), values)) * weights
    assert mass.sum() == pytest.approx(1, abs=0.01)
    draws, (mean, std) = model.sample(x, 20_000).ravel(), model.predict(x, return_std=True)
    quantiles = model.predict_quantiles(x, [0.001, 0.3, 0.999]).ravel()
    assert not model.support_.is_outside(torch.tensor(np.r_[draws, quantiles])[:, None]).any()
    assert mean.item() == pytest.approx(draws.mean(), abs=0.03 * float(y.std()))
    assert mass @ values == pytest.approx(draws.mean(), abs=0.03 * float(y.std()))
    assert std.item() == pytest.approx(draws.std(), rel=0.06)
    assert model.cdf(x, quantiles[1]).item() == pytest.approx(
        np.mean(draws <= quantiles[1]), abs=0.015
    )
    if "mass at 0" in name and "0.7" not in name:
        assert np.mean(model.sample(X, 20) == 0) == pytest.approx(np.mean(y == 0), abs=0.1)


@pytest.mark.parametrize("kind", [*REGRESSORS, pf.FlowDensity, pf.FPAutoencoder])
def test_two_discrete_columns_have_a_joint_probability_that_totals_one(kind):
    y = np.c_[TARGETS["from 1 to 5, in steps of 1"], SOMETIMES]
    every = np.array([(stars, bit) for stars in range(1, 6) for bit in (0, 1)])
    if kind in REGRESSORS:
        scores = fitted(kind, y).log_prob(X[:1].repeat(10, 0), every)
    else:
        more = [5000] if kind is pf.FPAutoencoder else []
        scores = kind(max_steps=20, random_state=0).fit(y).score_samples(every, *more)
    assert np.exp(scores).sum() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("kind", [pf.FlowDensity, pf.FPAutoencoder])
def test_a_density_draws_only_possible_rows(kind):
    model = kind(max_steps=20, random_state=0).fit(table := pd.DataFrame(TARGETS))
    assert model.schema_.support.tolist() == [*TARGETS]
    draws = torch.tensor(np.asarray(model.sample(2000), float))
    assert not model.schemas_["X"].support.is_outside(draws).any()
    assert (draws[:, 1] > 0).all()
    assert torch.equal(draws[:, 4].float(), draws[:, 4].round(decimals=2).float())
    heaped = (table == 0).mean() > 0.1
    assert (draws[:, heaped.tolist()] == 0).double().mean(0).min() > 0.05


@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_value_outside_scores_finitely_below_the_rest_and_is_reported(kind):
    model = fitted(kind, y := TARGETS["from 0, in steps of 1"])
    with pytest.warns(UserWarning, match="'y' of y holds -1, but .* from 0, in steps of 1"):
        near, far = model.log_prob(X[:2], [-1, -1e30])
    with pytest.warns(UserWarning, match="'y' of y holds -"):
        kind(max_steps=1).fit(X[:99], y[:99], X_val=X[99:], y_val=y[99:] - 1)
    assert -np.inf < far < near < np.quantile(model.log_prob(X, y), 0.01)
    assert model.cdf(X[:2], -1).tolist() == [0, 0]


def test_target_overrides_the_choice_and_must_fit_the_data():
    y = pd.DataFrame(
        {"stars": TARGETS["from 1 to 5, in steps of 1"], "share": TARGETS["from 0 to 1"]}
    )
    for target, expected in (
        ("real", ["real", "real"]),
        ("positive", ["from 0", "from 0"]),
        ({"stars": "count"}, ["from 0, in steps of 1", "from 0 to 1"]),
    ):
        assert (
            fitted(pf.FlowRegressor, y, 1, target=target).schema_.support[2:].tolist() == expected
        )
    for target, words in ("count", "'share' of y holds 0.*rules out"), ("log", "target is 'log'"):
        with pytest.raises(ValueError, match=words):
            fitted(pf.FlowRegressor, y, 1, target=target)


def test_no_model_beats_the_truth_on_counts():
    x, counts = RNG.normal(size=(3000, 1)), RNG.poisson(1.0, 3000)
    truth = stats.poisson(1).logpmf(counts[1000:]).mean()
    for kind, steps in (pf.FlowRegressor, 300), (pf.FNPRegressor, 60):
        model = kind(max_steps=steps, random_state=0).fit(x[:1000], counts[:1000])
        assert truth - 0.06 < model.log_prob(x[1000:], counts[1000:]).mean() < truth + 0.01


def test_models_whose_point_masses_differ_are_not_ranked():
    def program(family):
        def model(x, y):
            with pyro.plate("data", len(x)):
                pyro.sample("y", family, obs=y)

        return model

    y = TARGETS["from 0, in steps of 1"].astype(float)
    auto, real = (fitted(pf.FlowRegressor, y, 1, target=target) for target in ("auto", "real"))
    poisson, normal = program(dist.Poisson(1.0)), program(dist.Normal(1.0, 1.0))
    for models in {"a": auto, "b": poisson, "c": np.zeros(ROWS)}, {"a": real, "b": normal}:
        assert len(pf.compare(models, X, y)) == len(models)
    for masses, density in (auto, real), (auto, normal), (poisson, real), (poisson, normal):
        with pytest.raises(
            ValueError, match=r"'masses' has point masses .* 'density' has a density"
        ):
            pf.compare({"density": density, "masses": masses}, X, y)
    spent = TARGETS["from 0, a mass at 0"].round(2)
    rounded, plain = (fitted(pf.FlowRegressor, spent, 1, target=t) for t in ("auto", "positive"))
    with pytest.raises(ValueError, match="another grid"):
        pf.compare({"rounded": rounded, "plain": plain}, X, spent)
    cents = TARGETS["from 0.01, in steps of 0.01"]
    assert len(pf.compare({"a": fitted(pf.FlowRegressor, cents, 1), "b": normal}, X, cents)) == 2


def test_quantiles_the_cdf_and_the_scorers_are_those_of_a_known_normal():
    x = RNG.normal(size=(6000, 1))
    y = 3 * x[:, 0] + 2 * RNG.normal(size=6000)
    pipeline = make_pipeline(StandardScaler(), pf.FlowRegressor(max_steps=1, random_state=0))
    split = [(np.arange(200, 6000), np.arange(200))]
    scoring = {"crps": pf.crps_scorer, "log": pf.log_scorer}
    search = GridSearchCV(pipeline, {}, scoring=scoring, refit="crps", cv=split).fit(x, y)
    exact = scoringrules.crps_normal(y[:200], 3 * x[:200, 0], 2.0).mean()
    assert search.best_score_ == pytest.approx(-exact, abs=0.02)
    assert pf.log_scorer(search, x, y) == pytest.approx(-stats.norm(0, 2).entropy(), abs=0.03)
    model, truth = pf.FlowRegressor(max_steps=1).fit(x, y), stats.norm(3 * x[:4, 0], 2)
    expected = truth.ppf([[0.1], [0.5], [0.8]])
    np.testing.assert_allclose(model.predict_quantiles(x[:4], [0.1, 0.5, 0.8]), expected, atol=0.15)
    np.testing.assert_allclose(model.cdf(x[:4], y[:4]), truth.cdf(y[:4]), atol=0.03)
    with pytest.raises(ValueError, match=r"q is \[5, 95\]"):
        model.predict_quantiles(x, [5, 95])


def test_a_predicted_set_is_the_smallest_that_reaches_the_level():
    model = fitted(pf.FNPClassifier, np.digitize(X[:, 0] + 0.5 * NOISE, [-1, 0, 1]))
    chosen, probabilities = model.predict_set(X, 0.8), model.predict_proba(X)
    inside = np.where(chosen, probabilities, np.nan)
    assert (np.nansum(inside, 1) >= 0.8).all()
    assert (np.nansum(inside, 1) - np.nanmin(inside, 1) < 0.8).all()
    assert (np.nanmin(inside, 1) > (probabilities * ~chosen).max(1)).all()
