"""Python's expressions. Constants follow Python; anything that involves a tensor goes to the language's operators."""

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import Any

from tilec import language as tl
from tilec.errors import CompilationError
from tilec.frontend.branches import CHOSEN, Branch, condition_of
from tilec.frontend.diagnostics import blame_user, missing_attribute, unsupported
from tilec.frontend.emission import Emission
from tilec.frontend.limits import MAX_CONSTANT_BITS, MAX_UNROLL
from tilec.frontend.lists import require_unshared
from tilec.frontend.reach import is_field
from tilec.frontend.reads import Reads
from tilec.frontend.scope import Position, Scope, Undefined
from tilec.frontend.structure import settle, tensors_in
from tilec.language.aggregates import Method
from tilec.language.casts import truth
from tilec.language.constants import unwrap
from tilec.language.debug import as_printed, formatted
from tilec.language.dependencies import MISSING
from tilec.language.emitter import to_tensor
from tilec.language.function import TileFunction
from tilec.language.library import is_library
from tilec.language.values import Aggregate, constant_of, describe, tensor, tuple_type


def _is_same_object(a: Any, b: Any) -> bool:
    if isinstance(a, tensor) and isinstance(b, bool) and a.dtype.is_bool() and a.known is not None:
        return a.known is b
    return a == b if isinstance(a, tl.dtype) and isinstance(b, tl.dtype) else a is b


def _is_in(item: Any, container: Any) -> Any:
    if isinstance(container, tensor):
        raise CompilationError(f"`in` does not search {describe(container)}; compare with == and reduce")
    if all(each.known is not None for each in tensors_in((item, container))):
        return constant_of(item, "the item") in container
    found = to_tensor(False)
    for candidate in items_of(container):
        found = found | (item == candidate)
    return found


def _negation(value: Any) -> Any:
    return ~truth(value) if isinstance(value, tensor) else not value


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert, ast.Not: _negation,
    ast.Eq: operator.eq, ast.NotEq: operator.ne,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Is: _is_same_object, ast.IsNot: lambda a, b: not _is_same_object(a, b),
    ast.In: _is_in, ast.NotIn: lambda a, b: _negation(_is_in(a, b)),
}  # fmt: skip


def _is_huge(op: ast.AST, left: Any, right: Any) -> bool:
    if isinstance(left, int) and isinstance(right, int):
        sizes: dict[type, int] = {
            ast.Pow: (abs(left).bit_length() - 1) * right,
            ast.LShift: right,
            ast.Mult: left.bit_length() + right.bit_length(),
        }
        return sizes.get(type(op), 0) > MAX_CONSTANT_BITS
    if isinstance(right, tuple | str) and not isinstance(left, tuple | str):
        left, right = right, left
    if isinstance(left, tuple | str) and isinstance(op, ast.Mult):
        return len(left) * operator.index(right) > MAX_UNROLL
    return isinstance(left, tuple) and isinstance(right, tuple) and len(left) + len(right) > 2 * MAX_UNROLL


def apply(op: ast.AST, *operands: Any) -> Any:
    if isinstance(op, ast.Mult) and any(isinstance(operand, tuple | str) for operand in operands):
        operands = tuple(constant_of(operand, "the count of repetitions") for operand in operands)
    with blame_user():
        if len(operands) == 2 and isinstance(op, ast.operator) and _is_huge(op, *operands):
            raise CompilationError("this constant is too large")
        return unwrap(_OPERATORS[type(op)](*operands))


_APPLIERS = {kind: functools.partial(apply, kind()) for kind in _OPERATORS}


def _constant_index(key: Any, items: Any) -> Any:
    if isinstance(key, tensor) and key.known is None:
        raise CompilationError(
            f"an index into {describe(items)} must be known at compile time; loop with tl.static_range, or "
            "declare the parameters that it comes from as tl.constexpr"
        )
    return constant_of(key, "an index")


def _subscript(value: Any, key: Any) -> Any:
    return unwrap(value[key])


def _entries(mapping: Any) -> tuple[Any, ...]:
    """Keys and values in turn."""
    return tuple(unwrap(part) for entry in dict(mapping).items() for part in entry)


def _formatted(value: Any, conversion: int, spec: str) -> str:
    conversions: dict[int, Callable[[Any], Any]] = {ord("r"): repr, ord("s"): str, ord("a"): ascii}
    return format(conversions[conversion](value) if conversion in conversions else value, spec)


