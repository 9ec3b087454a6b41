"""PTX instructions that touch memory or other threads. Each decodes its operands and calls an emitter."""

from __future__ import annotations

import re

from tilec.emulator.races import Ordering
from tilec.emulator.simulator.hardware.addresses import CLUSTER_SHARED, GENERIC, GLOBAL, LOCAL, SHARED
from tilec.emulator.simulator.hardware.clocks import BULK_STORE, COPY
from tilec.emulator.simulator.instructions import (
    async_copies,
    calls,
    loads_and_stores,
    numerics,
    synchronisation,
    tensor_cores,
    warp_collectives,
)
from tilec.emulator.simulator.instructions.fragments import ACCUMULATOR_TYPES, OPERAND_TYPES
from tilec.emulator.simulator.instructions.tensor_cores import Multiply
from tilec.emulator.simulator.ptx.parser import Address, Operand, Statement
from tilec.emulator.simulator.ptx.scope import TYPES, Handler, Scope, names, type_names
from tilec.emulator.simulator.values import F64, I1, I32, I64, RAW, Slot, Unsupported, Value

_SPACES = {"global": GLOBAL, "shared": SHARED, "shared::cta": SHARED, "shared::cluster": CLUSTER_SHARED, "local": LOCAL}


def _ignore(scope: Scope, statement: Statement) -> None:
    """For a hint, which changes no result."""


def _space(statement: Statement) -> int:
    return next((_SPACES[part] for part in statement.parts if part in _SPACES), GENERIC)


def _shared_address(scope: Scope, statement: Statement, operand: Operand) -> Slot:
    return loads_and_stores.change_space(scope.b, scope.address(operand), _space(statement), SHARED)


def _operands(statement: Statement) -> tuple[Operand, ...]:
    """The operands without the cache policy, which comes last."""
    return statement.operands[:-1] if statement.has("L2::cache_hint") else statement.operands


def _elements(scope: Scope, statement: Statement, operand: Operand) -> Value:
    (type_name,) = type_names(statement)
    count = 2 if type_name.endswith("x2") else 1
    value = tuple(slot for name in names(operand) for slot in scope.read_packed(name, TYPES[type_name], count))
    _check_width(len(value) * TYPES[type_name].itemsize)
    return value


def _check_width(size: int) -> None:
    if size not in RAW:
        raise Unsupported(f"an access of {size} bytes")


def _ordering(statement: Statement) -> Ordering | None:
    """None for a plain access."""
    if not statement.has("atom", "red", "volatile", "relaxed", "acquire", "release", "cv"):
        return None
    is_wide = not statement.has("cta", "cluster")
    acquires, releases = (is_wide and statement.has(side, "acq_rel") for side in ("acquire", "release"))
    return Ordering(acquires, releases, is_observed=statement.has("atom", "ld"))


def _fence(scope: Scope, statement: Statement) -> None:
    if statement.has("gpu", "gl", "sys") and not statement.has("proxy"):
        scope.b.emit(synchronisation.fence_programs)


def _load(scope: Scope, statement: Statement) -> None:
    (target, address), (type_name,) = _operands(statement), type_names(statement)
    dtype, count = TYPES[type_name], len(names(target))
    _check_width(dtype.itemsize * count)
    ordering = _ordering(statement)
    value = loads_and_stores.load(scope.b, _space(statement), scope.address(address), dtype, count, ordering=ordering)
    for name, slot in zip(names(target), value):
        scope.write_extended(name, slot, type_name)


def _store(scope: Scope, statement: Statement) -> None:
    address, source = _operands(statement)
    place, value = scope.address(address), _elements(scope, statement, source)
    loads_and_stores.store(scope.b, _space(statement), place, value, ordering=_ordering(statement))


def _store_async(scope: Scope, statement: Statement) -> None:
    address, source, signal = statement.operands
    value = _elements(scope, statement, source)
    async_copies.store_async(
        scope.b, _shared_address(scope, statement, address), value, _shared_address(scope, statement, signal)
    )


