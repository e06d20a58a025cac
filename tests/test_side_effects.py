import copy
import gc
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyro
import pytest
import torch
from examples import flat_weights, small_fnp, train
from kinds import LABELS, NUMBERS, POINTS, TABLE
from sklearn.exceptions import NotFittedError

import pyroflow as pf
from pyroflow.core.modes import forked
from pyroflow.training.weights import Weights

ESTIMATORS = pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder


def globals_now():
    store = list(pyro.get_param_store())
    generators = (
        torch.get_rng_state().tolist(),
        [np.ravel(part).tolist() for part in np.random.get_state()],
        random.getstate(),
    )
    torchs = torch.get_default_dtype(), torch.get_num_threads(), torch.is_grad_enabled()
    checks = pyro.infer.is_validation_enabled(), torch.distributions.Distribution._validate_args
    return store, pyro.param("mine").item(), generators, torchs, checks


def data_for(estimator):
    X = NUMBERS if estimator is pf.FlowDensity else TABLE
    return X.copy(), LABELS.copy() if estimator is pf.FNPClassifier else NUMBERS[:, 1].copy()


def use(model, X, y, seed=0):
    if isinstance(model, pf.FlowDensity | pf.FPAutoencoder):
        return str([model.score_samples(X[:4]).tolist(), model.sample(2, seed)])
    return str([model.log_prob(X[:4], y[:4]).tolist(), model.sample(X[:2], 2, seed)])


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_an_estimator_leaves_the_callers_data_and_globals_alone(estimator, dtype, tmp_path):
    data = data_for(estimator)
    try:
        torch.set_default_dtype(dtype)
        with pyro.validation_enabled(dtype == torch.float32), torch.no_grad():
            pyro.param("mine", torch.ones(()))
            before = globals_now(), [part.copy() for part in data]
            model = estimator(max_steps=8, random_state=0).fit(*data)
            use(model, *data, seed=None)
            pf.save(model, tmp_path / "model")
            pf.load(tmp_path / "model")
            assert globals_now() == before[0]
    finally:
        torch.set_default_dtype(torch.float32)
    for now, then in zip(data, before[1], strict=True):
        assert now.equals(then) if hasattr(now, "equals") else np.array_equal(now, then)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_threads_predict_from_one_estimator(estimator):
    data = data_for(estimator)
    model = estimator(max_steps=1, random_state=0).fit(*data)
    expected, fresh = use(model, *data), pickle.loads(pickle.dumps(model))  # with no cache yet
    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(lambda _: use(fresh, *data), range(12))) == {expected}


def fitted(estimator, **options):
    return estimator(**{"max_steps": 2, "random_state": 0} | options).fit(*data_for(estimator))


def program_of(model):
    return model.program_ if hasattr(model, "program_") else model.density_.flow


def batch_for(program):
    if isinstance(program, pf.FPVAE):
        return (program.reference_x[:8],)
    if isinstance(program, pf.ResidualFNP):
        return program.reference.rows[:8], program.labels.rows[:8]
    return tuple(
        torch.randn(8, *shape) for shape in (program.shape, program.context_shape) if shape
    )


def everything(model):
    """Its answers, weights and training curves."""
    weights = flat_weights(program_of(model)).tolist()
    return use(model, *data_for(type(model))), weights, model.history_


def call_every_method(model):
    X, y = (part[:6] for part in data_for(type(model)))
    plain = "predict predict_proba predict_interval uncertainty parents novelty embed transform"
    for name in f"{plain} score_samples impute set_reference".split():
        if hasattr(model, name):
            getattr(model, name)(X)
    for name in "sample_functions", "sample_missing":
        if hasattr(model, name):
            getattr(model, name)(X, 2, 0)
    model.score(X, y)
    use(model, X, y)


def in_another_thread(work):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_an_estimator_leaves_nothing_in_the_store(estimator, tmp_path):
    model = fitted(estimator)
    pf.save(model, tmp_path / "model")
    copies = pf.load(tmp_path / "model"), pickle.loads(pickle.dumps(model)), copy.deepcopy(model)
    for each in model, *copies:
        call_every_method(each)
        program = program_of(each)
        pyro.poutine.trace(program.model).get_trace(*batch_for(program))
        program.state_dict()
        pf.save(each, tmp_path / "model")
    if hasattr(model, "warm_start"):
        call_every_method(model.set_params(warm_start=True).fit(*data_for(estimator)))
        pickle.dumps(model)
    assert list(pyro.get_param_store()) == []


