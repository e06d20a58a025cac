"""What must hold for both models on a reference set."""

import copy
import itertools

import pyro
import pytest
import torch
from examples import assert_mean, flat_weights, perturbed, small_fnp, small_vae, traces, train
from pyro import poutine
from pyro.infer import Trace_ELBO, TraceGraph_ELBO, TraceMeanField_ELBO
from pyro.infer.inspect import get_model_relations

import pyroflow as pf

LATENTS = ["reference_u", "G", "reference_z", "u", "A", "z"]


@pytest.fixture(params=["fnp", "vae"])
def build(request):
    def build(**options):
        program, *data = (small_fnp if request.param == "fnp" else small_vae)(**options)
        return perturbed(program), data

    return build


class Drawn(poutine.messenger.Messenger):
    """Make latent sites come out with given values."""

    def __init__(self, **values):
        self.values = values

    def _pyro_sample(self, msg):
        msg["value"] = self.values.get(msg["name"], msg["value"])


def process_of(program):
    return getattr(program, "process", program)


def reference_of(program):
    process = process_of(program)
    return [process.reference_x, *([process.reference_y] if process is not program else [])]


def joint(program, data, values):
    trace = poutine.trace(poutine.condition(program.model, values)).get_trace(*data)
    return trace.log_prob_sum().item()


def guide_draw(program, data):
    trace = poutine.trace(program.guide).get_trace(*data)
    return {name: trace.nodes[name]["value"] for name in LATENTS}


def test_permuting_references_or_leaves_leaves_the_joint_density_unchanged(build):
    program, data = build(temperature=0, free_bits=0)
    values, r, m = guide_draw(program.double(), data), torch.randperm(6), torch.randperm(8)
    expected = joint(program, data, values)
    assert abs(expected) < torch.inf

    moved = values | {name: values[name][m] for name in ("u", "A", "z")}
    assert joint(program, [part[m] for part in data], moved) == pytest.approx(expected)
    assert joint(program, data, moved) != pytest.approx(expected)

    moved = values | {name: values[name][r] for name in ("reference_u", "reference_z")}
    moved |= {"G": values["G"][r][:, r], "A": values["A"][:, r]}
    assert joint(program, data, moved) != pytest.approx(expected)
    process_of(program).set_reference(*(part[r] for part in reference_of(program)))
    assert joint(program, data, moved) == pytest.approx(expected)


def test_removing_leaves_changes_no_other_conditional_distribution(build):
    # Each leaf's conditionals are normalised, so this is consistency under marginalisation.
    program, data = build(temperature=0)
    values = guide_draw(program.double(), data)

    def log_probs(rows):
        kept = values | {name: values[name][:rows] for name in ("u", "A", "z")}
        with pf.predicting():
            model = poutine.trace(poutine.condition(program.model, kept))
            trace = model.get_trace(*(part[:rows] for part in data))
        trace.compute_log_prob()
        return [trace.nodes[name]["log_prob"] for name in trace.observation_nodes]

    for few, all_eight in zip(log_probs(3), log_probs(8), strict=True):
        assert torch.allclose(few, all_eight[: len(few)])


def test_batches_of_a_partition_average_to_the_full_elbo(build):
    program, data = build(free_bits=0)
    full = poutine.trace(program.double().guide).get_trace(*data)

    def loss(rows):
        values = {name: full.nodes[name]["value"] for name in LATENTS}
        values |= {name: values[name][rows] for name in ("u", "A", "z")}
        guide = poutine.condition(program.guide, values)
        batch = [part[rows] for part in data]
        return (
            poutine.trace(guide).get_trace(*batch).log_prob_sum()
            - poutine.trace(poutine.condition(program.model, values))
            .get_trace(*batch)
            .log_prob_sum()
        ).item()

    parts = torch.randperm(8).split(3)
    assert sum(len(rows) / 8 * loss(rows) for rows in parts) == pytest.approx(loss(slice(None)))
    assert loss(parts[0]) != pytest.approx(loss(slice(None)))


def test_with_hard_edges_the_elbo_and_its_gradient_agree_with_enumerating_all_graphs(build):
    program, data = build(references=2, leaves=1, temperature=0, free_bits=0)
    program.double()
    exact, estimated, total = 0, 0, 0
    for bits in itertools.product([0.0, 1.0], repeat=6):
        edges = torch.tensor(bits).double()
        guide = Drawn(G=edges[:4].reshape(2, 2), A=edges[4:].reshape(1, 2))(program.guide)
        torch.manual_seed(1)  # the same u and z for every graph
        q = poutine.trace(guide).get_trace(*data)
        probability = q.log_prob_sum(lambda name, _: name in ("G", "A")).exp()
        if probability > 0:
            values = {name: q.nodes[name]["value"] for name in LATENTS}
            p = poutine.trace(poutine.condition(program.model, values)).get_trace(*data)
            log_q, log_p = (t.log_prob_sum(lambda name, _: name not in ("G", "A")) for t in (q, p))
            exact += probability * (log_q - log_p)
            torch.manual_seed(1)
            loss = Trace_ELBO().differentiable_loss(program.model, guide, *data)
            estimated += probability.detach() * loss
            total += probability.item()
    assert total == pytest.approx(1)
    assert estimated.item() == pytest.approx(exact.item())
    slopes = (torch.autograd.grad(loss, list(program.parameters())) for loss in (exact, estimated))
    assert all(map(torch.allclose, *slopes))


