"""The Functional Process VAE: the FNP's graph as the prior of a variational autoencoder."""

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyroflow.checks import check_count
from pyroflow.modes import predicting
from pyroflow.module import program_method
from pyroflow.processes.conditionals import call, check_event_shape, join, learn_units, try_out
from pyroflow.processes.distributions import Edges, ParentsMixture, diagonal_normal
from pyroflow.processes.process import Encoding, ReferenceProcess
from pyroflow.rows import Rows


class FPVAE(ReferenceProcess):
    r"""A VAE whose z is drawn near the codes of a point's parents among the references.

    The FNP's authors name this model without giving equations; these are our reconstruction.

    .. math::
        u_i \sim p(u), \quad G, A \sim p(G, A \mid U), \quad
        z_i \sim p(z \mid \text{the parents' } x_j), \quad x_i \sim p(x \mid z_i, u_i)

    :math:`p(z \mid \cdot)` is a mixture with one Normal per parent and a small N(0, I). The guide
    is :math:`q(u_i \mid x_i) q(z_i \mid x_i) p(G, A \mid U)`. Wrap the model in
    :func:`~pyroflow.matching` if the prior or the decoder is a flow.

    Args:
        encoder: Maps rows of x to features ``(rows, H)``.
        decoder: A conditional over x: a head from :mod:`pyroflow.nn`, a ``Flow``, or any module
            that maps a context to a distribution. Its context is z and then u.
        reference_x: The references, a tensor or array.
        num_data: The number of leaves: the training rows outside the reference set.
        prior: A ``Flow(u_features)``, or any module that returns p(u); ``None`` for N(0, I).
        u_features: The size of the embedding u, in which the graph is drawn.
        z_features: The size of z.
        temperature: How far edges are relaxed in training; 0 for hard edges.
        free_bits: The KL of z, in nats per dimension, that the KL weight steers toward.
        prefix: Put before every site and plate name, so that two processes can share a model.
        name: Its name in Pyro's parameter store.

    >>> reference_x, x = pf.split_reference(torch.rand(50, 6).round(), 10)
    >>> decoder = pf.nn.BernoulliHead(6, context=40)
    >>> vae = FPVAE(pf.nn.MLP(6, 16), decoder, reference_x, num_data=len(x), prior=pf.Flow(8))
    >>> vae.generate(3).sample().shape
    torch.Size([3, 6])
    """

    parallel = True

    def __init__(
        self,
        encoder: nn.Module,
        decoder: nn.Module,
        reference_x: Rows,
        *,
        num_data: int,
        prior: nn.Module | None = None,
        u_features: int = 8,
        z_features: int = 32,
        temperature: float = 0.3,
        free_bits: float = 0.0,
        prefix: str = "",
        name: str | None = None,
    ) -> None:
        super().__init__(
            encoder,
            reference_x,
            num_data=num_data,
            u_features=u_features,
            z_features=z_features,
            temperature=temperature,
            free_bits=free_bits,
            prefix=prefix,
            name=name,
        )
        if not isinstance(self.reference_x, Tensor):
            kind = type(reference_x).__name__
            raise TypeError(f"reference_x is a {kind}, but a decoder gives one tensor. Pass one.")
        self.decoder, self.prior = decoder, prior
        parts = f"z_features={z_features} and u_features={u_features}"
        example = try_out("decoder", decoder, z_features + u_features, parts)
        check_event_shape("reference_x", self.reference_x, "decoder", example.event_shape)
        if prior is not None:
            shape = tuple(try_out("prior", prior, 0, "no context").event_shape)
            if shape != (u_features,):
                raise ValueError(
                    f"prior gives values of shape {shape}, but u_features is {u_features}. "
                    "Make the two agree."
                )
        self.message = nn.Linear(2 * z_features, 2 * z_features).to(self.log_bandwidth)
        for tensor in self.message.parameters():
            nn.init.zeros_(tensor)
        learn_units(decoder, self.reference_x)

    @program_method
    def model(self, x: Rows | None = None, *, size: int = 1) -> Tensor:
        """Score the references and the rows of ``x``; without ``x``, draw ``size`` new rows."""
        with predicting(x is None):
            step, reference, _ = self._begin(x, is_guide=False)
            dtype = self.log_bandwidth.dtype
            x = None if x is None else self._conform(x).to(dtype)
            rows = check_count("size", size) if x is None else len(x)
            reference_plate, leaves_plate = self._plates(step, rows)
            prior, messages = self._prior(), self._messages(reference.z)
            with reference_plate:
                with self._weighted(step):
                    u_reference = step.sample("reference_u", prior)
                dag = step.shared("G", self._dag(step, u_reference))
                with self._weighted(step):
                    z = step.sample("reference_z", p_reference := ParentsMixture(dag, messages))
                step.sample(
                    "reference_x", self._decoder(u_reference, z), self.reference_x.to(dtype)
                )
            with leaves_plate:
                with self._weighted(step):
                    u = step.sample("u", prior.expand([rows]))
                edges = step.shared("A", self._bipartite(step, u, u_reference))
                with self._weighted(step):
                    z = step.sample("z", p_leaves := ParentsMixture(edges, messages))
                x = step.sample("x", self._decoder(u, z), obs=x)
            self._adapt(step, {"reference_z": p_reference, "z": p_leaves})
            return x

    @program_method
    def guide(self, x: Rows | None = None, *, size: int = 1) -> None:
        """q(u | x), the model's own G and A, and q(z | x). Without ``x``, the references' only."""
        with predicting(x is None):
            step, reference, leaves = self._begin(x, is_guide=True)
            reference_plate, leaves_plate = self._plates(step, len(leaves.u))
            with reference_plate:
                with self._weighted(step):
                    u_reference = step.sample("reference_u", diagonal_normal(reference.u))
                step.shared("G", self._dag(step, u_reference))
                with self._weighted(step):
                    step.sample("reference_z", diagonal_normal(reference.z))
            if x is None:
                return
            with leaves_plate:
                with self._weighted(step):
                    u = step.sample("u", diagonal_normal(leaves.u))
                step.shared("A", self._bipartite(step, u, u_reference))
                with self._weighted(step):
                    step.sample("z", diagonal_normal(leaves.z))

    @torch.no_grad()
    def generate(self, size: int) -> dist.TorchDistribution:
        """The decoder's distribution for ``size`` new points: take its ``sample()`` or ``mean``."""
        self.register()
        with predicting():
            reference, _ = self._encode_for_prediction(None)
            u = self._prior().sample((check_count("size", size),))
            edges = Edges(u, diagonal_normal(reference.u).sample(), self._bandwidth()).sample()
            return self._decoder(u, ParentsMixture(edges, self._messages(reference.z)).sample())

    def set_reference(self, reference_x: Rows) -> None:
        """Replace the references, and keep the weights."""
        self.reference = self._store_like_reference(reference_x)

    def _parent_log_probs(self, reference: Encoding, leaves: Encoding) -> Tensor:
        """z comes from one parent, so each edge is weighed by how well it explains the row's z."""
        edges = super()._parent_log_probs(reference, leaves).exp()
        mixture = ParentsMixture(edges, self._messages(reference.z))
        return mixture.log_terms(leaves.z[:, : self.z_features]).log_softmax(-1)[:, :-1]

    def _prior(self) -> dist.TorchDistribution:
        if self.prior is None:
            return diagonal_normal(self.log_bandwidth.new_zeros(2 * self.u_features))
        return call(self.prior)

    def _messages(self, codes: Tensor) -> Tensor:
        """Each reference's component: its own q(z | x), moved and widened."""
        loc, log_scale = self.message(codes).chunk(2, -1)
        return torch.cat([codes[:, : self.z_features] + loc, log_scale], -1)

    def _decoder(self, u: Tensor, z: Tensor) -> dist.TorchDistribution:
        return call(self.decoder, join(z, u))
