from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import assert_mean, perturbed, small_fnp, traces, train
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoGuideList, AutoNormal
from torch import nn

import pyroflow as pf


def seeded():
    return torch.Generator().manual_seed(0)


@pytest.mark.parametrize("plus", [False, True])
@pytest.mark.parametrize("parallel", [False, True])
def test_stock_predictive_agrees_with_predict(plus, parallel):
    fnp, x, _ = small_fnp(plus=plus)
    perturbed(fnp, 0.5)
    y = Predictive(
        fnp.model, guide=fnp.guide, num_samples=5000 if parallel else 300, parallel=parallel
    )(x)["y"]
    predicted = fnp.predict(x, num_samples=50_000)
    assert y.shape[1:] == (8,)
    assert_mean(y, predicted.mean)
    assert_mean((y < predicted.mean).float(), predicted.cdf(predicted.mean))


@pytest.mark.parametrize("size", [1, 4])
def test_predictive_shapes_when_draws_batch_and_dimension_coincide(size):
    fnp, x, _ = small_fnp(references=size, leaves=size, u_features=size, z_features=size)
    in_turn, at_once = (
        Predictive(fnp.model, guide=fnp.guide, num_samples=size, parallel=parallel)(x)
        for parallel in (False, True)
    )
    assert {n: v.shape for n, v in in_turn.items()} == {n: v.shape for n, v in at_once.items()}
    assert at_once["A"].shape == (size,) * 3


def test_in_prediction_the_guide_has_only_the_references_and_z_comes_from_the_parents():
    fnp, x, y = small_fnp()
    _, guide = traces(fnp.model, fnp.guide, x)
    assert guide.stochastic_nodes == ["reference_u", "G", "reference_z"]
    with torch.no_grad():
        fnp.process.log_bandwidth.fill_(-30)  # no row has a parent
        fnp.process.posterior.bias[4:8] = 5  # q(z | x) is far from N(0, I)
    for args in (x,), (x, y):
        z = Predictive(fnp.model, guide=fnp.guide, num_samples=2000, parallel=True)(*args)["z"]
        assert_mean(z, 0.0)
        assert_mean(z**2, 1.0)


def test_a_rows_prediction_ignores_its_neighbours_even_with_batch_norm_and_dropout():
    fnp, _, _ = small_fnp(encoder=nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout()))
    x = torch.randn(3000, 3)
    together = fnp.double().predict(x, 20, seeded()).mean
    assert torch.allclose(fnp.predict(x[-1:], 20, seeded()).mean, together[-1:])
    assert torch.allclose(fnp.predict(x.flip(0), 20, seeded()).mean, together.flip(0))
    assert all(layer.training for layer in fnp.modules())


def test_predict_is_safe_in_threads_and_leaves_the_global_generator_alone():
    fnp, x, _ = small_fnp(classes=3)
    expected, state = fnp.eval().predict(x, 10, seeded()).probs, torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: fnp.predict(x, 10, seeded()).probs, range(100)))
    assert all(torch.equal(result, expected) for result in results)
    assert torch.equal(torch.get_rng_state(), state)


def test_parents_have_the_probabilities_with_which_edges_are_drawn():
    fnp, x, _ = small_fnp()
    perturbed(fnp, 0.3)
    edges = Predictive(fnp.model, guide=fnp.guide, num_samples=20_000, parallel=True)(x)["A"]
    parents = fnp.parents(x, k=6)
    assert torch.allclose(
        edges.mean(0).gather(1, parents.indices), parents.probabilities, atol=0.015
    )
    assert (parents.probabilities.diff() <= 0).all()


