"""Matrix and its autograd tape."""
