"""The tests' end of the connection, which trusts nothing that the program sends.

It decides every comparison with a value of the tests itself, and tells the program no expected
value. This file runs in the sandbox.
"""

from __future__ import annotations

import builtins
import io
import os
import sys

# A test may replace this in its module with a mock.
from os import getcwd

from deepspeed_rl.sandbox.connection import (
    ARITHMETIC,
    IN_PLACE,
    ORDERINGS,
    UNARY_OPERATIONS,
    Connection,
    Handle,
    find_member,
    import_owner,
)
from deepspeed_rl.sandbox.live_values import LiveValues
from deepspeed_rl.sandbox.values import COMPARING_METHODS, PLAIN_TYPES, is_enum_member

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any, NoReturn

_ALWAYS_WATCHED = (
    "sys.stdin",
    "sys.stdout",
    "sys.stderr",
    "builtins.input",
    "builtins.print",
    "builtins.open",
)
_NOT_A_VALUE = "The program gave an object of its own where a test needs a plain value."
_OFFERED_OPERATIONS = (*UNARY_OPERATIONS, "call", "getitem", "contains", "enter", "exit", "await")
# The program may use the public attributes of the tests' objects of these modules' classes.
_OFFERED_MODULES = ("__main__", "tempfile", "re", "queue", "random", "requests.models")


class ProgramStopIteration(Exception):
    """Stands for the program's `StopIteration`, which the tests catch only by that name.

    The real one would end a loop such as `all(map(function, cases))` as if every case had passed.
    """

    @property
    def value(self) -> object:
        return self.args[0] if self.args else None


def _attach_handle(copy: Any, handle: Handle, connection: Connection) -> object:
    """Returns a value that compares as the copy does, and has the handle's other attributes."""
    if not issubclass(type(copy), int | str | tuple):
        raise TypeError("It is not a copy.")

    def build_operator(name: str) -> Callable[[object, object], object]:
        def apply(self: object, other: object) -> object:
            # The program learns no operand of the tests' own.
            other_handle = connection.find_handle(other)
            if other_handle is not None:
                return connection.apply(name, handle, other_handle)
            return getattr(copy, f"__{name}__", lambda _: NotImplemented)(other)

        return apply

    members: dict[str, Any] = {f"__{name}__": build_operator(name) for name in ARITHMETIC}
    members |= {
        "__getattr__": lambda _, name: getattr(handle, name),
        "__repr__": lambda _: repr(handle),
        "__str__": lambda _: str(handle),
        "__format__": lambda _, spec: format(handle, spec),
        "__deepcopy__": lambda self, _: self,
        "_replace": lambda _, **fields: handle._replace(**fields),
    }
    if isinstance(copy, int):
        # A combination of flags contains each of them.
        members["__contains__"] = lambda _, flag: int(copy) & int(flag) == int(flag)
    # Python's errors quote the class's name, so it must be true of the program's value.
    base = next(base for base in (int, str, tuple) if isinstance(copy, base))
    kind: Any = type(f"<subclass of {base.__name__}>", (type(copy),), members)
    return kind._make(copy) if hasattr(copy, "_fields") else kind(copy)


def _resolve(path: str) -> object:
    module_name, *names = path.split(".")
    value = sys.modules.get(module_name)
    for name in names:
        value = getattr(value, name, None)
    return value


def _read_process_state() -> dict[str, Any]:
    # pytest puts a test's parameters in a variable, and one may be the expected value.
    environ = tuple(item for item in os.environ.items() if not item[0].startswith("PYTEST"))
    return {"folder": getcwd(), "environ": environ}


def _is_class_name(name: str) -> bool:
    return name[:1].isupper() and "_" not in name


def _is_result_dropped(frame: FrameType) -> bool:
    """Returns True if a frame ignores the result of its call, or only takes an attribute of it."""
    instructions = __import__("dis").get_instructions(frame.f_code)
    following = next(item.opname for item in instructions if item.offset > frame.f_lasti)
    return following in ("POP_TOP", "LOAD_METHOD", "LOAD_ATTR")


