"""The calibrated prior of the FP-VAE."""

import math

import pytest
import torch
from examples import assert_mean
from torch.distributions import MultivariateNormal

from pyroflow.processes.distributions import KernelMixture
from pyroflow.processes.kernels import DEFAULT_WIDTHS, Codes, Kernels, fit_widths, gumbel_noise

WIDTHS = torch.tensor(DEFAULT_WIDTHS)


def codes_of(loc, variance=0.05):
    return Codes(loc, torch.full_like(loc, variance), torch.ones_like(loc))


def curved(count):
    first = torch.randn(count)
    return codes_of(torch.stack([first, first.square() / 2 + 0.2 * torch.randn(count)], 1))


def test_the_density_integrates_to_one_and_has_the_moments_of_the_samples():
    mixture = KernelMixture(Kernels.around(curved(30), WIDTHS))
    axis = torch.linspace(-7, 8, 151)
    grid = torch.cartesian_prod(axis, axis)
    mass = mixture.log_prob(grid).exp() * 0.1**2
    assert mass.sum() == pytest.approx(1, abs=1e-3)
    draws = mixture.sample((20_000,))
    assert_mean(draws, mass @ grid)
    assert_mean(draws.prod(1) * draws[:, 0], mass @ (grid.prod(1) * grid[:, 0]))


def test_given_the_first_dimension_the_second_is_normalised_and_sampled_accordingly():
    given = torch.tensor([[-1.5], [0.0]])
    conditional = KernelMixture(Kernels.around(curved(30), WIDTHS), given)
    axis = torch.linspace(-7, 8, 301)
    mass = conditional.log_prob(axis[:, None, None]).exp() * 0.05
    assert torch.allclose(mass.sum(0), torch.ones(2), atol=1e-3)
    assert (axis @ mass).diff() < -0.3
    assert_mean(conditional.sample((20_000,))[..., 0], axis @ mass)


@pytest.mark.parametrize("points", [1, 9])
def test_one_reference_gives_a_normal_however_many_points_are_scored(points):
    kernels = Kernels.around(codes_of(torch.ones(1, 3), 0.5), WIDTHS)
    expected = MultivariateNormal(torch.ones(3), (0.5 + math.exp(-3)) * torch.eye(3))
    x = torch.randn(points, 3)
    assert torch.allclose(KernelMixture(kernels).log_prob(x), expected.log_prob(x), atol=2e-3)


@pytest.mark.parametrize("count", [6, 300])
def test_a_shortlist_estimates_the_density_without_bias_and_can_leave_one_out(count):
    kernels, rows = Kernels.around(curved(200), WIDTHS), curved(2)
    points, own = rows.loc[:, None] + 0.3, torch.tensor([-1, 7])
    each = kernels.all_log_terms(points[:, 0]).exp()
    exact = torch.stack([each[0].mean(), (each[1].sum() - each[1, 7]) / 199])
    estimates = []
    for _ in range(300 if count < 200 else 2):
        noise = gumbel_noise(200, None, WIDTHS)
        listed = kernels.shortlist(rows.loc, rows.variance, noise, count, own)
        estimates.append(kernels.log_prob(points, listed)[:, 0].exp())
    assert_mean(torch.stack(estimates) / exact, 1.0)


def test_fitted_widths_reach_a_gaussian_and_beat_it_on_a_curve():
    def gain(make):
        kernels, held, test = Kernels.around(make(600), WIDTHS), make(200), make(1000)
        generator = torch.Generator().manual_seed(0)
        mixture = KernelMixture(kernels.with_widths(fit_widths([(kernels, held)], generator)))
        points = test.points(1, generator)[:, 0]
        best = MultivariateNormal(points.mean(0), points.T.cov())
        return (mixture.log_prob(points) - best.log_prob(points)).mean()

    assert gain(lambda count: codes_of(30 * torch.randn(count, 8))) > -0.15
    assert gain(curved) > 0.3
