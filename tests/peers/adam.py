import torch


def adam_step(parameter, mean, square, grad, rate, step):
    optimizer = torch.optim.AdamW([parameter], rate.item(), weight_decay=0.1)
    optimizer.state[parameter] = {"step": step.float() - 1, "exp_avg": mean, "exp_avg_sq": square}
    parameter.grad = grad
    optimizer.step()
    return parameter, mean, square
