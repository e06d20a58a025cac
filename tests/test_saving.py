import copy
import dataclasses
import datetime
import decimal
import enum
import fractions
import json
import lzma
import os
import pickle
import pickletools
import resource
import subprocess
import sys
from pathlib import Path

import dateutil.tz
import joblib
import kinds
import numpy as np
import pandas as pd
import parts
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from examples import flat_weights, perturbed, small_fnp, small_vae
from hypothesis import given, settings
from hypothesis import strategies as st
from kinds import KINDS, NUMBERS, POINTS, TABLE, answers
from pyro.distributions import transforms
from pyro.infer import autoguide
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from torch import nn

import pyroflow as pf
from pyroflow.core import archive
from pyroflow.saving.kinds import kind_of

MODEL = "model of pf.save"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def reloaded(model, path, into=None):
    pf.save(model, path)
    return pf.load(path, into)


def draws(model):
    """Answers that take random numbers."""
    torch.manual_seed(0)
    if isinstance(model, pf.FNPRegressor | pf.FlowRegressor):
        return model.sample(TABLE[:2], 2).tolist()
    if isinstance(model, pf.FPAutoencoder):
        return model.sample(3, covariates="up").to_csv()
    if isinstance(model, pf.FPVAE):
        return model.generate(3).sample().tolist()
    return model.sample(num_samples=3)["mean"].tolist() if hasattr(model, "simulator") else None


def test_each_kind_gives_the_same_answers_in_a_fresh_process_and_by_other_means(tmp_path):
    expected = {}
    for kind, (build, *_) in KINDS.items():
        pf.save(model := build(), tmp_path / kind)
        expected[kind] = [answers(kind, model), draws(model)]
        if kind != "own program":
            joblib.dump(model, tmp_path / "dump")
            others = pickle.loads(pickle.dumps(model)), joblib.load(tmp_path / "dump")
            for other in (*others, copy.deepcopy(model)):
                assert answers(kind, other) == pytest.approx(expected[kind][0], rel=1e-6), kind
    code = f"""
import json, kinds, test_saving
models = {{kind: kinds.load(kind, {str(tmp_path)!r} + "/" + kind) for kind in kinds.KINDS}}
print(json.dumps({{k: [kinds.answers(k, m), test_saving.draws(m)] for k, m in models.items()}}))"""
    found = subprocess.check_output([sys.executable, "-c", code], cwd=kinds.SAVED.parent)
    assert json.loads(found) == expected


@pytest.mark.parametrize("version", sorted(folder.name for folder in kinds.SAVED.iterdir()))
@pytest.mark.parametrize("kind", KINDS)
def test_the_files_of_every_format_version_open_whole(kind, version, path):
    folder = kinds.SAVED / version
    path.write_bytes(lzma.decompress((folder / f"{kind.replace(' ', '_')}.xz").read_bytes()))
    model, expected = kinds.load(kind, path), json.loads((folder / "answers.json").read_text())
    assert answers(kind, model) == pytest.approx(expected[kind], rel=2e-3, abs=2e-3)
    assert "nan" not in str(draws(model))
    if version == "1" and kind.endswith("Regressor"):
        assert model.get_params()["target"] == "real"
        assert model.schema_.kind[:4].tolist() == ["number", "number", *["category"] * 2]
        assert (
            model.predict(TABLE.assign(town=TABLE.town.str.upper())).tolist()
            == model.predict(TABLE).tolist()
        )
    if kind == "FNPRegressor":
        assert model.set_params(warm_start=True).fit(TABLE, NUMBERS[:, 1]).history_.loss


def test_a_joblib_dump_from_the_time_of_format_1_is_upgraded(path):
    dump = Path(__file__).parent / "pickles" / "format_1.joblib.xz"
    modules, saved = set(sys.modules), pf.upgrade(dump)
    assert "pyroflow.estimators.tables" not in sys.modules
    assert modules <= set(sys.modules)
    table = TABLE[["size", "town"]]
    regressor, autoencoder = (reloaded(model, path) for model in saved["models"])
    assert regressor.predict(table[:3]) == pytest.approx(saved["answers"][0], abs=1e-4)
    assert autoencoder.transform(NUMBERS[:3]).ravel() == pytest.approx(
        saved["answers"][1], abs=1e-4
    )


