"""Parses pickles as data. Nothing that a pickle names is imported or called.

`pickle.Unpickler` with a restricted `find_class` is not enough: it sizes its memo by an index from
the file, hashes arbitrarily nested tuples, and sets attributes on whatever `find_class` returns.
"""

import pickletools
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import IO, Any

MAX_OPERATION_COUNT = 5_000_000  # A tensor takes about 35.

_LITERAL_OPCODES = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "BINBYTES", "SHORT_BINBYTES", "BINBYTES8"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8", "BYTEARRAY8"),
}
_CONSTANT_OPCODES = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}


@dataclass(eq=False, repr=False)
class Placeholder:
    """An object that the pickle describes and that was not constructed.

    Attributes:
        name: The qualified name of the class or function, such as `argparse.Namespace`.
        arguments: The arguments of the call, or None for a reference to the class itself.
        state: The value for `__setstate__`, which is usually the object's `__dict__`.
        items: The entries of a subclass of `dict`.
        elements: The elements of a subclass of `list`, or of a set.
    """

    name: str
    arguments: tuple[Any, ...] | None = None
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<{self.name}>"


class PickleParser:
    """Builds the scalars, tuples, lists and dicts of a pickle, and a `Placeholder` for the rest.

    The result may share objects and contain cycles. Python 2 strings are decoded as Latin-1.
    Subclasses override `build_object` and `load_persistent_id`.
    """

    def __init__(self) -> None:
        self._operation_count = 0
        self._stack: list[Any] = []
        self._marked_stacks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}

    def parse(self, stream: IO[bytes]) -> Any:
        """Return the value of the pickle at the position of `stream`, and advance past it.

        Raises:
            ValueError: The pickle is malformed or exceeds `MAX_OPERATION_COUNT`.
        """
        self._stack = []
        self._marked_stacks = []
        self._memo = {}
        try:
            for opcode, argument, _ in pickletools.genops(stream):
                self._count_operations(1)
                self._execute(opcode.name, argument)
            return self._stack.pop()
        except (AttributeError, LookupError, OverflowError, TypeError) as error:
            raise ValueError("the pickle is malformed") from error

    def build_object(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """Return the value that represents the call `name(*arguments)`."""
        if name != "collections.OrderedDict":
            return Placeholder(name, arguments)
        pairs = arguments[0] if arguments else []  # Python 2 passes the items as an argument.
        self._count_operations(len(pairs))
        return OrderedDict((_convert_key(key), value) for key, value in pairs)

    def load_persistent_id(self, identifier: Any) -> Any:
        """Return the value of an object that is stored outside the pickle."""
        raise ValueError("the pickle refers to external data")

    def _count_operations(self, count: int) -> None:
        self._operation_count += count
        if self._operation_count > MAX_OPERATION_COUNT:
            raise ValueError(f"the pickle exceeds the limit of {MAX_OPERATION_COUNT:,} operations")

    def _pop_to_mark(self) -> list[Any]:
        values = self._stack
        self._stack = self._marked_stacks.pop()
        return values

    def _pop(self, count: int) -> list[Any]:
        return [self._stack.pop() for _ in range(count)][::-1]

    def _execute(self, opcode: str, argument: Any) -> None:
        match opcode:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[_convert_key(argument)] = self._stack[-1]
            case "MEMOIZE":
                self._memo[len(self._memo)] = self._stack[-1]
            case "MARK":
                self._marked_stacks.append(self._stack)
                self._stack = []
            case "POP" if self._stack:
                self._stack.pop()
            case "POP" | "POP_MARK":
                self._pop_to_mark()
            case "APPEND" | "APPENDS" | "ADDITEMS":
                values = self._pop(1) if opcode == "APPEND" else self._pop_to_mark()
                target = self._stack[-1]
                (target.elements if isinstance(target, Placeholder) else target).extend(values)
            case "SETITEM" | "SETITEMS":
                values = self._pop(2) if opcode == "SETITEM" else self._pop_to_mark()
                target = self._stack[-1]
                _set_items(target.items if isinstance(target, Placeholder) else target, values)
            case "BUILD":
                state = self._stack.pop()
                _set_state(self._stack[-1], state)
            case _:
                value = self._build_value(opcode, argument)  # It may replace self._stack.
                self._stack.append(value)

    def _build_value(self, opcode: str, argument: Any) -> Any:
        if opcode in _LITERAL_OPCODES:
            return argument
        if opcode in _CONSTANT_OPCODES:
            return _CONSTANT_OPCODES[opcode]
        match opcode:
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[argument]
            case "DUP":
                return self._stack[-1]
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                return tuple(self._pop(int(opcode[-1])))
            case "TUPLE":
                return tuple(self._pop_to_mark())
            case "EMPTY_LIST":
                return []
            case "LIST":
                return self._pop_to_mark()
            case "EMPTY_DICT":
                return {}
            case "DICT":
                return _set_items({}, self._pop_to_mark())
            case "EMPTY_SET":
                return Placeholder("builtins.set", ())
            case "FROZENSET":
                return Placeholder("builtins.frozenset", (), elements=self._pop_to_mark())
            case "GLOBAL":
                return Placeholder(argument.replace(" ", "."))
            case "STACK_GLOBAL":
                module, name = self._pop(2)
                return Placeholder(".".join((module[:200], name[:200])))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                function, arguments, *_ = self._pop(3 if opcode == "NEWOBJ_EX" else 2)
                if not isinstance(arguments, tuple):
                    raise TypeError("the arguments of a call must be a tuple")
                return self.build_object(function.name, arguments)
            case "BINPERSID":
                return self.load_persistent_id(self._stack.pop())
        raise ValueError(f"the pickle uses the unsupported opcode {opcode}")


def _convert_key(key: Any) -> Any:
    """Replace a key whose hash may be slow, recursive or colliding by a `Placeholder`."""
    parts = key if isinstance(key, tuple) and len(key) <= 8 else (key,)
    if any(
        isinstance(part, tuple) or (isinstance(part, int) and part.bit_length() > 60)
        for part in parts
    ):
        return Placeholder(f"builtins.{type(key).__name__}", (key,))
    return key


def _set_items(target: Any, keys_and_values: list[Any]) -> Any:
    if not isinstance(target, dict):
        raise TypeError("only a dict has items")
    for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True):
        target[_convert_key(key)] = value
    return target


def _set_state(target: Any, state: Any) -> None:
    if isinstance(target, Placeholder):
        target.state = state
    elif isinstance(target, OrderedDict) and isinstance(state, dict) and "_metadata" in state:
        vars(target)["_metadata"] = state["_metadata"]  # Module versions, for load_state_dict.
