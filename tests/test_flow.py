import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import GaussianField, assert_mean, perturbed
from pyro.infer import MCMC, NUTS, Predictive

import pyroflow as pf

LOC, SCALE = torch.tensor([1.0, -2.0]), torch.tensor([0.3, 2.0])


def gaussian_flow(context=0, **options):
    return pf.Flow(2, context, field=GaussianField(LOC, SCALE), **options)


def test_a_new_flow_is_the_standard_normal():
    x = 3 * torch.randn(10, 4)
    expected = dist.Normal(0, 1).log_prob(x).sum(-1)
    assert torch.allclose(pf.Flow(4, 2)(torch.randn(10, 2)).log_prob(x), expected, atol=1e-5)


def test_a_gaussian_field_gives_the_gaussians_density():
    context = torch.randn(50, 2)
    truth = dist.Normal(LOC + context, SCALE).to_event(1)
    x = truth.sample((3,))
    assert torch.allclose(gaussian_flow(2)(context).log_prob(x), truth.log_prob(x), atol=5e-3)
    precise = gaussian_flow(2).double()(context.double()).log_prob(x.double())
    assert torch.allclose(precise.float(), truth.log_prob(x), atol=2e-5)


def test_a_gaussian_field_gives_the_gaussians_samples():
    x = (gaussian_flow()().sample((5000,)) - LOC) / SCALE
    assert_mean(x, 0.0)
    assert_mean(x**2, 1.0)
    assert_mean(x[:, 0] * x[:, 1], 0.0)


def test_rsample_differentiates_through_the_context_and_sample_does_not():
    context = torch.randn(4, 2, requires_grad=True)
    d = gaussian_flow(2)(context)
    assert not d.sample().requires_grad
    assert torch.allclose(torch.autograd.grad(d.rsample().sum(), context)[0], torch.ones(()), 1e-2)


def test_a_trained_flow_integrates_to_one_and_finds_both_modes():
    truth = dist.MixtureSameFamily(
        dist.Categorical(torch.ones(2)),
        dist.Normal(torch.tensor([[-2.0, 0.0], [2.0, 1.0]]), 0.4).to_event(1),
    )
    flow = pf.Flow(2, hidden=64)
    pf.fit(flow, truth.sample((4096,)), epochs=50, batch_size=256, progress=False)
    axis, x = torch.linspace(-6, 6, 121), truth.sample((2000,))
    with torch.no_grad():
        mass = flow().log_prob(torch.cartesian_prod(axis, axis)).exp().sum() * 0.1**2
        assert mass == pytest.approx(1, abs=5e-3)
        assert (truth.log_prob(x) - flow().log_prob(x)).mean() < 0.06


@pytest.mark.parametrize("features", [1, 2, 7])
@pytest.mark.parametrize("context", [0, 3])
@pytest.mark.parametrize("options", [{}, {"depth": 4}, {"max_frequency": 10}])
def test_the_closed_form_trace_is_autograds(features, context, options):
    field = perturbed(pf.nn.DenseField(features, context, hidden=16, **options), 0.5).double()
    x, t = torch.randn(5, features).double(), torch.rand(1, 1).double().expand(5, 1)
    embedding = field.embed(torch.randn(5, context).double())
    jacobian = torch.autograd.functional.jacobian(lambda x: field(x, t, embedding), x)
    for method in (pf.nn.DenseField.with_trace, pf.nn.Field.with_trace):
        output, trace = method(field, x, t, embedding)
        assert torch.allclose(trace, torch.einsum("nini->n", jacobian))
        assert torch.allclose(output, field(x, t, embedding))


class OwnField(pf.nn.Field):
    def __init__(self):
        super().__init__()
        self.network = pf.nn.MLP(4, 2, (8,))

    def forward(self, x, t, embedding):
        return self.network(torch.cat([x, t, embedding], -1))


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("own_field", [True, False])
def test_gradients_for_value_context_and_weights(own_field, training):
    field = OwnField() if own_field else pf.nn.DenseField(2, 1, hidden=4)
    flow = perturbed(pf.Flow(2, 1, field=field, solver=pf.Solver("rk4", steps=3)))
    flow.double().train(training)
    value, context = (torch.randn(2, n).double().requires_grad_() for n in (2, 1))

    def density_and_draw(value, context, *weights):
        torch.manual_seed(0)
        return flow(context).log_prob(value), flow(context).rsample()

    inputs = value, context, *flow.parameters()
    assert torch.autograd.gradcheck(density_and_draw, inputs, fast_mode=True)


