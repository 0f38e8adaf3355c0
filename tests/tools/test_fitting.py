"""Training of the shrinkage networks and the non-local filters. It needs the `train` extra."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from ksvd_denoise.stages.shrinkage import network  # noqa: E402
from ksvd_denoise.stages.shrinkage.stage import get_weights_filename  # noqa: E402
from ksvd_denoise.stages.shrinkage.step import StepWeights  # noqa: E402
from tools import fit_groups, levenberg  # noqa: E402
from tools.fit_shrinkage import TRAINING_CONFIGS  # noqa: E402
from tools.shrinkage import model, training  # noqa: E402
from tools.simulate.subjects import load_photographs  # noqa: E402

ARCHITECTURE = network.Architecture(scales=[0, 1, 2, 1, 0], sources=[0, 1, 0, 0, 0])


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photographs")
    shutil.copy(Path(__file__).parents[2] / "sample_images" / "clean.png", directory)
    return load_photographs((directory,))


@pytest.fixture(params=[1, 3])
def model_inputs(request):
    """Random parameters with non-zero gates, an estimate, an input pyramid and log spectra."""
    rng, n_channels = np.random.default_rng(0), request.param
    torch.manual_seed(0)
    width = training.DEFAULT_WIDTHS[n_channels]
    initial = model.initialize_parameters(5, n_channels, *width, n_conditioning=2, n_bands=8)
    parameters = {
        name: (matrices + 0.02 * torch.randn(matrices.shape)).requires_grad_()
        for name, matrices in initial.items()
    }
    images = rng.standard_normal((3, 2, n_channels, 64, 64), np.float32)
    conditioning = rng.uniform(0.5, 1.5, (2, 3, 32, 32)).astype(np.float32)
    log_spectra = torch.tensor(rng.normal(0, 0.5, (1, 8)), dtype=torch.float32).repeat(2, 1)
    return parameters, images[0], network.build_input_pyramid(images[1:], conditioning), log_spectra


def test_torch_resampling_and_conditioning_match_numpy(model_inputs):
    """Both sides call the same step kernel, which `test_shrinkage_step.py` verifies."""
    parameters, estimate, pyramid, log_spectra = model_inputs
    tensors = model.convert_to_weights(parameters)
    arrays = {name: tensor.detach().numpy() for name, tensor in tensors.items()}
    weights = network.condition_weights(np, arrays, log_spectra[:1].numpy())
    step_weights = [
        StepWeights(*(np.ascontiguousarray(matrices[0]) for matrices in step))
        for step in zip(*weights, strict=True)
    ]
    result = model.run_model(parameters, ARCHITECTURE, torch.tensor(estimate), pyramid, log_spectra)
    expected = network.run_network(estimate, pyramid, ARCHITECTURE, step_weights)
    assert abs(expected - estimate).mean() > 0.05
    np.testing.assert_allclose(result.detach(), expected, atol=1e-3)


def test_tensor_steps_match_the_kernel_and_its_gradients(model_inputs):
    parameters, estimate, pyramid, log_spectra = model_inputs
    outcomes = []
    for uses_kernel in True, False:
        arguments = parameters, ARCHITECTURE, torch.tensor(estimate), pyramid, log_spectra
        result = model.run_model(*arguments, uses_kernel=uses_kernel)
        gradients = torch.autograd.grad(result.square().mean(), list(parameters.values()))
        outcomes.append([result.detach(), *gradients])
    for expected, actual in zip(*outcomes, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


def test_parameters_are_recovered_from_their_weights(model_inputs):
    weights = model.convert_to_weights(model_inputs[0])
    arrays = {name: matrices.numpy(force=True) for name, matrices in weights.items()}
    for name, matrices in model.convert_to_weights(model.convert_to_parameters(arrays)).items():
        np.testing.assert_allclose(matrices, arrays[name], atol=1e-6)


def test_gradients_match_finite_differences(model_inputs):
    parameters, estimate, pyramid, log_spectra = model_inputs

    def compute_loss(values):
        result = model.run_model(values, ARCHITECTURE, torch.tensor(estimate), pyramid, log_spectra)
        return result.double().square().mean()

    compute_loss(parameters).backward()
    for name, matrices in parameters.items():
        step = 2e-3 * matrices.grad / matrices.grad.norm()
        forward_loss = compute_loss(parameters | {name: matrices + step}).item()
        backward_loss = compute_loss(parameters | {name: matrices - step}).item()
        derivative = (forward_loss - backward_loss) / 4e-3
        assert derivative == pytest.approx(matrices.grad.norm().item(), rel=0.03), name


@pytest.mark.parametrize("name", ["first grey", "subject second grey", "demosaic colour"])
def test_resumed_training_equals_uninterrupted_training(monkeypatch, tmp_path, photographs, name):
    monkeypatch.setattr(training, "DATA_DIRECTORY", tmp_path)
    monkeypatch.setattr(training, "ITERATIONS_PER_CHECKPOINT", 2)
    config = TRAINING_CONFIGS[name]._replace(n_iterations=5, batch_size=2, window_size=2)
    weights_path = tmp_path / "shrinkage" / get_weights_filename(config.name, config.n_channels)
    uninterrupted_directory, resumed_directory = tmp_path / "uninterrupted", tmp_path / "resumed"
    for directory in weights_path.parent, uninterrupted_directory, resumed_directory:
        directory.mkdir()

    def train_gate_weights(checkpoint_directory):
        training.train_network(config, photographs, checkpoint_directory)
        with np.load(weights_path) as arrays:
            return arrays["gate_weights"]

    def interrupt_at_iteration_four(line):
        if "iteration 4" in line:
            raise KeyboardInterrupt

    expected = train_gate_weights(uninterrupted_directory)
    with pytest.raises(KeyboardInterrupt):
        training.train_network(config, photographs, resumed_directory, interrupt_at_iteration_four)
    assert expected.any()
    np.testing.assert_allclose(train_gate_weights(resumed_directory), expected, atol=1e-6)


def test_fitting_corrects_and_saves_an_excessive_ridge(monkeypatch, tmp_path, photographs):
    path = Path(shutil.copy(fit_groups.PARAMETERS_PATH, tmp_path))
    monkeypatch.setattr(fit_groups, "PARAMETERS_PATH", path)
    bundled_stage = fit_groups.load_nonlocal_stages("demosaic")[0]
    initial = [replace(bundled_stage, luma_ridge=30.0, luma_gain=1.0)]
    rng = np.random.default_rng(0)
    examples = [fit_groups.create_masked_example(rng, "demosaic", 3, photographs)]
    variables = [levenberg.Variable("luma_ridge", [0]), levenberg.Variable("luma_gain", [0])]

    fitted = levenberg.fit_stages(examples, initial, variables)
    initial_psnr = levenberg.compute_mean_psnr(examples, initial)
    assert levenberg.compute_mean_psnr(examples, fitted) > initial_psnr + 1

    fit_groups.save_stages("demosaic", fitted)
    [entry] = json.loads(path.read_text())["demosaic"]
    assert entry["luma_ridge"] == pytest.approx(fitted[0].luma_ridge, rel=0.01)
