import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from examples import flat_weights, no_guide, small_fnp, small_vae
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoMultivariateNormal, AutoNormal, AutoNormalMessenger
from scipy import sparse
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import pyroflow as pf


def fit(*args, **options):
    return pf.fit(*args, progress=False, **options)


def mean_model(size=None):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0, 10))
        with pyro.plate("data", size or len(y), subsample=torch.arange(len(y))):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    return model


@pytest.mark.parametrize("form", ["whole", "minibatches", "loader"])
def test_a_users_program_reaches_the_conjugate_posterior(form):
    y = 5 + torch.randn(400)
    model = mean_model(None if form == "whole" else 400)
    guide = AutoNormal(model)
    loader = DataLoader(TensorDataset(y), batch_size=100, shuffle=True)
    data = {"whole": y, "minibatches": {"y": y.double().numpy()}, "loader": loader}[form]
    fit((model, guide), data)
    assert guide.locs.mean.item() == pytest.approx(y.mean().item(), abs=0.03)
    assert guide.scales.mean.item() == pytest.approx(400**-0.5, rel=0.25)


def test_the_history_is_the_elbo_per_row():
    y = torch.randn(300)

    def model(y, size):
        with pyro.plate("data", size or len(y), subsample=torch.arange(len(y))):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.ones(())), 1), obs=y)

    expected = Trace_ELBO().loss(model, no_guide, y, None) / 300
    for size in (None, 300):
        history = fit(model, (y, size), epochs=2, batch_size=70, learning_rate=1e-9)
        assert history.loss == pytest.approx([expected] * 2, rel=1e-5)


@pytest.mark.parametrize("batch_size", [4, None])
def test_a_plate_whose_size_disagrees_with_the_data_is_refused(batch_size):
    fnp, x, y = small_fnp()
    with pytest.raises(ValueError, match="'leaves' stands for 8 rows, but data has 6"):
        fit(fnp, (x[:6], y[:6]), batch_size=batch_size)


def test_minibatches_that_would_give_a_wrong_posterior_are_refused():
    def local(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y)

    def by_row(y):
        with pyro.plate("data", len(y)):
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(len(y))), 1))

    y, model = torch.randn(40), mean_model()
    with pytest.raises(ValueError, match=r"underweights the data against \['mean'\]"):
        fit((model, AutoNormal(model)), y, batch_size=10)
    with pytest.raises(ValueError, match="parameters for each row"):
        fit((local, AutoNormal(local)), y, batch_size=10)
    with pytest.raises(ValueError, match="batch_size set to the number of rows"):
        fit((local, by_row), y, batch_size=10)
    fit((local, by_row), y, epochs=500)
    assert torch.allclose(pyro.param("loc"), y / 2, atol=0.3)


def test_early_stopping_restores_the_best_weights():
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1), obs=y)

    # On its way to the training rows, the mean passes the validation rows.
    validation = torch.full((5,), 3.0)
    history = fit(model, torch.full((5,), 100.0), validation=validation, patience=3)
    best = history.validation_loss[history.best_epoch]
    assert (
        best == min(history.validation_loss.values()) < history.validation_loss[len(history.loss)]
    )
    assert len(history.loss) == history.best_epoch + 3 * 50
    assert -pf.log_likelihood(model, validation).mean() == pytest.approx(best)


def test_a_seed_repeats_a_run_with_no_solve_and_validation_does_not_disturb_it(monkeypatch):
    monkeypatch.delattr(pf.Solver, "integrate")
    monkeypatch.setattr("pyroflow.training.fit.STEPS_BETWEEN_CHECKS", 1)

    def run(validate):
        torch.manual_seed(0)
        vae, x = small_vae(prior="flow", decoder="flow")
        return fit(vae, x, validation=x if validate else None, epochs=4, batch_size=4)

    assert run(True) == run(True)
    assert run(True).loss == run(False).loss
    assert pyro.infer.is_validation_enabled()


def test_a_users_module_trains_without_registering_its_weights():
    class Program(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.line = torch.nn.Linear(1, 1).double()

        def model(self, x, y):
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(self.line(x)[:, 0], 1), obs=y)

        guide = staticmethod(no_guide)

    program, x = Program(), torch.randn(50, 1)
    fit(program, (x, 2 * x[:, 0] - 1), epochs=400, learning_rate=0.05)
    assert flat_weights(program).tolist() == pytest.approx([2, -1], abs=0.01)


