import math

import pyro
import pytest
import roma
import torch
from examples import assert_mean, no_guide, perturbed, train

import pyroflow as pf

CURVED = [
    pf.Sphere(1),
    pf.Sphere(),
    pf.Torus(2),
    pf.Rotations(),
    pf.Product(pf.Sphere(), pf.Torus(1), pf.Euclidean(2)),
    pf.RigidFrames(2),
]
every_space = pytest.mark.parametrize("space", CURVED, ids=repr)


def points(space, count):
    return space.noise((count,), dtype=torch.float64)


@every_space
def test_geodesics_join_their_ends_on_the_manifold_at_a_constant_speed(space):
    start, end, share = points(space, 50), points(space, 50), torch.rand(50, 1).double()
    for expected, at in ((start, 0), (end, 1)):
        assert torch.allclose(space.geodesic(start, end, 0 * share + at)[0], expected, atol=1e-9)
    x, velocity = space.geodesic(start, end, share)
    assert space.contains(x).all()
    later = space.geodesic(start, end, share + 1e-7)[0]
    assert torch.allclose((later - x) / 1e-7, velocity, atol=1e-4)
    assert torch.allclose(
        velocity.norm(dim=-1), space.geodesic(start, end, 0 * share)[1].norm(dim=-1)
    )


def test_geodesics_take_the_short_way():
    half = torch.tensor([0.5])
    _, turn = pf.Torus(1).geodesic(torch.tensor([3.0]), torch.tensor([-3.0]), half)
    assert turn.item() == pytest.approx(math.tau - 6, abs=1e-6)
    x, velocity = pf.Sphere().geodesic(*torch.eye(3)[:2], half)
    assert torch.allclose(x, torch.tensor([1.0, 1, 0]) / 2**0.5)
    assert velocity.norm().item() == pytest.approx(math.pi / 2)
    start, end, middle = roma.rotvec_to_rotmat(torch.tensor([[0, 0, a] for a in (3, -3, math.pi)]))
    x, _ = pf.Rotations().geodesic(start.flatten(), end.flatten(), half)
    assert torch.allclose(x, middle.flatten(), atol=1e-5)


@pytest.mark.parametrize(
    ("space", "a", "b"),
    [
        (pf.Sphere(), [0.0, 0, 1], [0.0, 0, 1]),
        (pf.Sphere(), [0.0, 0, 1], [0.0, 0, -1]),
        (pf.Sphere(), [0.6, 0, 0.8], [-0.6, 0, -0.8]),
        (pf.Rotations(), [1.0, 0, 0, 0, 1, 0, 0, 0, 1], [1.0, 0, 0, 0, 1, 0, 0, 0, 1]),
        (pf.Rotations(), [1.0, 0, 0, 0, 1, 0, 0, 0, 1], [1.0, 0, 0, 0, -1, 0, 0, 0, -1]),
    ],
)
def test_equal_and_opposite_points_are_no_trouble(space, a, b):
    a, b = (torch.tensor([point], requires_grad=True) for point in (a, b))
    x, velocity = space.geodesic(a, b, torch.tensor([[0.3]]))
    assert space.contains(x).all()
    assert torch.allclose(space.geodesic(a, b, torch.zeros(1, 1))[0], a, atol=1e-5)
    assert all(
        slope.isfinite().all() for slope in torch.autograd.grad((x + velocity).sum(), (a, b))
    )


@every_space
def test_mirrored_noise_is_still_the_source(space):
    data = points(space, 1).expand(20_000, -1)
    ours, plain = (
        space.inputs(space.mirror(points(space, 20_000), data)),
        space.inputs(points(space, 20_000)),
    )
    for power in (1, 2):
        assert_mean(ours**power - plain**power, 0.0)


@pytest.mark.parametrize(
    ("space", "volume"),
    [
        (pf.Sphere(1), math.tau),
        (pf.Sphere(), 4 * math.pi),
        (pf.Sphere(3), 2 * math.pi**2),
        (pf.Torus(2), math.tau**2),
        (pf.Rotations(), 8 * math.pi**2),
    ],
    ids=str,
)
def test_a_new_flow_is_uniform_over_the_volume(space, volume):
    d = pf.Flow(space, hidden=4)()
    assert torch.allclose(d.log_prob(d.sample((3,))).exp(), torch.tensor(1 / volume))


@every_space
@pytest.mark.parametrize("waves", [0, 5])
def test_the_density_integrates_to_one_and_belongs_to_the_samples(space, waves):
    field = pf.nn.DenseField(
        space.num_inputs, hidden=16, outputs=space.num_fields, max_frequency=waves
    )
    d, source = perturbed(pf.Flow(space, field=field), 0.25)(), pf.Flow(space, hidden=2)()
    with torch.no_grad():
        x, draws = source.sample((6000,)), d.sample((6000,))
        ratio = (d.log_prob(x) - source.log_prob(x)).exp()
    assert d.support.check(draws).all()
    assert ratio.std() > 0.1
    assert_mean(ratio, 1.0)
    assert_mean(ratio[:, None] * space.inputs(x.flatten(1)) - space.inputs(draws.flatten(1)), 0.0)


