"""The training loop of one shrinkage network."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np
import torch

from ksvd_denoise import limit_threads
from ksvd_denoise.data import DATA_DIRECTORY
from ksvd_denoise.stages.shrinkage.network import Architecture, build_input_pyramid
from ksvd_denoise.stages.shrinkage.stage import get_weights_filename, load_network_weights
from tools.shrinkage.examples import sample_crop
from tools.shrinkage.model import (
    add_conditioning,
    convert_to_parameters,
    convert_to_weights,
    initialize_parameters,
    run_model,
    widen_parameters,
)
from tools.soap import Soap, get_learning_rate
from tools.workers import SimulationPool

ITERATIONS_PER_CHECKPOINT = 500
GPU_BATCH_FACTOR = 6
PREFETCHED_GROUPS = 32
DEFAULT_WIDTHS = {1: (16, 48), 3: (32, 48)}  # (n_atoms, state_size), by number of channels


class TrainingConfig(NamedTuple):
    """How one network is trained.

    Attributes
    ----------
    name : str
        The name that `ShrinkageStage` loads it by.
    n_channels : int
        1 for grey, 3 for colour.
    architecture : Architecture
        The scale and the source of each of the network's steps.
    n_iterations : int
        Number of optimizer updates.
    learning_rate : float
        The peak of the learning rate schedule.
    create_examples : callable
        `create_examples(rng, name, n_channels, photographs)` returns a group: a list of `Example`.
    parent : str, optional
        The network whose bundled weights initialize this one.
    parent_steps : tuple of int
        For each step, the index of the parent's step that initializes it.
    batch_size : int
        Crops per iteration.
    width : tuple of int
        (n_atoms, state_size) if they are larger than the parent's; otherwise empty.
    window_size : int
        Batches are drawn from a sliding window of this many groups of examples.
    iterations_per_group : int
        A new group replaces the oldest after this many iterations.
    """

    name: str
    n_channels: int
    architecture: Architecture
    n_iterations: int
    learning_rate: float
    create_examples: Callable
    parent: str | None = None
    parent_steps: tuple = ()
    batch_size: int = 8
    width: tuple = ()
    window_size: int = 500
    iterations_per_group: int = 4


def train_network(config, photographs, checkpoint_directory, report=print):
    """Train the network of `config`, resuming from `checkpoint_directory` if possible.

    Each checkpoint also replaces the package's weights file, and passes a line to `report`. With a
    GPU the batches are `GPU_BATCH_FACTOR` times as large, and all cores simulate examples.
    """
    checkpoint = _get_checkpoint_path(checkpoint_directory, config.name, config.n_channels)
    with ExitStack() as resources:
        resources.enter_context(limit_threads(1))
        pool = None
        if torch.cuda.is_available():
            pool = resources.enter_context(SimulationPool(photographs))
            resources.callback(pool.shutdown, cancel_futures=True)
            resources.enter_context(torch.device("cuda"))
            config = config._replace(
                batch_size=config.batch_size * GPU_BATCH_FACTOR,
                iterations_per_group=-(-config.iterations_per_group // 2),
            )
        batches = _BatchSampler(config, photographs, pool)
        if checkpoint.exists():
            parameters, optimizer_state, n_completed = torch.load(
                checkpoint, torch.get_default_device()
            )
            optimizer = Soap(parameters.values())
            optimizer.state = optimizer_state
        else:
            parameters = _create_parameters(config, batches.sample_crops(0)[0])
            optimizer, n_completed = Soap(parameters.values()), 0
        losses = []
        for iteration in range(n_completed, config.n_iterations):
            loss = _compute_loss(parameters, config.architecture, batches.sample_crops(iteration))
            (loss / 5).backward()
            optimizer.step(get_learning_rate(config.learning_rate, iteration, config.n_iterations))
            losses.append(loss.item())
            n_completed = iteration + 1
            if n_completed % ITERATIONS_PER_CHECKPOINT == 0 or n_completed == config.n_iterations:
                report(f"{checkpoint.stem}: iteration {n_completed}, loss {np.mean(losses):.4f}")
                losses.clear()
                temporary_path = checkpoint.with_suffix(".part")
                torch.save((parameters, optimizer.state, n_completed), temporary_path)
                temporary_path.replace(checkpoint)
                _export_weights(config, parameters)


class _BatchSampler:
    """Crops from the sliding window of examples, seeded so that a resumed run gets the same."""

    def __init__(self, config, photographs, pool):
        """Simulate the examples in the processes of `pool` or, if that is None, on demand."""
        self._config, self._photographs, self._pool = config, photographs, pool
        self._seed = [config.n_channels, *config.name.encode()]
        self._start_group = lru_cache(2 * (config.window_size + PREFETCHED_GROUPS))(
            self._start_group
        )

    def sample_crops(self, iteration):
        """Return the batch of `iteration`."""
        config, rng = self._config, np.random.default_rng([*self._seed, 1, iteration])
        start = iteration // config.iterations_per_group
        stop = start + config.window_size
        for index in range(start, stop + PREFETCHED_GROUPS):
            self._start_group(index)
        indices = rng.integers(start, stop, config.batch_size).tolist()
        groups = [self._start_group(index)() for index in indices]
        return [sample_crop(rng, group[rng.integers(len(group))]) for group in groups]

    def _start_group(self, index):
        """Return a function that waits for or computes the group at `index`, and returns it."""
        config = self._config
        arguments = np.random.default_rng([*self._seed, 0, index]), config.name, config.n_channels
        if self._pool:
            return self._pool.simulate(config.create_examples, *arguments).result
        return cache(partial(config.create_examples, *arguments, self._photographs))


def _get_checkpoint_path(directory, name, n_channels):
    """Return the path of the checkpoint of the network `name`."""
    return directory / f"{name}_{n_channels}.pt"


def _create_parameters(config, example):
    """Return the initial parameters: the parent's, or random ones sized to fit `example`."""
    torch.manual_seed(0)
    if config.parent:
        parent = convert_to_parameters(load_network_weights(config.parent, config.n_channels))
        parameters = {name: steps[list(config.parent_steps)] for name, steps in parent.items()}
        parameters = add_conditioning(parameters, len(example.conditioning) - 1)
        if config.width:
            parameters = widen_parameters(parameters, *config.width)
    else:
        parameters = initialize_parameters(
            len(config.architecture.scales),
            config.n_channels,
            *DEFAULT_WIDTHS[config.n_channels],
            n_conditioning=len(example.conditioning) - 1,
            n_bands=len(example.log_spectrum),
        )
    return {name: matrices.contiguous().requires_grad_() for name, matrices in parameters.items()}


