import json
import random

import pytest

from injflood.errors import PlanError
from injflood.plan import Scrubber, check_scope, load_plan, parse_duration, parse_plan, resolve, without_secrets

PLAN = """
[target]
url = "http://127.0.0.1:8000/mcp"
channel = "tools"
tool = "résumé"
arguments = { Doc = "{text}" }

[expect.limit]
algorithm = "sliding-log"
requests = 20
per = "60s"
"""
SCOPE = """
[scope]
authorised_by = "platform team"
environment = "perf"
hosts = ["perf.example"]
max_requests = 1000
max_duration = "5m"
stop = { error_share = "20%" }
"""


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides, encoding="utf-8", **files):
        for name, content in files.items():
            (tmp_path / f"{name}.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        (tmp_path / "plan.toml").write_bytes(text.encode(encoding))
        return load_plan(tmp_path / "plan.toml", overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_plan_reads_the_same_however_it_was_saved(load, encoding, line_end):
    assert load(PLAN.replace("\n", line_end), encoding=encoding) == load(PLAN)


def test_keys_and_choices_ignore_letter_case_but_arguments_do_not(load):
    typed = (
        PLAN.replace("[expect.limit]", "[Expect.Limit]").replace("sliding-log", "Sliding Log").replace("per =", "PER =")
    )
    assert load(typed) == load(PLAN)
    assert load(typed).targets[0].arguments == {"Doc": "{text}"}


@pytest.mark.parametrize("value", [60, 60.0, "60", "60s", "1m", "1 minute", " 1 Min ", "minute", "0.5m 30s", "60000ms"])
def test_durations(value):
    assert parse_duration(value) == 60


@pytest.mark.parametrize(
    "value", ["", "soon", "-1s", "1,5s", "1 month", "1m30", "٣s", True, float("nan"), 10**400, [1]]
)
def test_what_is_no_duration(value):
    with pytest.raises(ValueError, match="not a duration"):
        parse_duration(value)


def test_any_text_is_a_duration_or_a_clear_error():
    draw, accepted = random.Random(0), 0
    for _ in range(20_000):
        try:
            assert 0 <= parse_duration("".join(draw.choices("0159 .,-esmhdin\n", k=draw.randint(0, 6)))) < 4e7
            accepted += 1
        except ValueError as error:
            assert "not a duration" in str(error)  # noqa: PT017 - either end is right
    assert accepted > 100


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("requests", "reqests", "expect.limit.reqests is not a key of this table. Did you mean 'requests'?"),
        ("[expect.limit]", "[expect.limits]", "expect.limits is not a key of this table. Did you mean 'limit'?"),
        ("sliding-log", "sliding-lag", "expect.limit.algorithm cannot be 'sliding-lag'. Did you mean 'sliding-log'?"),
        ("= 20", "= 0", "expect.limit.requests must be greater than or equal to 1"),
        ("= 20", "= true", "expect.limit.requests must be a whole number"),
        ('per = "60s"', "", "expect.limit.per is missing"),
        ('"60s"', "60s", 'Give per once, as per = "text"'),
        ('"60s"', "“60s”", "Replace the curly quotes"),
        ('per = "60s"', 'per = "60s"\nburst = 5', 'set algorithm = "token-bucket"'),
        ('per = "60s"', 'per = "60s"\nPer = 3', "gives per twice"),
        ("{text}", "fixed", "needs {text} in its arguments"),
        ("http://", "", "target.url is not an HTTP address"),
        ('"tools"', '"sampling"', "needs [target.trigger]"),
        ("[expect.limit]", "[flood]\ntotal = 5\nduplicates = 6\n[expect.limit]", "more duplicates than its total"),
        ("[expect.limit]", '[[identity]]\nname = "a"\nheaders = { X = "1\\n2" }\n[expect.limit]', "line break"),
        ("[expect.limit]", '[[identity]]\nname = "a"\nheaders = { User-Agent = "x" }\n[expect.limit]', "sets itself"),
        ("= 20", "= " + "[" * 5000, "nested more than 32 levels"),
        ("requests", "a." * 100_000 + "b", "nested more than 32 levels"),
        ("= 20", "= 20 #" + "x" * 2**20, "larger than the limit"),
        ("= 20", "= 2\x000", "not a text file"),
    ],
    ids=lambda value: value[:20],
)
def test_an_error_names_the_file_the_key_and_the_fix(load, old, new, message):
    with pytest.raises(PlanError) as error:
        load(PLAN.replace(old, new))
    assert "plan.toml: " in str(error.value)
    assert message in str(error.value)


