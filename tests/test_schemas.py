"""The estimators read their tables through one schema, and show it."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.datasets import load_iris
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import pyroflow as pf
from pyroflow.estimators.features import Features
from pyroflow.tables.schema import Schema

RNG, ROWS = np.random.default_rng(0), 120
CLEAN = pd.DataFrame(
    {
        "price": RNG.lognormal(6.5, 0.9, ROWS).round(2),
        "sold": pd.Timestamp("2020") + pd.to_timedelta(RNG.integers(0, 1400, ROWS), "D"),
        "new": RNG.random(ROWS) < 0.5,
        "city": RNG.choice(["north", "south"], ROWS),
    }
)
TYPED = pd.DataFrame(
    {
        "price": CLEAN.price.map("${:,.2f}".format),
        "sold": CLEAN.sold.dt.strftime("%m/%d/%Y"),
        "new": CLEAN.new.map({True: "Yes", False: "No"}),
        "city": CLEAN.city.str.upper(),
    }
)
Y = (CLEAN.price / 1000 + 3 * (CLEAN.city == "north") + RNG.normal(0, 0.3, ROWS)).round(2)
ESTIMATORS = pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder


def fit(kind, X, y=Y, steps=2, **options):
    return kind(max_steps=steps, random_state=0, **options).fit(X, y)


def scores(model, X, y):
    return model.log_prob(X[:5], y[:5]) if hasattr(model, "predict") else model.score_samples(X[:5])


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_spelling_and_library_change_nothing_in_fit_or_later(kind, tmp_path):
    clean, typed = (t.drop(columns="city") if kind is pf.FlowDensity else t for t in (CLEAN, TYPED))
    y, spelled = Y, Y.map("{} €".format)
    if kind is pf.FNPClassifier:
        y, spelled = CLEAN.city, TYPED.city
    expected = scores(model := fit(kind, clean, y), clean, y)
    polars, arrow = pl.from_pandas(clean), pl.from_pandas(typed).to_arrow()
    for X, target in (typed, spelled), (polars, pl.Series(y)), (arrow, y):
        np.testing.assert_allclose(scores(model, X, target), expected, 1e-6)
        pf.save(fit(kind, X, target), tmp_path / "model")
        np.testing.assert_allclose(scores(pf.load(tmp_path / "model"), clean, y), expected, 1e-4)
    if hasattr(model, "predict"):
        assert model.score(typed, spelled) == model.score(clean, y)


def test_covariates_are_read_by_the_same_rules():
    model = pf.FPAutoencoder(max_steps=2).fit(Y.to_frame("y"), covariates=TYPED)
    codes = [model.transform(Y.to_frame("y"), covariates=t) for t in (CLEAN, pl.from_pandas(TYPED))]
    np.testing.assert_array_equal(*codes)
    assert model.schema_.role.tolist() == ["X", *["covariates"] * 4]


def test_the_schema_shows_how_each_column_was_read():
    table = TYPED.assign(zip=RNG.choice([10115, 80331], ROWS), same=1, blank=None, note="x")
    table.loc[:3, "price"] = "n/a"
    kinds = {"zip": "category", "note": "ignore"}
    shown = fit(pf.FlowRegressor, table, Y.rename("profit") - 2, kinds=kinds).schema_
    assert shown.reset_index().to_numpy().tolist() == [
        ["price", "X", "number", "$1,234.50", 4, "", ""],
        ["sold", "X", "date", "%m/%d/%Y", 0, "", ""],
        ["new", "X", "number", "No or Yes", 0, "", ""],
        ["city", "X", "category", "2 labels", 0, "", ""],
        ["zip", "X", "category", "2 labels", 0, "", ""],
        ["same", "X", "number", "", 0, "", "constant"],
        ["blank", "X", "ignore", "", ROWS, "", "empty"],
        ["note", "X", "ignore", "", 0, "", "kinds says so"],
        ["profit", "y", "number", "", 0, "in steps of 0.01", ""],
    ]
    for kinds, words in ({"zap": "date"}, r"kinds names \['zap'\]"), ({"zip": "text"}, "'text'"):
        with pytest.raises(ValueError, match=words):
            fit(pf.FlowRegressor, table, kinds=kinds)


def test_samples_and_imputations_come_back_as_they_were_written():
    model = fit(pf.FPAutoencoder, TYPED, steps=10)
    holed = TYPED[:6].copy()
    holed.iloc[0] = ["-", "", "n/a", None]
    filled = model.impute(holed)
    assert filled[1:].equals(holed[1:])
    for table in model.sample(200), filled:
        assert table.dtypes.equals(TYPED.dtypes)
        assert table.price.str.fullmatch(r"\$[\d,]+\.\d\d").all()
        assert table.sold.str.fullmatch(r"\d\d/\d\d/\d{4}").all()
        assert table.new.isin(["Yes", "No"]).all()
        assert table.city.isin(["NORTH", "SOUTH"]).all()
    numbers = model.impute(CLEAN[:6].assign(price=CLEAN.price[:6].where(CLEAN.index[:6] > 0)))
    assert numbers.dtypes.equals(CLEAN.dtypes)
    assert numbers.price[0] > 0
    assert isinstance(model.impute(pl.from_pandas(holed)), pl.DataFrame)


def test_polars_output_of_a_pipeline_is_taken_and_given():
    steps = pf.FPAutoencoder(max_steps=2), StandardScaler(), pf.FlowRegressor(max_steps=1)
    pipeline = make_pipeline(*steps).set_output(transform="polars")
    pipeline.fit(table := pl.from_pandas(CLEAN), pl.Series(Y))
    assert isinstance(codes := pipeline[:-1].transform(table), pl.DataFrame)
    assert pipeline.predict(table).shape == (ROWS,)
    assert "CRPS" in pf.diagnose(pipeline[-1], codes, pl.Series(Y), num_samples=30).table.index


@pytest.mark.parametrize("kind", [pf.FNPRegressor, pf.FPAutoencoder])
def test_a_later_year_a_changed_constant_and_an_unseen_category_are_novel(kind):
    table = CLEAN.assign(year=1900 + np.arange(ROWS), temperature=20.0)
    model = fit(kind, table, steps=30)
    usual = model.novelty_threshold() if kind is pf.FNPRegressor else 4
    for change in {"year": 3000}, {"temperature": 900.0}, {"city": "west"}:
        assert np.median(model.novelty(table.assign(**change))) > usual, change


def test_the_treatment_of_a_gap_changes_by_degrees_with_the_training_rows_that_have_one():
    def kept(gaps):
        x = np.c_[np.where(np.arange(200) < gaps, np.nan, np.arange(200.0) + 0.5), RNG.random(200)]
        features = Features.of(*Schema.infer("X", x, {}), scaled=False)
        batch = next(features._batches(np.arange(1), np.array([[np.nan, 0.5]]), 64))
        return np.mean([x[0, 0] == features.fills[0] for x in batch.completions])

    shares = np.array([kept(gaps) for gaps in range(70)])
    assert (shares[:2] == 0).all()
    assert shares[-1] == 1
    assert np.abs(np.diff(shares)).max() <= 1 / 8


def test_one_gappy_training_row_does_not_make_an_empty_row_sure():
    X, y = load_iris(return_X_y=True)
    X[0] = np.nan
    model = fit(pf.FNPClassifier, X, y, 60)
    assert model.predict_proba(np.full((1, 4), np.nan)).max() < 0.6


def test_a_flow_is_as_unsure_of_an_unseen_category_or_a_gap_as_they_leave_it():
    model = fit(pf.FlowRegressor, CLEAN, steps=1)
    for city in "west", None:
        rows, y = CLEAN[:4].assign(city=city), Y[:4].to_numpy()
        low, high = model.predict_interval(rows, 0.95)
        assert ((low < y) & (y < high) & (high - low > 3)).all()
        draws, (mean, std) = model.sample(rows, 4000), model.predict(rows, return_std=True)
        np.testing.assert_allclose([mean, std], [draws.mean(0), draws.std(0)], atol=0.1)
        np.testing.assert_allclose(model.cdf(rows, y), (draws <= y).mean(0), atol=0.03)
        assert model.log_prob(rows, y).min() > -4


@pytest.mark.parametrize("kind", [pf.FNPRegressor, pf.FlowRegressor])
def test_targets_go_by_name_even_if_named_like_those_of_an_array(kind):
    y = pd.DataFrame({"y0": Y, "y1": 5 - 2 * Y + RNG.normal(size=ROWS)})
    model = fit(kind, CLEAN, y, 1)
    expected = model.log_prob(CLEAN, y.to_numpy())
    np.testing.assert_allclose(model.log_prob(CLEAN, y[["y1", "y0"]]), expected)
    unnamed = fit(kind, CLEAN, y.to_numpy(), 1)
    np.testing.assert_allclose(unnamed.log_prob(CLEAN, y.set_axis(["b", "a"], axis=1)), expected)


@pytest.mark.parametrize("kind", [pf.FNPRegressor, pf.FlowRegressor])
def test_one_remote_input_leaves_its_column_its_effect(kind):
    rng = np.random.default_rng(0)
    x, later = rng.normal(size=(2, 300, 2))
    y = 2 * x[:, 0] + 0.3 * rng.normal(size=300)
    x[7, 0] = -1e300
    model = fit(kind, x, y, 60)
    assert np.abs(model.predict(later) - 2 * later[:, 0]).mean() < 0.25
    assert model.schema_.read_as.str.startswith("clipped from -").tolist() == [True, False, False]


def test_an_outlier_moves_a_flows_mean_no_further_than_it_moves_that_of_the_rows():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 3))
    y = np.where(np.arange(300) == 7, 99_999, 2 * x[:, 0] + x[:, 1] + 0.3 * rng.normal(size=300))
    assert np.abs(fit(pf.FlowRegressor, x, y, 100).predict(x)).mean() < y.mean()
