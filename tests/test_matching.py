import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import GaussianField, assert_mean, no_guide, perturbed, train
from pyro import poutine
from pyro.infer import (
    MCMC,
    NUTS,
    Importance,
    RenyiELBO,
    Trace_ELBO,
    TraceEnum_ELBO,
    TraceMeanField_ELBO,
)
from pyro.infer.autoguide import AutoNormal

import pyroflow as pf
from pyroflow.flows import bound

LOC, SCALE = torch.tensor([1.0, -0.5]), torch.tensor([0.5, 1.5])


def matched_log_prob(distribution, value):
    model = pf.matching(lambda: pyro.sample("x", distribution, obs=value))
    return poutine.trace(model).get_trace().nodes["x"]["fn"].log_prob(value)


def test_the_bound_is_tight_at_every_point_for_a_gaussians_own_field():
    x = torch.tensor([[1.0, 0.0], [0.0, 2.0], [2.0, -3.0]])
    flow = pf.Flow(2, field=GaussianField(LOC, SCALE))
    draws = matched_log_prob(flow(), x.expand(100_000, 3, 2))
    assert_mean(draws, dist.Normal(LOC, SCALE).log_prob(x).sum(-1))


def test_the_bound_falls_below_the_entropy_for_any_other_field():
    truth = dist.Normal(LOC, SCALE).to_event(1)
    x = truth.sample((50_000,))
    for flow in (perturbed(pf.Flow(2, hidden=16)), pf.Flow(2, field=GaussianField(LOC, 2 * SCALE))):
        with torch.no_grad():
            gap = truth.log_prob(x) - matched_log_prob(flow(), x)
        assert gap.mean() > 5 * gap.std() / len(gap) ** 0.5


def test_gradients_to_value_and_context_are_the_true_scores():
    x = torch.tensor([0.2, 0.7]).repeat(100_000, 1).requires_grad_()
    context = torch.zeros_like(x, requires_grad=True)
    matched_log_prob(pf.Flow(2, 2, field=GaussianField(LOC, SCALE))(context), x).sum().backward()
    score = (LOC - x[0].detach()) / SCALE**2
    assert_mean(x.grad, score)
    assert_mean(context.grad, -score)


def test_the_weights_get_the_gradient_of_the_plain_cfm_loss():
    flow, x = perturbed(pf.Flow(2, hidden=4)), torch.tensor([1.0, 2.0]).expand(200_000, 2)
    flow.units.settle()
    weights = list(flow.parameters())
    ours = torch.autograd.grad(-matched_log_prob(flow(), x).mean(), weights)
    t, noise = torch.rand(len(x), 1), torch.randn(x.shape)
    x_t = t * x + (1 - t) * noise
    velocity = bound.velocity(bound.gain(t) * flow.field(x_t, t, None), x_t, t)
    loss = (velocity - (x - noise)).square().sum(-1).mean()
    plain = torch.autograd.grad(loss, weights)
    ours, plain = (torch.cat([part.flatten() for part in grads]) for grads in (ours, plain))
    assert (ours - plain).norm() < 0.02 * plain.norm()


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO])
def test_a_flow_prior_and_decoder_give_the_conjugate_posterior_with_no_solve(elbo, monkeypatch):
    prior = pf.Flow(2, field=GaussianField(LOC, SCALE))
    decoder = pf.Flow(2, 2, field=GaussianField(torch.zeros(2), SCALE))

    def model():
        with pyro.plate("copies", 300):
            z = pyro.sample("z", prior())
            pyro.sample("x", decoder(z), obs=torch.ones(2))

    guide = AutoNormal(model, init_scale=0.5)
    guide()
    monkeypatch.delattr(pf.Solver, "integrate")
    train(model, guide, steps=200, lr=0.03, elbo=elbo())
    train(model, guide, steps=100, lr=0.01, elbo=elbo())
    assert torch.allclose(guide.locs.z.mean(0), (LOC + 1) / 2, atol=0.03)
    assert torch.allclose(guide.scales.z.mean(0), SCALE / 2**0.5, rtol=0.06)


def test_scale_and_mask_apply_wherever_they_are_put():
    flow, x = perturbed(pf.Flow(2, hidden=8)), torch.randn(6, 2)
    keep = torch.arange(6) < 4

    def model(wrap=lambda d: d):
        with pyro.plate("data", 6):
            pyro.sample("x", wrap(flow()), obs=x)

    @torch.no_grad()
    def log_prob(model, *args):
        torch.manual_seed(0)
        trace = poutine.trace(model).get_trace(*args)
        trace.compute_log_prob()
        return trace.nodes["x"]["log_prob"]

    plain = log_prob(pf.matching(model))
    assert not torch.allclose(plain, log_prob(model), atol=1e-3)
    for handler, factor in (poutine.scale(scale=3.0), 3), (poutine.mask(mask=keep), keep):
        assert torch.allclose(log_prob(pf.matching(handler(model))), factor * plain)
        assert torch.allclose(log_prob(handler(pf.matching(model))), factor * plain)
    assert torch.allclose(log_prob(pf.matching(model), lambda d: d.mask(keep)), keep * plain)
    assert torch.equal(log_prob(pf.matching(pf.matching(model))), plain)


