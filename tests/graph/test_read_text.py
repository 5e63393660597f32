"""Edge lists and CSV, as people and programs save them."""

import codecs
import csv
import io
import re

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from tests.graph.edge_files import load, read, rows_of, save

# These tests are about the graphs. test_read_guesses.py says which files give a warning.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

NUMBERS = [(1, 2, 0.5), (2, 3, 1.25), (30, 1, 2.0)]
SAVED_NUMBERS = {
    "spaces": "1 2 0.5\n2 3 1.25\n30 1 2\n",
    "aligned": "   1  2\t 0.5 \n   2  3\t1.25\n  30  1\t   2",
    "tabs and spaces": "1\t2\t0.5\n2 3 1.25\n30\t1\t2\n",
    "tab before weight": "1 2\t0.5\n2 3\t1.25\n30 1\t2\n",
    "bars": "1|2|.5\n2|3|125e-2\n30|1|+2.\n",
    "padded": "1, 2, 0.5\n2, 3, 1.25\n30 , 1 , 2\n",
    "padded with tabs": "1,\t2,\t0.5\n2,\t3,\t1.25\n30,\t1,\t2\n",
    "line ends": "1,2,0.5\r\n2,3,1.25\r30,1,2\r\r\n\x1a",
    "comments": '# a "graph\n% 3, 3\n1 2 0.5 # first\n  # more\n2 3 1.25\n#7 8 9\n30 1 2\n',
    "trailing comment": "1,2,0.5 # first\n2,3,1.25\n30,1,2\n",
    "empty rows": '\n1,2,0.5\n,,\n \n2,3,1.25\n"","",""\n30,1,2\n,,\n',
    "trailing separators": "a,b,weight,\n1,2,0.5,\n2,3,1.25\n30,1,2,,\n",
    "quoted": '"Source","Target","Weight"\n"1","2","0.5"\n"2", "3" ,"1.25"\n"30","1","2"\n',
    "reordered": "WEIGHT;Target ;source\n0.5;2;1\n1.25;3;2\n2;1;30\n",
    "title": "Calls from A to B, 2024\n\nsrc,dst,w\n1,2,0.5\n2,3,1.25\n30,1,2\n",
    "padded title": "Report,,\nMade:,today,\n,,\nx,y,w\n1,2,0.5\n2,3,1.25\n30,1,2\n",
    "title as wide": "My small graph\nsrc dst w\n1 2 0.5\n2 3 1.25\n30 1 2\n",
    "title with commas": "Calls made, by day, in minutes\nx,y,w\n1,2,0.5\n2,3,1.25\n30,1,2\n",
    "title over u v": "My small graph\nu v w\n1 2 0.5\n2 3 1.25\n30 1 2\n",
    "title alone": "Calls\n1 2 0.5\n2 3 1.25\n30 1 2\n",
    "underlined": "a   b   w\n--  --  ----\n1   2   0.5\n2   3   1.25\n30  1   2\n",
    "excel": "sep=;\nfrom;to;weight\n1;2;0,5\n2;3;1,25\n30;1;2\n",
    "decimal commas": "1;2;0,5\n2;3;1,25\n30;1;2,0\n",
    "decimal commas, spaces": "1 2 0,5\n2 3 1,25\n30 1 2,0\n",
    "decimal commas, quoted": '1,2,"0,5"\n2,3,"1,25"\n30,1,2\n',
    "commented header": "# 4\n# weight\tToNodeId\tFromNodeId\n0.5\t2\t1\n1.25\t3\t2\n2\t1\t30\n",
    "joined": "\ufeffsrc,dst,w\n1,2,0.5\n\ufeffsrc,dst,w\n2,3,1.25\n30,1,2\n",
    "joined, other names": "a,b,w\n1,2,0.5\na,b,w\n2,3,1.25\n30,1,2\n",
    "fenced": "```csv\n1,2,0.5\n2,3,1.25\n30,1,2\n```\n",
    "fenced, with a title": "```csv title=calls\n1,2,0.5\n2,3,1.25\n30,1,2\n```\n",
    "float IDs": "1.0,2.00,0.5\n2,3.0,1.25\n3e+01,1,2\n",
    "long preamble": "# note\n" * 12_000 + "1 2 0.5\n2 3 1.25\n30 1 2\n",
}


@pytest.mark.parametrize("form", SAVED_NUMBERS)
def test_integer_ids_however_saved(tmp_path, form):
    frame = load(save(tmp_path, SAVED_NUMBERS[form]), weight=True)
    assert rows_of(frame) == NUMBERS
    assert list(frame.meta.dtypes) == ["int64", "int64", "float64"]


