"""Which instructions of a function can reach Python state, and where their operands lie."""

import dis
import functools
import types
from typing import Any, NamedTuple


class Access(NamedTuple):
    """What an instruction does, with its constant argument and its range of the frame's slots."""

    action: str
    argument: Any
    begin: int
    end: int


def _table(**actions: dict[int, str]) -> dict[str, tuple[str, int]]:
    return {
        name: (action, count)
        for action, names_by_count in actions.items()
        for count, names in names_by_count.items()
        for name in names.split()
    }


# The instructions of Python 3.11 to 3.13, by action and by their number of operands.
_ACTIONS = _table(
    load_global={0: "LOAD_GLOBAL LOAD_NAME LOAD_FROM_DICT_OR_GLOBALS"},
    store_global={0: "STORE_GLOBAL"},
    delete_global={0: "DELETE_GLOBAL"},
    load_cell={0: "LOAD_DEREF LOAD_CLASSDEREF LOAD_FROM_DICT_OR_DEREF"},
    store_cell={0: "STORE_DEREF"},
    delete_cell={0: "DELETE_DEREF"},
    load_attribute={1: "LOAD_ATTR LOAD_METHOD IMPORT_FROM"},
    load_super_attribute={1: "LOAD_SUPER_ATTR"},
    store_attribute={1: "STORE_ATTR"},
    delete_attribute={1: "DELETE_ATTR"},
    load_item={2: "BINARY_SUBSCR"},
    load_slice={3: "BINARY_SLICE"},
    store_item={3: "STORE_SUBSCR"},
    delete_item={2: "DELETE_SUBSCR"},
    contains={2: "CONTAINS_OP"},
    identify={2: "IS_OP"},
    measure={
        1: "TO_BOOL UNARY_NOT GET_LEN JUMP_IF_TRUE_OR_POP JUMP_IF_FALSE_OR_POP POP_JUMP_IF_TRUE "
        "POP_JUMP_IF_FALSE POP_JUMP_FORWARD_IF_TRUE POP_JUMP_FORWARD_IF_FALSE "
        "POP_JUMP_BACKWARD_IF_TRUE POP_JUMP_BACKWARD_IF_FALSE"
    },
    iterate={
        1: "GET_ITER GET_YIELD_FROM_ITER UNPACK_SEQUENCE UNPACK_EX LIST_EXTEND SET_UPDATE "
        "DICT_UPDATE DICT_MERGE BEFORE_WITH BEFORE_ASYNC_WITH GET_AWAITABLE GET_AITER "
        "CALL_INTRINSIC_1 UNARY_POSITIVE UNARY_NEGATIVE UNARY_INVERT",
        2: "MATCH_KEYS",
        4: "STORE_SLICE",
    },
    consume={1: "FORMAT_VALUE FORMAT_SIMPLE CONVERT_VALUE", 2: "COMPARE_OP FORMAT_WITH_SPEC"},
    operate={2: "BINARY_OP"},
    match_class={3: "MATCH_CLASS"},
    make_function={1: "MAKE_FUNCTION"},
    hand_back={1: "RETURN_VALUE YIELD_VALUE"},
    call={2: "PRECALL" if "PRECALL" in dis.opmap else "CALL"},
    call_with_names={3: "CALL_KW"},
    call_unpacking={3: "CALL_FUNCTION_EX"},
)
_FINAL = {"RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE"}
_UNCONDITIONAL = {"JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
_JUMPS = frozenset(dis.hasjrel)


def _stack_depths(listing: dis.Bytecode, instructions: list[dis.Instruction]) -> dict[int, int]:
    """Before each instruction that can be reached, by its position."""
    positions = {instruction.offset: i for i, instruction in enumerate(instructions)}
    handlers = listing.exception_entries  # type: ignore[attr-defined]
    waiting = [(0, 0)] + [(positions[h.target], h.depth + h.lasti + 1) for h in handlers]
    depths: dict[int, int] = {}
    while waiting:
        position, depth = waiting.pop()
        while position not in depths:
            depths[position], now = depth, instructions[position]
            if now.opcode in _JUMPS:
                jumped = depth + dis.stack_effect(now.opcode, now.arg, jump=True)
                waiting.append((positions[now.argval], jumped))
            if now.opname in _FINAL or now.opname in _UNCONDITIONAL:
                break
            depth += dis.stack_effect(now.opcode, now.arg, jump=False)
            # A generator starts with the value that it is sent.
            position, depth = position + 1, 1 if now.opname == "RETURN_GENERATOR" else depth
    return depths


def _more_operands(instruction: dis.Instruction) -> int:
    argument = instruction.arg or 0
    if instruction.opname == "FORMAT_VALUE":
        return argument >> 2
    if instruction.opname == "CALL_FUNCTION_EX":
        return argument & 1
    return argument if instruction.opname in ("PRECALL", "CALL", "CALL_KW") else 0


@functools.lru_cache(maxsize=4096)
def accesses_of(code: types.CodeType) -> dict[int, Access]:
    """By the offset of each instruction."""
    listing = dis.Bytecode(code)
    instructions = list(listing)
    variables = len({*code.co_varnames, *code.co_cellvars}) + len(code.co_freevars)
    accesses = {}
    for position, depth in _stack_depths(listing, instructions).items():
        now, first = instructions[position], position
        if now.opname not in _ACTIONS:
            continue
        while instructions[first - 1].opname == "EXTENDED_ARG":
            first -= 1
        (action, count), argument, end = _ACTIONS[now.opname], now.argval, variables + depth
        if action.endswith("_cell"):
            count, end = 1, (now.arg or 0) + 1
        elif action == "call":
            before = instructions[first - 1]
            argument = code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()
        elif action == "operate":
            argument = now.argrepr.endswith("=")
        # Python 3.11 reports a long instruction at its prefix.
        for part in instructions[first : position + 1]:
            accesses[part.offset] = Access(action, argument, end - count - _more_operands(now), end)
    return accesses
