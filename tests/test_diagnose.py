"""Each check passes a sound model, and fails one that is broken on purpose."""

import copy

import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray
from examples import GaussianField, small_fnp
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

import pyroflow as pf
from pyroflow.diagnostics import checks


def observing(likelihood):
    def model(x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("y", likelihood(x), obs=y)

    return model


def report_on(likelihood, truth, rows=600):
    x = torch.randn(rows)
    return pf.diagnose(observing(likelihood), x, truth(x).sample(), parallel=True)


def normal(x):
    return dist.Normal(2 * x, 0.5)


def test_a_true_model_passes_with_the_scores_that_theory_gives():
    state = torch.get_rng_state()
    x = torch.linspace(-2, 2, 1500)
    y = torch.tensor(np.random.default_rng(0).normal(2 * x, 0.5)).float()
    report = pf.diagnose(observing(normal), x, y, parallel=True)
    assert torch.equal(state, torch.get_rng_state())
    assert not report.problems
    value, error = report.table.value, report.table.error
    assert value["log density"] == pytest.approx(-stats.norm(0, 0.5).entropy(), abs=0.06)
    assert error["log density"] == pytest.approx((0.5 / 1500) ** 0.5, rel=0.15)
    assert value["CRPS"] == pytest.approx(0.5 / np.pi**0.5, abs=3 * error["CRPS"])
    assert "BAD" not in str(report)


@pytest.mark.parametrize(
    ("likelihood", "problem", "advice"),
    [
        (lambda x: dist.Normal(2 * x, 0.3), "coverage of 90% intervals", "too narrow"),
        (lambda x: dist.Normal(2 * x, 0.9), "coverage of 50% intervals", "too wide"),
        (lambda x: dist.Normal(2 * x + 0.15, 0.5), "PIT distance from uniform", "biased"),
        (lambda x: dist.Normal(0 * x, 2.06), "skill by CRPS", "gain nothing"),
        (lambda x: dist.Normal(-x, 3), "CRPS", "does better"),
        (lambda x: dist.Normal(2 * x, 0.05), "log density", "does better"),
        (lambda x: dist.Uniform(x - 2, x + 2, validate_args=False), "log density", "impossible"),
    ],
)
def test_wrong_predictions_are_named_with_what_to_try(likelihood, problem, advice):
    report = report_on(likelihood, normal)
    assert problem in report.problems
    assert advice in report.table.advice[problem]
    assert advice in " ".join(str(report).split())


def test_counts_are_not_taken_for_miscalibrated():
    def counts(x):
        return dist.Poisson((x - 1).exp())

    assert not report_on(counts, counts).problems
    assert report_on(lambda x: dist.Poisson(x.exp()), counts).problems


def test_many_close_classes_and_unwrapped_angles_raise_no_false_alarm():
    def close(x):
        return dist.Categorical(logits=0.1 * (x[:, None] * torch.arange(10.0)).sin())

    assert report_on(close, close, 1000).table.ok["calibration error"]
    x = torch.randn(300)
    y = dist.VonMises(x, 3.0).sample() % (2 * np.pi)
    assert not pf.diagnose(observing(lambda x: dist.VonMises(x, 3.0)), x, y, parallel=True).problems


@pytest.mark.parametrize("likelihood", [normal, lambda x: dist.Bernoulli(logits=3 * x)])
def test_masked_rows_count_for_nothing(likelihood):
    x = torch.randn(600)
    y = likelihood(x).sample() * (x < 0.5)
    masked = observing(lambda x: likelihood(x).mask(x < 0.5))
    report = pf.diagnose(masked, x, y, parallel=True)
    assert not report.problems
    assert report.table.value["log density"] == pytest.approx(
        likelihood(x).log_prob(y)[x < 0.5].mean()
    )


def test_every_batch_of_a_loader_is_checked():
    x = torch.randn(600)
    loader = DataLoader(TensorDataset(x, normal(x).sample()), batch_size=16, shuffle=True)
    assert pf.diagnose(
        observing(lambda x: dist.Normal(2 * x, 0.35)), loader, parallel=True
    ).problems


def test_comparisons_that_would_mislead_warn_or_are_refused():
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0, 1))
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(mean[..., None], 1).expand([len(y), 8]).to_event(1))
            pyro.sample("y", dist.Normal(z, 0.2).to_event(1), obs=y)

    y, guides = (
        torch.randn(20, 8),
        [AutoNormal(model), AutoNormal(model), AutoNormalMessenger(model)],
    )
    with pytest.warns(RuntimeWarning, match="'unguided' are far too low"):
        pf.compare({"unguided": model}, y, num_samples=30)
    assert "latent sites with no guide" in pf.diagnose(model, y, num_samples=30).problems
    for guide in guides:
        guide(y)
    with pytest.raises(ValueError, match="share the parameter"):
        pf.compare({"a": (model, guides[0]), "b": (model, guides[1])}, y)
    with pytest.raises(ValueError, match="belong to the training rows"):
        pf.compare({"a": (model, guides[2])}, y[:9])