@pytest.mark.parametrize(
    ("content", "edges"),
    [
        ("NA,null\n007,7\n7,NA\n", [("007", "7"), ("7", "NA"), ("NA", "null")]),
        ("1 2\n+1 0x2\n-0 1e3\n", [("+1", "0x2"), ("-0", "1e3"), ("1", "2")]),
        ("1.10 1.1\n1.1 2.5\n", [("1.1", "2.5"), ("1.10", "1.1")]),
        ("Ann Lee,Bo Ray\nBo Ray, Cy Ng \n", [("Ann Lee", "Bo Ray"), ("Bo Ray", "Cy Ng")]),
        ("Lee, Ann\tBo\nBo\tNg, Cy\n", [("Bo", "Ng, Cy"), ("Lee, Ann", "Bo")]),
        ('"Ann Lee" Bo\nBo "a ""b"""\n', [("Ann Lee", "Bo"), ("Bo", 'a "b"')]),
        ('src,dst\n"a,\n#b",5" disk\n"X"_(y),c\n', [('"X"_(y)', "c"), ("a,\n#b", '5" disk')]),
        ("src,dst\nC#,Flat # 5\n5%,#tag\n", [("5%", "#tag"), ("C#", "Flat # 5")]),
        ("user,friend_name\nann,bob\ncy,dee\n", [("ann", "bob"), ("cy", "dee")]),
        ("x,y,w\nann,bob,1\ncy,dee,2\n", [("ann", "bob"), ("cy", "dee")]),
        ("node1,node2\nnode3,node4\n", [("node1", "node2"), ("node3", "node4")]),
        ("node1,node2\nann,bob\n", [("ann", "bob")]),
        ("Calls 2024-01\nV1\tV2\nann\tbob\n", [("ann", "bob")]),
        ("Calls in 2024\n\nx y w\nann bob 1\n", [("ann", "bob")]),
        ("Lee, Ann;Bo;0,5\nBo;Ng, Cy;1,5\n", [("Bo", "Ng, Cy"), ("Lee, Ann", "Bo")]),
        ("x,y\na@b,c@d\na@b,e@f\nc@d,e@f\n", [("a@b", "c@d"), ("a@b", "e@f"), ("c@d", "e@f")]),
        ("TP53,MDM2\nIL6,STAT3\n", [("IL6", "STAT3"), ("TP53", "MDM2")]),
        ("a b\nc d\n", [("a", "b"), ("c", "d")]),
        ("ann,bob,NA\ncy,ann,1\n", [("ann", "bob"), ("cy", "ann")]),
        ("go from\nfrom to\nto go\n", [("from", "to"), ("go", "from"), ("to", "go")]),
        ("PAR1 F2\nF2 PAR1", [("F2", "PAR1"), ("PAR1", "F2")]),
        ("-1 9007199254740993\n", [(-1, 2**53 + 1)]),
        (f"{-(2**63)} {2**63 - 1}\n", [(-(2**63), 2**63 - 1)]),
        (f"0 {2**64 - 1}\n", [(0, 2**64 - 1)]),
        (f"0 {2**64}\n", [("0", str(2**64))]),
        (f"-1 1\n{2**63} 1\n", [("-1", "1"), (str(2**63), "1")]),
        ("id,valid_from,valid_to,src_ip,dst_ip\n0,1,2,3,4\n", [(3, 4)]),
        ("from,to,source,target\n2020,2021,3,4\n", [(3, 4)]),
        ("1,2,a;b\n2,3,c;d\n", [(1, 2), (2, 3)]),
        ("1 2 0.5\n2 3 n/a\n", [(1, 2), (2, 3)]),
        ("Source,Target\n", []),
        ('src,dst\na,"b""\nc"\n', [("a", 'b"\nc')]),
        ('1,2,{}\n2,3,"{""a"": 1}"\n', [(1, 2), (2, 3)]),
        ("src,dst,w\n,,-\n1,2,3\n", [(1, 2)]),
    ],
)
def test_ids_come_back_as_given(tmp_path, content, edges):
    assert read(tmp_path, content) == edges


@pytest.mark.parametrize(
    ("encoding", "mark"),
    [
        ("utf-8", b""),
        ("utf-8", codecs.BOM_UTF8),
        ("utf-16-le", codecs.BOM_UTF16_LE),
        ("utf-16-be", codecs.BOM_UTF16_BE),
        ("utf-16-le", b""),
        ("utf-16-be", b""),
        ("utf-32-le", codecs.BOM_UTF32_LE),
        ("cp1252", b""),
    ],
)
def test_encodings(tmp_path, encoding, mark):
    text = "Café list\r\nfrom\tto\r\nZoë\tJoão Gonçalves\r\n5 €\tO\u2019Neil\r\n"
    edges = [("5 €", "O\u2019Neil"), ("Zoë", "João Gonçalves")]
    assert read(tmp_path, mark + text.encode(encoding), block_bytes=50) == edges


