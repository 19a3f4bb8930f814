"""perf's MetricExpr language: parsing, evaluation over arrays, and rewriting.

As in perf, `|`, `^` and `&` are logical, `%` works on whole parts, and dividing by zero gives NaN.
Beyond perf, a backslash may escape any character of a name, and NaN, which means missing, always spreads.
"""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from pmuscope.errors import EventError

LONGEST_FORMULA = 500_000  # Intel's bottleneck metrics reach a tenth of this once their parts are inlined
DEEPEST_NESTING = 100

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_TOKEN = re.compile(rf"{_NUMBER}(?![\w.:@?\\])|(?:[\w.:@?]+|\\.)+|#\w+|\S", re.DOTALL)
_CONDITIONAL, _UNARY, _ATOM = 0, 7, 8
_PRECEDENCE = {"|": 1, "^": 2, "&": 3, "<": 4, ">": 4, "+": 5, "-": 5, "*": 6, "/": 6, "%": 6}
_FUNCTIONS_OF_TWO = ("min", "max", "d_ratio")
_FUNCTIONS_OF_NAME = ("source_count", "has_event", "strcmp_cpuid_str")
_KEYWORDS = ("if", "else", "NaN", "floor", *_FUNCTIONS_OF_TWO, *_FUNCTIONS_OF_NAME)


def _unless_missing(result: Any, a: Any, b: Any) -> Any:
    return np.where(np.isnan(a) | np.isnan(b), np.nan, result)


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": lambda a, b: np.where(b == 0, np.nan, np.divide(a, b)),
    "%": lambda a, b: np.fmod(np.trunc(a), np.trunc(b)),
    "<": lambda a, b: _unless_missing(a < b, a, b),
    ">": lambda a, b: _unless_missing(a > b, a, b),
    "|": lambda a, b: _unless_missing(np.logical_or(a, b), a, b),
    "^": lambda a, b: _unless_missing(np.logical_xor(a, b), a, b),
    "&": lambda a, b: _unless_missing(np.logical_and(a, b), a, b),
    "min": np.minimum,
    "max": np.maximum,
    "d_ratio": lambda a, b: _unless_missing(np.where(b == 0, 0.0, np.divide(a, b)), a, b),
    "negate": np.negative,
    "floor": np.floor,  # beyond perf: Intel's GPU metrics divide whole numbers
    "if": lambda yes, test, no: np.where(np.isnan(test), np.nan, np.where(test != 0, yes, no)),
}


class Leaf(NamedTuple):
    """Something that a formula asks its surroundings for."""

    kind: str  # "name", "literal", "source_count", "has_event" or "strcmp_cpuid_str"
    name: str  # unescaped; a literal's is in lower case and begins with "#"

    @property
    def key(self) -> str:
        """Its key in the values given to `evaluate`: "cycles", "#num_dies", "source_count(cycles)"."""
        return f"{self.kind}({self.name})" if self.kind in _FUNCTIONS_OF_NAME else self.name


class _Operation(NamedTuple):
    operator: str
    operands: tuple[int, ...]  # earlier steps


_Step = float | Leaf | _Operation


@dataclass(frozen=True, slots=True)
class Expression:
    """The text of a formula or of part of one, ready to be built into a larger one without parsing."""

    text: str
    names: tuple[str, ...] = ()
    value: float | None = None  # if it is a constant
    precedence: int = _ATOM

    @classmethod
    def constant(cls, value: float) -> Expression:
        value = float(value) if math.isfinite(value) else math.nan
        text = "NaN" if math.isnan(value) else repr(value).removesuffix(".0")
        return cls(text, value=value, precedence=_UNARY if text[0] == "-" else _ATOM)

    @classmethod
    def of(cls, leaf: Leaf) -> Expression:
        if leaf.kind == "literal":
            return cls(leaf.name)
        text = quote_name(leaf.name)
        return cls(text if leaf.kind == "name" else f"{leaf.kind}({text})", (leaf.name,))

    @staticmethod
    def total(parts: Sequence[Expression]) -> Expression:
        return functools.reduce(lambda left, right: _combine("+", [left, right]), parts)

    def times(self, factor: float) -> Expression:
        return self if factor == 1 else _combine("*", [self, Expression.constant(factor)])

    def within(self, precedence: int) -> str:
        return self.text if self.precedence >= precedence else f"({self.text})"


