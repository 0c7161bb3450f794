"""Turns the events of a training loop into StepRecords, taking the measurements that each Plan asks for."""