@pytest.mark.parametrize(
    ("encoding", "name"),
    [("cp1251", "Жизнь"), ("cp932", "ソウル"), ("gbk", "北京"), ("cp1250", "Wrocław")],
)
def test_other_code_pages_must_be_named(tmp_path, encoding, name):
    content = f"src,dst\na,b\nb,{name}\n".encode(encoding)
    with pytest.warns(UserWarning, match=r"line 3: .* read as Windows-1252, .* encoding="):
        read(tmp_path, content)
    assert read(tmp_path, content, encoding=encoding) == [("a", "b"), ("b", name)]


def test_joined_files_in_two_encodings(tmp_path):
    content = "src,dst\nJosé,北京\n".encode() + "Zoë,Åse\n".encode("cp1252")
    assert read(tmp_path, content) == [("José", "北京"), ("Zoë", "Åse")]


def test_what_libraries_write(tmp_path):
    path = tmp_path / "edges"
    table = pd.DataFrame(NUMBERS, columns=["caller", "callee", "minutes"])
    table.to_csv(path)
    assert rows_of(load(path, weight="Minutes")) == NUMBERS
    pd.DataFrame(NUMBERS).to_csv(path)
    assert rows_of(load(path, weight=3)) == NUMBERS
    np.savetxt(path, NUMBERS, header="src dst minutes")
    assert rows_of(load(path, weight="minutes")) == NUMBERS
    graph = nx.DiGraph()
    graph.add_weighted_edges_from(NUMBERS, colour="dark, red")
    for delimiter in " ,\t":
        nx.write_edgelist(graph, path, delimiter=delimiter)
        assert rows_of(load(path, weight="weight")) == NUMBERS
    assert rows_of(load(path)) == [edge[:2] for edge in NUMBERS]
    with pytest.raises(ValueError, match=r"line 1: .* no attribute 'cost'"):
        load(path, weight="cost")


@pytest.mark.parametrize("seed", range(6))
def test_agrees_with_the_csv_module_wherever_blocks_are_cut(tmp_path, seed):
    random = np.random.default_rng(seed)
    pieces = ["a", "é", "7", ",", ";", " ", "\t", '"', "#", "NA"] + ["\n"] * (seed % 2)

    def name():
        return "x" + "".join(random.choice(pieces, random.integers(4))) + "y"

    edges = [(name(), name(), float(random.normal())) for _ in range(40)]
    text = io.StringIO()
    quoting = csv.QUOTE_ALL if seed > 3 else csv.QUOTE_MINIMAL
    writer = csv.writer(text, delimiter=",;\t"[seed % 3], quoting=quoting)
    writer.writerow(["src", "dst", "w"])
    for edge in edges:
        writer.writerow(edge)
        text.write(random.choice(["", "", "", "", "\r\n", '# a "remark\n']))
    for block_bytes in 48, 10_000:
        assert read(tmp_path, text.getvalue(), weight="w", block_bytes=block_bytes) == sorted(edges)


@pytest.mark.parametrize(
    ("content", "directed"),
    [
        ("1 2\n", True),
        ("# Directed graph (each unordered pair of nodes is saved once)\n1 2\n", True),
        ("# Undirected graph: roads.txt\n1 2\n", False),
        ("% sym unweighted\n1 2\n", False),
        ("```\n% sym unweighted\n1 2\n```\n", False),
        ("Source,Target,Type\n1,2,Undirected\n", False),
        ("Source,Target,Type\n1,2,road\n", True),
    ],
)
def test_direction(tmp_path, content, directed):
    path = save(tmp_path, content)
    assert load(path).directed is directed
    assert load(path, directed=not directed).directed is not directed


def test_choosing_columns(tmp_path):
    content = "src,dst,A,a\n1,2,3,4\n"
    assert read(tmp_path, content, source="a", target="A", weight=0) == [(4, 3, 1.0)]
    assert read(tmp_path, content, source="DST") == [(2, 1)]
    assert read(tmp_path, content, target=np.int64(3)) == [(1, 4)]
    assert read(tmp_path, "5 1 2\n", weight=0) == [(1, 2, 5.0)]


