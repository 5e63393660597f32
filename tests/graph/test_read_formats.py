"""Matrix Market and Parquet."""

import gzip
import io
import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import scipy.io
import scipy.sparse

from tests.graph.edge_files import load, read, rows_of, save


def market(kind, body):
    return f"%%MatrixMarket matrix coordinate {kind}\n% a remark\n{body}"


def parquet(columns, **options):
    content = io.BytesIO()
    pq.write_table(pa.table(columns), content, **{"row_group_size": 2} | options)
    return content.getvalue()


@pytest.mark.parametrize(
    ("symmetry", "sign"), [("general", 0), ("symmetric", 1), ("skew-symmetric", -1)]
)
def test_a_directed_matrix_has_the_entries_that_scipy_wrote(tmp_path, symmetry, sign):
    matrix = scipy.sparse.random_array((12, 12), density=0.3, random_state=0)
    matrix = (matrix + sign * matrix.T).tocoo()
    matrix.eliminate_zeros()
    content = io.BytesIO()
    scipy.io.mmwrite(content, matrix, symmetry=symmetry, precision=17)
    path = save(tmp_path, gzip.compress(content.getvalue()))
    frame = load(path, directed=True)
    assert rows_of(frame) == sorted(zip(matrix.row + 1, matrix.col + 1, matrix.data, strict=True))
    assert frame.vertices == range(1, 13)
    assert load(path).directed is (symmetry != "symmetric")


@pytest.mark.parametrize(
    ("content", "options", "edges"),
    [
        (market("pattern symmetric", "5 5 2\n2 1\n3 3\n"), {}, [(2, 1), (3, 3)]),
        (market("Real General", "\n 5  5  1\n\n 02  1  1.5D+00\n"), {}, [(2, 1, 1.5)]),
        (market("integer general", "5 5 1\n2 1 0\n")[1:], {}, [(2, 1, 0.0)]),
        (market("real general", "5 5 1\n2 1 3\n"), {"source": 1, "weight": False}, [(1, 2)]),
        (market("complex hermitian", "5 5 1\n2 1 3 4\n"), {"weight": False}, [(2, 1)]),
        (market("real general", "5 5 0"), {}, []),
    ],
)
def test_matrix_market(tmp_path, content, options, edges):
    frame = load(save(tmp_path, content), **options)
    assert (rows_of(frame), frame.vertices) == (edges, range(1, 6))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (market("real general", ""), "line 1: no size line"),
        (market("real upper", "2 2 0\n"), "line 1: the banner has"),
        ("%%MatrixMarket matrix array real general\n1 1\n5\n", "line 1: this is a dense matrix"),
        (market("complex general", "2 2 1\n1 2 3 4\n"), "line 1: complex values are no weights"),
        (market("real general", "2 -2 0\n"), "line 3: the size line is '2 -2 0'"),
        (market("real general", "2 3 0\n"), "line 3: the matrix is 2 x 3"),
        (market("pattern general", "2 2 2\n1 2\n"), "line 3: the size line declares 2 entries"),
        (market("pattern general", "2 2 1\n1 2\n2 1\n"), "but the file has 2"),
        (market("pattern general", "2 2 2\n1 2\n0 1\n"), "line 5: the index 0 is not an integer"),
        (market("pattern general", "2 2 1\n1 3\n"), "line 4: the index 3 is not"),
        (market("pattern general", "2 2 1\n1 x\n"), "line 4: the index 'x' is not"),
        (market("real general", "2 2 1\n1 2\n"), "line 4: '1 2' has 2 fields"),
        (market("real general", f"{10**9} {10**9} 0\n"), "limit of 50,000,000 isolated vertices"),
        (market("real general", f"2 2 {'9' * 5000}\n"), "over the limit of 1,099,511,627,776"),
    ],
    ids=lambda text: text[-30:],
)
def test_broken_matrix_market(tmp_path, content, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, content)


def test_unsigned_integers_as_scipy_writes_them(tmp_path):
    content = io.BytesIO()
    scipy.io.mmwrite(content, scipy.sparse.coo_array(np.array([[0, 7], [0, 0]], np.uint64)))
    assert b"unsigned-integer" in content.getvalue()
    assert read(tmp_path, content.getvalue()) == [(1, 2, 7.0)]


def test_a_given_format_is_followed(tmp_path):
    frame = load(save(tmp_path, "% no banner\n4 4 1\n2 1 0.5\n"), format="mtx")
    assert (rows_of(frame), frame.vertices) == ([(2, 1, 0.5)], range(1, 5))
    content = market("real general", "4 4 1\n2 1 0.5\n")
    assert read(tmp_path, content, format="edgelist") == [(2, 1), (4, 4)]
    assert read(tmp_path, f"A title\n{content}", skiprows=1) == [(2, 1, 0.5)]
    with pytest.raises(ValueError, match="the Parquet data is damaged"):
        read(tmp_path, content, format="parquet")