def test_one_bad_column_among_many_is_found():
    def columns(shift):
        return lambda x: dist.Normal(x[:, None] + shift * torch.eye(20)[3], 1).to_event(1)

    assert not report_on(columns(0), columns(0)).problems
    assert report_on(columns(0.5), columns(0)).problems == ["PIT distance from uniform"]


def test_classes_are_checked_for_reliability():
    def classes(sharpness):
        return lambda x: dist.Categorical(logits=sharpness * x[:, None] * torch.arange(3.0))

    sound = report_on(classes(1), classes(1))
    assert not sound.problems
    assert sound.plot()[0].get_title() == "Reliability of y"
    plt.close("all")
    assert "calibration error" in report_on(classes(4), classes(1)).problems
    assert "Brier score" in report_on(classes(-1), classes(1)).problems


@pytest.mark.parametrize(
    ("slope", "scale", "problems"),
    [
        (0.8, 0.46, []),
        (0.8, 0.03, ["Pareto k, median"]),
        (0.0, 1.0, ["collapsed latent dimensions"]),
    ],
)
def test_latents_are_checked_for_collapse_and_for_their_weights(slope, scale, problems):
    def model(y):
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(0, 1).expand([4]).to_event(1))
            pyro.sample("y", dist.Normal(z, 0.5).to_event(1), obs=y)

    def guide(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(slope * y, scale).to_event(1))

    report = pf.diagnose((model, guide), 1.25**0.5 * torch.randn(200, 4), parallel=True)
    assert set(problems) <= set(report.problems)
    assert bool(problems) == bool(report.problems)


def test_a_graph_with_no_edges_and_rows_that_were_seen_are_found():
    fnp, x, y = small_fnp(references=30, leaves=40)
    structural = {"rows with no parent", "unused references", "rows that are references"}
    report = pf.diagnose(fnp, x, y, num_samples=30)
    assert structural <= set(report.table.index) - set(report.problems)
    fnp.process.log_bandwidth.data.fill_(-15)
    report = pf.diagnose(fnp, fnp.process.reference_x, fnp.process.reference_y, num_samples=30)
    assert structural <= set(report.problems)


@pytest.mark.parametrize(
    ("solver", "ok"),
    [
        (pf.Solver(), True),
        (pf.Solver("bosh3", tolerance=0.5), False),
        (pf.Solver("euler", 2), False),
    ],
)
def test_a_coarse_solver_is_found(solver, ok):
    flow = pf.Flow(2, field=GaussianField([3.0, 0.0], [0.05, 1.0]), solver=solver)
    x = torch.tensor([3.0, 0.0]) + torch.tensor([0.05, 1.0]) * torch.randn(50, 2)
    report = pf.diagnose(flow, x, num_samples=30, parallel=True)
    assert report.table.ok["solver error, in nats"] == ok
    assert ok == (not report.problems)


