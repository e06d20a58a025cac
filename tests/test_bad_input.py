"""Data as users have it gives the clean data's result, or an error that names the cause."""

import functools

import numpy as np
import pandas as pd
import pytest
import torch
from examples import perturbed, small_fnp, small_vae
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import pyroflow as pf

# Small whole numbers, which every dtype holds exactly.
X = np.random.default_rng(0).integers(-40, 40, (30, 3)).astype(float)
Y = X[:, 0] + X[:, 1] % 7
NAMES = ["a", "b", "c"]
ESTIMATORS = pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder
SUPERVISED, FLOWS = ESTIMATORS[:3], ESTIMATORS[2:4]


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def read_only(x):
    (x := x.copy()).flags.writeable = False
    return x


def table(dtype):
    return lambda x: pd.DataFrame(x).astype(dtype).set_axis(range(len(x), 0, -1))


ARRAYS = {
    "float32": lambda x: x.astype(np.float32),
    "float16": lambda x: x.astype(np.float16),
    "big-endian": lambda x: x.astype(">f8"),
    "int8": lambda x: x.astype(np.int8),
    "object": lambda x: x.astype(object),
    "read-only": read_only,
    "reversed": lambda x: x[::-1].copy()[::-1],
    "strided": lambda x: np.repeat(x, 2, -1)[..., ::2],
    "column-major": np.asfortranarray,
    "tensor": torch.tensor,
    "tensor with a gradient": lambda x: torch.tensor(x, requires_grad=True),
    "bfloat16": lambda x: torch.tensor(x).bfloat16(),
    "table": table(float),
    "Float64": table("Float64"),
    "Int64": table("Int64"),
}
SPARSE = {"csr": sparse.csr_matrix, "coo": sparse.coo_array}
FORMS = ARRAYS | SPARSE | {"list": np.ndarray.tolist}


def with_entry(value, dtype=float):
    def spoil(x):
        (x := x.astype(dtype))[0, 1] = value
        return x

    return spoil


FAULTS = {
    "infinity": with_entry(np.inf),
    "text": with_entry("many", object),
    "complex": with_entry(1j, complex),
    "a column short": lambda x: x[:, :2],
    "a column too many": lambda x: np.c_[x, x[:, 0]],
    "flat": lambda x: x[:, 0],
    "an axis too many": lambda x: x[..., None],
    "none": lambda x: None,
    "a path": lambda x: "data.csv",
    "gap": with_entry(np.nan),
    "masked": lambda x: np.ma.masked_array(with_entry(0)(x), with_entry(1)(0 * x) > 0),
    "empty": lambda x: x[:0],
    "huge": with_entry(1e30),
    "past float32": with_entry(-1e300),
}


def refusal(kind, words, who=None):
    """An error's type and a pattern of its words, for the callers in ``who``; all by default."""
    return who, kind, words


def refused(refusals, caller, work):
    """Whether one of the ``refusals`` is for ``caller``. If so, ``work`` must raise the first."""
    for who, kind, words in refusals:
        if who is None or caller in who:
            with pytest.raises(kind, match=words):
                work()
            return True
    return False


def targets(estimator, y=Y):
    return y > 0 if estimator is pf.FNPClassifier else y


def fit(estimator, x, y):
    return estimator(max_steps=1, random_state=0).fit(x, y)


@functools.cache
def fitted(estimator, named=False):
    return fit(estimator, pd.DataFrame(X, columns=NAMES) if named else X, targets(estimator))


def estimator_calls():
    methods = ["predict", "predict_proba", "predict_interval", "uncertainty", "novelty", "parents"]
    methods += ["embed", "sample_functions", "transform", "score_samples", "impute"]
    pairs = [(e, name) for e in ESTIMATORS for name in methods if hasattr(e, name)]
    return pairs + [(e, name) for e in SUPERVISED for name in ("log_prob", "sample")]


def call(estimator, method, x, rows, named=False):
    y = (targets(estimator)[:rows],) if method == "log_prob" else ()
    return getattr(fitted(estimator, named), method)(x, *y)


