"""Held-out negative log-likelihood of earthquakes and floods on the sphere, split 80/10/10."""

import argparse
import time
from pathlib import Path

import numpy as np
from common import record

import pyroflow as pf


def load(folder, name):
    table = np.load(folder / "earth" / f"{name}.npz")
    latitude, longitude = np.radians(table["latitude"]), np.radians(table["longitude"])
    east, north = np.cos(latitude) * np.sin(longitude), np.sin(latitude)
    return np.stack([np.cos(latitude) * np.cos(longitude), east, north], -1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds earth/")
    parser.add_argument("name", choices=["earthquake", "flood"])
    parser.add_argument("splits", type=int, nargs="+")
    options = parser.parse_args()
    points = load(options.data, options.name)
    for split in options.splits:
        shuffled = points[np.random.default_rng(split).permutation(len(points))]
        train, validation, test = np.split(
            shuffled, [int(0.8 * len(points)), int(0.9 * len(points))]
        )
        start = time.process_time()
        density = pf.FlowDensity(pf.Sphere(), random_state=split).fit(train, X_val=validation)
        seconds, scores = round(time.process_time() - start), -density.score_samples(test)
        error = scores.std() / len(scores) ** 0.5
        result = {"nll": round(scores.mean(), 3), "error": round(error, 3), "seconds": seconds}
        record("earth", f"{options.name}, split {split}", result)
