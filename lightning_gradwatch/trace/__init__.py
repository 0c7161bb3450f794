"""Captures one step: what ran, which gradients flowed, who wrote what, and on which line."""