def test_a_classifier_predicts_through_its_parents():
    y = torch.arange(400) % 3
    x = 3 * torch.eye(3)[y] + 0.5 * torch.randn(400, 3)
    head = pf.nn.CategoricalHead(3, context=32)
    fnp = pf.FNP(pf.nn.MLP(3, 16, (16,)), head, x[:30], y[:30], num_data=270)
    pf.fit(fnp, (x[30:300], y[30:300]), epochs=100, progress=False)
    assert (fnp.predict(x[300:]).probs.argmax(-1) == y[300:]).float().mean() > 0.95
    assert (y[fnp.parents(x[300:]).indices] == y[300:, None]).float().mean() > 0.95
    fnp.process.set_reference(x[:30][y[:30] > 0], y[:30][y[:30] > 0])
    assert fnp.predict(x[300::3]).probs[:, 0].mean() < 0.5  # class 0 has lost its parents
    assert fnp.predict(x[:0]).probs.shape == (0, 3)


def test_the_targets_units_do_not_change_the_fit():
    x = torch.randn(40, 2)

    def log_prob(scale, shift):
        torch.manual_seed(0)
        y = shift + scale * x.sum(1)
        fnp = pf.FNP(pf.nn.MLP(2, 8), pf.nn.NormalHead(context=32), x[:9], y[:9], num_data=31)
        train(fnp.model, fnp.guide, x[9:], y[9:], steps=5, lr=1e-3)
        return fnp.predict(x, 500).log_prob(y) + np.log(scale)

    assert torch.allclose(log_prob(1e6, 3e6), log_prob(1.0, 0.0), atol=0.05)


def test_the_process_sits_in_a_users_model_under_autoguidelist():
    group = torch.arange(230) % 2
    x, exposure = torch.randn(230, 2), 20 * (0.5 + torch.rand(230))
    y = torch.poisson(exposure * (0.3 * x[:, 0] + 0.7 * group).exp())
    process = pf.FunctionalProcess(pf.nn.MLP(2, 16, (16,)), x[:30], num_data=200, z_features=4)
    rate = nn.Linear(4, 1)

    def model(x, group, exposure, y=None):
        pyro.module("rate", rate)
        effect = pyro.sample("effect", dist.Normal(0, 1))
        _, leaves = process.model(x)
        with leaves.plate:
            log_rate = rate(leaves.z)[..., 0] + effect * (group - 0.5)
            pyro.sample("y", dist.Poisson(exposure * log_rate.exp()), obs=y)

    guide = AutoGuideList(model)
    guide.append(AutoNormal(poutine.block(model, expose=["effect"])))
    guide.append(lambda x, *rest: process.guide(x))
    data = x[30:], group[30:], exposure[30:], y[30:]
    svi = SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), Trace_ELBO())
    for _ in range(80):
        for rows in torch.randperm(200).split(70):  # the last batch is short
            svi.step(*(part[rows] for part in data))
    assert guide[0].median()["effect"] == pytest.approx(0.7, abs=0.1)

    new = x[:5], group[:5], exposure[:5]
    draws = Predictive(model, guide=guide, num_samples=200, parallel=True)(*new)
    assert set(draws["A"].unique().tolist()) <= {0, 1}
    assert torch.allclose(draws["y"].mean(0), y[:5], rtol=0.6)
    pf.fit((model, guide), data, epochs=2, progress=False)
    held_out = pf.log_likelihood((model, guide), (*new, y[:5]), num_samples=50)
    assert held_out.mean() > dist.Poisson(y.mean()).log_prob(y[:5]).mean()


def test_dicts_of_inputs_with_integers_and_a_flow_likelihood():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.gru = nn.Embedding(5, 4), nn.GRU(4, 4, batch_first=True)

        def forward(self, x):
            return torch.cat([self.gru(self.tokens(x["tokens"]))[1][0], x["size"]], -1)

    x = {"tokens": torch.randint(5, (20, 7)), "size": torch.randn(20, 1)}
    reference, leaves = pf.split_reference((x, torch.randn(20, 2)), 5)
    fnp = pf.FNP(Encoder(), pf.Flow(2, 32, hidden=8), *reference, num_data=15)
    pf.fit(fnp, leaves, epochs=2, batch_size=8, progress=False)
    direct = fnp.predict(leaves[0], 300).log_prob(leaves[1])
    assert torch.allclose(pf.log_likelihood(fnp, leaves, num_samples=300), direct, atol=0.05)


