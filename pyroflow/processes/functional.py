"""The Functional Neural Process up to z: everything but the likelihood."""

from typing import Any, NamedTuple

import pyro
import torch
from torch import Tensor, nn

from pyroflow.checks import check_count
from pyroflow.modes import is_predicting
from pyroflow.module import program_method
from pyroflow.nn.standardizer import Standardizer
from pyroflow.processes import graphs
from pyroflow.processes.distributions import diagonal_normal, parents_average
from pyroflow.processes.process import BLOCK_ENTRIES, Encoding, ReferenceProcess
from pyroflow.processes.reference import StoredRows, as_labels
from pyroflow.rows import Rows, blocks


class Latents(NamedTuple):
    """Some points' u ``(..., N, U)`` and z ``(..., N, Z)``, and the plate to observe them in."""

    u: Tensor
    z: Tensor
    plate: pyro.plate


class FunctionalProcess(ReferenceProcess):
    r"""The FNP up to z, to be called inside your own model and guide.

    .. math::
        u_i \sim p(u \mid x_i), \quad G, A \sim p(G, A \mid U), \quad
        z_i \sim p(z \mid \text{the parents' } x_j, y_j)

    A training step costs one encoder call on R + B rows and :math:`O((R + B) R)` for the graph,
    for R references and a batch of B.

    Args:
        encoder: Maps rows of x to features ``(rows, H)``.
        reference_x: The references: a tensor or array, or a dict of them.
        reference_y: Their labels, which enter their messages; ``None`` if they have none.
        num_data: The number of leaves: the training rows outside the reference set.
        classes: The number of classes if labels are classes; ``None`` if they are numbers.
        u_features: The size of the embedding u, in which the graph is drawn.
        z_features: The size of z, which sums up the parents.
        temperature: How far edges are relaxed in training; 0 for hard edges.
        free_bits: The KL of z, in nats per dimension, that its weight steers toward. With
            ``free_bits=0`` and ``temperature=0`` the loss is the exact ELBO.
        prefix: Put before every site and plate name, so that two processes can share a model.
        name: Its name in Pyro's parameter store.
    """

    def __init__(
        self,
        encoder: nn.Module,
        reference_x: Rows,
        reference_y: Rows | None = None,
        *,
        num_data: int,
        classes: int | None = None,
        u_features: int = 8,
        z_features: int = 32,
        temperature: float = 0.3,
        free_bits: float = 0.1,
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
        self.classes = None if classes is None else check_count("classes", classes, 2)
        self.labels = self._store_labels(reference_y, self.reference.count)
        if self.labels is not None:
            like, y = self.log_bandwidth, self.labels.rows
            self.label_units = Standardizer(y[0].numel()).to(like).observe(y.reshape(len(y), -1))
            self.label_message = nn.Linear(classes or y[0].numel(), 2 * z_features).to(like)

    @property
    def reference_y(self) -> Tensor | None:
        return None if self.labels is None else self.labels.rows

    @program_method
    def model(self, x: Rows) -> tuple[Latents, Latents]:
        """Sample u, G and z for the references and u, A and z for the rows of ``x``."""
        step, reference, leaves = self._begin(x, is_guide=False)
        reference_plate, leaves_plate = self._plates(step, len(leaves.u))
        messages = self._messages(reference)
        with reference_plate:
            u_reference = step.shared("reference_u", diagonal_normal(reference.u))
            dag = step.shared("G", self._dag(step, u_reference))
            with self._weighted(step):
                z_reference = step.sample(
                    "reference_z", p_reference := parents_average(dag, messages)
                )
        with leaves_plate:
            u = step.shared("u", diagonal_normal(leaves.u))
            edges = step.shared("A", self._bipartite(step, u, u_reference))
            with self._weighted(step):
                z = step.sample("z", p_leaves := parents_average(edges, messages))
        self._adapt(step, {"reference_z": p_reference, "z": p_leaves})
        return Latents(u_reference, z_reference, reference_plate), Latents(u, z, leaves_plate)

    @program_method
    def guide(self, x: Rows) -> None:
        """The model's own u, G and A, and q(z | x). In prediction, the references' sites only."""
        step, reference, leaves = self._begin(None if is_predicting() else x, is_guide=True)
        reference_plate, leaves_plate = self._plates(step, len(leaves.u))
        with reference_plate:
            u_reference = step.shared("reference_u", diagonal_normal(reference.u))
            step.shared("G", self._dag(step, u_reference))
            with self._weighted(step):
                step.sample("reference_z", diagonal_normal(reference.z))
        if step.predicting:
            return
        with leaves_plate:
            u = step.shared("u", diagonal_normal(leaves.u))
            step.shared("A", self._bipartite(step, u, u_reference))
            with self._weighted(step):
                step.sample("z", diagonal_normal(leaves.z))

    @torch.no_grad()
    def draw(
        self, x: Rows, num_samples: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Predictive draws of u ``(N, S, U)`` and z ``(N, S, Z)``, without Pyro's handlers.

        All rows share their noise, so a row's draws do not depend on the rows beside it. They
        are that row's marginal; for joint draws over rows use ``Predictive``.
        """
        self.register()
        check_count("num_samples", num_samples)
        reference, leaves = self._encode_for_prediction(self._conform(x))
        messages, count = self._messages(reference), self.reference.count
        noise: Any = {"generator": generator, "dtype": messages.dtype, "device": messages.device}
        u_reference = _shift(reference.u, torch.randn(num_samples, count, self.u_features, **noise))
        u = _shift(leaves.u, torch.randn(num_samples, 1, self.u_features, **noise))
        uniform = torch.rand(num_samples, 1, count, **noise)
        z = torch.randn(num_samples, 1, self.z_features, **noise).repeat(1, len(leaves.u), 1)
        for rows in blocks(len(leaves.u), size := max(1, BLOCK_ENTRIES // count)):
            for draws in blocks(num_samples, size // max(1, len(leaves.u[rows]))):
                log_p = graphs.log_kernel(u[draws, rows], u_reference[draws], self._bandwidth())
                average = graphs.average_parents(graphs.hard_edges(log_p, uniform[draws]), messages)
                z[draws, rows] = _shift(average, z[draws, rows])
        return u.transpose(0, 1), z.transpose(0, 1)

    def set_reference(self, reference_x: Rows, reference_y: Rows | None = None) -> None:
        """Replace the references, and keep the weights."""
        if (reference_y is None) != (self.labels is None):
            had = "no labels, so leave it out" if self.labels is None else "labels, so pass it too"
            raise ValueError(f"reference_y does not fit: this process was built with {had}.")
        if reference_y is not None:
            reference_y = self.conform_labels("reference_y", reference_y)
        reference = self._store_like_reference(reference_x)
        self.reference, self.labels = reference, self._store_labels(reference_y, reference.count)

    def conform_labels(self, name: str, y: Rows) -> Tensor:
        """Convert ``y``, and check it against the references' labels and the classes."""
        if self.labels is not None:
            y = self.labels.conform(name, y, self.log_bandwidth.dtype)
        return self._as_labels(name, y)

    def _messages(self, reference: Encoding) -> Tensor:
        """What each reference tells its children: a mean and log-scale of z, ``(R, 2 Z)``."""
        if (y := self.reference_y) is None:
            return reference.z
        if self.classes is None:
            return reference.z + self.label_message(self.label_units(y.reshape(len(y), -1)))
        return reference.z + self.label_message(
            nn.functional.one_hot(y, self.classes).to(reference.z)
        )

    def _store_labels(self, y: Rows | None, count: int) -> StoredRows | None:
        if y is None:
            return None
        like = self.log_bandwidth
        labels = StoredRows("reference_y", self._as_labels("reference_y", y), like.dtype)
        if labels.count != count:
            raise ValueError(
                f"reference_y has {labels.count} rows but reference_x has {count}. "
                "Pass one label for each reference."
            )
        return labels.to(like.device)

    def _as_labels(self, name: str, y: Rows) -> Tensor:
        return as_labels(name, y, self.classes, self.log_bandwidth.dtype)


def _shift(parameters: Tensor, noise: Tensor) -> Tensor:
    loc, log_scale = parameters.chunk(2, -1)
    return torch.addcmul(loc, log_scale.exp(), noise)
