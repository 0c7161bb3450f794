"""Runs a batch once more under the tracer, on a copy of the module, as `explain="replay"` asks."""