@functools.cache
def program_calls():
    torch.manual_seed(0)
    fnp, flow = small_fnp()[0], perturbed(pf.Flow(3, hidden=4), 0.02)
    vae = small_vae()[0]
    vae.calibrate()
    encoder, likelihood = pf.nn.PeriodicMLP(3, (4,), members=2), pf.Numbers(context=4, members=2)
    residual = pf.ResidualFNP(encoder, likelihood, X, Y, num_data=30)
    for module in fnp.process.encoder, vae.encoder:  # they expect standardised rows
        module.layers[0].weight.data /= 40
    return {
        "FNP.predict": lambda x: fnp.predict(x, 3).mean,
        "FNP.parents": fnp.parents,
        "ResidualFNP.predict": lambda x: residual.predict(x).stddev,
        "ResidualFNP.novelty": residual.novelty,
        "FPVAE.parents": vae.parents,
        "FPVAE.generate": lambda x: vae.generate(2, like=(x,)).mean,
        "log_likelihood": lambda x: pf.log_likelihood(flow, x),
        "fit": lambda x: pf.fit(pf.Flow(3, hidden=2), x, epochs=1, progress=False).loss,
    }


def call_program(name, x):
    work = program_calls()[name]
    torch.manual_seed(0)
    return work(x)


def numbers(result):
    parts = result if isinstance(result, tuple) else [result]
    return np.concatenate([np.asarray(part, float).ravel() for part in parts])


def by_row(result, rows):
    """As a matrix with one row for each of the data's, also where draws come first."""
    parts = [np.asarray(p, float) for p in (result if isinstance(result, tuple) else [result])]
    return np.hstack([(p if len(p) == rows else p.T).reshape(rows, -1) for p in parts])


@functools.cache
def answer(how, fault=None, rows=4):
    return by_row(call(*how, FAULTS[fault](X[:rows]) if fault else X[:rows], rows), rows)


@functools.cache
def program_answer(name, rows=4):
    return call_program(name, X[:rows])


CALLS, PROGRAM_CALLS = st.sampled_from(estimator_calls()), st.sampled_from([*program_calls()])


@examples(250)
@given(CALLS, st.sampled_from([*FORMS]), st.sampled_from([1, 4]))
def test_an_estimator_gives_the_same_answer_for_every_form(how, form, rows):
    x = FORMS[form](X[:rows])
    before = str(x)
    if form in SPARSE and how[0] in FLOWS:
        assert not fitted(how[0]).__sklearn_tags__().input_tags.sparse
        with pytest.raises(TypeError, match="dense data is required"):
            call(*how, x, rows)
    else:
        found = by_row(call(*how, x, rows), rows)
        assert np.allclose(found, answer(how, rows=rows), 1e-4, 1e-4)
    assert str(x) == before


@examples(120)
@given(PROGRAM_CALLS, st.sampled_from([*ARRAYS]), st.sampled_from([1, 4]))
def test_a_program_gives_the_same_answer_for_every_form(name, form, rows):
    found = numbers(call_program(name, ARRAYS[form](X[:rows])))
    assert np.allclose(found, numbers(program_answer(name, rows)), 1e-4, 1e-4)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
@pytest.mark.parametrize("form", [*SPARSE, "torch csr"])
def test_a_program_gives_the_dense_answer_for_sparse_rows(form):
    x = SPARSE[form](X[:4]) if form in SPARSE else torch.tensor(X[:4]).to_sparse_csr()
    for name in program_calls():
        found = numbers(call_program(name, x))
        assert np.allclose(found, numbers(program_answer(name)), 1e-4, 1e-4), name


