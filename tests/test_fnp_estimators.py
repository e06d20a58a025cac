"""What the FNP estimators predict, and that they know when they don't know."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pytest
import torch
from scipy import integrate, stats
from sklearn.datasets import load_digits, make_blobs

import pyroflow as pf


def two_clusters(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(1, 3, rows) * rng.choice([-1, 1], rows)
    return x[:, None], np.sin(2 * x) + np.where(x > 0, 0.2, 0.05) * rng.normal(size=rows)


def quick(kind=pf.FNPRegressor, steps=100, **options):
    return kind(max_steps=steps, random_state=0, **options)


def fit_once(model, X, y, **options):
    """With validation rows of its own, a fit is one run."""
    return model.fit(X[::2], y[::2], X_val=X[1::2], y_val=y[1::2], **options)


@pytest.fixture(scope="module")
def regressor():
    return quick(steps=200).fit(*two_clusters(400))


@pytest.fixture(scope="module")
def blobs():
    X, y = make_blobs([600, 300, 100], centers=[[0, 0], [3, 0], [0, 3]], random_state=0)
    return fit_once(quick(pf.FNPClassifier), X, y), X, y


def shuffled_labels(model):
    model = copy.deepcopy(model)
    x, y = model.program_.reference.rows, model.program_.labels.rows
    model.program_.set_reference(x, y[torch.randperm(len(y))])
    return model


def test_the_density_is_near_the_truth_and_intervals_cover(regressor):
    X, y = two_clusters(3000, seed=1)
    truth = stats.norm(np.sin(2 * X[:, 0]), np.where(X[:, 0] > 0, 0.2, 0.05)).logpdf(y)
    assert 0 < np.mean(truth - regressor.log_prob(X, y)) < 0.1
    low, high = regressor.predict_interval(X, 0.9)
    assert 0.86 < np.mean((low < y) & (y < high)) < 0.94


@pytest.mark.parametrize("x", [-2.0, 0.5, 0.0, 9.0])
def test_density_moments_quantiles_and_draws_describe_one_distribution(regressor, x):
    grid = np.sinh(np.linspace(-6, 6, 2001)) / 10 + regressor.predict([[x]])
    density = np.exp(regressor.log_prob(np.full((len(grid), 1), x), grid))
    cdf = integrate.cumulative_trapezoid(density, grid, initial=0)
    mean, std = regressor.predict([[x]], return_std=True)
    assert cdf[-1] == pytest.approx(1, abs=1e-3)
    assert integrate.trapezoid(density * (grid - mean) ** 2, grid) == pytest.approx(
        std**2, rel=0.03
    )
    ends = np.ravel(regressor.predict_interval([[x]], 0.8))
    assert np.interp(ends, grid, cdf) == pytest.approx([0.1, 0.9], abs=1e-3)
    draws = regressor.sample([[x]], 2000)[:, 0]
    assert stats.kstest(draws, lambda v: np.interp(v, grid, cdf)).pvalue > 1e-3


def test_intervals_widen_in_a_gap_and_far_away(regressor):
    low, high = regressor.predict_interval([[-2.0], [2.0], [0.0], [100.0]])
    assert (high - low)[2:].min() > 2.5 * (high - low)[:2].max()
    y = two_clusters(400)[1]
    assert np.ravel(regressor.predict([[100.0]], True)) == pytest.approx([y.mean(), y.std()], 1e-3)


def test_uncertainty_splits_into_noise_and_lack_of_knowledge(regressor):
    X = [[-2.0], [2.0], [0.0]]
    noise, knowledge = regressor.uncertainty(X)
    assert np.hypot(noise, knowledge) == pytest.approx(regressor.predict(X, True)[1])
    assert noise[:2] == pytest.approx([0.05, 0.2], rel=0.35)
    assert (knowledge[:2] < noise[:2] / 2).all()
    assert knowledge[2] > 3 * noise[2]


def test_predictions_depend_on_the_parents_labels(regressor, blobs):
    X, y = two_clusters(500, seed=1)
    score, marginal = (
        regressor.log_prob(X, y).mean(),
        stats.norm(y.mean(), y.std()).logpdf(y).mean(),
    )
    assert score - shuffled_labels(regressor).log_prob(X, y).mean() > (score - marginal) / 3
    model, X, y = blobs
    score, marginal = model.log_prob(X, y).mean(), -stats.entropy(np.bincount(y))
    assert score - shuffled_labels(model).log_prob(X, y).mean() > (score - marginal) / 3


def test_functions_have_no_noise_and_are_the_same_at_any_rows(regressor):
    X = np.array([[2.0], [2.001], [0.0], [0.001], [6.0]])
    draws = regressor.sample_functions(X, 3000, random_state=1)
    knowledge = regressor.uncertainty(X).knowledge
    assert draws.std(0) == pytest.approx(knowledge, rel=0.06)
    assert (np.abs(draws.mean(0) - regressor.predict(X)) < 0.08 * knowledge).all()
    assert np.corrcoef(draws.T)[[0, 2], [1, 3]].min() > 0.99
    assert abs(np.corrcoef(draws.T)[2, 4]) < 0.3
    assert np.allclose(
        regressor.sample_functions(X[[4, 1]], 3000, random_state=1), draws[:, [4, 1]]
    )


def test_parents_are_nearby_training_rows(regressor):
    X = two_clusters(400)[0]
    positions, probabilities = regressor.parents([[-2.0], [1.5], [50.0]], k=4)
    assert np.abs(X[positions[:2], 0] - [[-2.0], [1.5]]).max() < 0.1
    assert (np.diff(probabilities) <= 0).all()
    assert probabilities[:2].min() > 0.5 > 1e-6 > probabilities[2].max()


def test_the_novelty_threshold_keeps_its_rate(regressor, blobs):
    model = blobs[0]
    new = make_blobs([1800, 900, 300], centers=[[0, 0], [3, 0], [0, 3]], random_state=1)[0]
    assert 0.07 < np.mean(model.novelty(new) > model.novelty_threshold(0.1)) < 0.13
    assert (regressor.novelty([[0.0], [4.0]]) > regressor.novelty_threshold(0.02)).all()
    with pytest.raises(ValueError, match="500 validation rows can vouch"):
        model.novelty_threshold(1e-4)


def test_a_classifier_is_near_bayes_and_returns_to_the_frequencies(blobs):
    model, X, y = blobs
    squares = ((X[:, None] - np.array([[0, 0], [3, 0], [0, 3]])) ** 2).sum(-1)
    truth = torch.tensor(np.log([0.6, 0.3, 0.1]) - squares / 2).softmax(-1).numpy()
    assert stats.entropy(truth, model.predict_proba(X), axis=1).mean() < 0.03
    far = [[30.0, 0.0], [-9.0, -9.0]]
    assert np.allclose(model.predict_proba(far), np.bincount(y[::2]) / 500, atol=1e-3)
    noise, knowledge = model.uncertainty([[1.7, -0.5], *far])
    assert (noise > knowledge).tolist() == [True, False, False]
    assert np.mean(model.sample(far, 4000) == 0) == pytest.approx(np.mean(y[::2] == 0), abs=0.03)


def test_an_answer_does_not_depend_on_other_rows_threads_or_a_pickle(regressor, monkeypatch):
    X = np.linspace(-5, 5, 50)[:, None]
    methods = "predict", "novelty", "predict_interval"
    whole = [np.array(getattr(regressor, name)(X)) for name in methods]
    twin = pickle.loads(pickle.dumps(regressor))
    monkeypatch.setattr("pyroflow.estimators.fnp_estimator.BLOCK_ROWS", 7)
    with ThreadPoolExecutor(3) as pool:
        parts = pool.map(lambda name: np.array(getattr(twin, name)(X[::-1])), methods)
    for expected, found in zip(whole, parts, strict=True):
        assert np.allclose(found[..., ::-1], expected, rtol=1e-9, atol=1e-9)


def test_a_seed_repeats_a_fit_and_nothing_global_changes():
    X, y = two_clusters(60)
    state, numpy_state = torch.get_rng_state(), np.random.get_state()[1].copy()
    first, second = (quick(steps=5).fit(X, y) for _ in range(2))
    assert np.array_equal(first.sample(X, 2), second.sample(X, 2))
    assert torch.equal(torch.get_rng_state(), state)
    assert np.array_equal(np.random.get_state()[1], numpy_state)
    assert pyro.infer.is_validation_enabled()


def test_labelling_a_region_lowers_its_uncertainty(regressor):
    X, y = two_clusters(400)
    gap = np.linspace(-1, 1, 60)[:, None]
    model = copy.deepcopy(regressor).set_params(warm_start=True, max_steps=100)
    seen = model.start_.keys[0].kept
    model.fit(np.vstack([X, gap]), np.append(y, np.sin(2 * gap)))
    assert not torch.isin(model.start_.keys[0].held, seen).any()
    assert model.uncertainty([[0.0]]).knowledge < regressor.uncertainty([[0.0]]).knowledge / 5
    assert abs(model.predict([[0.5]]) - np.sin(1)) < 0.1
    assert (model.parents([[0.0]])[0] >= 400).all()


def test_a_warm_start_goes_on_from_the_weights_unless_the_classes_change(blobs):
    model, X, y = blobs
    warm = copy.deepcopy(model).set_params(warm_start=True, max_steps=1)
    cold = quick(pf.FNPClassifier, 1)
    losses = [fit_once(each, X, y).history_.validation_loss[1] for each in (warm, cold)]
    assert losses[0] < 0.8 * losses[1]
    assert fit_once(warm, X, np.where(X[:, 0] > 4, 3, y)).predict_proba(X).shape == (1000, 4)


def test_groups_keep_near_copies_out_of_validation():
    rng = np.random.default_rng(0)

    def patients(count):
        groups = np.repeat(np.arange(count), 10)
        X = rng.normal(size=(count, 4))[groups] + 0.01 * rng.normal(size=(len(groups), 4))
        return X, rng.normal(size=count)[groups] + 0.05 * rng.normal(size=len(groups)), groups

    X, y, groups = patients(40)
    new, truth, _ = patients(200)
    low, high = quick(steps=40).fit(X, y, groups=groups).predict_interval(new)
    assert np.mean((low < truth) & (truth < high)) > 0.8


def test_weights_change_the_class_balance():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 2)), np.arange(400) % 2
    model = quick(pf.FNPClassifier, 30).fit(X, y, sample_weight=1 + 3 * y)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.8, abs=0.05)
    assert model.predict_proba([[99, 99]])[0, 1] == pytest.approx(0.8, abs=0.01)


def test_a_gross_outlier_spoils_nothing_else():
    X, y = two_clusters(600)
    y[10] = 1e6
    new, truth = two_clusters(300, seed=1)
    assert np.median(np.abs(fit_once(quick(), X, y).predict(new) - truth)) < 0.12


def test_images():
    X, y = load_digits(return_X_y=True)
    images = X.reshape(-1, 1, 8, 8).astype(np.uint8)
    model = fit_once(quick(pf.FNPClassifier, 30), images[:1000], y[:1000])
    assert model.score(images[1000:1300], y[1000:1300]) > 0.85
    assert (model.novelty(16 - images[:50]) > model.novelty_threshold(0.01)).all()
    with pytest.raises(ValueError, match=r"Pass images of shape \(1, 8, 8\)"):
        model.predict(images[:5, :, :6])


def test_values_between_the_levels_of_a_discrete_input_have_parents():
    x = np.arange(600)[:, None] // 2 % 5
    model = fit_once(quick(), x, 2 * x[:, 0] + 0.3 * np.random.default_rng(0).normal(size=600))
    mean, std = model.predict([[0.5], [3.5], [40]], return_std=True)
    assert mean[:2] == pytest.approx([1, 7], abs=0.6)
    assert std[:2].max() < 1.5 < std[2]


def test_outliers_among_the_validation_rows_do_not_bring_far_rows_in_reach(blobs):
    _, X, y = blobs
    X = X.copy()
    X[1:80:2, 1] = -999
    model = fit_once(quick(pf.FNPClassifier, 30), X, y)
    assert np.allclose(model.predict_proba([[30, 0]]), np.bincount(y[::2]) / 500, atol=0.01)


def test_the_mean_of_a_target_that_is_mostly_zero():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    chance, size = stats.logistic.cdf(2 * X[:, 0] - 1), np.exp(0.5 * X[:, 1])
    y = (rng.random(2000) < chance) * size * rng.gamma(3, 1 / 3, 2000)
    predicted = fit_once(quick(steps=200), X, y).predict(X)
    assert predicted.mean() == pytest.approx(np.mean(chance * size), rel=0.15)
    assert np.corrcoef(predicted, chance * size)[0, 1] > 0.9
