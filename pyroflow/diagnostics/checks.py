"""Single checks. Each says what it measured, whether that is bad, and what to try if so."""

import copy
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import arviz
import numpy as np
import scoringrules
import torch
from scipy import stats
from torch import Tensor

from pyroflow.core.modes import forked
from pyroflow.flows.distribution import FlowDistribution
from pyroflow.flows.solver import Solver, SolverError
from pyroflow.inference.importance import pareto_k, pareto_k_limit
from pyroflow.processes.referencing import Connectivity

LEVELS = 0.5, 0.8, 0.9, 0.95
# A fault must be both beyond chance and large enough to matter.
FALSE_ALARM, SIGMAS, MATERIAL = 0.002, 3.0, 0.03
BINS = 10
MARGINAL_DRAWS, SOLVED_POINTS = 200, 32
_NEW_ROWS = "If these rows differ from the training rows, train on some like them."


class Check(NamedTuple):
    """One line of a report. ``ok`` is ``None`` for a figure that has no right value."""

    name: str
    value: float
    error: float = math.nan
    ok: bool | None = None
    advice: str = ""


def mean_and_error(values: np.ndarray) -> tuple[float, float]:
    with np.errstate(invalid="ignore"):
        spread = values.std(ddof=1) if len(values) > 1 else math.nan
        return float(values.mean()), float(spread / math.sqrt(len(values)))


def score(name: str, values: np.ndarray, excess: np.ndarray | None) -> Check:
    """A mean score. ``excess`` is each row's loss less that of one distribution for all rows."""
    value, error = mean_and_error(values)
    if not math.isfinite(value):
        advice = "The model makes some rows impossible. Use a likelihood with wider support."
        return Check(name, value, error, False, advice)
    if excess is None:
        return Check(name, value, error)
    gap, gap_error = mean_and_error(excess)
    advice = (
        f"One distribution for all rows does better. Train longer, or stop earlier. {_NEW_ROWS}"
    )
    return Check(name, value, error, gap <= SIGMAS * gap_error + MATERIAL, advice)


def loss_and_skill(
    name: str, ours: np.ndarray, marginal: np.ndarray, unit: float, supervised: bool
) -> Iterator[Check]:
    """A score's mean in its ``unit``, and the share of the marginal's that the model removes."""
    yield score(name, ours * unit, ours - marginal)
    if supervised and marginal.any():
        skill, error = mean_and_error((marginal - ours) / marginal.mean())
        advice = "The predictions gain nothing from X. Train longer, or find inputs that bear on y."
        yield Check(f"skill by {name}", skill, error, skill > 0.02, advice)


def crps(name: str, observed: np.ndarray, draws: np.ndarray, supervised: bool) -> Iterator[Check]:
    """For ``(N, D)`` and ``(S, N, D)``. Several columns are each measured in their own spread."""
    present = ~np.isnan(observed)
    spread = np.ma.masked_invalid(observed).std(0).filled(0)
    spread = np.where(spread > 0, spread, 1)
    filled = np.where(present, observed, draws[0])
    # The marginal is an ensemble of the other rows' values, or of their quantiles if they are many.
    if (rows := len(filled)) <= MARGINAL_DRAWS:
        others = np.stack([np.roll(filled, shift, 0) for shift in range(1, rows)], -1)
    else:
        levels = (np.arange(MARGINAL_DRAWS) + 0.5) / MARGINAL_DRAWS
        gappy = np.where(present | ~present.any(0), filled, np.nan)
        quantiles = np.nanquantile(gappy, levels, 0, method="inverted_cdf").T
        others = np.broadcast_to(quantiles, (rows, *quantiles.shape))
    ours, marginal = (
        (scoringrules.crps_ensemble(filled, forecast, estimator="pwm") * present / spread).sum(1)
        / present.sum(1)
        for forecast in (np.moveaxis(draws, 0, -1), others)
    )
    if len(spread) == 1:
        return loss_and_skill(name, ours, marginal, spread[0], supervised)
    return loss_and_skill(f"standardised {name}", ours, marginal, 1, supervised)


