import pytest
import torch
from examples import assert_mean, flat_weights, perturbed, small_vae, traces, train
from pyro.infer import Predictive

import pyroflow as pf
from pyroflow.processes.posterior import Posterior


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


def tiny(prior=None, **options):
    """One u and one z, so that they can be integrated out on a grid."""
    x, decoder = torch.randn(40, 2), pf.nn.NormalHead(2, context=2, hidden=(8,))
    encoder = pf.nn.Encoder(2, hidden=8)
    sizes = {"num_data": 0, "u_features": 1, "z_features": 1}
    vae = perturbed(pf.FPVAE(encoder, decoder, x, prior=prior, **sizes, **options), 0.3)
    vae.posterior.bias.data[1] = 0  # untrained, q(u) is too narrow to propose from
    vae.calibrate()
    return vae.requires_grad_(False)


def on_a_grid(vae):
    """Each grid point's decoder and prior mass."""
    axis, prior = torch.linspace(-15, 15, 121), vae.calibrated_prior()
    u, z = torch.cartesian_prod(axis, axis)[..., None].unbind(1)
    mass = (prior.of_u().log_prob(u) + prior.of_z(u).log_prob(z)).exp() * 0.25**2
    assert mass.sum() == pytest.approx(1, abs=0.01)
    return vae.decoder(torch.cat([z, u], 1)), mass


@pytest.mark.parametrize("flow", [False, True])
def test_calibrated_scores_and_samples_agree_with_quadrature(flow):
    vae, x = tiny(pf.Flow(1, hidden=8) if flow else None), torch.randn(4, 2)
    vae.calibration.keeps_prior.fill_(flow)
    decoder, mass = on_a_grid(vae)
    exact = (decoder.log_prob(x[:, None]).exp() @ mass).log()
    assert torch.allclose(Posterior(vae).log_prob(vae.conform(x), count=4000), exact, atol=0.05)
    assert torch.allclose(pf.log_likelihood(vae, x, num_samples=4000), exact, atol=0.1)
    assert_mean(vae.generate(4000).mean, mass @ decoder.mean)
    draws = Predictive(vae.model, guide=vae.guide, num_samples=2000, parallel=True)(size=2)
    assert_mean(draws["x"].flatten(0, 1), mass @ decoder.mean)


def test_gaps_are_integrated_out_and_drawn_from_their_posterior():
    vae, x = tiny(gaps=True), torch.tensor([[1.0, torch.nan], [0.5, 0.3]])
    vae.decoder.network.layers[-1].weight *= 3
    decoder, mass = on_a_grid(vae)
    joint = decoder.base_dist.log_prob(torch.ones(2))[:, 0].exp() * mass
    score = Posterior(vae).log_prob(vae.conform(x), count=4000)[0]
    assert score.item() == pytest.approx(joint.sum().log().item(), abs=0.05)
    filled = vae.impute(x, num_samples=10_000)
    assert_mean(filled[:, 0, 1], joint @ decoder.mean[:, 1] / joint.sum(), sigmas=6)
    assert (filled[:, 1] == x[1]).all()
    assert (filled[:, 0, 0] == 1).all()


def test_a_scored_reference_is_not_its_own_parent():
    vae = tiny()
    found = vae.parents(vae.reference_x, k=39)
    assert (found.indices != torch.arange(40)[:, None]).all()
    assert torch.allclose(found.probabilities.sum(1), torch.ones(40), atol=1e-4)
    assert (vae.parents(vae.reference_x + 1e-4, k=40).probabilities > 0).any(0).all()


def test_subsampled_references_are_scaled_and_each_step_draws_others():
    vae, x = small_vae(references=12, reference_batch=4)
    first, second = (traces(vae.model, vae.guide, x)[0].nodes for _ in range(2))
    assert (first["G"]["value"].shape, first["A"]["value"].shape) == ((4, 4), (8, 4))
    assert (first["reference_x"]["scale"], first["x"]["scale"]) == (3, 1)
    assert not torch.equal(first["reference_x"]["value"], second["reference_x"]["value"])


@pytest.mark.parametrize("flow_prior", [False, True])
@pytest.mark.parametrize("convolutional", [False, True])
@pytest.mark.parametrize("kind", ["bernoulli", "normal", "counts", "flow"])
def test_all_networks_and_decoders_train_with_covariates(kind, convolutional, flow_prior):
    shape, options = (1, 3, 4), {"hidden": 8, "depth": 2, "convolutional": convolutional}
    x, covariates = torch.rand(20, *shape).round(), torch.randn(20, 2)
    exposure = 1 + torch.rand(20) if kind == "counts" else None
    heads = {
        "bernoulli": pf.nn.BernoulliHead,
        "normal": pf.nn.NormalHead,
        "counts": pf.nn.CountHead,
    }
    if kind == "flow":
        field = pf.nn.ConvField(shape, context=6, hidden=8) if convolutional else None
        x, decoder = x + torch.rand_like(x), pf.Flow(shape, 6, hidden=8, field=field)
    else:
        network = pf.nn.Decoder(6, (1 + (kind == "normal"), 3, 4), **options)
        decoder = heads[kind](shape, context=6, network=network)
    references, leaves = pf.split_reference((x, covariates, exposure), 5)
    vae = pf.FPVAE(
        pf.nn.Encoder(shape, 2, **options),
        decoder,
        references[0],
        reference_covariates=references[1],
        reference_exposure=references[2],
        num_data=15,
        prior=pf.Flow(2, hidden=8) if flow_prior else None,
        u_features=2,
        z_features=2,
    )
    before = {
        name: flat_weights(part) for name, part in vae.named_children() if [*part.parameters()]
    }
    train(vae.model, vae.guide, *leaves)
    assert not any(
        torch.equal(old, flat_weights(getattr(vae, name))) for name, old in before.items()
    )
    assert vae.generate(15, *leaves[1:]).shape() == (15, *shape)
    with pytest.raises(ValueError, match="built with covariates"):
        vae.generate(3)


def test_an_exposure_multiplies_the_mean():
    head, context = pf.nn.CountHead(3, context=2), torch.randn(4, 2)
    exposure = torch.tensor([0.5, 1, 2, 100])
    assert torch.allclose(head(context, exposure).mean, exposure[:, None] * head(context).mean)


def test_a_state_dict_carries_new_references_and_their_calibration():
    (vae, x), (fresh, _) = small_vae(), small_vae()
    vae.set_reference(x)
    fresh.load_state_dict(vae.state_dict())
    assert torch.equal(*(program.parents(x + 0.1, 8).probabilities for program in (vae, fresh)))