# Whoever does not refuse a fault answers as the test says. Some of the words are scikit-learn's.
ESTIMATOR_REFUSALS = {
    "infinity": [refusal(ValueError, "Column 1 of X holds infinity")],
    "text": [refusal(ValueError, "Column 1 of X must hold numbers.*'many'")],
    "complex": [refusal(ValueError, "Complex data not supported")],
    "a column short": [refusal(ValueError, "X has 2 features, but .* is expecting 3")],
    "a column too many": [refusal(ValueError, "X has 4 features, but .* is expecting 3")],
    "flat": [refusal(ValueError, "Expected 2D array, got 1D")],
    "an axis too many": [
        refusal(ValueError, r"X has shape \(4, 3, 1\). Pass a table", ESTIMATORS[:2]),
        refusal(ValueError, "Found array with dim 3"),
    ],
    "none": [refusal(ValueError, "X is None. Pass the rows")],
    "a path": [refusal(ValueError, "X is 'data.csv'. Pass the rows")],
    "gap": [refusal(ValueError, "X contains NaN", [pf.FlowDensity])],
    "masked": [refusal(ValueError, "X contains NaN", [pf.FlowDensity])],
    "empty": [refusal(ValueError, r"0 sample\(s\) .* a minimum of 1")],
    "huge": [],
    "past float32": [],
}


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("fault", FAULTS)
def test_an_estimator_names_the_fault_or_answers_the_other_rows_as_before(fault, estimator):
    for how in [how for how in estimator_calls() if how[0] is estimator]:
        if not refused(ESTIMATOR_REFUSALS[fault], estimator, functools.partial(answer, how, fault)):
            found = answer(how, fault)
            assert np.isfinite(found).all(), how
            if how[1] != "sample":  # its rows share one stream of random numbers
                assert np.allclose(found[1:], answer(how)[1:], 1e-4, 1e-4), how
            if fault == "masked":
                assert np.array_equal(found, answer(how, "gap")), how


def not_finite(value):
    return [refusal(ValueError, rf"must be finite, but has {value} at index \(0, 1\)")]


def misshapen(shape):
    return [
        refusal(ValueError, r"x has shape .*, but must have shape \(\.\.\., 3\)", ON_A_FLOW),
        refusal(ValueError, rf"x has shape \({shape}\), but the references have \(\d+, 3\)"),
    ]