def test_an_estimator_neither_takes_nor_minds_weights_loaded_into_the_store():
    expected = everything(fitted(pf.FlowDensity))
    names = [f"pyroflow.Flow_{number}$$$field.last.bias" for number in range(200)]
    for name in names:
        pyro.param(name, torch.ones(2))
    assert everything(fitted(pf.FlowDensity)) == expected
    assert list(pyro.get_param_store()) == names


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.parametrize("how", ["svi", "fit"])
def test_an_estimators_program_trains_as_an_ordinary_copy_does(estimator, how):
    (program := program_of(fitted(estimator))).num_data = 8
    ordinary, before, data = copy.deepcopy(program), flat_weights(program), batch_for(program)
    for each in program, ordinary:
        torch.manual_seed(0)
        if how == "svi":
            train(pf.matching(each.model), each.guide, *data)
        else:  # as functions, so that only Pyro's handlers can find the weights
            pf.fit((partial(each.model), partial(each.guide)), data, epochs=3, progress=False)
    assert torch.equal(flat_weights(program), flat_weights(ordinary))
    assert (flat_weights(program) != before).float().mean() > 0.3


@pytest.mark.parametrize(
    ("estimator", "options"),
    [(each, {}) for each in ESTIMATORS] + [(each, {"warm_start": True}) for each in ESTIMATORS[:2]],
)
def test_a_refused_or_interrupted_fit_changes_nothing(estimator, options, monkeypatch):
    model, unfitted = fitted(estimator, **options), estimator(max_steps=2, **options)
    attributes, expected, (X, y) = dict(vars(model)), everything(model), data_for(estimator)
    step = Weights.step

    def interrupted(*args):
        step(*args)
        raise KeyboardInterrupt

    monkeypatch.setattr(Weights, "step", interrupted)
    for each in model, unfitted:
        with pytest.raises(ValueError, match="groups has one value"):
            each.fit(NUMBERS[:, :1] * 9, y, groups=np.zeros(len(y)))
        with pytest.raises(KeyboardInterrupt):
            each.fit(X, y)
    assert everything(model) == expected
    assert vars(model).keys() == attributes.keys()
    assert all(getattr(model, name) is part for name, part in attributes.items())
    assert vars(unfitted) == vars(estimator(max_steps=2, **options))
    with pytest.raises(NotFittedError):
        use(unfitted, X, y)


