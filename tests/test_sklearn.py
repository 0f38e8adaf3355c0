"""The scikit-learn transformer."""

import sys
from importlib import import_module

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csr_array
from sklearn.datasets import load_digits
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import RidgeClassifier, orthogonal_mp
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

from ksvd_denoise import learn_dictionary
from ksvd_denoise.sklearn import KSVD


@pytest.fixture
def samples():
    return np.random.default_rng(0).standard_normal((200, 20))


@parametrize_with_checks([KSVD(), KSVD(5, tolerance=0.1, update="exact", max_iter=3)])
def test_estimator_passes_the_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_tunes_a_pipeline_that_classifies_digits():
    images, digits = load_digits(return_X_y=True)
    pipeline = make_pipeline(KSVD(n_nonzero=3, max_iter=5, random_state=0), RidgeClassifier())
    search = GridSearchCV(pipeline, {"ksvd__n_components": [2, 60]}, cv=2)
    search.fit(images[::2], digits[::2])
    assert search.best_params_ == {"ksvd__n_components": 60}
    assert search.score(images[1::2], digits[1::2]) > 0.85
    assert search.best_estimator_[:-1].get_feature_names_out()[-1] == "ksvd59"


@pytest.mark.parametrize(
    "options",
    [
        {"n_nonzero": 3, "update": "exact"},
        {"tolerance": 8, "pursuit": "mp"},
        {"n_nonzero": 1, "convergence": 0.5, "initial_atoms": np.eye(20)},
    ],
)
def test_fit_matches_learn_dictionary(samples, options):
    model = KSVD(max_iter=4, random_state=7, **options).fit(samples)
    learned = learn_dictionary(samples, 20, n_iterations=4, seed=7, **options)
    assert_array_equal(model.components_, learned.atoms)
    assert_array_equal(model.error_, learned.errors)
    assert model.n_iter_ == len(learned.errors)


def test_default_codes_match_scikit_learn_omp_with_a_tenth_of_the_features(samples):
    model = KSVD(30, random_state=np.random.RandomState(0)).fit(samples[:150])
    expected = orthogonal_mp(model.components_.T, samples[150:].T, n_nonzero_coefs=2).T
    assert_allclose(model.transform(samples[150:]), expected, atol=1e-9)


@pytest.mark.parametrize("container", [np.asarray, csr_array])
def test_inverse_transform_returns_samples_within_the_tolerance(samples, container):
    model = KSVD(40, tolerance=2, max_iter=3, random_state=0)
    reconstructed = model.inverse_transform(container(model.fit_transform(samples)))
    assert 1 < np.square(reconstructed - samples).sum(axis=1).max() <= 2


def test_inverse_transform_requires_a_fit_and_one_column_per_atom(samples):
    with pytest.raises(NotFittedError):
        KSVD().inverse_transform(samples)
    with pytest.raises(ValueError, match="n_components=3 columns, got 20"):
        KSVD(3).fit(samples).inverse_transform(samples)


@pytest.mark.parametrize(
    "name",
    [
        "n_components",
        "max_iter",
        "n_nonzero",
        "pursuit",
        "update",
        "dict_init",
        "transform_n_nonzero_coefs",
    ],
)
def test_error_names_the_invalid_parameter(samples, name):
    with pytest.raises(ValueError, match=name):
        KSVD(**{name: -1}).fit(samples)


def test_import_error_without_scikit_learn_gives_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.base", None)
    monkeypatch.delitem(sys.modules, "ksvd_denoise.sklearn")
    with pytest.raises(ImportError, match="pip install 'scikit-learn"):
        import_module("ksvd_denoise.sklearn")


def test_dictionary_learning_parameters_give_the_same_codes(samples):
    atoms = samples[:30] / np.linalg.norm(samples[:30], axis=1, keepdims=True)
    model = KSVD(dict_init=atoms, max_iter=0, n_nonzero=1, transform_n_nonzero_coefs=4).fit(samples)
    expected = orthogonal_mp(atoms.T, samples[30:].T, n_nonzero_coefs=4).T
    assert_allclose(model.transform(samples[30:]), expected, atol=1e-9)
    expected_score = -np.mean((samples[30:] - expected @ atoms) ** 2)
    assert model.score(samples[30:]) == pytest.approx(expected_score)
    with pytest.raises(ValueError, match="not both"):
        model.set_params(initial_atoms=atoms).fit(samples)
