"""CPU seconds until FNPRegressor has the test log-likelihood that a tuned ensemble ends with."""

import time

import numpy as np
import peers
import torch
from common import record, recorded, speed_arguments, time_to_reach
from uci import TABLES

import pyroflow as pf

SPLITS = 1, 2, 3


def measure(x, y, tests, settings, first_budget):
    """Both are fitted to every split, and compared by their means."""

    def fit_all(build):
        models = [build().fit(x[~test], y[~test]) for test in tests]
        scores = (
            m.log_prob(x[test], y[test]).mean() for m, test in zip(models, tests, strict=True)
        )
        return lambda: np.mean([*scores])

    start = time.process_time()
    score = fit_all(lambda: peers.EnsembleRegressor(**settings))
    seconds, target = round(time.process_time() - start, 2), round(float(score()), 4)

    def ours(steps):
        return fit_all(lambda: pf.FNPRegressor(max_steps=steps, random_state=0))

    found = time_to_reach(target, ours, first_budget, seconds)
    return {"ensemble": {"seconds": seconds, "score": target}} | found


if __name__ == "__main__":
    arguments = speed_arguments(__doc__)
    torch.set_num_threads(1)
    if arguments.quick:
        x = np.random.default_rng(0).normal(size=(40, 2))
        record("", "quick", measure(x, np.sign(x.sum(1)), [np.arange(40) < 5], {}, 20), save=False)
    for table in () if arguments.quick else TABLES:
        data = np.load(arguments.folder / "uci" / f"{table}.npz")
        tests = data["is_test"][[*SPLITS[: 1 if table == "protein" else None]]]
        x, y = data["x"].astype(float), data["y"].astype(float).ravel()
        first_budget = 40 if len(x) < 2000 else 100
        result = measure(x, y, tests, recorded("uci_ensemble")[table], first_budget)
        record("regressor_training", table, result)