def _is_plain_tuple(value: Any) -> bool:
    """Whether taking it apart runs no code of the user's."""
    kind: Any = type(value)
    return isinstance(value, tuple) and all(
        getattr(kind, name, None) is getattr(tuple, name, None)
        for name in ("__getitem__", "__iter__", "__len__", "__bool__")
    )


def items_of(value: Any) -> tuple[Any, ...]:
    """The items of something that is unpacked or unrolled."""
    if isinstance(value, int | float) or value is None:
        raise CompilationError(f"cannot unpack or loop over {describe(value)}")
    with blame_user():
        items = tuple(unwrap(item) for item, _ in zip(value, range(MAX_UNROLL + 1), strict=False))
    if len(items) > MAX_UNROLL:
        raise CompilationError(f"cannot unroll more than {MAX_UNROLL:,} trips; use range for a run-time loop")
    return items


def attribute_of(value: Any, name: str) -> Any:
    if isinstance(value, tensor) and name == "value" and value.known is not None:
        return value.known
    with blame_user():
        found = MISSING if isinstance(value, tensor) and name in ("handle", "known") else getattr(value, name, MISSING)
    if found is not MISSING:
        return unwrap(found)
    if name == "value" and not isinstance(value, tensor | ModuleType):
        return value  # In Triton every constant is a constexpr, which has this.
    if name == "type" and not isinstance(value, ModuleType):
        if not isinstance(value, tuple):
            return tl.constexpr_type(value)
        types = tuple_type(attribute_of(item, name) for item in value)
        types.fields = getattr(value, "_fields", None)
        return types
    if name == "values" and isinstance(value, tuple):
        return tuple(value)
    if isinstance(value, int | float):
        return attribute_of(to_tensor(value), name)
    raise missing_attribute(value, name)


