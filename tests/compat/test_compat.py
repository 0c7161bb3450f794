"""What each private API is relied on to do. A new release of torch or Lightning that changes one fails here."""

from datetime import timedelta

import lightning as L
import pytest
import torch
import torch.distributed as dist
from net import Net
from ranks import on_two_ranks
from support import trainer_for
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState

from lightning_gradwatch.compat import distributed, hooks, modes, modules, private, tensors
from lightning_gradwatch.compat import trainer as of_trainer
from lightning_gradwatch.compat.modes import eagerly


def test_tensors():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    view, leaf, version = weight[:1], tensors.new_leaf(weight), tensors.version_of(weight)
    assert (tensors.viewed_tensor(view) is weight, tensors.viewed_tensor(weight)) == (True, None)
    assert tensors.storage_address(view) == tensors.storage_address(leaf) != tensors.storage_address(weight.clone())
    assert private.StoragePin(view.untyped_storage()) == private.StoragePin(leaf.untyped_storage())
    assert private.foreach_norm([weight])[0] == 5
    leaf.detach().add_(1)
    assert (type(leaf), tensors.version_of(weight), tensors.version_of(leaf)) == (nn.Parameter, version, 1)
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], check_invariants=False)
    assert (tensors.has_storage(weight), tensors.has_storage(sparse)) == (True, False)
    assert (private.has_storage(weight), private.has_storage(sparse)) == (True, False)
    lazy = nn.UninitializedParameter()
    assert (tensors.is_wrapper_or_lazy(weight), tensors.is_wrapper_or_lazy(lazy)) == (False, True)
    assert tensors.raw_values(sparse).tolist() == [1, 2]


