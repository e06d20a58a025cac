"""The residual FNP as a Pyro program."""

import copy
import itertools
import math

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from examples import assert_mean, flat_weights, perturbed, traces, train
from pyro.infer import Predictive, Trace_ELBO
from scipy import stats

import pyroflow as pf
from pyroflow.processes import neighbours
from pyroflow.processes.residual.student import StudentMixture
from pyroflow.training.optimizers import orthogonalise


def small(rows=40, likelihood=None, y=None, **options):
    x = torch.randn(rows, 2)
    y = x[:, 0] + 0.3 * torch.randn(rows) if y is None else y(x)
    encoder = pf.nn.PeriodicMLP(2, (8, 8), members=2)
    likelihood = likelihood or pf.Numbers(context=8, members=2)
    return pf.ResidualFNP(encoder, likelihood, x, y, num_data=rows, **options), x, y


def mixture(batch=(3,), shape=(2,)):
    size = math.prod(shape)
    loc = 5 * torch.randn(*batch, 4, size, dtype=torch.float64)
    df = 2.5 + 20 * torch.rand(*batch, 4, 1).to(loc)
    log_weights = torch.randn(*batch, 4).to(loc).log_softmax(-1)
    return StudentMixture(log_weights, df, loc, (2 * torch.randn_like(loc)).exp(), shape)


def test_a_student_mixture_of_one_component_is_scipys():
    df, loc, scale = (torch.full((1, 1), v, dtype=torch.float64) for v in (3.5, 2.0, 0.1))
    ours, known = StudentMixture(df.new_zeros(1), df, loc, scale, ()), stats.t(3.5, 2.0, 0.1)
    point = torch.tensor(2.3, dtype=torch.float64)
    found = ours.log_prob(point), ours.cdf(point), ours.icdf(0.999), ours.variance
    expected = known.logpdf(2.3), known.cdf(2.3), known.ppf(0.999), known.var()
    assert [float(value) for value in found] == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("level", [1e-6, 0.05, 0.5, 0.9])
def test_quantiles_invert_the_cdf_of_lumpy_mixtures(level):
    d = mixture((200,))
    assert (d.cdf(d.icdf(level)) - level).abs().max() < 1e-7


@pytest.mark.parametrize("private", [False, True])
def test_draws_follow_the_cdf(private):
    d = mixture()
    draws = d.draw(4000, np.random.default_rng(0)) if private else d.sample((4000,))
    for level in 0.1, 0.5, 0.8:
        assert_mean((draws < d.icdf(level)).double(), level)


def test_nearest_agrees_with_all_distances_across_blocks(monkeypatch):
    monkeypatch.setattr(neighbours, "BLOCK_ENTRIES", 100)
    u, references = torch.randn(25, 3).double(), torch.randn(30, 3).double()
    found, known = neighbours.nearest(u, references, 4), torch.cdist(u, references).sort()
    assert torch.equal(found.indices, known.indices[:, :4])
    assert torch.allclose(found.squares, known.values[:, :4] ** 2)


def test_both_forms_of_pooling_agree():
    indices, weights = torch.rand(6, 9).argsort()[:, :3], torch.rand(2, 6, 3)
    messages = torch.randn(9, 2, 4)
    known = torch.einsum("snk,nkmz->snmz", weights, messages[indices])
    for table in messages, messages.clone().requires_grad_():
        assert torch.allclose(neighbours.pool(indices, weights, table), known, atol=1e-6)


def test_orthogonalising_keeps_the_singular_vectors():
    matrix = torch.randn(1, 7, 4)
    left, _, right = torch.linalg.svd(matrix, full_matrices=False)
    core = (left.mT @ orthogonalise(matrix) @ right.mT)[0]
    assert torch.allclose(core, torch.eye(4), atol=0.33)
    assert torch.allclose(core, core.diag().diag(), atol=1e-4)


def test_a_batch_forms_a_dag_that_cancels_between_model_and_guide():
    fnp, x, y = small()
    model, guide = traces(fnp.model, fnp.guide, x, y)
    indices = fnp._batch_graph(x)[1].indices
    edges = torch.zeros(40, 40).scatter(1, indices, model.nodes["G"]["value"])
    assert edges.sum() > 40
    assert not torch.linalg.matrix_power(edges.double(), 40).any()
    assert model.log_prob_sum(lambda name, _: name in ("order", "G")) == guide.log_prob_sum()


