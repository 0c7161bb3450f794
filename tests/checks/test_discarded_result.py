"""Faults that `discarded_result` must find, and look-alikes that it must leave alone."""

import inspect

import pytest
import torch
import torch.nn.functional as F
from net import Net
from support import fit, only_fault
from torch import nn


class Block(nn.Module):
    def __init__(self, counts=False):
        super().__init__()
        self.counts = counts
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        x = x * 2
        if self.counts:
            self.total += x.detach().sum()
        x = x.tanh()
        return x


class Statements(Net):
    def __init__(self, statement):
        super().__init__()
        self.statement, self.block, self.counter, self.taps = statement, Block(), Block(counts=True), []

    def forward(self, x):
        features = self.encoder(x)
        self.statement(self, features)
        return self.head(features + sum(self.taps.pop() for _ in [*self.taps]))


def by_a_method(module, features):
    features.clamp(-1, 1)


def by_a_module_of_ones_own(module, features):
    module.block(features)


def without_a_graph(module, features):
    module.head.weight.data.clamp(-1, 1)


def in_place(module, features):
    F.relu(features, inplace=True)


def for_its_count(module, features):
    module.counter(features)


def for_its_hook(module, features):
    handle = module.block.register_forward_hook(lambda layer, inputs, result: module.taps.append(result))
    module.block(features)
    handle.remove()


def for_the_log(module, features):
    module.log("mean", features.mean())


@pytest.mark.parametrize("statement", [by_a_method, by_a_module_of_ones_own, without_a_graph])
def test_a_discarded_result(statement):
    finding = only_fault(fit(Statements(statement), steps=3))
    assert (finding.check, finding.location.source) == (
        "discarded_result",
        inspect.getsource(statement).splitlines()[1].strip(),
    )


@pytest.mark.parametrize("statement", [in_place, for_its_count, for_its_hook, for_the_log])
def test_a_statement_with_an_effect(statement):
    assert fit(Statements(statement), steps=3).findings == []


def test_a_discarded_result_is_resolved_when_the_statement_no_longer_runs():
    class Early(Net):
        def forward(self, x):
            hidden = self.encoder(x)
            if self.global_step < 3:
                hidden.tanh()
            return self.head(hidden.tanh())

    finding = only_fault(fit(Early(), max_epochs=2))
    assert (finding.check, finding.resolved_at) == ("discarded_result", 30)