def marginal_log_density(observed: np.ndarray, labels: bool) -> np.ndarray | None:
    """Of the class frequencies, or of one Normal for untied numbers: what ignores the inputs."""
    values, inverse, counts = np.unique(observed, return_inverse=True, return_counts=True)
    if labels:
        return np.log(counts[inverse] / len(observed))
    if (
        observed.size != len(observed)
        or len(values) < 0.9 * len(observed)
        or not (values % 1).any()
    ):
        return None
    return stats.norm.logpdf(observed, observed.mean(), observed.std()).ravel()


def pit(observed: np.ndarray, draws: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each value's rank among its draws, with ties broken at random: uniform if calibrated."""
    close = np.abs(draws - observed) <= 1e-6 * draws.std(0)  # grid points, up to rounding
    below = ((draws < observed) & ~close).sum(0)
    ranks = (below + rng.random(observed.shape) * (close.sum(0) + 1)) / (len(draws) + 1)
    return np.where(np.isnan(observed), np.nan, ranks)


def coverage(ranks: np.ndarray, level: float) -> np.ndarray:
    """For ``(N, D)``, each column's share of values inside the central interval."""
    return (np.abs(ranks - 0.5) < level / 2).sum(0) / (~np.isnan(ranks)).sum(0).clip(1)


def calibration(suffix: str, ranks: np.ndarray) -> Iterator[Check]:
    """Coverage over all the columns of ``(N, D)``, and the uniformity of the worst."""
    counts = (~np.isnan(ranks)).sum(0)
    for level in LEVELS:
        share = float(np.average(coverage(ranks, level), weights=counts))
        error = math.sqrt(level * (1 - level) / counts.max())
        inside = round(share * counts.max())
        chance = stats.binomtest(inside, int(counts.max()), level).pvalue
        advice = (
            "The intervals are too narrow. Stop or calibrate on held-out rows, with groups= if "
            f"rows come in related sets. {_NEW_ROWS}"
            if share < level
            else "The intervals are too wide. Train longer, or try a flow as the likelihood."
        )
        ok = chance > FALSE_ALARM or abs(share - level) < MATERIAL
        yield Check(f"coverage of {level:.0%} intervals{suffix}", share, error, ok, advice)
    advice = "The predictions are biased, or have the wrong shape. See the plot of the ranks, and "
    yield uniformity(f"PIT distance from uniform{suffix}", ranks, advice + "try a flow.")


def uniformity(name: str, ranks: np.ndarray, advice: str, others: int = 1) -> Check:
    """The largest Kolmogorov distance among the columns of ``(N, D)``."""
    tests = [stats.kstest(c[~np.isnan(c)], "uniform") for c in ranks.T if not np.isnan(c).all()]
    worst = min(tests, key=lambda test: test.pvalue)
    ok = worst.pvalue * len(tests) * others > FALSE_ALARM or worst.statistic < 2 * MATERIAL
    return Check(name, float(worst.statistic), ok=bool(ok), advice=advice)


def reliability(
    suffix: str, labels: np.ndarray, probabilities: np.ndarray, supervised: bool
) -> Iterator[Check]:
    """The Brier score, and the gap between confidence and accuracy against its size by chance."""
    hot = np.eye(probabilities.shape[1])[labels]
    ours, marginal = (np.square(hot - p).sum(1) for p in (probabilities, hot.mean(0)))
    yield from loss_and_skill(f"Brier score{suffix}", ours, marginal, 1, supervised)
    confidence, rng = probabilities.max(1), np.random.default_rng(0)
    bins = np.minimum(confidence * BINS, BINS - 1).astype(int)

    def gap(correct: np.ndarray) -> float:
        return float(np.abs(np.bincount(bins, confidence - correct)).sum() / len(bins))

    found = gap(probabilities.argmax(1) == labels)
    by_chance = max(gap(rng.random(len(bins)) < confidence) for _ in range(round(1 / FALSE_ALARM)))
    advice = f"The probabilities do not match the accuracy. Calibrate on held-out rows. {_NEW_ROWS}"
    yield Check(
        f"calibration error{suffix}", found, ok=found <= max(by_chance, MATERIAL), advice=advice
    )


def graph(found: Connectivity) -> Iterator[Check]:
    share, error = mean_and_error(found.no_parent.cpu().double().numpy())
    advice = f"These rows get only the marginal. Add references near them. {_NEW_ROWS}"
    yield Check("rows with no parent", share, error, share < 0.1 + 2 * error, advice)
    unused = float((found.children < 0.1).float().mean())
    advice = "Most references are nobody's parent. Draw them at random from the training rows."
    yield Check("unused references", unused, ok=unused < 0.5, advice=advice)


def seen_rows(among_references: Tensor) -> Check:
    share = float(among_references.float().mean())
    advice = "The model has seen these rows, so all else here flatters it. Pass held-out rows."
    return Check("rows that are references", share, ok=share < 0.5, advice=advice)


def collapse(loc: np.ndarray, variance: np.ndarray, draws: float = math.inf) -> Check:
    """For posterior moments ``(N, D)`` from so many draws. Spare dimensions are harmless."""
    noise = variance.mean(0)
    share = float((loc.var(0, ddof=1) - noise / draws <= 0.02 * noise).mean())
    advice = "The latents ignore the data. Anneal the KL weight from near 0, or raise free_bits."
    return Check("collapsed latent dimensions", share, ok=share < 1, advice=advice)


def importance(log_weights: Tensor) -> Check:
    """The median over rows of the weights' tail shape."""
    shape = float(np.median(np.clip([pareto_k(row) for row in log_weights], -1, 99)))
    advice = (
        "A few draws carry each row's weight, so the true log density is higher than shown. Raise "
        "num_samples until it stops rising, or use a guide that fits each row more closely."
    )
    return Check(
        "Pareto k, median", shape, ok=shape <= pareto_k_limit(log_weights.shape[1]), advice=advice
    )


def solver(flows: list[FlowDistribution]) -> Check:
    """The largest mean change in log density, on a flow's own draws, from a far finer solve."""
    worst = 0.0
    for given in flows:
        context = given.context
        if context is not None:
            context = context.reshape(-1, *given.flow.context_shape or ())
            context = context[torch.randperm(len(context))[:SOLVED_POINTS]]
        ours = FlowDistribution(given.flow, context)
        fine = copy.deepcopy(given.flow).cpu().double()
        fine.solver = Solver(tolerance=1e-6)
        if context is not None:
            context = context.cpu().double() if context.is_floating_point() else context.cpu()
        x = ours.sample((math.ceil(SOLVED_POINTS / ours.batch_shape.numel()),))
        try:
            with forked():  # a stochastic trace then takes the same probes
                found = ours.log_prob(x)
            change = found.cpu() - FlowDistribution(fine, context).log_prob(x.cpu().double())
            worst = max(worst, float(change.abs().mean()))
        except SolverError:
            worst = math.inf
    advice = "Set flow.solver = pf.Solver(tolerance=1e-5), or give a fixed grid more steps."
    return Check("solver error, in nats", worst, ok=worst < 0.05, advice=advice)


def chain(draws: Any, diverging: Any) -> Iterator[Check]:
    """Whether MCMC has converged: ArviZ's measures of the worst entry in an xarray ``Dataset``."""
    if draws.sizes["chain"] == 1:  # R-hat needs two
        halves = (
            draws.squeeze("chain", drop=True)
            .drop_vars("draw", errors="ignore")
            .coarsen(draw=draws.sizes["draw"] // 2, boundary="trim")
        )
        draws = halves.construct(draw=("chain", "draw_in_half")).rename(draw_in_half="draw")
    with np.errstate(invalid="ignore", divide="ignore"):
        r_hats, *sizes = (
            np.concatenate([np.ravel(found[name]) for name in draws.data_vars])
            for found in (
                arviz.rhat(draws),
                *(arviz.ess(draws, method=m) for m in ("bulk", "tail")),
            )
        )
    r_hat, size = (
        np.nan_to_num(r_hats, nan=math.inf, posinf=math.inf).max(),
        np.nan_to_num(sizes).min(),
    )
    advice = "The chain has not mixed. Run it for longer, or reparametrise the model."
    yield Check("split R-hat", r_hat, ok=bool(r_hat < 1.05), advice=advice)
    yield Check("effective draws", size, ok=bool(size >= 30), advice=advice)
    if diverging is not None:
        advice = "Raise target_accept_prob, or reparametrise the model."
        share = float(diverging.mean())
        yield Check("divergent draws", share, ok=share < 0.01, advice=advice)


def guided(missing: list[str]) -> Check:
    advice = f"{missing} come from the prior. Pass a (model, guide) pair whose guide has them."
    return Check("latent sites with no guide", len(missing), ok=False, advice=advice)
