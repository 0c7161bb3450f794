"""Connects a watcher to a Lightning Trainer."""
