"""The Functional Process VAE: the FNP's graph as the prior of a variational autoencoder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, check_positive, check_size
from pyroflow.core.modes import predicting
from pyroflow.core.module import program_method
from pyroflow.core.rows import Rows, as_tensors, count_rows, map_rows, row_keys, take_rows
from pyroflow.processes.calibrated import CalibratedPrior, Calibration, calibrate
from pyroflow.processes.conditionals import call, check_event_shape, join, learn_units, try_out
from pyroflow.processes.distributions import DiagonalNormal, Edges, ParentsMixture, WithGaps
from pyroflow.processes.kernels import Codes, Kernels
from pyroflow.processes.observations import Observations, check_matching, gather
from pyroflow.processes.posterior import Posterior
from pyroflow.processes.process import BLOCK_ENTRIES, Encoding, ReferenceProcess
from pyroflow.processes.reference import ReferenceCache
from pyroflow.processes.referencing import Parents
from pyroflow.processes.step import Step


class _Batch(NamedTuple):
    """One step's references and leaves, and the encodings of both."""

    references: Observations
    leaves: Observations
    of_references: Encoding
    of_leaves: Encoding


class FPVAE(ReferenceProcess):
    r"""A VAE whose z is drawn near the codes of a point's parents among the references.

    The FNP's authors name this model without giving equations; these are our reconstruction.

    .. math::
        u_i \sim p(u), \quad G, A \sim p(G, A \mid U), \quad
        z_i \sim p(z \mid \text{the parents' } x_j), \quad x_i \sim p(x \mid z_i, u_i)

    :math:`p(z \mid \cdot)` is a mixture with one Normal per parent and a small N(0, I). The guide
    is :math:`q(u_i \mid x_i) q(z_i \mid x_i) p(G, A \mid U)`. Wrap the model in
    :func:`~pyroflow.matching` if the prior or the decoder is a flow. After training,
    :meth:`calibrate` gives new rows a better prior.

    Args:
        encoder: Maps rows of x to features ``(rows, H)``. It gets any covariates as a second
            argument, and x divided by any exposure.
        decoder: A conditional over x: a head from :mod:`pyroflow.nn`, a ``Flow``, or any module
            that maps a context to a distribution. Its context is z, u and any covariates.
        reference_x: The references, a tensor or array.
        num_data: The number of leaves: the training rows outside the reference set.
        reference_covariates: The references' covariates ``(R, C)``, if rows have any.
        reference_exposure: The references' exposures ``(R,)``, which multiply the mean of a
            :class:`~pyroflow.nn.CountHead`.
        prior: A ``Flow(u_features)``, or any module that returns p(u); ``None`` for N(0, I).
        u_features: The size of the embedding u, in which the graph is drawn.
        z_features: The size of z.
        reference_batch: Train each step on so many references, drawn at random; all by default.
        gaps: Let x hold NaN for unknown entries. They reach the encoder as they are, and the
            decoder's entries must be independent.
        augment: Applied to x in each training step, references included, such as
            ``torch.bernoulli`` for grey pixels.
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
        reference_covariates: Rows | None = None,
        reference_exposure: Rows | None = None,
        prior: nn.Module | None = None,
        u_features: int = 8,
        z_features: int = 32,
        reference_batch: int | None = None,
        gaps: bool = False,
        augment: Callable[[Tensor], Tensor] | None = None,
        temperature: float = 0.3,
        free_bits: float = 0.0,
        prefix: str = "",
        name: str | None = None,
    ) -> None:
        super().__init__(
            encoder,
            gather("reference_", reference_x, reference_covariates, reference_exposure),
            num_data=num_data,
            u_features=u_features,
            z_features=z_features,
            temperature=temperature,
            free_bits=free_bits,
            prefix=prefix,
            name=name,
            gaps=gaps,
        )
        if reference_batch is not None:
            check_count("reference_batch", reference_batch)
        self.decoder, self.prior = decoder, prior
        self.reference_batch, self.augment = reference_batch, augment
        references = self._references
        self._check_conditionals(references)
        self.message = nn.Linear(2 * z_features, 2 * z_features).to(self.log_bandwidth)
        for tensor in self.message.parameters():
            nn.init.zeros_(tensor)
        rates = references.rates
        learn_units(decoder, rates.where(~rates.isnan(), rates.nanmean(0)) if gaps else rates)
        self.calibration, self._kernels = Calibration().to(self.log_bandwidth), ReferenceCache()

    @property
    def reference_x(self) -> Tensor:
        return self._references.x

    def derived_arguments(self) -> dict[str, Any]:
        parts = Observations.of(self.reference.named_rows)._asdict()
        references = {f"reference_{name}": part for name, part in parts.items()}
        return super().derived_arguments() | references | {"gaps": self.reference.gaps}

    @property
    def _references(self) -> Observations:
        return Observations.of(self.reference.rows)

    @program_method
    def model(
        self,
        x: Rows | None = None,
        covariates: Rows | None = None,
        exposure: Rows | None = None,
        *,
        size: int = 1,
    ) -> Tensor:
        """Score the references and the rows of ``x``; without ``x``, draw ``size`` new rows."""
        with predicting(x is None):
            step = Step(self, self.prefix, is_guide=False)
            batch = self._batch(step, x, covariates, exposure)
            is_calibrated = step.predicting and self.calibration.done
            model = self._calibrated_model if is_calibrated else self._graph_model
            return model(step, batch, batch.leaves.rows(size))

    @program_method
    def guide(
        self,
        x: Rows | None = None,
        covariates: Rows | None = None,
        exposure: Rows | None = None,
        *,
        size: int = 1,
    ) -> None:
        """q(u | x), the model's own G and A, and q(z | x). Without ``x``, the references' only."""
        with predicting(x is None):
            step = Step(self, self.prefix, is_guide=True)
            batch = self._batch(step, x, covariates, exposure)
            if not (step.predicting and self.calibration.done):
                encodings = [batch.of_references, batch.of_leaves][: 1 if x is None else 2]
                self._guide(step, *encodings, same_u=False)
            elif x is not None:
                with step.plate("leaves", self.num_data, len(batch.of_leaves.u)):
                    step.sample("u", DiagonalNormal(batch.of_leaves.u))
                    step.sample("z", DiagonalNormal(batch.of_leaves.z))

    def _graph_model(self, step: Step, batch: _Batch, rows: int) -> Tensor:
        prior, messages = self._prior(), self._messages(batch.of_references.z)
        of_u = prior.expand([len(messages)]), prior.expand([rows])
        references, leaves = self.graph(step, *of_u, same_u=False)
        with references.plate:
            with self._kl_weighted(step):
                p_reference = ParentsMixture(references.edges, messages)
                z = step.sample("reference_z", p_reference)
            observed = batch.references.x
            if step.predicting and self.augment is not None:  # as in training, to be in support
                observed = self.augment(observed)
            step.sample("reference_x", self.decode(references.u, z, batch.references), observed)
        with leaves.plate:
            with self._kl_weighted(step):
                z = step.sample("z", p_leaves := ParentsMixture(leaves.edges, messages))
            x = step.sample("x", self.decode(leaves.u, z, batch.leaves), batch.leaves.x)
        self._adapt_kl_weight(step, p_reference, p_leaves)
        return x

    def _calibrated_model(self, step: Step, batch: _Batch, rows: int) -> Tensor:
        prior = self.calibrated_prior()
        with step.plate("leaves", rows, rows):
            u = step.sample("u", prior.of_u())
            z = step.sample("z", prior.of_z(u))
            return step.sample("x", self.decode(u, z, batch.leaves), batch.leaves.x)

    @torch.no_grad()
    def generate(
        self,
        size: int,
        covariates: Rows | None = None,
        exposure: Rows | None = None,
        *,
        like: Rows | None = None,
        spread: float = 0.5,
        generator: torch.Generator | None = None,
    ) -> dist.TorchDistribution:
        """The decoder's distribution for ``size`` new points: take its ``sample()`` or ``mean``.

        Args:
            size: The number of points.
            covariates: The covariates of each point, or of one for all.
            exposure: Likewise.
            like: Examples, as x or ``(x, covariates, exposure)``. Point i is a variation on example
                i, going round as often as it takes, and by default has its covariates.
            spread: How far a variation strays, as a share of the spread of nearby references.
            generator: Draws the latents of variations, and of a calibrated model.
        """
        self.register()
        check_size("size", size, self.reference_x[0].numel())
        with predicting():
            if like is not None:
                examples = self.conform(*(like if isinstance(like, tuple) else (like,)))
                if examples.x is None or not (count := len(examples.x)):
                    raise ValueError("like has no rows. Pass at least one example.")
                index = torch.arange(size, device=examples.x.device) % count
                spread = check_positive("spread", spread, or_zero=True)
                u, z = self.calibrated_prior().vary(self.codes(examples), index, spread, generator)
                if covariates is None and exposure is None:
                    return self.decode(u, z, take_rows(examples, index)._replace(x=None))
            elif self.calibration.done:
                u, z = self.calibrated_prior().draw(size, generator)
            else:
                reference, _ = self._encode_for_prediction(None)
                u = self._prior().sample((size,))
                u_reference, messages = (
                    DiagonalNormal(reference.u).sample(),
                    self._messages(reference.z),
                )
                parts = u.split(max(1, BLOCK_ENTRIES // len(messages)))
                edges = (Edges(part, u_reference, self._bandwidth()).sample() for part in parts)
                z = torch.cat([ParentsMixture(part, messages).sample() for part in edges])
            given = self.conform(None, covariates, exposure)
            if given.rows(size) != size:
                raise ValueError(f"size is {size}, but there are covariates for more rows.")
            return self.decode(u, z, given)

    def calibrate(
        self, x: Rows | None = None, covariates: Rows | None = None, exposure: Rows | None = None
    ) -> None:
        """Fit the prior of new rows to the references, with no change to the networks.

        Predictions then use a mixture over u and z with one component for each reference. Its
        widths come from the held-out rows ``x``, or else from cross-validation on the references.
        """
        with torch.no_grad(), predicting():
            held = None if x is None else self.codes(self.conform(x, covariates, exposure))
            calibrate(self.calibration, self.calibrated_prior(), held)

    def set_reference(
        self,
        reference_x: Rows,
        reference_covariates: Rows | None = None,
        reference_exposure: Rows | None = None,
        *,
        calibrate: bool = True,
    ) -> None:
        """Replace the references, keep the weights, and :meth:`calibrate` unless told not to."""
        rows = gather("reference_", reference_x, reference_covariates, reference_exposure)
        check_matching(Observations.of(rows)[1:], self._references[1:])
        self.reference = self._as_reference(rows)
        if calibrate:
            self.calibrate()

    @torch.no_grad()
    def parents(
        self, x: Rows, k: int = 5, covariates: Rows | None = None, exposure: Rows | None = None
    ) -> Parents:
        """The ``k`` references most likely to have produced each row's code, by position."""
        count_rows("x", as_tensors("x", x))
        rows = self.conform(x, covariates, exposure)
        if not self.calibration.done:
            return super().parents(rows.packed, k)
        return Posterior(self, torch.Generator().manual_seed(0)).parents(rows, k)

    @torch.no_grad()
    def impute(
        self,
        x: Rows,
        covariates: Rows | None = None,
        exposure: Rows | None = None,
        *,
        num_samples: int = 20,
    ) -> Tensor:
        """Draws of the rows ``x`` with their NaN filled in: ``(num_samples, *x.shape)``.

        The model needs ``gaps=True``, and must have met such gaps in training.
        """
        rows = self.conform(x, covariates, exposure)
        return Posterior(self).complete(
            rows, count=check_size("num_samples", num_samples, rows.x.numel())
        )

    def conform(
        self, x: Rows | None, covariates: Rows | None = None, exposure: Rows | None = None
    ) -> Observations:
        """Rows as tensors, checked against the references."""
        rows = gather("", x, covariates, exposure)
        check_matching((covariates, exposure), self._references[1:])
        like = self.log_bandwidth
        if x is not None:
            rows = self._conform(rows)
        return map_rows(lambda part: part.to(like), Observations.of(rows))

    @torch.no_grad()
    def codes(self, rows: Observations | None = None) -> Codes:
        """The latents of ``rows``, or of the references: u and then z."""
        encoded = self._encoded_reference() if rows is None else self._encode_in_blocks(rows.packed)
        return self._as_codes(self._split(encoded))

    @torch.no_grad()
    def calibrated_prior(self, references: int | None = None) -> CalibratedPrior:
        """The prior that :meth:`calibrate` fits, on all the references or on the first so many."""
        self.register()
        widths, first = self.calibration.widths, take_rows(self.reference.rows, slice(references))
        codes = self.codes(None if references is None else Observations.of(first))
        kernels, keys = self._kernels.get(
            [*codes],
            lambda: (Kernels.around(codes, widths), row_keys(Observations.of(first).x).sort()),
        )
        learned = None if self.prior is None else call(self.prior)
        uses_learned = learned is not None and bool(self.calibration.keeps_prior)
        return CalibratedPrior(
            kernels.with_widths(widths), keys, self.u_features, learned, uses_learned
        )

    def decode(self, u: Tensor, z: Tensor, rows: Observations) -> dist.TorchDistribution:
        """p(x | z, u) with the covariates and exposures of ``rows``."""
        context = join(z, u) if rows.covariates is None else join(z, u, rows.covariates)
        exposure = () if rows.exposure is None else (rows.exposure,)
        distribution = call(self.decoder, context, *exposure)
        return (
            WithGaps(distribution) if self.reference.gaps and rows.x is not None else distribution
        )

    def _batch(self, step: Step, *arguments: Rows | None) -> _Batch:
        prepare = self._prediction_batch if step.predicting else self._training_batch
        return step.once("encoding", lambda: prepare(self.conform(*arguments)))

    def _prediction_batch(self, leaves: Observations) -> _Batch:
        encodings = self._encode_for_prediction(None if leaves.x is None else leaves.packed)
        references = map_rows(lambda part: part.to(self._like), self._references)
        return _Batch(references, leaves, *encodings)

    def _training_batch(self, leaves: Observations) -> _Batch:
        references, count = self.reference.rows, self.reference.count
        if self.reference_batch is not None and self.reference_batch < count:
            references = take_rows(references, torch.randperm(count)[: self.reference_batch])
            count = self.reference_batch
        rows = Observations.of(self._after(references, leaves.packed))
        if self.augment is not None:
            rows = rows._replace(x=self.augment(rows.x))
        encoded = self._encode(rows.packed)
        parts = slice(count), slice(count, None)
        observed, encodings = [take_rows(rows, at) for at in parts], [encoded[at] for at in parts]
        return _Batch(observed[0], observed[1], *map(self._split, encodings))

    def _call_encoder(self, rows: Rows) -> Any:
        rows = Observations.of(rows)
        return self.encoder(rows.rates, *(() if rows.covariates is None else (rows.covariates,)))

    def _as_codes(self, encoding: Encoding) -> Codes:
        (u, u_log_scale), (z, z_log_scale) = (part.chunk(2, -1) for part in encoding)
        trained = self._messages(encoding.z)[:, self.z_features :]
        log_scales = [u_log_scale, z_log_scale], [torch.zeros_like(u), trained]
        variances = ((2 * torch.cat(pair, -1)).clamp(-30, 30).exp() for pair in log_scales)
        return Codes(torch.cat([u, z], -1), *variances)

    def _parent_log_probs(self, reference: Encoding, leaves: Encoding) -> Tensor:
        """z comes from one parent, so each edge is weighed by how well it explains the row's z."""
        edges = super()._parent_log_probs(reference, leaves).exp()
        mixture = ParentsMixture(edges, self._messages(reference.z))
        return mixture.log_terms(leaves.z[:, : self.z_features]).log_softmax(-1)[:, :-1]

    def _prior(self) -> dist.TorchDistribution:
        if self.prior is None:
            return DiagonalNormal(self.log_bandwidth.new_zeros(2 * self.u_features))
        return call(self.prior)

    def _messages(self, codes: Tensor) -> Tensor:
        """Each reference's component: its own q(z | x), moved and widened."""
        loc, log_scale = self.message(codes).chunk(2, -1)
        return torch.cat([codes[:, : self.z_features] + loc, log_scale], -1)

    def _check_conditionals(self, references: Observations) -> None:
        covariates = 0 if references.covariates is None else references.covariates.shape[1]
        parts = f"z_features={self.z_features} and u_features={self.u_features}"
        parts += f" and {covariates} covariates" if covariates else ""
        size = self.z_features + self.u_features + covariates
        example = try_out("decoder", self.decoder, size, parts)
        check_event_shape("reference_x", references.x, "decoder", example.event_shape)
        if self.reference.gaps:
            WithGaps(example)
        if references.exposure is not None:
            references.check_takes_exposure(self.decoder)
        if self.prior is not None:
            shape = tuple(try_out("prior", self.prior, 0, "no covariates").event_shape)
            if shape != (self.u_features,):
                raise ValueError(
                    f"prior gives values of shape {shape}, but u_features is {self.u_features}. "
                    "Make the two agree."
                )