def _atomic(scope: Scope, statement: Statement) -> None:
    operands, (type_name,) = _operands(statement), type_names(statement)
    target, address, *sources = operands if statement.parts[0] == "atom" else ("_", *operands)
    order = "f" if TYPES[type_name].kind != "i" else "u" if type_name[0] == "u" else ""
    table = loads_and_stores.ATOMICS
    updates = {
        **{name: table[name] for name in ("add", "and", "or", "xor")},
        "min": table[f"{order}min"],
        "max": table[f"{order}max"],
        "cas": loads_and_stores.compare_and_swap,
        "exch": table["xchg"],
        "inc": table["uinc_wrap"],
        "dec": table["udec_wrap"],
    }
    (update,) = (updates[part] for part in statement.parts if part in updates)
    values = [_elements(scope, statement, source) for source in sources]
    place, ordering = scope.address(address), _ordering(statement) or Ordering()
    scope.write_all(
        target, loads_and_stores.atomic(scope.b, _space(statement), place, update, *values, ordering=ordering)
    )


def _convert_address(scope: Scope, statement: Statement) -> None:
    target, source = statement.operands
    spaces = (GENERIC, _space(statement)) if statement.has("to") else (_space(statement), GENERIC)
    scope.write(target, loads_and_stores.change_space(scope.b, scope.read(source, I64), *spaces))


def _map_address(scope: Scope, statement: Statement) -> None:
    target, source, rank = statement.operands
    scope.write(target, loads_and_stores.map_to_rank(scope.b, scope.read(source, I64), scope.read(rank, I32)))


def _mbarrier_init(scope: Scope, statement: Statement) -> None:
    address, count = statement.operands
    synchronisation.mbarrier_init(scope.b, _shared_address(scope, statement, address), scope.read(count, I32))


def _mbarrier_update(scope: Scope, statement: Statement) -> None:
    arrives, expects = statement.has("arrive"), statement.has("expect_tx")
    target, address, *rest = statement.operands if arrives else ("_", *statement.operands)
    operand = scope.read(rest[0] if rest else "1", I32)
    arrivals = None if not arrives else scope.read("1", I32) if expects else operand
    space = SHARED if _space(statement) == SHARED else CLUSTER_SHARED
    place, relaxed = _shared_address(scope, statement, address), statement.has("relaxed")
    state = synchronisation.mbarrier_update(
        scope.b, space, place, arrivals, operand if expects else None, relaxed=relaxed
    )
    scope.write(target, state)


def _mbarrier_wait(scope: Scope, statement: Statement) -> None:
    target, address, phase, *_ = statement.operands
    emit = synchronisation.mbarrier_wait if statement.has("try_wait") else synchronisation.mbarrier_test
    scope.write(target, emit(scope.b, _shared_address(scope, statement, address), scope.read(phase, I64)))


def _barrier(scope: Scope, statement: Statement) -> None:
    if statement.has("red"):
        raise Unsupported("a barrier with a reduction")
    operands = (scope.read(operand, I32) for operand in statement.operands)
    synchronisation.barrier(scope.b, *operands, wait=not statement.has("arrive"))


def _copy_async(scope: Scope, statement: Statement) -> None:
    destination, source, size, *rest = _operands(statement)
    b, size_bytes, length = scope.b, scope.constant(size), scope.read(rest[0], I32) if rest else None
    if rest and scope.is_predicate(rest[0]):
        length = b.pure(numerics.select, I32, scope.read(rest[0], I1), b.integer(0, I32), b.integer(size_bytes, I32))
    async_copies.copy_async(b, scope.address(destination), scope.address(source), size_bytes, length)


def _wait_for_all_copies(scope: Scope, statement: Statement) -> None:
    async_copies.commit_group(scope.b, COPY)
    async_copies.wait_for_copies(scope.b, 0)


