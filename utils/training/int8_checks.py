"""At the start of --load_in_8bit: which layers are too sensitive for it, and whether it is faster."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import Tensor

from lora import Start, WeightStorage, computed, matmul
from utils.data.examples import Examples
from utils.model import int8
from utils.model.transforms.eight_bit import EightBit, Int8Storage
from utils.printable import listed
from utils.training.trainer import Trainer

log = logging.getLogger(__name__)

_TOKENS, _EXAMPLES = 512, 4
# A layer's outputs are usually off by 1% to 2%, and the loss of so few tokens by 0.01 in either direction.
_MOST_ERROR, _MOST_LOSS = 0.05, 0.03
_ROUNDS = 8  # in which layers go back to 16 bits
_TIMED_ROWS = {"cpu": 512, "cuda": 4096}
_TIMED_CALLS = {"cpu": 1, "cuda": 10}  # in a row, so that the host's time overlaps
_MOST_NAMES = 5


class _Compared(WeightStorage):
    """Computes as the 16-bit model does, a layer at a time, and notes how far int8 would be off."""

    def __init__(self, storage: Int8Storage) -> None:
        self._storage, self.error = storage, 0.0

    def describe(self, weight: Tensor) -> tuple[int, int, torch.dtype]:
        return self._storage.describe(weight)

    def addmm(self, start: Start, x: Tensor, weight: Tensor, backward: bool, beta: float = 1) -> Tensor:
        exact = self._storage.stored_matmul(x)
        off = (self._storage.addmm(None, x, weight, backward).float() - exact).norm(dim=1)
        # Against the usual token's output. Where a token's is massive, all later ones attend to its error.
        usual = exact.float().norm(dim=1).median().clamp(min=1e-30)
        self.error = max(self.error, float(off.square().mean().sqrt() / usual))
        return exact if (added := computed(start)) is None else exact.add_(added, alpha=beta)


@contextmanager
def _in_16_bits(transform: EightBit) -> Iterator[list[_Compared]]:
    compared = [_Compared(storage) for storage in transform.storages.values()]
    for layer, storage in zip(transform.layers.values(), compared, strict=True):
        layer.storage = storage
    try:
        yield compared
    finally:
        for name, layer in transform.layers.items():
            layer.storage = transform.storages[name]


def _seconds(function: Callable[[], Tensor], calls: int) -> float:
    times = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(calls - 1):
            function()
        float(function()[0, 0])  # waits for the device
        times.append(time.perf_counter() - started)
    return min(times)


def _choose_matmul(transform: EightBit, dtype: torch.dtype, device: torch.device) -> float:
    """Returns how many times as fast as the run's dtype it is, at the model's largest matrix."""
    assert transform.arithmetic
    arithmetic = transform.arithmetic
    layer = max(transform.layers.values(), key=lambda layer: layer.in_features * layer.out_features)

    x = torch.ones(_TIMED_ROWS[device.type], layer.in_features, dtype=dtype, device=device)
    weight = x.new_ones(layer.out_features, layer.in_features)
    codes, scales = weight.to(torch.int8), x.new_ones(len(weight), dtype=arithmetic.dtype)
    calls = _TIMED_CALLS[device.type]
    own, times = _seconds(lambda: matmul(x.clone(), weight.T), calls), {}
    for candidate in arithmetic.matmuls:
        arithmetic.matmul = candidate
        times[candidate] = _seconds(lambda: arithmetic.addmm(None, x.clone(), codes, scales, False, 1), calls)
        if times[candidate] < own:
            break
    arithmetic.matmul = min(times, key=times.__getitem__)
    return own / min(times.values())


def _sensitive_layers(trainer: Trainer, transform: EightBit, examples: Examples) -> list[str]:
    """The layers that are far off, and then the next worst until the loss is the 16-bit model's."""
    ends = [examples[n][0][-_TOKENS // _EXAMPLES :].tolist() for n in range(min(_EXAMPLES, len(examples)))]
    probe, comm, names = Examples.from_lists(ends), trainer.comm, list(transform.layers)
    # One by one, since a layer is judged by its worst example.
    batches = [trainer.batch(probe, [index]) for index in range(len(probe))]

    def loss() -> float:
        return float(sum(map(trainer.engine, batches))) / int(probe.loss_mask.sum())

    with _in_16_bits(transform) as compared:
        expected = loss()
    errors = comm.broadcast_object([storage.error for storage in compared], 0)
    worst_first = [name for _, name in sorted(zip(errors, names, strict=True), reverse=True)]
    done, count = 0, sum(not error <= _MOST_ERROR for error in errors)
    while True:
        _use_originals(transform, worst_first[done:count])
        found = loss()
        if count >= len(names) or not comm.all_reduce_any(not found <= expected + _MOST_LOSS):
            log.info(
                "8 bits: the loss of %d tokens is %.4f, against %.4f.", len(probe.tokens), found, expected
            )
            return worst_first[:count]
        done, count = count, count + -(-len(names) // _ROUNDS)


def _use_originals(transform: EightBit, names: Sequence[str]) -> None:
    for name in names:
        transform.storages[name].use_original(transform.layers[name].weight)


@torch.no_grad()
def settle_int8(trainer: Trainer, examples: Examples, as_begun: Sequence[str] | None = None) -> list[str]:
    """Returns the layers that go back to their original weights. A resumed run has those `as_begun`."""
    objective = trainer.objective
    transform = objective.transformed.eight_bit
    if transform.odd_layers:
        log.info(
            "These layers stay unquantized, as %d does not divide their sizes: %s",
            int8.BLOCK,
            listed(transform.odd_layers, _MOST_NAMES),
        )
    if not transform.layers:
        return []
    if (speed := _choose_matmul(transform, objective.dtype, trainer.comm.device)) < 1.05:
        log.warning(
            "WARNING: on this device 8 bits only save memory: they are %.2fx as fast at this size.",
            speed,
        )
    objective.eval()
    if as_begun is None:
        sensitive = _sensitive_layers(trainer, transform, examples)
    else:
        _use_originals(transform, sensitive := list(as_begun))
    if sensitive:
        log.info(
            "These layers are too sensitive for 8 bits, and stay unquantized: %s",
            listed(sensitive, _MOST_NAMES),
        )
    for storage in transform.storages.values():
        del storage.stored
    layers = (transform.layers[name] for name in sensitive)
    size, elements = trainer.planning.size, sum(layer.in_features * layer.out_features for layer in layers)
    trainer.replan(trainer.planning.work.path, replace(size, frozen_in_8bit=size.frozen_in_8bit - elements))
    return sensitive
