"""No row is dropped, added or reinterpreted on a silent guess, and all advice works."""

import ast
import re

import pytest

from tests.graph.edge_files import load, read, read_with_warnings, rows_of, save
from tests.graph.test_read_text import SAVED_NUMBERS

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error")]


def edges(text):
    """``"a b / 1 2"`` is a list of two edges."""
    pairs = [pair.replace("_", "\0").split() for pair in text.split("/") if pair]
    kind = int if all(end.isdigit() for pair in pairs for end in pair[:2]) else str
    return sorted(
        (*(kind(end.replace("\0", " ")) for end in pair[:2]), *map(float, pair[2:]))
        for pair in pairs
    )


def advice_of(message):
    """The arguments that a message spells out, as in ``"header=True"``."""
    return re.findall(r"(?:; pass|, or) (\w+=(?:'[^']*'|\w+))", message)


def as_arguments(advice):
    name, value = advice.split("=", 1)
    return {name: str if value == "str" else ast.literal_eval(value)}


GENES = "TP53 MDM2 / BRCA1 BARD1 / CDK4 CCND1"
RING = "4 4\n2 4\n1 3\n2 4\n1 3\n"
# The content, the line, the graph, and the graph that each piece of advice leads to.
GUESSES = {
    "codes without digits": (
        "INS,INSR\nTP53,MDM2\nBRCA1,BARD1\nCDK4,CCND1\n",
        (1, GENES),
        {"header=True": GENES, "header=False": f"INS INSR / {GENES}"},
    ),
    "words for vertices": (
        "Kansas City,Mexico City\nRome,Paris\nParis,Lyon\n",
        (1, "Rome Paris / Paris Lyon"),
        {
            "header=True": "Rome Paris / Paris Lyon",
            "header=False": "Kansas_City Mexico_City / Rome Paris / Paris Lyon",
        },
    ),
    "usual names that are IDs": (
        "from to\nto go\ngo from\n",
        (1, "to go / go from"),
        {"header=True": "to go / go from", "header=False": "from to / to go / go from"},
    ),
    "names as long as the IDs": (
        "dep,arr\nJFK,LAX\n",
        (1, "dep arr / JFK LAX"),
        {"header=True": "JFK LAX", "header=False": "dep arr / JFK LAX"},
    ),
    "numbered columns": (
        "0,1\nann,bob\n",
        (1, "0 1 / ann bob"),
        {"header=True": "ann bob", "header=False": "0 1 / ann bob"},
    ),
    "a title like an edge": (
        "x,y\nsource,target\na,b\n",
        (1, "a b"),
        {"skiprows=1": "a b", "header=False": "x y / source target / a b"},
    ),
    "a repeated header": (
        "boss,clerk,w\nal,bo,1\nboss,clerk,w\nbo,cy,2\n",
        (3, "al bo / boss clerk / bo cy"),
        {"header=True": "al bo / boss clerk / bo cy"},
    ),
    "counts": (
        "50 3\n0 1\n1 2\n2 49\n",
        (1, "50 3 / 0 1 / 1 2 / 2 49"),
        {"skiprows=1": "0 1 / 1 2 / 2 49", "format='edgelist'": "50 3 / 0 1 / 1 2 / 2 49"},
    ),
    "counts, edges first": (
        "# a graph\n2,9\n0,1\n1,8\n",
        (2, "2 9 / 0 1 / 1 8"),
        {"skiprows=2": "0 1 / 1 8", "format='edgelist'": "2 9 / 0 1 / 1 8"},
    ),
    "counts above names": (
        "3 2\na b\nb c\n",
        (1, "3 2 / a b / b c"),
        {"skiprows=1": "a b / b c", "format='edgelist'": "3 2 / a b / b c"},
    ),
    "a rectangular matrix's size": (
        "5 9 2\n1 9 7\n5 3 7\n",
        (1, "5 9 / 1 9 / 5 3"),
        {"skiprows=1": "1 9 / 5 3", "format='edgelist'": "5 9 / 1 9 / 5 3"},
    ),
    "SIF": (
        "a pp b\nb pp c\nc pd a\n",
        (1, "a pp / b pp / c pd"),
        {"target=2": "a b / b c / c a", "target=1": "a pp / b pp / c pd"},
    ),
    "triples of numbers and words": (
        "1\tlikes\t7\n2\tlikes\t8\n",
        (1, "1 likes / 2 likes"),
        {"target=2": "1 7 / 2 8", "target=1": "1 likes / 2 likes"},
    ),
    "a numbered relation": (
        "head,relation,tail\n1,0,2\n",
        (2, "1 0"),
        {"target=2": "1 2", "target=1": "1 0"},
    ),
    "a hashtag": (
        "from,to\nann,bob\n#rust,bob\nbob,cy\n",
        (3, "ann bob / bob cy"),
        {"comment=''": "ann bob / #rust bob / bob cy", "comment='#%'": "ann bob / bob cy"},
    ),
    "a marked first row": (
        "%age bob\nann bob\nbob cy\n",
        (1, "ann bob / bob cy"),
        {"comment=''": "%age bob / ann bob / bob cy", "comment='#%'": "ann bob / bob cy"},
    ),
    "a spreadsheet's error": (
        "1,2\n#REF!,2\n",
        (2, "1 2"),
        {"comment=''": "1 2 / #REF! 2", "comment='#%'": "1 2"},
    ),
    "a fence of two words": (
        "``` text\n1 2\n",
        (1, "1 2"),
        {"skiprows=1": "1 2", "comment=''": "``` text / 1 2"},
    ),
    "two separators": (
        "a, b;c\na, b;d\n",
        (1, "a,_b c / a,_b d"),
        {"sep=';'": "a,_b c / a,_b d", "sep=','": "a b;c / a b;d"},
    ),
}


