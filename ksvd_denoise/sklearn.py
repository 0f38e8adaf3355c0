"""K-SVD as a scikit-learn transformer."""

from numbers import Integral
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from ksvd_denoise.arrays.types import FloatArray
from ksvd_denoise.errors import InputError
from ksvd_denoise.options import AtomUpdate, Pursuit
from ksvd_denoise.sparse.coding import sparse_code, validate_atoms
from ksvd_denoise.sparse.ksvd import learn_dictionary
from ksvd_denoise.validation import check_integer

try:
    from sklearn.base import BaseEstimator, ClassNamePrefixFeaturesOutMixin, TransformerMixin
    from sklearn.utils import check_array, check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "ksvd_denoise.sklearn requires scikit-learn 1.10 or later: pip install 'scikit-learn>=1.10'"
    ) from error

_DTYPES = [np.float64, np.float32]  # Any other dtype is converted to the first.


class KSVD(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):  # type: ignore[misc]
    """Learn a dictionary with `learn_dictionary`, and code samples over it with `sparse_code`.

    Parameters
    ----------
    n_components : int, optional
        The number of atoms. By default, that of the initial atoms, or else the number of features.
    n_nonzero : int, optional
        The maximum number of atoms for a sample. For "mp", the maximum number of steps. If
        `tolerance` is also None, it is `transform_n_nonzero_coefs`, or else a tenth of the number
        of features, and at least 1.
    tolerance : float, optional
        Stop coding a sample once its squared residual norm is at most this.
    pursuit : {"omp", "mp", "bp"}, default "omp"
        The coding algorithm of `fit` and `transform`: orthogonal matching pursuit, matching pursuit
        or basis pursuit denoising. See `sparse_code`.
    max_iter : int, default 20
        The maximum number of K-SVD iterations.
    update : {"approximate", "exact"}, default "approximate"
        Refit each atom with one power iteration, or as the leading singular vector of its error
        matrix.
    convergence : float, default 1e-6
        Stop early once 1 − |old · new| is below this for every atom. 0 disables early stopping.
    initial_atoms : (n_components, n_features) array_like, optional
        Start from these atoms instead of randomly selected samples.
    dict_init : (n_components, n_features) array_like, optional
        `DictionaryLearning`'s name for `initial_atoms`. Only one of the two may be given.
    transform_n_nonzero_coefs : int, optional
        Replaces `n_nonzero` in `transform` and `score`.
    random_state : int, RandomState or None, default None
        Controls the selection of the initial atoms. An integer is the `seed` of `learn_dictionary`.

    Attributes
    ----------
    components_ : (n_components, n_features) ndarray
        The atoms, as unit-norm rows.
    error_ : (n_iter_,) ndarray
        The root mean square of the residuals' entries after each iteration.
    n_iter_ : int
        The number of iterations run.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : (n_features_in_,) ndarray
        The names of those features. Set only if `X` has column names that are all strings.

    Examples
    --------
    >>> samples = np.random.default_rng(0).standard_normal((500, 8))
    >>> KSVD(12, n_nonzero=2).fit_transform(samples).shape
    (500, 12)
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        n_nonzero: int | None = None,
        tolerance: float | None = None,
        pursuit: Pursuit = "omp",
        max_iter: int = 20,
        update: AtomUpdate = "approximate",
        convergence: float = 1e-6,
        initial_atoms: ArrayLike | None = None,
        dict_init: ArrayLike | None = None,
        transform_n_nonzero_coefs: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.n_components = n_components
        self.n_nonzero = n_nonzero
        self.tolerance = tolerance
        self.pursuit = pursuit
        self.max_iter = max_iter
        self.update = update
        self.convergence = convergence
        self.initial_atoms = initial_atoms
        self.dict_init = dict_init
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn `components_` from the rows of `X`.

        Parameters
        ----------
        X : (n_samples, n_features) array_like
            The training samples.
        y : None
            Ignored. Accepted for compatibility with pipelines.

        Returns
        -------
        self : KSVD
            The fitted estimator.
        """
        signals = validate_data(self, X, dtype=_DTYPES)
        initial_atoms = self._get_initial_atoms(signals)
        default_count = signals.shape[1] if initial_atoms is None else len(initial_atoms)
        n_atoms = default_count if self.n_components is None else self.n_components
        check_integer("n_components", n_atoms)
        check_integer("max_iter", self.max_iter, minimum=0)
        learned = learn_dictionary(
            signals,
            n_atoms,
            n_iterations=self.max_iter,
            seed=self._draw_seed(),
            initial_atoms=initial_atoms,
            update=self.update,
            convergence=self.convergence,
            **self._get_coding_options(self.n_nonzero),
        )
        self.components_ = learned.atoms
        self.error_ = learned.errors
        self.n_iter_ = len(learned.errors)
        self._n_features_out = n_atoms
        return self

    def transform(self, X: ArrayLike) -> FloatArray:
        """Return the sparse codes of the rows of `X` over `components_`.

        Parameters
        ----------
        X : (n_samples, n_features) array_like
            The samples to code.

        Returns
        -------
        codes : (n_samples, n_components) ndarray
            The coefficients, as a dense array.
        """
        check_is_fitted(self, "components_")
        signals = validate_data(self, X, dtype=_DTYPES, reset=False)
        dense_codes: FloatArray = self._code_samples(signals).toarray()
        return dense_codes

    def score(self, X: ArrayLike, y: object = None) -> float:
        """Return minus the mean squared error of reconstructing `X` from its codes.

        Parameters
        ----------
        X : (n_samples, n_features) array_like
            The samples to code.
        y : None
            Ignored. Accepted for compatibility with model selection.

        Returns
        -------
        score : float
            At most 0. Higher is better.
        """
        check_is_fitted(self, "components_")
        signals = validate_data(self, X, dtype=_DTYPES, reset=False)
        residuals = signals - self._code_samples(signals) @ self.components_
        return -float(np.mean(np.square(residuals, dtype=np.float64)))

    def inverse_transform(self, X: ArrayLike) -> FloatArray:
        """Reconstruct samples from their codes.

        Parameters
        ----------
        X : (n_samples, n_components) array_like or sparse matrix
            The codes, as returned by `transform`.

        Returns
        -------
        samples : (n_samples, n_features) ndarray
            `X @ components_`.
        """
        check_is_fitted(self, "components_")
        codes = check_array(X, accept_sparse=True, dtype=_DTYPES)
        n_atoms = len(self.components_)
        if codes.shape[1] != n_atoms:
            raise InputError(f"X must have n_components={n_atoms} columns, got {codes.shape[1]}")
        return np.asarray(codes @ self.components_, codes.dtype)

    def _get_initial_atoms(self, signals: FloatArray) -> FloatArray | None:
        """Return `initial_atoms` or `dict_init` as a matrix, or None if neither is given."""
        given = [name for name in ("initial_atoms", "dict_init") if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError("pass initial_atoms or dict_init, not both")
        if not given:
            return None
        atoms = getattr(self, given[0])
        n_rows = len(validate_atoms(given[0], atoms, signals)[0])
        if self.n_components not in (None, n_rows):
            raise InputError(
                f"{given[0]} must have n_components={self.n_components} rows, got {n_rows}"
            )
        return np.asarray(atoms)

    def _code_samples(self, signals: FloatArray) -> Any:
        """Return the codes of the validated `signals` over `components_`, as a sparse array."""
        options = self._get_coding_options(self.transform_n_nonzero_coefs or self.n_nonzero)
        return sparse_code(signals, self.components_, **options)

    def _get_coding_options(self, n_nonzero: int | None) -> dict[str, Any]:
        """Return the keyword arguments that `learn_dictionary` and `sparse_code` both take."""
        if self.transform_n_nonzero_coefs is not None:
            check_integer("transform_n_nonzero_coefs", self.transform_n_nonzero_coefs)
        if n_nonzero is None and self.tolerance is None:
            n_nonzero = self.transform_n_nonzero_coefs or max(1, self.n_features_in_ // 10)
        return {"n_nonzero": n_nonzero, "tolerance": self.tolerance, "pursuit": self.pursuit}

    def _draw_seed(self) -> int:
        """Return `random_state` if it is an integer, or else a seed drawn from it."""
        rng = check_random_state(self.random_state)
        if isinstance(self.random_state, Integral):
            return int(self.random_state)
        return int(rng.randint(2**31 - 1))

    def __sklearn_tags__(self) -> Any:
        """Return the estimator tags, which declare that float32 input gives float32 codes."""
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
