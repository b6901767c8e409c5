"""Trains a graph attention network on Zachary's karate club, in eager PyTorch and through indexfuse.

python examples/train_graph_network.py

The graph is Wayne Zachary's, as NetworkX ships it. From four labelled members, the network guesses which side each
of the others took when the club split.
"""

import copy
import time

import networkx
import torch

import indexfuse as ix


class Attention(torch.nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.linear, self.scores = torch.nn.Linear(inputs, outputs), torch.nn.Linear(outputs, 2)

    def forward(self, x, src, dst):
        h = self.linear(x)
        scores = self.scores(h)
        w = torch.nn.functional.leaky_relu(scores[src, 0] + scores[dst, 1], 0.2).exp()
        total = w.new_zeros(len(x)).index_add_(0, dst, w)
        return torch.zeros_like(h).index_add_(0, dst, h[src] * (w / total[dst])[:, None])


class Network(torch.nn.Module):
    def __init__(self, members):
        super().__init__()
        self.embedding, self.first, self.second = torch.nn.Embedding(members, 8), Attention(8, 8), Attention(8, 2)

    def forward(self, src, dst):
        return self.second(self.first(self.embedding.weight, src, dst).tanh(), src, dst)


def train(network, forward, edges, sides, known):
    optimiser, times = torch.optim.SGD(network.parameters(), 0.3), []
    for _ in range(100):
        start = time.perf_counter()
        optimiser.zero_grad()
        loss = torch.nn.functional.cross_entropy(forward(*edges)[known], sides[known])
        loss.backward()
        optimiser.step()
        times.append(time.perf_counter() - start)
    return loss.item(), (forward(*edges).argmax(1) == sides).float().mean(), min(times)


def main():
    torch.manual_seed(0)
    graph = networkx.karate_club_graph()
    edges = torch.tensor([*graph.to_directed().edges, *zip(graph, graph, strict=True)]).T.contiguous()
    sides = torch.tensor([int(club == "Officer") for _, club in graph.nodes(data="club")])
    eager = Network(len(graph))
    fused, losses = copy.deepcopy(eager), []
    for name, network, forward in (("eager", eager, eager), ("indexfuse", fused, ix.jit(fused))):
        loss, accuracy, seconds = train(network, forward, edges, sides, [0, 1, 32, 33])
        print(f"{name:10} loss {loss:.6f}, {accuracy:.0%} right, {seconds * 1e6:.0f} µs a step")
        losses.append(loss)
    torch.testing.assert_close(*losses, rtol=1e-3, atol=0)
    print("Both reach the same loss.")


if __name__ == "__main__":
    main()