def test_tables_and_arrays_give_what_tensors_give():
    fnp, x, y = small_fnp(classes=3)
    expected = fnp.predict(x, 5, seeded()).probs
    table = pd.DataFrame(x.numpy()).astype({0: "float64", 1: "Float64"})
    for form in (x.double(), x.numpy()[::-1][::-1], table):
        assert torch.equal(fnp.predict(form, 5, seeded()).probs, expected)
    losses = []
    for labels in (y, y.float(), pd.Series(y.numpy().astype("uint8"))):
        torch.manual_seed(0)
        losses.append(Trace_ELBO().loss(fnp.model, fnp.guide, table, labels))
        fnp.process.kl_weight = 0
    assert len(set(losses)) == 1
    with pytest.raises(TypeError, match="x must hold numbers"):
        fnp.predict(table.assign(name="a"))


def test_errors_name_their_cause():
    fnp, x, y = small_fnp()
    classifier, _, labels = small_fnp(classes=3)
    encoder, head = pf.nn.MLP(3, 8), pf.nn.NormalHead(context=32)
    for call, message in (
        (lambda: fnp.model(x, y[:, None]), r"y has shape \(8, 1\)"),
        (lambda: fnp.model(x, y[:1]), "rows differ.*x.* has 8.*y.* has 1"),
        (lambda: fnp.model(x, y / 0), "y must be finite"),
        (lambda: classifier.model(x, labels + 1), "y holds 3, but there are 3 classes"),
        (lambda: classifier.model(x, labels / 2), "y holds 0.5"),
        (lambda: fnp.predict(x, 0), "num_samples is 0"),
        (lambda: pf.FNP(encoder, head, x, y[:3], num_data=1), "reference_y has 3 rows"),
        (lambda: pf.FNP(encoder, head, x, y[:, None], num_data=1), r"Reshape it to \(8,\)"),
        (lambda: pf.FNP(encoder, head, x, y, num_data=1, plus=True), "with context=40"),
        (lambda: pf.FNP(encoder, head, x, y, num_data=-1), "num_data is -1"),
        (lambda: pf.FNP(nn.Flatten(0), head, x, y, num_data=1), r"encoder returned \(6,\)"),
        (lambda: pf.split_reference(x, 9), "size is 9, but data has 8"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_table_with_other_columns_than_the_references_is_refused():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(20, 3)), columns=[*"abc"])
    reference, (x, y) = pf.split_reference((table, table["a"]), 5)
    fnp = pf.FNP(pf.nn.MLP(3, 8), pf.nn.NormalHead(context=32), *reference, num_data=15)
    pf.fit(fnp, (x, y), epochs=1, progress=False)
    for call in (fnp.predict, lambda x: pf.log_likelihood(fnp, (x, table["a"]))):
        with pytest.raises(ValueError, match=r"x has columns \['c', 'b', 'a'\]"):
            call(table[[*"cba"]])


@pytest.mark.parametrize("likelihood", ["classes", "normal", "student", "counts"])
def test_a_prediction_in_blocks_is_the_prediction_at_once(likelihood, monkeypatch):
    fnp, x, _ = small_fnp(classes=3 if likelihood == "classes" else None)
    if likelihood in ("student", "counts"):
        head = pf.nn.StudentTHead if likelihood == "student" else pf.nn.CountHead
        fnp.likelihood = head(context=4)
    whole = fnp.predict(x, 5, seeded()).log_prob(torch.ones(8))
    monkeypatch.setattr("pyroflow.processes.functional.BLOCK_DRAWS", 15)
    monkeypatch.setattr("pyroflow.processes.functional.BLOCK_ENTRIES", 40)
    assert torch.allclose(fnp.predict(x, 5, seeded()).log_prob(torch.ones(8)), whole, atol=1e-5)


def test_a_users_encoder_gets_images_in_the_layout_that_they_came_in():
    class Flat(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    x = torch.randn(6, 3, 2, 2)
    fnp = pf.FNP(Flat(), pf.nn.NormalHead(context=32), x, torch.randn(6), num_data=1)
    assert fnp.predict(x).mean.isfinite().all()
