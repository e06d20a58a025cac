import itertools

import pyro.distributions as dist
import pytest
import torch
from examples import assert_mean
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from pyroflow.processes import graphs
from pyroflow.processes.distributions import Edges, ParentsMixture, parents_average

ONE = torch.tensor(1.0)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 12), st.integers(1, 3), st.sampled_from([-30.0, 0.0, 30.0]), st.booleans())
def test_every_sampled_dag_is_acyclic(references, features, shift, relaxed):
    u = (shift + torch.randn(references, features)).round(decimals=0)  # with ties
    dag = Edges(u, None, 10 * ONE, 0.3 * relaxed).sample((20,))
    assert not torch.linalg.matrix_power((dag > 0).double(), references).any()


def test_edges_point_from_the_higher_score_to_the_lower_even_far_in_the_tail():
    probs = Edges(torch.tensor([[-20.0], [-21.0]]), None, ONE).probs
    assert torch.allclose(probs, torch.tensor([[0, (-0.5 * ONE).exp()], [0, 0]]))


def test_the_kernel_is_accurate_far_from_the_origin():
    u, reference = 1e3 + torch.randn(5, 3), 1e3 + torch.randn(4, 3)
    expected = -(u[:, None] - reference).square().sum(-1) / 4
    assert torch.allclose(graphs.log_kernel(u, reference, 2 * ONE), expected, atol=1e-4)


def test_the_expected_kernel_is_the_mean_of_the_kernel():
    difference, scale = torch.tensor([1.0, -0.5]), torch.tensor([0.5, 2.0])
    draws = (-(difference + scale * torch.randn(50_000, 2)).square().sum(-1) / 4).exp()
    assert_mean(draws, graphs.log_expected_kernel(difference, scale**2, 2 * ONE).exp())


@pytest.mark.parametrize("temperature", [0.0, 0.05, 1.0])
def test_edges_appear_with_the_kernels_probability(temperature):
    edges = Edges(torch.zeros(1, 1), torch.tensor([[0.5], [1.0], [2.0]]), ONE, temperature)
    assert_mean(edges.sample((20_000,)).round()[:, 0], torch.tensor([-0.125, -0.5, -2]).exp())


def test_the_probabilities_of_all_dags_sum_to_one():
    every = torch.tensor(list(itertools.product([0.0, 1.0], repeat=9))).reshape(-1, 3, 3)
    probability = Edges(torch.randn(3, 2), None, ONE).log_prob(every).sum(-1).exp()
    assert probability.sum() == pytest.approx(1, abs=1e-5)
    assert (probability > 0).sum() == 2**3


def test_z_is_standard_normal_without_parents():
    z = parents_average(torch.zeros(1, 3), torch.randn(3, 4))
    assert not z.mean.any()
    assert (z.stddev == 1).all()


def test_the_mixture_is_pyros_mixture_and_its_samples_agree():
    edges, messages = torch.tensor([[1.0, 0.0, 1.0], [0.0, 0.0, 0.0]]), torch.randn(3, 4)
    weights = torch.cat([edges, torch.full((2, 1), ParentsMixture.ORPHAN_WEIGHT)], -1)
    loc, log_scale = torch.cat([messages, torch.zeros(1, 4)]).expand(2, 4, 4).chunk(2, -1)
    truth = dist.MixtureSameFamily(
        dist.Categorical(weights), dist.Normal(loc, log_scale.exp()).to_event(1)
    )
    z = ParentsMixture(edges, messages).sample((20_000,))
    assert_mean(z, truth.mean)
    assert_mean((z - truth.mean) ** 2, truth.variance)
    assert torch.allclose(ParentsMixture(edges, messages).log_prob(z), truth.log_prob(z), atol=1e-3)


