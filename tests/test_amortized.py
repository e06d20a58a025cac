import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import assert_mean
from pyro.infer import Predictive, Trace_ELBO

import pyroflow as pf
from pyroflow.inference.importance import pareto_k


def amortize(model, *args, steps=300, num_simulations=3000, parallel=True, **options):
    options |= {"steps": steps, "num_simulations": num_simulations, "parallel": parallel}
    return pf.amortize(model, args, progress=False, **options)


def conjugate(counts, heads):
    """A positive, a simplex and a plated unit-interval latent, each with a known posterior."""
    rate = pyro.sample("rate", dist.Gamma(3.0, 1.0))
    shares = pyro.sample("shares", dist.Dirichlet(torch.full((3,), 2.0)))
    pyro.sample("counts", dist.Poisson(4 * rate[..., None] * shares).to_event(1), obs=counts)
    with pyro.plate("coins", 2, dim=-1):
        bias = pyro.sample("bias", dist.Beta(2.0, 2.0))
        pyro.sample("heads", dist.Binomial(10, bias), obs=heads)


DATA = torch.tensor([8.0, 3.0, 1.0]), torch.tensor([9.0, 4.0])
POSTERIOR = {
    "rate": dist.Gamma(3.0 + 12, 1.0 + 4),
    "shares": dist.Dirichlet(2 + DATA[0]),
    "bias": dist.Beta(2 + DATA[1], 12 - DATA[1]),
}


def log_evidence():
    values = {name: d.mean for name, d in POSTERIOR.items()}
    joint = pyro.poutine.trace(pyro.condition(conjugate, values)).get_trace(*DATA).log_prob_sum()
    return (joint - sum(d.log_prob(d.mean).sum() for d in POSTERIOR.values())).item()


@pytest.fixture(scope="module")
def guide():
    torch.manual_seed(0)
    return amortize(conjugate, torch.ones(3), torch.ones(2), steps=600, num_simulations=8000)


def test_draws_for_a_new_observation_are_near_the_analytic_posterior(guide):
    draws = guide.sample(*DATA, num_samples=2000)
    for name, truth in POSTERIOR.items():
        assert ((draws[name].mean(0) - truth.mean).abs() < 0.25 * truth.stddev).all()
        assert torch.allclose(draws[name].std(0), truth.stddev, rtol=0.2)


@pytest.mark.parametrize("parallel", [True, False])
def test_importance_weights_give_the_analytic_posterior_and_evidence(guide, parallel, monkeypatch):
    monkeypatch.setattr(guide.simulator, "parallel", parallel)
    weighted = guide.importance_sample(*DATA, num_samples=4000 if parallel else 600)
    assert weighted.pareto_k < 0.7
    assert weighted.effective_size > 0.5 * len(weighted.log_weights)
    assert weighted.log_evidence == pytest.approx(log_evidence(), abs=0.06)
    weights = (weighted.log_weights - log_evidence()).exp()
    for name, truth in POSTERIOR.items():
        errors = (weighted.samples[name] - truth.mean).view(len(weights), -1)
        assert_mean(weights[:, None] * errors, 0.0)
    assert weighted.resample(7)["bias"].shape == (7, 2)


def test_it_is_a_guide_for_stock_pyro(guide):
    elbo = Trace_ELBO(num_particles=1000, vectorize_particles=True)
    assert 0 < elbo.loss(conjugate, guide, *DATA) + log_evidence() < 0.3
    assert abs(Trace_ELBO(num_particles=5).loss(conjugate, guide, *DATA) + log_evidence()) < 1.5
    for parallel, count in ((True, 500), (False, 2)):
        draws = Predictive(conjugate, guide=guide, num_samples=count, parallel=parallel)(*DATA)
        assert (draws["bias"].shape, draws["shares"].shape) == ((count, 2), (count, 1, 3))
        assert (draws["bias"].mean(0) - POSTERIOR["bias"].mean).abs().max() < 0.7 / count**0.5


def test_an_observation_far_from_the_simulations_is_flagged(guide):
    with pytest.warns(RuntimeWarning, match="Pareto k"):
        guide.importance_sample(torch.tensor([9000.0, 0.0, 5000.0]), DATA[1], num_samples=500)


def test_identically_distributed_items_are_a_set_and_items_with_covariates_are_not():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0, 10))
        with pyro.plate("data", 5):
            pyro.sample("y", dist.Normal(slope * x, 0.1), obs=y)

    y, x = torch.tensor([1.0, 1.2, 0.9, 1.1, 1.0]), torch.linspace(-1, 2, 5)
    for covariate, items in ((torch.ones(5), 5), (x, 0)):
        guide = amortize(model, covariate, y, steps=20)
        assert guide.simulator.items == items
        precision = 0.01 + 100 * covariate.square().sum()
        slope = guide.sample(covariate, covariate * y, num_samples=2000)["slope"]
        score = (slope - 100 * (covariate**2 * y).sum() / precision) * precision.sqrt()
        assert abs(score.mean()) < 0.2
        assert score.std().item() == pytest.approx(1, abs=0.1)
        draws = Predictive(model, guide=guide, num_samples=5, parallel=True)(covariate, y)
        assert draws["slope"].shape == (5, 1)
    with pytest.raises(ValueError, match="change the model itself"):
        guide.sample(2 * x, y)


