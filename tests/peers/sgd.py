import torch


def sgd_step(parameter, velocity, grad, rate, step):
    optimizer = torch.optim.SGD([parameter], rate.item(), momentum=0.9, weight_decay=0.1, nesterov=True)
    optimizer.state[parameter], parameter.grad = {"momentum_buffer": velocity}, grad
    optimizer.step()
    return parameter, velocity
