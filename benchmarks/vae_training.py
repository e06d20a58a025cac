"""CPU seconds until FPAutoencoder has the test NLL that a VampPrior ends with, on MNIST."""

import numpy as np
import torch
import vae_peers
from autoencoders import DRAWS, design_of, grey_and_test
from common import record, speed_arguments, time_to_reach

import pyroflow as pf


def measure(grey, test, seconds, first_budget):
    design = design_of(pf.FPAutoencoder("bernoulli", max_steps=1).fit(grey[:50]))
    rows = torch.tensor(grey).flatten(1)
    torch.manual_seed(0)
    peer, _, used = vae_peers.trained(
        lambda: vae_peers.VAE(design, rows, vae_peers.PSEUDO_INPUTS), rows, seconds
    )
    target = round(peer.log_prob(torch.tensor(test).flatten(1), DRAWS).mean().item(), 4)

    def ours(steps):
        model = pf.FPAutoencoder("bernoulli", max_steps=steps, random_state=0).fit(grey)
        return lambda: model.score_samples(test, DRAWS).mean()

    found = time_to_reach(target, ours, first_budget, used)
    return {"VampPrior": {"seconds": round(used, 2), "score": target}} | found


if __name__ == "__main__":
    arguments = speed_arguments(__doc__)
    torch.set_num_threads(1)
    if arguments.quick:
        grey = np.random.default_rng(0).random((200, 4, 4), np.float32)
        record("", "quick", measure(grey, grey[:3].round(), 0.1, 2), save=False)
    else:
        data = np.load(arguments.folder / "mnist.npz")
        parts = [(data[f"x_{part}"][:, None], data[f"y_{part}"]) for part in ("train", "test")]
        grey, _, test, _ = grey_and_test({"mnist": parts}, "mnist")
        record("vae_training", "mnist", measure(grey, test, 300, 3000))