def test_a_bound_that_depends_on_another_latent_holds():
    def model(y):
        top = pyro.sample("top", dist.Gamma(5.0, 5.0))
        inner = pyro.sample("inner", dist.Uniform(0, top))
        pyro.sample("y", dist.Normal(inner, 0.3), obs=y)

    y = torch.tensor(0.8)
    weighted = amortize(model, y, num_simulations=500, parallel=False, steps=20).importance_sample(
        y, num_samples=1000
    )
    assert (weighted.samples["inner"] < weighted.samples["top"]).all()
    prior = Predictive(model, num_samples=200_000, parallel=True)(y)["inner"]
    evidence = dist.Normal(prior, 0.3).log_prob(y).exp().mean().log().item()
    assert weighted.log_evidence == pytest.approx(evidence, abs=0.07)


def test_a_simulator_without_a_likelihood_with_failed_runs_and_a_discrete_nuisance():
    def simulator():
        theta, sign = (
            pyro.sample("theta", dist.Normal(0, 1)),
            pyro.sample("sign", dist.Bernoulli(0.5)),
        )
        x = theta + 0.5 * torch.randn_like(theta)
        pyro.deterministic("x", x.where(sign > 0, torch.nan), event_dim=0)

    with pytest.raises(ValueError, match="'sign' is discrete"):
        amortize(simulator, observed=["x"])
    guide = amortize(simulator, observed=["x"], latents=["theta"], steps=20)
    theta = guide.sample(observation={"x": 1.0}, num_samples=2000)["theta"]
    assert [theta.mean().item(), theta.var().item()] == pytest.approx([0.8, 0.2], abs=0.05)
    with pytest.raises(ValueError, match="no likelihood"):
        guide.importance_sample(observation={"x": 1.0})
    with pytest.raises(ValueError, match="does not observe 'x'"):
        guide.sample()


@pytest.mark.parametrize("k", [0.2, 0.5, 0.9])
def test_pareto_k_of_weights_whose_tail_is_known(k):
    assert pareto_k(-k * torch.rand(200_000).log()) == pytest.approx(k, abs=0.1)
    assert pareto_k(torch.zeros(100)) == -math.inf


def test_models_that_cannot_be_simulated_are_refused(guide):
    def with_factor(y):
        pyro.factor(
            "extra", -pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y)
        )

    for call, message in (
        (lambda: amortize(with_factor, torch.ones(())), "'extra' is a factor"),
        (lambda: amortize(pyro.poutine.scale(conjugate, 2.0), *DATA), "scaled"),
        (lambda: amortize(conjugate, None, None), r"observed is \[\]"),
        (lambda: amortize(conjugate, *DATA, latents=["typo"]), r"latents is \['typo'\]"),
        (lambda: amortize(conjugate, *DATA, num_simulations=3), "num_simulations is 3"),
        (lambda: guide.sample(DATA[0] * torch.nan, DATA[1]), "must be finite"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_scalar_deterministic_output_and_runs_that_pyro_would_reject():
    def simulator():
        theta = pyro.sample("theta", dist.Normal(2, 1))
        pyro.deterministic("x", pyro.sample("noisy", dist.Normal(theta.sqrt() ** 2, 0.1)))

    guide = amortize(simulator, observed=["x"], latents=["theta"], steps=10)
    theta = guide.sample(observation={"x": 3.0})["theta"]
    assert [theta.mean().item(), theta.std().item()] == pytest.approx([2.99, 0.1], abs=0.02)


def test_changed_covariates_are_noticed_behind_discrete_data():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0, 2))
        with pyro.plate("data", 10):
            pyro.sample("y", dist.Bernoulli(logits=slope * x), obs=y)

    x, y = torch.linspace(-2, 2, 10), torch.ones(10)
    with pytest.raises(ValueError, match="change the model itself"):
        amortize(model, x, y, steps=1, num_simulations=100).sample(1.1 * x, y)


def test_items_that_are_alike_in_most_runs_only_keep_their_order():
    def model(y):
        slope, on = pyro.sample("slope", dist.Normal(0, 1)), pyro.sample("on", dist.Bernoulli(0.05))
        with pyro.plate("data", 4):
            pyro.sample("y", dist.Normal(on * slope * torch.arange(4), 1), obs=y)

    guide = amortize(model, torch.ones(4), latents=["slope"], steps=1, num_simulations=100)
    assert guide.simulator.items == 0


def test_models_whose_simulations_would_mislead_are_refused():
    def bounded(y):
        inner = pyro.sample("inner", dist.Uniform(0, pyro.sample("top", dist.Uniform(1, 10))))
        pyro.sample("y", dist.Normal(inner, 1), obs=y)

    def sums_over_draws(y):
        theta = pyro.sample("theta", dist.Normal(torch.zeros(2), 1).to_event(1))
        pyro.sample("y", dist.Normal(theta.sum(), 1), obs=y)

    for call, message in (
        (lambda: amortize(bounded, torch.ones(()), latents=["inner"]), "support of 'inner'"),
        (lambda: amortize(sums_over_draws, torch.ones(())), "does not broadcast"),
        (lambda: amortize(bounded, torch.ones(10)), r"pyro\.plate"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
