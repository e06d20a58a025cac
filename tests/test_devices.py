import kinds
import numpy as np
import pytest
import torch
from accelerator import DEVICE, accelerator
from examples import flat_weights
from test_interruptions import fnp_with_batch_norm, members_on_a_loader, vae_with_flows
from test_replay import classifier, flow_on_a_sphere

import pyroflow as pf


def test_the_stand_in_refuses_what_a_gpu_would_and_counts_reads():
    with accelerator() as device:
        x = torch.ones(2).to(DEVICE)
        with pytest.raises(RuntimeError, match="same device"):
            x + torch.ones(2)
        assert (x.sum().item(), x.tolist(), device.reads) == (2, [1, 1], 2)


def settled_vae():
    vae, options = vae_with_flows()
    vae.decoder.units.settle()
    return vae, options


@pytest.mark.parametrize(
    "build", [fnp_with_batch_norm, members_on_a_loader, settled_vae, flow_on_a_sphere, classifier]
)
def test_a_program_trains_on_a_device_with_no_read_in_a_step_and_loads_on_the_cpu(build, tmp_path):
    (program, options), reads = build(), []
    if isinstance(program, pf.Flow):
        program.units.settle()
    with accelerator() as device:
        options |= {"epochs": 2, "before_step": lambda _: reads.append(device.reads)}
        pf.fit(program, **options, device=DEVICE, progress=False)
        assert flat_weights(program).device == DEVICE
        assert reads[0] < reads[-3] == reads[-1]
        data = options["data"]
        assert pf.log_likelihood(program, data, num_samples=1).isfinite().all()
        pf.save(program, tmp_path / "model")
        trained = flat_weights(program).cpu()
    assert torch.equal(flat_weights(pf.load(tmp_path / "model")), trained)


@pytest.mark.parametrize(
    "estimator",
    [pf.FNPRegressor, pf.FNPClassifier, pf.FlowRegressor, pf.FlowDensity, pf.FPAutoencoder],
)
def test_an_estimator_trains_on_a_device_and_comes_back(estimator):
    X, y = kinds.NUMBERS, kinds.LABELS if estimator is pf.FNPClassifier else kinds.STEPS
    with accelerator() as device:
        model = estimator(max_steps=2, device=DEVICE, random_state=0).fit(X, y)
    assert device.reads
    on_cpu = estimator(max_steps=2, random_state=0).fit(X, y)
    assert model.history_.loss == pytest.approx(on_cpu.history_.loss, rel=1e-2)
    assert np.isfinite(model.score(X, y))
