"""What the FNP and the FP-VAE share: an encoder, a reference set and a graph over it."""

import math
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyroflow.core.checks import check_count, check_finite, check_positive
from pyroflow.core.modes import evaluating
from pyroflow.core.module import Module
from pyroflow.core.pending import Pending
from pyroflow.core.rows import Rows, blocks, collect, count_rows, map_rows, take_rows
from pyroflow.nn.images import laid_out_for
from pyroflow.processes import graphs
from pyroflow.processes.distributions import DiagonalNormal, Edges
from pyroflow.processes.free_bits import KLWeight
from pyroflow.processes.reference import ReferenceCache, StoredRows, tensors_of
from pyroflow.processes.step import Step

BLOCK_ROWS = 1024
BLOCK_ENTRIES = 2**20


class Encoding(NamedTuple):
    """Means and log-scales of some points' u, ``(N, 2 U)``, and z, ``(N, 2 Z)``."""

    u: Tensor
    z: Tensor


class Parents(NamedTuple):
    """For each row, positions in the reference set and their probabilities, both ``(N, k)``."""

    indices: Tensor
    probabilities: Tensor


class Connectivity(NamedTuple):
    """Some rows' chances of no parent, and each reference's expected number of children.

    Children are counted among those rows and the other references.
    """

    no_parent: Tensor
    children: Tensor