def _is_record_class(value: object) -> bool:
    """Returns True for a class of the tests that holds only data, such as `ListNode`."""
    if type(value) is not type or value.__module__ != "__main__":
        return False
    if value.__bases__ != (object,) or hasattr(value, "__slots__"):
        return False
    members = vars(value).items()
    return not any(hasattr(member, "__get__") and name[:2] != "__" for name, member in members)


class TesterSide(Connection):
    """The tests' end of the connection.

    Args:
        scope: The tests' globals.
        patched_paths: What the tests may replace with a mock, such as "random.randint". While it
            is replaced, the program sees the replacement too.
        watches_warnings: Whether the program's warnings are repeated in this process.
        fail: Reports the reason for a failure, and ends the process.

    Attributes:
        has_raised_exit: True once the program has raised `SystemExit`.
    """

    def __init__(
        self,
        read_fd: int,
        write_fd: int,
        scope: dict[str, Any],
        patched_paths: list[str],
        watches_warnings: bool,
        fail: Callable[[str], NoReturn],
    ) -> None:
        super().__init__(read_fd, write_fd, sign=1)
        self.has_raised_exit = False
        self._scope = scope
        self._watches_warnings = watches_warnings
        self._fail = fail
        # Only the preamble has run so far, and the program has its own copy of these classes.
        self._preamble_errors = {
            name: value
            for name, value in scope.items()
            if type(value) is type
            and issubclass(value, Exception)
            and value.__module__ == "__main__"
        }
        enum_type = getattr(sys.modules.get("enum"), "EnumMeta", ())
        self._preamble_enums = {
            name: value
            for name, value in scope.items()
            if isinstance(value, enum_type) and value.__module__ == "__main__"
        }
        scope["_type_"] = self._find_type
        scope["_stopped_"] = ProgramStopIteration
        for path in patched_paths:
            import_owner(path)
        self._originals = {path: _resolve(path) for path in (*_ALWAYS_WATCHED, *patched_paths)}
        self._process_state = _read_process_state()
        self._is_seeded = False
        self._scope_size = 0
        self._record_classes: dict[str, type] = {}
        self._live = LiveValues(self._ids)
        # These are the methods that may keep an argument, and the objects whose methods do not.
        self._methods: set[int] = set()
        self._namespaces: set[int] = set()
        # These hold the copies of the program's named tuples and members, by the handle's key,
        # and the handles, by the copy's id.
        self._copies: dict[int, object] = {}
        self._originals_of_copies: dict[int, Handle] = {}
        # The operators of an instance that a test has built by its class's name are under test.
        self._instances: set[int] = set()
        # These were instances until the program sent them back in the latest operation.
        self._returned_instances: set[int] = set()
        # These result from an instance and what may be an expected number.
        self._differences: set[int] = set()
        # These are the program's variables that the tests read, with its module and their values.
        self._variables: dict[str, tuple[Handle, object]] = {}

    def load_program(self) -> tuple[Any, tuple[str, ...]]:
        """Runs the program. Returns the handle of its module, and the names that it defines."""
        module, names = super().apply("load")
        if not isinstance(module, Handle):
            self.abort("the program sent something that is not a module")
        self._namespaces.add(module._key_)
        return module, tuple(names)

    def bind_global(self, module: Handle, name: str) -> None:
        """Gives the tests a global of the program. One that holds data follows each call."""
        value = self._scope[name] = getattr(module, name)
        if not callable(value):
            self._variables[name] = (module, value)

    def _update_variables(self) -> None:
        for name, (module, value) in self._variables.items():
            # A value that the tests have assigned is theirs, and may be an expected one.
            if self._scope.get(name, self) is not value:
                continue
            for current in self._forward("variable", module, name):
                self._scope[name] = current
                self._variables[name] = (module, current)
                self._live.keep_state(current)

    def share_random_state(self) -> None:
        """Has the next request carry the state of the random generators. None comes back."""
        self._is_seeded = True

    def abort(self, reason: str) -> NoReturn:
        self._fail(reason)

    def is_record(self, value: object) -> bool:
        if not _is_record_class(type(value)):
            return False
        # A class that a test defines within a function is not among the globals.
        self._record_classes[type(value).__name__] = type(value)
        return True

    def create_record(self, class_name: str) -> object:
        return object.__new__(self._record_classes[class_name])

    def find_handle(self, value: object) -> Handle | None:
        return self._originals_of_copies.get(id(value), super().find_handle(value))

    def find_hash(self, handle: Handle) -> int:
        return self._forward("hash", handle)

    def encode_special(self, value: Any) -> list[Any] | None:
        name = type(value).__name__
        if is_enum_member(value) and self._preamble_enums.get(name) is type(value):
            number = value._value_ if type(value._value_) is int else None
            return ["member", name, value._name_, number]
        if id(value) in self._originals_of_copies:
            return self.encode_reference(self._originals_of_copies[id(value)])
        return None

    def encode_reference(self, value: Any) -> list[Any]:
        is_builtin = type(value) is type(len) or type(value) is type
        name = value.__name__ if is_builtin else ""
        if is_builtin and getattr(builtins, name, None) is value:
            # The program gets its own `eval` or `open`, and no way to call ours.
            return ["builtin", name]
        return super().encode_reference(value)

    def may_suppress(self, error: BaseException | None) -> bool:
        if not isinstance(error, Exception) or isinstance(error, AssertionError):
            return False
        # Only an error that the test raised on purpose may vanish. With one of its own, the
        # program could skip the assertions in the block.
        frames = error.__traceback__
        while frames and frames.tb_next:
            frames = frames.tb_next
        if frames is None or frames.tb_frame.f_globals is not self._scope:
            return False
        code = frames.tb_frame.f_code
        return __import__("opcode").opname[code.co_code[frames.tb_lasti]] == "RAISE_VARARGS"

    def find_error_class(self, module: str, name: str) -> type | None:
        if module == "solution":
            return self._preamble_errors.get(name)
        return super().find_error_class(module, name)

    def _decode_subclass(self, reference: list[Any], copy: Any, member: list[Any]) -> object:
        """Decodes a named tuple or an enum's member."""
        handle = self.decode_reference(*reference)
        if not isinstance(handle, Handle):
            raise TypeError("It is not a handle.")
        if member and member[0] in self._preamble_enums:
            value = find_member(self._preamble_enums[member[0]], *member[1:])
        elif copy is None:
            return handle
        elif handle._key_ in self._copies:
            return self._copies[handle._key_]
        else:
            value = _attach_handle(self._decode(copy), handle, self)
            self._copies[handle._key_] = value
        self._originals_of_copies[id(value)] = handle
        return value

    def _find_type(self, function: Any, value: object, *more: object) -> object:
        """Stands for the tests' `type(value)` or, if `function` is None, `value.__class__`."""
        handle = self.find_handle(value)
        # A member of the prompt's enum has a handle too, but its class is the tests' own.
        if (
            handle is None
            or is_enum_member(value)
            or (function is not None and function is not type)
        ):
            return value.__class__ if function is None else function(value, *more)
        kind = self._forward("type", handle)
        if not isinstance(kind, Handle):
            return Handle  # An object of the program's must not pass for a plain value.
        is_library = self._forward("getattr", kind, "__module__") != "solution"
        return handle._class_ if is_library and handle._class_ is not Handle else kind

    def decode_reference(self, tag: str, *fields: Any) -> Any:
        if tag == "subclass":
            return self._decode_subclass(*fields)
        if tag in ("handle", "error class") and fields[0] in self._instances:
            # A method could return `self` where a test expects a number.
            self._instances.remove(fields[0])
            self._returned_instances.add(fields[0])
        return super().decode_reference(tag, *fields)

    def get_context(self, operation: str) -> Any:
        if operation in ("state", "compare", "fields", "hash"):
            # Filling a dict hashes and compares its keys, and a half-filled dict must not be sent.
            return None
        if operation == "variable":
            # The call before it has just brought both sides into step.
            return None
        if len(self._scope) != self._scope_size:
            self._scope_size = len(self._scope)
            for value in filter(_is_record_class, self._scope.values()):
                self._record_classes[value.__name__] = value
        patches = []
        for path, original in self._originals.items():
            current = _resolve(path)
            if original is not None and current is not original and current != original:
                patches.append((path, current))
        changes = tuple(self._collect_changes().items())
        record_names = tuple(self._record_classes)
        return record_names, changes, tuple(patches), self._watches_warnings, self._live.collect()

    def _collect_changes(self) -> dict[str, Any]:
        state = _read_process_state()
        changes = {key: value for key, value in state.items() if value != self._process_state[key]}
        self._process_state = state
        if self._is_seeded and "random" in sys.modules:
            changes["random"] = sys.modules["random"].getstate()
        if self._is_seeded and "numpy.random" in sys.modules:
            changes["numpy"] = sys.modules["numpy.random"].get_state()
        self._is_seeded = False
        return changes

    def apply(self, operation: str, *operands: Any) -> Any:
        """Does to a handle what a test asks for, unless the program would decide a comparison."""
        target = operands[0]
        if operation == "eq":
            return self._are_equal(*operands)
        if operation == "contains" and not self._is_instance(target):
            return any(item == operands[1] for item in target)
        if operation in (*ARITHMETIC, *IN_PLACE, *ORDERINGS):
            return self._apply_operator(operation, *operands)
        if operation in ("abs", "round", "float", "index") and target._key_ in self._differences:
            raise TypeError(_NOT_A_VALUE)
        is_comparing = operation == "getattr" and operands[1] in COMPARING_METHODS
        self._returned_instances.clear()
        result = self._forward(operation, *operands)
        if isinstance(result, Handle) and result._key_ in self._returned_instances:
            # No test takes these for a result: `with bag as bag`, or a statement `bag.add(1)`.
            is_protocol = operation in ("enter", "iter") and result is target
            if is_protocol or (operation == "call" and _is_result_dropped(sys._getframe(2))):
                self._instances.add(result._key_)
        if operation in ("call", "await", "getitem", "next", "enter"):
            self._live.watch_result(result)
        if operation == "call" and target._key_ in self._methods:
            # A method may return a container of its object, which a later call changes.
            self._live.keep_result(result)
        if is_comparing and callable(result) and not self._is_instance(target):
            self.abort(f"the program returned an object of its own, with .{operands[1]}()")

        if operation == "getattr":
            # A function must not become a class by having a class's name as well.
            if isinstance(result, Handle) and _is_class_name(result._name_ or "Unnamed"):
                object.__setattr__(result, "_name_", operands[1])
            if isinstance(result, Handle) and target._key_ not in self._namespaces:
                self._methods.add(result._key_)
            self._live.keep_state(result)
        elif operation == "setattr":
            self._live.keep_state(operands[2])
        elif operation == "setitem":
            self._live.keep_arguments(operands[2])
        elif operation == "call" and isinstance(result, Handle):
            if _is_class_name(target._name_):
                self._instances.add(result._key_)
            if target._name_ == "Solution" and operands[1:] == ((), ()):
                # LeetCode's class only holds functions, whose arguments may be large.
                self._namespaces.add(result._key_)
            self._live.keep_state(operands[1:])
        elif operation == "call" and target._key_ in self._methods:
            self._live.keep_arguments(operands[1:])
        return result

    def perform(self, operation: str, operands: tuple[Any, ...], context: Any) -> Any:
        """Lets the program use what a test has passed, and reach nothing else through it."""
        target = operands[0]
        if operation == "warn" and self._watches_warnings and issubclass(type(target), Warning):
            return __import__("warnings").warn_explicit(target, type(target), "program.py", 1)
        if self._exported.get(id(target)) is not target:
            self.abort("the program asked for something that it was not given")
        if operation == "eq":
            return target is operands[1]
        if operation in ("getattr", "setattr"):
            if not self._is_offered(target, operands[1], is_write=operation == "setattr"):
                raise AttributeError(operands[1])
        elif operation not in _OFFERED_OPERATIONS:
            raise TypeError(f"An object of the tests does not offer {operation}.")
        return super().perform(operation, operands, context)

    def _is_offered(self, target: object, name: object, is_write: bool) -> bool:
        if type(name) is not str:
            return False
        if name.startswith("_"):
            return name in ("__name__", "__doc__") and not is_write
        if is_write and (hasattr(type(target), name) or name.startswith("assert")):
            return False
        # The public attributes of some objects, such as a generator, lead to the tests' globals.
        module = type(target).__module__
        if module == "unittest.mock":
            return not hasattr(type(target), name)
        return module in _OFFERED_MODULES or isinstance(target, io.IOBase)

    def _forward(self, operation: str, *operands: Any) -> Any:
        try:
            return super().apply(operation, *operands)
        except SystemExit:
            self.has_raised_exit = True
            raise
        except StopIteration as error:
            if operation == "next" or operands[0]._name_ in ("next", "send"):
                raise
            raise ProgramStopIteration(*error.args) from error
        finally:
            if operation in ("call", "await", "next", "enter", "exit"):
                self._update_variables()

    def _is_instance(self, value: object) -> bool:
        return isinstance(value, Handle) and value._key_ in self._instances

    def _are_equal(self, handle: Handle, other: object) -> bool:
        if handle is other:
            return True
        if not isinstance(other, Handle):
            is_container = isinstance(other, list | dict | set | tuple)
            if is_container and self._have_equal_states(handle, other):
                return True
            return self._wraps(handle, other)
        # The program has made both operands, so its `__eq__` learns no value of the tests.
        verdict = self._forward("compare", handle, other)
        # Its copies of the tests' records lack their `__eq__`.
        if verdict is True or (verdict is False and not self._record_classes):
            return verdict
        are_equal = self._have_equal_states(handle, other)
        if verdict is not False and not are_equal:
            self.abort("the program gave an object whose __eq__ accepts other values too")
        return are_equal

    def _wraps(self, handle: Handle, value: object) -> bool:
        """Decides a comparison such as `Meters(5) == 5` or `Point(1, 2) == (1, 2)`.

        The program's `__eq__` is only asked about a value that its attributes already hold.
        """
        if type(value) not in PLAIN_TYPES.values() or value is None:
            return False
        fields = self._forward("fields", handle)
        if type(fields) is not tuple or not fields or any(isinstance(x, Handle) for x in fields):
            return False
        own: Any = fields[0] if len(fields) == 1 else fields
        if type(own) is tuple and type(value) is list:
            own = list(own)
        if type(own) not in PLAIN_TYPES.values() or own != value:
            return False
        return self._forward("compare", handle, own) is True

    def _have_equal_states(self, handle: Handle, other: object) -> bool:
        state = self._forward("state", handle)
        if state is None or isinstance(state, Handle):
            return False
        return state == (self._forward("state", other) if isinstance(other, Handle) else other)

    def _apply_operator(self, operation: str, left: object, right: object) -> Any:
        # An operand that comes back as the result, as in `+=`, is no instance after the request.
        has_instance = self._is_instance(left) or self._is_instance(right)
        is_product = operation in ("mul", "imul")
        is_under_test = is_product or has_instance
        has_plain_operand = not (isinstance(left, Handle) and isinstance(right, Handle))
        if operation in ORDERINGS and is_under_test and type(right) in (int, float, str):
            # A test may expect an error, which must be the program's. An empty value tells nothing.
            self._forward(operation, left, type(right)())
            self.abort(_NOT_A_VALUE)
        # Otherwise `abs(result - expected) < 1e-6` would be the program's to decide.
        if has_plain_operand and (operation in ORDERINGS or not is_under_test):
            raise TypeError(_NOT_A_VALUE)
        result = self._forward(operation, left, right)
        if not isinstance(result, Handle):
            if has_plain_operand:
                # An error would pass a test that expects one.
                self.abort(_NOT_A_VALUE)
            return result
        if has_instance:
            self._instances.add(result._key_)
        if has_plain_operand and not is_product:
            self._differences.add(result._key_)
        return result
