"""PyTorch's own samples of its operators, through every function and method here that has the same name."""