def test_a_checkpoint_of_version_1_is_resumed(path, monkeypatch):
    def run(**options):
        torch.manual_seed(0)
        return pf.fit(pf.Flow(3, hidden=2), POINTS, epochs=6, progress=False, **options).loss

    def stop(step):
        if step == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as earlier:
        earlier.setattr(archive, "VERSION", 1)
        with pytest.raises(KeyboardInterrupt):
            run(checkpoint=pf.Checkpoint(path, seconds=0), before_step=stop)
    assert b'"pyroflow":"1 ' in path.read_bytes()
    steps = []
    assert run(checkpoint=path, before_step=steps.append) == run()
    assert steps == [4, 5]
    assert b'"pyroflow":"2 ' in path.read_bytes()


@pytest.mark.parametrize("kind", KINDS)
def test_a_model_loaded_under_inference_mode_answers_and_can_train(kind, path):
    pf.save(model := KINDS[kind][0](), path)
    expected = answers(kind, model)
    pyro.clear_param_store()
    with torch.inference_mode():
        model = kinds.load(kind, path)
        assert answers(kind, model) == expected
    assert answers(kind, model) == expected
    if kind == "own program":
        pf.fit(model, POINTS, epochs=2, progress=False)
        assert answers(kind, model)[-1] != expected[-1]  # the autoguide's scale
    else:
        module = getattr(model, "program_", getattr(model, "density_", model))
        assert not any(tensor.is_inference() for tensor in module.state_dict().values())


@pytest.mark.parametrize("whole", [False, True])
def test_a_program_built_and_loaded_under_inference_mode_trains_as_the_saved_one(whole, path):
    saved, x, y = small_fnp(encoder=Network())
    pf.save(saved, path)
    with torch.inference_mode():
        loaded = pf.load(path, small_fnp(encoder=Network())[0] if whole else Network())
        loaded.predict(x)
    for fnp in saved, loaded:
        torch.manual_seed(0)
        pf.fit(fnp, (x, y), epochs=2, progress=False)
    assert torch.equal(flat_weights(loaded), flat_weights(saved))


@pytest.mark.parametrize("whole", [False, True])
def test_each_public_part_is_rebuilt_from_its_arguments(whole, path):
    into = perturbed(parts.built()) if whole else parts.own_code()
    loaded = reloaded(saved := parts.built(), path, into)
    assert parts.answers(loaded) == parts.answers(saved)
    assert repr(loaded) == repr(saved)
    with pytest.raises(ValueError, match="Select those, in that order"):
        loaded["FunctionalProcess"].embed(parts.NAMED[["b", "a", "c"]])


@pytest.mark.parametrize("suffix", ["safetensors", "pickle"])
def test_each_public_part_of_format_1_opens_whole(suffix, path):
    path.write_bytes(lzma.decompress((parts.OLD / f"parts.{suffix}.xz").read_bytes()))
    opened = pf.upgrade(path) if suffix == "pickle" else pf.load(path, parts.own_code())
    found = parts.answers(reloaded(opened, path, parts.own_code()))
    for name, expected in json.loads((parts.OLD / "parts.json").read_text()).items():
        assert found[name] == pytest.approx(expected, rel=2e-3, abs=2e-3), name
    with pytest.raises(ValueError, match="Select those, in that order"):
        opened["FunctionalProcess"].embed(parts.NAMED[["b", "a", "c"]])


def test_every_public_class_with_weights_is_a_kind():
    public = [getattr(place, name) for place in (pf, pf.nn) for name in place.__all__]
    classes = {c for c in public if isinstance(c, type) and issubclass(c, nn.Module | pf.Manifold)}
    assert {c for c in classes if kind_of(c) is None} == {pf.Module, pf.Manifold, pf.nn.Field}