AMBIGUOUS = [
    ("boss,clerk\nann,bob\n", 1, {"header": True}, [("ann", "bob")]),
    ("ann,bob\ncy,dee\n", 1, {"header": False}, [("ann", "bob"), ("cy", "dee")]),
    ("Graph 1\n1 2\n1 3\n1 4\n", 1, {"header": True}, [(1, 2), (1, 3), (1, 4)]),
    ("As 2024-01\na b\na c\na d\n", 1, {"header": True}, [("a", "b"), ("a", "c"), ("a", "d")]),
    ("1st,2nd,2020\n1,2,0\n1,3,0\n1,4,0\n", 1, {"header": True}, [(1, 2), (1, 3), (1, 4)]),
    ("a b\nc d\n1 2\n1 3\n", 2, {"id_type": str}, [("1", "2"), ("1", "3"), ("c", "d")]),
    ("1 2\n(1 rows)\n", 2, {"id_type": str}, [("(1", "rows)"), ("1", "2")]),
    ("a;b,c\na;c,d\n", 1, {"sep": ";"}, [("a", "b,c"), ("a", "c,d")]),
    ("src,dst\n#a,#b\nc,#a\n", 2, {"comment": ""}, [("#a", "#b"), ("c", "#a")]),
    ("src,dst\n#a,b\n", 2, {"comment": "#"}, []),
    ("1;2\n1.200;2\n", 2, {"id_type": str}, [("1", "2"), ("1.200", "2")]),
    ("1,2\n1.23457E+11,2\n", 2, {"id_type": str}, [("1", "2"), ("1.23457E+11", "2")]),
    ("1,2\nTotal,2\n", 2, {"id_type": str}, [("1", "2"), ("Total", "2")]),
    ("src,dst\n(id),(id)\n1,2\n", 2, {"id_type": str}, [("(id)", "(id)"), ("1", "2")]),
    ("id,boss,clerk\n0,1,2\n", 1, {"source": "boss", "target": 2}, [(1, 2)]),
    ("3 3 2\n1 2 1\n2 3 1\n", 1, {"header": True}, [(1, 2), (2, 3)]),
    (
        '"a" "b"\n"1" 5 6\n"2" 6 7\n',
        1,
        {"header": False, "source": 1, "target": 2},
        [(5, 6), (6, 7)],
    ),
]


@pytest.mark.parametrize(("content", "line", "answer", "edges"), AMBIGUOUS)
def test_ambiguity_names_the_argument_that_settles_it(tmp_path, content, line, answer, edges):
    with pytest.raises(ValueError, match=rf"edges\.txt, line {line}: .*{next(iter(answer))}="):
        read(tmp_path, content)
    assert read(tmp_path, content, **answer) == edges


@pytest.mark.parametrize(
    ("weights", "decimal", "values"),
    [
        (["5", "1,234"], ",", [5, 1.234]),
        (["5", "1,234"], ".", [5, 1234]),
        (["5", "1.234"], ",", [5, 1234]),
        (["0.5", "1,234"], ".", [0.5, 1234]),
        (["0,5", "1.234,5"], ",", [0.5, 1234.5]),
        (["0,5", "1\xa0234,5"], ",", [0.5, 1234.5]),
    ],
)
def test_thousands_separators_need_the_decimal_mark(tmp_path, weights, decimal, values):
    content = "".join(f"{i};9;{weight}\n" for i, weight in enumerate(weights))
    with pytest.raises(ValueError, match=r"line 2: .*decimal="):
        read(tmp_path, content, weight=2)
    assert [edge[2] for edge in read(tmp_path, content, weight=2, decimal=decimal)] == values


def test_a_decimal_comma_in_one_block_settles_the_others(tmp_path):
    content = "1;2;1,234\n" * 9 + "3;4;0,5\n"
    assert read(tmp_path, content, weight=2, block_bytes=32) == [(1, 2, 1.234)] * 9 + [(3, 4, 0.5)]