def _copy_tensor(scope: Scope, statement: Statement) -> None:
    is_store = _space(statement) == GLOBAL
    first, second, *rest = _operands(statement)
    tensor, buffer = (first, second) if is_store else (second, first)
    if not isinstance(tensor, Address) or any(
        "im2col" in part or part.startswith("tile::") for part in statement.parts
    ):
        raise ValueError(statement)
    tensor_map, coordinates = scope.address(tensor), scope.read_all(tensor.coordinates, I32)
    if is_store:
        async_copies.tensor_store(scope.b, tensor_map, scope.address(buffer), coordinates)
    else:
        mask = scope.read(rest[1], I32) if statement.has("multicast::cluster") else None
        async_copies.tensor_load(scope.b, scope.address(buffer), tensor_map, coordinates, scope.address(rest[0]), mask)


def _move_matrices(scope: Scope, statement: Statement) -> None:
    if not (statement.has("m8n8") and statement.has("b16")):
        raise ValueError(statement)
    is_load, transpose = statement.has("ldmatrix"), statement.has("trans")
    registers, address = statement.operands if is_load else statement.operands[::-1]
    place = _shared_address(scope, statement, address)
    if is_load:
        loaded = warp_collectives.load_matrices(scope.b, place, len(names(registers)), transpose=transpose)
        scope.write_all(registers, loaded)
    else:
        warp_collectives.store_matrices(scope.b, place, scope.read_all(registers, I32), transpose=transpose)


def _shuffle(scope: Scope, statement: Statement) -> None:
    targets, *sources = statement.operands
    value, operand, control, mask = (scope.read(source, I32) for source in sources)
    results = warp_collectives.shuffle(scope.b, statement.parts[2], mask, value, operand, control)
    scope.write_all(targets, results[: len(names(targets))])


def _reduce_across_lanes(scope: Scope, statement: Statement) -> None:
    (target, source, mask), (name, _, kind, type_name) = statement.operands, statement.parts
    kind = f"u{kind}" if type_name == "u32" and kind in ("min", "max") else kind
    operands = scope.read(mask, I32), scope.read(source, I1 if name == "vote" else I32)
    scope.write(target, warp_collectives.reduce_across_lanes(scope.b, f"{name}.sync", kind, *operands))


def _elect(scope: Scope, statement: Statement) -> None:
    targets, mask = statement.operands
    members = scope.read(mask, I32)
    leader = scope.b.pure(numerics.trailing_zeros, I32, members)
    scope.write_all(targets, (leader, warp_collectives.elect(scope.b, members)))


def _multiply(statement: Statement, sign: int = 1, transpose_a: bool = False, transpose_b: bool = False) -> Multiply:
    ((m, n, k),) = re.findall(r"m(\d+)n(\d+)k(\d+)", ".".join(statement.parts))
    d, a, b, *c = (part for part in statement.parts if part in OPERAND_TYPES or part in ACCUMULATOR_TYPES)
    if c not in ([], [d]) or statement.has("sp"):
        raise ValueError(statement)
    types = OPERAND_TYPES[a], OPERAND_TYPES[b], ACCUMULATOR_TYPES[d]
    return Multiply(int(m), int(n), int(k), *types, sign, transpose_a, transpose_b, statement.has("satfinite"))


def _mma(scope: Scope, statement: Statement) -> None:
    multiply, (d, a, b, c) = _multiply(statement), statement.operands
    if ".row.col." not in ".".join(statement.parts) or multiply.n != 8:
        raise ValueError(statement)
    register = F64 if multiply.a == F64 else I32
    c_registers = scope.read_all(c, multiply.d if multiply.d.itemsize >= 4 else I32)
    a_registers, b_registers = scope.read_all(a, register), scope.read_all(b, register)
    scope.write_all(d, tensor_cores.mma(scope.b, multiply, a_registers, b_registers, c_registers))


