"""Frames: the types and order of their columns, and results that go back into them."""

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ccl_session import ml
from tests.ml.support import ESTIMATORS, answer, dataset, host, make

pytestmark = pytest.mark.slow

X, y = dataset("iris")
COLUMNS = list("abcd")
FRAME = pd.DataFrame(X, columns=COLUMNS)


def read_files(folder, kind):
    """Three files, in each of which the index starts at 0."""
    table = FRAME.assign(y=y, w=1.0, **{f"unused{n}": 0.5 for n in range(8)})
    for number, (start, stop) in enumerate([(0, 40), (40, 110), (110, 150)]):
        getattr(table[start:stop], f"to_{kind}")(folder / f"{number}.{kind}", index=False)
    return getattr(dd, f"read_{kind}")(str(folder / f"*.{kind}"))


@pytest.mark.parametrize(
    "kind", ["csv", "parquet", pytest.param("parquet", id="cluster", marks=pytest.mark.cluster)]
)
def test_results_go_back_into_a_frame_of_unknown_divisions(comms, tmp_path, kind):
    df = read_files(tmp_path, kind)
    model = make("Ridge", comms).fit(FRAME, y)
    p, expected = model.predict(df[COLUMNS]), model.predict(FRAME).to_numpy()
    assert_allclose(p.compute(), expected)
    assigned = df.assign(p=p)
    assert assigned.map_partitions(len).compute().tolist() == [40, 70, 40]
    assert_allclose(assigned[["a", "p"]].compute(), np.column_stack([X[:, 0], expected]))
    assert_allclose(df[p > 1][COLUMNS].compute(), X[expected > 1])

    kmeans = make("KMeans", comms).fit(df[COLUMNS], sample_weight=df["w"])
    assert_array_equal(df.assign(k=kmeans.labels_).compute()["k"], kmeans.predict(FRAME))


def filtered(df):
    return df[df["b"] > 2.75]


#: Dask's optimiser rewrites each of these steps under a later selection.
STEPS = {
    "filter": filtered,
    "reset_index": lambda df: filtered(df).reset_index(drop=True),
    "repartition": lambda df: filtered(df).repartition(npartitions=2),
    "merge": lambda df: df.merge(pd.DataFrame({"y": [0, 2], "z": [5.0, 6.0]}), on="y"),
    "sort": lambda df: df.sort_values([*COLUMNS, "y"], shuffle_method="tasks"),
}
QUERIES = [
    lambda df, p: df.assign(p=p),
    lambda df, p: df.assign(p=p)[["c", "p"]],
    lambda df, p: df[p > 1],
    lambda df, p: df[(p > 1) | (df["a"] < 5)]["d"],
    lambda df, p: df["y"] - p,
    lambda df, p: df.groupby(p > 1, sort=True)["a"].mean(),
]


@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("step", STEPS)
def test_dasks_optimiser_keeps_a_result_with_its_rows(comms, tmp_path, kind, step):
    df, model = STEPS[step](read_files(tmp_path, kind)), make("Ridge", comms).fit(FRAME, y)
    p, table = model.predict(df[COLUMNS]), df.compute().reset_index(drop=True)
    for query in QUERIES:
        assert_allclose(query(df, p).compute(), query(table, model.predict(table[COLUMNS])))
    first = df[p > 1].head(10, npartitions=2)
    assert_allclose(first, table[model.predict(table[COLUMNS]) > 1][:10])


@pytest.mark.parametrize(
    "draw",
    [lambda df: df.sample(frac=0.5, random_state=1), lambda df: df.random_split([0.5, 0.5], 1)[1]],
)
def test_a_frame_whose_rows_have_changed_is_refused(comms, tmp_path, draw):
    """Dask draws other rows for a partition that is computed by itself."""
    df, model = draw(read_files(tmp_path, "csv")), make("Ridge", comms).fit(FRAME, y)
    assigned = df.assign(p=model.predict(df[COLUMNS]))
    table = assigned.compute()
    assert_allclose(table["p"], model.predict(table[COLUMNS]))
    for query in assigned.partitions[1].compute, assigned.tail:
        with pytest.raises(ValueError, match=r"other rows than the model was given.*persist"):
            query()


@pytest.mark.cluster
def test_results_go_back_into_a_frame_of_known_divisions(comms):
    df, model = dd.from_pandas(FRAME.assign(y=y), 3), make("Ridge", comms).fit(FRAME, y)
    p, table, expected = model.predict(df[COLUMNS]), FRAME.assign(y=y), model.predict(FRAME)
    for query in QUERIES:
        assert_allclose(query(df, p).compute(), query(table, expected))
    assigned = df.assign(p=p)
    assert assigned.divisions == df.divisions
    assert_allclose(assigned.tail(3)["p"], expected[-3:])
    assert_allclose(assigned.loc[60:70].compute()["p"], expected.loc[60:70])


@pytest.mark.cluster
def test_a_result_has_the_partitions_of_small_parquet_files(comms, tmp_path):
    df, model = read_files(tmp_path, "parquet"), make("Ridge", comms).fit(FRAME, y)
    p, expected = model.predict(df[COLUMNS]), model.predict(FRAME).to_numpy()
    assert p.map_partitions(len).compute().tolist() == [40, 70, 40]
    assert_allclose(df.assign(p=p).partitions[1].compute()["p"], expected[40:110])
    for path in tmp_path.iterdir():
        path.unlink()
    assert p.sum().compute() == pytest.approx(expected.sum())  # It reads no file again.


