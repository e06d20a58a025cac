"""Pictures show the numbers that they are said to."""

import math

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch
from examples import GaussianField, small_fnp, small_vae
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.linear_model import LinearRegression

import pyroflow as pf

AWKWARD = ["_first", r"$\notmath$"]


@pytest.fixture(autouse=True)
def _drawn_and_closed():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()  # text that was read as mathematics would raise here
    plt.close("all")


def test_the_dag_has_an_arrow_from_each_likely_parent():
    fnp, _, _ = small_fnp(references=3, features=2, encoder=torch.nn.Identity())
    process = fnp.process
    process.set_reference(torch.tensor([[0.0, 0.0], [0.5, 0.0], [9.0, 0.0]]), torch.zeros(3))
    process.posterior.weight.data[:2], process.posterior.bias.data[:2] = torch.eye(2), 0
    arrows, parent, child, _ = pf.plot_dag(fnp, [*sorted(AWKWARD), "far"]).collections
    assert np.array_equal(arrows.XY, parent.get_offsets())
    assert np.array_equal(arrows.XY + np.c_[arrows.U, arrows.V], child.get_offsets())


def test_labels_come_out_as_typed_on_the_axes_that_were_given():
    fnp, x, _ = small_fnp(u_features=3)
    _, ax = plt.subplots()
    assert pf.plot_embedding(fnp, x, AWKWARD * 4, ax) is ax
    assert sorted(text.get_text() for text in ax.get_legend().get_texts()) == sorted(AWKWARD)


def test_regression_bands_are_two_standard_deviations():
    fnp, x, y = small_fnp(features=1)
    gp = GaussianProcessRegressor(alpha=0.1, optimizer=None).fit(x, y)
    models = {AWKWARD[1]: fnp, "GP": gp, "line": LinearRegression().fit(x, y)}
    axes = pf.plot_regression(models, x, y)
    assert [ax.get_title() for ax in axes] == list(models)
    at, edge = axes[1].collections[0].get_paths()[0].vertices[5:50].T
    mean, std = gp.predict(at[:, None], return_std=True)
    assert np.allclose(np.abs(edge - mean), 2 * std)


def test_training_curves_mark_the_kept_epoch():
    lines = pf.plot_history(pf.History([3.0, 2.0, 1.0], {1: 3.0, 3: 4.0}, 1)).lines
    assert [list(line.get_xdata()) for line in lines] == [[1, 2, 3], [1, 3], [1, 1]]


def test_a_shifted_normal_has_a_constant_field_straight_paths_and_a_moving_peak():
    flow = pf.Flow(2, field=GaussianField([3.0, 0.0], [1.0, 1.0]))
    (arrows,) = pf.plot_field(flow, 0.49).collections
    assert np.allclose(arrows.U, 3, atol=0.05)
    assert np.allclose(arrows.V, 0, atol=0.05)
    start, end = (dots.get_offsets() for dots in pf.plot_paths(flow, 5).collections)
    assert np.allclose(end - start, [3, 0], atol=0.01)
    mesh = pf.plot_densities(flow, [0.5, 1])[1].collections[0]
    assert mesh.get_array().max() == pytest.approx(1 / (2 * math.pi), rel=0.02)
    peak = mesh.get_coordinates().reshape(-1, 2)[mesh.get_array().argmax()]
    assert np.allclose(peak, [3, 0], atol=0.1)


@pytest.mark.parametrize(("space", "volume"), [(pf.Sphere(), 4), (pf.Torus(2), 4 * math.pi)])
def test_a_new_flow_on_a_curved_space_is_drawn_uniform(space, volume):
    values = pf.plot_density(pf.Flow(space), resolution=9).collections[0].get_array()
    assert np.allclose(values, 1 / (volume * math.pi))
    with pytest.raises(ValueError, match="cannot be drawn"):
        pf.plot_density(pf.Flow(3))


def test_render_model_draws_each_programs_plates_and_arrows():
    (fnp, x, y), (vae, rows) = small_fnp(plus=True), small_vae(prior="flow", decoder="flow")
    residual = pf.ResidualFNP(pf.nn.PeriodicMLP(3), pf.Numbers(context=48), x, y, num_data=8)
    graph = ["reference_u -> G", "G -> reference_z", "reference_u -> A", "u -> A", "A -> z"]
    references = [
        "reference_u -> reference_{}",
        "reference_z -> reference_{}",
        "u -> {}",
        "z -> {}",
    ]
    for program, data, plates, arrows in (
        (fnp, (x, y), ["reference", "leaves"], graph + [a.format("y") for a in references]),
        (vae, (rows,), ["reference", "leaves"], graph + [a.format("x") for a in references]),
        (residual, (x, y), ["reference"], ["order -> G", "G -> y"]),
        (residual, (x,), ["leaves"], ["member -> y", "A -> y"]),
        (pf.Flow(3), (x,), ["data"], []),
    ):
        source = pyro.render_model(program.model, data).source
        assert {line.strip() for line in source.splitlines() if "->" in line} == set(arrows)
        assert all(f"label={plate}" in source for plate in plates)
