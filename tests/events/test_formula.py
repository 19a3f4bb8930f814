import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pmuscope.errors import EventError
from pmuscope.events.formula import LONGEST_FORMULA, Expression, Formula, quote_name

quick = settings(max_examples=300, deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 + 2 * 3 - 4 / 8", 6.5),
        ("8 / 4 / 2 - 1 - 1", -1),
        ("-2 * --3", -6),
        ("7.9 % 3.9", 1),
        ("1e3 + 1e-1 + .5 + 2.", 1002.6),
        ("1 + 1 > 1 & 2 < 3", 1),
        ("1 | 1 ^ 1", 1),
        ("1 ^ 1 & 0", 1),
        ("2 & 4", 1),
        ("1 if 0 else 2 if 0 else 3", 3),
        ("1 if 1 else 2 + 10", 1),
        ("min(3, max(1, 2 if 1 else 9))", 2),
        ("d_ratio(1, 0) + d_ratio(1, 4)", 0.25),
        ("5 if 1 else missing", 5),
    ],
)
def test_values_are_those_of_perf(text, expected):
    assert Formula(text).evaluate({}) == pytest.approx(expected)


@pytest.mark.parametrize(
    "text",
    [
        "1 / 0",
        "1 % 0",
        "NaN",
        "x",
        "min(x, 1)",
        "x > 1",
        "x | 1",
        "1 if x else 2",
        "d_ratio(x, 0)",
        "1e308 * 10",
    ],
)
def test_missing_is_nan(text):
    assert math.isnan(Formula(text).evaluate({}))


def test_names_are_unescaped_and_arrays_broadcast():
    formula = Formula(r"cpu@A.B\,cmask\=1@k / 4k_x:u * #Num_Dies - source_count(a\-b) + 4k_x:u")
    assert formula.names == ("cpu/A.B,cmask=1/k", "4k_x:u")
    values = {
        "cpu/A.B,cmask=1/k": np.array([2, 4]),
        "4k_x:u": [[1], [0]],
        "#num_dies": 2,
        "source_count(a-b)": 1,
    }
    np.testing.assert_equal(formula.evaluate(values), [[4, 8], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "needs a number, a name or '\\(' at its end"),
        ("a b", "needs an operator where it has 'b'"),
        ("(a", "needs '\\)' at its end"),
        ("a if b", "needs 'else'"),
        ("min(a)", "needs ','"),
        ("a ** 2", "where it has '\\*'"),
        ("__import__('os')", "needs an operator"),
        ("(" * 5000 + "1" + ")" * 5000, "nests deeper"),
        ("-" * 5000 + "1", "nests deeper"),
        ("1 if 1 else " * 5000 + "1", "nests deeper"),
        ("1+" * LONGEST_FORMULA, "longer than"),
    ],
    ids=range(11),
)
def test_bad_formulas_are_refused(text, message):
    with pytest.raises(EventError, match=message):
        Formula(text)


def test_a_long_sum_needs_no_recursion():
    assert Formula("+".join(["a"] * 20_000)).evaluate({"a": 1}) == 20_000


def test_rewriting_drops_branches_that_cannot_be_taken():
    def replace(leaf):
        return Expression.constant(1) if leaf.kind == "literal" else Expression.of(leaf)

    result = Formula("(a / (1 + 1) if #smt_on | c else b) * -d").rewrite(replace)
    assert (result.text, result.names) == ("a / 2 * -d", ("a", "d"))


@quick
@given(
    st.text(min_size=1) | st.text("if1e.-+#@\\", min_size=1) | st.sampled_from(["if", "min", "NaN", "1e3"])
)
def test_any_name_can_be_quoted(name):
    assert Formula(f"{quote_name(name)}-1").evaluate({name: 3}) == 2


def _grow(parts):
    return st.one_of(
        st.builds("{} {} {}".format, parts, st.sampled_from("+-*/%<>|^&"), parts),
        st.builds("({} if ({}) else {})".format, parts, parts, parts),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max", "d_ratio"]), parts, parts),
        st.builds("-({})".format, parts),
    )


@quick
@given(st.recursive(st.sampled_from(["a", "b", "0", "1", "2.5"]), _grow, max_leaves=12))
def test_rewriting_keeps_the_value(text):
    values = {"a": np.array([0, 3, 7.5]), "b": np.array([2, 0, -1])}
    expected = Formula(text).evaluate(values)
    actual = Formula(Formula(text).rewrite(Expression.of).text).evaluate(values)
    assert ((actual == expected) | np.isnan(expected)).all()


@quick
@given(st.text("ab1.e ()+-*/,#@\\ifelsmn", max_size=20))
def test_any_text_parses_or_is_refused(text):
    try:
        formula = Formula(text)
    except EventError:
        return
    formula.evaluate({})
