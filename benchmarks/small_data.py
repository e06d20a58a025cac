"""The estimators on 200 rows: held-out log density, less that of a fitted Gaussian."""

import argparse
from pathlib import Path

import numpy as np
from common import record
from scipy import stats

import pyroflow as pf

ROWS = 200


def gain(ours, gaussian):
    difference = ours - gaussian
    return [round(difference.mean(), 3), round(difference.std() / len(difference) ** 0.5, 3)]


def density_gain(x):
    gaussian = stats.multivariate_normal(x[:ROWS].mean(0), np.cov(x[:ROWS].T))
    ours = pf.FlowDensity(random_state=0).fit(x[:ROWS])
    return gain(ours.score_samples(x[ROWS:]), gaussian.logpdf(x[ROWS:]))


def regression_gain(x, y):
    design = np.c_[x, np.ones(len(x))]
    residuals = y - design @ np.linalg.lstsq(design[:ROWS], y[:ROWS], rcond=None)[0]
    gaussian = stats.norm(0, residuals[:ROWS].std(ddof=design.shape[1]))
    ours = pf.FlowRegressor(random_state=0).fit(x[:ROWS], y[:ROWS])
    return gain(ours.log_prob(x[ROWS:], y[ROWS:]), gaussian.logpdf(residuals[ROWS:]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds uci/")
    folder, rng = parser.parse_args().data, np.random.default_rng(2)
    for columns in (2, 10):
        shape, mixing = (1000, columns), rng.normal(size=(columns, columns))
        for name, x in {
            "Normal": rng.normal(size=shape) @ mixing,
            "Student-t": rng.standard_t(3, shape) @ mixing,
            "lognormal": rng.lognormal(size=shape),
            "two clusters": rng.normal(size=shape) + 3 * rng.choice([-1, 1], (1000, 1)),
        }.items():
            record("small_data", f"density, {name}, {columns} columns", density_gain(x))
    for name in ("concrete", "energy", "kin8nm", "power", "protein", "yacht"):
        table = np.load(folder / "uci" / f"{name}.npz")
        rows = rng.permutation(len(table["y"]))[:1000]
        x, y = table["x"][rows].astype(float), table["y"][rows].astype(float).ravel()
        record("small_data", f"regression, {name}", regression_gain(x, y))
