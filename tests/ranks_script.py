"""What each process does in test_ranks.py. Its findings go into the folder that it is given."""

import json
import os
import sys
from pathlib import Path
from unittest import mock

import pyro
import pyro.distributions as dist
import torch
from examples import flat_weights, small_fnp
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

import pyroflow as pf
from pyroflow.training.weights import Weights

RANK = int(os.environ.get("RANK", "0"))


def fit(*args, **options):
    return pf.fit(*args, progress=False, **options)


def first_gradient(program, data, **options):
    with mock.patch.object(Weights, "step", autospec=True, side_effect=Weights.step) as step:
        fit(program, data, epochs=1, **options)
    return torch.cat([g.flatten() for g in step.call_args_list[0].args[1]]).tolist()


def gradients():
    """On a fixed order with fixed noise, so that one process can take the very same step."""
    torch.manual_seed(0)
    fnp, x, y = small_fnp(leaves=10, free_bits=0)

    def unscaled(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.ones(())), 1), obs=y)

    with (
        mock.patch("torch.randperm", lambda n, **_: torch.arange(n)),
        mock.patch("torch.randn", lambda shape, **_: torch.full(shape, 0.3)),
        mock.patch("torch.rand", lambda shape, **_: torch.full(shape, 0.4)),
    ):
        return first_gradient(fnp, (x, y), batch_size=5) + first_gradient(unscaled, y, batch_size=5)


def batches_and_noise():
    seen = []

    def model(y):
        seen.append([y.tolist(), torch.rand(()).item()])
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("mean", torch.rand(())), 1), obs=y)

    fit(model, torch.arange(12.0), epochs=1, batch_size=4)
    return seen[-3:], pyro.param("mean").item()


def early_stopping():
    torch.manual_seed(0)
    x = 7 + torch.randn(40, 1)
    torch.manual_seed(RANK)  # the weights start apart
    flow = pf.Flow(1, hidden=4)
    flow.field.first.requires_grad_(False)
    loader = DataLoader(TensorDataset(x), 5, sampler=DistributedSampler(x))
    options = {"validate_every": 1, "patience": 2, "epochs": 30}
    history = fit(flow, loader, validation=lambda epoch: abs(epoch - 2 - 2 * RANK), **options)
    return len(history.loss), [part.tolist() for part in flow.state_dict().values()]


def uneven_streams():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(torch.randn(8 + 12 * RANK, 1))

    steps = []
    fit(flow := pf.Flow(1, hidden=2), DataLoader(Stream(), 4), epochs=2, before_step=steps.append)
    return steps, flat_weights(flow).tolist()


def one_sharded_batch():
    def model(x):
        mean = pyro.sample("mean", dist.Normal(0, 1))
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(mean, 1), obs=x)

    x = torch.ones(20)
    loader = DataLoader(x, 10, sampler=DistributedSampler(x))
    return error_of(lambda: fit((model, pyro.infer.autoguide.AutoDelta(model)), loader, epochs=1))


def fails_at(step):
    def before_step(done):
        if RANK == 1 and done == step:
            raise KeyError("on purpose")

    return before_step


def error_of(work):
    try:
        work()
    except Exception as error:
        return repr(error)


def resumed(folder):
    def run(**options):
        torch.manual_seed(0)
        fnp, *data = small_fnp(leaves=12)
        fit(fnp, tuple(data), epochs=4, batch_size=4, **options)
        return flat_weights(fnp).tolist()

    checkpoint = pf.Checkpoint(folder / "checkpoint", 0)
    error = error_of(lambda: run(checkpoint=checkpoint, before_step=fails_at(7)))
    return error, run(checkpoint=checkpoint) == run()


def other_references():
    torch.manual_seed(RANK)
    fnp, *data = small_fnp()
    return error_of(lambda: fit(fnp, tuple(data), epochs=1))


def on_its_own():
    if RANK:
        with pf.alone():
            return len(fit(pf.Flow(1, hidden=2), torch.randn(9, 1), epochs=2).loss)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    cases = (
        gradients,
        batches_and_noise,
        early_stopping,
        uneven_streams,
        other_references,
        on_its_own,
        one_sharded_batch,
    )
    found = {case.__name__: case() for case in cases} | {"resumed": resumed(folder)}
    (folder / f"{RANK}.json").write_text(json.dumps(found))
    torch.distributed.destroy_process_group()