def _wgmma(scope: Scope, statement: Statement) -> None:
    d, a, descriptor_b, keep, *rest = statement.operands
    scale_a, scale_b, *transposes = map(scope.constant, rest or ("1", "1"))
    is_16_bit = _multiply(statement).a.itemsize == 2
    if len(transposes) != (0 if not is_16_bit else 1 if isinstance(a, tuple) else 2):
        raise ValueError(statement)
    transpose_a, transpose_b = [0, 0, *transposes][-2:]
    multiply = _multiply(statement, scale_a * scale_b, bool(transpose_a), bool(transpose_b))
    left = scope.read_all(a, I32) if isinstance(a, tuple) else scope.read(a, I64)
    accumulators = scope.accumulators(d, multiply.d if multiply.d.itemsize == 4 else I32)
    results = tensor_cores.wgmma(
        scope.b, multiply, accumulators, left, scope.read(descriptor_b, I64), scope.read(keep, I1)
    )
    scope.write_all(d, results)


INSTRUCTIONS: dict[str, Handler] = {
    "ld": _load,
    "st": _store,
    "st.async": _store_async,
    "atom": _atomic,
    "red": _atomic,
    "cvta": _convert_address,
    "mapa": _map_address,
    "createpolicy": lambda scope, s: scope.write(s.operands[0], scope.b.integer(0)),
    "mbarrier.init": _mbarrier_init,
    "mbarrier.inval": lambda scope, s: synchronisation.mbarrier_invalidate(
        scope.b, _shared_address(scope, s, s.operands[0])
    ),
    "mbarrier.arrive": _mbarrier_update,
    "mbarrier.expect_tx": _mbarrier_update,
    "mbarrier.try_wait": _mbarrier_wait,
    "mbarrier.test_wait": _mbarrier_wait,
    "bar": _barrier,
    "barrier": _barrier,
    "bar.warp.sync": lambda scope, s: synchronisation.sync_warp(scope.b, scope.read(s.operands[0], I32)),
    "barrier.cluster.arrive": lambda scope, s: synchronisation.cluster_arrive(scope.b, relaxed=s.has("relaxed")),
    "barrier.cluster.wait": lambda scope, s: synchronisation.cluster_wait(scope.b),
    "fence.proxy.async": lambda scope, s: synchronisation.fence_proxy(scope.b, _space(s)),
    "setmaxnreg": lambda scope, s: synchronisation.set_register_limit(scope.b, scope.constant(s.operands[0])),
    "cp.async.ca": _copy_async,
    "cp.async.cg": _copy_async,
    "cp.async.commit_group": lambda scope, s: async_copies.commit_group(scope.b, COPY),
    "cp.async.wait_group": lambda scope, s: async_copies.wait_for_copies(scope.b, scope.constant(s.operands[0])),
    "cp.async.wait_all": _wait_for_all_copies,
    "cp.async.mbarrier.arrive": lambda scope, s: async_copies.arrive_after_copies(
        scope.b, _shared_address(scope, s, s.operands[0]), counted=s.has("noinc")
    ),
    "cp.async.bulk.tensor": _copy_tensor,
    "cp.async.bulk.commit_group": lambda scope, s: async_copies.commit_group(scope.b, BULK_STORE),
    "cp.async.bulk.wait_group": lambda scope, s: async_copies.wait_for_stores(
        scope.b, scope.constant(s.operands[0]), reads_only=s.has("read")
    ),
    "ldmatrix": _move_matrices,
    "stmatrix": _move_matrices,
    "shfl.sync": _shuffle,
    "vote.sync": _reduce_across_lanes,
    "redux.sync": _reduce_across_lanes,
    "elect.sync": _elect,
    "mma.sync": _mma,
    "wgmma.mma_async": _wgmma,
    "wgmma.fence": lambda scope, s: tensor_cores.wgmma_fence(scope.b),
    "wgmma.commit_group": lambda scope, s: tensor_cores.wgmma_commit(scope.b),
    "wgmma.wait_group": lambda scope, s: tensor_cores.wgmma_wait(scope.b, scope.constant(s.operands[0])),
    "trap": lambda scope, s: calls.trap(scope.b),
    "fence": _fence,
    "membar": _fence,
    **dict.fromkeys(("griddepcontrol", "nanosleep", "prefetch", "cp.async.bulk.prefetch"), _ignore),
}