def test_skipping_the_shared_densities_changes_neither_loss_nor_gradient(build):
    program, data = build(free_bits=0)
    program.double()

    def loss_and_gradient(model_of):
        torch.manual_seed(0)
        guide = poutine.trace(program.guide).get_trace(*data)
        model = poutine.trace(model_of(guide)).get_trace(*data)
        loss = guide.log_prob_sum() - model.log_prob_sum()
        assert model.nodes["A"]["log_prob_sum"] == guide.nodes["A"]["log_prob_sum"]
        slopes = torch.autograd.grad(loss, list(program.parameters()))
        return torch.cat([part.flatten() for part in (loss, *slopes)])

    def conditioned(guide):
        return poutine.condition(program.model, {n: guide.nodes[n]["value"] for n in LATENTS})

    def scored_first(guide):
        guide.log_prob_sum()
        return poutine.replay(program.model, guide)

    replayed = loss_and_gradient(lambda guide: poutine.replay(program.model, guide))
    assert torch.allclose(loss_and_gradient(conditioned), replayed)
    assert torch.allclose(loss_and_gradient(scored_first), replayed)


@pytest.mark.parametrize("elbo", [Trace_ELBO, TraceMeanField_ELBO, TraceGraph_ELBO])
@pytest.mark.parametrize("leaves", [1, 2])
def test_particles_side_by_side_give_the_loss_of_particles_in_turn(build, elbo, leaves):
    program, data = build(references=2, leaves=leaves, free_bits=0)
    process_of(program).kl_weight = 0.5
    pair = elbo(num_particles=2, vectorize_particles=True)
    many = Trace_ELBO(num_particles=20_000, vectorize_particles=True)
    with torch.no_grad():
        expected = many.loss(program.model, program.guide, *data)
        for loss in (elbo().loss, pair.loss):
            draws = [loss(program.model, program.guide, *data) for _ in range(60)]
            assert_mean(torch.tensor(draws), expected)


def test_tracking_dependencies_loses_no_gradient(build):
    (program, data), found = build(free_bits=0), []
    for elbo in Trace_ELBO(), TraceGraph_ELBO():
        program.zero_grad()
        torch.manual_seed(0)
        elbo.loss_and_grads(program.model, program.guide, *data)
        found.append(
            {n: p.grad.clone() for n, p in program.named_parameters() if p.grad is not None}
        )
    torch.testing.assert_close(*found)


def test_the_encoder_runs_once_a_step_on_one_batch_dimension(build):
    (program, data), shapes = build(), []
    process_of(program).encoder.register_forward_hook(lambda _, x, __: shapes.append(x[0].shape))
    elbo = Trace_ELBO(num_particles=3, vectorize_particles=True, max_plate_nesting=1)
    train(program.model, program.guide, *data, steps=2, elbo=elbo)
    assert shapes == [(6 + 8, 3)] * 2


def test_only_the_leaves_are_scaled_and_only_in_training(build):
    program, data = build(free_bits=0)
    batch = [part[:2] for part in data]
    for trace in traces(program.model, program.guide, *batch):
        assert [float(trace.nodes[name]["scale"]) for name in LATENTS] == [1, 1, 1, 4, 4, 4]
    process_of(program).kl_weight = 0.5
    with pf.predicting():
        model, _ = traces(program.model, program.guide, *batch)
    assert {float(model.nodes[name]["scale"]) for name in LATENTS} == {1}
    assert all(((model.nodes[name]["value"] % 1) == 0).all() for name in "GA")


def test_the_model_alone_has_the_arrows_and_plates_of_its_equations(build):
    program, data = build()
    relations = get_model_relations(program.model, tuple(data))
    parents = relations["sample_sample"]
    assert (parents["G"], parents["A"]) == (["reference_u"], ["reference_u", "u"])
    assert (parents["reference_z"], parents["z"], parents["u"]) == (["G"], ["A"], [])
    assert relations["plate_sample"]["reference"][:3] == LATENTS[:3]
    assert relations["plate_sample"]["leaves"][:3] == LATENTS[3:]
    assert len(parents) == 8


def test_only_the_leaves_latents_in_a_prediction_are_marked_as_predicted(build):
    program, data = build(prefix="a.")

    def marked(function, *args):
        sites = poutine.trace(function).get_trace(*args).nodes.items()
        return [name for name, site in sites if site.get("infer", {}).get("is_predicted")]

    assert marked(program.model, *data) == marked(program.guide, *data) == []
    assert marked(program.model, *data[:-1]) == ["a.u", "a.A", "a.z"]
    with pf.predicting():
        assert marked(program.model, *data) == ["a.u", "a.A", "a.z"]
        assert marked(program.guide, *data) == []
    if isinstance(program, pf.FPVAE):
        program.calibrate()
        assert marked(program.model) == ["a.u", "a.z"]