def test_the_encoder_runs_once_a_step_and_the_batch_stands_for_all_rows():
    fnp, x, y = small()
    calls = []
    fnp.encoder.register_forward_hook(lambda *_: calls.append(1))
    model, _ = traces(fnp.model, fnp.guide, x[:10], y[:10], torch.arange(10.0) + 1)
    assert len(calls) == 1
    assert torch.allclose(model.nodes["y"]["scale"], 4 * (torch.arange(10.0) + 1))


def test_particles_estimate_the_same_loss():
    fnp, x, y = small()
    fnp.steps.fill_(1e4)
    many = Trace_ELBO(10, vectorize_particles=True, max_plate_nesting=1)
    with torch.no_grad():
        one = torch.tensor([Trace_ELBO().loss(fnp.model, fnp.guide, x, y) for _ in range(60)])
        several = torch.tensor([many.loss(fnp.model, fnp.guide, x, y) for _ in range(60)])
    assert_mean(one - several, 0)


@pytest.mark.parametrize("parallel", [False, True])
def test_predict_agrees_with_predictive_near_and_far(parallel):
    fnp, x, y = small(200)
    pf.fit(fnp, (x, y), epochs=20, progress=False)
    queries = torch.tensor([[0.0, 0.0], [1.5, 1.0], [3.0, 3.0], [4.5, 0.0], [90.0, 0.0]])
    count = 3000 if parallel else 200
    draws = Predictive(fnp.model, guide=fnp.guide, num_samples=count, parallel=parallel)(queries)
    predicted = fnp.predict(queries)
    for level in 0.1, 0.5, 0.9:
        assert_mean((draws["y"].reshape(count, 5) < predicted.icdf(level)).float(), level)
    orphans = (draws["A"].reshape(count, 5, -1).sum(-1) == 0).float()
    assert (orphans.mean(0) - fnp.forecast(queries).log_orphan.exp()[:, 0]).abs().max() < 0.1


@pytest.mark.parametrize("parallel", [False, True])
def test_the_guide_draws_the_member_that_the_model_then_uses(parallel):
    fnp, x, y = small()
    with torch.no_grad():  # two members far apart, with weights 0.8 and 0.2
        fnp.outcome.network.last.bias[..., 0] += torch.tensor([[-2.0], [2.0]])
        fnp.calibration.values[0] = math.log(4) / 1.5
    count, rows = 2000 if parallel else 200, (x[:3], y[:3])
    member = Predictive(fnp.guide, num_samples=count, parallel=parallel)(*rows)["member"]
    assert_mean(member.flatten().float(), 0.2)
    draws = Predictive(fnp.model, guide=fnp.guide, num_samples=count, parallel=parallel)(x[:3])
    predicted = fnp.predict(x[:3])
    assert_mean(draws["y"].reshape(count, 3), predicted.mean)
    scores = pf.log_likelihood((fnp.model, fnp.guide), rows, num_samples=count, parallel=parallel)
    assert torch.allclose(scores, predicted.log_prob(y[:3]), atol=0.25)


def test_in_prediction_each_latent_is_guided_or_belongs_to_a_new_row():
    fnp, x, y = small(prefix="inner.")
    with pf.predicting():
        model, guide = traces(fnp.model, fnp.guide, x, y)
    assert guide.stochastic_nodes == ["inner.member"]
    assert model.nodes["inner.member"]["value"] is guide.nodes["inner.member"]["value"]
    assert model.nodes["inner.A"]["infer"] == {"is_predicted": True}
    assert "inner.member" not in traces(fnp.model, fnp.guide, x, y)[1]


def test_the_chance_of_no_parent_is_that_of_the_enumerated_graphs():
    fnp, _, _ = small(3)
    query = torch.tensor([[2.0, 2.0]])
    p = fnp.parents(query, 3).probabilities[0]
    graphs = torch.tensor(list(itertools.product([0.0, 1.0], repeat=3)))
    chances = torch.lerp(1 - p, p, graphs).prod(1)
    found = fnp.forecast(query)
    assert found.log_weights.exp().sum().item() == pytest.approx(chances[1:].sum().item(), abs=1e-5)
    assert found.log_orphan.exp().item() == pytest.approx(chances[0].item(), abs=1e-5)


