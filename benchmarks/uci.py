"""Regression on six UCI tables: the default FNPRegressor and its peers.

    python benchmarks/uci.py DATA_FOLDER [--models fnp ngboost] [--tables yacht]

Results already in results/uci_MODEL.json are kept; delete the file to run them again.
"""

import argparse
import time
from pathlib import Path

import numpy as np
import peers
from common import lost_by_shuffle, record, recorded
from scipy import stats
from sklearn.model_selection import ParameterGrid, train_test_split

import pyroflow as pf

TABLES = "yacht", "energy", "concrete", "kin8nm", "power", "protein"
MAX_GP_ROWS = 2000
MIN_TIED_ROWS = 40_000  # protein
DECAYS = {"weight_decay": [0.01, 0.2]}
# Each peer is tuned for each table. Ours is not.
MODELS = {
    "fnp": (pf.FNPRegressor, {"random_state": [0]}),
    "ensemble": (peers.EnsembleRegressor, {"learning_rate": [3e-3, 1e-2], **DECAYS}),
    "periodic_ensemble": (peers.EnsembleRegressor, {"max_frequency": [3, 30], **DECAYS}),
    "ngboost": (peers.NGBoost, {"depth": [3, 6]}),
    "gp": (peers.ExactGP, {}),
}


def tune(build, grid, x, y):
    """The settings that do best on a fifth of split 0's training rows."""
    x, x_val, y, y_val = train_test_split(x, y, test_size=0.2, random_state=0)
    options = list(ParameterGrid(grid))
    if len(options) == 1:
        return options[0]
    return max(options, key=lambda chosen: build(**chosen).fit(x, y).log_prob(x_val, y_val).mean())


def measure(model, x, y, is_test):
    start = time.process_time()
    model.fit(x[~is_test], y[~is_test])
    seconds = time.process_time() - start
    directions = np.random.default_rng(0).normal(size=(500, x.shape[1]))
    directions *= 3 * x.shape[1] ** 0.5 / np.linalg.norm(directions, axis=1, keepdims=True)
    far = x[~is_test].mean(0) + x[~is_test].std(0) * directions
    low, high = model.predict_interval(x[is_test], 0.9)
    result = {
        "log_likelihood": model.log_prob(x[is_test], y[is_test]).mean(),
        "rmse": np.sqrt(np.mean((model.predict(x[is_test]) - y[is_test]) ** 2)),
        "coverage": np.mean((low <= y[is_test]) & (y[is_test] <= high)),
        "far_spread": np.median(model.predict(far, return_std=True)[1]) / y[~is_test].std(),
        "cpu_seconds": seconds,
    }
    if isinstance(model, pf.FNPRegressor):
        marginal = stats.norm(y[~is_test].mean(), y[~is_test].std()).logpdf(y[is_test]).mean()
        result["lost_by_shuffle"] = lost_by_shuffle(model, x[is_test], y[is_test], marginal)
        if len(x) > MIN_TIED_ROWS:
            result["coarse_log_likelihood"] = coarse_log_likelihood(model, x[is_test], y[is_test])
    return result


def coarse_log_likelihood(model, x, y, width=0.25):
    """Of bins far wider than the spacing of tied values, so that no peak on those can pay."""
    low = np.floor(y / width) * width - 1e-4
    return np.log((model.cdf(x, low + width) - model.cdf(x, low)) / width).mean()


def run(name, table, folder):
    data, benchmark = np.load(folder / "uci" / f"{table}.npz"), f"uci_{name}"
    x, y, is_test = data["x"].astype(float), data["y"].astype(float).ravel(), data["is_test"]
    if name == "gp" and len(x) > MAX_GP_ROWS:
        return
    build, grid = MODELS[name]
    if table not in recorded(benchmark):
        record(benchmark, table, tune(build, grid, x[~is_test[0]], y[~is_test[0]]))
    for split in range(1, 4 if table == "protein" else 11):
        if (case := f"{table} {split}") not in recorded(benchmark):
            result = measure(build(**recorded(benchmark)[table]), x, y, is_test[split])
            record(benchmark, case, {key: round(float(v), 5) for key, v in result.items()})


def summarise(name, table):
    rows = [row for case, row in recorded(f"uci_{name}").items() if case.startswith(table + " ")]
    if len(rows) > 1:
        columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
        cells = [
            f"{key} {v.mean():.4g} ± {v.std(ddof=1) / len(v) ** 0.5:.2g}"
            for key, v in columns.items()
        ]
        print(f"{table:9}{name:18}", ", ".join(cells))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--tables", nargs="*", choices=TABLES, default=TABLES)
    arguments = parser.parse_args()
    for table in arguments.tables:
        for name in arguments.models:
            run(name, table, arguments.folder)
    for table in TABLES:
        for name in MODELS:
            summarise(name, table)
