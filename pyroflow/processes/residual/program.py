"""An FNP whose parents pass on their residuals: the program behind the FNP estimators."""

from typing import Any, NamedTuple

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from pyroflow.core.checks import check_count, checks_values
from pyroflow.core.modes import predicting
from pyroflow.core.module import program_method
from pyroflow.core.pending import Pending
from pyroflow.core.rows import Rows, as_tensors, count_rows, in_blocks, take_rows
from pyroflow.processes import neighbours
from pyroflow.processes.conditionals import check_event_shape
from pyroflow.processes.distributions import FixedEdges
from pyroflow.processes.reference import ReferenceCache, as_labels, tensors_of
from pyroflow.processes.referencing import BLOCK_ROWS, Connectivity, Parents, ReferenceModel
from pyroflow.processes.residual.calibration import Calibration, Trial
from pyroflow.processes.residual.conditional import AnyConditional
from pyroflow.processes.residual.embedding import Embedding
from pyroflow.processes.residual.forecast import (
    Forecast,
    Graph,
    apply_messages,
    forecast,
    log_no_parent,
    no_parent_fallback,
)
from pyroflow.processes.residual.outcome import Outcome
from pyroflow.processes.step import Step

SHARED_ENCODER_MEMBERS = 4
_BLOCK_PARAMETERS = 2**16  # of one member
_RISE_STEPS, _FADE_STEPS, _LEAST = 30, 300, 0.125


class _Index(NamedTuple):
    """The references as prediction needs them."""

    centre: Tensor
    scale: Tensor
    u: Tensor
    offset: Tensor
    bandwidths: Tensor
    spacing: Tensor
    messages: Tensor | None = None


