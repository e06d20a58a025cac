import arviz as az
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import assert_mean, perturbed, small_fnp, small_vae
from pyro import poutine
from pyro.infer.autoguide import AutoNormal, AutoNormalMessenger
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    RandomSampler,
    SubsetRandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

import pyroflow as pf


def hierarchy(y):
    """With the guide below, a new row is N(1, 0.5^2 + 1 + 1)."""
    with pyro.plate("groups", 3):  # as many as there are rows in some tests
        mean = pyro.sample("mean", dist.Normal(0, 10))[..., :1]
    with pyro.plate("data", 1000, subsample=torch.arange(len(y))):
        with poutine.scale(scale=0.01):
            z = pyro.sample("z", dist.Normal(mean, 1))
        pyro.deterministic("twice", 2 * z, event_dim=0)
        pyro.sample("y", dist.Normal(z, 1), obs=y)


def global_guide(y):
    with pyro.plate("groups", 3):
        pyro.sample("mean", dist.Normal(1, 0.5))


def amortised_guide(y):
    global_guide(y)
    with pyro.plate("data", 1000, subsample=torch.arange(len(y))):
        pyro.sample("z", dist.Normal((y + 1) / 2, 0.9))


NEW_ROW = dist.Normal(1, 1.5)


@pytest.mark.parametrize("guide", [global_guide, amortised_guide])
@pytest.mark.parametrize("parallel", [False, True])
def test_log_likelihood_is_the_analytic_predictive_density(guide, parallel):
    y, draws = torch.tensor([0.0, 1.0, 3.0]), 50_000 if parallel else 600
    scores = pf.log_likelihood((hierarchy, guide), y, num_samples=draws, parallel=parallel)
    assert torch.allclose(scores, NEW_ROW.log_prob(y), atol=0.02 if parallel else 0.15)


def test_an_autoguides_latents_for_the_training_rows_are_not_used_for_new_ones():
    guide, y = AutoNormal(hierarchy, init_scale=0.5), torch.tensor([0.0, 2.0])
    guide(torch.zeros(7))
    scores = pf.log_likelihood((hierarchy, guide), y, num_samples=50_000, parallel=True)
    assert torch.allclose(scores, dist.Normal(0, 1.5).log_prob(y), atol=0.02)


@pytest.mark.parametrize("rows_outside", [True, False])
def test_nested_plates_and_masks_sum_within_each_row(rows_outside):
    def model(y):
        y = y if rows_outside else y.T
        rows = pyro.plate("rows", len(y) if rows_outside else y.shape[1], dim=-1 - rows_outside)
        with rows, pyro.plate("columns", 4), poutine.mask(mask=y > 0):
            pyro.sample("y", dist.Normal(0, 1), obs=y)

    y = torch.randn(4, 4)
    assert torch.allclose(
        pf.log_likelihood(model, y), (dist.Normal(0, 1).log_prob(y) * (y > 0)).sum(1)
    )
    observed = pf.to_arviz(model, y, num_samples=2).observed_data["y"]
    assert np.array_equal(observed, y.where(y > 0, torch.nan), equal_nan=True)


def test_flows_are_scored_exactly_even_in_a_matched_model_and_from_a_loader():
    flow, x = perturbed(pf.Flow(2, hidden=8)), torch.randn(700, 2)
    for data in (x, DataLoader(TensorDataset(x), batch_size=99)):
        scores = pf.log_likelihood(pf.matching(flow.model), data)
        assert torch.allclose(scores, flow().log_prob(x), atol=5e-3)


def test_an_fnp_is_scored_by_its_prediction():
    fnp, x, y = small_fnp(classes=3)
    expected = perturbed(fnp, 0.5).predict(x, 20_000).log_prob(y)
    assert torch.allclose(pf.log_likelihood(fnp, (x, y), num_samples=20_000), expected, atol=0.05)