@every_space
def test_the_trace_along_the_tangent_fields_is_autograds(space):
    field = pf.nn.DenseField(space.num_inputs, hidden=8, depth=3, outputs=space.num_fields)
    x, t = points(space, 4), torch.rand(4, 1).double()
    arguments = perturbed(field, 0.5).double(), space.inputs(x), t, None, space.directions(x)
    ours, plain = (kind.with_trace(*arguments)[1] for kind in (pf.nn.DenseField, pf.nn.Field))
    assert torch.allclose(ours, plain)


def test_a_flow_learns_a_von_mises_across_the_seam():
    truth, flow = (
        torch.distributions.VonMises(torch.tensor([3.1]), 8.0),
        pf.Flow(pf.Torus(1), hidden=32),
    )
    pf.fit(flow, truth.sample((2048,)), epochs=80, batch_size=256, progress=False)
    x = truth.sample((1000,))
    assert abs((truth.log_prob(x)[:, 0] - flow().log_prob(x)).mean()) < 0.06


def test_rigid_frames_learn_with_translations_in_any_units():
    frames, flow = pf.RigidFrames(2), pf.Flow(pf.RigidFrames(2), hidden=32)
    x = frames.join(
        roma.rotvec_to_rotmat(0.3 * torch.randn(500, 2, 3)), 1e3 + 50 * torch.randn(500, 2, 3)
    )
    train(flow.model, no_guide, x, steps=150)
    rotations, translations = frames.split(flow().sample((500,)))
    assert roma.is_rotation_matrix(rotations, 1e-5)
    assert roma.rotmat_to_rotvec(rotations).norm(dim=-1).median() < 0.8  # uniform: 2.3
    assert translations.mean().item() == pytest.approx(1e3, abs=10)
    assert translations.std().item() == pytest.approx(50, rel=0.2)


@pytest.mark.parametrize(
    ("space", "point", "remedy"),
    [
        (pf.Sphere(), torch.ones(3), "unit vectors"),
        (pf.Torus(2), torch.tensor([-60.0, 120.0]), "radians"),
        (pf.Rotations(), -torch.eye(3), "determinant 1"),
        (pf.Rotations(), torch.zeros(3, 3), "determinant 1"),
        (pf.RigidFrames(1), torch.ones(1, 12), "determinant 1"),
    ],
)
def test_a_point_off_the_manifold_is_refused(space, point, remedy):
    flow = pf.Flow(space, hidden=4)
    for call in (flow().log_prob, flow().encode, lambda x: train(flow.model, no_guide, x)):
        with pytest.raises(ValueError, match=f"points off .*{remedy}"):
            call(point[None])


@every_space
def test_the_chart_for_autoguides_and_nuts_keeps_the_sources_mass(space):
    d = pf.Flow(space, hidden=2).double()()
    chart, wide = torch.distributions.biject_to(d.support), torch.distributions.Cauchy(0.0, 1.0)
    free = wide.sample((100_000, space.dimension)).double()
    x = chart(free)
    assert torch.allclose(chart.inv(x)[:20], free[:20], rtol=1e-5)
    log_density = space.noise_log_prob(x.flatten(1)) + chart.log_abs_det_jacobian(free, x)
    ratio = (log_density - wide.log_prob(free).sum(-1)).exp()
    assert ratio.mean().item() == pytest.approx(1, abs=0.1)


def test_a_flow_on_the_sphere_is_a_prior_under_an_autoguide():
    flow = pf.Flow(pf.Sphere(), hidden=2).requires_grad_(False)

    def model():  # a uniform prior and this likelihood give a von Mises-Fisher posterior
        with pyro.plate("copies", 100):
            pyro.factor("data", 20 * pyro.sample("x", flow())[..., 2])

    guide = pyro.infer.autoguide.AutoNormal(model)
    svi = pyro.infer.SVI(model, guide, pyro.optim.Adam({"lr": 0.02}), pyro.infer.Trace_ELBO())
    for _ in range(100):
        svi.step()
    height = torch.cat([guide()["x"][:, 2] for _ in range(20)])
    assert height.mean().item() == pytest.approx(1 - 1 / 20, abs=0.01)


def test_a_source_that_wraps_around_the_torus_is_refused():
    with pytest.raises(ValueError, match="wrap around"):
        pf.Flow(pf.Torus(1), source=torch.distributions.Uniform(0, math.tau))
    source = torch.distributions.VonMises(3.0, 2.0)
    d = pf.Flow(pf.Torus(1), source=source)()
    assert torch.allclose(d.log_prob(torch.tensor([4.0])), source.log_prob(torch.tensor(4.0)))
