"""An FP-VAE fitted to rows with no tuning: the engine of ``FPAutoencoder``."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from pyroflow.core.rows import take_rows
from pyroflow.flows.flow import Flow
from pyroflow.nn.autoencoding import Decoder, Encoder
from pyroflow.nn.heads import CountHead, NormalHead
from pyroflow.nn.table import CountInputs, RowLayout, TableHead, TableInputs
from pyroflow.processes.fpvae import FPVAE
from pyroflow.processes.observations import Observations
from pyroflow.processes.posterior import Posterior
from pyroflow.processes.reference import MAX_REFERENCES
from pyroflow.training.fit import fit
from pyroflow.training.progress import History

BATCH_SIZE = 256
REFERENCE_BATCH = 128
LEARNING_RATE = 4e-3
WARMUP = 150
FIRST_KL_WEIGHT, ANNEALED_SHARE = 0.2, 0.4
MIN_STEPS, MAX_STEPS = 800, 20_000
WIDE = 100  # columns; wider rows get larger networks, and fewer hidden entries


@dataclass(frozen=True)
class Design:
    """The choices that make a model. ``shape`` is a row's, before it is flattened."""

    layout: RowLayout
    shape: tuple[int, ...]
    likelihood: str = "auto"
    convolutional: bool = False
    flow_prior: bool = False
    latent_size: int | None = None

    @property
    def wide(self) -> bool:
        return math.prod(self.shape) > WIDE

    @property
    def latents(self) -> tuple[int, int]:
        """The sizes of u and z."""
        total = self.latent_size or min(40, math.prod(self.shape) + 3)
        return max(1, total // 5), total - max(1, total // 5)

    def steps(self, rows: int) -> int:
        return min(MAX_STEPS, max(MIN_STEPS, round((22 if self.wide else 35) * rows**0.5)))

    def networks(self, rows: Observations) -> tuple[nn.Module, nn.Module]:
        """A new encoder and decoder for rows like these."""
        sample = take_rows(rows, torch.randperm(len(rows.x))[:10_000])
        covariates = 0 if rows.covariates is None else rows.covariates.shape[1]
        size, context = rows.x.shape[1], sum(self.latents) + covariates
        options: dict[str, Any] = {"hidden": 256, "depth": 4} if self.wide else {"hidden": 128}
        options["convolutional"] = self.convolutional
        table = TableInputs.of(self.layout, sample.x)
        inputs = CountInputs.of(sample.rates) if self.likelihood == "counts" else table
        shape = self._laid_out(len(table.centre))
        encoder = RowEncoder(inputs, Encoder(shape, covariates, **options))
        if self.likelihood == "flow":
            return encoder, Flow(size, context)
        outputs = {"normal": 2 * size, "counts": size}.get(self.likelihood)
        shape = self._laid_out(outputs or sum(self.layout.output_sizes))
        network = Decoder(context, shape, **options)
        if self.likelihood == "counts":
            return encoder, CountHead(size, context=context, network=network)
        network.bias.data.copy_(table.usual_outputs())
        if self.likelihood == "normal":
            return encoder, NormalHead(size, context=context, network=network)
        return encoder, TableHead(self.layout, network)

    def _laid_out(self, entries: int) -> tuple[int, ...]:
        grid = self.shape[-2:] if self.convolutional else ()
        return entries // math.prod(grid), *grid


class RowEncoder(nn.Module):
    """An :class:`Encoder` of flat rows, which ``inputs`` brings near 0 and 1."""

    def __init__(self, inputs: nn.Module, network: Encoder) -> None:
        super().__init__()
        self.inputs, self.network = inputs, network

    def forward(self, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self.network(self.inputs(x).view(len(x), *self.network.shape), context)


@dataclass(frozen=True)
class RandomMasking:
    """Hides entries in a share of the training rows, so that the encoder learns to meet gaps.

    Half of those rows lose entries at random, and half lose a box: a run of columns, or a
    rectangle of an image. With ``binarise``, values are first drawn as 0 or 1.
    """

    shape: tuple[int, ...]
    share: float
    binarise: bool

    def __call__(self, x: Tensor) -> Tensor:
        x = binarised(x, torch.rand_like(x)) if self.binarise else x.clone()
        count = math.ceil(self.share * len(x) / 2)
        rand = functools.partial(torch.rand, device=x.device)
        scattered = rand(count, x.shape[1]) < 0.9 * rand(count, 1) ** 1.5
        box = x.new_ones(count, dtype=torch.bool)
        for size in self.shape:
            ends = (rand(count, 2) * 1.6 - 0.3).sort().values * size
            place = torch.arange(size, device=x.device) + 0.5
            inside = (place > ends[:, :1]) & (place < ends[:, 1:])
            if len(self.shape) > 1:  # an image often lacks a whole side, or all channels
                inside = inside | (rand(count, 1) < 0.4)
            box = box[..., None] & inside.view(count, *[1] * (box.dim() - 1), size)
        chosen = torch.randperm(len(x), device=x.device)[: 2 * count]
        hidden = torch.cat([scattered, box.flatten(1)])[: len(chosen)]
        x[chosen] = x[chosen].masked_fill(hidden, torch.nan)
        return x


def binarised(probabilities: Tensor, uniform: Tensor) -> Tensor:
    """Bernoulli draws that keep NaN. They take the place of the ``uniform`` noise."""
    return uniform.neg_().add_(probabilities).ceil_().abs_()


def kl_weight(done: float) -> float:
    """It starts low, as a latent dimension dropped before the decoder can use it seldom returns."""
    return min(1.0, FIRST_KL_WEIGHT + (1 - FIRST_KL_WEIGHT) * done / ANNEALED_SHARE)


def build(design: Design, references: Observations, leaves: int) -> FPVAE:
    """The untrained model."""
    u_features, z_features = design.latents
    gaps = design.likelihood != "flow"
    masking = RandomMasking(
        design.shape, 0.06 if design.wide else 0.3, design.likelihood == "bernoulli"
    )
    return FPVAE(
        *design.networks(references),
        references.x,
        num_data=leaves,
        reference_covariates=references.covariates,
        reference_exposure=references.exposure,
        prior=Flow(u_features, hidden=64) if design.flow_prior else None,
        u_features=u_features,
        z_features=z_features,
        reference_batch=REFERENCE_BATCH,
        gaps=gaps,
        augment=masking if gaps else None,
    )


def train(
    design: Design, rows: Observations, held: Observations, steps: int | None, **options: Any
) -> tuple[FPVAE, History]:
    """Train on ``rows``, which are in random order; stop and calibrate on ``held``."""
    total = len(rows.x)
    # With references in this share of the rows, every row in a step has the same weight.
    count = min(MAX_REFERENCES, math.ceil(total * REFERENCE_BATCH / (REFERENCE_BATCH + BATCH_SIZE)))
    vae = build(design, take_rows(rows, slice(count)), total - count)
    steps = steps or design.steps(total)
    warmup = min(WARMUP, steps // 5)
    epochs = math.ceil(steps / math.ceil((total - count) / BATCH_SIZE))

    def anneal(step: int) -> None:
        vae.kl_weight = kl_weight(step / steps)

    @torch.no_grad()
    def validation_loss(epoch: int) -> float:
        posterior = Posterior(vae, torch.Generator().manual_seed(0), references=256)
        return -posterior.log_prob(vae.conform(*held), count=12).mean().item()

    history = fit(
        vae,
        take_rows(rows, slice(count, None)).packed,
        validation=validation_loss,
        epochs=epochs,
        batch_size=BATCH_SIZE,
        learning_rate=LEARNING_RATE,
        warmup=warmup,
        before_step=anneal,
        validate_every=max(1, epochs // min(15, math.ceil(steps / 100))),
        patience=4,
        **options,
    )
    vae.cpu().set_reference(*take_rows(rows, slice(MAX_REFERENCES)), calibrate=False)
    vae.calibrate(*held)
    return vae.eval(), history