@pytest.mark.parametrize("kind", GUESSES)
@pytest.mark.parametrize("block_bytes", [8, 1000])
def test_a_guess_gives_one_warning_whose_advice_works(tmp_path, kind, block_bytes):
    content, (line, guessed), outcomes = GUESSES[kind]
    found, (warning,) = read_with_warnings(tmp_path, content, block_bytes=block_bytes)
    assert found == edges(guessed)
    assert warning.startswith(f"{tmp_path / 'edges.txt'}, line {line}: ")
    assert advice_of(warning) == list(outcomes)
    for advice, expected in outcomes.items():
        assert read(tmp_path, content, **as_arguments(advice)) == edges(expected)


def mtx(kind, entry):
    return f"%%MatrixMarket matrix coordinate {kind}\n2 2 1\n{entry}\n"


REFUSALS = [
    ("boss,clerk\nann,bob\nann,cy\n", {}, 3),
    ("Graph 1\n1 2\n1 3\n1 4\n", {}, 3),
    ("My calls, by day, in May\nann,bob\nbob,ann\n", {}, 1),
    ("50\n0 1\n1 2\n", {}, 1),
    ("50 2\n0 1 0.5\n1 2 0.5\n", {"weight": 2}, 1),
    ("a;b,c\na;b,d\n", {}, 2),
    ("src,dst\n(id),(id)\n1,2\n", {}, 2),
    ("src,dst\n#a,#b\nc,#a\n", {}, 2),
    ("#a,b\n#c,b\n#b,#a\n", {}, 1),
    ("src,dst\n1,2,3\n2,3,4\n", {}, 1),
    ("1,2\nTotal,2\n", {}, 1),
    ("1;2;1,234\n", {"weight": 2}, 2),
    ("1;2;0,5\n2;3;1.234\n", {"weight": 2}, 1),
    ("1;2;1.234,5\n", {"weight": 2}, 1),
    ("3 3 2\n1 2 1\n2 3 1\n", {}, 3),
    ("0 1 1 0\n1 0 0 1\n1 0 0 0\n0 1 0 0\n", {}, 1),
    ("*network a\na b\n", {}, 1),
    ("Source,Target,Type\n1,2,Directed\n2,3,Undirected\n", {}, 2),
    (mtx("complex general", "1 2 3 4"), {}, 1),
    (mtx("real skew-symmetric", "2 1 3"), {"directed": False}, 1),
]


