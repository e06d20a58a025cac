"""Scoring a loss changes no model. Back-propagating it advances schedules and units by one step."""

import copy

import pyro
import pytest
import torch
from examples import no_guide, small_fnp, small_vae, traces, train
from pyro.infer import SVI, Trace_ELBO, TraceMeanField_ELBO
from pyro.infer.inspect import get_model_relations

import pyroflow as pf


def residual(likelihood=None, labelled=True, scale=1e3, classes=False):
    x = torch.randn(20, 2)
    y = (x[:, 0] > 0).long() if classes else scale * (5 + x[:, 0])
    encoder = pf.nn.PeriodicMLP(2, (4, 4), members=2)
    likelihood = likelihood or pf.Numbers(context=4, members=2)
    return pf.ResidualFNP(encoder, likelihood, x, y if labelled else None, num_data=20), x, y


def flow():
    return pf.Flow(2, 1, hidden=4), 1e3 * (5 + torch.randn(20, 2)), 1e-3 * torch.randn(20, 1)


def fnp():
    program, *data = small_fnp(leaves=20, free_bits=1e3)
    program.process.kl_weight = 0.5
    return program, *data


def vae():
    program, x = small_vae(leaves=20, prior="flow", decoder="flow", free_bits=1e3)
    program.kl_weight = 0.5
    return program, x


PROGRAMS = {
    "residual": residual,
    "unlabelled numbers": lambda: residual(labelled=False),
    "unlabelled classes": lambda: residual(pf.Classes(2, context=4, members=2), False, 1, True),
    "unlabelled head": lambda: residual(pf.nn.NormalHead(context=3), False),
    "unlabelled flow": lambda: residual(pf.Flow((), 3, hidden=4), False),
    "fnp": fnp,
    "vae": vae,
    "flow": flow,
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_scoring_changes_nothing_and_repeats(name):
    program, *data = PROGRAMS[name]()
    model, guide = pf.matching(program.model), program.guide
    before, losses = copy.deepcopy(program.state_dict()), []
    for _ in range(2):
        torch.manual_seed(1)
        losses.append(Trace_ELBO().loss(model, guide, *data))
        Trace_ELBO(2, vectorize_particles=True).differentiable_loss(model, guide, *data)
        SVI(model, guide, pyro.optim.Adam({}), Trace_ELBO()).evaluate_loss(*data)
        traces(model, guide, *data)[0].log_prob_sum()
        get_model_relations(model, tuple(data))
    assert losses[0] == losses[1]
    torch.testing.assert_close(program.state_dict(), before, rtol=0, atol=0)


def by_svi(program, data, elbo):
    train(program.model, program.guide, *data, steps=3, elbo=elbo)


def by_torch(program, data, elbo):
    optimizer = torch.optim.Adam(program.parameters())
    for _ in range(3):
        loss = elbo.differentiable_loss(pf.matching(program.model), program.guide, *data)
        elbo.loss(pf.matching(program.model), program.guide, *(part[:3] for part in data))
        optimizer.zero_grad()
        (loss / 20).backward()
        optimizer.step()


def by_fit(program, data, elbo):
    pf.fit(program, tuple(data), epochs=3, elbo=elbo, progress=False)


@pytest.mark.parametrize("loop", [by_svi, by_torch, by_fit])
@pytest.mark.parametrize("particles", [1, 3])
def test_three_steps_advance_each_schedule_three_times(loop, particles):
    def trained(name):
        program, *data = PROGRAMS[name]()
        loop(program, data, Trace_ELBO(particles))
        return program, data

    assert trained("fnp")[0].process.kl_weight == pytest.approx(0.5 * 0.9**3)

    program, _ = trained("vae")
    assert program.kl_weight == pytest.approx(0.5 * 0.9**3)
    assert program.decoder.units.count == 6 + 3 * (6 + 20)  # its two sites are pooled
    assert program.prior.units.settled

    program, (_, y) = trained("unlabelled numbers")
    assert (program.steps, program.outcome.moments.count) == (1 + 3, 3 * 20)
    assert program.outcome.extent.flatten().tolist() == [y.min(), y.max()]

    program, (_, y) = trained("unlabelled flow")
    assert program.outcome.conditional.units.count > 3 * 20
    assert program.outcome.conditional.units.loc.item() == pytest.approx(y.mean().item())

    program, data = trained("flow")
    for units, rows in zip((program.units, program.context_units), data, strict=True):
        assert units.count == 3 * 20
        torch.testing.assert_close(units.scale, rows.std(0, correction=0))


@pytest.mark.parametrize(
    "elbo", [Trace_ELBO(3, vectorize_particles=True), TraceMeanField_ELBO(2)], ids=["plate", "kl"]
)
@pytest.mark.filterwarnings("ignore:Failed to verify mean field")
def test_other_objectives_advance_once_a_step(elbo):
    (first, *data), (second, *others) = residual(), fnp()
    by_svi(first, data, elbo)
    by_svi(second, others, elbo)
    assert (first.steps, second.process.kl_weight) == (1 + 3, pytest.approx(0.5 * 0.9**3))


@pytest.mark.parametrize(
    "likelihood",
    [lambda: None, lambda: pf.nn.NormalHead(context=3), lambda: pf.Flow((), 3, hidden=4)],
    ids=["numbers", "head", "flow"],
)
def test_the_first_step_is_already_in_the_units_of_its_batch(likelihood):
    def gradient(scale):
        torch.manual_seed(0)
        program, *data = residual(likelihood(), labelled=False, scale=scale)
        loss = Trace_ELBO().differentiable_loss(pf.matching(program.model), program.guide, *data)
        loss.backward()
        return torch.cat([w.grad.flatten() for w in program.parameters() if w.grad is not None])

    torch.testing.assert_close(gradient(1e3), gradient(1.0), rtol=1e-2, atol=1e-2)


def test_a_refused_batch_leaves_the_units_as_they_were():
    program, x, context = flow()
    x[3] = torch.nan
    with pytest.raises(ValueError, match="must be finite"):
        train(program.model, no_guide, x, context)
    assert program.units.count == 0
    assert program.units.loc.tolist() == [0, 0]