ON_A_FLOW = "log_likelihood", "fit"
NO_EXAMPLE = refusal(ValueError, "like has no rows", ["FPVAE.generate"])
PROGRAM_REFUSALS = {
    "infinity": not_finite("inf"),
    "text": [refusal(TypeError, "must hold numbers only.*'many'")],
    "complex": [refusal(TypeError, "has dtype complex128. Encode it")],
    "a column short": misshapen("4, 2"),
    "a column too many": misshapen("4, 4"),
    "flat": misshapen("4,"),
    "an axis too many": misshapen("4, 3, 1"),
    "none": [NO_EXAMPLE, refusal(TypeError, "x is a NoneType. Pass a")],
    "a path": [refusal(TypeError, "x is a str. Pass a")],
    "gap": not_finite("nan"),
    "masked": not_finite("nan"),
    "empty": [NO_EXAMPLE, refusal(ValueError, "data has no rows", ON_A_FLOW)],
    "huge": [refusal(ValueError, "standard deviations from the flow's centre", ["log_likelihood"])],
    "past float32": not_finite("-inf"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_program_names_the_fault_or_answers_the_other_rows_as_before(fault):
    for name in program_calls():
        work = functools.partial(call_program, name, FAULTS[fault](X[:4]))
        if refused(PROGRAM_REFUSALS[fault], name, work):
            continue
        if fault == "empty":
            assert numbers(work()).size == 0, name
        elif name in ("fit", "FPVAE.generate"):  # their results are not by row
            assert np.isfinite(numbers(work())).all(), name
        else:
            found, clean = by_row(work(), 4), by_row(program_answer(name), 4)
            assert np.allclose(found[1:], clean[1:], 1e-4, 1e-4), name
            if name == "ResidualFNP.novelty":  # a distance past float32 is infinite
                assert found[0] > 1e6
            else:
                assert np.isfinite(found[0]).all(), name


@examples(30)
@given(st.integers(0, 2), st.integers(3, 300), st.sampled_from([-1, 1]))
def test_a_huge_outlier_gets_no_confidence(column, power, sign):
    x = X[:1].copy()
    x[0, column] = sign * 10.0**power
    regressor, classifier = fitted(pf.FNPRegressor), fitted(pf.FNPClassifier)
    assert regressor.predict(x, return_std=True)[1] > 0.8 * Y.std()
    assert classifier.predict_proba(x)[0, 1] == pytest.approx((Y > 0).mean(), abs=0.1)
    for model in regressor, classifier, fitted(pf.FPAutoencoder):
        assert model.novelty(x) > model.novelty(X[:5]).max()
    for model in fitted(pf.FlowDensity), fitted(pf.FPAutoencoder):
        assert model.score_samples(x) < model.score_samples(X[:5]).min()


@examples(60)
@given(CALLS, st.permutations(NAMES))
def test_the_order_of_named_columns_does_not_matter(how, order):
    x = pd.DataFrame(X[:3], columns=NAMES)
    found = call(*how, x[order], 3, named=True)
    found = found[NAMES] if isinstance(found, pd.DataFrame) else found
    assert np.array_equal(numbers(found), numbers(call(*how, x, 3, named=True)))


def summary(model, x, y):
    return model.log_prob(x, y) if isinstance(model, SUPERVISED) else model.score_samples(x)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@examples(3)
@given(st.lists(st.integers(-12, 12), min_size=3, max_size=3), st.sampled_from([1e3, -7.0]))
def test_a_fit_does_not_depend_on_the_columns_units(estimator, powers, shift):
    x, y, scales = X + np.sin(X), targets(estimator), 10.0 ** np.array(powers)
    moved = (x + shift) * scales
    volume = 0 if estimator in SUPERVISED else np.log(scales).sum()
    found = summary(fit(estimator, moved, y), moved[:5], y[:5]) + volume
    assert np.allclose(found, summary(fit(estimator, x, y), x[:5], y[:5]), atol=0.02)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@examples(4)
@given(st.sampled_from([*ARRAYS][1:]))
def test_a_fit_does_not_depend_on_the_form(estimator, form):
    y = targets(estimator)
    given_y = ARRAYS[form](Y[:, None]) if estimator is not pf.FNPClassifier else y  # a column
    found = summary(fit(estimator, ARRAYS[form](X), given_y), X[:3], y[:3])
    assert np.allclose(found, summary(fitted(estimator), X[:3], y[:3]), 1e-4, 1e-4)


def mixed(x):
    codes = x[:, 0].astype(int) % 3
    return pd.DataFrame(
        {
            "string": pd.array(np.array(["p", "q", None])[codes], "string"),
            "category": pd.Categorical(codes),
            "flag": pd.array(np.where(codes == 2, None, codes == 1), "boolean"),
            "date": pd.Timestamp(2020, 1, 1) + pd.to_timedelta(x[:, 1], "D"),
        }
    )


def is_finite(model, x, y):
    assert np.isfinite(summary(model, x[:3], y[:3])).all()


def ignores_y(model, x, y):
    assert np.array_equal(model.score_samples(X[:3]), fitted(type(model)).score_samples(X[:3]))


def predicts_y(model, x, y):
    """To within a tenth of the gap between its values, plus the jitter of a constant."""
    assert model.predict(x) == pytest.approx(y, abs=0.1 * np.ptp(y) + 1e-4)


def gives_the_marginal(model, x, y):
    if isinstance(model, pf.FNPClassifier):
        assert model.predict_proba(x)[:, 1] == pytest.approx((y > 0).mean(), abs=0.05)
    elif isinstance(model, SUPERVISED):
        assert model.predict(x) == pytest.approx(y.mean(), abs=y.std() / len(y) ** 0.5)
    else:
        assert model.sample(5) == pytest.approx(0, abs=1e-3)


def scores_it_lowest(model, x, y):
    assert summary(model, x, y).argmin() == 0


def still_follows_y(model, x, y):
    assert model.score(x[1:], y[1:]) > 0.9


TWICE = np.arange(30) % 2
AWKWARD = {
    "pandas types": (mixed(X), Y),
    "constant target": (X, np.full(30, 2.5)),
    "constant columns": (0 * X, Y),
    "duplicates": (X[TWICE], Y[TWICE]),
    "outlier in X": (FAULTS["huge"](X), Y),
    "outlier past float32": (FAULTS["past float32"](X), Y),
    "outlier in y": (X, np.r_[1e30, Y[1:]]),
    "gap in y": (X, np.r_[np.nan, Y[1:]]),
    "short y": (X, Y[1:]),
    "one row": (X[:1], Y[:1]),
    "no row": (X[:0], Y[:0]),
    "no column": (X[:, :0], Y),
    "a table with no column": (pd.DataFrame(index=range(30)), Y),
    "one name twice": (pd.DataFrame(X, columns=["a", "a", "b"]), Y),
}
# For each of ESTIMATORS in turn: the words of its ValueError, or what holds beside finite scores.
NO_DENSITY = r"Columns \['string', 'category'\] of X are not numbers"
REMOTE = r"Column 'y' of y holds 1e\+30 at row 0"
OUTCOMES = {
    "pandas types": [*[is_finite] * 3, NO_DENSITY, is_finite],
    "constant target": [predicts_y, "y has one class", predicts_y, ignores_y, ignores_y],
    "constant columns": [gives_the_marginal] * 5,
    "duplicates": [*[predicts_y] * 3, is_finite, is_finite],
    "outlier in X": [*[still_follows_y] * 3, scores_it_lowest, scores_it_lowest],
    "outlier past float32": [*[still_follows_y] * 3, *[scores_it_lowest] * 2],
    "outlier in y": [REMOTE, still_follows_y, REMOTE, ignores_y, ignores_y],
    "gap in y": ["y contains NaN", "y has a gap .* at row 0", "y contains NaN", *[ignores_y] * 2],
    "short y": [*["y has 29 rows but X has 30"] * 3, ignores_y, ignores_y],
    "one row": [r"1 sample\(s\) .* a minimum of 5"] * 5,
    "no row": [r"0 sample\(s\) .* a minimum of 5"] * 5,
    "no column": [r"0 feature\(s\) .* a minimum of 1"] * 5,
    "a table with no column": ["X has no columns"] * 5,
    "one name twice": [r"X has several columns named \['a'\]"] * 5,
}


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_training_data_has_its_stated_outcome(estimator, case):
    (x, y), outcome = AWKWARD[case], OUTCOMES[case][ESTIMATORS.index(estimator)]
    y = np.sign(y) if estimator is pf.FNPClassifier else y
    if isinstance(outcome, str):
        with pytest.raises(ValueError, match=outcome):
            fit(estimator, x, y)
    else:
        model = fit(estimator, x, y)
        assert np.isfinite(summary(model, x[-3:], y[-3:])).all()
        outcome(model, x, y)


ABSURD = 10**12
TOO_MANY = {
    "FNPRegressor.sample": lambda: fitted(pf.FNPRegressor).sample(X, 10**8),
    "sample_functions": lambda: fitted(pf.FNPRegressor).sample_functions(X[:1], 10**8),
    "FNPClassifier.sample": lambda: fitted(pf.FNPClassifier).sample(X, 10**8),
    "FlowRegressor.sample": lambda: fitted(pf.FlowRegressor).sample(X, 10**8),
    "FlowDensity.sample": lambda: fitted(pf.FlowDensity).sample(ABSURD),
    "FPAutoencoder.sample": lambda: fitted(pf.FPAutoencoder).sample(ABSURD),
    "sample_missing": lambda: fitted(pf.FPAutoencoder).sample_missing(X, 10**8),
    "score_samples": lambda: fitted(pf.FPAutoencoder).score_samples(X, ABSURD),
    "Flow.sample": lambda: pf.Flow(2)().sample((10**6, 10**6)),
    "exact density": lambda: pf.Flow(300, depth=3, hidden=2)().log_prob(torch.zeros(300)),
    "FNP.predict": lambda: small_fnp()[0].predict(X, ABSURD),
    "FNP.predict on many rows": lambda: small_fnp()[0].predict(torch.zeros(10**5, 3), 10**5),
    "FPVAE.generate": lambda: small_vae()[0].generate(ABSURD),
    "references": lambda: small_fnp(references=30_001),
    "log_likelihood": lambda: pf.log_likelihood(*small_vae(), num_samples=ABSURD),
    "to_arviz": lambda: pf.to_arviz(*small_vae(), num_samples=ABSURD),
    "distill": lambda: pf.distill(pf.Flow(2), num_pairs=ABSURD),
}


@pytest.mark.parametrize("name", TOO_MANY)
def test_what_is_past_a_limit_is_refused_before_it_is_allocated(name):
    with pytest.raises((ValueError, NotImplementedError), match=r"limit is|Pass 1 to"):
        TOO_MANY[name]()
