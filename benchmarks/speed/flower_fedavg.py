"""FedAvg in Flower on 20 client processes, for ResNet-20 on CIFAR-10. Prints one line of JSON.

It gets Flower's fastest runtime, without TLS or syncs, and our data pipeline, precision,
channels-last and allocator settings. Flower needs another protobuf, so this is a process apart.
"""

import json
import multiprocessing
import socket
import time
from pathlib import Path
from typing import Any

import grpc
import torch
import torch.nn.functional as F
import typer
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg
from torch import Tensor, nn

from peer.learning.hardware import has_bfloat16
from peer.learning.memory import tune_allocator
from peer.tasks import cifar10

CLIENTS = 20
_HELD_OUT, _WARM_UP = 5000, 0.1
_MOMENTUM, _WEIGHT_DECAY = 0.9, 5e-4
Arrays = list[Any]


def _arrays(model: nn.Module) -> Arrays:
    return [tensor.numpy() for tensor in model.state_dict().values()]


def _load(model: nn.Module, arrays: Arrays) -> nn.Module:
    for tensor, array in zip(model.state_dict().values(), arrays, strict=True):
        tensor.copy_(torch.as_tensor(array))
    return model


def _client(address: str, model: nn.Module, shard: list[Tensor], threads: int) -> None:
    class Client(NumPyClient):  # type: ignore[misc]
        def fit(self, arrays: Arrays, config: dict[str, Any]) -> tuple[Arrays, int, dict[str, Any]]:
            torch.set_num_threads(threads)
            weights, size = _load(model, arrays).parameters(), config["batch_size"]
            sgd = torch.optim.SGD(
                weights, config["lr"], _MOMENTUM, 0, _WEIGHT_DECAY, nesterov=True, fused=True
            )
            samples = len(shard[0])
            order = torch.cat([torch.randperm(samples) for _ in range(config["epochs"])])
            for chosen in order[: len(order) // size * size].view(-1, size):
                images, labels = cifar10.prepare([tensor[chosen] for tensor in shard], True)
                with torch.autocast("cpu", torch.bfloat16, has_bfloat16(images.device)):
                    loss = F.cross_entropy(model(images), labels)
                sgd.zero_grad()
                loss.backward()  # type: ignore[no-untyped-call]
                sgd.step()
            return _arrays(model), samples, {}

    torch.manual_seed(int(shard[0][0].sum()))
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        grpc.channel_ready_future(channel).result()
    start_client(server_address=address, client=Client().to_client(), insecure=True)


def _serve(address: str, model: nn.Module, rounds: int, per_round: int, **fit: Any) -> Any:
    figures = {"seconds": 0.0, "bytes_sent": 0}

    def config(number: int) -> dict[str, Any]:
        rising, falling = number / (_WARM_UP * rounds), (rounds + 1 - number) / (rounds * 0.9)
        return fit | {"lr": fit["lr"] * min(rising, 1, falling)}

    class Measured(FedAvg):  # type: ignore[misc]
        def configure_fit(self, server_round: int, parameters: Any, client_manager: Any) -> Any:
            if server_round == 1:
                client_manager.wait_for(CLIENTS)
                figures["seconds"] -= time.perf_counter()
            return super().configure_fit(server_round, parameters, client_manager)

        def aggregate_fit(self, server_round: int, results: Any, failures: Any) -> Any:
            assert not failures, failures
            parameters, metrics = super().aggregate_fit(server_round, results, failures)
            figures["bytes_sent"] += 2 * sum(
                len(t) for _, r in results for t in r.parameters.tensors
            )
            if server_round == rounds:
                figures["seconds"] += time.perf_counter()
                _load(model, parameters_to_ndarrays(parameters))
            return parameters, metrics

    strategy = Measured(
        fraction_fit=per_round / CLIENTS,
        min_fit_clients=per_round,
        fraction_evaluate=0,
        on_fit_config_fn=config,
        initial_parameters=ndarrays_to_parameters(_arrays(model)),
    )
    start_server(server_address=address, config=ServerConfig(rounds), strategy=strategy)
    return figures


def main(
    data: Path,
    rounds: int,
    per_round: int = 2,
    epochs: int = 1,
    batch_size: int = 64,
    learning_rate: float = 0.25,
    validate: bool = False,
) -> None:
    """`--validate` tests on held-out training images, for choosing the settings."""
    tune_allocator()
    threads = max(1, torch.get_num_threads() // per_round)
    torch.set_num_threads(1)  # OpenMP's threads would not survive the fork
    torch.manual_seed(0)
    train = cifar10.train_data(data).tensors
    order = torch.randperm(len(train[0]))
    test = [t[order[:_HELD_OUT]] for t in train] if validate else cifar10.test_data(data).tensors
    model = cifar10.model().to(memory_format=torch.channels_last)
    torch.optim.SGD(model.parameters()).step()  # its imports would take each client seconds
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    for own in order[_HELD_OUT * validate :].chunk(CLIENTS):
        arguments = (address, model, [tensor[own] for tensor in train], threads)
        multiprocessing.get_context("fork").Process(
            None, _client, None, arguments, daemon=True
        ).start()
    fit = {"lr": learning_rate, "epochs": epochs, "batch_size": batch_size}
    figures = _serve(address, model, rounds, per_round, **fit)
    images, labels = cifar10.prepare(list(test), False)
    with torch.no_grad():
        guesses = torch.cat([model.eval()(part).argmax(1) for part in images.chunk(40)])
    print(json.dumps(figures | {"test_accuracy": (guesses == labels).double().mean().item()}))


if __name__ == "__main__":
    typer.run(main)
