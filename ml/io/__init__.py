"""Files of weights and of models, and models from PyTorch."""