def test_overrides(load):
    plan = load(PLAN, "expect.limit.requests=7", "Expect.limit.per=1 hour", "flood.duplicates=25%")
    assert (plan.expect.limit[0].requests, plan.expect.limit[0].per, plan.flood.duplicates) == (7, 3600, 0.25)
    with pytest.raises(PlanError, match="is not KEY=VALUE"):
        load(PLAN, "requests")


FROM_CSV = PLAN + '[[identity]]\ncsv = "tenants.csv"\nheaders = { Authorization = "Bearer {token}" }\n'


@pytest.mark.parametrize(
    "table",
    [
        "name,token\nÅsa,007\nb,t2\n",
        "Name;Token\r\nÅsa;007\r\n;\r\n\r\nb;t2\r\n",
        "Tenants for perf\n\ntoken\tnote\tNAME\n007\tx, y\tÅsa\nt2\t\tb\n".encode("utf-16"),
        'sep=,\n"name", "token"\n"Åsa", "007"\n b , t2 ,\n'.encode("cp1252"),
    ],
)
def test_identities_from_a_csv_file(load, table):
    identities = load(FROM_CSV, tenants=table).identities
    assert [(each.name, each.headers["Authorization"]) for each in identities] == [
        ("Åsa", "Bearer 007"),
        ("b", "Bearer t2"),
    ]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("name,tokn\na,1\n", "Did you mean 'tokn'"),
        ("name,token\na,\n", "line 2: token is empty"),
        ("name,token\na,1\na,2\n", "two [[identity]] named 'a'"),
        ("name,token\na,1,2\n", "line 2 has more cells"),
        ("name,token\n", "has no identity"),
    ],
)
def test_a_bad_csv_file(load, table, message):
    with pytest.raises(PlanError) as error:
        load(FROM_CSV, tenants=table)
    assert message in str(error.value)


def test_identities_from_a_template(load):
    plan = load(PLAN + '[[identity]]\ncount = 10_000\nheaders = { X-Tenant = "{n}-{run}" }\n')
    assert (plan.identities[-1].name, plan.identities[-1].headers) == ("tenant-10000", {"X-Tenant": "10000-{run}"})
    assert parse_plan(without_secrets(plan)).starts_fresh("tenant-7")


@pytest.mark.parametrize(
    "setting",
    [
        "target.url=http://perf.example/mcp",
        "target.url=http://127.0.0.1.perf.example/mcp",
        "target.url=http://localhost@perf.example/mcp",
        "target.url=http://0.0.0.0:8000/mcp",
        "target.url=${TARGET}",
        "target.replicas=http://perf.example/mcp",
        "target.proxy=http://perf.example:3128",
        "hooks.reset=http://perf.example/reset",
        "provider.upstream=https://perf.example",
        "metrics.pushgateway=http://perf.example:9091",
    ],
)
def test_any_host_off_loopback_needs_a_scope(load, monkeypatch, setting):
    monkeypatch.setenv("TARGET", "http://perf.example/mcp")
    with pytest.raises(PlanError, match="is blocked"):
        check_scope(load(PLAN, setting))


def test_a_scope_allows_the_hosts_that_it_lists_and_no_other(load):
    check_scope(load(PLAN + SCOPE, "target.url=https://PERF.example:8443/mcp"))
    with pytest.raises(PlanError, match=r"scope\.hosts does not list"):
        check_scope(load(PLAN + SCOPE, "target.url=https://prod.example/mcp"))


def test_secrets_are_neither_stored_nor_repeated(load, monkeypatch):
    monkeypatch.setenv("TOKEN_A", "from-the-environment")
    plan = load(
        PLAN + '[[identity]]\nname = "a"\nheaders = { Authorization = "Bearer typed-in", X-Key = "${TOKEN_A}" }\n',
        "target.url=http://me:in-the-url@127.0.0.1/mcp?key=in-the-query",
        "hooks.reset=redis-cli -a in-a-command flushall",
    )
    stored = without_secrets(plan)
    assert parse_plan(stored).expect == plan.expect
    secrets = ["from-the-environment", "typed-in", "in-the-url", "in-the-query"]
    assert not [secret for secret in (*secrets, "in-a-command") if secret in json.dumps(stored)]
    assert Scrubber(plan)(f"bad: {' '.join(secrets)}") == "bad:" + " [removed]" * 4


def test_an_unset_variable_is_named():
    with pytest.raises(PlanError, match="export INJFLOOD_NOT_SET="):
        resolve({"Authorization": "Bearer ${INJFLOOD_NOT_SET}"})
