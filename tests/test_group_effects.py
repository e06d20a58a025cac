"""The manual's recipe for group effects, run as it is printed, on data whose effects are known."""

import re
from pathlib import Path

import pyro
import pytest
import torch

import pyroflow as pf

PAGE = (Path(__file__).parent.parent / "docs" / "fnp.md").read_text()
(RECIPE,) = (b for b in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL) if '"effect"' in b)
GROUPS, ROWS = 8, 840


def intervals(confounded, noise):
    """Which of the 90% intervals hold the truth, and their widths over a known function's."""
    pyro.clear_param_store()
    x, truth, group = torch.randn(ROWS, 4), 0.5 * torch.randn(GROUPS), torch.arange(ROWS) % GROUPS
    if confounded:  # the groups differ in the mean of one column, and in the spread of another
        x[:, 0] += (group - 3.5) / 3
        x[:, 1] *= 0.4 + 0.15 * group
    log_rate = 1 + 0.5 * x[:, 0].sin() + 0.8 * x[:, 1].cos() + truth[group]
    counts = torch.poisson((log_rate + noise * torch.randn(ROWS)).exp())
    names = {"x": x, "group": group, "counts": counts, "groups": GROUPS}
    exec(RECIPE, names := names | {"pf": pf, "pyro": pyro, "torch": torch})
    low, high, truth = names["low"], names["high"], truth - truth.mean()
    information = torch.zeros(GROUPS).index_add(0, group, 1 / ((-log_rate).exp() + noise**2))
    variance = (torch.eye(GROUPS) - 1 / GROUPS).square() @ (1 / information)
    return (low < truth) & (truth < high), (high - low) / (2 * 1.645 * variance.sqrt())


@pytest.mark.parametrize(("confounded", "noise"), [(True, 0.0), (False, 0.7)])
def test_the_intervals_cover_and_are_not_needlessly_wide(confounded, noise):
    runs = [intervals(confounded, noise) for _ in range(4)]
    covered, widths = map(torch.cat, zip(*runs, strict=True))
    assert covered.sum() >= 24  # of 32; true 90% intervals do so 997 times in 1,000
    assert 0.9 < widths.mean() < 1.7
