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
SUPERVISED = ESTIMATORS[:3]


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
FORMS = ARRAYS | {"list": np.ndarray.tolist, "csr": sparse.csr_matrix, "coo": sparse.coo_array}


def with_entry(value, dtype=float):
    def spoil(x):
        (x := x.astype(dtype))[0, 1] = value
        return x

    return spoil


NEVER_VALID = {
    "infinity": with_entry(np.inf),
    "text": with_entry("many", object),
    "complex": with_entry(1j, complex),
    "a column short": lambda x: x[:, :2],
    "a column too many": lambda x: np.c_[x, x[:, 0]],
    "flat": lambda x: x[:, 0],
    "an axis too many": lambda x: x[..., None],
    "none": lambda x: None,
    "a path": lambda x: "data.csv",
}
MAY_BE_VALID = {
    "gap": with_entry(np.nan),
    "masked": lambda x: np.ma.masked_array(with_entry(0)(x), with_entry(1)(0 * x) > 0),
    "empty": lambda x: x[:0],
    "huge": with_entry(1e30),
    "past float32": with_entry(-1e300),
}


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


def ours(error):
    """Whether an error names an argument or a rule, as torch's and NumPy's own do not."""
    words = (
        "X",
        "x ",
        "y ",
        "data",
        "like",
        "sample",
        "Expected",
        "feature",
        "loss",
        "solver",
        "value lies",
    )
    return any(word in str(error) for word in words)


def or_clear_error(work):
    try:
        return numbers(work())
    except (ValueError, TypeError, FloatingPointError, pf.SolverError) as error:
        if not ours(error):
            raise
    return None


CALLS, PROGRAM_CALLS = st.sampled_from(estimator_calls()), st.sampled_from([*program_calls()])


@examples(250)
@given(CALLS, st.sampled_from([*FORMS]), st.sampled_from([1, 4]))
def test_an_estimator_gives_the_same_answer_for_every_form(how, form, rows):
    x = FORMS[form](X[:rows])
    before = str(x)
    found = or_clear_error(lambda: call(*how, x, rows))
    if found is None:
        assert sparse.issparse(x)
        assert not fitted(how[0]).__sklearn_tags__().input_tags.sparse
    else:
        assert np.allclose(found, numbers(call(*how, X[:rows], rows)), 1e-4, 1e-4)
    assert str(x) == before


@examples(120)
@given(PROGRAM_CALLS, st.sampled_from([*ARRAYS]), st.sampled_from([1, 4]))
def test_a_program_gives_the_same_answer_for_every_form(name, form, rows):
    found = numbers(call_program(name, ARRAYS[form](X[:rows])))
    assert np.allclose(found, numbers(call_program(name, X[:rows])), 1e-4, 1e-4)


@examples(300)
@given(CALLS, st.sampled_from([*NEVER_VALID, *MAY_BE_VALID]))
def test_an_estimator_refuses_bad_rows_or_stays_finite(how, fault):
    x = (NEVER_VALID | MAY_BE_VALID)[fault](X[:4])
    found = or_clear_error(lambda: call(*how, x, 4))
    assert found is None or (fault in MAY_BE_VALID and not np.isnan(found).any())
    if fault == "masked" and found is not None:
        assert np.array_equal(found, numbers(call(*how, MAY_BE_VALID["gap"](X[:4]), 4)))


@examples(120)
@given(PROGRAM_CALLS, st.sampled_from([*NEVER_VALID, *MAY_BE_VALID, "csr"]))
def test_a_program_refuses_bad_rows_or_stays_finite(name, fault):
    x = (NEVER_VALID | MAY_BE_VALID | FORMS)[fault](X[:4])
    found = or_clear_error(lambda: call_program(name, x))
    valid = fault in MAY_BE_VALID and fault not in ("gap", "masked")
    assert found is None or (valid and not np.isnan(found).any())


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


AWKWARD = {
    "pandas types": lambda: (mixed(X), Y),
    "constant target": lambda: (X, np.full(30, 2.5)),
    "constant columns": lambda: (0 * X, Y),
    "duplicates": lambda: (X[np.arange(30) % 2], Y[np.arange(30) % 2]),
    "outlier in X": lambda: (MAY_BE_VALID["huge"](X), Y),
    "outlier past float32": lambda: (MAY_BE_VALID["past float32"](X), Y),
    "outlier in y": lambda: (X, np.r_[1e30, Y[1:]]),
    "gap in y": lambda: (X, np.r_[np.nan, Y[1:]]),
    "one row": lambda: (X[:1], Y[:1]),
    "no row": lambda: (X[:0], Y[:0]),
    "no column": lambda: (X[:, :0], Y),
    "a table with no column": lambda: (pd.DataFrame(index=range(30)), Y),
    "one name twice": lambda: (pd.DataFrame(X, columns=["a", "a", "b"]), Y),
    "short y": lambda: (X, Y[1:]),
}


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("case", AWKWARD)
def test_awkward_training_data_gives_finite_answers_or_a_clear_error(estimator, case):
    x, y = AWKWARD[case]()
    y = np.sign(y) if estimator is pf.FNPClassifier else y
    found = or_clear_error(lambda: summary(fit(estimator, x, y), x[-3:], y[-3:]))
    assert found is None or np.isfinite(found).all()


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
