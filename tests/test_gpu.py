import pytest
import torch
from examples import perturbed, small_fnp, small_vae

import pyroflow as pf

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("space", [pf.Euclidean(2), pf.Sphere(), pf.RigidFrames(2)], ids=repr)
@pytest.mark.parametrize("coupling", [None, pf.OptimalTransport()])
def test_a_flow_trained_on_the_gpu_has_the_same_density_on_the_cpu(space, coupling):
    flow = perturbed(pf.Flow(space, hidden=16, coupling=coupling))
    x = flow().sample((200,))
    pf.fit(flow.cuda(), x, validation=x, epochs=2, progress=False)
    assert flow().sample().is_cuda
    on_gpu = flow().log_prob(x.cuda()).cpu()
    assert torch.allclose(flow.cpu()().log_prob(x), on_gpu, atol=0.01)


def test_processes_train_and_score_on_the_gpu():
    (fnp, *rows), (vae, x) = small_fnp(), small_vae(prior="flow")
    for program, data in ((fnp, tuple(rows)), (vae, x)):
        history = pf.fit(program.cuda(), data, epochs=100, progress=False)
        assert history.loss[-1] < history.loss[0]
        assert pf.log_likelihood(program, data).isfinite().all()
    assert fnp.predict(rows[0].cuda()).mean.is_cuda
    assert vae.generate(2).sample().is_cuda


@pytest.mark.parametrize("estimator", [pf.FNPRegressor, pf.FlowRegressor, pf.FPAutoencoder])
def test_an_estimator_trained_on_the_gpu_loads_on_the_cpu(estimator, tmp_path):
    X, y = torch.randn(50, 2).numpy(), torch.randn(50).numpy()
    pf.save(model := estimator(max_steps=5, device="cuda").fit(X, y), tmp_path / "model")
    assert pf.load(tmp_path / "model").score(X, y) == model.score(X, y)
