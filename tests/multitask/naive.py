"""The oracle: GradNorm as the paper writes it, with a retained graph, second derivatives and torch's own Adam."""

import torch


def plain_norms(losses, shared):
    """One `autograd.grad` a task."""
    grads = [torch.autograd.grad(loss, shared, retain_graph=True, allow_unused=True) for loss in losses]
    return [torch.cat([g.to_dense().flatten() for g in task if g is not None]).norm().item() for task in grads]


class Naive:
    def __init__(self, shared, tasks, alpha=1.5, lr=0.025):
        self.shared, self.alpha, self.first = list(shared), alpha, None
        self.logs = torch.zeros(tasks, dtype=torch.float64, requires_grad=True)
        self.adam = torch.optim.Adam([self.logs], lr=lr)

    @property
    def weights(self):
        return self.logs.exp().tolist()

    def backward(self, losses):
        weights, values = self.logs.exp(), torch.stack(losses).detach()
        self.first = values if self.first is None else self.first
        sizes = []
        for weight, loss in zip(weights, losses, strict=True):
            grads = torch.autograd.grad(weight * loss, self.shared, create_graph=True, allow_unused=True)
            sizes.append(torch.cat([g.flatten() for g in grads if g is not None]).norm())
        sizes, ratios = torch.stack(sizes), values / self.first
        targets = (sizes.mean() * (ratios / ratios.mean()) ** self.alpha).detach()
        (self.logs.grad,) = torch.autograd.grad((sizes - targets).abs().sum(), self.logs, retain_graph=True)
        sum(weight * loss for weight, loss in zip(weights.detach(), losses, strict=True)).backward()
        self.adam.step()
        with torch.no_grad():
            self.logs -= self.logs.exp().mean().log()
