import copy
import gc
import pickle
import subprocess
import sys

import pyro
import pytest
import torch
from examples import flat_weights, no_guide, small_fnp, small_vae, train
from pyro.infer import Trace_ELBO
from pyro.nn import PyroModule, PyroParam

import pyroflow as pf


def a_flow():
    return pf.Flow(2, hidden=8), (torch.randn(20, 2) ** 2,)


def an_fnp():
    fnp, *data = small_fnp()
    return fnp, data


def a_vae():
    vae, x = small_vae(prior="flow", decoder="flow")
    return vae, (x,)


@pytest.mark.parametrize("build", [a_flow, an_fnp, a_vae])
@pytest.mark.parametrize("how", ["instance", "deepcopy", "pickle"])
def test_a_second_program_trains_and_leaves_the_first_alone(build, how):
    first, data = build()
    train(first.model, first.guide, *data)
    second = {
        "instance": lambda: build()[0],
        "deepcopy": lambda: copy.deepcopy(first),
        "pickle": lambda: pickle.loads(pickle.dumps(first)),
    }[how]()
    untouched, before = flat_weights(first), copy.deepcopy(dict(second.named_parameters()))
    train(second.model, second.guide, *data)
    assert torch.equal(flat_weights(first), untouched)
    assert [n for n, weight in second.named_parameters() if torch.equal(weight, before[n])] == []


def test_flows_inside_two_of_a_users_pyro_modules_train_independently():
    class Outer(PyroModule):
        def __init__(self):
            super().__init__()
            self.flow = pf.Flow(2, hidden=8)

        def forward(self, x):
            self.flow.model(x)

    first, second, x = Outer(), Outer(), torch.randn(20, 2) ** 2
    train(first, no_guide, x)
    untouched, before = flat_weights(first), flat_weights(second)
    train(second, no_guide, x)
    assert torch.equal(flat_weights(first), untouched)
    assert not torch.equal(flat_weights(second), before)


def test_a_pyro_param_in_an_encoder_is_not_shared():
    class Encoder(PyroModule):
        def __init__(self):
            super().__init__()
            self.gain = PyroParam(torch.ones(3), torch.distributions.constraints.positive)

        def forward(self, x):
            return self.gain * x

    first, x, y = small_fnp(encoder=Encoder())
    train(first.model, first.guide, x, y)
    for second in (small_fnp(encoder=Encoder())[0], copy.deepcopy(first)):
        untouched, before = flat_weights(first), second.process.encoder.gain.detach()
        train(second.model, second.guide, x, y)
        assert torch.equal(flat_weights(first), untouched)
        assert not torch.equal(second.process.encoder.gain, before)


def test_weights_that_are_not_contiguous_train():
    flow, data = a_flow()
    flow.field.last.weight = torch.nn.Parameter(torch.zeros(8, 2).T)
    train(flow.model, flow.guide, *data)
    assert flow.field.last.weight.any()


def test_a_replaced_layer_is_not_overwritten_by_the_old_one():
    flow, data = a_flow()
    train(flow.model, flow.guide, *data)
    flow.field = pf.nn.DenseField(2, hidden=8)
    flow()
    assert not flow.field.last.weight.any()


def test_training_survives_a_cleared_store_and_a_change_of_dtype():
    flow, (x,) = a_flow()
    train(flow.model, flow.guide, x)
    for change in (pyro.clear_param_store, flow.double):
        change()
        before = flat_weights(flow)
        train(flow.model, flow.guide, x, steps=1, lr=1e-4)
        assert 0 < (flat_weights(flow) - before).abs().max() < 2e-4


def test_the_newer_of_two_modules_with_one_name_takes_it_and_shares_nothing():
    x = torch.randn(20, 2) ** 2
    older = pf.Flow(2, name="prior")
    train(older.model, older.guide, x)
    newer = pf.Flow(2, name="prior")
    newer()
    assert not newer.field.last.weight.any()
    assert pyro.param("pyroflow.prior$$$field.last.weight") is newer.field.last.weight
    before = flat_weights(older)
    train(older.model, older.guide, x)
    assert not torch.equal(flat_weights(older), before)


def test_entries_leave_the_store_with_their_module():
    fnp, x, y = small_fnp()
    train(fnp.model, fnp.guide, x, y)
    assert len(pyro.get_param_store())
    del fnp
    gc.collect()
    assert not len(pyro.get_param_store())


def test_an_elbo_module_owns_the_programs_weights():
    fnp, x, y = small_fnp()
    loss = Trace_ELBO()(fnp.model, fnp.guide)
    assert set(loss.parameters()) == set(fnp.parameters())
    loss(x, y).backward()
    assert all(weight.grad is not None for weight in fnp.parameters())