def test_an_estimator_passes_on_rows_like_its_own_and_fails_on_others():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = X[:, 0] + 0.3 * rng.normal(size=500)
    model = pf.FNPRegressor(max_steps=60, random_state=0).fit(X[:300], y[:300])
    assert not pf.diagnose(model, torch.tensor(X[300:]), torch.tensor(y[300:])).problems
    assert "rows with no parent" in pf.diagnose(model, X[300:] + 9, y[300:]).problems
    assert "rows that are references" in pf.diagnose(model, X[:300], y[:300]).problems
    with pytest.raises(ValueError, match="needs y"):
        pf.diagnose(model, X)
    with pytest.raises(ValueError, match="too few"):
        pf.diagnose(model, X[:5], y[:5])


def test_models_are_compared_row_by_row():
    x = torch.randn(400)
    y = normal(x).sample()
    shifted = normal(x).log_prob(y).numpy() - 0.01
    models = {"wide": observing(lambda x: dist.Normal(2 * x, 1)), "true": observing(normal)}
    table = pf.compare(models | {"shifted": shifted}, x, y)
    assert list(table.index) == ["true", "shifted", "wide"]
    assert table.difference["wide"] == pytest.approx(3 / 8 - np.log(2), abs=0.08)
    assert table.difference_error["wide"] == pytest.approx(3 / 8 * (2 / 400) ** 0.5, rel=0.25)
    assert table.difference_error["shifted"] < 1e-6 < table.error["shifted"]
    with pytest.raises(ValueError, match="the same"):
        pf.compare(models | {"short": shifted[:9]}, x, y)


def test_simulation_calibration_fails_a_narrow_guide_and_one_that_returns_the_prior():
    def model(y):
        loc = pyro.sample("loc", dist.Normal(0, 1))
        pyro.sample("y", dist.Normal(loc, 0.3), obs=y)

    guide = pf.amortize(model, (torch.zeros(()),), parallel=True, steps=1, progress=False)
    report = pf.simulation_calibration(guide, 200, 20)
    assert not report.problems
    assert report.table.value["spread of loc, over its prior's"] == pytest.approx(0.29, abs=0.05)

    narrow, blind = copy.deepcopy(guide), copy.deepcopy(guide)
    narrow.density.base.colour *= 0.3
    assert (
        "ranks of loc, distance from uniform" in pf.simulation_calibration(narrow, 200, 20).problems
    )
    blind.density.base.slopes.zero_()
    blind.density.base.colour.fill_(1)
    problems = pf.simulation_calibration(blind, 200, 20).problems
    assert problems == ["ranks of the joint density, distance from uniform"]


@pytest.mark.parametrize("rows", [150, 1500])
def test_no_figure_depends_on_the_order_of_the_rows(rows):
    x = torch.randn(rows)
    y = normal(x).sample()
    shuffled, ranked = (
        pf.diagnose(observing(normal), x[order], y[order], parallel=True)
        for order in (torch.arange(rows), y.argsort())
    )
    assert not ranked.problems
    assert ranked.table.value.tolist() == pytest.approx(shuffled.table.value.tolist(), rel=1e-9)
    assert ranked.table.value["skill by CRPS"] == pytest.approx(1 - 0.5 / 4.25**0.5, abs=0.05)


def test_sorted_rows_pass_in_a_program_that_needs_all_of_them_and_in_an_estimator():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(0, 10))
        observing(lambda x: dist.Normal(slope * x, 0.5))(x, y)

    def guide(x, y):
        pyro.sample("slope", dist.Normal(2, 0.01))

    x = torch.randn(1500)
    y, order = normal(x).sample().sort()
    x = x[order]
    assert not pf.diagnose((model, guide), x, y, parallel=True).problems
    estimator = pf.FlowRegressor(max_steps=1, random_state=0).fit(x[::3, None], y[::3])
    ranked, turned = (
        pf.diagnose(estimator, x[order, None], y[order], num_samples=50)
        for order in (torch.arange(1, 1500, 6), torch.arange(1, 1500, 6).flip(0))
    )
    assert not ranked.problems
    assert ranked.table.equals(turned.table)


