"""Translating Intel's postfix equations into formulas."""

import operator
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from pmuscope.errors import EventError
from pmuscope.events.formula import DEEPEST_NESTING, Expression, Formula, Leaf

# Intel computes in 64-bit words, which overflow within seconds and turn a difference of -1 into 10^19.
# Formulas use doubles, and a difference of counts stops at zero.
_WHOLE = {
    "UADD": "a + b",
    "USUB": "max(a - b, 0)",
    "UMUL": "a * b",
    "UDIV": "d_ratio(a, b)",
    "UMIN": "min(a, b)",
    "UGT": "a > b",
    "UGTE": "1 - (a < b)",
    "ULT": "a < b",
    "ULTE": "1 - (a > b)",
    "&&": "a & b",
}
_REAL = {"FADD": "a + b", "FSUB": "a - b", "FMUL": "a * b", "FDIV": "d_ratio(a, b)", "FMAX": "max(a, b)"}
_TEMPLATES = {name: Formula(text) for name, text in (_WHOLE | _REAL).items()}
_FLOOR = Formula("floor(a)")
_BITWISE: dict[str, Callable[[int, int], int]] = {
    "AND": operator.and_,
    "<<": lambda a, b: a << min(b, 64) & (1 << 64) - 1,
    ">>": operator.rshift,
}
_TOKEN = re.compile(r"(\w+)\s+(\d+)\s+READ\b|(\S+)")
_UNIT_PRESENCE = re.compile(r"Gt(Slice|XeCore)\d+.*")


class Equation(NamedTuple):
    text: str
    whole: bool  # its result is cut to a whole number


class Term(NamedTuple):
    expression: Expression
    whole: bool = True
    exact: int | None = None  # a constant's value, which as a mask may have more bits than a double

    @classmethod
    def constant(cls, value: int) -> Term:
        return cls(Expression.constant(value), exact=value)

    @classmethod
    def named(cls, name: str) -> Term:
        return cls(Expression.of(Leaf("name", name)))

    def floored(self) -> Term:
        return self if self.whole else Term(_FLOOR.rewrite(lambda _: self.expression))


class Translator:
    """Translates one metric set's equations for one device. What the device does not give stays as a name."""

    def __init__(
        self, equations: Mapping[str, Equation], variables: Mapping[str, int], events: Mapping[str, str]
    ) -> None:
        self._equations = equations
        self._variables = variables
        self._events = events  # "A7" -> the name of its event
        self._done: dict[str, Term] = {}

    def is_true(self, availability: str | None) -> bool:
        return not availability or (self.translate(availability).expression.value or 0) > 0

    def metric(self, name: str, depth: int = 0) -> Term:
        if name not in self._done:
            if depth > DEEPEST_NESTING:
                raise EventError(f"{name} refers to itself, or through more than {DEEPEST_NESTING} others")
            equation = self._equations[name]
            term = self.translate(equation.text, depth + 1)
            self._done[name] = term.floored() if equation.whole else term
        return self._done[name]

    def translate(self, text: str, depth: int = 0) -> Term:
        stack: list[Term] = []
        for bank, index, word in _TOKEN.findall(text):
            if bank:
                stack.append(Term.named(self._events.get(bank + index, bank + index)))
            elif word in _TEMPLATES or word in _BITWISE:
                if len(stack) < 2:
                    raise EventError(f"{word} lacks an operand in the equation {text[:80]!r}")
                stack[-2:] = [_apply(word, *stack[-2:])]
            else:
                stack.append(self._operand(word, depth))
        if len(stack) != 1:
            raise EventError(f"the equation {text[:80]!r} does not come to one value")
        return stack[0]

    def _operand(self, word: str, depth: int) -> Term:
        name = word[1:]
        if word[0] == "$":
            if name in self._variables or _UNIT_PRESENCE.fullmatch(name):
                return Term.constant(self._variables.get(name, 0))
            return self.metric(name, depth) if name in self._equations else Term.named(name)
        if re.fullmatch(r"[0-9]{1,20}|0x[0-9a-fA-F]{1,16}", word):
            return Term.constant(int(word, 16 if "x" in word else 10))
        if re.fullmatch(r"[0-9]{1,20}\.[0-9]+", word):
            return Term(Expression.constant(float(word)), whole=False)
        if word in ("true", "false"):
            return Term.constant(int(word == "true"))
        raise EventError(f"an equation has the unknown word {word[:40]!r}")


def _apply(word: str, a: Term, b: Term) -> Term:
    if word in _BITWISE:
        if a.exact is None or b.exact is None:
            return Term.named(f"{word} of counts")
        return Term.constant(_BITWISE[word](a.exact, b.exact))
    if word == "UDIV":
        a, b = a.floored(), b.floored()
    expression = _TEMPLATES[word].rewrite(lambda leaf: (a if leaf.name == "a" else b).expression)
    if word in _REAL:
        return Term(expression, whole=False)
    term = Term(expression, a.whole and b.whole and word != "UDIV").floored()
    value = term.expression.value
    return Term.constant(int(value)) if value is not None and value >= 0 else term
