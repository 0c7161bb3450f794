"""One traced step in, plain facts out: what ran, where a gradient stopped, who wrote what, on which line."""