def test_relaxed_edges_have_the_right_gradient_and_survive_extreme_noise():
    u, reference, s = (
        torch.rand(shape).double().requires_grad_() for shape in [(4, 2), (2, 4, 2), ()]
    )
    noise = torch.rand(3, 2, 4, 4).double().logit()
    assert torch.autograd.gradcheck(graphs.relaxed_edges, (u, reference, s, noise, 0.7))
    assert torch.autograd.gradcheck(graphs.relaxed_edges, (reference, None, s, noise, 0.7))
    assert torch.autograd.gradgradcheck(graphs.relaxed_edges, (u, reference, s, noise, 0.7))
    u = torch.tensor([[0.0], [1e15]], requires_grad=True)
    noise = torch.tensor([0.0, 1 - 1e-7]).logit(1e-30).repeat(2, 1)
    edges = graphs.relaxed_edges(u, torch.zeros(2, 1), ONE, noise, 0.05)
    assert torch.autograd.grad(edges.sum(), u)[0].isfinite().all()
    assert edges[1].tolist() == [0, 0]


@pytest.mark.parametrize("scale", [1.0, 1e-2, 1e-4])
def test_pairwise_densities_keep_their_digits_at_small_scales(scale, monkeypatch):
    monkeypatch.setattr(graphs, "_BLOCK_ENTRIES", 7 * 60 * 8)
    loc = 3 * torch.randn(2, 8).repeat(15, 1) + scale * torch.randn(30, 8)  # two tight clusters
    inputs = loc + scale * torch.randn(2, 30, 8), loc, (scale * (1 + torch.rand(30, 8))).log()

    def score(log_prob, dtype):
        parts = [part.to(dtype, copy=True).requires_grad_() for part in inputs]
        each = log_prob(*parts)
        return each, torch.autograd.grad(each.logsumexp(-1).sum(), parts)

    def known(z, loc, log_scale):
        return dist.Normal(loc, log_scale.exp()).log_prob(z[..., None, :]).sum(-1)

    ours, slopes = score(graphs.pairwise_normal_log_prob, torch.float32)
    truth, true_slopes = score(known, torch.float64)
    torch.testing.assert_close(ours, truth.float(), rtol=1e-5, atol=1e-4)
    for found, expected, error in zip(slopes, true_slopes, (1e-2, 1e-2, 1e-4), strict=True):
        assert (found - expected).norm() < error * expected.norm()


def test_pairwise_densities_have_the_right_derivatives(monkeypatch):
    monkeypatch.setattr(graphs, "_BLOCK_ENTRIES", 24)
    inputs = [torch.randn(size).double().requires_grad_() for size in [(2, 3, 2), (5, 2), (5, 2)]]
    assert torch.autograd.gradcheck(graphs.pairwise_normal_log_prob, inputs)
    assert torch.autograd.gradgradcheck(graphs.pairwise_normal_log_prob, inputs)


def test_a_mixture_scored_in_blocks_has_the_same_density_and_gradient(monkeypatch):
    inputs = [
        part.requires_grad_() for part in (torch.rand(7, 3), torch.randn(3, 4), torch.randn(7, 2))
    ]

    def score():
        log_prob = ParentsMixture(*inputs[:2]).log_prob(inputs[2])
        return log_prob, *torch.autograd.grad(log_prob.square().sum(), inputs)

    whole = score()
    monkeypatch.setattr("pyroflow.processes.distributions.MIXTURE_ENTRIES", 6)
    torch.testing.assert_close(score(), whole)


def test_relaxed_edges_are_independent_along_a_row_and_down_a_column():
    edges = Edges(torch.zeros(3, 1), torch.ones(3, 1), ONE, 0.5).sample((20_000,)).round()
    for line in edges[:, 1], edges[:, :, 1]:
        assert_mean(line.prod(1), (-1.5 * ONE).exp())


def test_relaxed_edges_are_concrete_draws():
    edges = Edges(torch.zeros(1, 1), torch.ones(1, 1), ONE, 0.5).sample((20_000,)).flatten()
    truth = torch.distributions.RelaxedBernoulli(0.5, (-0.5 * ONE).exp()).sample((20_000,))
    assert stats.ks_2samp(edges, truth).pvalue > 0.001


def test_a_faint_relaxed_edge_leaves_z_as_it_is_without_parents():
    z = parents_average(torch.tensor([[1e-4, 0.0]]), torch.ones(2, 4))
    assert z.mean.abs().max() < 1e-3