class Expressions:
    """Reads the expressions of one inlined call."""

    def __init__(self, emission: Emission, scope: Scope, reads: Reads, call: Callable[..., Any]) -> None:
        self.emission = emission
        self.scope = scope
        self._reads = reads
        self._call = call
        """Calls a function from the kernel, which inlines a helper."""

    def apply(self, op: ast.AST, *operands: Any) -> Any:
        return self._reads.run(_APPLIERS[type(op)], *operands)

    def items_of(self, value: Any) -> tuple[Any, ...]:
        return items_of(value) if _is_plain_tuple(value) else tuple(self._reads.run(items_of, value))

    def truth_of(self, value: Any) -> Any:
        """Of anything but a tensor, which stays as it is."""
        if isinstance(value, tensor):
            return value
        with blame_user():
            return bool(value) if _is_plain_tuple(value) else self._reads.run(bool, value)

    def condition_of(self, value: Any) -> tensor:
        return condition_of(self.truth_of(value))

    def evaluate(self, node: ast.expr) -> Any:
        """On an error the position stays at the innermost node, which is where the message then points."""
        emission = self.emission
        outer, emission.position = emission.position, Position(self.scope, node)
        value = self._reads.translated(getattr(self, f"_{type(node).__name__}", unsupported)(node))
        emission.position = outer
        return value

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self.scope[target.id] = value
            self.emission.name(target.id, value, self.scope)
        elif isinstance(target, ast.Tuple | ast.List):
            self._unpack(target.elts, self.items_of(value))
        elif isinstance(target, ast.Subscript) and type(items := self.evaluate(target.value)) is tuple:
            self.emission.position = Position(self.scope, target)
            key, updated = _constant_index(self.evaluate(target.slice), items), list(items)
            with blame_user():
                updated[key] = self.items_of(value) if isinstance(key, slice) else value
            self.update_list(target.value, tuple(updated))
        else:
            self.emission.position = Position(self.scope, target)
            raise CompilationError(
                "values cannot be changed in place; build a new tile with tl.where, or write memory with tl.store"
            )

    def update_list(self, target: ast.expr, items: tuple[Any, ...]) -> None:
        if not isinstance(target, ast.Name | ast.Subscript):
            raise CompilationError("only a list that a variable holds can be changed")
        if isinstance(target, ast.Name):
            require_unshared(target.id, self.scope.function.tree)
        self.assign(target, items)

    def _unpack(self, targets: Sequence[ast.expr], items: tuple[Any, ...]) -> None:
        surplus = len(items) - len(targets)
        for at, target in enumerate(targets):
            if isinstance(target, ast.Starred) and surplus >= -1:
                items = (*items[:at], items[at : at + surplus + 1], *items[at + surplus + 1 :])
        if len(items) != len(targets):
            raise CompilationError(f"cannot unpack {len(items)} values into {len(targets)} names")
        for target, item in zip(targets, items, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, item)

    def _each(self, nodes: Sequence[ast.expr]) -> tuple[Any, ...]:
        values: list[Any] = []
        for node in nodes:
            values += (
                self.items_of(self.evaluate(node.value)) if isinstance(node, ast.Starred) else [self.evaluate(node)]
            )
        return tuple(values)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return self.scope.read(node.id)

    def _Tuple(self, node: ast.Tuple | ast.List | ast.Set) -> Any:
        return self._each(node.elts)

    _List = _Tuple

    def _Set(self, node: ast.Set) -> Any:
        return frozenset(self._hashed(item, "an item of a set") for item in self._each(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        entries: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values, strict=True):
            with blame_user():
                if key:
                    entries[self._hashed(self.evaluate(key), "a key")] = self.evaluate(value)
                else:
                    entries |= self._spread(self.evaluate(value))
        if tensors_in(tuple(map(_plain, entries.values()))):
            raise CompilationError("a dictionary can hold only constants; keep run-time values in a tuple")
        return entries

    def _hashed(self, value: Any, what: str) -> Any:
        if self._reads.is_live(key := constant_of(value, what)):
            with blame_user():
                self._reads.run(hash, key)
        return key

    def _spread(self, mapping: Any) -> dict[Any, Any]:
        if type(mapping) is dict and not self._reads.is_live(mapping):
            return mapping
        parts = self._reads.run(_entries, mapping)
        return dict(zip(parts[::2], parts[1::2], strict=True))

    def _Attribute(self, node: ast.Attribute) -> Any:
        value, name, reads = self.evaluate(node.value), node.attr, self._reads
        if isinstance(value, Aggregate) and not is_library(type(value)):
            reads.watch(type(value))
            found = attribute_of(value, name)
            is_method = isinstance(found, TileFunction) and inspect.getattr_static(type(value), name, None) is found
            return Method(found, value) if is_method else found
        is_item = isinstance(value, tuple) and is_field(getattr(type(value), name, None))
        if isinstance(value, tensor) or is_item or reads.is_watched(value, name):
            return attribute_of(value, name)
        is_open = isinstance(value, TileFunction | ModuleType)  # Anyone may set their attributes.
        return reads.run(attribute_of, value, name, always=is_open and not is_library(getattr(value, name, None)))

    def _Slice(self, node: ast.Slice) -> Any:
        return slice(*(self.evaluate(part) if part else None for part in (node.lower, node.upper, node.step)))

    def _Subscript(self, node: ast.Subscript) -> Any:
        value, key = self.evaluate(node.value), self.evaluate(node.slice)
        if isinstance(value, Aggregate) and isinstance(method := getattr(value, "__getitem__", None), TileFunction):
            return self._call(method, value, key)
        if isinstance(value, int | float):
            value = to_tensor(value)
        if not isinstance(value, tensor):
            key = _constant_index(key, value)
        with blame_user():
            is_plain = _is_plain_tuple(value) and not self._reads.is_live(key)
            return _subscript(value, key) if is_plain else self._reads.run(_subscript, value, key)

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        return self.apply(node.op, self.evaluate(node.operand))

    def _BinOp(self, node: ast.BinOp) -> Any:
        # A long sum is a deep tree; going down its left side in a loop spares Python's stack.
        chain = [node]
        while isinstance(chain[-1].left, ast.BinOp):
            chain.append(chain[-1].left)
        value = self.evaluate(chain[-1].left)
        for link in reversed(chain):
            self.emission.position = Position(self.scope, link)
            value = self.apply(link.op, value, self.evaluate(link.right))
        return value

    def _Compare(self, node: ast.Compare) -> Any:
        def from_link(index: int, left: Any) -> Any:
            right = self.evaluate(node.comparators[index])
            holds = self.apply(node.ops[index], left, right)
            return (
                holds if index + 1 == len(node.ops) else self._logic(True, holds, lambda: from_link(index + 1, right))
            )

        return from_link(0, self.evaluate(node.left))

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        value = self.evaluate(node.values[0])
        for operand in node.values[1:]:
            value = self._logic(isinstance(node.op, ast.And), value, lambda: self.evaluate(operand))  # noqa: B023
        return value

    def _logic(self, is_and: bool, left: Any, evaluate_right: Callable[[], Any]) -> Any:
        """`and` and `or`: elementwise on tiles, and short-circuiting on constants and scalars."""
        if not isinstance(left, tensor) or left.known is not None:
            return evaluate_right() if self.condition_of(left).known == is_and else left
        if left.shape:
            return _combine(is_and, left, self._tested(evaluate_right()))
        branch = Branch(self.emission, self.scope, truth(left))
        long, short = (branch.then, branch.otherwise) if is_and else (branch.otherwise, branch.then)
        with long.reading():
            right = self._tested(evaluate_right())
        if not long.draft.hazards and not long.assigned:
            self.emission.hoist(long.draft)
            return _combine(is_and, left, right)
        with long.reading():
            chosen = long.assigned[CHOSEN] = to_tensor(_combine(is_and, left, right))
        with short.reading():
            short.assigned[CHOSEN] = tl.broadcast_to(left.to(chosen.dtype), chosen.shape)
        return self._chosen(branch)

    def _tested(self, value: Any) -> Any:
        self.truth_of(value)
        return value

    def _IfExp(self, node: ast.IfExp) -> Any:
        condition = self.condition_of(self.evaluate(node.test))
        if condition.known is not None:
            return self.evaluate(node.body if condition.known else node.orelse)
        branch = Branch(self.emission, self.scope, condition)
        for arm, value in ((branch.then, node.body), (branch.otherwise, node.orelse)):
            with arm.reading():
                self.scope[CHOSEN] = self.evaluate(value)
        return self._chosen(branch)

    def _chosen(self, branch: Branch) -> Any:
        branch.join()
        value = self.scope.layers[-1].pop(CHOSEN)
        if isinstance(value, Undefined):
            raise CompilationError(f"this expression {value.reason}")
        return value

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.assign(node.target, settle(self.evaluate(node.value)))
        return self.scope.read(node.target.id)

    def _Call(self, node: ast.Call) -> Any:
        function, arguments = self.evaluate(node.func), self._each(node.args)
        keywords: dict[str, Any] = {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            given = {keyword.arg: value} if keyword.arg else isinstance(value, dict) and self._spread(value)
            if not isinstance(given, dict) or given.keys() & keywords.keys():
                raise CompilationError("`**` needs a dictionary whose keys are not given already")
            keywords |= given
        return self._call(function, *arguments, **keywords)

    def _JoinedStr(self, node: ast.JoinedStr) -> Any:
        parts = self._each(node.values)
        return formatted("".join(parts), *parts)

    def _FormattedValue(self, node: ast.FormattedValue) -> Any:
        value = self.evaluate(node.value)
        spec = self.evaluate(node.format_spec) if node.format_spec else ""
        if any(each.known is None for each in tensors_in(value)):
            with blame_user():
                if isinstance(value, tensor):  # So that a wrong specification is refused here, at its line.
                    format(0.0 if value.dtype.is_floating() else 0, spec)
                return as_printed(value, spec)
        with blame_user():
            return self._reads.run(_formatted, value, node.conversion, spec)

    def _ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> Any:
        self.scope.layers.append({})
        items = tuple(self._comprehend(node.elt, node.generators))
        self.scope.layers.pop()
        return items

    _GeneratorExp = _ListComp

    def _comprehend(self, element: ast.expr, clauses: Sequence[ast.comprehension]) -> Iterator[Any]:
        if not clauses:
            yield self.evaluate(element)
            return
        for item in self.items_of(self.evaluate(clauses[0].iter)):
            self.emission.count_step()
            self.assign(clauses[0].target, item)
            if all(
                constant_of(self.truth_of(self.evaluate(test)), "the filter of a comprehension")
                for test in clauses[0].ifs
            ):
                yield from self._comprehend(element, clauses[1:])


def _plain(value: Any) -> Any:
    return None if isinstance(value, tensor) and value.known is not None else value


def _combine(is_and: bool, left: tensor, right: Any) -> Any:
    if not isinstance(right, tensor):
        is_neutral = bool(right) == is_and
        if not is_neutral and (is_and or left.dtype.is_bool() or isinstance(right, bool)):
            return right  # It decides the test, so an `if` on it is settled at compile time.
        if not isinstance(right, int | float) or (is_neutral and isinstance(right, bool) and left.dtype.is_bool()):
            return left
    if left.dtype.is_ptr() or to_tensor(right).dtype.is_ptr():
        left, right = truth(left), truth(right)
    if left.dtype.is_bool() and to_tensor(right).dtype.is_bool():
        return left & right if is_and else left | right
    return tl.where(left, right, left) if is_and else tl.where(left, left, right)
