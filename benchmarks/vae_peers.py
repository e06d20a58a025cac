"""A plain VAE and a VampPrior, with the FP-VAE's own networks, optimiser and scoring."""

import math
import time

import pyro
import pyro.distributions as dist
import torch
from torch import nn

import pyroflow as pf
from pyroflow.processes.distributions import DiagonalNormal
from pyroflow.processes.graphs import pairwise_normal_log_prob
from pyroflow.processes.observations import Observations
from pyroflow.processes.posterior import proposal_log_prob, proposal_noise
from pyroflow.recipes.autoencoding import LEARNING_RATE, WARMUP, binarised, kl_weight

BATCH_SIZE = 256
PSEUDO_INPUTS = 128


class Mixture(dist.TorchDistribution):
    """Equal weights on diagonal Normals, from one matrix product."""

    support = dist.constraints.real_vector

    def __init__(self, components):
        self.components = components
        super().__init__((), (components.shape[1] // 2,), validate_args=False)

    def sample(self, sample_shape=()):
        chosen = torch.randint(len(self.components), sample_shape)
        return DiagonalNormal(self.components[chosen]).sample()

    def log_prob(self, value):
        terms = pairwise_normal_log_prob(value, *self.components.chunk(2, -1))
        return terms.logsumexp(-1) - math.log(len(self.components))


class VAE(pf.Module):
    """With ``pseudo_inputs``, the prior is the mixture of their posteriors: the VampPrior."""

    def __init__(self, design, grey, pseudo_inputs=0):
        super().__init__()
        self.size = sum(design.latents)
        self.register_buffer("kl_weight", torch.ones(()))
        self.encoder, self.decoder = design.networks(Observations(grey))
        self.posterior = nn.Linear(self.encoder(grey[:2]).shape[1], 2 * self.size)
        chosen = grey[torch.randperm(len(grey))[:pseudo_inputs]]
        self.pseudo_inputs = nn.Parameter(chosen) if pseudo_inputs else None

    def encode(self, x):
        return self.posterior(self.encoder(x))

    def prior(self):
        if self.pseudo_inputs is None:
            return DiagonalNormal(torch.zeros(2 * self.size))
        return Mixture(self.encode(self.pseudo_inputs.clamp(0, 1)))

    def model(self, x):
        self.register()
        with pyro.plate("data", len(x)):
            with pyro.poutine.scale(scale=self.kl_weight):
                z = pyro.sample("z", self.prior())
            pyro.sample("x", self.decoder(z), obs=x)

    def guide(self, x):
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=self.kl_weight):
            pyro.sample("z", DiagonalNormal(self.encode(x)))

    @torch.no_grad()
    def log_prob(self, x, count):
        noise = proposal_noise(count, self.size, torch.Generator().manual_seed(0))
        log_q = proposal_log_prob(noise)
        prior, scores = self.prior(), []
        for row, code in zip(x, self.encode(x), strict=True):
            loc, log_scale = code.chunk(2)
            z = loc + log_scale.exp() * noise
            weights = self.decoder(z).log_prob(row) + prior.log_prob(z) - log_q + log_scale.sum()
            scores.append(weights.logsumexp(0) - math.log(len(noise)))
        return torch.stack(scores)


class Binarised(torch.utils.data.Dataset):
    def __init__(self, grey):
        self.grey = grey

    def __len__(self):
        return len(self.grey)

    def __getitems__(self, index):
        grey = self.grey[index]
        return binarised(grey, torch.rand_like(grey))


def trained(build, grey, seconds, batch_size=BATCH_SIZE):
    """A model trained for about so many CPU seconds, its epochs, and the seconds that it took."""

    def run(rows, epochs):
        model, start = build(), time.process_time()
        loader = torch.utils.data.DataLoader(
            Binarised(rows), batch_size, shuffle=True, collate_fn=lambda batch: batch
        )

        def anneal(step):
            model.kl_weight.fill_(kl_weight(step / (epochs * len(loader))))

        options = {"learning_rate": LEARNING_RATE, "warmup": WARMUP, "before_step": anneal}
        pf.fit(model, loader, epochs=epochs, replay=True, progress=False, **options)
        return model, epochs, time.process_time() - start

    few = grey[: 10 * batch_size]
    short, long = run(few, 3)[2], run(few, 23)[2]
    return run(grey, math.ceil(seconds / (long - short) * 20 * len(few) / len(grey)))