def test_a_stream_of_unknown_length():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(50 + torch.randn(100, 2))

    flow = pf.Flow(2, hidden=8)
    assert len(fit(flow, DataLoader(Stream(), batch_size=32), epochs=3).loss) == 3
    assert torch.allclose(flow().sample((500,)).mean(0), torch.tensor(50.0), atol=0.3)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, FloatingPointError])
def test_a_failure_reaches_the_caller_and_leaves_the_last_good_weights(failure):
    def model(y):
        loc = pyro.param("loc", torch.zeros(()))
        if loc > 3 and failure is KeyboardInterrupt:
            raise KeyboardInterrupt
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(loc, 1), obs=y)
        pyro.factor("cliff", torch.tensor(-torch.inf if loc > 3 else 0.0))

    with pytest.raises(failure, match="cliff" if failure is FloatingPointError else None):
        fit(model, torch.full((5,), 10.0))
    assert 1 < pyro.param("loc") < 3
    assert pyro.infer.is_validation_enabled()


def test_the_progress_bar_shows_the_losses(capsys):
    pf.fit(pf.Flow(1, hidden=4), torch.randn(9, 1), validation=torch.randn(9, 1), epochs=2)
    assert "validation=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 0}, "epochs is 0"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"learning_rate": -1}, "learning_rate is -1"),
        ({"patience": 0}, "patience is 0"),
        ({"validation": torch.zeros(0, 2)}, "validation has no rows"),
        ({"validation": (torch.zeros(3, 2), torch.zeros(4))}, "rows differ"),
    ],
)
def test_impossible_settings(options, message):
    with pytest.raises(ValueError, match=message):
        fit(pf.Flow(2), torch.randn(5, 2), **options)


def test_programs_that_cannot_train_are_refused():
    fnp, x, _ = small_fnp()
    with pytest.raises(TypeError, match="program is a str"):
        fit("fnp", x)
    with pytest.raises(ValueError, match="nothing to train"):
        fit(lambda x: pyro.sample("x", dist.Normal(0, 1).expand(x.shape).to_event(), obs=x), x)
    with pytest.raises(ValueError, match=r"guide has no sites for .*'y'.*Pass the targets"):
        fit(fnp, x)


@pytest.mark.parametrize("guide", [AutoNormal, AutoMultivariateNormal])
def test_a_posterior_far_from_its_start_is_reached(guide):
    y = 170 + 10 * torch.randn(200)

    def model(y):
        mean, scale = (
            pyro.sample("mean", dist.Normal(0, 1e3)),
            pyro.sample("scale", dist.HalfNormal(100)),
        )
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mean, scale), obs=y)

    guide = guide(model)
    fit((model, guide), y)
    low, middle, high = guide.quantiles([0.1587, 0.5, 0.8413])["mean"].tolist()
    assert middle == pytest.approx(y.mean().item(), abs=0.3)
    assert (high - low) / 2 == pytest.approx(y.std().item() / 200**0.5, rel=0.25)


@pytest.mark.parametrize("guide", [AutoNormal, AutoNormalMessenger])
def test_an_autoguides_row_latents_stay_with_their_rows_under_a_sized_plate(guide):
    def model(y):
        with pyro.plate("data", 300, subsample=torch.arange(len(y))):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y)

    y, guide = torch.randn(300), guide(model)
    fit((model, guide), y, epochs=400)
    assert torch.allclose(guide.median(y)["z"], y / 2, atol=0.3)


def test_a_new_layer_trains_under_a_name_that_the_store_already_has():
    x = torch.randn(20, 1)
    for line in (torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)):

        def model(x, line=line):
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(pyro.module("line", line)(x), 1).to_event(1), obs=x)

        fit(model, x, epochs=200, learning_rate=0.05)
        assert flat_weights(line).tolist() == pytest.approx([1, 0], abs=0.02)


def test_arrays_that_float32_would_blur_are_refused():
    with pytest.raises(ValueError, match=r"near 1\.7e\+09.*float32"):
        fit(pf.Flow(1), 1.7e9 + torch.randn(50, 1).double().numpy())


def test_weights_that_are_unfrozen_later_train():
    fnp, *data = small_fnp()
    before = flat_weights(head := fnp.likelihood.requires_grad_(False))
    fit(fnp, tuple(data), epochs=12, before_step=lambda step: head.requires_grad_(step >= 8))
    assert (flat_weights(head) != before).float().mean() > 0.9


