import collections
import contextlib
import itertools
import lzma
import math
import re
from concurrent.futures import ThreadPoolExecutor

import kinds
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from accelerator import DEVICE, accelerator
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

    def seldom_wider(y):
        inner = pyro.sample("inner", dist.Uniform(0, 1 + pyro.sample("on", dist.Bernoulli(0.05))))
        pyro.sample("y", dist.Normal(inner, 1), obs=y)

    for call, message in (
        (lambda: amortize(seldom_wider, torch.ones(()), latents=["inner"]), "support of 'inner'"),
        (lambda: amortize(bounded, torch.ones(()), latents=["inner"]), "support of 'inner'"),
        (lambda: amortize(sums_over_draws, torch.ones(())), "does not broadcast"),
        (lambda: amortize(bounded, torch.ones(10)), r"pyro\.plate"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def quick(model, *args, **options):
    return amortize(model, *args, **{"steps": 1, "num_simulations": 100} | options)


def seeded(method, *args, num_samples=30, **kwargs):
    """The draws of ``sample``, or the weights of ``importance_sample``, as one list."""
    torch.manual_seed(0)
    found = method(*args, num_samples=num_samples, **kwargs)
    parts = found.values() if isinstance(found, dict) else [found.log_weights]
    return [part.tolist() for part in parts]


def grid(y=None):
    level = pyro.sample("level", dist.Normal(0.0, 2.0))
    with pyro.plate("columns", 5), pyro.plate("rows", 2):
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


def line(y=None):
    level = pyro.sample("level", dist.Normal(0.0, 2.0))
    with pyro.plate("data", 10):
        pyro.sample("y", dist.Normal(level, 1.0), obs=y)


@pytest.mark.parametrize(
    ("model", "right", "wrong"),
    [(grid, (2, 5), [(5, 2), (10,), (2, 5, 1), (5,)]), (line, (10,), [(10, 1), (2, 5), ()])],
)
def test_an_observation_of_another_shape_is_refused_everywhere(model, right, wrong):
    guide = quick(model, y := torch.randn(right))
    ways = [
        lambda y: quick(model, y),
        guide.sample,
        guide.importance_sample,
        lambda y: guide.sample(y=y),
        lambda y: guide.sample(observation={"y": y}),
        lambda y: guide.importance_sample(observation={"y": y}),
        Predictive(model, guide=guide, num_samples=2),
        lambda y: Trace_ELBO().loss(model, guide, y),
    ]
    for way, shape in itertools.product(ways, wrong):
        message = f"'y' is observed with shape {shape}, but simulates shape {right}"
        with pytest.raises(ValueError, match=re.escape(message)):
            way(torch.zeros(shape))
    assert seeded(guide.sample, y[None]) == seeded(guide.sample, y)  # Pyro reads these alike


FORMS = {
    "list": torch.Tensor.tolist,
    "array": lambda x: x.double().numpy(),
    "reversed array": lambda x: x.flip(0).numpy()[::-1],
    "integer array": lambda x: x.long().numpy(),
    "float64": torch.Tensor.double,
    "int64": torch.Tensor.long,
}


@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_data_and_covariates_gives_the_tensors_result(form, guide):
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", 3):
            pyro.sample("y", dist.Bernoulli(logits=slope * x.tanh()), obs=y)

    x, y = torch.tensor([-1.0, 0.0, 2.0]), torch.tensor([0.0, 1.0, 1.0])
    named = {"counts": form(DATA[0]), "heads": form(DATA[1])}
    for method in guide.sample, guide.importance_sample:
        assert seeded(method, **named) == seeded(method, observation=named) == seeded(method, *DATA)
    guides = []
    for example in y, form(y):
        torch.manual_seed(0)
        guides.append(quick(model, x, example))
    for method in "sample", "importance_sample":
        expected = seeded(getattr(guides[0], method), x, y)
        assert all(seeded(getattr(g, method), form(x), form(y)) == expected for g in guides)


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_a_number_is_not_rounded_to_the_examples_integers():
    guide = quick(kinds.simulator, torch.tensor(1))
    for method in guide.sample, guide.importance_sample:
        expected = seeded(method, observation={"x": torch.tensor(0.7)})
        assert seeded(method, 0.7) == seeded(method, observation={"x": np.float64(0.7)}) == expected
        assert seeded(method, 0) != expected


def twice(a=None, b=None):
    mean = pyro.sample("mean", dist.Normal(0.0, 1.0))
    pyro.sample("a", dist.Normal(mean, 1.0), obs=a)
    pyro.sample("b", dist.Normal(mean, 1.0), obs=b)


def test_no_data_is_ignored_or_taken_from_the_example_in_silence(guide):
    one = torch.ones(())
    infers_b = quick(twice, one)
    for call, message in (
        (lambda: guide.sample(*DATA, observation={"head": DATA[1]}), r"has \['head'\]"),
        (lambda: guide.importance_sample(*DATA, observation={"rate": 3.0}), r"has \['rate'\]"),
        (lambda: guide.sample(observation={"counts": DATA[0]}), "does not observe 'heads'"),
        (lambda: infers_b.sample(one, one), r"observes \['b'\] here, which the guide infers"),
        (Predictive(twice, guide=infers_b, num_samples=1), "does not observe 'a'"),
        (lambda: infers_b.sample(observation={"a": np.ma.masked}), "'a' must be finite"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    with pytest.raises(TypeError, match="observation is a Tensor"):
        infers_b.sample(observation=one)
    with pytest.raises(TypeError, match="'a' must hold numbers"):
        infers_b.sample(observation={"a": "many"})


def test_the_weights_count_the_data_that_is_passed_and_not_the_examples():
    guide = amortize(twice, torch.ones(()), torch.tensor(9.0), observed=["a"], steps=1)
    alone = dist.Normal(0, 2**0.5).log_prob(torch.ones(()))
    both = dist.MultivariateNormal(torch.zeros(2), 1 + torch.eye(2)).log_prob(torch.ones(2))
    weighted = guide.importance_sample(observation={"a": 1.0}), guide.importance_sample(1.0, 1.0)
    found = [draws.log_evidence for draws in weighted]
    assert found == pytest.approx([alone.item(), both.item()], abs=0.03)


def counted(runs):
    """A model with supports of its own that never move, which counts its starts and its ends."""

    def model(x, y):
        runs["started"] += 1
        scale = pyro.sample("scale", dist.LogNormal(0.0, 0.3))
        shift = pyro.sample("shift", dist.Normal(0.0, scale))
        with pyro.plate("data", 2):
            level = pyro.sample("level", dist.Uniform(x, x + 1))
            runs["simulated"] += 1
            pyro.sample("y", dist.Normal(level + float(shift), 0.1), obs=y)

    return model


def test_the_simulator_runs_only_to_read_the_arguments(tmp_path):
    runs, x, y = collections.Counter(), torch.tensor([3.0, -7.0]), torch.tensor([3.5, -6.5])

    def count(call, *args, **kwargs):
        runs.clear()
        call(*args, **kwargs)
        return runs["started"], runs["simulated"]

    guide = quick(model := counted(runs), x, y, parallel=False)
    assert count(guide.sample, observation={"y": y}) == (0, 0)
    assert count(guide.sample, x.clone(), y + 0.1) == (1, 1)
    assert count(pyro.poutine.trace(guide), x, y + 0.1) == (2, 1)
    pf.save(guide, tmp_path / "guide")
    loaded = pf.load(tmp_path / "guide", model)
    assert count(loaded.sample, observation={"y": y}) == (2, 1)
    assert count(loaded.sample, observation={"y": y}) == (0, 0)
    draws = loaded.sample(x, y)
    assert ((x <= draws["level"]) & (draws["level"] <= x + 1)).all()
    assert seeded(loaded.sample, x, y) == seeded(guide.sample, x, y)


def test_a_covariate_whose_effect_is_off_in_the_first_run_is_still_checked():
    def model(x, y):
        slope, on = pyro.sample("slope", dist.Normal(0, 1)), pyro.sample("on", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(slope + (on != first) * x, 1), obs=y)

    torch.manual_seed(0)
    first, one = [dist.Normal(0, 1).sample(), dist.Bernoulli(0.5).sample()][1], torch.ones(())
    with pytest.raises(ValueError, match="change the model itself"):
        quick(model, one, one, latents=["slope"]).sample(2 * one, one)


def written(top):
    bounds = torch.zeros(2)
    bounds[1:].copy_(top)
    return bounds[1]


# The prior has top over 3.5 about once in 4,000 runs, so no trial run would show those bounds move.
BOUNDS = {
    "tensor": lambda top: top,
    "written in place": written,
    "list of tensors": lambda top: torch.tensor([top, top])[0],
    "number": lambda top: top.item(),
    "list": lambda top: top.tolist(),
    "numpy": lambda top: float(top.numpy()),
    "rare step": lambda top: torch.where(top > 3.5, -9.0, 9.0),
    "rare branch": lambda top: -9.0 if top > 3.5 else 9.0,
    "rare length": lambda top: 9.0 - 18 * len(top[top > 3.5]),
}


@pytest.mark.parametrize("bound", BOUNDS.values(), ids=BOUNDS)
def test_a_support_that_moves_is_followed_and_the_run_ends_there(bound):
    def model(y):
        top = pyro.sample("top", dist.Normal(0.0, 1.0))
        pyro.sample("inner", dist.Uniform(bound(top) - 1, bound(top)))
        simulated.append(True)
        pyro.sample("y", dist.Normal(top, 0.01), obs=y)

    simulated = []
    guide = quick(model, torch.ones(()), parallel=False)
    simulated.clear()
    draws = guide.sample(observation={"y": 4.0}, num_samples=40)
    assert draws["top"].mean().item() == pytest.approx(4, abs=0.3)
    gaps = torch.stack([bound(top) - inner for top, inner in zip(*draws.values(), strict=True)])
    assert ((gaps >= 0) & (gaps <= 1)).all()
    assert not simulated


def test_a_moving_support_in_a_plate_takes_one_run_if_the_model_broadcasts():
    def model(y):
        started.append(True)
        top = pyro.sample("top", dist.Gamma(5.0, 5.0))
        with pyro.plate("data", 3):
            pyro.sample("y", dist.Normal(pyro.sample("inner", dist.Uniform(0, top)), 0.3), obs=y)

    started = []
    guide = quick(model, torch.ones(3))
    started.clear()
    draws = guide.sample(observation={"y": torch.ones(3)})
    assert (draws["top"].shape, draws["inner"].shape, len(started)) == ((1000,), (1000, 3), 1)
    assert (draws["inner"] < draws["top"][:, None]).all()


def test_a_guide_of_the_first_format_samples_its_density_and_refuses_another_model(tmp_path):
    (path := tmp_path / "guide").write_bytes(
        lzma.decompress((kinds.SAVED / "1" / "AmortizedGuide.xz").read_bytes())
    )
    weighted = pf.load(path, kinds.simulator).importance_sample(observation={"x": 1.0})
    evidence = dist.Normal(0, 1.25**0.5).log_prob(torch.ones(())).item()
    assert weighted.log_evidence == pytest.approx(evidence, abs=0.03)
    guide = pf.load(path, kinds.simulator)
    released = pytest.approx([1.2896, 0.5348, -0.2409], abs=1e-3)  # by the code that wrote the file
    assert seeded(guide.sample, observation={"x": 1.0}, num_samples=3) == [released]
    with pytest.raises(ValueError, match="change the model itself"):
        pf.load(path, twice).sample(observation={"x": 1.0})


def projected(y):
    theta = pyro.sample("theta", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(theta[None] @ torch.eye(3) / 3, 1.0).to_event(2), obs=y)


@pytest.mark.filterwarnings("ignore:Pareto k")
@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_nothing(mode):
    found = []
    for scope in contextlib.nullcontext, mode:
        torch.manual_seed(0)
        with scope():
            guide = quick(projected, y := torch.ones(1, 3), steps=3, parallel=False)
            inside = seeded(guide.sample, y), seeded(guide.importance_sample, y)
            assert pyro.poutine.trace(guide)(y)["theta"].isfinite().all()
        found.append([guide.history.loss, inside, seeded(guide.sample, y)])
    assert found[0] == found[1]


def test_threads_take_turns():
    def work(x):
        guide = quick(kinds.simulator, torch.zeros(()), num_simulations=300, parallel=False)
        return guide.importance_sample(x, num_samples=300).log_evidence

    with ThreadPoolExecutor(3) as threads:
        found = [*threads.map(work, xs := torch.tensor([-1.0, 0.0, 1.5]))]
    assert found == pytest.approx(dist.Normal(0, 1.25**0.5).log_prob(xs).tolist(), abs=0.15)


@pytest.mark.filterwarnings("ignore:Pareto k")
def test_a_float32_model_makes_no_float64_on_its_device(tmp_path):
    def model(y):
        rate = pyro.sample("rate", dist.LogNormal(y.new_zeros(()), y.new_ones(())))
        pyro.sample("y", dist.Normal(rate, y.new_ones(())), obs=y)

    def answers(device):
        torch.manual_seed(0)
        y = torch.ones(()).to(device)
        pf.save(quick(model, y), tmp_path / "guide")
        guide = pf.load(tmp_path / "guide", model).to(device)
        draws = [guide.sample(observation={"y": 2.0}, num_samples=5), pyro.poutine.trace(guide)(y)]
        draws.append(guide.importance_sample(y, num_samples=30).resample(5))
        assert {(d["rate"].device, d["rate"].dtype) for d in draws} == {(y.device, y.dtype)}
        spread = pf.simulation_calibration(guide, 20, 10).table.value.iloc[-1]
        return [spread, *(d["rate"].sum().item() for d in draws)]

    with accelerator():
        found = answers(DEVICE)
    assert found == pytest.approx(answers("cpu"), rel=1e-3)
