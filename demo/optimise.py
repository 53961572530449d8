"""A training loop for very small networks, where launching kernels would cost more than running them."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from hydit.components.graphs import Graph
from hydit.host.private_torch import subtract_each_

log = logging.getLogger(__name__)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration (Jordan et al., 2024), on a stack of matrices at once."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    x = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Trainer:
    """Muon for matrices and Adam for the rest. On a GPU, a whole update is one CUDA graph for each loss."""

    def __init__(self, parameters: Sequence[Tensor], losses: Sequence[Callable[[], Tensor]], rate: float) -> None:
        self.parameters = list(parameters)
        self.peak_rate = rate
        self.device = self.parameters[0].device
        self.rate = torch.zeros((), device=self.device)
        self.mean_loss = torch.zeros((), device=self.device)
        self.matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
        others: list[Tensor] = []
        for parameter in self.parameters:
            is_matrix = parameter.ndim > 1 and min(len(parameter), parameter[0].numel()) >= 16
            (self.matrices[parameter.shape] if is_matrix else others).append(parameter)
        self.momenta = [torch.zeros(len(group), *shape, device=self.device) for shape, group in self.matrices.items()]
        on_gpu = self.device.type == "cuda"
        self.adam = torch.optim.Adam(others, self.rate, betas=(0.9, 0.99), fused=on_gpu, capturable=on_gpu)
        updates = {loss: partial(self._update, loss) for loss in losses}
        self.updates = {loss: Graph(update).replay if on_gpu else update for loss, update in updates.items()}
        self.order = losses

    def _update(self, loss_function: Callable[[], Tensor]) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=self.device.type == "cuda", cache_enabled=False):
            loss = loss_function()
        gradients = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        with torch.no_grad():
            for parameter, gradient in zip(self.parameters, gradients, strict=True):
                parameter.grad = gradient.contiguous()
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
            self.adam.step()
            for group, momentum in zip(self.matrices.values(), self.momenta, strict=True):
                gradient = torch.stack([parameter.grad for parameter in group if parameter.grad is not None])
                direction = _orthogonalise(gradient.lerp(momentum.lerp_(gradient, 0.05), 0.95).flatten(2))
                # Scaled to the size of an Adam update, with a little weight decay.
                update = direction.reshape(gradient.shape) * 0.2 * max(direction.shape[1:]) ** 0.5
                subtract_each_(group, list(self.rate * (update + 0.02 * torch.stack(group))))
            self.mean_loss.lerp_(loss.float(), 0.02)

    def run(self, name: str, seconds: float) -> None:
        """Take the losses in turn. The rate warms up, holds, and falls to zero as the time runs out."""
        start = time.perf_counter()
        step = 0
        reported = 0
        while True:
            done = (time.perf_counter() - start) / seconds
            if done >= 1:
                return
            self.rate.fill_(self.peak_rate * min(1.0, (step + 1) / 100, (1 - done) / 0.6))
            self.updates[self.order[step % len(self.order)]]()
            step += 1
            if step % 10 == 0:
                loss = float(self.mean_loss)  # Also keeps the clock in step with the GPU.
                if int(done * 10) > reported:
                    reported = int(done * 10)
                    log.info("%s: %d%%, step %d, loss %.5f", name, reported * 10, step, loss)
