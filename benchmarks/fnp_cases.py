"""The default FNP estimators beside their peers on small problems.

python benchmarks/fnp_cases.py DATA_FOLDER [--cases smooth noise classes active gap]
"""

import argparse
from pathlib import Path

import numpy as np
import peers
from common import lost_by_shuffle, record, recorded
from scipy import stats
from sklearn import datasets
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from uci import MODELS

import pyroflow as pf

# Of eight columns in (-1, 1), with the noise's spread. None was used to choose the defaults.
SMOOTH = {
    "bump": (lambda x: np.exp(-2 * (x[:, :3] ** 2).sum(1)), 0.05),
    "wave": (lambda x: np.sin(3 * x[:, 0] + 2 * x[:, 1]) + x[:, 2], 0.3),
    "ratio": (lambda x: (1 + x[:, 0]) / (2 + x[:, 1] + x[:, 2] ** 2) + 0.3 * x[:, 3], 0.02),
}


def summary(rows):
    """Each column's mean and standard error."""
    columns = {key: np.array([row[key] for row in rows]) for key in rows[0]}
    return {k: [round(v.mean(), 4), round(stats.sem(v), 4)] for k, v in columns.items()}


def smooth(folder):
    """Test log-likelihood after 500 rows."""
    for name, (function, noise) in SMOOTH.items():
        rows = []
        for seed in range(3):
            rng = np.random.default_rng(seed)
            x = rng.uniform(-1, 1, (2500, 8))
            y = function(x) + noise * rng.normal(size=len(x))
            models = {"fnp": pf.FNPRegressor(random_state=0), "gp": peers.ExactGP()}
            row = {
                key: model.fit(x[:500], y[:500]).log_prob(x[500:], y[500:]).mean()
                for key, model in models.items()
            }
            rows.append(row | {"difference": row["fnp"] - row["gp"]})
        yield f"smooth {name}", summary(rows)


def noise(folder):
    """The log-likelihood that concrete loses to 20 columns of noise, against uci.py's results."""
    data, rows = np.load(folder / "uci" / "concrete.npz"), []
    for split in range(1, 6):
        x, y, test = (
            data["x"].astype(float),
            data["y"].astype(float).ravel(),
            data["is_test"][split],
        )
        x = np.hstack([x, np.random.default_rng(split).normal(size=(len(x), 20))])
        rows.append({})
        for name in "fnp", "ensemble", "periodic_ensemble":
            clean = recorded(f"uci_{name}")
            model = MODELS[name][0](**clean["concrete"]).fit(x[~test], y[~test])
            score = model.log_prob(x[test], y[test]).mean()
            rows[-1][name] = score
            rows[-1][f"{name} loses"] = clean[f"concrete {split}"]["log_likelihood"] - score
    yield "noise", summary(rows)


def classes(folder):
    """Log loss over five stratified folds. Peers are tuned inside each training part."""

    def tuned(model, grid):
        return GridSearchCV(model, grid, scoring="neg_log_loss", cv=3)

    logistic = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))
    models = {
        "fnp": pf.FNPClassifier(random_state=0),
        "logistic": tuned(logistic, {"logisticregression__C": np.logspace(-2, 3, 11)}),
        "boosting": tuned(
            HistGradientBoostingClassifier(max_features=0.3, random_state=0),
            {"max_depth": [2, None], "max_iter": [50, 150]},
        ),
        "ensemble": peers.EnsembleClassifier(learning_rate=3e-3, weight_decay=0.2),
    }
    for name in "breast_cancer", "wine", "digits":
        (x, y), rows = getattr(datasets, f"load_{name}")(return_X_y=True), []
        for train, test in StratifiedKFold(5, shuffle=True, random_state=0).split(x, y):
            row = {
                key: log_loss(y[test], model.fit(x[train], y[train]).predict_proba(x[test]))
                for key, model in models.items()
            }
            marginal = -stats.entropy(np.bincount(y))
            row["lost_by_shuffle"] = lost_by_shuffle(models["fnp"], x[test], y[test], marginal)
            rows.append(row)
        yield name, summary(rows)


def active(folder):
    """Test RMSE after 30 random labels and six rounds of 10. Nine rows in ten are one cluster."""
    rows = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = rng.uniform(-2, 2, (4000, 2))
        crowded = rng.random(len(x)) < 0.9
        x[crowded] = rng.normal(1, 0.25, (crowded.sum(), 2))
        truth = np.sin(2 * x[:, 0]) * np.cos(x[:, 1])
        y, first = truth + 0.05 * rng.normal(size=len(x)), rng.choice(2000, 30, replace=False)
        pool, test = x[:2000], slice(2000, None)
        rows.append({})
        for policy in "knowledge", "random":
            known, model = first, pf.FNPRegressor(warm_start=True, random_state=seed)
            for _ in range(6):
                model.fit(x[known], y[known])
                wanted = rng.random(len(pool))
                if policy == "knowledge":
                    wanted = model.uncertainty(pool).knowledge
                wanted[known] = -1
                known = np.append(known, wanted.argsort()[-10:])
            errors = model.fit(x[known], y[known]).predict(x[test]) - truth[test]
            rows[-1][policy] = np.sqrt(np.mean(errors**2))
    yield "active", summary(rows)


def gap(folder):
    """The 90% interval's width at x = 0, between clusters on 1 < |x| < 3, over that at |x| = 2."""
    rows = []
    for seed in range(3):
        rng = np.random.default_rng(seed)
        x = rng.uniform(1, 3, (200, 1)) * rng.choice([-1, 1], (200, 1))
        y = np.sin(2 * x[:, 0]) + 0.1 * rng.normal(size=200)
        rows.append({})
        models = pf.FNPRegressor(random_state=0), peers.ExactGP(), peers.EnsembleRegressor()
        for name, model in zip(("fnp", "gp", "ensemble"), models, strict=True):
            low, high = model.fit(x, y).predict_interval(np.array([[0.0], [-2.0], [2.0]]))
            rows[-1][name] = (high - low)[0] / (high - low)[1:].mean()
    yield "gap", summary(rows)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (smooth, classes, gap, active, noise)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cases", nargs="*", choices=cases, default=cases)
    arguments = parser.parse_args()
    for chosen in arguments.cases:
        for case, result in cases[chosen](arguments.folder):
            record("fnp_cases", case, result)
