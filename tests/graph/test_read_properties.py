"""Seeded properties of the parts of the reader that no library supplies."""

import csv
import gzip
import io
import re

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.graph.edge_files import read, read_with_warnings

pytestmark = pytest.mark.slow


def seeded(examples):
    checks = [HealthCheck.function_scoped_fixture, HealthCheck.too_slow]
    chosen = settings(
        max_examples=examples, deadline=None, database=None, suppress_health_check=checks
    )
    return lambda test: seed(0)(chosen(test))


NAMES = st.text('aZé7 ,;|\t"#%`\n', max_size=5).map(lambda middle: f"x{middle}y")
WEIGHTS = st.floats(allow_nan=False, allow_infinity=False)
BLOCK_BYTES = st.sampled_from([40, 1 << 24])
WORDS = st.from_regex("ann|bob|INS|TP53|from|to|node1|node2|#a|%b|```|[0-3]|NA", fullmatch=True)


@seeded(40)
@given(
    edges=st.lists(st.tuples(NAMES, NAMES, WEIGHTS), min_size=1, max_size=8),
    sep=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    filler=st.sampled_from(["", "\r\n", '# a "remark\n']),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    pack=st.sampled_from([bytes, gzip.compress]),
    block_bytes=BLOCK_BYTES,
)
def test_what_the_csv_module_writes_comes_back(
    tmp_path, edges, sep, quoting, filler, encoding, pack, block_bytes
):
    text = io.StringIO()
    for row in ("src", "dst", "w"), *edges:
        csv.writer(text, delimiter=sep, quoting=quoting).writerow(row)
        text.write(filler)
    content = pack(text.getvalue().encode(encoding))
    options = {"weight": "w", "decimal": ".", "block_bytes": block_bytes}
    assert read_with_warnings(tmp_path, content, **options) == (sorted(edges), [])


@seeded(60)
@given(edges=st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=6), sep=st.sampled_from(", "))
def test_every_row_is_an_edge_or_the_user_is_told(tmp_path, edges, sep):
    content = "".join(f"{source}{sep}{target}\n" for source, target in edges)
    explained = read(tmp_path, content, header=False, comment="", id_type=str, sep=sep)
    assert explained == sorted(edges)
    try:
        found, warnings = read_with_warnings(tmp_path, content, id_type=str)
    except ValueError as error:
        found, warnings = None, [str(error)]
    if not warnings and found != explained:  # Only a row that reads as a header may be missing.
        missing = set(edges) - set(found)
        assert all(re.fullmatch(r"[#%]?\D+\d?", end) for edge in missing for end in edge)
        assert len(missing) == 1 or all(end.isdigit() for edge in found for end in edge)
    assert all(re.search(r"edges\.txt.*; pass \w+=", warning) for warning in warnings)


INTEGERS = st.integers(-(2**63) - 1, 2**64) | st.integers(-9, 9)
SPELLINGS = INTEGERS.map(str) | st.sampled_from(["007", "-0", "+1", "0x1F", "1e3", "a"])


@seeded(40)
@given(ids=st.lists(SPELLINGS, min_size=1, max_size=6), block_bytes=BLOCK_BYTES)
def test_ids_are_integers_exactly_if_that_loses_nothing(tmp_path, ids, block_bytes):
    content = "".join(f"{text} {text}\n" for text in ids)
    numbers = [int(text) for text in ids if re.fullmatch("0|-?[1-9][0-9]*", text)]
    low, high = min(numbers, default=0), max(numbers, default=0)
    fit = (low >= -(2**63) and high < 2**63) or (low >= 0 and high < 2**64)
    expected = numbers if fit and len(numbers) == len(ids) else ids
    found = read(tmp_path, content, header=False, block_bytes=block_bytes)
    assert found == sorted((end, end) for end in expected)


@seeded(25)
@given(
    cents=st.lists(st.integers(-(10**10), 10**10), min_size=1, max_size=5),
    marks=st.sampled_from([".,", ",.", ",\xa0", ".'"]),
)
def test_grouped_weights_keep_their_value(tmp_path, cents, marks):
    spelled = [f"{n / 100:,.2f}".translate(str.maketrans(".,", marks)) for n in cents]
    content = "src;dst;w\n" + "".join(f"{at};0;{text}\n" for at, text in enumerate(spelled))
    found = read(tmp_path, content, weight="w", decimal=marks[0])
    assert [weight for _, _, weight in found] == [n / 100 for n in cents]


@seeded(30)
@given(
    lines=st.lists(st.sampled_from(["1,2", "", "# a note", '"a\nb",c', " 3 , 4 ,"]), max_size=9),
    ending=st.sampled_from(["\n", "\r\n", "\r"]),
    block_bytes=st.sampled_from([9, 40, 1 << 24]),
)
def test_an_error_has_its_line_wherever_blocks_are_cut(tmp_path, lines, ending, block_bytes):
    text = "\n".join(["src,dst", *lines, "5,"])
    with pytest.raises(ValueError, match=f"line {len(text.splitlines())}: the target ID is empty"):
        read(tmp_path, text.replace("\n", ending), id_type=str, block_bytes=block_bytes)