def test_observations_with_no_plate_are_scored_by_row_or_refused():
    def unplated(y):
        pyro.sample("y", dist.Normal(0, 1).expand(y.shape).to_event(), obs=y)

    def partly_plated(y):
        unplated(y)
        with pyro.plate("data", len(y)):
            pyro.sample("first", dist.Normal(0, 1), obs=y[:, 0])

    (fnp, x, _), y = small_fnp(), torch.randn(4, 3)
    each = dist.Normal(0, 1).log_prob(y)
    assert torch.allclose(pf.log_likelihood(unplated, y), each.sum(1))
    with pytest.raises(ValueError, match=r"\['y'\] do not run over the 4 rows"):
        pf.log_likelihood(lambda y: unplated(y.T), y)
    with pytest.raises(ValueError, match=r"observes \['y'\] outside its plate.*plate='data'"):
        pf.log_likelihood(partly_plated, y)
    assert torch.allclose(pf.log_likelihood(partly_plated, y, plate="data"), each[:, 0])
    with pytest.raises(ValueError, match="Pass the targets"):
        pf.log_likelihood(fnp, x)


def test_where_two_plates_may_be_the_rows_it_asks():
    def model(y):
        with pyro.plate("people", 4, dim=-2), pyro.plate("items", 4, dim=-1):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1), obs=y)

    y = torch.randn(4, 4)
    each = dist.Normal(0, 1).log_prob(y)
    for call in pf.log_likelihood, pf.diagnose, lambda m, y: pf.fit(m, y, validation=y):
        with pytest.raises(ValueError, match=r"\['people', 'items'\].*plate="):
            call(model, y)
    assert torch.allclose(pf.log_likelihood(model, y, plate="people"), each.sum(1))
    assert torch.allclose(pf.log_likelihood(model, y, plate="items"), each.sum(0))
    assert pf.to_arviz(model, y, num_samples=2).observed_data["y"].dims == ("people", "items")
    assert pf.fit(model, y, validation=y, plate="people", epochs=1).validation_loss
    with pytest.raises(ValueError, match="Name one of the model's"):
        pf.log_likelihood(model, y, plate="persons")


@pytest.mark.parametrize("rows", [6, 128, 600])
def test_as_many_references_as_rows_are_not_taken_for_the_rows(rows):
    fnp, x, y = small_fnp(references=min(rows, 128), leaves=rows, classes=3)
    found = pf.to_arviz(fnp, x, y, num_samples=2)
    assert list(found.observed_data.data_vars) == ["y"]
    assert found.posterior["reference_z"].dims == (
        "chain",
        "draw",
        "reference",
        "reference_z_dim_0",
    )


@pytest.mark.parametrize("parallel", [False, True])
def test_predictions_ignore_their_rows_and_replicates_follow_the_posterior(parallel):
    y = torch.full((1100,), 50.0)  # several blocks of rows
    data = pf.to_arviz((hierarchy, amortised_guide), y, num_samples=300, parallel=parallel)
    draws, z = torch.as_tensor(data.predictions["y"].values[0]), data.posterior["z"]
    assert list(data.posterior_predictive.data_vars) == list(data.predictions.data_vars) == ["y"]
    assert_mean(draws.mean(1), NEW_ROW.mean)
    assert_mean((draws - 1).square().mean(1), NEW_ROW.variance)
    for block in draws[:, :500], draws[:, 600:]:
        assert np.corrcoef(block.mean(1), data.posterior["mean"][0, :, 0])[0, 1] > 0.97
    assert (data.posterior_predictive["y"] - z).std() == pytest.approx(1, abs=0.01)
    assert np.array_equal(data.posterior["twice"], 2 * z)


@pytest.mark.parametrize("parallel", [False, True])
@pytest.mark.parametrize("rows", [1, 7, 30])
def test_enumerated_latents_are_summed_out_exactly(rows, parallel):
    weights, locs = torch.tensor([0.01, 0.99]), torch.tensor([-5.0, 5.0])

    def model(y):
        with pyro.plate("data", len(y), subsample_size=8, dim=-2) as index:
            k = pyro.sample("k", dist.Categorical(weights), infer={"enumerate": "parallel"})
            with pyro.plate("repeats", 2, dim=-1):
                pyro.sample("y", dist.Normal(locs[k], 1), obs=y[index])

    y = torch.randn(rows, 2) + torch.randn(rows, 1).sign() * 5
    joint = dist.Normal(locs, 1).log_prob(y[..., None]).sum(1) + weights.log()
    assert torch.allclose(pf.log_likelihood(model, y, parallel=parallel), joint.logsumexp(1))
    found = pf.to_arviz(model, y, num_samples=3, parallel=parallel).posterior["k"]
    assert (found.values == joint.argmax(1).numpy()).all()


