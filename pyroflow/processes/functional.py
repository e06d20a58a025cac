"""The Functional Neural Process up to z: everything but the likelihood."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import pyro
import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_size
from pyroflow.core.module import program_method
from pyroflow.core.rows import Rows, as_tensors, blocks, collect, count_rows, take_rows
from pyroflow.nn.standardizer import Standardizer
from pyroflow.processes import graphs
from pyroflow.processes.distributions import DiagonalNormal, parents_average
from pyroflow.processes.process import BLOCK_ENTRIES, Encoding, ReferenceProcess
from pyroflow.processes.reference import StoredRows, as_labels
from pyroflow.processes.step import Step

BLOCK_DRAWS = 2**15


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
        step = Step(self, self.prefix, is_guide=False)
        reference, encoded = self._encodings(step, x)
        messages, of_u = self._messages(reference), map(DiagonalNormal, (reference.u, encoded.u))
        references, leaves = self.graph(step, *of_u, same_u=True)
        with self._kl_weighted(step):
            with references.plate:
                p_reference = parents_average(references.edges, messages)
                z_reference = step.sample("reference_z", p_reference)
            with leaves.plate:
                z = step.sample("z", p_leaves := parents_average(leaves.edges, messages))
        self._adapt_kl_weight(step, p_reference, p_leaves)
        of_references = Latents(references.u, z_reference, references.plate)
        return of_references, Latents(leaves.u, z, leaves.plate)

    @program_method
    def guide(self, x: Rows) -> None:
        """The model's own u, G and A, and q(z | x). In prediction, the references' sites only."""
        step = Step(self, self.prefix, is_guide=True)
        if step.predicting:
            self._guide(step, self._encode_for_prediction(None)[0], same_u=True)
        else:
            self._guide(step, *self._encodings(step, x), same_u=True)

    @torch.no_grad()
    def draw(
        self, x: Rows, num_samples: int, generator: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """Predictive draws of u ``(N, S, U)`` and z ``(N, S, Z)``, without Pyro's handlers.

        All rows share their noise, so a row's draws do not depend on the rows beside it. They
        are that row's marginal; for joint draws over rows use ``Predictive``.
        """
        rows = count_rows("x", as_tensors("x", x))
        check_size("num_samples", num_samples, rows * (self.u_features + self.z_features))
        u, z = collect(self.draw_in_blocks(x, num_samples, generator), rows)
        return u, z

    @torch.no_grad()
    def draw_in_blocks(
        self, x: Rows, num_samples: int, generator: torch.Generator | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """:meth:`draw` for a few rows at a time, so that memory does not grow with them."""
        self.register()
        x, count = self._conform(x), self.reference.count
        check_size("num_samples", num_samples, count * self.u_features)
        reference, _ = self._encode_for_prediction(None)
        messages, bandwidth = self._messages(reference), self._bandwidth()

        def noise(draw: Callable[..., Tensor], *shape: int) -> Tensor:
            device = messages.device if generator is None else generator.device
            options = {"generator": generator, "dtype": messages.dtype, "device": device}
            return draw(num_samples, *shape, **options).to(messages.device)

        u_reference = DiagonalNormal(reference.u).shift(noise(torch.randn, count, self.u_features))
        u_noise, uniform = noise(torch.randn, 1, self.u_features), noise(torch.rand, 1, count)
        z_noise = noise(torch.randn, 1, self.z_features)
        for rows in blocks(count_rows("x", x), BLOCK_DRAWS // num_samples):
            leaves = self._encode_leaves(take_rows(x, rows))
            u = DiagonalNormal(leaves.u).shift(u_noise)
            z = u.new_empty(*u.shape[:2], self.z_features)
            for draws in blocks(num_samples, BLOCK_ENTRIES // max(1, u.shape[1] * count)):
                log_p = graphs.log_kernel(u[draws], u_reference[draws], bandwidth)
                edges = graphs.hard_edges_(log_p, uniform[draws])
                z[draws] = parents_average(edges, messages).shift(z_noise[draws])
            yield u.transpose(0, 1), z.transpose(0, 1)

    def set_reference(self, reference_x: Rows, reference_y: Rows | None = None) -> None:
        """Replace the references, and keep the weights."""
        if (reference_y is None) != (self.labels is None):
            had = "no labels, so leave it out" if self.labels is None else "labels, so pass it too"
            raise ValueError(f"reference_y does not fit: this process was built with {had}.")
        if reference_y is not None:
            reference_y = self.conform_labels("reference_y", reference_y)
        reference = self._as_reference(reference_x)
        self.reference, self.labels = reference, self._store_labels(reference_y, reference.count)

    def conform_labels(self, name: str, y: Rows) -> Tensor:
        """Convert ``y``, and check it against the references' labels and the classes."""
        if self.labels is not None:
            y = self.labels.conform(name, y, self.log_bandwidth.dtype)
        return self._as_labels(name, y)

    def _encodings(self, step: Step, x: Rows) -> tuple[Encoding, Encoding]:
        encode = self._encode_for_prediction if step.predicting else self._encode_for_training
        return step.once("encoding", lambda: encode(self._conform(x)))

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
        labels = self._stored("reference_y", self._as_labels("reference_y", y))
        if labels.count != count:
            raise ValueError(
                f"reference_y has {labels.count} rows but reference_x has {count}. "
                "Pass one label for each reference."
            )
        return labels

    def _as_labels(self, name: str, y: Rows) -> Tensor:
        return as_labels(name, y, self.classes, self.log_bandwidth.dtype)
