"""The watchers that are compared."""

import lightning as L
import torch
from lightning.pytorch.utilities import grad_norm


def gradwatch(**options):
    from lightning_gradwatch import GradWatch  # so that a process without it has not paid for the import

    return GradWatch(verbose=False, **options)


class Floor(L.Callback):
    """One fused norm over the gradients, which any watcher of every step must pay."""

    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.stack(torch._foreach_norm([param.grad for param in optimizer.param_groups[0]["params"]]))


class GradNorm(L.Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        module.log_dict(grad_norm(module, norm_type=2))


class Torcheck(L.Callback):
    def on_train_start(self, trainer, module):
        from torcheck.registry import Registry

        checks = Registry()
        checks.register(trainer.optimizers[0])
        checks.add_module(module, changing=True, check_nan=True, check_inf=True)


class WandbWatch(L.Callback):
    """Joins the logger's run, if there is one."""

    def on_train_start(self, trainer, module):
        import wandb

        self.own_run = None if wandb.run else wandb.init(dir=trainer.default_root_dir, mode="offline")
        wandb.run.watch(module.net, log="all", log_freq=trainer.log_every_n_steps)

    def on_train_end(self, trainer, module):
        if self.own_run:
            self.own_run.finish()


WATCHERS = {
    "none": L.Callback,
    "control": L.Callback,
    "floor": Floor,
    "GradWatch": gradwatch,
    "strict": lambda: gradwatch(strict=True),
    "histograms": lambda: gradwatch(histograms=True),
    "grad_norm": GradNorm,
    "wandb.watch": WandbWatch,
    "torcheck": Torcheck,
}