POSITIONS = torch.arange(50.0)
LOADERS = {
    "shuffled": ({"batch_size": 7, "shuffle": True, "drop_last": True}, range(50)),
    "collated": ({"batch_size": 7, "shuffle": True, "collate_fn": torch.tensor}, range(50)),
    "subset": ({"batch_size": 2, "sampler": SubsetRandomSampler([9, 3, 40])}, [3, 9, 40]),
    "weighted": ({"batch_size": 7, "sampler": WeightedRandomSampler(POSITIONS, 20)}, range(50)),
    "own batches": ({"batch_sampler": [[8, 1], [5]]}, [1, 5, 8]),
    "read in batches": (
        {"batch_size": None, "sampler": BatchSampler(RandomSampler(POSITIONS), 7, False)},
        range(50),
    ),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loaders_scores_are_in_the_order_of_its_data(kind):
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Exponential(1.0), obs=y)

    options, rows = LOADERS[kind]
    loader = DataLoader(POSITIONS, **options)
    assert (-pf.log_likelihood(model, loader)).tolist() == [*rows]
    assert pf.to_arviz(model, loader, num_samples=1).observed_data["y"].values.tolist() == [*rows]
    table = pf.compare({"model": model, "given": -np.array(rows)}, loader)
    assert table.difference_error.max() == 0


@pytest.mark.filterwarnings("ignore::UserWarning:arviz")
def test_arviz_plots_and_stores_the_export(tmp_path):
    fnp, x, y = small_fnp(leaves=30)
    data = pf.to_arviz(fnp, x, y, num_samples=30)
    assert data.posterior_predictive["y"].dims == ("chain", "draw", "row")
    assert "log_likelihood" not in data
    data.to_netcdf(tmp_path / "fnp.nc")
    assert np.array_equal(az.from_netcdf(tmp_path / "fnp.nc").observed_data["y"], y)
    (az.plot_ppc if az.__version__.startswith("0.") else az.plot_ppc_dist)(data)
    assert len(plt.gcf().axes[0].lines) > 20
    plt.close("all")
    vae, x = small_vae()
    assert pf.to_arviz(vae, x, num_samples=3).posterior_predictive["x"].shape == (1, 3, 8, 3)


def test_parents_are_drawn_beside_their_query():
    fnp, x, _ = small_fnp(features=4)
    references, parents = fnp.process.reference_x.reshape(-1, 2, 2), fnp.parents(x, 2)
    picture = pf.plot_parents(x.reshape(-1, 2, 2), references, parents).images[0].get_array()
    plt.close("all")
    assert np.array_equal(picture[5:7, 1:3], x[1].reshape(2, 2))
    assert np.array_equal(picture[5:7, 9:11], references[parents.indices[1, 1]])


@pytest.mark.parametrize("guide", [AutoNormal, AutoNormalMessenger])
def test_a_plate_over_the_groups_seen_is_not_taken_for_the_rows(guide):
    def model(group, y):
        with pyro.plate("groups", int(group.max()) + 1):
            effect = pyro.sample("effect", dist.Normal(0, 10))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(effect[group], 1), obs=y)

    group, y, guide = torch.arange(8) % 4, torch.randn(8), guide(model, init_scale=1e-4)
    guide(group, y)
    expected = dist.Normal(guide.median(group, y)["effect"][group], 1).log_prob(y)
    scores = pf.log_likelihood((model, guide), (group, y), num_samples=3)
    assert torch.allclose(scores, expected, atol=0.01)


