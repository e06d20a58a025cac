"""The Functional Neural Process of Louizos, Shi, Schutte and Welling (2019)."""

import itertools
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_size
from pyroflow.core.modes import predicting
from pyroflow.core.module import Module, program_method
from pyroflow.core.rows import Rows, as_tensors, collect, count_rows
from pyroflow.processes.conditionals import (
    call,
    can_concatenate,
    check_event_shape,
    concatenate,
    join,
    learn_units,
    try_out,
)
from pyroflow.processes.functional import FunctionalProcess
from pyroflow.processes.referencing import Parents


class FNP(Module):
    r"""A network that predicts from similar training rows, and can name them.

    It adds :math:`y_i \sim p(y \mid z_i)` to a :class:`FunctionalProcess`, or
    :math:`p(y \mid z_i, u_i)` for FNP+. Under ``SVI(fnp.model, fnp.guide, ...)`` the loss is
    :math:`-(L_R + L_M)`, with only the leaves' term subsampled. Without ``y``, or under
    ``Predictive``, it predicts.

    Args:
        encoder: Maps rows of x to features ``(rows, H)``.
        likelihood: A conditional: a head from :mod:`pyroflow.nn`, a ``Flow``, or any module that
            maps a context to a distribution. Its context is z, and then u for FNP+.
        reference_x: The references: a tensor or array, or a dict of them.
        reference_y: Their targets; ``None`` if they have none.
        num_data: The number of leaves: the training rows outside the reference set.
        u_features: The size of the embedding u, in which the graph is drawn.
        z_features: The size of z, which sums up the parents.
        plus: Let the likelihood see u too. It fits better, but stays confident far from the data.
        name: Its name in Pyro's parameter store.
        **options: ``temperature``, ``free_bits`` and ``prefix`` of :class:`FunctionalProcess`.

    >>> data = torch.randn(50, 3), torch.randn(50)
    >>> (reference_x, reference_y), (x, y) = pf.split_reference(data, 10)
    >>> likelihood = pf.nn.NormalHead(context=32)
    >>> fnp = FNP(pf.nn.MLP(3, 16), likelihood, reference_x, reference_y, num_data=len(x))
    >>> fnp.predict(x).mean.shape
    torch.Size([40])
    """

    parallel = True

    def __init__(
        self,
        encoder: nn.Module,
        likelihood: nn.Module,
        reference_x: Rows,
        reference_y: Rows | None = None,
        *,
        num_data: int,
        u_features: int = 8,
        z_features: int = 32,
        plus: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(name)
        self.plus, self.likelihood = plus, likelihood
        parts = f"z_features={z_features}" + (f" and u_features={u_features}" if plus else "")
        example = try_out("likelihood", likelihood, z_features + plus * u_features, parts)
        self.target_shape = example.event_shape
        self.process = FunctionalProcess(
            encoder,
            reference_x,
            reference_y,
            num_data=num_data,
            classes=example.param_shape[-1] if isinstance(example, dist.Categorical) else None,
            u_features=u_features,
            z_features=z_features,
            **options,
        )
        if (labels := self.process.reference_y) is not None:
            check_event_shape("reference_y", labels, "likelihood", self.target_shape)
            learn_units(likelihood, labels)

    def derived_arguments(self) -> dict[str, Any]:
        own = "encoder", "reference_y", "num_data", "u_features", "z_features"
        of_process = {name: getattr(self.process, name) for name in (*own, "temperature", "prefix")}
        return of_process | self.process.derived_arguments()

    @program_method
    def model(self, x: Rows, y: Rows | None = None) -> Tensor:
        """The process, and then y for the references and for the rows of ``x``."""
        prefix, reference_y = self.process.prefix, self.process.reference_y
        if y is not None:
            y = self.process.conform_labels("y", y)
            check_event_shape("y", y, "likelihood", self.target_shape)
            count_rows("", {"x": x, "y": y})
        with predicting(y is None):
            reference, leaves = self.process.model(x)
            if reference_y is not None:
                with reference.plate:
                    likelihood = self._likelihood(reference.u, reference.z)
                    pyro.sample(prefix + "reference_y", likelihood, obs=reference_y)
            with leaves.plate:
                return pyro.sample(prefix + "y", self._likelihood(leaves.u, leaves.z), obs=y)

    @program_method
    def guide(self, x: Rows, y: Rows | None = None) -> None:
        """The process's guide; y only says whether this is training."""
        with predicting(y is None):
            self.process.guide(x)

    @torch.no_grad()
    def predict(
        self, x: Rows, num_samples: int = 100, generator: torch.Generator | None = None
    ) -> dist.TorchDistribution:
        """Each row's predictive distribution: an equal mixture over draws of u, A and z.

        It is a ``Categorical`` or ``Bernoulli`` for classes, and otherwise a ``MixtureSameFamily``.
        It agrees with ``Predictive`` and is faster. A mixture holds all its components.
        """
        self.register()
        drawn = self.process.draw_in_blocks(x, num_samples, generator)
        with predicting():
            first, rows = next(drawn), count_rows("x", as_tensors("x", x))
            components = self._likelihood(*first)
            parts = itertools.chain([components], itertools.starmap(self._likelihood, drawn))
            if isinstance(components, dist.Categorical):
                logits = collect(([part.logits.logsumexp(-2)] for part in parts), rows)[0]
                return dist.Categorical(logits=logits, validate_args=None if len(logits) else False)
            if isinstance(components, dist.Bernoulli):
                return dist.Bernoulli(collect(([part.probs.mean(-1)] for part in parts), rows)[0])
            check_size("num_samples", num_samples, rows * self.target_shape.numel())
            if can_concatenate(components):
                components = concatenate(components, parts, rows)
            else:
                check_size("num_samples", num_samples, rows * first[1].shape[-1])
                components = self._likelihood(*collect(itertools.chain([first], drawn), rows))
        equal = self.process.log_bandwidth.new_zeros(num_samples)
        weights = dist.Categorical(logits=equal).expand(components.batch_shape[:-1])
        return dist.MixtureSameFamily(weights, components)

    def parents(self, x: Rows, k: int = 5) -> Parents:
        """The ``k`` most probable parents of each row, and the probabilities of their edges."""
        return self.process.parents(x, k)

    def set_reference(self, reference_x: Rows, reference_y: Rows | None = None) -> None:
        """Replace the references, and keep the weights."""
        self.process.set_reference(reference_x, reference_y)

    def _likelihood(self, u: Tensor, z: Tensor) -> dist.TorchDistribution:
        return call(self.likelihood, join(z, u) if self.plus else z)