def test_far_away_is_the_marginal_of_y():
    fnp, _, y = small()
    far = perturbed(fnp).predict(torch.full((1, 2), 1e3))
    assert torch.allclose(far.mean, y.mean(), atol=1e-4)
    assert torch.allclose(far.stddev, y.std(correction=0))
    fnp, _, y = small(likelihood=pf.Classes(2, context=8, members=2), y=lambda x: x[:, 0] > 1)
    far = perturbed(fnp).predict(torch.full((1, 2), 1e3))
    assert torch.allclose(far.probs[0, 1], y.float().mean(), atol=1e-3)


def test_a_wild_network_predicts_within_one_range_of_the_targets():
    fnp, x, y = small()
    with torch.no_grad():
        fnp.outcome.network.last.weight.mul_(1e4)
    predicted, width = fnp.predict(torch.cat([x, 3 * x])), y.max() - y.min()
    assert ((predicted.mean - (y.max() + y.min()) / 2).abs() <= 1.501 * width).all()
    assert (predicted.stddev < 3 * width).all()


def test_the_order_of_the_references_does_not_matter():
    fnp, x, y = small()
    queries, order = torch.randn(5, 2), torch.randperm(40)
    before = perturbed(fnp).predict(queries).mean
    fnp.set_reference(x[order], y[order])
    assert torch.allclose(fnp.predict(queries).mean, before, atol=1e-4)


def test_new_references_move_predictions_with_no_training():
    fnp, x, y = small(200)
    pf.fit(fnp, (x, y), epochs=80, learning_rate=0.015, progress=False)
    queries = 0.5 * torch.randn(50, 2)
    before = fnp.predict(queries).mean
    fnp.set_reference(x, y + 2)
    assert 1 < (fnp.predict(queries).mean - before).mean() < 2.1
    fnp.set_reference(x)
    assert (fnp.predict(queries).mean - before).abs().mean() < 0.15


def test_no_stale_answer_after_a_step_or_a_load():
    fnp, x, y = small()
    other, _, _ = small()
    before = fnp.predict(x).mean
    train(fnp.model, fnp.guide, x, y)
    assert not torch.allclose(fnp.predict(x).mean, before)
    fnp.load_state_dict(other.state_dict())
    assert torch.equal(fnp.predict(x).mean, other.predict(x).mean)


def test_a_copy_trains_alone():
    fnp, x, y = small()
    twin, before = copy.deepcopy(fnp), flat_weights(fnp)
    train(twin.model, twin.guide, x, y)
    assert torch.equal(flat_weights(fnp), before)
    assert (flat_weights(twin) != before).float().mean() > 0.8


def test_calibration_mends_a_width_that_is_wrong():
    fnp, x, y = small(300)
    pf.fit(fnp, (x, y), epochs=30, progress=False)
    new = torch.randn(2000, 2)
    noisier = new[:, 0] + 0.9 * torch.randn(2000)

    def coverage():
        return ((fnp.predict(new[500:]).cdf(noisier[500:]) - 0.5).abs() < 0.45).float().mean()

    assert coverage() < 0.7
    fnp.calibrate(new[:500], noisier[:500])
    assert 0.86 < coverage() < 0.94


