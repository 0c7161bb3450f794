"""Pure functions of a trace: where a gradient stops, shrinks or turns into NaN."""
