"""The `gradwatch` commands, which read reports and need neither torch nor Lightning."""
