import pytest
import torch
from examples import assert_mean, perturbed
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.distributions import Distribution

import pyroflow as pf

CONDITIONALS = {
    "scalar": (lambda: pf.nn.NormalHead(context=3), ()),
    "normal": (lambda: pf.nn.NormalHead(2, context=3), (2,)),
    "image": (lambda: pf.nn.NormalHead((2, 4), context=3), (2, 4)),
    "student": (lambda: pf.nn.StudentTHead(2, context=3), (2,)),
    "counts": (lambda: pf.nn.CountHead(context=3), ()),
    "bernoulli": (lambda: pf.nn.BernoulliHead(2, context=3), (2,)),
    "categorical": (lambda: pf.nn.CategoricalHead(4, context=3), ()),
    "flow": (lambda: pf.Flow(2, 3, hidden=16), (2,)),
}


@pytest.mark.parametrize("batch", [(), (5,), (7, 5), (0,)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("kind", CONDITIONALS)
def test_contract(kind, dtype, batch):
    build, event = CONDITIONALS[kind]
    conditional, context = perturbed(build()).to(dtype), torch.randn(*batch, 3, dtype=dtype)
    d = conditional(context)
    assert isinstance(d, Distribution)
    assert (d.batch_shape, d.event_shape) == (batch, event)
    assert d.expand((2, *batch)).batch_shape == (2, *batch)
    if 0 in batch:
        return
    value = d.sample((2,))
    assert value.shape == (2, *batch, *event)
    assert d.support.check(value).all()
    log_prob = d.log_prob(value)
    assert (log_prob.shape, log_prob.dtype) == ((2, *batch), dtype)
    assert torch.allclose(d.expand((2, *batch)).log_prob(value), log_prob)
    last = (-1,) * len(batch)
    alone = conditional(context[last]).log_prob(value[(1, *last)])
    assert torch.allclose(alone, log_prob[(1, *last)], atol=5e-3)
    log_prob.sum().backward()
    assert all(weight.grad.isfinite().all() for weight in conditional.parameters())


@pytest.mark.parametrize("kind", CONDITIONALS)
def test_a_bad_context_is_named(kind):
    conditional = CONDITIONALS[kind][0]()
    with pytest.raises(ValueError, match=r"context has shape \(5, 4\).*\(\.\.\., 3\)"):
        conditional(torch.zeros(5, 4))
    with pytest.raises(ValueError, match=r"context must be finite, but has inf at index \(1,\)"):
        conditional(torch.tensor([0, torch.inf, 0]))
    with pytest.raises(TypeError, match="context is a list"):
        conditional([0.0, 0.0, 0.0])


@settings(max_examples=30, deadline=None, derandomize=True, database=None)
@given(st.lists(st.integers(1, 20), min_size=2, max_size=5), st.integers(-9, 9))
def test_a_standardizer_pools_batches_into_the_moments_of_all_rows(sizes, exponent):
    x = 10.0**exponent * (3 + torch.randn(sum(sizes), 2, dtype=torch.float64))
    units = pf.nn.Standardizer(2).double()
    for batch in x.split(sizes):
        units.observe(batch)
    assert torch.allclose(units(x).mean(0), x.new_zeros(2), atol=1e-9)
    assert torch.allclose(units(x).std(0, correction=0), x.new_ones(2))
    assert torch.allclose(units.inverse(units(x)), x, atol=0)


def test_a_normal_head_works_in_its_units():
    head, context = pf.nn.NormalHead(context=1), torch.zeros(1)
    plain = head(context)
    head.units.observe(torch.tensor([900.0, 1100.0]))
    assert_mean(head(context).sample((5000,)), 1000 + 100 * plain.mean.detach())
    assert torch.isclose(head(context).stddev, 100 * plain.stddev)
