"""Plain data that passes between measuring, the checks and the outputs. It holds no tensors."""