def test_layers_inside_plain_functions_are_scored_in_evaluation_mode():
    layer = torch.nn.BatchNorm1d(1)

    def model(x):
        with pyro.plate("data", len(x)):
            pyro.sample("x", dist.Normal(layer(x), 1).to_event(1), obs=x)

    assert torch.allclose(
        pf.log_likelihood(model, 5 + torch.randn(9, 1)), torch.tensor(-0.9189), 1e-3
    )
    assert layer.training


def test_a_hopeless_proposal_warns():
    def model(y):
        with pyro.plate("data", len(y)):
            z = pyro.sample("z", dist.Normal(torch.zeros(10), 1).to_event(1))
            pyro.sample("y", dist.Normal(z, 0.1).to_event(1), obs=y)

    with pytest.warns(RuntimeWarning, match="far too low"):
        pf.log_likelihood(model, torch.randn(20, 10), parallel=True)


def test_rows_that_a_subsampling_plate_cannot_place_are_refused():
    def too_small(y):
        with pyro.plate("data", 10, subsample_size=5) as rows:
            pyro.sample("y", dist.Normal(0, 1), obs=y[rows])

    def own_choice(y):
        with pyro.plate("data", len(y), subsample=(rows := torch.randperm(len(y))[:5])):
            pyro.sample("y", dist.Normal(0, 1), obs=y[rows])

    for call in pf.log_likelihood, pf.to_arviz:
        with pytest.raises(ValueError, match="cannot reach all 20 rows"):
            call(too_small, torch.randn(20))
        with pytest.raises(ValueError, match="picks 5 rows for plate 'data' by itself"):
            call(own_choice, torch.randn(20))
    with pytest.raises(ValueError, match="stands for 10 rows, but data has 20"):
        pf.fit(too_small, torch.randn(20))


def test_weights_for_the_training_rows_do_not_propose_for_others():
    def model(y):
        with pyro.plate("data", len(y), subsample_size=4) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y[rows])

    def guide(y):
        with pyro.plate("data", len(y), subsample_size=4) as rows:
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.linspace(-5, 5, 9))[rows], 0.1))

    y = torch.randn(6)
    scores = pf.log_likelihood((model, guide), y, num_samples=20_000, parallel=True)
    assert torch.allclose(scores, dist.Normal(0, 2**0.5).log_prob(y), atol=0.03)


def test_a_messenger_guide_scores_a_plate_of_fixed_size():
    def model(y):
        with pyro.plate("schools", 3):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y)

    y = torch.randn(3)
    scores = pf.log_likelihood((model, AutoNormalMessenger(model)), y, num_samples=2000)
    assert torch.allclose(scores, dist.Normal(0, 2**0.5).log_prob(y), atol=0.06)


def test_a_plate_is_not_the_rows_for_its_length_alone():
    def groups(group, y):
        with pyro.plate("groups", 6):
            effect = pyro.sample("effect", dist.Delta(torch.arange(6.0)))
        with pyro.plate("data", 50, subsample_size=10) as rows:
            pyro.sample("y", dist.Normal(effect[group[rows]], 1), obs=y[rows])

    def time_major(series):
        with pyro.plate("series", series.shape[1]), pyro.plate("time", 4):
            pyro.sample("y", dist.Normal(0, 1), obs=series)

    group, y, series = torch.randperm(6), torch.randn(6), torch.randn(4, 7)
    scores = pf.log_likelihood(groups, (group, y), num_samples=1)
    assert torch.allclose(scores, dist.Normal(group.float(), 1).log_prob(y))
    with pytest.raises(ValueError, match="plate="):
        pf.log_likelihood(time_major, series)
    scores = pf.log_likelihood(time_major, series, plate="series")
    assert torch.allclose(scores, dist.Normal(0, 1).log_prob(series).sum(0))


@pytest.mark.parametrize("call", [pf.log_likelihood, pf.to_arviz, pf.diagnose])
def test_a_column_of_targets_is_refused(call):
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(0, 1), obs=y)

    with pytest.raises(ValueError, match=r"shape \(30, 30\), with more dimensions than plates"):
        call(model, torch.randn(30, 1))