@pytest.mark.parametrize("fault", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize("where", [(pf.FPVAE, "calibrate"), (pf.FPAutoencoder, "_usual_surprise")])
def test_set_reference_that_fails_changes_nothing(fault, where, monkeypatch):
    def state():
        return everything(model), model.novelty(TABLE).tolist(), model.references_.tolist()

    def fail(*args):
        raise fault

    model = fitted(pf.FPAutoencoder)
    expected = state()
    monkeypatch.setattr(*where, fail)
    with pytest.raises(fault):
        model.set_reference(TABLE[:9])
    assert state() == expected


def test_fits_in_threads_equal_fits_in_turn():
    def own():
        with forked(0):
            return pf.fit(pf.Flow(3, hidden=4), POINTS, epochs=5, progress=False).loss

    jobs = [lambda each=each: everything(fitted(each)) for each in ESTIMATORS] + [own]
    expected = [job() for job in jobs]
    with ThreadPoolExecutor(len(jobs)) as threads:
        assert list(threads.map(lambda job: job(), jobs)) == expected


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_predicting_in_the_middle_of_another_threads_step_changes_neither(estimator):
    model, (X, y), found, sites = fitted(estimator), data_for(estimator), [], set()

    def predict():
        for each in model, copy.deepcopy(model):
            is_density = hasattr(each, "score_samples")
            scores = each.score_samples(X[:4]) if is_density else each.log_prob(X[:4], y[:4])
            found.append(scores.tolist())
            program_of(each).register()

    def run(meanwhile):
        def program(x):
            with pyro.plate("data", len(x)), pyro.poutine.trace(param_only=True) as seen:
                if torch.is_grad_enabled():
                    in_another_thread(meanwhile)
                loc = pyro.param("loc", torch.ones(()))
                pyro.sample("x", pyro.distributions.Normal(loc + torch.randn(()), 1), obs=x)
            sites.add(tuple(seen.trace.nodes))

        pyro.clear_param_store()
        torch.manual_seed(0)
        return pf.fit(program, POINTS[:, 0], epochs=3, progress=False).loss

    predict()
    assert run(list) == run(predict)
    assert found == found[:1] * 8
    assert sites == {("loc",)}
    assert list(pyro.get_param_store()) == ["loc"]


def test_an_export_waits_for_a_fit_in_another_thread():
    model = fitted(pf.FlowDensity)
    with ThreadPoolExecutor(1) as thread:
        with forked(0):
            export, state = thread.submit(pf.to_arviz, model, NUMBERS), torch.get_rng_state()
            with pytest.raises(TimeoutError):
                export.result(3)
            assert torch.equal(torch.get_rng_state(), state)
        assert "predictions" in export.result()


def test_an_estimator_answers_as_before_until_its_refit_is_done(monkeypatch):
    model, found, step = fitted(pf.FNPRegressor), [], Weights.step
    expected, new = model.predict(TABLE).tolist(), (NUMBERS, NUMBERS[:, 0])

    def with_a_prediction(*args):
        found.append(in_another_thread(partial(model.predict, TABLE)).tolist())
        step(*args)

    alone = pf.FNPRegressor(**model.get_params()).fit(*new)
    monkeypatch.setattr(Weights, "step", with_a_prediction)
    assert np.array_equal(model.fit(*new).predict(NUMBERS), alone.predict(NUMBERS))
    assert found[0] == found[-1] == expected


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_fit_is_the_same_in_whatever_mode_it_is_called(estimator):
    expected = everything(fitted(estimator))
    for mode in torch.inference_mode, torch.no_grad, partial(torch.autocast, "cpu"):
        with mode():
            model = fitted(estimator)
        assert everything(model) == expected


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_without_a_random_state_numpys_seed_decides(estimator):
    def run(seed):
        np.random.seed(seed)
        model = fitted(estimator, random_state=None)
        return model, everything(model), draws(model)

    def draws(model):
        return str(model.sample(*(() if hasattr(model, "score_samples") else (TABLE,)), 3))

    (model, *first), (_, *again), (_, *other) = run(1), run(1), run(2)
    assert first == again
    assert first[0] != other[0]
    assert draws(model) != first[1]
    np.random.seed(3)
    assert everything(model) == first[0]
    call_every_method(model)
    assert np.random.rand() == np.random.RandomState(3).rand()


def test_a_hundred_fits_leave_nothing_behind():
    def left_after(count):
        for number in range(count):
            fnp, *data = small_fnp()
            pf.fit(fnp, tuple(data), epochs=8 if number % 10 == 0 else 1, progress=False)
        del fnp, data
        gc.collect()
        return len(gc.get_objects()), len(pyro.get_param_store())

    (objects, entries), (more_objects, more_entries) = left_after(11), left_after(100)
    assert more_entries <= entries
    assert more_objects - objects < 100


def test_a_memory_map_stays_on_disk_and_trains_as_an_array_does(tmp_path):
    x = np.random.default_rng(0).normal(size=(100_000, 8))
    np.save(tmp_path / "x.npy", x)

    def fit(data):
        torch.manual_seed(0)
        options = {"epochs": 1, "batch_size": 5000, "progress": False}
        return pf.fit(pf.Flow(8, hidden=2), data, **options).loss

    expected = fit(x)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert fit(np.load(tmp_path / "x.npy", mmap_mode="r")) == expected
    assert max(event.self_cpu_memory_usage for event in profile.events()) < x.nbytes / 4


def test_importing_loads_nothing_slow():
    slow = {"arviz", "matplotlib", "pandas", "roma", "scipy.integrate", "sklearn", "torch._dynamo"}
    code = f"import sys, pyroflow; print({slow} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_fit_on_the_cpu_neither_starts_nor_seeds_cuda(monkeypatch):
    for name in "_lazy_init", "_lazy_call", "device_count", "get_rng_state", "manual_seed_all":
        monkeypatch.setattr(torch.cuda, name, partial(pytest.fail, f"torch.cuda.{name}"))
    model = pf.FlowRegressor(max_steps=1, random_state=0).fit(NUMBERS, NUMBERS[:, 0])
    fnp, *data = small_fnp()
    assert pf.fit(fnp, tuple(data), validation=tuple(data), epochs=1, progress=False).loss
    assert pf.diagnose(model, NUMBERS, NUMBERS[:, 0], num_samples=30).checks


def test_importing_makes_no_large_tensor():
    code = """
import pyro, torch
with torch.profiler.profile(profile_memory=True) as profile:
    import pyroflow
print(max((event.cpu_memory_usage for event in profile.events()), default=0))"""
    assert int(subprocess.check_output([sys.executable, "-c", code], text=True)) < 10_000
