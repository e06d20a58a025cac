"""A step of fit in one process and in two under torchrun, each on one thread."""

import os
import subprocess
import sys

import torch
from common import compare, record, speed_arguments
from fnp_speed import build

import pyroflow as pf
from pyroflow.training.ranks import Ranks


def measure(program, data, batch, epochs, rounds):
    ranks = Ranks()

    def fit():
        options = {"batch_size": batch, "learning_rate": 1e-4, "progress": False}
        return 10 * len(pf.fit(program, data, epochs=epochs, **options).loss)

    def alone():
        with ranks.together(), pf.alone():  # the other waits
            return 1 if ranks.rank else fit()

    return compare({"one process": alone, "two": fit}, rounds)


def cases(quick):
    yield "Flow, 16 dimensions, B 4096", pf.Flow(16), torch.randn(40_960, 16), 4096
    for kind, references, batch in [] if quick else [("mlp", 300, 4096), ("mlp", 300, 512)]:
        fnp, *data = build(kind, references, 10 * batch)
        yield f"FNP, {kind}, R {references}, B {batch}", fnp, tuple(data), batch


if __name__ == "__main__":
    quick = speed_arguments(__doc__).quick
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        sys.exit(subprocess.call([*torchrun, *local, *sys.argv]))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for case, *setting in [*cases(quick)]:  # made before the generators part
        result = measure(*setting, *((1, 1) if quick else (12, 3)))
        if os.environ["RANK"] == "0":
            record("processes", case, result, not quick)
    torch.distributed.destroy_process_group()
