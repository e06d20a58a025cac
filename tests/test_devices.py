import kinds
import numpy as np
import pyro.distributions as dist
import pytest
import torch
from accelerator import DEVICE, accelerator
from examples import flat_weights, perturbed, small_fnp, small_vae, train
from pyro.infer import Predictive
from test_interruptions import fnp_with_batch_norm, members_on_a_loader, vae_with_flows
from test_replay import classifier, flow_on_a_sphere

import pyroflow as pf


def test_the_stand_in_refuses_what_a_gpu_would_and_counts_reads():
    with accelerator() as device:
        x = torch.ones(2).to(DEVICE)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2)
        for make in x.double, lambda: torch.ones(2).double().to(DEVICE):
            with pytest.raises(TypeError, match=r"no torch\.float64"):
                make()
        assert (x.sum().item(), x.tolist(), device.reads) == (2, [1, 1], 2)


def settled_vae():
    vae, options = vae_with_flows()
    vae.decoder.units.settle()
    return vae, options


@pytest.mark.parametrize(
    "build", [fnp_with_batch_norm, members_on_a_loader, settled_vae, flow_on_a_sphere, classifier]
)
def test_a_program_trains_on_a_device_with_no_read_in_a_step_and_loads_on_the_cpu(build, tmp_path):
    (program, options), reads = build(), []
    if isinstance(program, pf.Flow):
        program.units.settle()
    with accelerator() as device:
        options |= {"epochs": 2, "before_step": lambda _: reads.append(device.reads)}
        pf.fit(program, **options, device=DEVICE, progress=False)
        assert flat_weights(program).device == DEVICE
        assert reads[0] < reads[-3] == reads[-1]
        data = options["data"]
        assert pf.log_likelihood(program, data, num_samples=1).isfinite().all()
        pf.save(program, tmp_path / "model")
        trained = flat_weights(program).cpu()
    assert torch.equal(flat_weights(pf.load(tmp_path / "model")), trained)


@pytest.mark.parametrize(
    "estimator",
    [pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder],
)
def test_an_estimator_trains_on_a_device_and_comes_back(estimator):
    X, y = kinds.NUMBERS, kinds.LABELS if estimator is pf.FNPClassifier else kinds.STEPS
    with accelerator() as device:
        model = estimator(max_steps=2, device=DEVICE, random_state=0).fit(X, y)
    assert device.reads
    on_cpu = estimator(max_steps=2, random_state=0).fit(X, y)
    assert model.history_.loss == pytest.approx(on_cpu.history_.loss, rel=1e-2)
    assert np.isfinite(model.score(X, y))


def assert_same_on_the_device(build, use):
    """``use(program, *data)`` gives the CPU's answers, as the stand-in shares its generator."""

    def answers(device):
        torch.manual_seed(0)
        program, *data = build()
        found = use(perturbed(program).to(device), *(part.to(device) for part in data))
        assert {part.device for part in found} == {torch.device(device)}
        return [part.detach().cpu() for part in found]

    expected = answers("cpu")
    with accelerator():
        found = answers(DEVICE)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


def draws_of(program, *data):
    return Predictive(program.model, guide=program.guide, num_samples=2)(*data).values()


@pytest.mark.parametrize("classes", [None, 3])
def test_an_fnp_predicts_on_a_device(classes):
    def use(fnp, x, y):
        predicted = fnp.predict(x, 5, torch.Generator().manual_seed(0))
        graph = *fnp.parents(x, 2), *fnp.process.connectivity(x), *fnp.process.mean_dag()
        return predicted.log_prob(y), predicted.sample(), *graph, *draws_of(fnp, x)

    assert_same_on_the_device(lambda: small_fnp(classes=classes), use)


