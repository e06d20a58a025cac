"""Distilled flows against their teachers: C2ST between their samples."""

import argparse

import torch
from common import c2st, record
from mixtures import mixture

import pyroflow as pf

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dimension", type=int)
    parser.add_argument("evaluations", type=int, nargs="+")
    options = parser.parse_args()
    torch.manual_seed(options.dimension)
    teacher = pf.Flow(options.dimension)
    pf.fit(teacher, mixture(options.dimension).sample((20_000,)), progress=False)
    reference = teacher().sample((10_000,))
    for evaluations in options.evaluations:
        student = pf.distill(teacher, evaluations, progress=False)
        teacher.solver = pf.Solver("euler", evaluations)
        undistilled, teacher.solver = teacher().sample((10_000,)), pf.Solver()
        result = {
            "c2st": round(c2st(reference, student().sample((10_000,))), 3),
            "c2st without distilling": round(c2st(reference, undistilled), 3),
        }
        record("distillation", f"{options.dimension} dimensions, {evaluations} evaluations", result)
