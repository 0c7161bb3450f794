"""All that reads a Lightning Trainer: its hooks, its schedulers, its loggers and its checkpoints."""
