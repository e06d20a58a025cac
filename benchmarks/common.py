"""Interleaved timing, and results that are saved as they come."""

import argparse
import copy
import json
import statistics
import time
from pathlib import Path

import numpy as np
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier

RESULTS = Path(__file__).parent / "results"


def speed_arguments(description):
    """The command line that all the speed benchmarks share."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, nargs="?", help="of the data, if it needs any")
    parser.add_argument("--quick", action="store_true", help="only show that it runs")
    return parser.parse_args()


def compare(work, rounds):
    """Milliseconds per call of each function: median, fastest and slowest of interleaved rounds."""
    times = {name: [] for name in work}
    for function in work.values():
        function()
    for _ in range(rounds):
        for name, function in work.items():
            start = time.perf_counter()
            calls = function()
            times[name].append(
                1e3 * (time.perf_counter() - start) / (calls if isinstance(calls, int) else 1)
            )
    return {
        name: [round(pick(values), 2) for pick in (statistics.median, min, max)]
        for name, values in times.items()
    }


def time_to_reach(target, train, budget, most_seconds):
    """Whole fits on growing budgets, until one scores ``target`` or takes over ``most_seconds``.

    ``train(budget)`` returns a function that gives the test score, which is not timed.
    """
    runs = []
    while not runs or (runs[-1]["score"] < target and runs[-1]["seconds"] < most_seconds):
        start = time.process_time()
        score = train(budget)
        seconds = round(time.process_time() - start, 2)
        runs.append({"budget": budget, "seconds": seconds, "score": round(float(score()), 4)})
        budget = round(1.5 * budget)
    return {"reached": runs[-1]["score"] >= target, "runs": runs}


def recorded(benchmark):
    """The results in the benchmark's file."""
    path = RESULTS / f"{benchmark}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def record(benchmark, case, result, save=True):
    """Print one result, and put it in the benchmark's file."""
    print(case, json.dumps(result), flush=True)
    if save:
        path = RESULTS / f"{benchmark}.json"
        path.parent.mkdir(exist_ok=True)
        results = recorded(benchmark) | {case: result}
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def lost_by_shuffle(model, x, y, marginal):
    """The share of an FNP estimator's gain over ``marginal`` that needs its references' labels."""
    score, shuffled = model.log_prob(x, y).mean(), copy.deepcopy(model)
    program = shuffled.program_
    order = np.random.default_rng(0).permutation(program.reference.count)
    program.set_reference(program.reference.rows, program.labels.rows[order])
    return (score - shuffled.log_prob(x, y).mean()) / (score - marginal)


def c2st(reference, samples):
    """The accuracy of a classifier that tells the two apart, over 5 folds: 0.5 if it cannot."""
    reference, samples = np.asarray(reference), np.asarray(samples)
    points = (np.concatenate([reference, samples]) - reference.mean(0)) / reference.std(0)
    labels = np.arange(len(points)) >= len(reference)
    network = MLPClassifier((10 * points.shape[1],) * 2, max_iter=10_000, random_state=1)
    folds = KFold(5, shuffle=True, random_state=1)
    return float(cross_val_score(network, points.astype("float32"), labels, cv=folds).mean())
