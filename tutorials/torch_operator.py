"""A layer that PyTorch runs slowly, as a fast and differentiable operator in a model.

The layer measures the L1 distance from each sample to each of some learned prototypes. With broadcasting,
PyTorch stores every difference, forwards and backwards. `ts.torch_op` stores none, and derives the gradients.

    python tutorials/torch_operator.py
"""

import time

import torch

import tensorsched as ts
from tensorsched import te

WIDTH, PROTOTYPES, CLASSES = 32, 128, 8


@ts.torch_op
def l1_distances(X, P):
    k = te.reduce_axis((0, X.shape[1]), name="k")
    shape = (X.shape[0], P.shape[0])
    return te.compute(shape, lambda i, j: te.sum(te.abs(X[i, k] - P[j, k]), axis=k), name="distance")


def in_pytorch(x, p):
    return (x[:, None] - p).abs().sum(2)


class Classifier(torch.nn.Module):
    def __init__(self, distances):
        super().__init__()
        self.distances = distances
        self.prototypes = torch.nn.Parameter(torch.randn(PROTOTYPES, WIDTH))
        self.head = torch.nn.Sequential(
            torch.nn.BatchNorm1d(PROTOTYPES), torch.nn.Linear(PROTOTYPES, CLASSES)
        )

    def forward(self, x):
        return self.head(self.distances(x, self.prototypes))


def clusters(count):
    """Noisy points around 32 centres, four to a class."""
    centres, chosen = torch.randn(4 * CLASSES, WIDTH), torch.randint(4 * CLASSES, (count,))
    return centres[chosen] + 0.7 * torch.randn(count, WIDTH), chosen % CLASSES


def train(distances, x, labels, steps=60):
    """The trained model, and the time of its fastest step. The first step also builds the kernels."""
    torch.manual_seed(1)
    model, times = Classifier(distances).to(x.device), []
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    for _ in range(steps):
        start = time.perf_counter()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), labels)
        loss.backward()
        optimizer.step()
        loss.item()  # Waits for a GPU.
        times.append(time.perf_counter() - start)
    return model.eval(), min(times)


def main(size=2048):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    (x, unseen), (labels, unseen_labels) = (each.to(device).chunk(2) for each in clusters(2 * size))

    p = torch.randn(PROTOTYPES, WIDTH, device=device, requires_grad=True)
    ours, theirs = (torch.autograd.grad(f(x, p).sqrt().mean(), p) for f in (l1_distances, in_pytorch))
    torch.testing.assert_close(ours, theirs)

    # The backward pass is an ordinary graph. Only the prototypes require a gradient, so it has one output.
    print("The gradient:", l1_distances.backward_tensors(x, p)[-1].op.body[0])

    for name, distances in (("tensorsched", l1_distances), ("PyTorch", in_pytorch)):
        model, seconds = train(distances, x, labels)
        accuracy = (model(unseen).argmax(1) == unseen_labels).float().mean()
        print(f"{name:12} {seconds * 1e3:6.2f} ms a step, {accuracy:.0%} right on unseen points")
        assert accuracy > 0.8


if __name__ == "__main__":
    main()