def _compute_loss(parameters, architecture, crops):
    """Return an approximation of the negated mean PSNR gain of the whole images, in dB."""
    images, conditioning, log_spectra, baseline_errors, loss_masks = map(
        np.array, zip(*crops, strict=True)
    )
    target, estimate = torch.tensor(images[:, 0]), torch.tensor(images[:, 1])
    sources = images[:, 2 : 3 + max(architecture.sources)].swapaxes(0, 1)
    pyramid = build_input_pyramid(sources, conditioning)
    result = run_model(
        parameters,
        architecture,
        estimate,
        pyramid,
        torch.tensor(log_spectra),
        uses_kernel=not estimate.is_cuda,
    )
    final_errors, initial_errors = (
        (((image - target) * torch.tensor(loss_masks)) ** 2).mean((1, 2, 3))
        for image in (result, estimate)
    )
    baseline = torch.tensor(baseline_errors)
    return 20 * torch.log10((final_errors + baseline) / (initial_errors + baseline)).mean()


def _export_weights(config, parameters):
    """Atomically replace the package's weights file with `parameters`, as float16."""
    weights = convert_to_weights(parameters)
    arrays = {name: matrices.half().numpy(force=True) for name, matrices in weights.items()}
    path = DATA_DIRECTORY / "shrinkage" / get_weights_filename(config.name, config.n_channels)
    temporary_path = path.with_suffix(".part.npz")
    np.savez_compressed(temporary_path, **arrays, **config.architecture._asdict())
    temporary_path.replace(path)
