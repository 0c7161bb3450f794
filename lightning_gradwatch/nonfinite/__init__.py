"""All that changes or repeats a step with a non-finite gradient: skip, capture and replay."""