@pytest.mark.cluster
def test_shards_of_a_frame_with_shards_of_a_series(comms):
    rows, targets = comms.distribute(FRAME), comms.distribute(pd.Series(y))
    model = make("Ridge", comms).fit(rows, targets)
    assert_allclose(model.coef_, make("Ridge", comms).fit(X, y).coef_)


@pytest.mark.parametrize("name", ["PCA", "NMF", "NearestNeighbors"])
def test_a_column_of_a_result_goes_back_into_a_filtered_frame(comms, tmp_path, name):
    df, rows = read_files(tmp_path, "csv"), FRAME[FRAME["a"] > 5]
    df, model = df[df["a"] > 5], make(name, comms).fit(FRAME)
    result, expected = answer(model, df[COLUMNS]), answer(model, rows).to_numpy()[:, 1]
    column, limit = result[result.columns[1]], np.mean(expected)
    assert_allclose(df.assign(new=column).compute()["new"], expected, atol=1e-9)
    assert_allclose(df[column > limit].compute()["a"], rows["a"][expected > limit])


@pytest.mark.parametrize("name", ESTIMATORS)
@pytest.mark.parametrize("kind", [float, pd.SparseDtype(float, 0)], ids=["dense", "sparse"])
def test_shards_of_a_frame(comms, name, kind):
    rows = X + np.random.default_rng(0).random(X.shape) / 100  # No two distances are equal.
    shards = comms.distribute(pd.DataFrame(rows, columns=COLUMNS).astype(kind))
    expected = answer(make(name, comms).fit(rows, y), rows)
    model = make(name, comms).fit(shards, y)
    assert_allclose(host(answer(model, shards)), expected, atol=1e-4)


def test_a_partition_with_its_columns_in_another_order(comms):
    model = make("Ridge", comms).fit(FRAME, y).set_params(comms=None)

    def frame_of(*parts):
        return dd.from_map(lambda n: parts[n], range(2), meta=FRAME[:0], enforce_metadata=False)

    swapped = frame_of(FRAME[:70], FRAME[70:][COLUMNS[::-1]])
    assert_allclose(model.predict(swapped).compute(), model.predict(FRAME))
    with pytest.raises(ValueError, match=r"should have the columns.*but one has.*'e'"):
        model.predict(frame_of(FRAME[:70], FRAME[70:].rename(columns={"a": "e"}))).compute()

    all_swapped = frame_of(FRAME[:70][COLUMNS[::-1]], FRAME[70:][COLUMNS[::-1]])
    assert_allclose(make("Ridge", comms).fit(all_swapped, y).coef_, model.coef_)
    with pytest.raises(ValueError, match="should have the columns"):
        make("NMF", comms).fit(all_swapped)


WHOLE = FRAME.round().astype(int)
TYPED = {
    "arrow": lambda df: df.assign(a=(df["a"] > 5).astype("bool[pyarrow]")),
    "categories": lambda df: df.astype({"a": "category", "b": pd.CategoricalDtype([4, 2, 3])}),
    "some-sparse": lambda df: df.astype({"a": pd.SparseDtype(int, 5)}),
    "dummies": lambda df: (dd if isinstance(df, dd.DataFrame) else pd).get_dummies(
        df[["b"]].astype(pd.CategoricalDtype([2, 3, 4])), sparse=True
    ),
}


@pytest.mark.parametrize("kind", TYPED)
@pytest.mark.parametrize("name", ["StandardScaler", "Ridge"])
def test_extension_columns(comms, name, kind):
    frame, table = TYPED[kind](WHOLE), TYPED[kind](dd.from_pandas(WHOLE, npartitions=3))
    plain = frame.to_numpy().astype(float)
    expected = answer(make(name, comms).fit(plain, y), plain)
    assert_allclose(answer(make(name, comms).fit(frame, y), frame), expected)
    model = make(name, comms).fit(table, y)
    assert_allclose(answer(model, table).compute(), expected)
    assert_allclose(answer(model.set_params(comms=None), table).compute(), expected)


def test_categories_that_are_not_numbers_are_refused_by_name(comms):
    table = dd.from_pandas(FRAME.assign(e="text"), npartitions=2).astype({"e": "category"})
    with pytest.raises(ValueError, match=r"must hold numbers.*'e'"):
        make("PCA", comms).fit(table)


@pytest.mark.parametrize("wrap", [lambda df: df, lambda df: dd.from_pandas(df, npartitions=3)])
def test_an_error_names_the_column(comms, wrap):
    for name, value, fault in [("PCA", np.nan, "NaN"), ("PCA", np.inf, "inf"), ("NMF", -1, "Neg")]:
        frame = FRAME.copy()
        frame.loc[140, "c"] = value
        with pytest.raises(ValueError, match=f"{fault}.* in column 'c'"):
            make(name, comms).fit(wrap(frame))
    with pytest.raises(ValueError, match="y contains NaN in column 'v'"):
        make("Ridge", comms).fit(X, wrap(pd.DataFrame({"u": y, "v": np.nan})))


def test_probabilities_of_integer_classes_can_be_written_to_parquet(comms, tmp_path):
    model = ml.LogisticRegression(comms=comms).fit(FRAME, y)
    probabilities = model.predict_proba(read_files(tmp_path, "csv")[COLUMNS])
    probabilities.rename(columns=str).to_parquet(tmp_path / "out")
    stored = pd.read_parquet(tmp_path / "out")
    assert list(stored.columns) == ["0", "1", "2"]
    assert_allclose(stored, model.predict_proba(FRAME))