def test_a_stream_is_checked_in_every_epoch():
    fnp, x, y = small_fnp(classes=2)
    shifts = iter([0, 0, 0, 0.7])

    class Stream(IterableDataset):
        def __iter__(self):
            return zip(x, y + next(shifts), strict=True)

    with pytest.raises(ValueError, match="there are 2 classes"):
        fit(fnp, DataLoader(Stream(), batch_size=4), epochs=3)


def test_references_among_the_training_rows_are_refused():
    fnp, x, y = small_fnp()
    fnp.process.set_reference(x[:5], y[:5])
    with pytest.raises(ValueError, match="its own parent"):
        fit(fnp, (x, y))


def test_a_keyword_that_pyro_would_take_is_named():
    with pytest.raises(TypeError, match="Pass data as a tuple"):
        fit(pf.Flow(1, 1), {"x": torch.ones(3, 1), "context": torch.ones(3, 1)})


def test_a_column_that_only_varies_by_rounding_is_a_constant():
    assert fit(pf.Flow(1, hidden=2), np.array([[0.3], [0.1 + 0.2]] * 10), epochs=1).loss


def test_the_rate_rises_over_the_warmup_and_falls_along_a_cosine():
    def model(y):  # a constant gradient, so that Adam moves by its rate
        pyro.factor("slope", pyro.module("line", line).bias.sum())

    line, seen = torch.nn.Linear(1, 1), []
    options = {"epochs": 10, "warmup": 1, "learning_rate": 0.1}
    fit(model, torch.ones(1), before_step=lambda _: seen.append(line.bias.item()), **options)
    assert np.diff(seen)[[0, 5, 8]] == pytest.approx([0.05, 0.05, 0.00955], rel=1e-3)


def test_a_plate_that_subsamples_sets_the_steps_of_an_epoch():
    def model(y):
        with pyro.plate("data", len(y), subsample_size=100) as rows:
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1), obs=y[rows])

    y, steps = torch.ones(450), []
    history = fit(model, y, epochs=2, learning_rate=1e-9, before_step=steps.append)
    assert len(steps) == 10
    assert history.loss == pytest.approx([-dist.Normal(0, 1).log_prob(y[0]).item()] * 2)
    with pytest.raises(ValueError, match="'data' draws batches of its own"):
        fit(model, y, batch_size=50)


FEATURES = {
    "own row": lambda x: x.square(),
    "noisy": lambda x: x + torch.rand(len(x)),
    "lag": lambda x: x.roll(1),
    "season": lambda x: torch.cat([x.new_zeros(12), x[:-12]]),
    "trend": lambda x: torch.arange(len(x)) / 300,
    "centred": lambda x: x - x.mean(),
    "last state": lambda x: pyro.param("moves", torch.ones(2))[(x.roll(1) > 0).long()],
}


@pytest.mark.parametrize("kind", FEATURES)
def test_rows_that_depend_on_each_other_are_not_cut_into_batches(kind):
    def model(x, y):
        sizes.append(len(x))
        mean = pyro.param("slope", torch.zeros(())) * FEATURES[kind](x)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    data, sizes, are_apart = (torch.randn(300), torch.randn(300)), [], kind in ("own row", "noisy")
    fit(model, data, epochs=1, learning_rate=1e-9)
    assert sizes[-1] == (100 if are_apart else 300)
    assert abs(pyro.param("slope")) < 1e-6
    if not are_apart:
        with pytest.raises(ValueError, match=r"density at \['y'\] depends on other rows"):
            fit(model, data, batch_size=50)


@pytest.mark.parametrize("is_automatic", [False, True])
@pytest.mark.parametrize("is_indexed", [False, True])
def test_weights_for_each_row_get_minibatches_only_with_the_rows_indices(is_indexed, is_automatic):
    def rows(index, y):
        sizes.append(len(y))
        return pyro.plate("data", 200, subsample=index if is_indexed else torch.arange(len(y)))

    def model(index, y):
        with rows(index, y):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y)

    def by_hand(index, y):
        with rows(index, y) as own:
            pyro.sample("z", dist.Normal(pyro.param("loc", torch.zeros(200))[own], 0.5**0.5))

    program = model, AutoNormal(model, create_plates=rows) if is_automatic else by_hand
    data, sizes = (torch.arange(200), 2**0.5 * torch.randn(200)), []
    fit(program, data, epochs=150, learning_rate=0.01)
    assert sizes[-1] == (100 if is_indexed else 200)
    z = pf.to_arviz(program, data, num_samples=100).posterior["z"].mean(("chain", "draw"))
    assert np.corrcoef(z, data[1])[0, 1] > 0.95
    if is_automatic:  # its latents are not needed for new rows, whatever their indices
        new = torch.arange(200, 205), torch.zeros(5)
        scores = pf.log_likelihood(program, new, num_samples=5000, parallel=True)
        assert scores.tolist() == pytest.approx([-0.5 * np.log(4 * np.pi)] * 5, abs=0.03)


