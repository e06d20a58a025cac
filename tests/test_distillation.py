import pyro
import pytest
import torch
from examples import flat_weights, perturbed
from pyro.infer import Predictive

import pyroflow as pf


@pytest.mark.parametrize(
    ("space", "context", "evaluations"), [(2, 0, 1), (2, 1, 4), (pf.Sphere(), 0, 2)]
)
def test_the_student_follows_its_teachers_map_in_so_many_evaluations(space, context, evaluations):
    teacher = perturbed(pf.Flow(space, context, hidden=16), 0.3)
    weights, contexts = flat_weights(teacher), torch.randn(500, 1) if context else None
    student = pf.distill(
        teacher, evaluations, context=contexts, num_pairs=4000, steps=300, progress=False
    )
    assert torch.equal(flat_weights(teacher), weights)

    noise, calls = teacher.source.sample(500), []
    target = teacher(contexts).decode(noise)
    student.field.register_forward_hook(lambda *_: calls.append(1))
    miss = (student(contexts).decode(noise) - target).norm(dim=-1).mean()
    assert len(calls) == evaluations
    teacher.solver = pf.Solver("euler", evaluations)
    assert miss < 0.6 * (teacher(contexts).decode(noise) - target).norm(dim=-1).mean()
    assert student(contexts).support.check(student(contexts).sample()).all()


def test_a_distilled_flow_samples_in_pyro_and_refuses_all_else_even_after_loading():
    student = pf.Flow(2, hidden=4)
    student.load_state_dict(
        pf.distill(pf.Flow(2, hidden=4), num_pairs=8, steps=1, progress=False).state_dict()
    )
    x = Predictive(lambda: pyro.sample("x", student()), num_samples=3)()["x"]
    assert x.shape == (3, 2)
    for call in (student().log_prob, lambda x: pf.fit(student, x, progress=False)):
        with pytest.raises(NotImplementedError, match="distilled to 4 steps"):
            call(x)
    for call in (student().encode, lambda x: student().at(0.5)):
        with pytest.raises(ValueError, match="only leads from the source"):
            call(x)


def test_errors_name_their_cause():
    with pytest.raises(ValueError, match="evaluations is 5"):
        pf.distill(pf.Flow(2), 5)
    with pytest.raises(ValueError, match="Pass example rows"):
        pf.distill(pf.Flow(2, 1))
