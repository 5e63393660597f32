"""The NMF estimator."""

from __future__ import annotations

from functools import partial
from typing import Any, Self

from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_array

from ccl_session import Comms, Shards
from ccl_session._common.arrays import Array
from ccl_session._warnings import warn
from ccl_session.ml._blocks import BlockMatrix
from ccl_session.ml._input import read_aligned
from ccl_session.ml._nmf import job
from ccl_session.ml._nmf.updates import Penalty, solve_w
from ccl_session.ml._params import (
    check_choice,
    check_integer,
    check_non_negative,
    draw_seed,
    is_option,
)
from ccl_session.ml._transformer import Decomposition


class NMF(Decomposition):
    """Factorise a non-negative matrix X into non-negative W and H, so that ``W @ H`` is near X.

    The loss is half the squared Frobenius norm of the difference, plus any penalties. X may be
    dense or sparse. A fit works on 2D blocks, so to fit many times without moving X, pass
    ``comms.distribute(X, layout="blocks")``.

    Parameters
    ----------
    n_components : int, "auto" or None, default "auto"
        The number of columns of W and rows of H. "auto" and None take it from a given H, or else
        use the number of columns of X.
    init : {"nndsvda", "nndsvd", "nndsvdar", "random", "custom"}, optional
        The initial factors. "nndsvd" derives them from an SVD of X; "nndsvda" then replaces zeros
        by the mean of X, and "nndsvdar" by small random numbers. "custom" takes them from the
        arguments of ``fit``. The default is "nndsvda" if ``n_components`` exceeds neither dimension
        of X, and else "random".
    solver : {"cd", "mu"}, default "cd"
        Coordinate descent, or multiplicative updates.
    tol : float, default 1e-4
        "cd" stops when the projected gradient has fallen to this fraction of its first value. "mu"
        stops when ten steps lower the error by at most this fraction of the initial error.
    max_iter : int, default 200
        The greatest number of steps.
    random_state : int or numpy.random.RandomState, optional
        The seed for the initial factors.
    alpha_W : float, default 0.0
        The strength of the penalty on W. It is multiplied by the number of columns of X.
    alpha_H : float or "same", default "same"
        The strength of the penalty on H. It is multiplied by the number of rows of X. "same" uses
        ``alpha_W``.
    l1_ratio : float, default 0.0
        The fraction of each penalty, from 0 to 1, that is on the L1 norm. The rest is on half the
        squared Frobenius norm.
    comms : Comms, optional
        The session to fit on. A fit on ``Shards`` may leave it out, and uses theirs.

    Attributes
    ----------
    components_ : numpy.ndarray of shape (n_components, n_features)
        The factor H.
    n_components_ : int
        The number of components.
    reconstruction_err_ : float
        The Frobenius norm of ``X - W @ H`` for the training data.
    n_iter_ : int
        The number of steps taken.
    n_features_in_ : int
        The number of columns in the training data.
    feature_names_in_ : numpy.ndarray of shape (n_features,)
        Their names, if the training data was a frame whose column names are all strings.

    Examples
    --------
    >>> from ccl_session import ml
    >>> model = ml.NMF(1, init="random", random_state=0, comms=comms)
    >>> W = model.fit_transform([[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]])
    >>> (W @ model.components_).round(2).tolist()
    [[1.0, 2.0], [2.0, 4.0], [3.0, 6.0]]
    """

    _takes_sparse = True
    _non_negative = True

    def __init__(
        self,
        n_components: int | str | None = "auto",
        *,
        init: str | None = None,
        solver: str = "cd",
        tol: float = 1e-4,
        max_iter: int = 200,
        random_state: Any = None,
        alpha_W: float = 0.0,
        alpha_H: float | str = "same",
        l1_ratio: float = 0.0,
        comms: Comms | None = None,
    ) -> None:
        self.n_components = n_components
        self.init = init
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter
        self.random_state = random_state
        self.alpha_W = alpha_W
        self.alpha_H = alpha_H
        self.l1_ratio = l1_ratio
        self.comms = comms

    def fit(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Self:
        """Factorise X, and keep H as ``components_``.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            A matrix without negative values. It may be sparse.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.
        W : array-like, Dask collection or Shards of shape (n_samples, n_components), optional
            The initial W. Give it with ``init="custom"``, and only then.
        H : array-like of shape (n_components, n_features), optional
            The initial H. Give it with ``init="custom"``, and only then.

        Returns
        -------
        self
            This estimator, fitted.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
            Also if a value is negative, or an initial factor is all zeros.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If ``tol`` is above 0, and ``max_iter`` steps don't reach it.
        """
        self._fit(X, W, H, keep_w=False)
        return self

    def fit_transform(self, X: Any, y: Any = None, W: Any = None, H: Any = None) -> Any:  # type: ignore[override]
        """Factorise X, keep H as ``components_``, and return W.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            A matrix without negative values. It may be sparse.
        y : object, optional
            Ignored. It is accepted so that the estimator fits in a pipeline.
        W : array-like, Dask collection or Shards of shape (n_samples, n_components), optional
            The initial W. Give it with ``init="custom"``, and only then.
        H : array-like of shape (n_components, n_features), optional
            The initial H. Give it with ``init="custom"``, and only then.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_components)
            The factor W. The container and row order are those of ``X``.

        Raises
        ------
        ValueError
            If there is no session, a parameter is invalid, or the data is empty, has NaN or
            infinity, or has shapes that don't match. The estimator then stays as it was.
            Also if a value is negative, or an initial factor is all zeros.

        Warns
        -----
        sklearn.exceptions.ConvergenceWarning
            If ``tol`` is above 0, and ``max_iter`` steps don't reach it.
        """
        return self._fit(X, W, H, keep_w=True)

    def _fit(self, X: Any, W: Any, H: Any, keep_w: bool) -> Any:
        self._check_params()
        custom = self.init == "custom"
        if (W is not None, H is not None) != (custom, custom):
            raise ValueError("give both W and H with init='custom', and neither without it")

        with self._fitting_as(BlockMatrix, X) as matrix:
            if custom:
                H = check_array(H, dtype=matrix.dtype, ensure_non_negative=True, input_name="H")
            params = self._job_params(matrix, H)
            if custom:
                W = self._distribute_initial_w(matrix, W, H, params.components)
            if keep_w:
                result, W = matrix.run_with_output(
                    job.fit, W, H, params, in_blocks=False, columns=job.COLUMN_PREFIX
                )
            else:
                result = matrix.run(job.fit, W, H, params)
            self.components_, self.reconstruction_err_, self.n_iter_, converged = result
            self.n_components_ = params.components
        if self.tol and not converged:
            message = f"NMF did not converge in max_iter={self.max_iter} steps"
            warn(message, ConvergenceWarning)
        return W

    def _check_params(self) -> None:
        if self.n_components is not None and not is_option(self.n_components, "auto"):
            check_integer("n_components", self.n_components)
        check_choice("init", self.init, "nndsvda", "nndsvd", "nndsvdar", "random", "custom", None)
        check_choice("solver", self.solver, "cd", "mu")
        check_non_negative("tol", self.tol)
        check_integer("max_iter", self.max_iter)
        check_non_negative("alpha_W", self.alpha_W)
        if not is_option(self.alpha_H, "same"):
            check_non_negative("alpha_H", self.alpha_H)
        check_non_negative("l1_ratio", self.l1_ratio, high=1)

    def _penalty(self, alpha: float | str, length: int) -> Penalty:
        strength = length * float(self.alpha_W if alpha == "same" else alpha)
        return Penalty(strength * float(self.l1_ratio), strength * float(1 - self.l1_ratio))

    def _job_params(self, matrix: BlockMatrix, H: Array | None) -> job.NMFParams:
        if self.n_components is None or self.n_components == "auto":
            count = matrix.width if H is None else len(H)
        else:
            count = int(self.n_components)
        small = count <= min(matrix.shape)
        init = self.init or ("nndsvda" if small else "random")
        if init.startswith("nndsvd") and not small:
            raise ValueError(
                f"init={init!r} needs n_components={count} to be at most the lesser of "
                f"n_samples={matrix.total} and n_features={matrix.width}"
            )
        return job.NMFParams(
            components=count,
            init=init,
            solver=self.solver,
            tol=self.tol,
            max_iter=self.max_iter,
            w_penalty=self._penalty(self.alpha_W, matrix.width),
            h_penalty=self._penalty(self.alpha_H, matrix.total),
            seed=draw_seed(self.random_state),
        )

    @staticmethod
    def _distribute_initial_w(matrix: BlockMatrix, W: Any, H: Array, count: int) -> Shards:
        W, row_shape = read_aligned(W, "W")
        if row_shape != (count,) or H.shape != (count, matrix.width):
            raise ValueError(
                f"W should have {count} columns and H the shape {(count, matrix.width)}, "
                f"but W's rows have the shape {row_shape} and H has {H.shape}"
            )
        if not H.any():
            raise ValueError("H is all zeros, which no update can leave")
        return matrix.align(W, "W")

    def transform(self, X: Any) -> Any:
        """Find W for new rows, with H fixed.

        This uses coordinate descent whatever the ``solver``, and each row converges by itself.

        Parameters
        ----------
        X : array-like, Dask collection or Shards of shape (n_samples, n_features)
            A matrix without negative values. It may be sparse.

        Returns
        -------
        array, frame or Shards of shape (n_samples, n_components)
            The factor W. The container and row order are those of ``X``.

        Raises
        ------
        sklearn.exceptions.NotFittedError
            If the estimator has not been fitted.
        ValueError
            If ``X`` has NaN, infinity, or other columns than the training data.
            Also if it has a negative value.
        """
        checked = self._fitted_input(X)
        penalty = self._penalty(self.alpha_W, self.n_features_in_)
        limits: dict[str, Any] = {"tol": self.tol, "max_iter": self.max_iter}
        fn = partial(solve_w, components=self.components_, penalty=penalty, **limits)
        return self._apply(checked, fn, self.get_feature_names_out())
