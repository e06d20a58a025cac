"""Paths, couplings, sources, times, supports and networks, alone and combined."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import GaussianField, assert_mean, no_guide, perturbed, train
from pyro.distributions import constraints
from pyro.infer import Importance, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

import pyroflow as pf

LOC, SCALE = torch.tensor([1.0, -2.0]), torch.tensor([0.3, 2.0])


class Quadratic(pf.Path):
    def weights(self, t):
        return t**2, 1 - t**2


PATHS = [pf.LinearPath(), pf.LinearPath(0.01), pf.TrigonometricPath(), Quadratic()]


def gaussian(**options):
    return pf.Flow(2, field=GaussianField(LOC, SCALE), **options)()


def objective(flow, x):
    with torch.no_grad():
        return Trace_ELBO().loss(pf.matching(flow.model), no_guide, x) / len(x)


@pytest.mark.parametrize(
    ("path", "expected"),  # the mean square of a'(t) x + b'(t) noise, for x = 2
    list(zip(PATHS[1:], [4 + 0.99**2, torch.pi**2 / 8 * 5, 4 / 3 * 5], strict=True)),
)
def test_a_still_field_has_the_cfm_loss_of_its_path(path, expected):
    loss = objective(pf.Flow(1, path=path, hidden=2), torch.full((50_000, 1), 2.0))
    assert loss == pytest.approx(expected, rel=0.02)


@pytest.mark.parametrize(
    "options",
    [
        {"path": PATHS[1]},
        {"path": PATHS[2], "times": 2},
        {"path": PATHS[3], "coupling": pf.OptimalTransport(64)},
        {"source": dist.StudentT(5.0, 100.0, 10.0), "time_distribution": dist.Beta(1.0, 0.7)},
        {"time_distribution": dist.Beta(2.0, 1.0)},
    ],
    ids=lambda options: "+".join(options),
)
def test_each_choice_learns_a_skewed_density(options):
    truth, flow = (
        dist.Gumbel(torch.tensor([5.0]), 3.0).to_event(1),
        pf.Flow(1, hidden=32, **options),
    )
    pf.fit(flow, truth.sample((4096,)), epochs=40, batch_size=256, progress=False)
    x = truth.sample((4000,))
    assert -0.01 < (truth.log_prob(x) - flow().log_prob(x)).mean() < 0.035  # best Gaussian: 0.09


def test_all_choices_combine_or_refuse_with_a_reason():
    sources, couplings = ("default", "data"), (None, pf.OptimalTransport())
    spaces = pf.Euclidean(), pf.Euclidean(2, 2), pf.Sphere(), pf.RigidFrames(2)
    for space, path, source, coupling, context in itertools.product(
        spaces, PATHS, sources, couplings, (0, 1)
    ):
        x = space.noise((6,)).view(6, *space.shape)
        options = {"path": path, "source": x.flip(0) if source == "data" else None, "hidden": 4}
        if path in PATHS[1:3] and not isinstance(space, pf.Euclidean):
            with pytest.raises(ValueError, match="cannot be added"):
                pf.Flow(space, context, coupling=coupling, **options)
            continue
        flow = pf.Flow(
            space, context, coupling=coupling, solver=pf.Solver("midpoint", 2), **options
        )
        c = torch.randn(6, 1) if context else None
        train(flow.model, no_guide, x, c, steps=1)
        assert flow.field.last.weight.any()
        assert flow(c).support.check(flow(c).expand([6]).sample()).all()


@pytest.mark.parametrize("options", [{"times": 3}, {"time_distribution": dist.Beta(1.0, 0.5)}])
def test_any_way_of_drawing_times_estimates_the_same_bound(options):
    flow, x = pf.Flow(2, field=GaussianField(LOC, SCALE), **options), LOC + 0.5
    expected = -dist.Normal(LOC, SCALE).log_prob(x).sum().item()
    assert_mean(torch.tensor([objective(flow, x.expand(5000, 2)) for _ in range(20)]), expected)


def test_optimal_transport_permutes_the_noise_to_the_least_cost():
    noise, data = torch.randn(5, 2), torch.randn(5, 2)
    least = min((noise[list(p)] - data).square().sum() for p in itertools.permutations(range(5)))
    assert (noise[pf.OptimalTransport()(noise, data)] - data).square().sum() == least
    order = pf.OptimalTransport(8)(torch.randn(50, 2), torch.randn(50, 2))
    assert order.sort().values.tolist() == list(range(50))


def test_a_coupling_repeats_under_a_seed_lowers_the_loss_and_yields_to_a_context():
    flow, x, losses = pf.Flow(2, coupling=pf.OptimalTransport()), torch.randn(256, 2), []
    for _ in range(2):
        torch.manual_seed(1)
        losses.append(objective(flow, x))
    assert losses[0] == losses[1] < 0.3  # independent pairs: 4
    assert pf.Flow(2, 1, coupling=pf.OptimalTransport()).coupling is None


def test_a_source_distribution_is_the_new_flows_density_even_outside_its_support():
    d = pf.Flow(2, source=dist.Uniform(10.0, 14.0), hidden=2)().at(0.0)
    log_prob = d.log_prob(torch.tensor([[11.0, 13.0], [11.0, 20.0]]))
    assert log_prob.exp().tolist() == pytest.approx([1 / 16, 0])
    assert_mean(d.sample((2000,)), 12.0)


def test_transport_between_two_samples_is_the_increasing_map_and_has_no_density():
    source, target = 100 + 10 * torch.randn(4000, 1), torch.rand(4000, 1)
    flow = pf.Flow(1, source=source, coupling=pf.OptimalTransport(64), hidden=32)
    pf.fit(flow, target, validation=target[:100], epochs=25, progress=False)
    moved = flow().decode(torch.tensor([[90.0], [100.0], [110.0]]))
    assert moved[:, 0].tolist() == pytest.approx([0.159, 0.5, 0.841], abs=0.03)
    with pytest.raises(NotImplementedError, match="its source is a data set"):
        flow().log_prob(target)


@pytest.mark.parametrize("t", [0.0, 0.3, 0.9, 1.0])
@pytest.mark.parametrize("by", ["field", "units"])
def test_samples_and_densities_at_any_time_are_the_paths(t, by):
    d = gaussian()
    if by == "units":
        d = pf.Flow(2, hidden=2)()
        d.flow.units.observe(torch.stack([LOC - SCALE, LOC + SCALE]))
    truth = dist.Normal(t * LOC, ((t * SCALE) ** 2 + (1 - t) ** 2).sqrt()).to_event(1)
    x, log_prob = d.at(t).rsample_and_log_prob((3000,))
    assert_mean(x.detach(), truth.mean)
    assert torch.allclose(log_prob, truth.log_prob(x), atol=0.01)
    assert torch.allclose(d.at(t).log_prob(x), truth.log_prob(x), atol=0.01)


def test_encode_decode_and_trajectories_follow_the_gaussians_map():
    d, noise = gaussian(), torch.randn(5, 2)
    assert torch.allclose(d.decode(noise), LOC + SCALE * noise, atol=3e-3)
    assert torch.allclose(d.encode(LOC + SCALE * noise), noise, atol=3e-3)
    start, middle, end = d.trajectory(torch.linspace(0, 1, 3), (5,))
    assert torch.allclose(middle, (LOC + (SCALE**2 + 1).sqrt() * start) / 2, atol=3e-3)
    assert torch.allclose(end, LOC + SCALE * start, atol=3e-3)


@pytest.mark.parametrize("t", [0.0, 0.7, 1.0])
def test_variations_keep_the_distribution_and_as_much_of_the_point_as_the_path_does(t):
    noise = torch.randn(5000, 2)
    varied = (gaussian().variations(LOC + SCALE * noise, t) - LOC) / SCALE
    assert_mean(varied**2, 1.0)
    assert_mean(varied * noise, t * SCALE / ((t * SCALE) ** 2 + (1 - t) ** 2).sqrt())
    assert gaussian().variations(LOC, t, (4,)).shape == (4, 2)


def test_supports_through_pyros_transforms():
    x = dist.LogNormal(LOC, SCALE).sample((5,))
    assert not gaussian(support=constraints.interval(2, 3)).support.check(torch.full((2,), 4.0))
    assert torch.allclose(
        gaussian(support=constraints.positive).log_prob(x),
        dist.LogNormal(LOC, SCALE).log_prob(x).sum(-1),
        atol=0.01,
    )
    flow, shares = (
        pf.Flow(3, support=constraints.simplex, hidden=16),
        dist.Dirichlet(torch.tensor([8.0, 4, 2])),
    )
    pf.fit(flow, shares.sample((2048,)), epochs=10, progress=False)
    assert torch.allclose(flow().sample((2000,)).mean(0), shares.mean, atol=0.02)


def test_an_encoder_sees_each_context_once_per_solve_and_keeps_integers():
    encoder, seen = torch.nn.Embedding(3, 4), []
    flow = pf.Flow(1, context=(), encoder=encoder, hidden=16)
    label = torch.arange(600) % 3
    train(flow.model, no_guide, (5 * label + torch.randn(600))[:, None], label, steps=200)
    encoder.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0].tolist()))
    x = flow(torch.arange(3)).sample((500,))
    assert seen == [[0, 1, 2]]
    assert x.mean(0)[:, 0].tolist() == pytest.approx([0, 5, 10], abs=0.5)


def test_a_convolutional_flow_has_an_exact_density_on_small_images_of_odd_size():
    flow = pf.Flow((2, 3, 2), 3, field=pf.nn.ConvField((2, 3, 2), 3, hidden=2))
    d = perturbed(flow, 0.1).double()(torch.randn(3).double())
    noise = torch.randn(2, 3, 2).double()
    jacobian = torch.autograd.functional.jacobian(d.decode, noise, vectorize=True).view(12, 12)
    expected = dist.Normal(0, 1).log_prob(noise).sum() - jacobian.logdet()
    assert d.log_prob(d.decode(noise)).item() == pytest.approx(expected.item(), abs=1e-4)


def test_past_the_limit_an_exact_density_names_the_stochastic_trace():
    shape, x = (1, 28, 28), torch.rand(4, 1, 28, 28)
    flow = pf.Flow(shape, field=pf.nn.ConvField(shape, hidden=2))
    train(flow.model, no_guide, x, steps=1)
    assert flow.units.loc.item() == pytest.approx(x.mean().item())
    with pytest.raises(NotImplementedError, match=r'784 dimensions.*trace="stochastic"'):
        flow().log_prob(x)
    flow.trace = "stochastic"
    assert flow().log_prob(x).isfinite().all()
    assert pf.Flow(784)().log_prob(x.flatten(1)).isfinite().all()  # the closed form has no limit


@pytest.mark.parametrize("space", [pf.Euclidean(3), pf.Sphere()], ids=repr)
def test_the_stochastic_trace_is_unbiased_and_refuses_importance_weights(space):
    flow = perturbed(pf.Flow(space, hidden=8), 0.3)
    x = flow().sample()
    exact, flow.trace = flow().log_prob(x).detach(), "stochastic"
    with torch.inference_mode():
        draws = flow().log_prob(x.expand(4000, 3))
    assert draws.std() > 0.01
    assert_mean(draws, exact)
    with pytest.raises(RuntimeError, match='trace="exact"'):
        Importance(lambda: pyro.sample("x", flow(), obs=x), num_samples=2).run()


def test_a_flow_without_a_bound_fits_data_only():
    flow, x = pf.Flow(1, 1, path=pf.TrigonometricPath(), hidden=4), torch.ones(1)
    network = torch.nn.Linear(1, 1)

    def latent():
        return pyro.sample("z", dist.Normal(torch.zeros(1), 1).to_event(1))

    def discrete():
        return pyro.sample("z", dist.Bernoulli(torch.ones(1) / 2).to_event(1))

    for model, guide, message in (
        (lambda: pyro.sample("z", flow(x)), latent, "'z' is latent"),
        (lambda: pyro.sample("x", flow(latent()), obs=x), latent, r"latents \['z'\]"),
        (lambda: pyro.sample("x", flow(x), obs=latent()), latent, r"latents \['z'\]"),
        (lambda: pyro.sample("x", flow(discrete()), obs=x), discrete, r"latents \['z'\]"),
    ):
        with pytest.raises(RuntimeError, match=message):
            train(model, guide)
        assert len(Predictive(pf.matching(model), num_samples=2)()["z"]) == 2
    train(lambda: (latent(), pyro.sample("x", flow(x), obs=x)), AutoNormal(latent))
    train(lambda: pyro.sample("x", flow(network(x)), obs=x), no_guide)
    assert network.weight.grad.any()


def test_a_flow_guide_finds_a_correlated_posterior_with_one_solve_a_step(monkeypatch):
    flow, solves = pf.Flow(2, hidden=16), []
    integrate = pf.Solver.integrate
    monkeypatch.setattr(pf.Solver, "integrate", lambda *a: solves.append(1) or integrate(*a))

    def model():
        z = pyro.sample("z", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("x", dist.Normal(z.sum(-1), 1), obs=torch.tensor(3.0))

    elbo = Trace_ELBO(num_particles=256, vectorize_particles=True, max_plate_nesting=0)
    for rate in (0.005, 0.001):
        train(model, lambda: pyro.sample("z", flow()), steps=50, lr=rate, elbo=elbo)
    assert len(solves) == 100
    z = flow().sample((20_000,))
    assert torch.allclose(z.mean(0), torch.ones(2), atol=0.07)
    assert torch.allclose(z.T.cov(), torch.eye(2) - 1 / 3, atol=0.07)


def test_importance_sampling_with_flows_as_prior_likelihood_and_guide_gives_the_evidence():
    prior, proposal = (pf.Flow(2, field=GaussianField(LOC, SCALE * k)) for k in (1, 0.9))
    likelihood = pf.Flow(2, 2, field=GaussianField(torch.zeros(2), SCALE))

    def model():
        pyro.sample("x", likelihood(pyro.sample("z", prior())), obs=LOC)

    log_weights, *_ = pyro.infer.importance.vectorized_importance_weights(
        model, lambda: pyro.sample("z", proposal()), num_samples=2000, max_plate_nesting=0
    )
    assert_mean(
        log_weights.detach().exp(), dist.Normal(0, SCALE * 2**0.5).log_prob(0 * LOC).sum().exp()
    )


def test_an_autoguide_handles_a_positive_flow_prior():
    flow = pf.Flow(2, field=GaussianField(LOC, SCALE), support=constraints.positive)

    def model():
        with pyro.plate("copies", 200):
            pyro.sample("z", flow())

    guide = AutoNormal(model, init_scale=1.0)
    for rate in (0.1, 0.02):
        train(model, guide, steps=200, lr=rate)
    assert torch.allclose(guide.locs.z.mean(0), LOC, atol=0.08)
    assert torch.allclose(guide.scales.z.mean(0), SCALE, rtol=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.LinearPath(1.0), "noise_floor is 1.0"),
        (
            lambda: pf.Flow(
                2, path=type("Backward", (pf.Path,), {"weights": lambda _, t: (1 - t, t)})()
            ),
            "path has weights",
        ),
        (lambda: pf.Flow(2, times=0), "times is 0"),
        (lambda: pf.Flow(2, time_distribution=dist.Uniform(0, 0.5)), "covers exactly"),
        (lambda: pf.Flow(2, time_distribution=dist.Normal(0.5, 0.1)), "covers exactly"),
        (lambda: pf.Flow(2, source=dist.Normal(torch.zeros(3), 1)), r"points of shape \(2,\)"),
        (lambda: pf.Flow(2, source=dist.Poisson(1.0)), "continuous distribution"),
        (lambda: pf.Flow(2, source=torch.zeros(5, 3)), r"source is \(5, 3\)"),
        (lambda: pf.Flow(pf.Sphere(), source=dist.Normal(0, 1)), "source has .* points off"),
        (lambda: pf.Flow(pf.Sphere(), support=constraints.positive), "is curved"),
        (lambda: pf.Flow(2, support=constraints.boolean), "cannot map"),
        (lambda: pf.Flow(2, trace="fast"), "trace is 'fast'"),
        (lambda: pf.Flow(2, encoder=torch.nn.Identity()), "context is 0"),
        (lambda: gaussian().at(1.5), "t is 1.5"),
        (lambda: gaussian(coupling=pf.OptimalTransport()).variations(LOC, 0.5), "coupling=None"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("support", [constraints.unit_interval, constraints.nonnegative])
def test_data_on_the_boundary_of_the_support_are_refused(support):
    with pytest.raises(ValueError, match="boundary"):
        train(pf.Flow(1, support=support).model, no_guide, torch.tensor([[0.0], [0.5]]))