@pytest.mark.parametrize("kind", ["FNPClassifier", "FPAutoencoder", "FlowRegressor"])
def test_neither_file_nor_pickle_of_an_estimator_holds_the_insides_of_a_class(kind, path):
    pf.save(model := KINDS[kind][0](), path)
    entries = archive.read(path, MODEL)[1]["entries"]
    assert all("tensor" in entry or "kind" in entry for entry in entries)
    texts = (argument for _, argument, _ in pickletools.genops(pickle.dumps(model)))
    ours = {text for text in texts if str(text).startswith(("pyroflow.", "torch.nn"))}
    assert ours == {type(model).__module__}


def test_an_estimator_pickles_what_a_file_cannot_hold():
    X = pd.DataFrame(NUMBERS, columns=[fractions.Fraction(1, 2), fractions.Fraction(1, 3)])
    X[0] = pd.date_range("2020", periods=40, tz=dateutil.tz.tzutc())
    model = pf.FlowDensity(max_steps=1, random_state=0).fit(X)
    assert pickle.loads(pickle.dumps(model)).sample(3).equals(model.sample(3))


def test_what_a_user_changes_inside_our_modules_is_kept(path):
    fnp, x, _ = small_fnp(encoder=Network())
    fnp.likelihood.network.layers.insert(1, nn.Tanh())
    fnp.class_names, fnp.parallel = ["a"], False
    fnp.register_buffer("shift", torch.ones(2))
    loaded = reloaded(fnp, path, Network())
    assert (loaded.class_names, loaded.parallel, loaded.shift.tolist()) == (["a"], False, [1, 1])
    means = (each.predict(x, 3, torch.Generator().manual_seed(0)).mean for each in (fnp, loaded))
    assert torch.equal(*means)
    model = KINDS["FlowRegressor"][0]()
    model.density_.flow.field.of_time.layers.append(nn.Tanh())
    model.own_ = pd.Series([1], name="kept")
    twin = pickle.loads(pickle.dumps(model))
    assert (answers("FlowRegressor", twin), twin.own_.name) == (
        answers("FlowRegressor", model),
        "kept",
    )
    (network := pf.nn.MLP(2, 2)).layers[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="your own MLP"):
        reloaded(network, path)


def test_a_flow_whose_path_was_replaced_keeps_its_field(path):
    (flow := perturbed(pf.Flow(3, hidden=2))).path = pf.TrigonometricPath()
    assert torch.equal(reloaded(flow, path)().decode(POINTS), flow().decode(POINTS))


class Selection(nn.Module):
    def __init__(self, last=True):
        super().__init__()
        self.register_buffer("kept", torch.tensor([True, True, last]))

    def forward(self, x):
        return x[:, self.kept]


@pytest.mark.parametrize(
    ("build", "into"),
    [(lambda: Selection(False), Selection), (lambda: nn.BatchNorm1d(3, affine=False), type(None))],
)
def test_a_program_is_rebuilt_around_its_encoder_as_that_was_saved(build, into, path):
    fnp = pf.ResidualFNP(build(), pf.nn.NormalHead(context=2), POINTS, POINTS[:, 0], num_data=40)
    perturbed(fnp.double()).set_reference(POINTS[:9])
    loaded = reloaded(fnp, path, into())
    assert torch.equal(loaded.predict(POINTS).mean, fnp.predict(POINTS).mean)


@pytest.mark.parametrize(
    ("then", "now"),
    [("A-DEC", "Y"), ("Q-SEP", "Q-SEP"), ("H", "h"), ("15T", "15min"), ("W-SUN", "W")],
)
def test_periods_open_whichever_pandas_named_their_unit(then, now, path):
    values = [{"pandas dtype": f"period[{then}]"}, {"period": [50, then]}, {"pandas dtype": "str"}]
    archive.write(path, MODEL, {"root": values, "entries": [], "store": {}}, {})
    text = pd.Series(["a"]).dtype
    assert pf.load(path) == [pd.PeriodDtype(now), pd.Period(ordinal=50, freq=now), text]


def test_a_state_dict_restores_a_program_whose_references_have_changed():
    saved = KINDS["ResidualFNP"][0]()
    other = copy.deepcopy(saved)
    perturbed(other).set_reference(POINTS[:7], POINTS[:7, 0])
    other.load_state_dict(saved.state_dict())
    assert answers("ResidualFNP", other) == answers("ResidualFNP", saved)


