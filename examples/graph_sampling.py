"""Which part of a graph loader is slow: sampling, the local features or the remote ones?

    python examples/graph_sampling.py

Neighbour sampling on a random graph, in plain torch. Half of the nodes' features are in this process and
half in another. The report's Sections row, and the section/ charts, show the split.
"""

import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection

import lightning.pytorch as pl
import torch
from torch import Tensor, nn

from lightning_gpustats import GPUStatsMonitor, section

NODES, DEGREE, WIDTH, CLASSES = 100_000, 20, 128, 8
LOCAL_NODES = NODES // 2
SEEDS, FANOUT, BATCHES = 256, 10, 120

Batch = tuple[Tensor, Tensor, Tensor, Tensor]


def make_features(count: int, seed: int) -> Tensor:
    return torch.randn(count, WIDTH, generator=torch.Generator().manual_seed(seed))


def serve_features(client: Connection) -> None:
    torch.set_num_threads(1)
    features = make_features(NODES - LOCAL_NODES, seed=1)
    while request := client.recv_bytes():
        rows = torch.frombuffer(bytearray(request), dtype=torch.int64)
        client.send_bytes(features[rows].numpy().tobytes())


class NeighbourLoader:
    """Yields the features of some seed nodes, of their neighbours and of those neighbours' neighbours."""

    def __init__(self, server: Connection) -> None:
        self.server = server
        self.neighbours = torch.randint(NODES, (NODES, DEGREE))
        self.local_features = make_features(LOCAL_NODES, seed=0)

    def __len__(self) -> int:
        return BATCHES

    def __iter__(self) -> Iterator[Batch]:
        for _ in range(BATCHES):
            with section("sample"):
                seeds = torch.randint(NODES, (SEEDS,))
                near = self.sample(seeds)
                far = self.sample(near)
                nodes, places = torch.cat([seeds, near, far]).unique(return_inverse=True)
            with section("fetch"):
                is_local = nodes < LOCAL_NODES  # `unique` sorts, so the local nodes come first.
                features = torch.cat([self.fetch_local(nodes[is_local]), self.fetch_remote(nodes[~is_local])])
            with section("assemble"):
                own, of_near, of_far = features[places].split([len(seeds), len(near), len(far)])
            labels = own[:, :CLASSES].argmax(dim=1)
            yield own, of_near.view(SEEDS, FANOUT, WIDTH), of_far.view(SEEDS, FANOUT, FANOUT, WIDTH), labels

    def sample(self, nodes: Tensor) -> Tensor:
        return self.neighbours[nodes].gather(1, torch.randint(DEGREE, (len(nodes), FANOUT))).flatten()

    @section("fetch/local")
    def fetch_local(self, nodes: Tensor) -> Tensor:
        return self.local_features[nodes]

    @section("fetch/remote")
    def fetch_remote(self, nodes: Tensor) -> Tensor:
        self.server.send_bytes((nodes - LOCAL_NODES).numpy().tobytes())
        return torch.frombuffer(bytearray(self.server.recv_bytes()), dtype=torch.float32).view(-1, WIDTH)


class GraphSage(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Linear(2 * WIDTH, WIDTH)
        self.second = nn.Linear(2 * WIDTH, CLASSES)

    def training_step(self, batch: Batch) -> Tensor:
        def gather(layer: nn.Module, nodes: Tensor, neighbours: Tensor) -> Tensor:
            return layer(torch.cat([nodes, neighbours.mean(dim=-2)], dim=-1))

        own, near, far, labels = batch
        scores = gather(
            self.second, gather(self.first, own, near).relu(), gather(self.first, near, far).relu()
        )
        loss = nn.functional.cross_entropy(scores, labels)
        self.log("loss", loss, prog_bar=True, batch_size=SEEDS)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=3e-3)


if __name__ == "__main__":
    ours, theirs = multiprocessing.Pipe()
    server = multiprocessing.Process(target=serve_features, args=(theirs,), daemon=True)
    server.start()
    trainer = pl.Trainer(
        devices=1,
        max_epochs=1,
        log_every_n_steps=10,
        enable_checkpointing=False,
        callbacks=[GPUStatsMonitor()],
    )
    trainer.fit(GraphSage(), NeighbourLoader(ours))
    ours.send_bytes(b"")
    server.join()
