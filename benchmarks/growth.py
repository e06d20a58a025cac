"""How time and memory grow: each case at its usual size and at ten times it, in a new process."""

import multiprocessing
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import torch
from common import compare, record, speed_arguments
from fnp_speed import build

import pyroflow as pf


def table(rows):
    x = np.random.default_rng(rows).random((rows, 8))
    return x, np.sin(6 * x[:, 0]) + x[:, 1] * x[:, 2]


def step_of(program, *batch):
    svi = pyro.infer.SVI(program.model, program.guide, pyro.optim.Adam({}), pyro.infer.Trace_ELBO())
    pyro.optim.Adam({})([torch.zeros(1, requires_grad=True)])  # its first use imports much
    return lambda: svi.step(*batch)


def fnp_step(references):
    return step_of(*build("mlp", references, 512))


def fpvae_step(references):
    x, decoder = torch.randn(references + 512, 8), pf.nn.NormalHead(8, context=40)
    return step_of(pf.FPVAE(pf.nn.MLP(8, 100), decoder, x[512:], num_data=512), x[:512])


def fnp_predict_by_references(references):
    fnp, x, _ = build("mlp", references, 1000)
    return lambda: fnp.predict(x)


def fnp_predict_classes(rows):
    x, head = torch.randn(rows, 8), pf.nn.CategoricalHead(3, context=32, hidden=())
    fnp = pf.FNP(pf.nn.MLP(8, 100), head, x[:50], torch.arange(50) % 3, num_data=1)
    return lambda: fnp.predict(x)


def estimator_case(estimator, method):
    def case(rows):
        model, x = estimator(max_steps=20).fit(*table(1000)), table(rows)[0]
        return lambda: getattr(model, method)(x)

    return case


def epoch_from_a_memory_map(rows):
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115
    np.random.default_rng(0).random((rows, 8)).tofile(file.name)
    options = {"epochs": 1, "batch_size": 1000, "progress": False}
    return lambda: pf.fit(pf.Flow(8), np.memmap(file.name, float, "r", shape=(rows, 8)), **options)


CASES = {
    "FNP step, references": (fnp_step, 1000),
    "FPVAE step, references": (fpvae_step, 1000),
    "FNP.predict of 1,000 rows, references": (fnp_predict_by_references, 1000),
    "FNP.predict of classes, rows": (fnp_predict_classes, 100_000),
    "FNPRegressor.predict, rows": (estimator_case(pf.FNPRegressor, "predict"), 100_000),
    "FlowDensity.score_samples, rows": (estimator_case(pf.FlowDensity, "score_samples"), 5000),
    "FPAutoencoder.transform, rows": (estimator_case(pf.FPAutoencoder, "transform"), 100_000),
    "An epoch from a memory map, rows": (epoch_from_a_memory_map, 100_000),
}


def measure(case, size):
    """Seconds, and by how much the work lifts the process's memory at its peak. Linux only."""
    torch.manual_seed(0)
    work = CASES[case][0](size)
    Path("/proc/self/clear_refs").write_text("5")  # forget the earlier peak
    before, start = kilobytes("VmRSS"), time.perf_counter()
    work()
    seconds, peak = time.perf_counter() - start, kilobytes("VmHWM")
    return {"seconds": round(seconds, 2), "added MB": (peak - before) // 1000, "MB": peak // 1000}


def kilobytes(field):
    return int(Path("/proc/self/status").read_text().partition(field + ":")[2].split()[0])


def one_row(rows, rounds):
    x, y = table(rows)
    mixed = pd.DataFrame(x).add_prefix("x").assign(kind=np.where(y > 0, "up", "down"))
    plain, named = (pf.FNPRegressor(max_steps=20).fit(data, y) for data in (x, mixed))
    classifier = pf.FNPClassifier(max_steps=20).fit(x, y > 0)
    autoencoder = pf.FPAutoencoder(max_steps=20).fit(x)
    flow, row = pf.FlowRegressor(max_steps=300 if rounds > 1 else 1).fit(x, y), mixed[:1]
    work = {
        "FNPRegressor.predict": lambda: plain.predict(x[:1]),
        "the same, from a DataFrame with text": lambda: named.predict(row),
        "FNPRegressor.predict_interval": lambda: plain.predict_interval(x[:1]),
        "FNPClassifier.predict_proba": lambda: classifier.predict_proba(x[:1]),
        "FPAutoencoder.transform": lambda: autoencoder.transform(x[:1]),
        "FlowRegressor.predict": lambda: flow.predict(x[:1]),
    }
    return compare(work, rounds)


def import_seconds():
    code = "import pyro, time; t = time.time(); import pyroflow; print(time.time() - t)"
    return float(subprocess.check_output([sys.executable, "-c", code]))


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    fresh = {"mp_context": multiprocessing.get_context("spawn"), "max_tasks_per_child": 1}
    with ProcessPoolExecutor(1, **fresh) as processes:
        for case, (_, usual) in CASES.items():
            if quick:
                result = measure(case, 60)
            else:
                result = {
                    n: processes.submit(measure, case, n).result() for n in (usual, 10 * usual)
                }
            record("growth", case, result, not quick)
    for rows in [50] if quick else [2000, 20_000]:
        record("growth", f"one row, after {rows}", one_row(rows, 1 if quick else 21), not quick)
    seconds = statistics.median(import_seconds() for _ in range(1 if quick else 5))
    record("growth", "import", round(seconds, 3), not quick)
