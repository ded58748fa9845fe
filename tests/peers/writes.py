import torch

copy_into = torch.Tensor.copy_
