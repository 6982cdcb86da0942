"""The task `table`: files as spreadsheets save them, and what hosts make of each other's."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from peer.errors import UserError
from peer.settings import parse_settings
from peer.tasks.table import Table
from peer.tasks.table_schema import Moments

CLEAN = """\
Price,Share,Town,Sold
1250.5,0.125,Köln,yes
-3,0.5,New York,no
,0.07,"Rome, IT",yes
1000000,1,Köln,no
"""
FORMS = {
    "German": "Price;Share;Town;Sold\n1.250,50 €;12,5%;Köln;yes\n-3 €;50%;New York;no\n"
    ";7%;Rome, IT;yes\n1.000.000 €;100%;Köln;no\n",
    "accounting": 'Price,Share,Town,Sold\n"$1,250.50",0.125,Köln,yes\n($3.00),.5,New York,no\n'
    '#N/A,7E-02,"Rome, IT",yes\n"$1,000,000",1,Köln,no\nTotal,,,\n',
    "Windows": "\ufeffsep=,\r\n" + CLEAN.replace("\n", "\r\n"),
    "units": CLEAN.replace("Sold\n", "Sold\nEUR,of 1,,\n").replace("York", "\uff39ork\u200b"),
    "totals": CLEAN + "Total,1.695,,4\nAverage,0.42,,1\n",
    "a title that names the label": "Label:,Sold,,\n" + CLEAN,
    "old Mac": CLEAN.replace("\n", "\r"),
    "title and gaps": "Sales,,,\nSold\n\n" + CLEAN.replace("no\n", "no\n,,,\n \n\n"),
    "two files joined": CLEAN.replace("no\n,", "no\nPrice,Share,Town,Sold\n,"),
    "tabs and spaces": CLEAN.replace(",", " \t ").replace('"Rome \t  IT"', "Rome,  IT"),
    "letter case": CLEAN.upper().replace("Ö", "O\u0308"),
    "an index and a margin": "".join(
        f"{i or ''},{line},\n" for i, line in enumerate(CLEAN.splitlines())
    ),
    "another order": "Sold|Town|Share|Price\nyes|Köln|0.125|1250.5\nno|New York|0.5|\u22123\n"
    "yes|Rome, IT|0.07|None\nno|Köln|1|1 000 000\nn/a|Oslo|1|2\n",
}


@pytest.fixture
def table(tmp_path):
    def make(text, label="sold", **settings):
        (file := tmp_path / "rows.csv").write_bytes(text if type(text) is bytes else text.encode())
        return Table(
            file, parse_settings({"task": "table", "data": "-", "label": label} | settings)
        )

    return make


def agreed(*tables):
    return tables[0].schema(tables[0].pool([each.describe() for each in tables]))


def batch_of(table, schema):
    assert table.mismatch(schema) == ""
    return table.functions(schema).prepare(list(table.train.tensors), False)


def rows(header, make_row, count=60):
    return "\n".join([header, *(",".join(map(str, make_row(i))) for i in range(count))])


@pytest.mark.parametrize("form", FORMS)
def test_a_file_as_people_save_it_gives_the_clean_ones_batches(table, form):
    schema = agreed(clean := table(CLEAN))
    torch.testing.assert_close(
        batch_of(table(FORMS[form]), schema), batch_of(clean, schema), rtol=0, atol=0
    )
    assert agreed(table(FORMS[form])).decode().lower() == schema.decode().lower()


def test_the_inputs_are_scaled_numbers_missing_flags_and_a_code_for_each_category(table):
    own = table(rows("x,kind,sold", lambda i: (1000 + i if i else "", "abc"[i % 3], i % 2)))
    inputs, labels = batch_of(own, agreed(own))
    assert (inputs[1:, 0].mean(), inputs[1:, 0].std()) == pytest.approx((0, 1), abs=0.1)
    assert inputs[:, 1].tolist() == [1] + [0] * 59
    assert torch.equal(inputs[:3, 2:], inputs[3:6, 2:])
    assert torch.linalg.matrix_rank(inputs[:, 2:]) == 3
    assert labels.tolist() == [0, 1] * 30


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (CLEAN.replace("Sold", "Sould"), "no column 'sold' in its header. Did you mean 'sould'"),
        (CLEAN.replace("Share", "price"), "several columns named 'price'"),
        (CLEAN.replace("-3", "3 kg"), "row 3: '3 kg' is no number, as most of column 'Price'"),
        (CLEAN.replace('"', ""), "row 4: it has 5 cells, and the header has 4"),
        (CLEAN.encode("cp1252"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("x;sold\n1.234;a\n2.500;b", "'1.234' in column 'x' can be read in two ways"),
        ("x;kg;sold\n2.1;1,100;a\n2.2;8,399;b", "'1,100' in column 'kg' can be read in two"),
        ('x,sold,note\n1,a,\n2,b,"big one\n3,a,ok\n', "row 3: a quote is opened there"),
        ('x,sold\n1,a\n2,"b\n3,a"\n4,b\n', "row 3: the label has a line break"),
        ("x,sold\n1,a\n2,b\n01.05.2024,a", "row 4: '01.05.2024' is no number"),
        ("x,sold\n1,a\n2,a", "nothing to learn"),
        ("x,sold\n", "No row has a value"),
        ("when,sold\n1/2/2024,a\n3 Feb 2024,b", "No column is left"),
        (rows("x,sold", lambda i: (i, f"id{i}")), "too many for classes"),
        (",".join(map(str, range(5001))) + ",sold\n", "past the limit"),
        ("x,sold\n" + "9" * 10**7 + ",a\n", "is not a table"),
    ],
    ids=lambda value: value[:20] if type(value) is str else "",
)
def test_a_file_that_cannot_be_read_for_certain_is_refused_with_the_cause(table, text, cause):
    with pytest.raises(UserError, match=cause):
        agreed(table(text))


@pytest.mark.parametrize(("mark", "expected"), [("point", 1.234), ("comma", 1234)])
def test_the_decimal_mark_settles_a_doubtful_number(table, mark, expected):
    cells = table("x;sold\n1.234;a", decimal_mark=mark).train.tensors[0]
    assert cells.view(torch.float64)[0, 0] == expected


@given(st.lists(st.floats(-1e12, 1e12).map(lambda x: round(x, 2)), min_size=1, max_size=9))
def test_any_amount_is_read_alike_in_either_notation(tmp_path_factory, amounts):
    file = tmp_path_factory.mktemp("amounts") / "rows.csv"
    settings = parse_settings({"task": "table", "data": "-", "label": "y"})
    for swap in ({}, str.maketrans(",.", ".,")):
        file.write_text("x;y\n" + "".join(f"{x:,.2f};a\n".translate(swap) for x in amounts))
        assert Table(file, settings).train.tensors[0].view(torch.float64)[:, 0].tolist() == amounts


@pytest.mark.parametrize(
    ("label_of", "settings", "classes"),
    [
        (lambda i: ["none", "Leak"][i % 2], {}, ["Leak", "none"]),
        (lambda i: ["1.0", "1", "-1"][i % 3], {}, ["-1", "1"]),
        (lambda i: ["EU", "NA", "-", "#N/A"][i % 4], {}, ["-", "EU", "NA"]),
        (lambda i: i % 2, {"objective": "regression"}, []),
        (lambda i: i % 2 / 2, {}, []),
        (lambda i: i % 30, {}, []),
        (lambda i: [404, 500][i % 2], {}, []),
        (lambda i: [404, 500, "ok"][i % 3], {"objective": "classification"}, ["404", "500", "ok"]),
    ],
)
def test_what_counts_as_classes(table, label_of, settings, classes):
    own = table(rows("x,sold", lambda i: (i, label_of(i))), **settings)
    assert json.loads(agreed(own))["classes"] == classes


def test_a_row_that_holds_the_labels_name_is_no_header(table):
    own = table(
        rows(",sender,size,spam", lambda i: (i, f"u{i}", 9 + i, ["ham", "spam"][i % 2])), "spam"
    )
    assert [column["name"] for column in json.loads(own.describe())["columns"]] == [
        "sender",
        "size",
    ]
    assert len(own.train) == 60


def test_a_last_cell_may_have_lines_and_what_is_dropped_or_merged_is_told(table):
    own = table('x,sold,note\n1,1.1,\n2,n/a,\n3,1.10,"two\nlines"\n', objective="classification")
    assert len(own.train) == 2
    assert "1 rows are left out" in own.remark and "1 labels are another's number" in own.remark


def test_no_cells_value_is_in_a_description(table):
    few = table("wage,town,sold\n73291,Zwickau,37\n73291,Zwickau,58")
    constant = table(rows("wage,name,sold", lambda i: (73291, f"Zwickau {i}", 1237.5)))
    for description in (few.describe(), constant.describe()):
        assert not any(cell in description for cell in (b"7329", b"wickau", b"37", b"58"))


def test_hosts_that_differ_read_the_same_row_alike(table):
    big = table(rows("x,kind,note,sold", lambda i: (i, "ab"[i % 2], 1, "pq"[i % 2]), 6000))
    other = table(rows("SOLD,Kind,X", lambda i: ("QR"[i % 2], "BC"[i % 2], 1 + 1000 * i)))
    hosts = [big, other, table(""), table("x,kind,sold\n")]
    schema = agreed(*hosts)
    assert json.loads(schema)["classes"] == ["p", "q", "R"]
    assert json.loads(schema)["left_out"] == {"note": "only 1 of 2 hosts have it"}
    pooled = np.concatenate([np.arange(6000), 1 + 1000 * np.arange(60)])
    (x,) = json.loads(schema)["numeric"]
    assert (x["mean"], x["scale"]) == pytest.approx((pooled.mean(), pooled.std()), rel=0.05)
    for here, there in zip(batch_of(big, schema), batch_of(other, schema), strict=True):
        assert torch.equal(here[1], there[0])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("x,sold\n1,maybe", "its label has 'maybe', which the hosts did not agree on"),
        ("x,sold\n1,2.5", "holds numbers that are not the agreed classes"),
        ("y,sold\n1,a", "lacks the column 'x'"),
        ("x,sold\nsecret,a", "its column 'x' holds text"),
        ("x,sold\n2024-01-01,a", "its column 'x' holds text or dates"),
    ],
)
def test_a_later_mismatch_is_named(table, text, cause):
    mismatch = table(text).mismatch(agreed(table("x,sold\n1,a\n2,b")))
    assert cause in mismatch
    assert "secret" not in mismatch


def test_listed_columns(table):
    text = rows("zip,leak,id,sold", lambda i: (["01067", 1067, "W1"][i % 3], i, f"n{i}", i % 2))
    own = table(text, categorical="ZIP", ignore=["Leak"])
    inputs, _ = batch_of(own, schema := agreed(own))
    assert torch.equal(inputs[0], inputs[1]) and not torch.equal(inputs[0], inputs[2])
    assert (json.loads(schema)["numeric"], [*json.loads(schema)["left_out"]]) == ([], ["id"])
    with pytest.raises(UserError, match="`categorical` lists 'zap'"):
        agreed(table(text, categorical="zip,zap"))
    with pytest.raises(UserError, match="`ignore` lists 'laek'"):
        agreed(table(text, categorical="zip", ignore="laek"))


@given(st.lists(st.integers(0, 30), min_size=1, max_size=5).filter(sum))
def test_pooled_moments_are_those_of_all_values(sizes):
    parts = [[random.Random(f"{h}/{i}").gauss(h, 2) for i in range(n)] for h, n in enumerate(sizes)]
    moments = (Moments(count=len(p), mean=np.mean(p), variance=np.var(p)) for p in parts if p)
    pooled, values = sum(moments, Moments()), np.concatenate(parts)
    assert (pooled.mean, pooled.variance) == pytest.approx((values.mean(), values.var()))
