"""Interleaved timing, and results that are saved as they come."""

import json
import statistics
import time
from pathlib import Path

RESULTS = Path(__file__).parent / "results"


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


def record(benchmark, case, result, save=True):
    """Print one result, and put it in the benchmark's file."""
    print(case, json.dumps(result), flush=True)
    if save:
        path = RESULTS / f"{benchmark}.json"
        path.parent.mkdir(exist_ok=True)
        results = (json.loads(path.read_text()) if path.exists() else {}) | {case: result}
        lines = [f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items()]
        path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