@pytest.mark.parametrize("how", ["subsample_size", "scale"])
def test_other_ways_to_scale_a_callers_batch(how):
    def model(y):
        mean = pyro.sample("mean", dist.Normal(0, 10))
        size, scale = (400, 1) if how == "subsample_size" else (len(y), 400 / len(y))
        plate = pyro.plate("data", size, subsample_size=len(y) if size == 400 else None)
        with plate, pyro.poutine.scale(scale=scale):
            pyro.sample("y", dist.Normal(mean, 1), obs=y)

    y, guide = torch.randn(1000), AutoNormal(model)
    fit((model, guide), DataLoader(y[:400], 100, shuffle=True), epochs=150)
    assert guide.scales.mean.item() == pytest.approx(400**-0.5, rel=0.25)
    scores = pf.log_likelihood((model, guide), y, parallel=True)
    assert torch.allclose(scores, dist.Normal(y[:400].mean(), 1).log_prob(y), atol=0.15)


def test_a_guide_that_cannot_subsample_its_latents_is_refused():
    def model(y):
        with pyro.plate("data", len(y), subsample_size=5) as rows:
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0, 1)), 1), obs=y[rows])

    for call in fit, pf.to_arviz:
        with pytest.raises(ValueError, match="AutoMultivariateNormal cannot subsample"):
            call((model, AutoMultivariateNormal(model)), torch.randn(20))


def test_a_guide_that_enumerates_gives_an_exact_loss():
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("k", dist.Bernoulli(0.5)), 1), obs=y)

    def guide(y):
        with pyro.plate("data", len(y)):
            logits = y - pyro.param("middle", torch.tensor(0.5))
            pyro.sample("k", dist.Bernoulli(logits=logits + 1), infer={"enumerate": "parallel"})

    y = torch.randn(10)
    q = dist.Bernoulli(logits=y + 0.5)
    fits = dist.Normal(torch.tensor([[0.0], [1.0]]), 1).log_prob(y) - np.log(2)
    elbo = (1 - q.probs) * fits[0] + q.probs * fits[1] + q.entropy()
    history = fit((model, guide), y, epochs=2, learning_rate=1e-9)
    assert history.loss == pytest.approx([-elbo.mean().item()] * 2, rel=1e-5)


def test_a_model_that_holds_its_data_needs_none():
    y = 3 + torch.randn(50)

    def model():
        with pyro.plate("data", 50, subsample_size=20) as rows:
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1), obs=y[rows])

    fit(model, epochs=200, learning_rate=0.01)
    expected = dist.Normal(y.mean(), 1).log_prob(y)
    assert torch.allclose(pf.log_likelihood(model), expected, atol=0.1)
    assert np.array_equal(pf.to_arviz(model, num_samples=1).observed_data["y"], y)


SPARSE = {
    "csr": lambda x: sparse.csr_array(x.numpy()),
    "coo": lambda x: sparse.coo_matrix(x.double().numpy()),
    "torch csr": torch.Tensor.to_sparse_csr,
    "torch coo": torch.Tensor.to_sparse,
}


@pytest.mark.filterwarnings("ignore:Sparse")
@pytest.mark.parametrize("kind", SPARSE)
def test_sparse_counts_train_as_dense_ones_a_batch_at_a_time(kind):
    def model(x, exposure):
        rate = pyro.param("rate", torch.ones(500), constraint=dist.constraints.positive)
        with pyro.plate("cells", len(x)):
            pyro.sample("x", dist.Poisson(rate * exposure[:, None]).to_event(1), obs=x)

    def outcome(x):
        pyro.clear_param_store()
        torch.manual_seed(0)
        return fit(model, (x, exposure), epochs=1), pf.log_likelihood(model, (x, exposure)).tolist()

    counts, exposure = torch.poisson(torch.full((5000, 500), 0.01)), 1 + torch.rand(5000)
    expected, stored = outcome(counts), SPARSE[kind](counts)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert outcome(stored) == expected
    assert max(event.self_cpu_memory_usage for event in profile.events()) < counts.nbytes / 4