def test_code_that_hooks_every_entry_of_the_store_works():
    flow, data = a_flow()
    train(flow.model, flow.guide, *data)
    seen = []
    for _, value in pyro.get_param_store().named_parameters():
        value.register_hook(seen.append)
    train(flow.model, flow.guide, *data, steps=1)
    assert len(seen) == len(list(flow.parameters()))


RESUME = """
import sys, pyro, torch, pyroflow as pf
folder, stage = sys.argv[1:]
torch.manual_seed(0)
x = 5 + 100 * torch.randn(50, 2) ** 2
torch.manual_seed(stage == "load")
flow, adam = pf.Flow(2, hidden=8), pyro.optim.Adam({"lr": 0.01})
svi = pyro.infer.SVI(pf.matching(flow.model), flow.guide, adam, pyro.infer.Trace_ELBO())
if stage == "save":
    for _ in range(5):
        svi.step(x)
    pyro.get_param_store().save(folder + "/store")
    adam.save(folder + "/adam")
else:
    pyro.get_param_store().load(folder + "/store")
    adam.load(folder + "/adam")
torch.manual_seed(2)
print(flow().log_prob(x).sum().item(), svi.step(x), svi.step(x))
"""


def test_the_store_and_an_optimiser_resume_in_a_fresh_process(tmp_path):
    saved, loaded = (
        subprocess.check_output([sys.executable, "-c", RESUME, tmp_path, stage])
        for stage in ("save", "load")
    )
    assert saved == loaded


def save_and_drop(path, build):
    program, data = build()
    train(program.model, program.guide, *data)
    pyro.get_param_store().save(path)
    return flat_weights(program)


def test_loaded_weights_that_nobody_claims_raise_and_a_name_claims_them(tmp_path):
    gc.collect()
    earlier_cell = pf.Flow(2)
    weights = save_and_drop(tmp_path / "store", a_flow)
    del earlier_cell
    gc.collect()
    pyro.get_param_store().load(tmp_path / "store")
    with pytest.raises(RuntimeError, match=r"Pass name='Flow_\d+'") as error:
        pf.Flow(2, hidden=8)()
    flow = pf.Flow(2, hidden=8, name=str(error.value).split("'")[1])
    flow()
    assert torch.equal(flat_weights(flow), weights)


def test_a_programs_name_covers_the_modules_inside_it(tmp_path):
    def build():
        fnp, *data = small_fnp(name="mine")
        return fnp, data

    weights = save_and_drop(tmp_path / "store", build)
    gc.collect()
    others = small_fnp(), small_fnp()
    pyro.get_param_store().load(tmp_path / "store")
    fnp, (x, _) = build()
    fnp.predict(x)
    assert torch.equal(flat_weights(fnp), weights)
    assert not torch.equal(flat_weights(others[0][0]), weights)


def test_loaded_weights_of_another_shape_raise(tmp_path):
    save_and_drop(tmp_path / "store", lambda: (pf.Flow(2, name="a"), a_flow()[1]))
    gc.collect()
    pyro.get_param_store().load(tmp_path / "store")
    with pytest.raises(RuntimeError, match="with shape"):
        pf.Flow(3, name="a")()


def batch_norm_fnp(**options):
    encoder = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.BatchNorm1d(8))
    fnp, *data = small_fnp(encoder=encoder, **options)
    return fnp, data


@pytest.mark.parametrize("saved_as", [None, "mine"])
def test_the_errors_advice_restores_a_whole_program_even_for_a_copy(tmp_path, saved_as):
    earlier_cell, (fnp, data) = batch_norm_fnp(), batch_norm_fnp(name=saved_as)
    train(fnp.model, fnp.guide, *data)
    state = copy.deepcopy(fnp.state_dict())
    pyro.get_param_store().save(tmp_path / "store")
    del earlier_cell, fnp
    gc.collect()
    pyro.get_param_store().load(tmp_path / "store")
    for name in (None, "another"):
        with pytest.raises(RuntimeError, match="no module claims") as error:
            batch_norm_fnp(name=name)[0].predict(data[0])
    restored = copy.deepcopy(batch_norm_fnp(name=str(error.value).split("'")[1])[0]).state_dict()
    weights = [
        key for key, value in state.items() if value.is_floating_point() and "part" not in key
    ]
    assert "process.encoder.1.running_mean" in weights
    assert all(torch.equal(restored[key], state[key]) for key in weights)


def test_a_part_that_outlives_its_program_is_not_taken_for_loaded_weights():
    (old, x), (new, _) = small_vae(prior="flow"), small_vae()
    train(old.model, old.guide, x, steps=1)
    prior = old.prior
    del old
    gc.collect()
    assert torch.tensor(train(new.model, new.guide, x, steps=1)).isfinite().all()
    assert prior().sample().shape == (2,)