@pytest.mark.parametrize(
    "names",
    [
        [("a", 1), ("a", 2)],
        [pd.Timestamp(2020, 1, 1, tz="Asia/Tokyo"), pd.Timestamp(2021, 1, 1, tz="Asia/Tokyo")],
        [datetime.date(2020, 1, 1), decimal.Decimal("0.1")],
        [pd.Period("2020-01"), pd.Timedelta(1, "h")],
        ["\ud800", '"}\0'],
    ],
    ids=repr,
)
def test_odd_column_names_and_a_random_state_survive(names, path):
    X = pd.DataFrame(NUMBERS, columns=pd.Index(names, object))
    model = pf.FlowDensity(max_steps=1, random_state=np.random.RandomState(3)).fit(X)
    loaded = reloaded(model, path)
    assert list(loaded.schema_.index) == names
    assert np.array_equal(loaded.score_samples(X.iloc[:, ::-1]), model.score_samples(X))
    assert np.array_equal(loaded.sample(2), model.sample(2))


class Network(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.cell, self.unlisted = nn.GRU(1, width, batch_first=True), [nn.Linear(width, 2)]
        self.register_buffer("shift", torch.randn(()))

    def forward(self, x):
        return self.unlisted[0](self.cell(x[..., None] + self.shift)[1][0])


def test_a_users_network_is_passed_again_alone_or_in_its_program(path):
    fnp, x, _ = small_fnp(encoder=Network(), temperature=0.5)
    pyro.param("unrelated", torch.zeros(()))
    pf.save(fnp, path)
    pyro.param("unrelated").data += 1
    with pytest.raises(ValueError, match=r"your own Network at encoder.*into="):
        pf.load(path)
    whole, network = small_fnp(references=3, encoder=Network())[0], Network()
    assert pf.load(path, into=whole) is whole
    around = pf.load(path, into=network)
    assert around.process.encoder is network
    for loaded in whole, around:
        assert loaded.process.temperature == 0.5
        assert torch.equal(loaded.parents(x, 6).probabilities, fnp.parents(x, 6).probabilities)
    assert pyro.param("unrelated") == 1


def test_a_program_that_does_not_match_is_refused_and_left_as_it_was(path):
    pf.save(small_fnp(encoder=Network())[0], path)
    other = small_fnp(encoder=Network(5))[0]
    before = flat_weights(other)
    with pytest.raises(ValueError, match=r"into\.encoder.* has shape .* but the file has"):
        pf.load(path, into=other)
    assert torch.equal(flat_weights(other), before)
    with pytest.raises(ValueError, match="has a FPVAE, but the file has a FNP"):
        pf.load(path, into=small_vae()[0])
    with pytest.raises(ValueError, match="no place for"):
        pf.load(path, into=(Network(), Network()))


def test_a_loaded_program_takes_the_files_dtype_and_trains_on(path):
    (saved, x, y), fresh = small_fnp(), small_fnp()[0]
    for loaded in reloaded(saved.double(), path), pf.load(path, into=fresh):
        assert torch.equal(flat_weights(loaded), flat_weights(saved))
        pf.fit(loaded, (x, y), epochs=2, progress=False)
        assert (flat_weights(loaded) != flat_weights(saved)).float().mean() > 0.5


def regression(x):
    slope = pyro.sample("slope", dist.Normal(0, 1).expand([2]).to_event(1))
    scale = pyro.sample("scale", dist.LogNormal(0, 1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(x[:, :2] @ slope, scale), obs=x[:, 2])


def guide_list(model):
    guide = autoguide.AutoGuideList(model)
    guide.append(autoguide.AutoDelta(pyro.poutine.block(model, expose=["scale"])))
    guide.append(autoguide.AutoDiagonalNormal(pyro.poutine.block(model, expose=["slope"])))
    return guide


@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        autoguide.AutoMultivariateNormal,
        autoguide.AutoIAFNormal,
        autoguide.AutoNormalMessenger,
        guide_list,
    ],
    ids=lambda make: make.__name__,
)
def test_autoguides_are_restored_whether_or_not_they_have_run(make, has_run, path):
    def draw(guide):
        torch.manual_seed(0)
        return {name: value.tolist() for name, value in guide(POINTS).items()}

    pf.fit(program := (regression, make(regression)), POINTS, epochs=20, progress=False)
    expected = draw(program[1])
    pf.save(program, path)
    pyro.clear_param_store()
    guide = make(regression)
    if has_run:
        guide(POINTS)
    assert draw(pf.load(path, into=(regression, guide))[1]) == expected


