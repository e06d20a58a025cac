import gc
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pytest
import torch
from examples import small_fnp
from kinds import LABELS, NUMBERS, TABLE

import pyroflow as pf

ESTIMATORS = pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder


def globals_now():
    store = [name for name in pyro.get_param_store() if not name.startswith("pyroflow.")]
    generators = (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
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
            model = estimator(max_steps=8).fit(*data)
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