@pytest.mark.parametrize(("content", "options", "pieces"), REFUSALS)
def test_the_advice_of_an_error_works(tmp_path, content, options, pieces):
    with pytest.raises(ValueError, match="; pass ") as caught:
        read(tmp_path, content, **options)
    assert len(advice_of(str(caught.value))) == pieces
    for advice in advice_of(str(caught.value)):
        read(tmp_path, content, **options | as_arguments(advice))


@pytest.mark.parametrize(
    ("contents", "advice", "arguments"),
    [
        (["a:b\nb:c\nc:a\n"], "sep= if", {"sep": ":"}),
        (["id,boss,clerk\n0,1,2\n"], "source= and target=", {"source": 1, "target": 2}),
        (["dst,src\n1,2\n", "3,4\n"], "target= by number", {"source": 1, "target": 0}),
        (
            ["src,dst\nソa,b\n".encode("cp932") + b"\x81\x40x,b"],
            "encoding= if",
            {"encoding": "cp932"},
        ),
        (
            [mtx("real general", "1 2 3"), mtx("pattern general", "1 2")],
            "weight=False",
            {"weight": False},
        ),
    ],
)
def test_advice_that_leaves_the_value_to_the_user(tmp_path, contents, advice, arguments):
    for number, content in enumerate(contents):
        save(tmp_path, content, str(number))
    with pytest.raises(ValueError, match=advice):
        load(tmp_path)
    assert rows_of(load(tmp_path, **arguments))


@pytest.mark.parametrize(
    ("names", "encoding"), [("Dvořák,Čapek", "cp1250"), ("Ayşe,Doğan", "cp1254"), ("é,ü", "cp1252")]
)
def test_a_code_page_is_always_a_guess(tmp_path, names, encoding):
    content = f"src,dst\na,b\n{names}\n".encode(encoding)
    _, (warning,) = read_with_warnings(tmp_path, content)
    assert re.search("line 3: .* read as Windows-1252, .* encoding=", warning)
    assert tuple(names.split(",")) in read(tmp_path, content, encoding=encoding)


def test_metis_is_named(tmp_path):
    _, (warning,) = read_with_warnings(tmp_path, RING)
    assert re.search("line 1: .* METIS", warning)
    star = "% a star\n4 3\n2 3 4\n1\n1\n1\n"
    complete = "4 6\n2 3 4\n1 3 4\n1 2 4\n1 2 3\n"
    with_weights = "3 2 1\n2 5\n1 5 3 7\n2 7\n"
    with_isolated = "4 2\n2\n1 3\n2\n\n"
    long_path = "900 899\n2\n" + "".join(f"{i - 1} {i + 1}\n" for i in range(2, 900)) + "899\n"
    for content in star, complete, with_weights, with_isolated, long_path, "2 1\n2\n1\n":
        with pytest.raises(ValueError, match="this looks like METIS"):
            read(tmp_path, content)


def test_counts_are_compared_with_the_whole_file(tmp_path):
    rows = "".join(f"{i} {i + 1}\n" for i in range(500))
    assert len(read_with_warnings(tmp_path, f"501 500\n{rows}", block_bytes=999)[1]) == 1
    assert len(read(tmp_path, f"501 499\n{rows}", block_bytes=999)) == 501


def test_neo4j_s_id_spaces_keep_vertices_apart(tmp_path):
    content = ":START_ID(Person),role,:END_ID(Film)\n1,lead,1\n2,extra,1\n"
    assert read(tmp_path, content) == edges("Person:1 Film:1 / Person:2 Film:1")
    friends = ":TYPE,b:END_ID(Person),a:START_ID(Person)\nKNOWS,2,1\n"
    assert read(tmp_path / "alone", friends) == [(1, 2)]
    assert ("Person:1", "Person:2") in rows_of(load(tmp_path))


def test_neo4j_s_ids_stay_as_they_are_unless_they_collide(tmp_path):
    content = ":START_ID(Person),:END_ID(Film)\n1,7\n1,8\n2,8\n"
    assert read(tmp_path, content, block_bytes=8) == [(1, 7), (1, 8), (2, 8)]
    assert ("Person:7", "Film:9") in read(tmp_path, content + "7,9\n", block_bytes=8)


