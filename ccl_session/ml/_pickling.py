"""The format of pickled estimators, which every later release must be able to load.

A state holds only builtins and NumPy data. It names no class of this package, Dask or pandas,
because their modules may move.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse

from ccl_session import Comms, __version__
from ccl_session.ml._input import is_distributed, wrap_output

# Increase it when a state gains, loses or changes an attribute, and convert older ones in `unpack`.
# Format 2 added parameters, which take their defaults in older pickles, and sparse fitted rows.
FORMAT = 2
_FORMAT_KEY = "_ccl_session_format"
_SESSION_KEY = "_ccl_session_reference"


def pack(attributes: Mapping[str, Any], *, keep_session: bool) -> dict[str, Any]:
    state = {**attributes, "comms": None, _FORMAT_KEY: FORMAT}
    comms: Comms | None = attributes.get("comms")
    if keep_session and comms is not None:
        # A fitted search holds an unfitted estimator, so this state may be stored for years too.
        # A session's pickle is specific to its release, so other releases don't load these bytes.
        state[_SESSION_KEY] = __version__, pickle.dumps(comms)
    return state


def unpack(state: dict[str, Any], owner: str) -> dict[str, Any]:
    attributes = dict(state)
    found = attributes.pop(_FORMAT_KEY, None)
    if found not in range(1, FORMAT + 1):
        raise ValueError(
            f"this {owner} was pickled in format {found}, but this release of "
            f"ccl_session reads formats up to {FORMAT}: upgrade ccl-session to open it"
        )
    release, session = attributes.pop(_SESSION_KEY, (None, None))
    if release == __version__:
        attributes["comms"] = pickle.loads(session)
    return attributes


def pack_labels(state: dict[str, Any]) -> None:
    """Replace a clusterer's ``labels_`` by NumPy data, or drop them if they are distributed."""
    labels = state.pop("labels_", None)
    if labels is not None and not is_distributed(labels):
        state["labels_"] = np.asarray(labels)
        state["_labels_index"] = pack_index(getattr(labels, "index", None))


def unpack_labels(attributes: dict[str, Any]) -> None:
    if index := attributes.pop("_labels_index", None):
        attributes["labels_"] = wrap_output(attributes["labels_"], unpack_index(index), None)


def pack_matrix(matrix: Any) -> Any:
    """Return a dense matrix as it is, and a CSR matrix as a dict of its parts."""
    if not scipy.sparse.issparse(matrix):
        return matrix
    return {"parts": (matrix.data, matrix.indices, matrix.indptr), "shape": matrix.shape}


def unpack_matrix(packed: Any) -> Any:
    if not isinstance(packed, dict):
        return packed
    return scipy.sparse.csr_array(packed["parts"], packed["shape"])


def pack_index(index: pd.Index | None) -> dict[str, Any] | None:
    if index is None:
        return None
    levels = [index.get_level_values(level).to_numpy() for level in range(index.nlevels)]
    return {"levels": levels, "names": list(index.names)}


def unpack_index(packed: dict[str, Any] | None) -> pd.Index | None:
    if packed is None:
        return None
    levels, names = packed["levels"], packed["names"]
    if len(levels) > 1:
        return pd.MultiIndex.from_arrays(levels, names=names)
    return pd.Index(levels[0], name=names[0], tupleize_cols=False)
