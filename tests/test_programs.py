"""Users' own programs, through every function that takes one."""

import arviz as az
import numpy as np
import pyro
import pytest
import torch
from programs import EXAMPLES

import pyroflow as pf

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:arviz")


@pytest.mark.parametrize("make", EXAMPLES, ids=lambda make: make.__name__)
def test_a_program_trains_scores_exports_and_reloads(make, tmp_path):
    example = make()
    program, data, options = example.build(), example.data, example.options
    test = example.test or data
    pf.fit(program, data, epochs=example.epochs, learning_rate=0.01, progress=False)

    def scores(program, num_samples):
        torch.manual_seed(1)
        return pf.log_likelihood(program, test, num_samples=num_samples, **options)

    expected = example.scores() if callable(example.scores) else example.scores
    found = scores(program, 200)
    assert found.shape == expected.shape
    assert (found - expected).abs().mean() < 0.05
    assert (found - expected).abs().max() < 0.3

    exported = pf.to_arviz(program, data, num_samples=150, **options)
    for name, mean in example.means.items():
        draws = exported.posterior[name].values[0]
        assert draws.shape[1:] == mean.shape
        assert (np.abs(draws.mean(0) - mean.numpy()) < 0.04 + 0.5 * draws.std(0)).all(), name
    for name, values in example.observed.items():
        assert np.array_equal(exported.observed_data[name], values, equal_nan=True)
        assert exported.posterior_predictive[name].shape == (1, 150, *values.shape)
    assert az.summary(exported, kind="stats")["mean"].notna().any()
    assert not pf.diagnose(program, test, num_samples=100, **options).problems

    before = scores(program, 3)
    pf.save(program, tmp_path / "program")
    pyro.clear_param_store()
    loaded = pf.load(tmp_path / "program", into=example.build())
    assert torch.equal(scores(loaded, 3), before)