def test_the_adaptive_solvers_gradient_is_the_gaussians_score():
    x = torch.randn(5, 2, requires_grad=True)
    (score,) = torch.autograd.grad(gaussian_flow()().log_prob(x).sum(), x)
    assert torch.allclose(score, (LOC - x) / SCALE**2, rtol=5e-3, atol=5e-3)


@pytest.mark.parametrize("own_field", [True, False])
def test_log_prob_is_repeatable_and_works_under_inference_mode(own_field):
    flow = perturbed(pf.Flow(2, 1, field=OwnField() if own_field else None))
    x, context = torch.randn(4, 2), torch.randn(4, 1)
    with torch.inference_mode():
        inside = flow(context.clone()).log_prob(x.clone())
        assert torch.equal(inside, flow(context).log_prob(x))
    assert torch.allclose(inside, flow(context).log_prob(x), atol=1e-6)


@pytest.mark.parametrize("parallel", [True, False])
def test_nested_plates_give_each_row_its_own_context(parallel):
    flow, context = gaussian_flow(2), 30 * torch.randn(2, 2)

    def model():
        with pyro.plate("rows", 2), pyro.plate("copies", 2):
            pyro.sample("x", flow(context))

    x = Predictive(model, num_samples=200, parallel=parallel)()["x"]
    assert x.shape == (200, 2, 2, 2)
    assert_mean(x, LOC + context)
    assert not torch.equal(x[:, 0], x[:, 1])


def test_nuts_finds_the_conjugate_posterior():
    flow = gaussian_flow()

    def model():
        z = pyro.sample("z", flow())
        pyro.sample("x", dist.Normal(z, SCALE).to_event(1), obs=torch.zeros(2))

    mcmc = MCMC(NUTS(model, max_tree_depth=3), 100, 50, disable_progbar=True)
    mcmc.run()
    z = (mcmc.get_samples()["z"] - LOC / 2) / (SCALE / 2**0.5)
    assert z.mean(0).abs().max() < 0.6
    assert (z.std(0) - 1).abs().max() < 0.35


def test_empty_batches():
    d = pf.Flow(2, 3)(torch.zeros(0, 3))
    assert d.log_prob(d.sample()).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pf.Flow(0), "features is 0"),
        (lambda: pf.Flow(2, -1), "context is -1"),
        (lambda: pf.Flow(2, hidden=1.5), "hidden is 1.5"),
        (lambda: pf.Flow(2, 3)(), "context is None"),
        (lambda: pf.Flow(2)(torch.zeros(3)), "context=0"),
        (lambda: pf.Flow(1)().log_prob(torch.zeros(5)), r"value has shape \(5,\)"),
        (lambda: pf.Flow(1)().log_prob(torch.tensor([[0], [torch.nan]])), r"nan at index \(1, 0"),
        (lambda: pf.Flow(1, 1)(torch.zeros(4, 1)).log_prob(torch.zeros(5, 1)), "one value for"),
    ],
)
def test_errors_name_their_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_grid_too_coarse_for_a_density_is_refused():
    truth = dist.Normal(LOC, SCALE).to_event(1)
    x = truth.sample((20,))
    for solver in (pf.Solver("euler", 1), pf.Solver("euler", 8), pf.Solver("midpoint", 2)):
        d = gaussian_flow(solver=solver)()
        for call in (lambda d=d: d.log_prob(x), lambda d=d: d.rsample_and_log_prob((20,))):
            with pytest.raises(pf.SolverError, match="has not converged"):
                call()
    fine = gaussian_flow(solver=pf.Solver("rk4", 16))()
    assert torch.allclose(fine.log_prob(x), truth.log_prob(x), atol=0.05)


def test_forward_mode_derivatives_of_the_default_field_agree_with_reverse_mode():
    field, x = perturbed(pf.nn.DenseField(2, hidden=4)), torch.randn(3, 2)
    expected = torch.func.jacrev(field)(x, x[:, :1].sigmoid(), None)
    with torch.no_grad():
        found = torch.func.jacfwd(field)(x, x[:, :1].sigmoid(), None)
    assert torch.allclose(found, expected, atol=1e-6)
