import json

import pytest

BRIEF = ["-n", 2, "-w", 0]
#: nccl-tests' bus bandwidth over algorithm bandwidth, on 3 ranks.
BUS_FACTORS = {
    "allreduce": 4 / 3,
    **dict.fromkeys(["reduce", "broadcast", "sendrecv"], 1),
    **dict.fromkeys(["allgather", "gather", "reduce_scatter", "scatter", "alltoall"], 2 / 3),
}


def rows_of(result):
    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"], report["wrong"]) == (0, True, 0)
    assert " ".join(report) == "ok backend ranks grid collective communicator rows wrong avg_busbw"
    for row in report["rows"]:
        assert " ".join(row) == "size count type redop root out_of_place in_place"
        assert " ".join(row["out_of_place"]) == "time_us algbw busbw wrong"
    return report["rows"]


@pytest.mark.parametrize("collective", BUS_FACTORS)
def test_every_collective_is_right_and_its_figures_agree(command, collective):
    sizes = ["-b", 96, "-e", "100K", "-f", 32]
    rows = rows_of(command("bench", collective, *sizes, *BRIEF, "--json", workers=3))
    assert [row["size"] for row in rows] == [96, 3072, 98304]
    for row in rows:
        timing = row["out_of_place"]
        assert row["count"] == row["size"] // (12 if BUS_FACTORS[collective] < 1 else 4)
        assert timing["algbw"] == pytest.approx(row["size"] / timing["time_us"] / 1e3)
        assert timing["busbw"] == pytest.approx(timing["algbw"] * BUS_FACTORS[collective])


@pytest.mark.parametrize(
    ("dtype", "op", "communicator"),
    [
        ("float8_e5m2", "sum", "world"),
        ("float8_e4m3fnuz", "prod", "world"),
        ("bfloat16", "min", "col"),
        ("int8", "max", "row"),
    ],
)
def test_narrow_types_stay_exact(command, dtype, op, communicator):
    choice = ["-d", dtype, "-o", op, "--communicator", communicator]
    (row,) = rows_of(command("bench", *choice, "-b", "4K", "-e", "4K", *BRIEF, "--json", workers=6))
    assert (row["type"], row["redop"], row["in_place"]["wrong"]) == (dtype, op, 0)


@pytest.mark.usefixtures("faulty_allgather")
def test_the_table_counts_wrong_elements(command):
    result = command("bench", "allgather", "-b", 64, "-e", 256, *BRIEF, workers=2)
    lines = [line.split() for line in result.stdout.splitlines()]
    figures = ["time", "algbw", "busbw", "#wrong"]
    assert ["#", "size", "count", "type", "redop", "root", *figures, *figures] in lines
    rows = [line for line in lines if line[0] != "#"]
    assert [(row[0], row[1], row[8]) for row in rows] == [("64", "8", "1"), ("256", "32", "1")]
    assert (result.exit_code, result.stderr) == (1, "Error: allgather gave 2 wrong elements\n")