def test_integer_ids_on_request(tmp_path):
    assert read(tmp_path, "007 +7\n-00 -01\n", id_type=int) == [(0, -1), (7, 7)]


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "txt: the file is empty"),
        ("# nothing\n", {}, "txt: the file has no rows"),
        ("1\n2\n", {}, "line 1: the row '1' has no source and target"),
        ("1\n2 3\n3 4\n", {}, "line 1: '1' has 1 field, where the other rows have 2"),
        ("ann\nbob,cy\ncy,dee\ndee,bob\n", {}, "line 1: 'ann' has 1 field"),
        ("Calls in 2024\nx y w\nann bob 1\n", {}, "line 1: the row 'Calls | in | 2024' could be"),
        ("My own calls\nx y w\nal bo 1\nbo cy 1\n", {}, "line 2: the row 'x | y | w' looks like a"),
        ("1;2\n2,3\n3,4\n", {}, "line 1: '1;2' has 1 field"),
        ("1 2\n2 3\n\n3 4 5\n", {}, "line 4: '3 4 5' has 3 fields"),
        ("src,dst,w\n1,2,0,5\n2,3,1\n", {}, "line 2: '1,2,0,5' has 4 fields"),
        ("src,dst,w\n1,2,0,5\n2,3,1,5\n", {"header": True}, "has 3 names for 4 columns"),
        ('src,dst\n"a,b",c\n\n# "\nc,""\n', {}, "line 5: the target ID is empty"),
        ("src,dst\n1,2\n,3\n", {}, "line 3: the source ID is empty"),
        ("\t2\n1\t3\n1\t4\n", {}, "line 1: the source ID is empty"),
        (",2,0.5\n1,3,0.5\n2,4,0.5\n", {}, "line 1: the source ID is empty"),
        ('"1"" 2\n3 4\n4 5\n', {}, "line 1: a quote is"),
        ("1 2\n3 4\n", {"encoding": "utf-16"}, "line 1: "),
        ("src\tdst\tw\n1\t2\t1\n3\t\t1\n", {}, "line 3: the target ID is empty"),
        ('src,dst\n"a,b\nc,d\n', {}, "line 2: a quote is never closed"),
        ('src,dst\n"a,b\n"c,d\n', {}, "line 2: a quote is misplaced"),
        ("1 2\n2 3\0\n", {}, "line 2: a NUL byte"),
        ("1 2 1\n2 3 NaN\n", {"weight": 2}, "line 2: the weight 'NaN' is NaN"),
        ("1 2 1\n2 3 1e999\n", {"weight": 2}, "line 2: the weight '1e999' is infinite"),
        ("1,2,1\n2,3,\n", {"weight": 2}, "line 2: the weight is empty"),
        ("1,2,1\n2,3,#REF!\n", {"weight": 2}, "line 2: the weight '#REF!' is not a number"),
        ("1;2;0.5\n", {"weight": 2, "decimal": ","}, "line 1: the weight '0.5' is not a number"),
        ("1 2\n2 x\n", {"id_type": int}, "line 2: the ID 'x' is not a 64-bit integer"),
        ("a,b\n1,2\n", {"weight": "w"}, "no column for weight='w': the columns are 'a', 'b'"),
        ("1,2\n", {"target": 2}, "no column for target=2: the file has no header"),
        ("src,dst,w,w\n1,2,3,4\n", {"weight": "w"}, "weight='w' names columns [2, 3]"),
        ("1,2\n", {"source": 0, "target": 0}, "one column has two roles"),
        ("target,weight\n1,2\n", {}, "not clear which columns are the ends"),
        ("Source,Target,Type\n1,2,Directed\n2,3,Undirected\n", {}, "line 3: this says undirected"),
        ("% bip unweighted\n1 1\n", {}, "line 1: '% bip unweighted' declares two sets"),
        ("0 1 1 0\n1 0 0 1\n1 0 0 0\n0 1 0 0\n", {}, "line 1: this looks like an adjacency matrix"),
        ('*Vertices 2\n1 "a"\n', {}, "line 1: this is Pajek"),
        ('{"src": 1, "dst": 2}\n', {}, "line 1: this is JSON"),
        ("c roads\np sp 2 1\na 1 2 5\n", {}, "line 2: this is DIMACS"),
        ('<?xml version="1.0"?>\n', {}, "line 1: this is XML"),
        ("1 2\n3 4".encode("utf-16")[:-1], {}, "line 2: a NUL, or bytes that are not utf-16"),
    ],
)
def test_broken_files(tmp_path, content, options, message):
    with pytest.raises(ValueError, match=re.escape(message)) as caught:
        load(save(tmp_path, content), **options)
    assert str(caught.value).startswith(str(tmp_path / "edges.txt"))


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"source": 1.5}, TypeError),
        ({"target": True}, TypeError),
        ({"weight": -1}, ValueError),
        ({"directed": "no"}, ValueError),
        ({"header": 0}, ValueError),
        ({"sep": ",,"}, ValueError),
        ({"comment": "a"}, ValueError),
        ({"decimal": ";"}, ValueError),
        ({"encoding": "rot13"}, ValueError),
        ({"id_type": float}, ValueError),
        ({"skiprows": -1}, ValueError),
        ({"skiprows": True}, ValueError),
        ({"skiprows": [0]}, ValueError),
        ({"format": "xlsx"}, ValueError),
    ],
)
def test_wrong_arguments(tmp_path, options, error):
    with pytest.raises(error, match=f"^{next(iter(options))}"):
        read(tmp_path, "1 2\n", **options)