class ResidualFNP(ReferenceModel):
    r"""An FNP in which each parent tells a row how the network erred on it.

    .. math::
        A_{ij} \sim \text{Bernoulli}(\exp(-|u_i - u_j|^2 / s)), \quad
        z_i = \frac{\sum_j A_{ij} w_{ij} r_j}{\sum_j A_{ij} w_{ij} + 8}, \quad
        y_i \sim p(y \mid x_i, z_i)

    for the ``neighbours`` references j nearest to row i, with residuals r. A row with no parent
    gets the marginal of y. In training each batch is a reference set with its DAG, so a step
    costs :math:`O(B^2)` however many references prediction will use, and the references may be
    the training rows themselves. Predicting a row costs :math:`O(R)`.

    Args:
        encoder: Maps rows of x to features ``(rows, H)``, or to an ensemble's
            ``(members, rows, H)``. If it has a method ``penalty()``, that is added to the loss.
        likelihood: :class:`Numbers`, :class:`Classes`, or any conditional with a ``context`` size.
        reference_x: The references: a tensor or array, or a dict of them.
        reference_y: Their targets; ``None`` if they have none.
        num_data: The number of training rows.
        neighbours: The most parents that a row can have.
        prefix: Put before every site and plate name, so that two programs can share a model.
        name: Its name in Pyro's parameter store.

    >>> x, y = torch.randn(50, 3), torch.randn(50)
    >>> fnp = ResidualFNP(pf.nn.PeriodicMLP(3), pf.Numbers(context=48), x, y, num_data=50)
    >>> fnp.predict(x[:4]).icdf(0.95).shape
    torch.Size([4])
    """

    parallel = True
    reference_weight: Tensor
    steps: Tensor

    def __init__(
        self,
        encoder: nn.Module,
        likelihood: nn.Module,
        reference_x: Rows,
        reference_y: Rows | None = None,
        *,
        num_data: int,
        neighbours: int = 64,
        prefix: str = "",
        name: str | None = None,
    ) -> None:
        super().__init__(encoder, reference_x, prefix, name, gaps=False)
        self.num_data = check_count("num_data", num_data)
        self.neighbours, like = check_count("neighbours", neighbours), self._like_encoder
        some, features = self._example(members=True)
        self.outcome = _outcome_for(likelihood, tuple(features.shape)).to(like)
        self.embedding = Embedding(some, features).to(like)
        self.calibration = Calibration(self.outcome).to(like)
        self.register_buffer("steps", like.new_ones(()))
        self.set_reference(reference_x, reference_y)
        if self.labels is not None:
            self.outcome.observe(self.labels.rows)

    def derived_arguments(self) -> dict[str, Any]:
        return super().derived_arguments() | {
            "likelihood": getattr(self.outcome, "conditional", self.outcome),
            "reference_y": None if self.labels is None else self.labels.rows,
        }

    @program_method
    def model(self, x: Rows, y: Rows | None = None, weight: Rows | None = None) -> Tensor:
        """In training, the DAG among the rows and their y; in prediction, y from the references."""
        with predicting(y is None):
            step = Step(self, self.prefix, is_guide=False)
            if step.predicting:
                return self._leaves(step, x, None if y is None else self._targets("y", x, y))
            y, weight = self._targets("y", x, y), self._weights("weight", x, weight)
            pending = Pending({self.steps: self.steps + 1})
            with pending.applied(self.outcome.marginal_buffers() if self.labels is None else ()):
                if self.labels is None:
                    self.outcome.observe(y)
                own = self._batch(step, x, y, weight)
            pending.write_on_backward(own)
            return y

    @program_method
    def guide(self, x: Rows, y: Rows | None = None, weight: Rows | None = None) -> None:
        """In training, the model's own graph. In prediction, the posterior over the members."""
        with predicting(y is None):
            step = Step(self, self.prefix, is_guide=True)
            if step.predicting:
                self._member(step)
            else:
                self._dag(step, x)

    def predict(self, x: Rows) -> Any:
        """Each row's predictive distribution, with no sampling and none of Pyro's handlers."""
        return self.forecast(x).distribution

    @torch.no_grad()
    def forecast(self, x: Rows) -> Forecast:
        """:meth:`predict` in parts: what each member expects, and the chance of no parent."""
        with predicting():
            return forecast(self.outcome, *self._search(x), self.calibration.current())

    def calibrate(self, x: Rows, y: Rows, weight: Rows | None = None) -> None:
        """Weigh the members and set the predictions' width on held-out rows, not references."""
        trial = self.trial(x, y, weight)
        distances = trial.graph.distances
        if (distances[:, 0] < 0.05 * distances[:, :2][:, -1]).float().mean() > 0.5:
            raise ValueError(
                "Most rows of x are references, and would be their own parents. Calibrate on rows "
                "that were held out, and make them references afterward."
            )
        self.calibration.fit(self.outcome, [trial])

    @torch.no_grad()
    def trial(self, x: Rows, y: Rows, weight: Rows | None = None) -> Trial:
        """What calibration needs of held-out rows. Those of several folds can be pooled."""
        own, graph = self._search(x)
        graph = graph._replace(log_probs=graph.log_probs * self.calibration.reach)
        return Trial(own, graph, self._targets("y", x, y), self._weights("weight", x, weight))

    @torch.no_grad()
    def parents(self, x: Rows, k: int = 5) -> Parents:
        """The ``k`` most probable parents of each row, and the probabilities of their edges."""
        self.check_k(k, self.neighbours)
        graph = self._search(x)[1]
        return Parents(graph.indices[:, :k], graph.log_probs[:, :k].exp())

    @torch.no_grad()
    def novelty(self, x: Rows) -> Tensor:
        """The distance in u to the three nearest references, in units of their usual spacing."""
        return self._search(x)[1].novelty

    @torch.no_grad()
    def connectivity(self, x: Rows) -> Connectivity:
        """How the rows and the references link up."""
        rows, references = self._search(x)[1], self._search(self.reference.rows)[1]
        others = references.indices != torch.arange(self.reference.count).to(rows.indices)[:, None]
        indices = torch.cat([rows.indices, references.indices]).flatten()
        edges = torch.cat([rows.log_probs.exp(), references.log_probs.exp() * others]).flatten()
        children = indices.bincount(edges, self.reference.count)
        return Connectivity(log_no_parent(rows.log_probs).exp(), children)

    @torch.no_grad()
    def embed(self, x: Rows) -> Tensor:
        """Each row's u."""
        index = self._index()
        return (self.encode(x)[1] - index.centre) / index.scale

    def encode(self, x: Rows) -> tuple[Tensor, Tensor]:
        """Each member's own parameters, before the parents are heard, and u before its scaling."""
        self.register()
        return self._encode_in_blocks(x)

    def set_reference(
        self, reference_x: Rows, reference_y: Rows | None = None, weight: Rows | None = None
    ) -> None:
        """Replace the references, and keep the weights, the calibration and the marginal of y."""
        reference, labels = self._as_reference(reference_x), None
        if reference_y is not None:
            y = self._targets("reference_y", reference.rows, reference_y)
            labels = self._stored("reference_y", y)
        if not (weight := self._weights("weight", reference.rows, weight)).all():
            raise ValueError("weight is 0 for some references. Leave those out.")
        self.reference, self.labels, self._cache = reference, labels, ReferenceCache()
        self.register_buffer("reference_weight", weight.clone())

    @property
    def _like(self) -> Tensor:
        return self.calibration.reach

    def _prior_weight(self) -> Tensor:
        """It fades as training goes on, so that early stopping also chooses its strength."""
        # Without a slow start, a column that acts only through others is switched off unseen.
        rise = (self.steps / _RISE_STEPS).clamp(max=1)
        return rise * (_FADE_STEPS / self.steps).square().clamp(_LEAST, 1)

    def _batch(self, step: Step, x: Rows, y: Tensor, weight: Tensor) -> Tensor:
        """Score the rows as a reference set, and return the members' own parameters for them."""
        own, graph, plate, edges = self._dag(step, x)
        messages = None if self.labels is None else self.outcome.messages(own, y)
        graph = graph._replace(weights=weight[graph.indices], messages=messages)
        parameters = apply_messages(self.outcome, own, graph, edges).where(
            _has_parent(edges), self.outcome.marginal()
        )
        with plate, step.scale(weight.clamp(min=1e-30)):
            observed = y[:, None].expand(-1, self.outcome.members, *self.outcome.shape)
            step.sample("y", self.outcome.distribution(parameters).to_event(1), observed)
        penalty = self.outcome.penalty(own, y, weight, self.num_data)
        if callable(of_encoder := getattr(self.encoder, "penalty", None)):
            penalty = penalty + of_encoder()
        pyro.factor(self.prefix + "prior", -self._prior_weight() * penalty)
        return own

    def _dag(self, step: Step, x: Rows) -> tuple[Tensor, Graph, pyro.plate, Tensor]:
        own, graph = step.once("graph", lambda: self._batch_graph(self._conform(x)))
        if len(own) > self.num_data:
            raise ValueError(
                f"x has {len(own)} rows, but num_data is {self.num_data}. Set num_data to the "
                "number of training rows."
            )
        with (plate := step.plate("reference", self.num_data, len(own))):
            start = own.new_zeros(())
            order = step.shared("order", dist.Uniform(start, start + 1, validate_args=False))
            earlier = order[..., graph.indices] < order[..., None]
            edges = FixedEdges(graph.log_probs.exp() * earlier, validate_args=False)
            return own, graph, plate, step.shared("G", edges.to_event(1))

    def _member(self, step: Step) -> Tensor:
        return step.sample("member", dist.Categorical(logits=self.calibration.current().log_shares))

    def _leaves(self, step: Step, x: Rows, y: Tensor | None) -> Tensor:
        own, graph = self._search(x)
        settings, member = self.calibration.current(), self._member(step)
        with step.plate("leaves", len(own), len(own)):
            edges = step.sample("A", FixedEdges(graph.log_probs.exp()).to_event(1))
            parameters = apply_messages(self.outcome, own, graph, edges, settings).where(
                _has_parent(edges), no_parent_fallback(self.outcome, own, graph, settings)
            )
            chosen = nn.functional.one_hot(member, self.outcome.members)[..., None]
            return step.sample("y", self.outcome.distribution((parameters * chosen).sum(-2)), y)

    def _batch_graph(self, x: Rows) -> tuple[Tensor, Graph]:
        own, raw = self._encode(x)
        centre, scale = self.embedding.units(raw)
        u = (raw - centre) / scale
        found = neighbours.nearest(u, u, self.neighbours)
        bandwidths = neighbours.bandwidths(found, found.indices.shape[1])
        return own, Graph(found.indices, -found.squares / bandwidths[:, None], found.squares)

    def _search(self, x: Rows) -> tuple[Tensor, Graph]:
        index, (own, raw) = self._index(), self._encode_in_blocks(x)
        u = (raw - index.centre) / index.scale
        indices, squares = neighbours.nearest(u, index.u, self.neighbours, index.offset)
        log_probs = -squares / (index.bandwidths[indices[:, :1]] * self.calibration.reach)
        distances, weights = squares.sqrt() / index.spacing, self.reference_weight[indices]
        return own, Graph(indices, log_probs, distances, weights, index.messages)

    @torch.inference_mode(False)  # or calibration could not use what is cached here
    @torch.no_grad()
    def _index(self) -> _Index:
        self.register()
        parts = self.encoder, self.outcome, self.embedding, *filter(None, [self.labels])
        return self._cache.get(tensors_of(*parts), self._build_index)

    def _build_index(self) -> _Index:
        size = min(BLOCK_ROWS, _BLOCK_PARAMETERS // self.outcome.marginal().numel())
        raw, *messages = in_blocks(self._as_parents, self.reference.count, size)
        centre, scale = self.embedding.units(raw)
        u, k = (raw - centre) / scale, self.neighbours
        sizes = neighbours.reference_bandwidths(u, k), neighbours.spacing(u, k)
        return _Index(centre, scale, u, neighbours.search_offset(u), *sizes, *messages)

    def _as_parents(self, part: slice) -> list[Tensor]:
        """Some references' u before its scaling, and their messages if they have labels."""
        own, raw = self._encode_in_blocks(take_rows(self.reference.rows, part))
        if self.labels is None:
            return [raw]
        return [raw, self.outcome.messages(own, self.labels.rows[part])]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        self._cache = ReferenceCache()  # it does not watch reference_x, which may be large
        if (saved := state.get(prefix + "reference_weight")) is not None:
            self.register()
            self.reference_weight = self.reference_weight.new_ones(len(saved))
        super()._load_from_state_dict(state, prefix, *args)

    def _encode_in_blocks(self, x: Rows) -> tuple[Tensor, Tensor]:
        own, raw = self._in_blocks(self._encode, self._conform(x))
        return own, raw

    def _encode(self, x: Rows) -> tuple[Tensor, Tensor]:
        features = self._features(x)
        return self.outcome(features), self.embedding(x, features)

    def _targets(self, name: str, x: Rows, y: Rows) -> Tensor:
        y = as_labels(name, y, self.outcome.classes, self._like.dtype)
        check_event_shape(name, y, "likelihood", torch.Size(self.outcome.shape))
        count_rows("", {"x": as_tensors("x", x), name: y})
        return y.to(self._like.device)

    def _weights(self, name: str, x: Rows, weight: Rows | None) -> Tensor:
        like, rows = self._like, count_rows("x", as_tensors("x", x))
        if weight is None:
            return like.new_ones(rows)
        weight = torch.as_tensor(as_tensors(name, weight)).to(like)
        wrong = checks_values() and not (weight.isfinite() & (weight >= 0)).all()
        if weight.shape != (rows,) or wrong:
            raise ValueError(
                f"{name} must hold one finite number, 0 or more, for each of {rows} rows."
            )
        return weight


def _has_parent(edges: Tensor) -> Tensor:
    return edges.sum(-1)[..., None, None] > 0


def _outcome_for(likelihood: nn.Module, shape: tuple[int, ...]) -> Outcome:
    members = shape[0] if len(shape) == 3 else None
    if not isinstance(likelihood, Outcome):
        return AnyConditional(likelihood, shape[-1], members or SHARED_ENCODER_MEMBERS)
    needed = shape[-1], members or likelihood.members
    if (likelihood.context, likelihood.members) != needed:
        raise ValueError(
            f"likelihood has context={likelihood.context} and members={likelihood.members}, but "
            f"the encoder gives {shape}. Build it with context={needed[0]}, members={needed[1]}."
        )
    return likelihood