def test_a_header_in_a_comment(tmp_path):
    for options in {}, {"header": True}:
        assert read(tmp_path, "#node1\tnode2\np\tq\nq\tr\n", **options) == edges("p q / q r")
    content = "#boss\tclerk\np\tq\nq\tr\n"
    found, (warning,) = read_with_warnings(tmp_path, content, header=True)
    assert (found, advice_of(warning)) == (edges("q r"), ["skiprows=1", "header=False"])
    assert read(tmp_path, content, header=True, skiprows=1) == edges("q r")
    assert read(tmp_path, content, header=False, comment="#") == edges("p q / q r")


@pytest.mark.parametrize("options", [{}, {"comment": ""}])
@pytest.mark.parametrize("source", ["```", "```csv", "-", "`a"])
def test_ids_that_look_like_markup(tmp_path, source, options):
    for content in f"from,to\nx,y\n{source},z\n", f"from to\n{source} z\nx y\n":
        assert read(tmp_path, content, **options) == edges(f"x y / {source} z")


def test_a_repeated_header_with_a_word_for_the_weight_is_no_edge(tmp_path):
    content = "boss,clerk,w\nal,bo,1\nboss,clerk,w\nbo,cy,2\n"
    assert read(tmp_path, content, weight="w") == edges("al bo 1 / bo cy 2")


def test_guesses_in_many_files_make_one_warning(tmp_path):
    for name in "abc":
        save(tmp_path, "3 2\na b\nb c\n", name)
    with pytest.warns(UserWarning, match=r"a, line 1: .* \(and 2 more like it\)$") as caught:
        load(tmp_path)
    assert len(caught) == 1


@pytest.mark.parametrize(
    "content",
    [
        *(content for form, content in SAVED_NUMBERS.items() if form != "comments"),
        "1 2\n3 4\n",
        "1 2\n2 3\n",
        "0 1\n1 2\n2 0\n",
        "a b\nb c\n",
        "ann,bob,friend\nbob,cy,foe\n",
        "ann,film1,2024-01-02\nbob,film1,2024-01-03\n",
        "TP53,MDM2\nIL6,STAT3\n",
        "caller,callee\n1,2\n",
        "caller,callee,minutes\nann,bob,3\n",
        "user_id,item_id\nann,pen\n",
        "source,interaction,target\na,pp,b\n",
        "#user item\n1 2\n",
        "# Nodes: 2, Edges: 1\nann,bob\n# the end, at last\n",
        "src,dst\nZoë,北京\n",
        "src,dst,note\na,b,café\n".encode("cp1252"),
    ],
    ids=lambda content: ascii(content[:40]),
)
def test_ordinary_files_give_no_warning(tmp_path, content):
    found, warnings = read_with_warnings(tmp_path, content)
    assert found
    assert not warnings


def test_skiprows_skips_any_lines(tmp_path):
    content = '1,2\n"open\n\n\0\nsrc,dst\n3,4\n5,\n'
    with pytest.raises(ValueError, match="line 7: the target ID is empty"):
        read(tmp_path, content, skiprows=4)
    for encoding in "utf-8", "utf-16":
        assert read(tmp_path, content[:-3].encode(encoding), skiprows=4) == [(3, 4)]
    with pytest.raises(ValueError, match="empty below the skipped lines"):
        read(tmp_path, content, skiprows=10**12)


def test_the_description_says_how_files_were_read(tmp_path):
    save(tmp_path, "# a note\n1 2\n\n2 3\n".encode("utf-16"), "a")
    assert load(tmp_path).description == (
        "format: edge list; separator: spaces; header: none; columns: 0, 1; encoding: utf-16; "
        "lines skipped: 2"
    )
    save(tmp_path, 'src\tdst\n"a\nb"\tc\n', "b")
    assert load(tmp_path).description == (
        "format: edge list; separator: spaces or tabs; header: none or line 1; "
        "columns: 0, 1 or 'src', 'dst'; encoding: utf-16 or utf-8; lines skipped: 2"
    )
