"""The cost of reading tables, and of predicting one row or very many classes. It needs Linux.

python benchmarks/reading.py [--quick]
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import compare, record, speed_arguments

import pyroflow as pf
from pyroflow.tables.schema import Schema

RNG = np.random.default_rng(0)


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e3


def cost(work):
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = megabytes("VmRSS"), time.perf_counter()
    work()
    seconds = time.perf_counter() - start
    return {"seconds": round(seconds, 2), "megabytes": round(megabytes("VmHWM") - before)}


def table(rows, as_text):
    days = pd.date_range("2015", periods=3000)
    frame = pd.DataFrame(RNG.normal(size=(rows, 4)), columns=list("abcd")).assign(
        price=RNG.lognormal(6, 1, rows).round(2),
        sold=(days.strftime("%m/%d/%Y") if as_text else days)[RNG.integers(3000, size=rows)],
        member=RNG.choice(["yes", "no"] if as_text else [True, False], rows),
        city=RNG.choice([f"city {k}" for k in range(50)], rows),
    )
    return frame.assign(price=frame.price.map("${:,.2f}".format)) if as_text else frame


def reading(rows, as_text):
    frame = table(rows, as_text)
    own = round(frame.memory_usage(deep=True).sum() / 1e6)
    return cost(lambda: Schema.infer("X", frame, {})) | {"own_megabytes": own}


def one_row(steps):
    frame = table(2000, as_text=True)
    model = pf.FNPRegressor(max_steps=steps, random_state=0).fit(frame, np.exp(frame.a))
    row = frame[:1]
    return compare({"milliseconds": lambda: model.predict(row)}, 200)


def many_classes(classes):
    y = np.arange(7 * classes) % classes
    X = RNG.normal(size=(classes, 10))[y] + 0.3 * RNG.normal(size=(len(y), 10))
    X, new = np.split(X, [5 * classes])
    model = pf.FNPClassifier(max_steps=1, random_state=0)
    model.fit(X, y[: len(X)], X_val=new[:100], y_val=y[len(X) :][:100])
    whole = cost(lambda: model.predict_proba(new))
    new[:, 0] = np.nan
    return {"whole": whole, "with_gaps": cost(lambda: model.predict_proba(new))}


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    rows, classes = (10**4, 30) if quick else (10**6, 1000)
    record("reading", "typed columns", reading(rows, as_text=False), not quick)
    record("reading", "text columns", reading(rows, as_text=True), not quick)
    record("reading", "one row", one_row(1 if quick else None), not quick)
    record("reading", "1,000 classes", many_classes(classes), not quick)
