"""The estimators inside scikit-learn's pipelines and searches."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import sparse
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_validate
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, OrdinalEncoder, RobustScaler, StandardScaler

import pyroflow as pf
from pyroflow.recipes import holdout

ESTIMATORS = pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder
FEW = {"max_steps": 1, "random_state": 0}
REFUSAL = r"X_val.*transform_input"
NOISE = np.random.default_rng(0).normal(size=(300, 3))
TIME = np.arange(300.0)[:, None] / 240


@pytest.fixture
def routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


def check_like_training(X, X_val):
    """As ``fit`` does, with no training."""
    matrix = (model := pf.FNPRegressor())._learn_table(X)
    model.inputs_ = SimpleNamespace(shape=matrix.shape[1:])
    model._read_validation(X_val, matrix)


def task(estimator, X):
    """The first 60 rows and their targets, and the arguments that validate on 20 more."""
    y = NOISE[:80, 0] > 0 if estimator is pf.FNPClassifier else NOISE[:80, 0]
    supervised = estimator not in (pf.FlowDensity, pf.FPAutoencoder)
    return X[:60], y[:60], {"X_val": X[60:80]} | ({"y_val": y[60:]} if supervised else {})


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("form", [np.asarray, lambda X: pd.DataFrame(X, columns=list("abc"))])
def test_validation_rows_that_missed_the_scaler_are_refused(estimator, form):
    X, y, held = task(estimator, form(50 + 10 * NOISE))
    steps = [("scale", StandardScaler()), ("model", estimator(**FEW))]
    pipeline = Pipeline(steps, transform_input=None)  # the default before scikit-learn 1.10
    with pytest.raises(ValueError, match=REFUSAL):
        pipeline.fit(X, y, **{f"model__{name}": rows for name, rows in held.items()})


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_transform_input_gives_the_fit_on_rows_scaled_by_hand(estimator, routing):
    X, y, held = task(estimator, raw := 50 + 10 * NOISE)
    model = estimator(**FEW).set_fit_request(**dict.fromkeys(held, True))
    pipeline = Pipeline([("scale", StandardScaler()), ("model", model)], transform_input=["X_val"])
    pipeline.fit(X, y, **held)
    scaled, _, held = task(estimator, pipeline[0].transform(raw))
    by_hand = estimator(**FEW).fit(scaled, y, **held)
    assert model.history_ == by_hand.history_
    assert pipeline.score(X, y) == by_hand.score(scaled, y)


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler, RobustScaler])
@pytest.mark.parametrize(
    "raw",
    [
        50 + 10 * NOISE,
        1e6 + NOISE,
        -1e4 * np.exp(NOISE),
        30 * NOISE,
        1e-4 * NOISE,
        0.005 + 0.001 * NOISE,
        np.round(300 * NOISE).clip(0),
        NOISE * [1e4, 1e-4, 1],
        2000 + 100 * TIME + NOISE,
        np.where(NOISE > 1, np.nan, 1000 + NOISE),
        np.c_[1000 + NOISE[:, 0], NOISE[:, 1:] > 0],
        np.c_[5e4 + 1e4 * NOISE[:, 0], NOISE[:, 1:], NOISE[::-1]],
    ],
    ids=[
        "usual",
        "offset",
        "skewed",
        "wide",
        "tiny",
        "small",
        "zeros",
        "mixed",
        "trend",
        "gaps",
        "flags",
        "one of many",
    ],
)
def test_unscaled_rows_are_told_from_scaled_ones(scaler, raw):
    fitted = scaler().fit(raw[:240])
    check_like_training(X := fitted.transform(raw[:240]), fitted.transform(raw[240:]))
    with pytest.raises(ValueError, match=REFUSAL):
        check_like_training(X, raw[240:])


@pytest.mark.parametrize(
    "form", [sparse.csr_array, lambda X: X.reshape(len(X), 1, 3, 1), np.ndarray.tolist]
)
def test_pixels_sparse_entries_and_lists_are_checked(form):
    X = NOISE.clip(0)
    check_like_training(form(X[:240]), form(X[240:]))
    with pytest.raises(ValueError, match=REFUSAL):
        check_like_training(form(X[:240]), form(255 * X[240:]))


def test_rows_that_missed_an_encoder_or_a_selection_are_refused():
    table = pd.DataFrame({"town": np.array(list("abc"))[np.arange(300) % 3], "size": NOISE[:, 0]})
    for X, X_val in [
        (OrdinalEncoder().fit_transform(table), table),
        (NOISE[:, :2], NOISE),
        (pd.get_dummies(table), table),
    ]:
        with pytest.raises(ValueError, match=REFUSAL):
            check_like_training(X, X_val)


SERIES = {
    "trends": TIME * [1, -50, 1e6] + 0.01 * NOISE,
    "row numbers": np.arange(300)[:, None],
    "growth": np.exp(TIME * [3, 5, 10]),
    "decay": np.exp(-TIME * [10, 15, 20]),
    "walks": NOISE.cumsum(0),
    "season": np.sin(TIME * [3, 6.5, 7]),
    "years": 2020 + np.floor(3 * TIME),
    "shifted": NOISE + 4 * (TIME >= 1),
    "wider": NOISE * np.where(TIME >= 1, 4, 1),
    "narrower": NOISE * np.where(TIME >= 1, 0.2, 1),
    "one column jumps": NOISE + [1e6, 0, 0] * (TIME >= 1),
    "plateau": np.where(TIME < 0.95, np.sin(9 * TIME), 0.3) + 1e-4 * NOISE,
    "heavy tails": NOISE[:, :1] / NOISE[:, 1:2],
    "dates and new categories": pd.DataFrame(
        {"day": pd.date_range("2020", periods=300), "era": np.where(TIME[:, 0] < 1, "old", "new")}
    ),
}


@pytest.mark.filterwarnings("ignore:Column 'era' of X has categories that training never")
@pytest.mark.parametrize("name", SERIES)
@pytest.mark.parametrize("latest", [slice(240, 243), slice(240, 300), slice(260, 280)])
def test_the_latest_rows_of_a_series_and_shifted_rows_pass(name, latest):
    check_like_training(SERIES[name][:240], SERIES[name][latest])


@pytest.mark.parametrize("name", ["trends", "walks", "season", "plateau"])
@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
def test_the_latest_rows_of_a_scaled_series_pass(name, scaler):
    scaled = scaler().fit(SERIES[name][:240]).transform(SERIES[name])
    check_like_training(scaled[:240], scaled[240:])


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_each_estimator_validates_on_the_end_of_a_trend(estimator):
    X, y, held = task(estimator, pd.DataFrame(SERIES["trends"], columns=list("abc")))
    held["X_val"] = held["X_val"][list("cab")]
    assert np.isfinite(estimator(**FEW).fit(X, y, **held).score(X, y))


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_groups_reach_the_estimator_as_well_as_the_splitter(estimator, routing, monkeypatch):
    def record(groups, given):
        if isinstance(groups, pd.Series):
            seen.append(len(groups))

    seen, (X, y, _), groups = [], task(estimator, NOISE), pd.Series(np.arange(60) // 3)
    monkeypatch.setattr(holdout, "check_one_way", record)
    pipeline, strict = make_pipeline(StandardScaler(), estimator(**FEW)), {"error_score": "raise"}
    cross_validate(pipeline, X, y, cv=GroupKFold(2), params={"groups": groups}, **strict)
    search = GridSearchCV(estimator(**FEW), {"max_steps": [1]}, cv=GroupKFold(2), **strict)
    search.fit(X, y, groups=groups)
    assert seen == [30, 30, 30, 30, 60]


@pytest.mark.parametrize("estimator", [pf.FlowDensity, pf.FPAutoencoder])
def test_a_densitys_score_is_a_weighted_mean(estimator):
    first, second = (model := estimator(**FEW).fit(NOISE[:40])).score_samples(NOISE[:2])
    assert model.score(NOISE[:2], sample_weight=[3, 1]) == pytest.approx((3 * first + second) / 4)


def test_weights_and_covariates_are_routed_when_asked_for(routing):
    X, y, weight = NOISE[:40], NOISE[:40, 0], np.arange(40) % 2
    model = pf.FNPRegressor(**FEW).set_fit_request(sample_weight=True)
    make_pipeline(MinMaxScaler(), model).fit(X, y, sample_weight=weight)
    assert model.references_.tolist() == list(range(1, 40, 2))
    codes = pf.FPAutoencoder(**FEW).set_fit_request(covariates=True)
    pipeline = make_pipeline(codes.set_transform_request(covariates=True), StandardScaler())
    assert pipeline.fit(X, covariates=weight).transform(X, covariates=weight).shape == (40, 6)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_requests_outlast_fits_files_and_copies(estimator, tmp_path):
    X, y, _ = task(estimator, NOISE)
    with sklearn.config_context(enable_metadata_routing=True):
        model = estimator(**FEW).set_fit_request(groups="patient", X_val=True)
        model.set_score_request(sample_weight=False).fit(X, y)
    pf.save(model, tmp_path / "model")
    others = pf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for other in (model, *others, *map(clone, others)):
        requests = other.get_metadata_routing()
        assert (requests.fit.requests["groups"], requests.fit.requests["X_val"]) == (
            "patient",
            True,
        )
        assert requests.score.requests["sample_weight"] is False