@pytest.mark.parametrize(("references", "leaves"), [(1, 4), (4, 0), (1, 0)])
def test_one_reference_no_leaves_and_annealing_from_zero(build, references, leaves):
    program, data = build(references=references, leaves=leaves)
    process_of(program).kl_weight = 0
    before = flat_weights(program)
    assert torch.tensor(train(program.model, program.guide, *data)).isfinite().all()
    assert 0 < (flat_weights(program) - before).abs().max() < 1


@pytest.mark.parametrize("temperature", [0.0, 0.05, 0.3])
@pytest.mark.parametrize("log_bandwidth", [-12.0, 0.0])
def test_duplicate_and_parentless_points_have_tame_gradients(build, temperature, log_bandwidth):
    program, data = build(temperature=temperature, free_bits=0)
    process = process_of(program)
    process.set_reference(*(part[[0, 0, 1]] for part in data))
    with torch.no_grad():
        process.posterior.weight[2:4] = 0
        process.posterior.bias[2:4] = -30 if process is not program else -8
        process.log_bandwidth.fill_(log_bandwidth)
    for _ in range(10):
        loss = Trace_ELBO().differentiable_loss(program.model, program.guide, *data)
        slopes = torch.autograd.grad(loss, list(program.parameters()))
        assert max(slope.abs().max() for slope in slopes) < 1e6


@pytest.mark.parametrize(("free_bits", "factor"), [(1e-3, 1.1), (1e3, 0.9)])
def test_the_kl_weight_steers_toward_the_free_bits_in_training_only(build, free_bits, factor):
    program, data = build(leaves=200, free_bits=free_bits)
    process = process_of(program)
    assert process.kl_weight == pytest.approx(1e-8)
    process.kl_weight = 0.1
    train(program.model, program.guide, *data, steps=2, lr=1e-9)
    with torch.no_grad():
        Trace_ELBO().loss(program.model, program.guide, *data)
    program.model(*data)
    assert process.kl_weight == pytest.approx(0.1 * factor**2)


def test_the_state_dict_carries_references_units_and_multiplier(build):
    (trained, data), (fresh, _) = build(free_bits=1e-3), build(free_bits=1e-3)
    train(trained.model, trained.guide, *data)
    pf.log_likelihood(fresh, tuple(data), num_samples=1)  # fills its cache
    fresh.load_state_dict(trained.state_dict())
    scores = []
    for program in (trained, fresh):
        torch.manual_seed(0)
        scores.append(pf.log_likelihood(program, tuple(data), num_samples=1))
    assert torch.equal(*scores)
    assert process_of(fresh).kl_weight == process_of(trained).kl_weight > 1e-8


def test_references_are_encoded_once_until_something_changes(build):
    (program, data), rows = build(), []
    process = process_of(program)

    def check_fresh():
        assert torch.equal(*(p.parents(data[0], 3)[1] for p in (program, copy.deepcopy(program))))

    check_fresh()
    hook = process.encoder.register_forward_hook(lambda _, x, __: rows.append(len(x[0])))
    program.parents(data[0])
    assert rows == [8]
    hook.remove()
    adam = pyro.optim.ClippedAdam({"lr": 0.1})
    for change in (
        lambda: pyro.infer.SVI(program.model, program.guide, adam, Trace_ELBO()).step(*data),
        lambda: next(process.encoder.parameters()).data.add_(0.1),
        lambda: process.set_reference(*(part[:4] for part in data)),
        program.double,
    ):
        change()
        check_fresh()


def test_two_programs_share_a_trace_under_prefixes(build):
    (left, data), (right, _) = build(prefix="left_"), build(prefix="right_")
    before = flat_weights(left), flat_weights(right)
    train(
        lambda: (left.model(*data), right.model(*data)),
        lambda: (left.guide(*data), right.guide(*data)),
    )
    assert not torch.equal(flat_weights(left), before[0])
    assert not torch.equal(flat_weights(right), before[1])


def test_errors_name_their_cause(build):
    program, (x, *rest) = build()
    holed = x.clone()
    holed[2, 1] = torch.nan
    for bad, message in (
        (holed, r"x must be finite, but has nan at index \(2, 1\)"),
        (x[:, :2], r"x has shape \(8, 2\), but the references have \(6, 3\)"),
        ({"a": x}, "x has parts"),
    ):
        with pytest.raises(ValueError, match=message):
            train(program.model, program.guide, bad, *rest)
        with pytest.raises(ValueError, match=message):
            program.parents(bad)
    with pytest.raises(ValueError, match="x has 16 rows, but num_data is 8"):
        train(program.model, program.guide, *(torch.cat([part, part]) for part in (x, *rest)))
    with pytest.raises(ValueError, match="k is 7"):
        program.parents(x, 7)
    for options in ({"temperature": -1}, {"free_bits": torch.nan}, {"references": 0}):
        with pytest.raises(ValueError, match=r"(temperature|free_bits) is|reference_x has 0 rows"):
            build(**options)
