"""Runs a batch once more under the tracer, on a stand-in for the module, so that the run itself is not touched."""
