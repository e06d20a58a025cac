"""How often the manual's recipe for group effects gives 90% intervals that hold the truth."""

import re
from pathlib import Path

import pyro
import torch
from common import record

import pyroflow as pf

PAGE = (Path(__file__).parent.parent / "docs" / "fnp.md").read_text()
(RECIPE,) = (b for b in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if '"effect"' in b)
CASES = "plain", "over-dispersed", "unequal", "mean", "correlation", "rare", "large", "few rows"
SEEDS = range(700, 712)


def simulate(case):
    """Rows, their groups, the groups' effects, the log rates, and the noise added to those."""
    rows, groups = (200, 3) if case == "few rows" else (840, 8)
    x, truth = torch.randn(rows, 4), 0.5 * torch.randn(groups)
    group = torch.multinomial(
        (0.65 if case == "unequal" else 1.0) ** torch.arange(groups), rows, True
    )
    if case == "mean":
        x[:, 0] = (x[:, 0] + (group - 3.5) / 2) / 1.5
    trend = x[:, 0].tanh()
    if case == "correlation":
        x[:, 1] = (group - 3.5) / 6 * x[:, 0] + 0.85 * x[:, 1]
        trend = 0.6 * (x[:, 0] * x[:, 1]).tanh()
    log_rate = {"rare": -1, "large": 4}.get(case, 1) + trend + truth[group]
    return x, group, truth, log_rate, 0.7 if case == "over-dispersed" else 0.0


def intervals(case, seed):
    """Which hold the truth, and their widths over those with the function known."""
    pyro.clear_param_store()
    torch.manual_seed(seed)
    x, group, truth, log_rate, noise = simulate(case)
    counts, groups = torch.poisson((log_rate + noise * torch.randn(len(x))).exp()), len(truth)
    names = {"x": x, "group": group, "counts": counts, "groups": groups}
    exec(RECIPE, names := names | {"pf": pf, "pyro": pyro, "torch": torch})
    low, high, truth = names["low"], names["high"], truth - truth.mean()
    information = torch.zeros(groups).index_add(0, group, 1 / ((-log_rate).exp() + noise**2))
    variance = (torch.eye(groups) - 1 / groups).square() @ (1 / information)
    return (low < truth) & (truth < high), (high - low) / (2 * 1.645 * variance.sqrt())


if __name__ == "__main__":
    for case in CASES:
        covered, widths = map(
            torch.cat, zip(*(intervals(case, seed) for seed in SEEDS), strict=True)
        )
        result = {"covered": int(covered.sum()), "of": len(covered)}
        record("group_effects", case, result | {"width": round(widths.mean().item(), 2)})