@pytest.mark.filterwarnings("ignore:Sparse CSR tensor support is in beta")
def test_rows_that_differ_only_in_their_covariates_may_come_in_any_order_and_form():
    x, dose = (torch.rand(60, 2) < 0.5).float(), np.linspace(0, 1, 60)
    model = pf.FPAutoencoder(max_steps=1, random_state=0).fit(x, covariates=dose)
    first, second = (
        pf.diagnose(model, rows, covariates={0: given}, num_samples=30).table
        for rows, given in ((x, dose), (x.flip(0).to_sparse_csr(), dose[::-1]))
    )
    assert first.equals(second)


def test_few_or_dependent_rows_pass_nothing_but_can_fail():
    x = torch.randn(8)
    report = pf.diagnose(observing(normal), x, normal(x).sample(), parallel=True)
    assert report.table.ok.isna().all()
    assert report.table.value["independent rows, too few to pass"] == 8
    assert pf.diagnose(observing(normal), x, normal(x).sample() + 9, parallel=True).problems


def test_a_series_with_no_plate_is_checked_one_step_ahead():
    def walk(scale):
        def model(y):
            level = 0.0
            for t, value in enumerate(y):
                level = pyro.sample(f"y_{t}", dist.Normal(level, scale), obs=value)

        return model

    y = torch.randn(60).cumsum(0)
    report = pf.diagnose(walk(1.0), y, parallel=True)
    assert report.table.ok["coverage of 90% intervals"]
    assert report.table.value["CRPS"] == pytest.approx(np.pi**-0.5, abs=0.15)
    assert "coverage of 90% intervals" in pf.diagnose(walk(0.3), y, parallel=True).problems


def test_the_members_of_a_residual_fnp_are_guided():
    x, y = torch.randn(60, 2), torch.randn(60)
    encoder, likelihood = pf.nn.PeriodicMLP(2, (4,), members=2), pf.Numbers(context=4, members=2)
    fnp = pf.ResidualFNP(encoder, likelihood, x[:30], y[:30], num_data=30)
    report = pf.diagnose((fnp.model, fnp.guide), x[30:], y[30:], num_samples=30, parallel=True)
    assert "latent sites with no guide" not in report.table.index
    assert list(report.data.posterior.data_vars) == ["member"]


@pytest.mark.parametrize("chains", [1, 4])
def test_a_chain_that_is_too_narrow_is_found(chains):
    def verdicts(draws):
        dataset = xarray.Dataset({"mean": (("chain", "draw"), draws.reshape(chains, -1))})
        return {check.name: check for check in checks.chain(dataset, None)}

    draws = np.random.default_rng(0).normal(size=(4, 500))
    assert all(check.ok for check in verdicts(draws).values())
    draws[0] /= 10
    r_hat = verdicts(draws)["split R-hat"]
    assert not r_hat.ok
    assert r_hat.value == pytest.approx(float(az.rhat(draws.reshape(max(chains, 2), -1))))


def test_the_limit_of_pareto_k_falls_with_the_draws():
    def check(draws):  # the quantiles of weights whose k is 0.62
        return checks.importance(-0.62 * ((torch.arange(draws) + 0.5) / draws).log()[None])

    assert check(5000).value == pytest.approx(0.62, abs=0.02)
    assert check(5000).ok
    assert check(200).value < 0.7
    assert not check(200).ok


def test_arviz_draws_the_ranks_on_the_axes_given():
    _, axes = plt.subplots(1, 3)
    report_on(lambda x: dist.Normal(2 * x, 0.25), normal).plot(axes)
    assert len(plt.get_fignums()) == 1
    # Intervals of half the width: the one at 0.826 covers 0.503.
    assert min(np.min(line.get_ydata()) for line in axes[0].lines) == pytest.approx(-0.32, abs=0.06)
    plt.close("all")
