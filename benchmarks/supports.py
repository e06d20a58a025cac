"""Targets with bounds, grids and heaps: CRPS, coverage and impossible draws of both regressors.

python benchmarks/supports.py DATA_FOLDER [--tables fair] [--seeds 4 5 6]
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
import scoringrules
import statsmodels.api as sm
from common import record
from sklearn.model_selection import train_test_split

import pyroflow as pf

TABLES = "auto_injury", "wages", "abalone", "randhie", "fair"
MODELS = "FNPRegressor", "FlowRegressor"
TRAINING_ROWS, TEST_ROWS, DRAWS = 4000, 1500, 200


def load(table, folder):
    if hasattr(sm.datasets, table):
        data = getattr(sm.datasets, table).load_pandas()
        return data.exog, data.endog
    frame = pd.read_csv(folder / "tables" / f"{table}.csv.gz")
    return frame.drop(columns="target"), frame["target"]


def measure(model, X, y, seed):
    X, X_test, y, y_test = train_test_split(X, y, test_size=0.25, random_state=seed)
    model.fit(X[:TRAINING_ROWS], y[:TRAINING_ROWS])
    X_test, y_test = X_test[:TEST_ROWS], y_test[:TEST_ROWS].to_numpy(float)
    draws = model.sample(X_test, DRAWS)
    low, high = model.predict_interval(X_test, 0.9)
    fractional = (draws % 1 > 0) & (y % 1 == 0).all()
    return {
        "crps": scoringrules.crps_ensemble(y_test, draws.T, estimator="pwm").mean(),
        "rmse": np.sqrt(np.mean((model.predict(X_test) - y_test) ** 2)),
        "coverage": np.mean((low <= y_test) & (y_test <= high)),
        "impossible": np.mean((draws < 0) | fractional),
        "zeros_drawn": np.mean(draws == 0),
        "zeros": np.mean(y_test == 0),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tables", nargs="*", default=TABLES)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--seeds", nargs="*", type=int, default=[4, 5, 6])
    arguments = parser.parse_args()
    for table in arguments.tables:
        for name in arguments.models:
            for seed in arguments.seeds:
                model = getattr(pf, name)(random_state=seed)
                result = measure(model, *load(table, arguments.folder), seed)
                rounded = {key: round(float(value), 5) for key, value in result.items()}
                record("supports", f"{table} {name} {seed}", rounded)
