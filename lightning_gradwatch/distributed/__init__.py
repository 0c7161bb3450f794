"""How a model is spread over processes, and how the watchers of those processes talk."""
