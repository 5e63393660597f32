"""Many files and many blocks: paths, compression, line numbers, limits and changes."""

import bz2
import gzip
import io
import lzma
import os
import zipfile

import fsspec
import numpy as np
import pyarrow as pa
import pytest

from ccl_session.graph._reading.files import MAX_LINE_BYTES
from tests.graph.edge_files import load, read, rows_of, save

pytestmark = pytest.mark.slow

PATH = [(i, i + 1) for i in range(300)]
LINES = "".join(f"{a} {b}\r\n" for a, b in PATH)


def zipped(data, names=("edges.csv", "__MACOSX/._edges.csv")):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as writer:
        for name in names:
            writer.writestr(name, data)
    return archive.getvalue()


PACKERS = {
    "plain": bytes,
    "gzip": gzip.compress,
    "gzip in members": lambda data: gzip.compress(data[:99]) + gzip.compress(data[99:]),
    "gzip of UTF-16": lambda data: gzip.compress(data.decode().encode("utf-16")),
    "bzip2": bz2.compress,
    "xz": lambda data: lzma.compress(data, preset=0),
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "zip": zipped,
}


@pytest.mark.parametrize("packing", PACKERS)
def test_one_file_is_shared_among_workers(tmp_path, packing):
    content = PACKERS[packing](f"# a path\r\nsrc dst\r\n{LINES}".encode())
    frame = load(save(tmp_path, content), block_bytes=2000)
    assert rows_of(frame) == PATH
    assert max(len(reader()) for reader in frame.readers) < len(PATH) / 2


@pytest.mark.parametrize("dtype", ["int64", "string"])
def test_dask_s_frames_have_the_edges_and_their_types(tmp_path, dtype):
    frame = load(save(tmp_path, LINES), block_bytes=2000, id_type=int if dtype == "int64" else str)
    for edges in frame.loaded, frame.edges:
        found = edges.compute()
        assert list(found.dtypes) == list(edges.dtypes) == [dtype, dtype]
        assert list(found.astype(int).itertuples(index=False)) == PATH


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("packing", ["plain", "gzip"])
def test_a_cut_at_any_byte_keeps_rows_and_line_numbers(tmp_path, packing, ending):
    text = "src,dst\n1,2\n\n# x\n33,4\n".replace("\n", ending)
    assert read(tmp_path, PACKERS[packing](text.encode()), block_bytes=1) == [(1, 2), (33, 4)]
    with pytest.raises(ValueError, match="line 6: the target ID is empty"):
        read(tmp_path, PACKERS[packing](f"{text}5,{ending}6".encode()), block_bytes=1)


def test_lines_within_quotes_count(tmp_path):
    with pytest.raises(ValueError, match="line 62: 'c' has 1 field"):
        read(tmp_path, "src,dst\n" + '"a\nx,y\n",b\n' * 20 + "c\n", block_bytes=64)


@pytest.mark.parametrize("packing", ["gzip", "bzip2", "xz", "zstd", "zip"])
def test_a_download_that_was_cut_off(tmp_path, packing):
    with pytest.raises(ValueError, match=f"txt: the {packing} data is damaged or cut off"):
        read(tmp_path, PACKERS[packing](LINES.encode() * 40)[:-5])


@pytest.mark.parametrize(
    ("names", "cause"),
    [(["a.csv", "b.csv"], "holds 2 files"), (["[Content_Types].xml"], "is a workbook")],
)
def test_other_zip_archives(tmp_path, names, cause):
    with pytest.raises(ValueError, match=cause):
        read(tmp_path, zipped(b"1 2\n", names))


@pytest.mark.parametrize(
    ("last", "dtype", "convert"),
    [("007", "string", str), (str(2**63), "uint64", int), ("-1", "int64", int)],
)
def test_the_last_id_decides_the_type_of_all(tmp_path, last, dtype, convert):
    save(tmp_path, LINES, "a.txt")
    save(tmp_path, f"{LINES}0 {last}\n", "b.txt")
    frame = load(tmp_path / "*.txt", block_bytes=1000)
    assert list(frame.meta.dtypes) == [dtype, dtype]
    assert rows_of(frame) == sorted((convert(a), convert(b)) for a, b in [*PATH, *PATH, (0, last)])


def test_a_late_accent_in_a_windows_file(tmp_path):
    with pytest.warns(UserWarning, match="line 301: .* Windows-1252, which gives 'José'"):
        edges = read(tmp_path, f"{LINES}José 1\n".encode("cp1252"), block_bytes=1000)
    assert edges[-1] == ("José", "1")