class Sequences(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = torch.nn.GRU(1, 8, batch_first=True)

    def forward(self, x):
        return self.gru(x["series"])[1][0]


LIKELIHOODS = {
    "numbers": (lambda: pf.Numbers(context=8, members=2, hidden=(8,)), torch.distributions.Normal),
    "normal": (lambda: pf.nn.NormalHead(context=4), torch.distributions.Normal),
    "student": (lambda: pf.nn.StudentTHead(context=4), torch.distributions.Cauchy),
    "counts": (
        lambda: pf.nn.CountHead(context=4),
        lambda m, _: pyro.distributions.Poisson(m.exp()),
    ),
    "classes": (
        lambda: pf.nn.CategoricalHead(2, context=4),
        lambda m, _: pyro.distributions.Bernoulli(logits=5 * m),
    ),
    "flow": (
        lambda: pf.Flow(1, 4, hidden=16),
        lambda m, s: torch.distributions.Normal(m[:, None], s),
    ),
}


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_a_gru_learns_under_any_likelihood(kind):
    build, truth = LIKELIHOODS[kind]
    series = torch.randn(400, 3, 1)
    y = truth(series[:, -1, 0] + series[:, 0, 0], 0.2).sample()
    x, new = {"series": series[:300]}, {"series": series[300:]}
    fnp = pf.ResidualFNP(Sequences(), build(), x, y[:300], num_data=300)
    pf.fit(fnp, (x, y[:300]), epochs=30, learning_rate=0.02, progress=False)
    scores = fnp.predict(new).log_prob(y[300:])
    unrelated = fnp.predict({"series": series[200:300]}).log_prob(y[300:])
    assert scores.clamp(min=-10).mean() > unrelated.clamp(min=-10).mean() + 0.5
    sampled = pf.log_likelihood(fnp, (new, y[300:]), num_samples=30)
    assert (sampled - scores).median().abs() < 0.1


def test_a_frozen_encoder_and_references_without_labels():
    encoder, x = pf.nn.MLP(2, 16).requires_grad_(False), torch.randn(300, 2)
    y, before = 50 + 10 * x[:, 0], flat_weights(encoder)
    fnp = pf.ResidualFNP(encoder, pf.Numbers(context=16, members=2), x, num_data=300)
    pf.fit(fnp, (x, y), epochs=40, learning_rate=0.03, progress=False)
    assert torch.equal(flat_weights(encoder), before)
    assert (fnp.predict(x).mean - y).abs().mean() < 2


def test_mistakes_are_named():
    fnp, x, y = small()
    with pytest.raises(ValueError, match="Build it with context=8, members=2"):
        small(likelihood=pf.Numbers(context=8))
    with pytest.raises(TypeError, match="no context size"):
        small(likelihood=torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"y has shape \(40, 1\)"):
        fnp.model(x, y[:, None])
    with pytest.raises(ValueError, match="weight must hold"):
        fnp.model(x, y, -torch.ones(40))
    with pytest.raises(ValueError, match="num_data is 40"):
        fnp.model(x.repeat(2, 1), y.repeat(2))
    with pytest.raises(ValueError, match="would be their own parents"):
        fnp.calibrate(x, y)
    with pytest.raises(ValueError, match="at most 40 parents"):
        fnp.parents(x, 41)


def test_columns_in_another_order_are_refused():
    table = pd.DataFrame(torch.randn(9, 2).numpy(), columns=["a", "b"])
    likelihood = pf.Numbers(context=48)
    fnp = pf.ResidualFNP(pf.nn.PeriodicMLP(2), likelihood, table, table["a"], num_data=9)
    with pytest.raises(ValueError, match=r"has columns \['b', 'a'\]"):
        fnp.predict(table[["b", "a"]])


def test_arviz_gets_draws_from_the_predictive_distribution():
    fnp = small(200)[0]
    new = 0.5 * torch.randn(4, 2)
    draws = pf.to_arviz(fnp, new, new[:, 0], num_samples=1000).posterior_predictive["y"]
    assert_mean(torch.tensor(draws.values[0]), fnp.predict(new).mean)


def test_fit_stops_by_a_loss_of_the_users_own():
    fnp, x, y = small()
    options = {"epochs": 50, "validate_every": 1, "patience": 2, "progress": False}
    history = pf.fit(fnp, (x, y), validation=lambda epoch: abs(epoch - 4), **options)
    assert (history.best_epoch, len(history.loss)) == (4, 6)


@pytest.mark.parametrize("count", [80, 1003])
def test_the_search_in_groups_finds_what_sorting_does(count):
    u, references = torch.randn(200, 2).double(), torch.randn(count, 2).double()
    expected = torch.cdist(u, references).argsort()[:, :5]
    assert torch.equal(neighbours.nearest(u, references, 5).indices, expected)