def random_effects(x):
    scale = pyro.sample("scale", dist.LogNormal(0, 1))
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(pyro.sample("slope", dist.Normal(0, 1)), scale), obs=x[:, 2])


@pytest.mark.parametrize("rows", [7, 90])
@pytest.mark.parametrize(
    "make", [autoguide.AutoNormal, autoguide.AutoMultivariateNormal, guide_list]
)
def test_a_guide_with_latents_for_each_row_can_meet_other_rows_first(make, rows, path):
    def outcome(program):
        torch.manual_seed(0)
        scores = pf.log_likelihood(program, new, num_samples=1)
        return scores.tolist(), program[1].median(POINTS)["slope"].tolist()

    program, new = (random_effects, make(random_effects)), torch.randn(rows, 3)
    pf.fit(program, POINTS, epochs=5, progress=False)
    expected = outcome(program)
    pf.save(program, path)
    pyro.clear_param_store()
    assert outcome(pf.load(path, into=(random_effects, make(random_effects)))) == expected


class Guided(pf.Module):
    def __init__(self, model=regression):
        super().__init__()
        self.model, self.guide = model, autoguide.AutoNormal(model)


def test_loaded_guides_stay_apart_and_can_be_saved_again_before_they_run(path):
    medians, loaded = [], []
    for sign in 1, -1:
        pf.fit(program := Guided(), POINTS * torch.tensor([1, 1, sign]), epochs=9, progress=False)
        medians.append(program.guide.median()["slope"])
        loaded.append(reloaded(reloaded(program, path, Guided()), path, Guided()))
        pf.save(program.guide, path)
        loaded.append(pf.load(path, autoguide.AutoNormal(regression)))
    pyro.clear_param_store()
    guides = [getattr(each, "guide", each) for each in loaded]
    for guide in guides * 2:
        guide(POINTS)
    for number, guide in enumerate(guides):
        assert torch.equal(guide.median()["slope"], medians[number // 2])


def test_a_guide_for_another_model_says_so_when_it_runs(path):
    (guide := autoguide.AutoNormal(regression))(POINTS)
    with pytest.raises(ValueError, match="loaded guide has"):
        reloaded(guide, path, autoguide.AutoNormal(kinds.simulator))(torch.ones(()))


def test_transforms_frozen_weights_sparse_buffers_and_modes_are_kept(path):
    @dataclasses.dataclass(slots=True)
    class Parts:
        network: nn.Module

    def build():
        steps = [transforms.affine_coupling(6), transforms.permute(6)]
        d = dist.TransformedDistribution(dist.Normal(torch.zeros(6), 1).to_event(1), steps)
        frozen, parts = nn.Parameter(torch.randn(6), False), Parts(Network())
        parts.network.register_buffer("graph", torch.randn(6, 6).relu().to_sparse())

        def model():
            return d.log_prob(parts.network.graph @ frozen).item(), parts.network.training

        return pyro.poutine.trace(model), parts.network

    model, network = build()
    network.eval()
    assert reloaded(model, path, build()[0])() == model()


def test_modules_are_found_through_helpers_containers_handlers_and_objects(path):
    class Holder:
        def __init__(self):
            self.heads = {"first": pf.nn.NormalHead(context=1)}

    def build():
        holder, flow, line = Holder(), perturbed(pf.Flow(1, hidden=2)), nn.Linear(1, 1)

        def helper(x):
            return holder.heads["first"](pyro.module("line", line)(x))

        def model(x):
            return helper(x), flow()

        return pf.matching(model), nn.ModuleList([holder.heads["first"], flow, line])

    (model, saved), (fresh, modules) = build(), build()
    model(torch.ones(1, 1))
    reloaded(model, path, fresh)
    assert torch.equal(flat_weights(modules), flat_weights(saved))
    assert pyro.param("line$$$bias") is modules[2].bias


def test_a_users_manifold_and_estimator_class(path):
    class Ring(pf.Torus):
        pass

    class Mine(pf.FlowDensity):
        pass

    model = Mine(Ring(2), max_steps=1).fit(NUMBERS)
    loaded = reloaded(model, path, Mine(Ring(2)))
    assert np.array_equal(loaded.score_samples(NUMBERS), model.score_samples(NUMBERS))


def test_what_cannot_be_saved_is_refused(path):
    with pytest.raises(NotFittedError):
        pf.save(pf.FlowDensity(), path)
    with pytest.raises(TypeError, match="is a str"):
        pf.save("model", path)
    X = pd.DataFrame(NUMBERS, columns=list(enum.Enum("Column", "a b")))
    pipeline = make_pipeline(pf.FlowDensity(max_steps=1)).fit(X)
    with pytest.raises(TypeError, match="takes no Pipeline"):
        pf.save(pipeline, path)
    with pytest.raises(TypeError, match=r"cannot keep <Column\.a"):
        pf.save(pipeline[0], path)
    day = pd.date_range("2020", periods=40, tz=dateutil.tz.tzutc())
    with pytest.raises(TypeError, match="time zone"):
        pf.save(pf.FPAutoencoder(max_steps=1).fit(pd.DataFrame({"day": day})), path)
    assert not os.listdir(path.parent)


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(path):
    pf.save(pf.Flow(1, hidden=2), path)
    path.chmod(0o600)
    earlier, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(earlier), limits[1]))
        with pytest.raises(OSError, match="too large"):
            pf.save(pf.Flow(1), path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == earlier
    assert os.listdir(path.parent) == [path.name]
    pf.save(pf.Flow(1), path)
    assert path.stat().st_mode & 0o777 == 0o600


@pytest.fixture(scope="module")
def content(tmp_path_factory):
    pf.save(pf.Flow(1, hidden=2), path := tmp_path_factory.mktemp("saved") / "flow")
    return path, path.read_bytes()


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_any_cut_or_flipped_bit_is_named(content, share, bit):
    path, whole = content
    path.write_bytes(whole[: (place := int(share * len(whole)))])
    with pytest.raises(pf.FileError, match="is truncated"):
        pf.load(path)
    path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << bit]) + whole[place + 1 :])
    # The first bytes are the length, the signature and the version.
    cause = "truncated|foreign|newer|altered" if place < 40 else "was altered"
    with pytest.raises(pf.FileError, match=cause):
        pf.load(path)