def test_a_pattern_has_no_weights(tmp_path):
    with pytest.raises(ValueError, match="no column for weight=2: the matrix has a pattern"):
        read(tmp_path, market("pattern general", "2 2 1\n1 2\n"), weight=2)


def test_files_of_different_kinds(tmp_path):
    save(tmp_path, market("pattern symmetric", "2 2 1\n2 1\n"), "a")
    for content, cause in [
        (market("pattern general", "2 2 1\n1 2\n"), "says undirected, but"),
        (market("real symmetric", "2 2 1\n2 1 5\n"), "only one of .* has weights"),
        ("1 2\n", "only one of .* is in Matrix Market form"),
    ]:
        save(tmp_path, content, "b")
        with pytest.raises(ValueError, match=cause):
            load(tmp_path)


@pytest.mark.parametrize(
    ("ids", "dtype"),
    [
        (pa.array([1, -1, 3], pa.int8()), "int64"),
        (pa.array([1, 2**64 - 1, 3], pa.uint64()), "uint64"),
        (pa.array([1.0, 2.0, 3.0]), "int64"),
        (pa.array(["1", "2", "3"]), "string"),
        (pa.array(["NA", " é", "007"]).dictionary_encode(), "string"),
    ],
)
def test_parquet_ids(tmp_path, ids, dtype):
    content = parquet({"Cost": [2**60 + 1, 5, 6], "To": ids[::-1], "From": ids})
    frame = load(save(tmp_path, content), weight="cost")
    values = ids.to_pylist()
    assert rows_of(frame) == sorted(zip(values, values[::-1], [2.0**60, 5, 6], strict=True))
    assert list(frame.meta.dtypes) == [dtype, dtype, "float64"]
    assert frame.edges.npartitions == 2


def test_parquet_strings_as_integers(tmp_path):
    content = parquet({"src": ["007", "-1"], "dst": ["0", "12"]})
    assert read(tmp_path, content, id_type=int) == [(-1, 12), (7, 0)]


def test_parquet_parts_and_text_have_one_type(tmp_path):
    pd.DataFrame({"a": [1], "b": [2]}, index=[9]).to_parquet(tmp_path / "0")
    save(tmp_path, parquet({"a": pa.array([], pa.int64()), "b": pa.array([], pa.int64())}), "1")
    assert rows_of(load(tmp_path)) == [(1, 2)]
    save(tmp_path, "2 x\n", "2")
    assert rows_of(load(tmp_path)) == [("1", "2"), ("2", "x")]


@pytest.mark.parametrize(
    ("column", "values", "message"),
    [
        ("dst", [1, 2, None], "row 3: the target ID is null"),
        ("dst", [1, 2, np.nan], "row 3: the target ID is null"),
        ("dst", ["a", "b", ""], "row 3: the target ID is empty"),
        ("src", [1, 2, 2.5], "row 3: the source ID 2.5 is a float"),
        ("src", [1, 2, 2.0**53], "row 3: the source ID 9007199254740992.0 is a float"),
        ("src", [[1], [2], [3]], "the source column 'src' holds list"),
        ("w", [1, 2, None], "row 3: the weight is null"),
        ("w", [1, 2, np.nan], "row 3: the weight 'nan' is NaN"),
    ],
)
def test_broken_parquet_values(tmp_path, column, values, message):
    columns = {"src": [1, 2, 3], "dst": [1, 2, 3], "w": [1, 2, 3], column: values}
    with pytest.raises(ValueError, match=re.escape(message)):
        read(tmp_path, parquet(columns), weight="w")


def test_broken_parquet_files(tmp_path):
    content = parquet({"src": [1], "dst": [2]})
    with pytest.raises(ValueError, match="txt: the Parquet data is damaged or cut off"):
        read(tmp_path, content[:-20])
    with pytest.raises(ValueError, match="no column for weight='w': the columns are 'src', 'dst'"):
        read(tmp_path, content, weight="w")


@pytest.mark.parametrize("convert", [int, str])
def test_changed_parquet_of_the_same_size(tmp_path, convert):
    ids = [convert(i) for i in range(10_000, 20_000)]
    plain = {"compression": None, "use_dictionary": False, "row_group_size": None}
    path = save(tmp_path, before := parquet({"src": ids, "dst": ids}, **plain))
    frame = load(path)
    save(tmp_path, after := parquet({"src": ids, "dst": ids[::-1]}, **plain))
    assert len(before) == len(after)
    with pytest.raises(ValueError, match="the file has changed"):
        rows_of(frame)
