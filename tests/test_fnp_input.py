"""The FNP estimators under scikit-learn, and on data as users have them."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

import pyroflow as pf
from pyroflow.estimators import features
from pyroflow.recipes import ensemble

RNG = np.random.default_rng(0)
X = RNG.normal(size=(160, 3))
Y = X[:, 0] + 0.1 * RNG.normal(size=160)
REPEATED = "A repeated row can be held out while its copy is trained on; a weighted row cannot."


@pytest.fixture(autouse=True)
def _short_calibration(monkeypatch):
    monkeypatch.setattr("pyroflow.processes.residual.calibration._STEPS", 5)
    monkeypatch.setattr(ensemble, "FOLD_STEPS", 0)


def fitted(X=X, y=Y, steps=10, kind=pf.FNPRegressor, **options):
    return kind(max_steps=steps, random_state=0).fit(X, y, **options)


@pytest.fixture(scope="module")
def clean():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pyroflow.processes.residual.calibration._STEPS", 5)
        patch.setattr(ensemble, "FOLD_STEPS", 0)
        return np.array(fitted().predict(X, return_std=True))


@parametrize_with_checks(
    [pf.FNPRegressor(max_steps=12), pf.FNPClassifier(max_steps=8)],
    expected_failed_checks=lambda _: {
        f"check_sample_weight_equivalence_on_{kind}_data": REPEATED for kind in ("dense", "sparse")
    },
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


def test_pipelines_and_searches_in_two_processes():
    model = make_pipeline(StandardScaler(), pf.FNPRegressor(max_steps=20, random_state=0))
    search = GridSearchCV(model, {"fnpregressor__max_steps": [1, 20]}, cv=2, n_jobs=2, refit=False)
    assert search.fit(X, Y).best_params_ == {"fnpregressor__max_steps": 20}
    scores = cross_val_score(model, X, Y, cv=2, n_jobs=2)
    assert scores.mean() == pytest.approx(search.best_score_)
    assert scores.min() > 0.8


SAME = {
    "tensor": torch.tensor,
    "list": np.ndarray.tolist,
    "frame": lambda X: pd.DataFrame(X, columns=list("abc"), index=np.arange(len(X))[::-1]),
    "nullable": lambda X: pd.DataFrame(X).convert_dtypes(),
    "csr": sparse.csr_matrix,
    "coo": sparse.coo_array,
    "fortran": np.asfortranarray,
    "scales": lambda X: X * [1e-9, 1, 1e9] + [0, 1e9, 0],
    "constant": lambda X: np.c_[X, np.full(len(X), 7.0)],
    "empty column": lambda X: np.c_[X, np.full(len(X), np.nan)],
    "row number": lambda X: pd.DataFrame(X, columns=list("abc")).reset_index(),
    "text id": lambda X: pd.DataFrame(X, columns=list("abc")).assign(id=[*map(hex, range(160))]),
}


@pytest.mark.filterwarnings("ignore:Columns .* are ignored as identifiers")
@pytest.mark.parametrize("kind", SAME)
def test_the_same_data_in_another_form_give_the_same_answers(kind, clean):
    table = SAME[kind](X)
    assert np.allclose(fitted(table).predict(table, return_std=True), clean, atol=2e-3)


@pytest.mark.parametrize(("loc", "scale"), [(1e9, 1.0), (0.0, 1e-9)])
def test_the_units_of_y_carry_through(loc, scale, clean):
    mean, std = fitted(X, loc + scale * Y).predict(X, return_std=True)
    assert np.allclose([(mean - loc) / scale, std / scale], clean, atol=2e-3)


def test_rows_of_no_weight_are_as_if_absent(clean):
    model = fitted(np.r_[1e5 * X[:9], X], np.r_[1e5 * Y[:9], Y], sample_weight=np.arange(169) > 8)
    assert np.allclose(model.predict(X, return_std=True), clean)
    assert model.parents(X[:3], 1)[0].ravel().tolist() == [9, 10, 11]


def test_conversion_batch_by_batch_changes_nothing(monkeypatch):
    bits = (RNG.random((120, 300)) < 0.05).astype(np.uint8)
    expected = fitted(bits.astype(float), Y[:120]).predict(bits)
    monkeypatch.setattr(features, "MAX_HELD_ENTRIES", 0)
    assert np.allclose(fitted(sparse.csr_array(bits), Y[:120]).predict(bits), expected)


def test_a_row_number_that_is_time_stays():
    t = np.arange(160)
    model = fitted(np.c_[t, X[:, 1]], t / 40 + 0.1 * X[:, 2], steps=30)
    assert np.diff(model.predict([[20, 0], [140, 0]])) > 2


def test_a_mixed_table_with_gaps_and_strangers():
    kinds = RNG.choice(["a", "b", None], 160)
    table = pd.DataFrame({"x": X[:, 0], "kind": kinds, "flag": X[:, 1] > 0, "gappy": X[:, 2]})
    table.loc[::5, "gappy"] = np.nan
    table["level"] = pd.Categorical(RNG.choice(3, 160))
    model = fitted(table, Y + 3 * (kinds == "a"), steps=80)
    assert model.score(table, Y + 3 * (kinds == "a")) > 0.95
    assert np.array_equal(model.predict(table.iloc[:, ::-1]), model.predict(table))
    assert np.median(model.novelty(table.assign(kind="new"))) > model.novelty_threshold(0.5)
    # x never had a gap. Without it, y is as uncertain as x is.
    half = table.assign(x=table["x"].where(np.arange(160) % 2 == 0))
    std = model.predict(half, return_std=True)[1]
    assert np.median(std[1::2]) > 0.6 > 2 * np.median(std[::2])
    assert np.allclose(std[::2], model.predict(table, return_std=True)[1][::2])
    with pytest.raises(ValueError, match=r"lacks the columns \['flag'\]"):
        model.predict(table.drop(columns="flag"))


def test_several_named_outputs():
    targets = pd.DataFrame({"small": Y, "large": 1e3 * X[:, 1]})
    model = fitted(X, targets, steps=40)
    assert model.score(X, targets) > 0.9
    assert np.array_equal(model.log_prob(X, targets), model.log_prob(X, targets.iloc[:, ::-1]))
    assert model.sample(X, 3).shape == model.sample_functions(X, 3).shape == (3, 160, 2)
    assert np.shape(model.predict_interval(X)) == np.shape(model.uncertainty(X)) == (2, 160, 2)


def test_a_constant_target():
    mean, std = fitted(X, np.full(160, 5.0)).predict(X, return_std=True)
    assert np.allclose(mean, 5, atol=1e-4)
    assert std.max() < 1e-4


def test_string_labels_with_a_class_of_one_row():
    labels = pd.Series(np.where(Y > 0, "high", "low"))
    labels[0] = "rare"
    model = fitted(X, labels, 20, pf.FNPClassifier)
    assert model.classes_.tolist() == ["high", "low", "rare"]
    assert model.score(X, labels) > 0.85
    assert np.isfinite(model.log_prob(X, labels)).all()
    with pytest.raises(ValueError, match=r"'other'.* not among the classes"):
        model.log_prob(X[:1], ["other"])


@pytest.mark.parametrize(
    ("kind", "y", "options", "message"),
    [
        (pf.FNPRegressor, np.r_[np.nan, Y[1:]], {}, "y contains NaN"),
        (pf.FNPRegressor, Y[1:], {}, "y has 159 rows but X has 160"),
        (pf.FNPRegressor, Y, {"X_val": X}, "Pass both"),
        (pf.FNPRegressor, Y, {"X_val": X, "y_val": Y, "groups": Y}, "Pass one of them"),
        (pf.FNPRegressor, Y, {"X_val": X[:30], "y_val": Y[:30]}, "also in X"),
        (pf.FNPRegressor, Y, {"groups": np.zeros(160)}, "groups has one value"),
        (pf.FNPRegressor, Y, {"sample_weight": -np.ones(160)}, "0 or more"),
        (pf.FNPClassifier, ["a", None] * 80, {}, "gap .* at row 1"),
        (pf.FNPClassifier, ["a"] * 160, {}, "one class"),
        (pf.FNPClassifier, Y, {}, "continuous"),
    ],
)
def test_a_failed_fit_names_its_cause_and_changes_nothing(kind, y, options, message):
    model = fitted(X, Y > 0, 1, kind)
    before, fresh = model.log_prob(X, Y > 0), kind(max_steps=1)
    for each in model, fresh:
        with pytest.raises(ValueError, match=message):
            each.fit(X, y, **options)
    assert np.array_equal(model.log_prob(X, Y > 0), before)
    for method in fresh.predict, fresh.novelty, fresh.parents, fresh.sample, fresh.uncertainty:
        with pytest.raises(NotFittedError):
            method(X)


def test_numbers_and_dates_written_as_text_are_read(clean):
    table = pd.DataFrame(X).astype(str)
    assert np.allclose(fitted(table).predict(table, return_std=True), clean, atol=2e-3)
    table.iloc[0, 0] = "?"
    assert fitted(table, steps=30).score(table, Y) > 0.8
    days = pd.DataFrame({"day": pd.date_range("2020-01-01", periods=160)})
    trend = np.arange(160) + Y
    assert np.allclose(
        fitted(days.astype(str), trend).predict(days), fitted(days, trend).predict(days.astype(str))
    )


def test_a_date_that_is_to_be_ignored_does_not_make_later_rows_strange(clean):
    table = pd.DataFrame(X, columns=list("abc"))
    model = pf.FNPRegressor(kinds={"day": "ignore"}, max_steps=10, random_state=0)
    model.fit(table.assign(day=pd.date_range("2020-01-01", periods=160)), Y)
    later = table.assign(day=pd.Timestamp("2031-01-01"))
    assert np.allclose(model.predict(later, return_std=True), clean, atol=2e-3)


def test_a_weak_trend_along_a_row_number_is_kept():
    t = np.arange(160)
    assert fitted(np.c_[t, X[:, 1]], 5 * X[:, 1] + t / 80, 1).inputs_.shape == (2,)


def test_many_categories_keep_their_own_effects():
    level, effects = np.arange(1200) % 100, RNG.normal(size=100)
    table = pd.DataFrame({"level": pd.Categorical(level)})
    y = effects[level] + 0.1 * RNG.normal(size=1200)
    assert fitted(table, y, 60, X_val=table[:100], y_val=effects).score(table, y) > 0.9


@pytest.mark.filterwarnings("ignore:Column 'level' of X has categories that training never")
def test_an_unseen_category_could_be_like_any_other():
    level = np.arange(160) % 4
    table = pd.DataFrame({"x": X[:, 0], "level": np.array(list("abcd"))[level]})
    model = fitted(table, Y + 4 * level, 60)
    for stranger in "new", None:
        assert model.predict(table.assign(level=stranger), return_std=True)[1].min() > 3


def test_copies_of_a_row_stay_on_one_side_unless_they_are_real_repeats():
    keys = fitted(np.tile(X, (3, 1)), np.tile(Y, 3), 1).start_.keys[0]
    assert len(keys.held) == 96
    assert not torch.isin(keys.held, keys.kept).any()
    levels = np.arange(160)[:, None] % 4
    keys = fitted(levels, Y > 0, 1, pf.FNPClassifier).start_.keys[0]
    assert torch.isin(keys.held, keys.kept).all()


@pytest.mark.parametrize(
    ("table", "y"),
    [(X, Y + 273), (X, Y / 1e4), (1e3 * X, Y), (np.c_[X, X**2], Y), (X[:20], Y[:20])],
)
def test_a_warm_start_on_other_data_starts_afresh(table, y):
    warm = fitted().set_params(warm_start=True).fit(table, y)
    assert np.array_equal(warm.predict(table), fitted(table, y).predict(table))


def test_weight_on_a_handful_of_rows_is_refused():
    with pytest.raises(ValueError, match="all but about 1 rows"):
        fitted(sample_weight=np.r_[1e5, np.ones(159)])


def test_a_sparse_matrix_with_a_gap_is_never_dense_as_a_whole(monkeypatch):
    monkeypatch.setattr("pyroflow.estimators.features.BLOCK_ENTRIES", 600)
    monkeypatch.setattr("pyroflow.tables.schema.BLOCK_ENTRIES", 600)
    X, sizes, toarray = (
        sparse.random(3000, 3, 0.5, "lil", random_state=0),
        [],
        sparse.csr_matrix.toarray,
    )
    X[1234, 1] = np.nan
    monkeypatch.setattr(
        sparse.csr_matrix, "toarray", lambda m: sizes.append(m.shape[0]) or toarray(m)
    )
    model = pf.FNPRegressor(max_steps=1).fit(X.tocsr(), np.arange(3000.0))
    assert max(sizes) < 300
    assert model.schema_.gaps.tolist() == [0, 1, 0, 0]