def test_foreign_and_newer_files_are_named(path, monkeypatch):
    for write in torch.save, safetensors.torch.save_file, joblib.dump:
        write({"weight": torch.ones(3)}, path)
        with pytest.raises(pf.FileError, match="is foreign"):
            pf.load(path)
    with monkeypatch.context() as later:
        later.setattr(archive, "VERSION", archive.VERSION + 1)
        pf.save(pf.Flow(1, hidden=2), path)
    with pytest.raises(pf.FileError, match=r"is newer.*Upgrade"):
        pf.load(path)


@pytest.mark.parametrize(
    "entry",
    [
        {"class": "subprocess:Popen", "state": {}},
        {"class": "torch.nn.modules.module:warnings", "state": {}},
        {"kind": "subprocess:Popen", "arguments": {}},
        {"kind": "torch.nn.modules.linear:Linear", "arguments": {}},
        {"kind": "History", "arguments": {"loss": {"function": "eval"}}},
        {"kind": "History", "arguments": {"loss": {"entry": 1}}},
        {"kind": "History", "arguments": {"loss": {"array": [{"numpy dtype": "O"}, [10**12], []]}}},
        {"kind": "MLP", "arguments": {"inputs": 10**6, "outputs": 10**6, "hidden": []}},
        {"kind": "MLP", "arguments": {"inputs": 1, "outputs": 1}, "state": {}},
    ],
)
def test_a_file_with_a_valid_checksum_can_name_no_code_and_declare_no_size(entry, path):
    archive.write(path, MODEL, {"root": {"entry": 0}, "entries": [entry], "store": {}}, {})
    with pytest.raises(pf.FileError, match="was altered"):
        pf.load(path)
