"""Plain data, and the few helpers that every layer uses. Nothing here imports torch."""
