"""Prints what each watcher adds to a training step, as Markdown tables."""

import argparse
import gc
import logging
import os
import tempfile
import warnings
from functools import partial

import lightning as L
import models
import numpy as np
import torch
from lightning.pytorch.loggers import Logger
from watchers import WATCHERS

LOG_EVERY = 50
PEERS = ("control", "floor", "grad_norm", "wandb.watch", "torcheck")
# The model, the steps between logging steps while measuring, and the rounds.
SHAPES = {
    "tiny": (partial(models.residual, 3, 64, 32), LOG_EVERY, 15),
    "many": (partial(models.residual, 500, 16, 8), 6, 3),
    "heavy": (partial(models.residual, 12, 2048, 1), 6, 2),
    "resnet18": (models.resnet18, 4, 1),
    "gpt2": (models.gpt2, 4, 1),
    "gpt2-short": (partial(models.gpt2, (1, 4)), 4, 4),  # the same cost to watch, with less noise around it
}


class Discard(Logger):
    name, version = "discard", 0

    def log_metrics(self, metrics, step=None):
        pass

    def log_hyperparams(self, *args, **kwargs):
        pass


class Clock(L.Callback):
    def __init__(self):
        self.ticks = []

    def on_train_batch_start(self, trainer, module, *args):
        now = module.stopwatch.now()
        self.ticks.append((now, now - module.stopwatch.own_work))


def milliseconds(build, watcher, period, device):
    """For each step, its whole time and its time outside forward, backward and the optimizer's update."""
    gc.unfreeze()
    gc.collect()
    gc.freeze()  # one full collection of the libraries' objects would outweigh the few steps that are timed
    torch.manual_seed(0)
    module, clock = models.Timed(*build(), models.Stopwatch(device)), Clock()
    batches = torch.utils.data.DataLoader([module.sample() for _ in range(3 * period + 2)], batch_size=None)
    with tempfile.TemporaryDirectory() as folder:
        L.Trainer(
            accelerator=device,
            devices=1,
            max_epochs=1,
            log_every_n_steps=period,
            logger=Discard(),
            callbacks=[clock, WATCHERS[watcher]()],
            default_root_dir=folder,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module, batches)
    return np.diff(clock.ticks, axis=0) * 1e3


def costs(times, period):
    """The cost of an ordinary step, the extra cost of logging, and the mean at Lightning's default interval."""
    cycles = times[period : 3 * period].reshape(2, period, 2).mean(0)
    ordinary = cycles[:-2].mean(0)
    logging_once = (cycles[-2:] - ordinary).sum(0)  # the step before a logging step takes a fingerprint
    return ordinary, logging_once, ordinary + logging_once / LOG_EVERY


def compare(shape, watchers, device):
    build, period, rounds = SHAPES[shape]
    runs = {name: [] for name in ("none", *watchers)}
    for _ in range(rounds):
        for name, times in list(runs.items()):
            try:
                times.append(milliseconds(build, name, period, device))
            except RuntimeError as error:  # torcheck raises on a parameter that it takes for stuck
                print(f"{name} fails on {shape}: {str(error)[:100]!r}")
                del runs[name]
    best = {name: np.min(times, axis=0) for name, times in runs.items()}
    step = best["none"][period:, 0].mean()
    added = {name: costs(times - best["none"], period) for name, times in best.items()}
    # wandb.watch works inside forward and backward, so only the noisier whole time shows it.
    means = [f"{added[name][2][int(name != 'wandb.watch')]:.2f}" if name in added else "fails" for name in watchers]
    ordinary, logging_once, mean = (cost[1] for cost in added["GradWatch"])
    histograms = f"{added['histograms'][1][1] - logging_once:.1f}" if "histograms" in added else "-"
    traced = (best["GradWatch"] - best["none"])[1, 0]
    own = [f"{mean / step:.1%}", f"{ordinary:.2f}", f"{logging_once:.1f}", histograms, f"{traced:.0f}"]
    return [shape, f"{step:.1f}", *means], [shape, *own]


def scaling(device):
    for layers in (500, 2500, 10_000):
        plain, watched = (
            milliseconds(partial(models.residual, layers, 4, 2), name, 4, device) for name in ("none", "GradWatch")
        )
        ordinary, logging_once, _ = costs(watched - plain, 4)
        totals = ordinary[1], logging_once[1], (watched - plain)[:3, 0].sum()
        yield [f"{2 * layers:,}", *(f"{1e3 * total / (2 * layers):.0f}" for total in totals)]


def small_operations(device):
    plain, watched = (
        np.min([milliseconds(models.unrolled, name, 1, device)[:2, 0].mean() for _ in range(3)])
        for name in ("none", "GradWatch")
    )
    return [f"{plain:.0f}", f"{watched:.0f}", f"{watched / plain:.1f}"]


def table(title, header, rows):
    print(f"\n{title}\n", *("| " + " | ".join(row) + " |" for row in (header, ["---"] * len(header), *rows)), sep="\n")


def hush():
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda", "mps"], default="cpu")
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=list(SHAPES)[:-1])
    parser.add_argument("--watchers", nargs="*", choices=list(WATCHERS)[1:], default=[*PEERS, "histograms"])
    parser.add_argument("--no-scaling", action="store_true")
    args = parser.parse_args()
    hush()

    watchers = list(dict.fromkeys([*args.watchers, "GradWatch"]))
    results = [compare(shape, watchers, args.device) for shape in args.shapes]
    table("Milliseconds added to the mean step", ["Model", "Step", *watchers], [row for row, _ in results])
    header = ["Model", "Share of the step", "Ordinary step", "Logging", "Histograms", "Traced step"]
    table("GradWatch, in milliseconds", header, [row for _, row in results])
    if not args.no_scaling:
        header = ["Tensors", "Ordinary step", "Logging", "First three steps"]
        table("GradWatch, in microseconds for each tensor", header, scaling(args.device))
        header = ["Plain step", "Traced step", "Ratio"]
        table("A step of 9,000 small operations, in milliseconds", header, [small_operations(args.device)])


if __name__ == "__main__":
    main()