@pytest.mark.parametrize("likelihood", ["numbers", "classes", "head"])
def test_a_residual_fnp_calibrates_and_predicts_on_a_device(likelihood):
    def build():
        x, y = torch.randn(40, 2), torch.randn(40)
        outcome, y = {
            "numbers": (pf.Numbers(context=4, members=2), y),
            "classes": (pf.Classes(2, context=4, members=2), (y > 0).long()),
            "head": (pf.nn.StudentTHead(context=3), y),
        }[likelihood]
        encoder = pf.nn.PeriodicMLP(2, (4, 4), members=2)
        return pf.ResidualFNP(encoder, outcome, x[:30], y[:30], num_data=30), x[30:], y[30:]

    def use(fnp, x, y):
        fnp.calibrate(x, y)
        predicted = fnp.predict(x)
        found = [predicted.log_prob(y), predicted.sample(), fnp.novelty(x), *fnp.connectivity(x)]
        if likelihood == "numbers":
            found += predicted.cdf(y), predicted.icdf(0.9)
            found += [predicted.draw(2, np.random.default_rng(0))]
        return *found, *fnp.parents(x, 2), *draws_of(fnp, x)

    assert_same_on_the_device(build, use)


@pytest.mark.parametrize("prior", ["normal", "flow"])
def test_an_fpvae_generates_scores_and_imputes_on_a_device(prior):
    def use(vae, x):
        vae.encoder.register_forward_pre_hook(lambda _, inputs: inputs[0].nan_to_num())

        def uses():
            score = pf.log_likelihood(vae, x, num_samples=1)
            return vae.generate(3).sample(), score, *vae.parents(x, 2), *draws_of(vae)

        before = uses()
        vae.calibrate(x)
        holed = x.where(x < 1, torch.nan)
        return *before, *uses(), vae.generate(2, like=x).mean, vae.impute(holed, num_samples=2)

    assert_same_on_the_device(lambda: small_vae(prior=prior, gaps=True), use)


FLOWS = {
    "default": lambda: pf.Flow(2, hidden=4),
    "deep": lambda: pf.Flow(2, hidden=4, depth=3, solver=pf.Solver("bosh3")),
    "dopri8": lambda: pf.Flow(2, hidden=4, solver=pf.Solver("dopri8", tolerance=1e-3)),
    "grid": lambda: pf.Flow(2, hidden=4, solver=pf.Solver("rk4", steps=4), trace="stochastic"),
    "source": lambda: pf.Flow(2, hidden=4, source=dist.Laplace(*torch.ones(2).double())),
    "times": lambda: pf.Flow(2, hidden=4, time_distribution=dist.Beta(*torch.ones(2).double())),
    "coupled": lambda: pf.Flow(2, hidden=4, coupling=pf.OptimalTransport()),
    "trigonometric": lambda: pf.Flow(2, hidden=4, path=pf.TrigonometricPath()),
    "sphere": lambda: pf.Flow(pf.Sphere(), hidden=4),
    "torus": lambda: pf.Flow(pf.Torus(2), hidden=4),
    "frames": lambda: pf.Flow(pf.RigidFrames(1), hidden=4),
}


@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_trains_samples_and_scores_on_a_device(name):
    def use(flow):
        x = flow().sample((4,))
        train(flow.model, flow.guide, x, steps=1, lr=1e-6)
        d = flow()
        (slope,) = torch.autograd.grad(d.log_prob(x.requires_grad_()).sum(), x)
        return x, slope, d.at(0.5).log_prob(x), *d.rsample_and_log_prob((2,))

    assert_same_on_the_device(lambda: [FLOWS[name]()], use)


def test_a_flow_with_a_context_is_distilled_on_a_device():
    def use(flow, context):
        fast = pf.distill(flow, 2, context=context, num_pairs=8, steps=1, progress=False)
        return flow(context).log_prob(x := fast(context).sample()), flow(context).variations(x, 0.5)

    assert_same_on_the_device(lambda: (pf.Flow(2, 3, hidden=4), torch.randn(5, 3)), use)


def test_a_program_on_a_device_is_exported_and_diagnosed():
    x = torch.randn(30, 2)
    with accelerator():
        flow = pf.Flow(2, hidden=4).to(DEVICE)
        assert np.array_equal(
            pf.to_arviz(flow, x, num_samples=2).observed_data["x"].values, x.numpy()
        )
        report = pf.diagnose(flow, x, num_samples=30, parallel=True)
    expected = torch.distributions.Normal(0, 1).log_prob(x).sum(1).mean()
    assert report.table.value["log density"] == pytest.approx(expected.item(), abs=1e-3)
