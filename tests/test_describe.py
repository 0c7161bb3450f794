import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lightning_gradwatch import describe


def with_gradient(grad):
    param = nn.Parameter(torch.zeros_like(grad.to_dense()))
    param.grad = grad
    return param


@pytest.mark.parametrize(
    ("grad", "state"),
    [
        (torch.ones(3), "fine"),
        (torch.ones(0), "fine"),
        (torch.zeros(()), "all zero"),
        (torch.tensor([0, 1j]), "partly zero"),
        (torch.eye(3).to_sparse(), "partly zero"),
        (torch.full((3,), 1e-30), "tiny"),
        (torch.tensor([1, torch.nan]), "non-finite"),
        (torch.tensor([0, -torch.inf]), "non-finite"),
    ],
)
def test_states(grad, state):
    assert describe(with_gradient(grad))["tensor"].state == state


def test_a_blank_border_is_not_all_zero():
    layer = nn.Linear(784, 10)
    layer(F.pad(torch.rand(4, 20, 20) + 1, (4, 4, 4, 4)).flatten(1)).sum().backward()
    text = str(describe(layer))
    assert "not all zero: 49.0% of the entries are, and the first that is not is at [0, 116]" in text
    assert "384 of 784 columns are wholly zero" in text
    assert "shows only its corners" in text


@pytest.mark.parametrize("sparse", [False, True])
def test_embedding_rows(sparse):
    table = nn.Embedding(50, 4, sparse=sparse)
    table(torch.tensor([7, 9, 7])).sum().backward()
    row = describe(table)["weight"]
    assert "at [7, 0]\n48 of 50 rows are wholly zero" in row.detail
    assert (row.zero_fraction, row.max_abs) == (0.96, 2)


def test_before_backward_and_after_clearing():
    layer = nn.Linear(2, 2)
    assert "no backward() has run" in str(describe(layer))
    layer(torch.ones(2)).sum().backward()
    assert describe(layer).remark == ""
    layer.zero_grad(set_to_none=False)
    assert "has just cleared them" in str(describe(layer))


def test_a_slice_of_a_parameter():
    param = with_gradient(torch.arange(6.0).view(2, 3))
    description = describe(param[1, 1:])
    assert "not a leaf" in description.remark
    assert "param.grad[index]" in description.remark
    assert description["its part of the parameter"].mean == 4.5


def test_the_result_of_an_operation(recwarn):
    param = nn.Parameter(torch.ones(3))
    (converted := param.double()).sum().backward()
    assert "retain_grad" in describe(converted).remark
    assert describe(converted)["leaf 0"].state == "fine"
    assert not recwarn


def test_frozen_and_lazy_parameters():
    description = describe(nn.Sequential(nn.Linear(1, 1).requires_grad_(False), nn.LazyLinear(1)))
    assert "frozen" in description["0.weight"].detail
    assert description["1.weight"].detail == "not initialised yet"


def test_names_stay_text_in_a_notebook():
    assert "&lt;script&gt;" in describe(nn.ParameterDict({"<script>": torch.ones(1)}))._repr_html_()


def test_bad_input():
    with pytest.raises(TypeError, match="got NoneType"):
        describe(None)
