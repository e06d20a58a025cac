"""What the FNP and the FP-VAE share: a Normal u and z for each row, and the graph in u."""

import math
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from pyroflow.core.checks import check_count, check_positive
from pyroflow.core.pending import Pending
from pyroflow.core.rows import Rows, blocks, count_rows, in_blocks, map_rows, take_rows
from pyroflow.processes import graphs
from pyroflow.processes.distributions import DiagonalNormal, Edges
from pyroflow.processes.free_bits import KLWeight
from pyroflow.processes.reference import tensors_of
from pyroflow.processes.referencing import Connectivity, Parents, ReferenceModel
from pyroflow.processes.step import Step

BLOCK_ENTRIES = 2**20
Z_SITES = "reference_z", "z"


class Encoding(NamedTuple):
    """Means and log-scales of some points' u, ``(N, 2 U)``, and z, ``(N, 2 Z)``."""

    u: Tensor
    z: Tensor


class Nodes(NamedTuple):
    """The references or some leaves: their plate, their u, and their edges to the references."""

    plate: pyro.plate
    u: Tensor
    edges: Tensor


class ReferenceProcess(ReferenceModel):
    """The subclasses document the arguments."""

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
        super().__init__(encoder, reference_x, prefix, name, gaps)
        self.num_data = check_count("num_data", num_data, 0)
        self.u_features = check_count("u_features", u_features)
        self.z_features = check_count("z_features", z_features)
        self.temperature = check_positive("temperature", temperature, or_zero=True)
        like, width = self._like_encoder, self._example()[1].shape[1]
        self.posterior = nn.Linear(width, 2 * (u_features + z_features)).to(like)
        with torch.no_grad():
            self.posterior.bias[u_features : 2 * u_features] -= 2  # noisy u would start unlinked
        self.log_bandwidth = nn.Parameter(like.new_tensor(0.5 * math.log(u_features)))
        self.multiplier = KLWeight(free_bits).to(like)

    @property
    def reference_x(self) -> Rows:
        return self.reference.rows

    def derived_arguments(self) -> dict[str, Any]:
        return super().derived_arguments() | {"free_bits": self.multiplier.free_bits}

    @property
    def kl_weight(self) -> float:
        """The multiplier on the KL terms in training. Set it, from 0 upward, to anneal."""
        return float(self.multiplier.value)

    @kl_weight.setter
    def kl_weight(self, value: float) -> None:
        self.multiplier.value.fill_(check_positive("kl_weight", value, or_zero=True))

    def check_training_data(self, data: Rows) -> None:
        self.reference.check_apart_from(data)

    @torch.no_grad()
    def parents(self, x: Rows, k: int = 5) -> Parents:
        """The ``k`` most probable parents of each row, as positions in the reference set."""
        self.register()
        self.check_k(k)
        reference, leaves = self._encode_for_prediction(self._conform(x))

        def best(part: slice) -> Any:
            log_probs = self._parent_log_probs(reference, take_rows(leaves, part))
            return log_probs.nan_to_num(-1e30).topk(k)  # NaN is the overflow of a remote row

        size = BLOCK_ENTRIES // reference.u.numel()
        log_probabilities, indices = in_blocks(best, len(leaves.u), size)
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
            for part in blocks(len(u), BLOCK_ENTRIES // count):
                edges = Edges(u[part], u[:count], self._bandwidth()).probs
                edges.diagonal(part.start).zero_()
                no_parent[part] += (1 - edges).prod(1) / num_samples
                children += edges.sum(0) / num_samples
        return Connectivity(no_parent[count:], children)

    def graph(
        self, step: Step, of_references: Any, of_leaves: Any = None, *, same_u: bool
    ) -> list[Nodes]:
        """Sample u and G for the references, and then u and A for any leaves.

        Args:
            step: The call of a model or guide.
            of_references: The distribution of their u.
            of_leaves: Likewise, unless the leaves have no sites.
            same_u: Whether the model and the guide both draw u from these.
        """
        relaxed = step.is_guide and not step.predicting
        kernel = step.once("bandwidth", self._bandwidth), self.temperature * relaxed

        def nodes(plate: pyro.plate, names: tuple[str, str], of_u: Any, parents: Any) -> Nodes:
            with plate:
                with nullcontext() if same_u else self._kl_weighted(step):
                    u = (step.shared if same_u else step.sample)(names[0], of_u)
                return Nodes(plate, u, step.shared(names[1], Edges(u, parents, *kernel)))

        plate = step.plate("reference", self.reference.count, of_references.batch_shape[0])
        references = nodes(plate, ("reference_u", "G"), of_references, None)
        if of_leaves is None:
            return [references]
        plate = step.plate("leaves", self.num_data, of_leaves.batch_shape[0])
        return [references, nodes(plate, ("u", "A"), of_leaves, references.u)]

    def _guide(self, step: Step, *encodings: Encoding, same_u: bool) -> None:
        """The graph and q(z | x), for the references and any leaves."""
        nodes = self.graph(step, *(DiagonalNormal(each.u) for each in encodings), same_u=same_u)
        with self._kl_weighted(step):
            for name, own, encoding in zip(Z_SITES, nodes, encodings, strict=False):
                with own.plate:
                    step.sample(name, DiagonalNormal(encoding.z))

    @property
    def _like(self) -> Tensor:
        return self.log_bandwidth

    def _parent_log_probs(self, reference: Encoding, leaves: Encoding) -> Tensor:
        """``(N, R)``: each edge's probability, with the noise in u integrated out."""
        loc_reference, log_scale_reference = reference.u.chunk(2, -1)
        loc, log_scale = leaves.u[:, None].chunk(2, -1)
        variance = (2 * log_scale).exp() + (2 * log_scale_reference).exp()
        return graphs.log_expected_kernel(loc - loc_reference, variance, self._bandwidth())

    def _kl_weighted(self, step: Step) -> AbstractContextManager[Any]:
        return step.scale(step.once("kl_weight", self.multiplier.current))

    def _bandwidth(self) -> Tensor:
        return self.log_bandwidth.exp()

    def _adapt_kl_weight(self, step: Step, *priors: Distribution) -> None:
        """If this step trains, move the KL weight by its mean KL per dimension of z."""
        if step.guide_sites and self.multiplier.adapting:
            kl = []
            for name, prior in zip(Z_SITES, priors, strict=True):
                site = step.guide_sites[self.prefix + name]
                if (z := site["value"]).numel():
                    kl.append((site["fn"].log_prob(z) - prior.log_prob(z)).detach())
            weight = self.multiplier.adapted(torch.cat(kl, -1).mean() / self.z_features)
            latents = (site["value"] for site in step.guide_sites.values())
            Pending({self.multiplier.value: weight}).write_on_backward(*latents)

    def _encode_for_training(self, x: Rows) -> tuple[Encoding, Encoding]:
        encoded = self._encode(self._after(self.reference.rows, x))
        reference, leaves = encoded.tensor_split([self.reference.count])
        return self._split(reference), self._split(leaves)

    def _after(self, references: Rows, x: Rows) -> Rows:
        """The references and then a batch of leaves, so that one call encodes both."""
        if (batch := count_rows("x", x)) > self.num_data:
            raise ValueError(
                f"x has {batch} rows, but num_data is {self.num_data}. Set num_data to the "
                "number of training rows outside the reference set."
            )
        return map_rows(lambda *parts: torch.cat(parts), references, x)

    def _encode_for_prediction(self, x: Rows | None) -> tuple[Encoding, Encoding]:
        return self._split(self._encoded_reference()), self._encode_leaves(x)

    def _encode_leaves(self, x: Rows | None) -> Encoding:
        if x is None or not count_rows("x", x):
            return self._split(self.log_bandwidth.new_empty(0, self.posterior.out_features))
        return self._split(self._encode_in_blocks(x))

    def _encoded_reference(self) -> Tensor:
        encode = partial(self._encode_in_blocks, self.reference.rows)
        if torch.is_grad_enabled():
            return encode()
        return self._cache.get(tensors_of(self.encoder, self.posterior, self.reference), encode)

    def _encode_in_blocks(self, x: Rows) -> Tensor:
        return self._in_blocks(lambda rows: [self._encode(rows)], x)[0]

    def _encode(self, x: Rows) -> Tensor:
        return self.posterior(self._features(x))

    def _split(self, encoded: Tensor) -> Encoding:
        return Encoding(*encoded.split([2 * self.u_features, 2 * self.z_features], -1))
