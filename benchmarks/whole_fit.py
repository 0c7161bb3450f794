"""Prints what each watcher adds to the wall time of a whole fit: start, traces, validation, logging and report."""

import argparse
import contextlib
import gc
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import lightning as L
import torch
import torch.nn.functional as F
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger, WandbLogger
from overhead import LOG_EVERY, hush, table
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from watchers import WATCHERS

STEPS_IN_AN_EPOCH, VALIDATION_BATCHES = 100, 10
CLASSES = 10


def noisy_classes(count):
    """Vectors of 64 values, whose class a linear model can learn in part."""
    inputs = torch.randn(count, 64)
    return inputs, (inputs @ torch.randn(64, CLASSES) + 4 * torch.randn(count, CLASSES)).argmax(1)


def counting(count, length=256, vocabulary=50_000):
    """Sequences of tokens that count upwards, and the token that follows each."""
    tokens = torch.randint(vocabulary - length, (count, 1)) + torch.arange(length + 1)
    return tokens[:, :-1], tokens[:, 1:]


def mlp():
    return nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 256), nn.GELU(), nn.Linear(256, CLASSES))


def transformer():
    blocks = [nn.TransformerEncoderLayer(32, 2, 64, 0.0, batch_first=True, norm_first=True) for _ in range(6)]
    return nn.Sequential(nn.Unflatten(1, (8, 8)), nn.Linear(8, 32), *blocks, nn.Flatten(), nn.Linear(256, CLASSES))


def convnet():
    def block(inputs):
        return nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU())

    head = nn.Flatten(), nn.Dropout(0.1), nn.Linear(32 * 64, CLASSES)
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), block(1), block(32), block(32), *head)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 64, num_layers=2, batch_first=True)
        self.head = nn.Linear(16 * 64, CLASSES)

    def forward(self, x):
        return self.head(self.lstm(x.view(-1, 16, 4))[0].flatten(1))


class Gpt2(nn.Module):
    def __init__(self, **sizes):
        from transformers import GPT2Config, GPT2LMHeadModel

        super().__init__()
        self.lm = GPT2LMHeadModel(GPT2Config(use_cache=False, **sizes))

    def forward(self, tokens):
        return self.lm(tokens).logits


class Task(NamedTuple):
    build: Callable[[], nn.Module]
    epochs: int
    data: Callable = noisy_classes
    batch_size: int = 32
    precision: str = "32-true"
    steps_in_an_epoch: int = STEPS_IN_AN_EPOCH

    def loaders(self):
        training = self.steps_in_an_epoch * self.batch_size
        tensors = self.data(training + VALIDATION_BATCHES * self.batch_size)
        train = TensorDataset(*(tensor[:training] for tensor in tensors))
        validation = TensorDataset(*(tensor[training:] for tensor in tensors))
        return DataLoader(train, self.batch_size, shuffle=True), DataLoader(validation, self.batch_size)


TASKS = {
    "mlp": Task(mlp, epochs=20),
    "transformer": Task(transformer, epochs=5),
    "convnet": Task(convnet, epochs=5),
    "lstm": Task(Recurrent, epochs=8),
    "gpt2": Task(Gpt2, epochs=3, data=counting, batch_size=16, precision="bf16-mixed"),  # for a GPU
}


def loss_of(net, batch):
    inputs, labels = batch
    return F.cross_entropy(net(inputs).flatten(0, -2), labels.flatten())


class Classifier(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def training_step(self, batch):
        loss = loss_of(self.net, batch)
        self.log("loss", loss)
        return loss

    def validation_step(self, batch):
        self.log("val_loss", loss_of(self.net, batch))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def with_a_trainer(task, net, loaders, logger, watcher, device):
    L.Trainer(
        accelerator=device,
        devices=1,
        precision=task.precision,
        max_epochs=task.epochs,
        logger=logger,
        callbacks=[WATCHERS[watcher]()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Classifier(net), *loaders)


def in_a_plain_loop(task, net, loaders, logger, watcher, device):
    from lightning_gradwatch import watch

    def on_device(loader):
        return ([tensor.to(device) for tensor in batch] for batch in loader)

    train, validation = loaders
    optimizer = torch.optim.AdamW(net.to(device).parameters(), lr=1e-3)
    watching = contextlib.nullcontext()
    if watcher in ("GradWatch", "strict"):
        watching = watch(net, logger=logger, strict=watcher == "strict", verbose=False)
    with watching:
        for epoch in range(task.epochs):
            net.train()
            for step, batch in enumerate(on_device(train), epoch * len(train)):
                optimizer.zero_grad()
                loss = loss_of(net, batch)
                loss.backward()
                optimizer.step()
                if (step + 1) % LOG_EVERY == 0:
                    logger.log_metrics({"loss": loss.item()}, step)
            net.eval()
            with torch.no_grad():
                losses = [loss_of(net, batch) for batch in on_device(validation)]
            logger.log_metrics({"val_loss": torch.stack(losses).mean().item()}, step)
    logger.finalize("success")


def offline_wandb(folder):
    logger = WandbLogger(save_dir=folder, offline=True)
    assert logger.experiment  # this starts W&B's service, which is the same wait with any watcher
    return logger


ALWAYS = ("control", "GradWatch", "strict")
SETUPS = {
    "TensorBoard": (with_a_trainer, TensorBoardLogger, (*ALWAYS, "grad_norm", "torcheck")),
    "CSV": (with_a_trainer, CSVLogger, (*ALWAYS, "grad_norm", "torcheck")),
    "W&B": (with_a_trainer, offline_wandb, (*ALWAYS, "grad_norm", "torcheck", "wandb.watch")),
    "watch": (in_a_plain_loop, TensorBoardLogger, ALWAYS),
}
"""The loop, its logger, and the watchers that can take part."""


def seconds(task, setup, watcher, device):
    train, make_logger, _ = SETUPS[setup]
    torch.manual_seed(0)
    net, loaders = task.build(), task.loaders()
    gc.collect()
    with tempfile.TemporaryDirectory() as folder:
        logger = make_logger(folder)
        start = time.perf_counter()
        train(task, net, loaders, logger, watcher, device)
        if isinstance(logger, WandbLogger):
            logger.experiment.finish()
        getattr(torch, device).synchronize()
        return time.perf_counter() - start


def best_seconds(task, setup, watchers, device, rounds):
    """The watchers take turns, as a machine's speed drifts. The first round also pays for imports."""
    names = ["none", *(name for name in watchers if name in SETUPS[setup][2])]
    turns = [{name: seconds(task, setup, name, device) for name in names} for _ in range(rounds)]
    return {name: min(turn[name] for turn in turns) for name in names}


def main():
    everyone = SETUPS["W&B"][2]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--models", nargs="*", choices=TASKS, default=[name for name in TASKS if name != "gpt2"])
    parser.add_argument("--setups", nargs="*", choices=SETUPS, default=["TensorBoard", "W&B", "watch"])
    parser.add_argument("--watchers", nargs="*", choices=everyone, default=[w for w in everyone if w != "strict"])
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    hush()

    rows = []
    for model in args.models:
        for setup in args.setups:
            best = best_seconds(TASKS[model], setup, args.watchers, args.device, args.rounds)
            cells = {name: f"{taken:.2f} ({taken / best['none'] - 1:+.0%})" for name, taken in best.items()}
            rows.append([model, setup, f"{best['none']:.2f}", *(cells.get(name, "") for name in args.watchers)])
    table("Seconds for a whole fit", ["Model", "Setup", "Unwatched", *args.watchers], rows)


if __name__ == "__main__":
    main()