def test_the_dispatcher():
    written = []

    class Noting(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            written.extend(map(id, tensors.written_arguments(func, args, kwargs or {})))
            return func(*args, **(kwargs or {}))

    norm, x = nn.BatchNorm1d(2), torch.eye(2)
    with Noting():
        norm(x)
        assert private.dispatch_mode_count() == 1
        with private.without_dispatch_modes():
            x.add_(1)
    assert set(written) == set(map(id, norm.buffers()))


def test_autograd():
    seen = []

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            seen.append(tensors.inside_custom_function())
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            seen.append(tensors.inside_backward())
            return grad

    x, number = torch.ones((), requires_grad=True), private.sequence_number()
    y = Function.apply(x)
    assert tensors.node_number(y.grad_fn) == number
    y.backward()
    with torch.no_grad():
        assert (seen, tensors.inside_backward(), tensors.inside_custom_function()) == ([True] * 2, False, False)


def test_modules():
    norm = nn.BatchNorm1d(2)
    norm.extra = 1
    assert set(modules.plain_attributes(norm)) >= {"extra", "running_mean"}
    assert not {"_parameters", "_buffers", "_modules"} & set(modules.plain_attributes(norm))
    assert (list(modules.parameters_of(norm)), len(modules.buffers_of(norm))) == (["weight", "bias"], 3)
    compiled = torch.compile(nn.Sequential(norm), backend="eager")
    assert [modules.unwrapped(name) for name, _ in compiled.named_parameters()] == ["0.weight", "0.bias"]

    def function(x):
        return x

    wrapped = [compiled, torch.compile(function), norm, function]
    assert list(map(modules.is_compiled, wrapped)) == [True, True, False, False]
    assert modules.uncompiled(wrapped[1]) is function


def test_wrappers_of_models_and_optimizers():
    model = nn.Linear(2, 2)
    raw, fused = (torch.optim.Adam(model.parameters(), fused=fused) for fused in (False, True))
    wrapped, optimizer = L.Fabric(accelerator="cpu").setup(model, raw)
    assert (modules.without_fabric(wrapped), modules.raw_optimizer(optimizer)) == (model, raw)
    assert (modules.unscales_in_its_step(raw), modules.unscales_in_its_step(fused)) == (False, True)


def test_running_steps():
    counts = []
    torch.optim.SGD(Net().parameters()).step(lambda: counts.append(hooks.running_steps()))
    assert (counts, hooks.running_steps()) == ([1], 0)


def test_a_mode_goes_below_others_and_leaves_from_anywhere():
    class Counting(modes.InvisibleMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += 1
            return func(*args, **(kwargs or {}))

    mode = Counting()
    with torch.device("meta"):
        mode.enter_stack()
    with private.without_function_modes():
        torch.ones(1)
    assert (torch.ones(1).device.type, mode.calls) == ("cpu", 2)
    assert (mode.leave_stack(), mode.leave_stack()) == (True, False)


def test_being_captured():
    seen = []

    def function(x):
        seen.append(modes.is_being_captured())
        return x + 1

    function(torch.ones(1)), torch.vmap(function)(torch.ones(1))
    assert seen == [False, True]
    if hasattr(torch.jit, "trace"):
        torch.jit.trace(function, torch.ones(1), check_trace=False)
        assert seen[2]


@pytest.mark.skipif(torch.__version__ < "2.6", reason="older versions have no place to listen")
def test_entering_compiled_code_is_heard_and_disabled_code_is_not():
    heard = []
    modes.listen(heard, listener := lambda: heard.append(1))
    try:
        torch.compiler.disable(torch.neg)(torch.ones(1))
        assert heard == []
        torch.compile(lambda x: -x, backend="eager")(torch.ones(1))
    finally:
        modes.stop_listening(heard, listener)
    assert heard


def test_the_trainer():
    positions = []

    class Asking(L.Callback):
        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            positions.append(of_trainer.position(trainer, batch_idx))
            assert of_trainer.loss_step(trainer) == positions[-1][0]
            assert of_trainer.step_arguments(trainer, batch, batch_idx) == [batch]
            assert of_trainer.callback_metrics(trainer) is trainer.callback_metrics
            assert not of_trainer.step_fetches_its_data(trainer)

    trainer_for(Asking(), steps=3, accumulate_grad_batches=2).fit(Net())
    assert positions == [(0, False, False), (0, True, False), (1, True, True)]
    assert of_trainer.trainer_being_built() is None


def test_strategies():
    local_sgd = L.pytorch.strategies.DDPStrategy(ddp_comm_state=PostLocalSGDState(None, None, 0))
    trainers = [trainer_for(devices=2, strategy=strategy) for strategy in (local_sgd, "ddp_spawn")]
    assert list(map(of_trainer.averages_only_now_and_then, trainers)) == [True, False]
    assert list(map(of_trainer.runs_in_child_process, trainers)) == [False, True]


def ask_ddp():
    dist.init_process_group("gloo")
    model, answers = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))), []
    for cut in (False, True):
        model.module[1].register_forward_pre_hook(lambda module, args, cut=cut: args[0].detach() if cut else None)
        model(torch.ones(2)).sum().backward()
        answers.append(distributed.reduction_is_unfinished(model))
    answers.append(distributed.allows_uneven_inputs(model))
    model.join()
    distributed.default_store().add("arrived", 1)
    dist.barrier()
    answers += [distributed.allows_uneven_inputs(model), distributed.default_store().add("arrived", 0)]
    dist.barrier()
    return answers


def test_ddp():
    assert on_two_ranks(ask_ddp) == [[False, True, False, True, 2]] * 2


def add_up_in_a_private_group():
    dist.init_process_group("gloo")
    listed, timeout = len(dist.distributed_c10d._world.pg_map), timedelta(seconds=20)
    group = distributed.gloo_group(distributed.prefixed(distributed.default_store(), "private"), timeout)
    distributed.add_up_in(group, total := torch.tensor([dist.get_rank() + 1.0]), timeout)
    return total.item(), len(dist.distributed_c10d._world.pg_map) - listed


def test_a_private_gloo_group():
    assert on_two_ranks(add_up_in_a_private_group) == [(3.0, 0)] * 2


def test_code_that_has_run_eagerly_is_compiled_afterwards_and_the_reverse():
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *inputs: runs.append(1) or graph(*inputs)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.sin() + 1, backend=backend)
    for _ in range(2):
        with eagerly():
            compiled(torch.ones(2))
        compiled(torch.ones(2))
    assert (len(graphs), len(runs)) == (1, 2)