def test_an_autoencoder_splits_and_trains_on_sparse_counts():
    def losses(counts):
        torch.manual_seed(0)
        reference, leaves = pf.split_reference(counts, 5)
        assert sparse.issparse(leaves) == sparse.issparse(counts)
        head = pf.nn.CountHead(4, context=40)
        return fit(pf.FPVAE(pf.nn.MLP(4, 4), head, reference, num_data=25), leaves, epochs=2).loss

    counts = torch.poisson(torch.ones(30, 4))
    assert losses(sparse.csr_array(counts.numpy())) == losses(counts)


@pytest.mark.parametrize(
    "cut", [lambda x: x[::4], lambda x: x[:3], lambda x: x.T[:, :3].T, lambda x: x[:1].expand(3, 2)]
)
@pytest.mark.parametrize("in_store", [False, True])
def test_a_slice_trains_as_a_copy_does_and_leaves_its_source_alone(cut, in_store):
    def trained(start):
        pyro.clear_param_store()
        module = torch.nn.ParameterDict({"centres": torch.nn.Parameter(start)})

        def model(y):
            centres = (
                pyro.param("centres", start) if in_store else pyro.module("own", module)["centres"]
            )
            with pyro.plate("data", len(y)):
                pyro.sample("y", dist.Normal(centres, 1).to_event(2), obs=y)

        fit(model, torch.arange(6.0).view(1, 3, 2), epochs=20, learning_rate=0.1)
        return pyro.param("centres") if in_store else module["centres"]

    source = torch.randn(12, 2)
    before = source.clone()
    assert torch.equal(
        trained(cut(source)), trained(cut(before).clone(memory_format=torch.contiguous_format))
    )
    assert torch.equal(source, before)


@pytest.mark.parametrize("in_store", [False, True])
def test_complex_weights_and_those_that_share_memory_train(in_store):
    flat = torch.zeros(3, 2)
    module = torch.nn.ParameterList([torch.zeros(2, dtype=torch.cfloat), flat[:, 0], flat[:, 1]])

    def model(y):
        z, first, second = pyro.module("own", module)
        z = pyro.param("z", torch.zeros(2, dtype=torch.cfloat)) if in_store else z
        pyro.sample(
            "y", dist.Normal(torch.cat([z.real, z.imag, first, second]), 1).to_event(1), obs=y
        )

    fit(model, y := torch.linspace(-1, 1, 10), epochs=300, learning_rate=0.05)
    z = pyro.param("z") if in_store else module[0]
    assert torch.allclose(torch.cat([z.real, z.imag, *flat.T]), y, atol=0.01)


@pytest.mark.parametrize(
    "mode", [torch.inference_mode, torch.no_grad, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_changes_no_fit(mode):
    def outcome():
        torch.manual_seed(0)
        flow, x = pf.Flow(2, hidden=4), torch.randn(50, 2)
        return fit(flow, x, validation=x, epochs=3), flat_weights(flow).tolist()

    expected = outcome()
    with mode():
        assert outcome() == expected


@pytest.mark.parametrize("build", [small_fnp, small_vae])
def test_a_layer_as_wide_as_the_rows_are_many_is_no_weight_for_each_row(build):
    program, *data = build(leaves=8 if build is small_fnp else 16)  # their heads' hidden sizes
    steps = []
    fit(program, tuple(data), batch_size=4, epochs=1, before_step=steps.append)
    assert len(steps) == len(data[0]) // 4


def test_stop_after_repeats_a_run_up_to_that_epoch():
    def run(**options):
        torch.manual_seed(0)
        flow, x = pf.Flow(1, hidden=2), torch.randn(20, 1)
        history = pf.fit(flow, x, epochs=9, validate_every=1, progress=False, **options)
        return history, flat_weights(flow)

    whole, best = run(validation=lambda epoch: abs(epoch - 4))
    short, last = run(stop_after=4)
    assert (short.loss, short.best_epoch) == (whole.loss[:4], 4)
    assert torch.equal(last, best)
