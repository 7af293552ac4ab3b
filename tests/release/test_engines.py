"""The manual's SQL in the engines that are too large for each run of the tests."""

import json

import pytest

from readers import FLEET, drop_columns, export_fleet, python_totals, queries_in_manual


@pytest.fixture(scope="module")
def fleet(host, tmp_path_factory):
    """Its first host is one more, whose files have no kinds, as an earlier release's have not."""
    folder = export_fleet(host, tmp_path_factory.mktemp("fleet"))
    host.export("parquet", folder, "--host", "a-older")
    drop_columns(folder.glob("s*/host=a-older/*/*"), "kind", "kinds")
    return folder


def assert_like_report(rows, host):
    totals = python_totals(host)
    assert {row["name"]: int(row["total"]) for row in rows}.items() <= totals.items()
    assert (int(rows[0]["total"]), int(rows[0]["hosts"])) == (max(totals.values()), FLEET)


def test_clickhouse_has_the_totals_of_report(fleet, host):
    import chdb

    (query,) = queries_in_manual("clickhouse", fleet)
    assert_like_report(json.loads(chdb.query(query, "JSON").bytes())["data"], host)


def test_spark_has_the_totals_of_report(fleet, host, tmp_path, monkeypatch):
    from pyspark.sql import SparkSession

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SPARK_LOCAL_IP", "127.0.0.1")
    (text,) = queries_in_manual("spark", fleet)
    with (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", False)
        .getOrCreate() as spark
    ):
        *_, rows = (spark.sql(statement).collect() for statement in text.split(";")[:-1])
    assert_like_report(rows, host)