class ReferenceProcess(Module):
    """Base of the models on a reference set. The subclasses document the arguments."""

    def __init__(
        self,
        encoder: nn.Module,
        reference_x: Rows,
        *,
        num_data: int,
        u_features: int,
        z_features: int,
        temperature: float,
        free_bits: float,
        prefix: str,
        name: str | None,
        gaps: bool = False,
    ) -> None:
        super().__init__(name)
        if not isinstance(encoder, nn.Module):
            raise TypeError(f"encoder is a {type(encoder).__name__}. Pass a torch.nn.Module.")
        self.num_data = check_count("num_data", num_data, 0)
        self.u_features = check_count("u_features", u_features)
        self.z_features = check_count("z_features", z_features)
        self.temperature = check_positive("temperature", temperature, or_zero=True)
        self.prefix = prefix
        self.encoder = encoder
        like = next(encoder.parameters(), torch.empty(0)).detach()
        self.reference = StoredRows("reference_x", reference_x, like.dtype, gaps).to(like.device)
        self.posterior = nn.Linear(self._encoder_width(), 2 * (u_features + z_features)).to(like)
        with torch.no_grad():
            self.posterior.bias[u_features : 2 * u_features] -= 2  # noisy u would start unlinked
        self.log_bandwidth = nn.Parameter(like.new_tensor(0.5 * math.log(u_features)))
        self.multiplier = KLWeight(free_bits).to(like)
        self._cache = ReferenceCache()

    @property
    def reference_x(self) -> Rows:
        return self.reference.rows

    def derived_arguments(self) -> dict[str, Any]:
        return {"reference_x": self.reference.named_rows, "free_bits": self.multiplier.free_bits}

    @property
    def kl_weight(self) -> float:
        """The multiplier on the KL terms in training. Set it, from 0 upward, to anneal."""
        return float(self.multiplier.value)

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self.multiplier.value.fill_(check_positive("kl_weight", value, or_zero=True))

    @torch.no_grad()
    def parents(self, x: Rows, k: int = 5) -> Parents:
        """The ``k`` most probable parents of each row, as positions in the reference set."""
        self.register()
        self.check_k(k)
        reference, leaves = self._encode_for_prediction(self._conform(x))
        found = (
            # Only the overflow of a row that is far from everything gives NaN.
            self._parent_log_probs(reference, take_rows(leaves, part)).nan_to_num(-1e30).topk(k)
            for part in blocks(len(leaves.u), max(1, BLOCK_ENTRIES // reference.u.numel()))
        )
        log_probabilities, indices = collect(found, len(leaves.u))
        return Parents(indices, log_probabilities.exp())

    @torch.no_grad()
    def encode(self, x: Rows) -> Encoding:
        """The means and log-scales of each row's u and z."""
        self.register()
        return self._encode_for_prediction(self._conform(x))[1]

    def embed(self, x: Rows) -> Tensor:
        """The mean of each row's u."""
        return self.encode(x).u[:, : self.u_features]

    @torch.no_grad()
    def mean_dag(self) -> tuple[Tensor, Tensor]:
        """The means of the references' u, and the probability that column j is row i's parent."""
        u = self.embed(self.reference.rows)
        return u, Edges(u, None, self._bandwidth()).probs

    @torch.no_grad()
    def connectivity(self, x: Rows, num_samples: int = 8) -> Connectivity:
        """How the rows and the references link up, over draws of u."""
        reference, count = self.encode(self.reference.rows).u, self.reference.count
        every = torch.cat([reference, self.encode(x).u])
        no_parent, children = every.new_zeros(len(every)), every.new_zeros(count)
        for u in DiagonalNormal(every).sample((num_samples,)):
            for part in blocks(len(u), max(1, BLOCK_ENTRIES // count)):
                edges = Edges(u[part], u[:count], self._bandwidth()).probs
                edges.diagonal(part.start).zero_()
                no_parent[part] += (1 - edges).prod(1) / num_samples
                children += edges.sum(0) / num_samples
        return Connectivity(no_parent[count:], children)

    def check_k(self, k: int) -> None:
        """Refuse a number of parents that the references cannot supply."""
        if check_count("k", k) > self.reference.count:
            raise ValueError(f"k is {k}. Pass at most the {self.reference.count} references.")

    def _parent_log_probs(self, reference: Encoding, leaves: Encoding) -> Tensor:
        """``(N, R)``: each edge's probability, with the noise in u integrated out."""
        loc_reference, log_scale_reference = reference.u.chunk(2, -1)
        loc, log_scale = leaves.u[:, None].chunk(2, -1)
        variance = (2 * log_scale).exp() + (2 * log_scale_reference).exp()
        return graphs.log_expected_kernel(loc - loc_reference, variance, self._bandwidth())

    def _begin(self, x: Rows | None, *, is_guide: bool) -> tuple[Step, Encoding, Encoding]:
        """Start a call of the model or guide: its step, and the references' and x's encodings."""
        step = Step(self, self.prefix, is_guide=is_guide)
        encode = self._encode_for_prediction if step.predicting else self._encode_for_training
        return step, *step.once("encoding", lambda: encode(None if x is None else self._conform(x)))

    def _plates(
        self, step: Step, rows: int, references: int | None = None
    ) -> tuple[pyro.plate, pyro.plate]:
        count = self.reference.count
        reference_plate = step.plate("reference", count, references or count)
        return reference_plate, step.plate("leaves", self.num_data, rows)

    def _weighted(self, step: Step) -> AbstractContextManager[Any]:
        return step.scale(step.once("kl_weight", self.multiplier.current))

    def _dag(self, step: Step, u_reference: Tensor) -> Edges:
        return self._bipartite(step, u_reference, None)

    def _bipartite(self, step: Step, u: Tensor, u_reference: Tensor | None) -> Edges:
        relaxed = step.is_guide and not step.predicting
        return Edges(u, u_reference, self._bandwidth(), self.temperature if relaxed else 0.0)

    def _bandwidth(self) -> Tensor:
        return self.log_bandwidth.exp()

    def _adapt(self, step: Step, priors: dict[str, Distribution]) -> None:
        """If this step trains, move the KL weight by its mean KL per dimension of z."""
        if step.guide_sites and self.multiplier.adapting:
            kl = []
            for name, prior in priors.items():
                site = step.guide_sites[self.prefix + name]
                if (z := site["value"]).numel():
                    kl.append((site["fn"].log_prob(z) - prior.log_prob(z)).detach())
            weight = self.multiplier.adapted(torch.cat(kl, -1).mean() / self.z_features)
            latents = (site["value"] for site in step.guide_sites.values())
            Pending({self.multiplier.value: weight}).write_on_backward(*latents)

    def _conform(self, x: Rows) -> Rows:
        return self.reference.conform("x", x, self.log_bandwidth.dtype)

    def _store_like_reference(self, x: Rows) -> StoredRows:
        like = self.log_bandwidth
        x = self.reference.conform("reference_x", x, like.dtype)
        return StoredRows("reference_x", x, like.dtype, self.reference.gaps).to(like.device)

    def _encode_for_training(self, x: Rows | None) -> tuple[Encoding, Encoding]:
        rows, count = self.reference.rows, self.reference.count
        encoded = self._encode(rows if x is None else self._after(rows, x))
        return self._split(encoded[:count]), self._split(encoded[count:])

    def _after(self, references: Rows, x: Rows) -> Rows:
        """The references and then a batch of leaves, so that one call encodes both."""
        if (batch := count_rows("x", x)) > self.num_data:
            raise ValueError(
                f"x has {batch} rows, but num_data is {self.num_data}. Set num_data to the "
                "number of training rows outside the reference set."
            )
        return map_rows(lambda *parts: torch.cat(parts), references, x)

    def _encode_for_prediction(self, x: Rows | None) -> tuple[Encoding, Encoding]:
        with evaluating(self.encoder):
            return self._split(self._encoded_reference()), self._encode_leaves(x)

    def _encode_leaves(self, x: Rows | None) -> Encoding:
        if x is None or not count_rows("x", x):
            return self._split(self.log_bandwidth.new_empty(0, self.posterior.out_features))
        return self._split(self._encode_in_blocks(x))

    def _encoded_reference(self) -> Tensor:
        if torch.is_grad_enabled():
            return self._encode_in_blocks(self.reference.rows)
        sources = tensors_of(self.encoder, self.posterior, self.reference)
        if (encoded := self._cache.get(sources)) is None:
            encoded = self._encode_in_blocks(self.reference.rows)
            self._cache.put(sources, encoded)
        return encoded

    def _encode_in_blocks(self, x: Rows) -> Tensor:
        parts = blocks(rows := count_rows("x", x), BLOCK_ROWS)
        return collect(([self._encode(take_rows(x, part))] for part in parts), rows)[0]

    def _encode(self, x: Rows) -> Tensor:
        encoded = self.posterior(self._features(x))
        check_finite("The encoder's output (is x standardised? did training diverge?)", encoded)
        return encoded

    def _features(self, x: Rows) -> Any:
        return self.encoder(laid_out_for(self.encoder, x))

    def _split(self, encoded: Tensor) -> Encoding:
        return Encoding(*encoded.split([2 * self.u_features, 2 * self.z_features], -1))

    def _encoder_width(self) -> int:
        some = take_rows(self.reference.rows, slice(2))
        with torch.no_grad(), evaluating(self.encoder):
            output = self._features(some)
        shape = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if not isinstance(shape, tuple) or shape[:-1] != (count_rows("x", some),):
            raise ValueError(
                f"encoder returned {shape} for {count_rows('x', some)} rows. "
                "It must return one tensor of shape (rows, features)."
            )
        return output.shape[1]
