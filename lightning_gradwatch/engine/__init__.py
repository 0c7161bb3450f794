"""Runs the loop from plan to findings: the watcher, the planner, the ledger and publishing."""
