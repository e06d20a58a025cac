import pytest
import torch
from examples import assert_mean, perturbed, small_vae, traces, train
from pyro.infer import Predictive

import pyroflow as pf


@pytest.mark.parametrize("prior", ["normal", "flow"])
@pytest.mark.parametrize("decoder", ["bernoulli", "normal", "flow"])
def test_every_combination_trains_under_stock_svi_with_no_solve(prior, decoder, monkeypatch):
    vae, x = small_vae(leaves=100, prior=prior, decoder=decoder)
    before = pf.log_likelihood(vae, x, num_samples=20).mean()
    with monkeypatch.context() as patch:
        patch.delattr(pf.Solver, "integrate")
        train(vae.model, vae.guide, x, steps=60)
    assert pf.log_likelihood(vae, x, num_samples=20).mean() > before


@pytest.mark.parametrize("prior", ["normal", "flow"])
def test_scores_of_all_binary_rows_sum_to_one_and_are_the_samples_frequencies(prior):
    vae, _ = small_vae(prior=prior, decoder="bernoulli")
    perturbed(vae, 0.1)
    with torch.no_grad():  # wide proposals keep the importance weights tame
        vae.posterior.bias[2:4] = vae.posterior.bias[6:8] = 0.5
        vae.decoder.network.layers[-1].weight *= 5
    every = torch.cartesian_prod(*[torch.tensor([0.0, 1.0])] * 3)
    probability = pf.log_likelihood(vae, every, num_samples=4000).exp()
    assert probability.sum() == pytest.approx(1, abs=0.05)
    x = torch.cat([vae.generate(200).sample() for _ in range(30)])
    assert torch.allclose((x[:, None] == every).all(-1).float().mean(0), probability, atol=0.03)


def test_stock_predictive_draws_new_rows_given_the_references_embeddings():
    vae, _ = small_vae()
    perturbed(vae, 0.3)
    with torch.no_grad():
        vae.posterior.bias[:2] = 3  # far from the prior's mean
    assert traces(vae.model, vae.guide)[1].stochastic_nodes == ["reference_u", "G", "reference_z"]
    draws = Predictive(vae.model, guide=vae.guide, num_samples=4000, parallel=True)(size=2)
    assert draws["x"].shape == (4000, 2, 3)
    assert draws["reference_u"].mean() > 2
    assert_mean(draws["u"], 0.0)
    assert_mean(draws["x"], torch.cat([vae.generate(500).mean for _ in range(100)]).mean(0))


def test_a_reference_is_never_its_own_parent():
    vae, x = small_vae()
    assert not traces(vae.model, vae.guide, x)[0].nodes["G"]["value"].diagonal().any()


def test_parents_are_the_references_that_explain_a_row():
    label = torch.arange(400) % 4
    x = (torch.eye(4)[label].repeat(1, 4) - (torch.rand(400, 16) < 0.03).float()).abs()
    decoder = pf.nn.BernoulliHead(16, context=6)
    vae = pf.FPVAE(pf.nn.MLP(16, 16), decoder, x[:24], num_data=276, u_features=2, z_features=4)
    pf.fit(vae, x[24:300], epochs=100, progress=False)
    parents = vae.parents(x[300:], k=24)
    assert (label[parents.indices[:, 0]] == label[300:]).float().mean() > 0.95
    assert (parents.probabilities.sum(1) <= 1 + 1e-5).all()


def test_errors_name_their_cause():
    x, encoder, decoder = torch.randn(5, 3), pf.nn.MLP(3, 8), pf.nn.NormalHead(3, context=40)
    for call, message in (
        (lambda: pf.FPVAE(encoder, decoder, x, num_data=1, z_features=2), "with context=10"),
        (lambda: pf.FPVAE(encoder, pf.Flow(2, 40), x, num_data=1), "decoder gives values of shape"),
        (lambda: pf.FPVAE(encoder, decoder, x, num_data=1, prior=pf.Flow(2)), "u_features is 8"),
        (lambda: pf.FPVAE(encoder, decoder, x, num_data=1, prior=pf.Flow(8, 1)), "context=0"),
        (lambda: small_vae()[0].generate(0), "size is 0"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
