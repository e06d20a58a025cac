"""FPAutoencoder, on data whose distribution is known and on data as users have them."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch
from examples import assert_mean
from scipy import sparse
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyroflow as pf
from pyroflow.nn.support import Support
from pyroflow.nn.table import Entries, RowLayout

CENTRES = np.array([[0.0, 0.0, 0.0], [4.0, 4.0, 0.0], [0.0, 4.0, 4.0]])


def clusters(count, seed):
    rng = np.random.default_rng(seed)
    label = rng.integers(3, size=count)
    table = pd.DataFrame(CENTRES[label] + 0.3 * rng.normal(size=(count, 3)), columns=list("xyz"))
    return table.assign(name=np.array(["a", "b", "c"])[label])


def quick(X, *settings, steps=3, **given):
    return pf.FPAutoencoder(*settings, max_steps=steps, random_state=0).fit(X, **given)


@pytest.fixture(scope="module")
def model():
    return quick(clusters(600, 0), steps=300)


def test_held_out_density_is_near_the_truth(model):
    entropy = np.log(3) + 1.5 * np.log(2 * np.pi * np.e * 0.3**2)
    assert -entropy - 0.35 < model.score(clusters(300, 1)) < -entropy + 0.15


def test_samples_keep_the_columns_relations_and_name_parents_of_their_kind(model):
    samples = model.sample(300)
    label = samples.name.map({"a": 0, "b": 1, "c": 2}).fillna(0).astype(int)
    assert (np.abs(samples[list("xyz")] - CENTRES[label]).max(axis=1) < 1.5).mean() > 0.9
    rows, probabilities = model.parents(samples, k=2)
    assert (clusters(600, 0).name.to_numpy()[rows[:, 0]] == samples.name).mean() > 0.9
    assert (np.diff(probabilities) <= 0).all()


def test_variations_and_a_new_reference_set_follow_their_examples(model):
    examples, test = (clusters(60, seed).query("name == 'b'") for seed in (2, 3))
    assert (model.sample(200, like=examples).name == "b").mean() > 0.95
    narrowed = copy.deepcopy(model).set_reference(examples)
    assert (narrowed.sample(200).name == "b").mean() > 0.95
    assert narrowed.score(test) > model.score(test) + 0.5  # log 3 at best


def test_gaps_are_filled_with_as_much_doubt_as_the_rest_leaves(model):
    test = clusters(60, 1)
    filled = model.impute(test.assign(x=np.nan, name=None))
    assert (filled.name == test.name).all()
    assert np.abs(filled.x - test.x).mean() < 0.4
    assert filled.y.equals(test.y)
    unsure = pd.DataFrame({"x": [np.nan], "y": 4.0, "z": np.nan, "name": None})
    shares = pd.concat(model.sample_missing(unsure, 300)).name.value_counts(normalize=True)
    assert shares[["b", "c"]].min() > 0.25


def test_novelty_flags_far_rows_and_unheard_of_combinations(model):
    test = clusters(100, 1)
    usual = np.quantile(model.novelty(test), 0.95)
    for strange in test.assign(x=50.0), test.assign(name="d"), test.assign(x=4.0, z=4.0):
        assert (model.novelty(strange) > usual).mean() > 0.95


def test_codes_decode_to_their_rows(model):
    test = clusters(50, 1)
    back = model.inverse_transform(model.transform(test))
    assert (back.name == test.name).all()
    assert np.abs(back.x - test.x).mean() < 0.4


def test_answers_survive_pickling_threads_and_column_order_and_leave_the_generator_alone(model):
    test, state = clusters(20, 1), torch.get_rng_state()
    opened = pickle.loads(pickle.dumps(model))
    with ThreadPoolExecutor(3) as pool:
        for scores in pool.map(opened.score_samples, [test[["name", "z", "y", "x"]]] * 3):
            assert np.array_equal(scores, model.score_samples(test))
        assert all(model.sample(5).equals(found) for found in pool.map(opened.sample, [5] * 3))
    assert torch.equal(state, torch.get_rng_state())


def test_the_probabilities_of_all_discrete_rows_sum_to_one():
    rng = np.random.default_rng(0)
    columns = {"bit": [0, 1], "stars": [1.0, 1.5, 2.0], "colour": ["red", "blue"]}
    model = quick(pd.DataFrame({k: rng.choice(v, 300) for k, v in columns.items()}), steps=30)
    columns["colour"].append("any other")
    every = pd.MultiIndex.from_product(columns.values(), names=columns).to_frame()
    assert 0.5 * np.exp(model.score_samples(every, 20_000)).sum() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("heavy", [False, True])
@pytest.mark.parametrize("step", [0.0, 0.25])
@pytest.mark.parametrize("shape", [{}, {"floor": -1.2, "ceiling": 6.2, "softness": 0.5}])
def test_a_bounded_number_is_normalised_and_sampled_accordingly(step, heavy, shape):
    support = Support.stack([Support(step, low=-1, high=6, **shape)])
    layout = RowLayout(support, torch.tensor([heavy]), 0, []).float()
    entries, width = Entries(layout, torch.tensor([0.7, 0.3])), step or 0.002
    grid = torch.linspace(-1, 6, round(7 / width) + 1)
    mass = entries.log_prob(grid[:, None])[:, 0].exp() * width
    if not step:
        mass[[0, -1]] /= width
    assert mass.sum() == pytest.approx(1, abs=2e-3)
    assert_mean(entries.sample((50_000,))[:, 0], mass @ grid)


def test_the_units_of_a_column_only_shift_the_density():
    X = clusters(100, 0)[list("xyz")].to_numpy()
    scaled = X * [1e-6, 1, 1e4] + [0, 1e7, 0]
    shift = quick(X).score_samples(X[:9] * 1.01) - quick(scaled).score_samples(
        X[:9] * 1.01 * [1e-6, 1, 1e4] + [0, 1e7, 0]
    )
    assert np.allclose(shift, np.log(1e-2), atol=0.01)


def test_samples_have_the_form_of_the_table():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "count": pd.array(rng.poisson(2, 80), dtype="Int64"),
            "spent": rng.lognormal(size=80) * (rng.random(80) < 0.5),
            "member": rng.random(80) < 0.5,
            "size": pd.Categorical(rng.choice(["S", "L"], 80)),
            "day": pd.date_range("2020-01-01", periods=80, tz="Asia/Tokyo"),
            "same": 7.5,
        }
    )
    table.loc[::9, ["count", "size", "day"]] = None
    model = quick(table)
    samples = model.sample(200)
    assert [kind.kind for kind in samples.dtypes] == [kind.kind for kind in table.dtypes]
    assert samples["count"].min() == samples.spent.min() == 0
    assert (samples.day.dt.normalize() == samples.day).all()
    assert (samples.same == 7.5).all()
    filled = model.impute(table)
    assert filled.notna().all(axis=None)
    assert (filled == table).drop(index=range(0, 80, 9)).all(axis=None)


def test_imputing_changes_nothing_but_the_gaps():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "id": 1234567890123456789 + np.arange(100),
            "lab": [f"{value:.3f}" for value in rng.normal(20, 3, 100)],
            "age": pd.array(rng.integers(20, 70, 100), dtype="Int64"),
            "city": [f"town {k}" for k in range(60)] + ["Paris", "Rome"] * 20,
        }
    )
    holed = table[:4].assign(extra="kept", city=None)
    holed.loc[0, "lab"], holed.loc[1, "age"] = " 5", None
    with pytest.warns(UserWarning, match=r"\['id'\] of X are ignored"):
        filled = quick(table).impute(holed)
    assert filled.city.isin(table.city).all()
    assert filled.age.dtype == "Int64"
    assert not filled.age.hasnans
    filled.loc[1, "age"] = None
    assert filled.drop(columns="city").equals(holed.drop(columns="city"))


def test_impossible_values_score_below_all_real_ones_and_sentinels_stay_finite():
    rng = np.random.default_rng(0)
    spent = rng.lognormal(13, 0.5, 200) * (rng.random(200) < 0.7)
    X = np.stack([spent, rng.choice([0, 100], 200), rng.integers(20, 70, 200)], 1)
    model = quick(X, steps=20)
    strange = np.array([[-1, 0, 40], [4e5, -49, 40], [4e5, 30, 40], [4e5, 0, 999999999]])
    with pytest.warns(UserWarning, match="Column 0 of X holds -1, .* 3 rows"):
        scores = model.score_samples(strange)
    assert -np.inf < scores.min()
    assert scores.max() < np.quantile(model.score_samples(X), 0.02)
    assert np.isfinite(model.impute([[np.nan, 0, 999999999]]).astype(float)).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_prices_are_sampled_in_whole_cents(dtype):
    prices = np.random.default_rng(0).uniform(0, 99, (40, 1)).round(2).astype(dtype)
    samples = quick(prices).sample(50)
    assert np.array_equal(samples, samples.round(2))


def test_a_density_in_one_dimension_integrates_to_one():
    model, grid = quick(np.random.default_rng(0).normal(size=(200, 1))), np.linspace(-8, 8, 81)
    assert 0.2 * np.exp(model.score_samples(grid[:, None], 1000)).sum() == pytest.approx(
        1, abs=0.05
    )


def test_neither_gaps_nor_later_identifiers_are_novel():
    rng = np.random.default_rng(0)
    X = np.c_[np.arange(260), rng.normal(size=(260, 1)) + 0.1 * rng.normal(size=(260, 8))]
    X = pd.DataFrame(X, columns=["id", *"abcdefgh"])
    with pytest.warns(UserWarning, match="identifiers"):
        model, later = quick(X[:200], steps=100), X[200:] + 1000 * np.eye(9)[0]
    later.iloc[::2, 1:7] = np.nan
    assert (model.novelty(later) > 4).mean() < 0.1


def test_counts_follow_their_exposure_and_covariates():
    rng = np.random.default_rng(0)
    treated, exposure = rng.choice(["drug", "placebo"], 400), rng.uniform(100, 1000, 400)
    X = rng.poisson(exposure[:, None] * np.where(treated == "drug", 0.1, 0.02)[:, None], (400, 3))
    model = quick(X, "counts", steps=200, covariates=treated, exposure=exposure)
    for value, rate in ("drug", 0.1), ("placebo", 0.02):
        mean = model.sample(500, covariates=value, exposure=5000).mean()
        assert mean == pytest.approx(5000 * rate, rel=0.25)
    with pytest.raises(ValueError, match="with covariates"):
        model.sample(3)
    with pytest.raises(ValueError, match="training had none of"):
        model.sample(3, covariates="maybe", exposure=1)


@pytest.mark.parametrize(
    "settings",
    [
        {"network": "conv"},
        {"likelihood": "bernoulli", "prior": "flow"},
        {"likelihood": "normal"},
        {"likelihood": "flow"},
    ],
    ids=str,
)
def test_images_keep_their_shape(settings):
    images = np.random.default_rng(0).random((12, 2, 3))
    model = pf.FPAutoencoder(max_steps=2, **settings).fit(images)
    assert model.sample(4).shape == model.inverse_transform(model.transform(images[:4])).shape
    assert model.sample(4, smooth=True).shape == (4, 2, 3)
    assert np.isfinite(model.score_samples(images[:2], 4)).all()


def test_other_containers_give_the_same_model():
    X = np.random.default_rng(0).integers(2, size=(30, 4))
    expected = quick(X).score_samples(X)
    for other in X.astype(bool), X.tolist(), torch.tensor(X).half(), sparse.csr_array(X):
        assert np.allclose(quick(other).score_samples(other), expected)


def test_errors_name_their_cause(model):
    X = np.arange(20.0).reshape(10, 2)
    for call, message in (
        (lambda: quick(X, "poisson"), "likelihood is 'poisson'"),
        (lambda: quick(X, "bernoulli"), "values from 0 to 1"),
        (lambda: quick(X / 3, "counts"), "whole numbers"),
        (lambda: quick(np.where(X > 0, X, np.nan), "flow"), "no gaps"),
        (lambda: quick(clusters(20, 0), "normal"), r"\['name'\] of X hold no numbers"),
        (lambda: quick(X, exposure=np.ones(10)), "only counts"),
        (lambda: quick(X, "counts", exposure=np.zeros(10)), "above 0"),
        (lambda: quick(X, covariates=np.ones(9)), "covariates has 9 rows"),
        (lambda: model.score_samples(clusters(2, 0), 10**6), "The limit is"),
        (lambda: model.parents(clusters(2, 0), 601), "k is 601"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@parametrize_with_checks([pf.FPAutoencoder(max_steps=1, random_state=0)])
def test_scikit_learn_checks(estimator, check):
    check(estimator)