@pytest.mark.filterwarnings("ignore:.* Windows-1252")
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_an_accent_at_the_end_of_a_large_block(tmp_path, encoding):
    content = f"{LINES * 400}José 1".encode(encoding)
    assert read(tmp_path, content)[-1] == ("José", "1")


def test_folders_globs_and_lists(tmp_path, monkeypatch):
    folder = tmp_path / "out [1]"
    first = save(folder, "target;source\n2;1\n", "part-0")
    save(folder, gzip.compress(b"src,dst\n3,4\n"), "day=2/part-1")
    save(folder, "", "part-2")
    save(folder, "done", "_SUCCESS")
    save(folder, b"\0", ".part-0.crc")
    monkeypatch.chdir(folder)
    for path in folder, "*", "**/part-?", [first, "part-0", "day=2"]:
        assert rows_of(load(path)) == [(1, 2), (3, 4)]
    with pytest.raises(FileNotFoundError, match=r"no file matches '\*\.csv'"):
        load([first, "*.csv"])
    with pytest.raises(TypeError, match="path must be"):
        load(io.StringIO("1 2"))
    with pytest.raises(ValueError, match="path must name"):
        load([])


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="no named pipes")
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "edges")
    with pytest.raises(ValueError, match="edges: this is a pipe"):
        load(tmp_path / "edges")


def test_urls():
    fsspec.filesystem("memory").pipe({"/edges/a": b"1 2\n", "/edges/b": b"3 4\n"})
    assert rows_of(load("memory://edges/*")) == [(1, 2), (3, 4)]


def test_a_part_without_the_header_of_the_first(tmp_path):
    save(tmp_path, "3,4\n", "b")
    save(tmp_path, "src,dst\n1,2\n", "a")
    assert rows_of(load(tmp_path)) == [(1, 2), (3, 4)]
    save(tmp_path, "dst,src\n1,2\n", "a")
    with pytest.raises(ValueError, match="b: it has no header"):
        load(tmp_path)


@pytest.mark.parametrize("packing", ["plain", "gzip"])
@pytest.mark.parametrize("before", [0, 100])
def test_an_absurd_line(tmp_path, packing, before):
    content = (LINES * before + "1 " + "2" * 3 * MAX_LINE_BYTES).encode()
    with pytest.raises(ValueError, match=f"line {before * 300 + 1}: .* limit of 1,048,576 bytes"):
        read(tmp_path, PACKERS[packing](content))


def test_a_quote_that_would_swallow_the_file(tmp_path):
    with pytest.raises(ValueError, match=r"line 301: a quote .* limit of 1,048,576 bytes"):
        read(tmp_path, f'{LINES}"1 2\n' + f"1 {'x' * 999}\n" * 2000)


@pytest.mark.parametrize("packing", ["plain", "gzip"])
@pytest.mark.parametrize("last", [b"7 9\n", b"7 x\n", b"7 8\n9 9\n", b""])
def test_a_changed_file_is_not_read_as_the_old_one(tmp_path, packing, last):
    pack = bytes if packing == "plain" else lambda data: gzip.compress(data, 0, mtime=0)
    lines = LINES.encode() * 30
    path = save(tmp_path, pack(lines + b"7 8\n"))
    frame = load(path)
    before = path.stat()
    save(tmp_path, pack(lines + last))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(ValueError, match="txt: the file has changed"):
        rows_of(frame)


def test_the_frame_is_read_again_from_the_same_content(tmp_path):
    frame = load(save(tmp_path, LINES))
    assert rows_of(frame) == PATH
    (tmp_path / "edges.txt").unlink()
    with pytest.raises(FileNotFoundError, match="every worker must see the file"):
        rows_of(frame)
    save(tmp_path, LINES)
    assert rows_of(frame) == PATH


def test_weights_keep_every_bit(tmp_path):
    weights = (np.random.default_rng(0).normal(size=300) * 10.0 ** np.arange(-150, 150)).tolist()
    content = "".join(f"{i} 0 {weight!r}\n" for i, weight in enumerate(weights))
    assert [edge[2] for edge in read(tmp_path, content, weight=2)] == weights


def test_endless_empty_lines(tmp_path):
    with pytest.raises(ValueError, match="no edges begin within the limit of 200,000 lines"):
        read(tmp_path, gzip.compress(b"\n" * 10**6))