class Formula:
    """A parsed formula.

    `names` are its variables: events, other metrics and `duration_time`. `leaves` has the `#literals` and
    `source_count(...)` as well; `metric_scope.scope_values` gives those that a recorded metric can hold.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._steps = _Parser(text).parse()
        self.leaves = tuple(step for step in self._steps if isinstance(step, Leaf))
        self.names = tuple(leaf.name for leaf in self.leaves if leaf.kind == "name")

    def __repr__(self) -> str:
        return f"Formula({self.text!r})"

    def evaluate(self, values: Mapping[str, ArrayLike]) -> NDArray[np.float64]:
        """The result for each element of the values, which broadcast together. An absent value is NaN."""
        results: list[Any] = []
        with np.errstate(all="ignore"):
            for step in self._steps:
                if isinstance(step, _Operation):
                    results.append(_OPERATIONS[step.operator](*(results[at] for at in step.operands)))
                else:
                    value = values.get(step.key, np.nan) if isinstance(step, Leaf) else step
                    results.append(np.asarray(value, np.float64))
        return np.where(np.isfinite(results[-1]), results[-1], np.nan)

    def rewrite(self, replace: Callable[[Leaf], Expression]) -> Expression:
        """Replace each leaf, work out what is constant, and drop the branches that cannot be taken."""
        parts: list[Expression] = []
        for step in self._steps:
            if isinstance(step, _Operation):
                parts.append(_combine(step.operator, [parts[at] for at in step.operands]))
            else:
                parts.append(replace(step) if isinstance(step, Leaf) else Expression.constant(step))
        return parts[-1]


def quote_name(name: str) -> str:
    """Spell any name so that a formula reads it back unchanged."""
    text = re.sub(r"[^\w.:/]", r"\\\g<0>", name).replace("/", "@")
    return f"\\{text}" if text in _KEYWORDS or re.fullmatch(rf"{_NUMBER}|[0-9.]+[eE]", text) else text


def _combine(operator: str, parts: list[Expression]) -> Expression:
    constants = [part.value for part in parts if part.value is not None]
    if len(constants) == len(parts):
        with np.errstate(all="ignore"):
            return Expression.constant(float(_OPERATIONS[operator](*constants)))
    precedence = _PRECEDENCE.get(operator, _ATOM)
    if operator == "if":
        yes, test, no = parts
        if test.value is not None:
            return test if math.isnan(test.value) else yes if test.value else no
        precedence = _CONDITIONAL
        text = f"{yes.within(_CONDITIONAL + 1)} if {test.within(_CONDITIONAL + 1)} else {no.text}"
    elif operator == "negate":
        precedence, text = _UNARY, f"-{parts[0].within(_UNARY)}"
    elif operator == "floor":
        text = f"floor({parts[0].text})"
    elif operator in _FUNCTIONS_OF_TWO:
        text = f"{operator}({parts[0].text}, {parts[1].text})"
    elif constants and (operator, bool(constants[0])) in (("&", False), ("|", True)):
        return Expression.constant(math.nan if math.isnan(constants[0]) else operator == "|")
    else:
        text = f"{parts[0].within(precedence)} {operator} {parts[1].within(precedence + 1)}"
    _refuse_too_long(text)
    names = tuple(dict.fromkeys(name for part in parts for name in part.names))
    return Expression(text, names, precedence=precedence)


def _refuse_too_long(text: str) -> None:
    if len(text) > LONGEST_FORMULA:
        raise EventError(
            f"A formula is longer than the limit of {LONGEST_FORMULA:,} characters. Split it up."
        )


class _Parser:
    """Lists a formula's steps in the order of evaluation. A part that repeats is listed once."""

    def __init__(self, text: str) -> None:
        _refuse_too_long(text)
        self._text = text
        self._tokens = ["", *reversed(_TOKEN.findall(text))]
        self._steps: dict[_Step, int] = {}

    def parse(self) -> list[_Step]:
        self._conditional(0)
        if self._tokens[-1]:
            raise self._error("an operator")
        return list(self._steps)

    def _add(self, step: _Step) -> int:
        return self._steps.setdefault(step, len(self._steps))

    def _take(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._tokens.pop())

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self._error(repr(token))

    def _error(self, wanted: str) -> EventError:
        shown = self._text if len(self._text) <= 80 else f"{self._text[:77]}..."
        place = f"where it has {self._tokens[-1][:40]!r}" if self._tokens[-1] else "at its end"
        return EventError(f"The formula {shown!r} needs {wanted} {place}.")

    def _conditional(self, depth: int) -> int:
        yes = self._binary(_CONDITIONAL, depth)
        if not self._take("if"):
            return yes
        test = self._binary(_CONDITIONAL, depth)
        self._expect("else")
        return self._add(_Operation("if", (yes, test, self._conditional(depth + 1))))

    def _binary(self, tighter_than: int, depth: int) -> int:
        left = self._operand(depth)
        while _PRECEDENCE.get(self._tokens[-1], _CONDITIONAL) > tighter_than:
            operator = self._tokens.pop()
            left = self._add(_Operation(operator, (left, self._binary(_PRECEDENCE[operator], depth + 1))))
        return left

    def _operand(self, depth: int) -> int:
        if depth > DEEPEST_NESTING:
            raise EventError(f"A formula nests deeper than the limit of {DEEPEST_NESTING}. Simplify it.")
        token = self._tokens[-1]
        if self._take("-"):
            return self._add(_Operation("negate", (self._operand(depth + 1),)))
        if self._take("("):
            inner = self._conditional(depth + 1)
            self._expect(")")
            return inner
        if token in ("floor", *_FUNCTIONS_OF_TWO, *_FUNCTIONS_OF_NAME):
            return self._call(self._tokens.pop(), depth + 1)
        if token == "NaN" or re.fullmatch(_NUMBER, token):
            return self._add(float(self._tokens.pop()))
        if token[1:] and token[0] == "#":
            return self._add(Leaf("literal", self._tokens.pop().lower()))
        return self._add(Leaf("name", self._name("a number, a name or '('")))

    def _call(self, function: str, depth: int) -> int:
        self._expect("(")
        step: _Step
        if function in _FUNCTIONS_OF_NAME:
            step = Leaf(function, self._name("a name"))
        elif function == "floor":
            step = _Operation(function, (self._conditional(depth),))
        else:
            first = self._conditional(depth)
            self._expect(",")
            step = _Operation(function, (first, self._conditional(depth)))
        self._expect(")")
        return self._add(step)

    def _name(self, wanted: str) -> str:
        token = self._tokens[-1]
        if token in _KEYWORDS or not re.match(r"[\w.:@?]|\\.", token, re.DOTALL):
            raise self._error(wanted)
        return re.sub(r"\\(.)|@", lambda match: match[1] or "/", self._tokens.pop(), flags=re.DOTALL)