def test_a_transformed_and_reshaped_flow_is_matched(monkeypatch):
    monkeypatch.delattr(pf.Solver, "integrate")
    flow = pf.Flow(2, field=GaussianField(LOC, SCALE))
    positive = dist.TransformedDistribution(flow().expand([3]), dist.transforms.ExpTransform())
    x = torch.rand(3, 2) + 0.5
    draws = matched_log_prob(positive.to_event(1), x.expand(20_000, 3, 2))
    assert_mean(draws, dist.LogNormal(LOC, SCALE).log_prob(x).sum())


def test_masked_rows_do_not_set_the_units():
    flow, x = pf.Flow(1), torch.tensor([[1.0], [3.0], [-999.0]])
    train(poutine.mask(flow.model, x[:, 0] > 0), no_guide, x)
    assert torch.allclose(torch.cat([flow.units.loc, flow.units.scale]), torch.tensor([2.0, 1.0]))


def test_the_units_of_columns_and_context_do_not_change_the_fit():
    context = torch.randn(300, 1)
    x = torch.randn(300, 2) ** 2 + context

    def log_prob(scale, shift):
        torch.manual_seed(0)
        flow, data = pf.Flow(2, 1, hidden=16), ((x + shift) * scale, (context + shift) * scale[0])
        train(flow.model, flow.guide, *data, steps=30)
        return flow(data[1]).log_prob(data[0]) + scale.log().sum()

    plain = log_prob(torch.ones(2), 0.0)
    assert torch.allclose(log_prob(torch.tensor([1e-3, 1e3]), 10.0), plain, atol=0.02)
    assert torch.allclose(log_prob(torch.tensor([1e9, 1e-9]), 0.0), plain, atol=0.02)


def test_a_constant_column_stays_finite():
    flow, x = pf.Flow(2, hidden=16), torch.randn(200, 2)
    x[:, 1] = 7.0
    train(flow.model, flow.guide, x, steps=200)
    assert flow().log_prob(x).isfinite().all()
    assert (flow().sample((100,))[:, 1] - 7).abs().max() < 0.3


def test_vectorised_particles_give_the_same_loss():
    flow, x = pf.Flow(2, 2, field=GaussianField(LOC, SCALE)), torch.randn(2, 2)
    elbo = Trace_ELBO(num_particles=50_000, vectorize_particles=True, max_plate_nesting=1)
    exact = -dist.Normal(LOC + x.flip(0), SCALE).log_prob(x).sum().item()
    assert elbo.loss(pf.matching(flow.model), no_guide, x, x.flip(0)) == pytest.approx(exact, 0.02)


def test_objectives_that_exponentiate_the_estimate_are_refused():
    flow = pf.Flow(1, hidden=4)

    def model():
        pyro.sample("x", dist.Normal(pyro.sample("z", flow())[..., 0], 1), obs=torch.ones(()))

    matched, guide = pf.matching(model), AutoNormal(model)
    for run in (
        lambda: RenyiELBO().loss(matched, guide),
        lambda: Importance(matched, guide, num_samples=2).run(),
        lambda: MCMC(NUTS(matched), 1, disable_progbar=True).run(),
    ):
        with pytest.raises(RuntimeError, match=r"without pf\.matching"):
            run()
    with pytest.raises(RuntimeError, match="cannot score a guide"):
        Trace_ELBO().loss(model, pf.matching(lambda: pyro.sample("z", flow())))
    assert torch.tensor(RenyiELBO().loss(model, guide)).isfinite()


def test_summing_out_a_flows_context_is_refused_but_enumerating_it_in_the_guide_is_not():
    flow, parallel = pf.Flow(1, 1, hidden=4), {"enumerate": "parallel"}

    def guide():
        return pyro.sample("k", dist.Bernoulli(0.5), infer=parallel)

    def model():
        pyro.sample("x", flow(guide()[..., None]), obs=torch.zeros(1))

    elbo = TraceEnum_ELBO(max_plate_nesting=0)
    with pytest.raises(RuntimeError, match="'k', which is summed out"):
        elbo.loss(pf.matching(model), no_guide)
    assert elbo.loss(pf.matching(model), guide) == pytest.approx(0.9189, abs=1e-3)


def test_rows_that_share_their_times_keep_an_unbiased_bound():
    flow = pf.Flow(2, field=GaussianField(LOC, SCALE))
    flow.units.settle()
    x = LOC + SCALE * torch.randn(201, 2)
    with torch.no_grad():
        estimates = torch.stack([matched_log_prob(flow(), x) for _ in range(300)])
    errors = estimates - dist.Normal(LOC, SCALE).log_prob(x).sum(-1)
    assert_mean(errors.mean(1), 0)
    assert_mean(errors[:, -1], 0)
