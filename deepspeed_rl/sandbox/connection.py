"""The requests and replies between the tests' process and the program's.

A value that cannot be copied stays where it is, and the other side gets a `Handle`. Either side
may send a request while it answers one, which is how a program calls a function that a test has
passed. This file runs in the sandbox.
"""

from __future__ import annotations

import _thread
import builtins
import operator
import os
import sys

from deepspeed_rl.sandbox.fast_json import dumps, loads
from deepspeed_rl.sandbox.values import PLAIN_TYPES, ValueCodec, set_attributes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn

# These take no operand, so they can tell the program nothing about an expected value.
UNARY_OPERATIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (
        *(bool, len, iter, next, reversed, str, repr, int, float, abs, round, format),
        os.fspath,
    )
} | {name: getattr(operator, name) for name in ("neg", "pos", "invert", "index")}
ARITHMETIC = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("and", "or", "xor", "lshift", "rshift"),
)
IN_PLACE = tuple(f"i{name}" for name in ARITHMETIC)
ORDERINGS = ("lt", "le", "gt", "ge")
_ITEM_OPERATIONS = ("getitem", "setitem", "delitem")
# An exception of these modules is not looked up by name. It could skip a test, or end the tests.
_UNCLAIMABLE_ERRORS = ("unittest", "_pytest", "pytest", "__main__", "solution")
# The built-in exceptions keep these outside their `__dict__`. `name` is left out, since a
# traceback would suggest a similar name from this file.
_ERROR_FIELDS = (
    *("code", "value", "errno", "strerror", "filename", "filename2"),
    *("encoding", "object", "start", "end", "reason"),
    *("msg", "lineno", "offset", "text", "path"),
)
_SENT_MESSAGE = "_sent_message_"

# Values of these packages are copied or compared by the tests, so no handle may pose as one.
_UNCLAIMABLE_PACKAGES = (
    *("builtins", "collections", "numbers", "decimal", "fractions", "datetime", "array", "uuid"),
    *("pathlib", "zoneinfo", "numpy", "pandas", "unittest", "_pytest", "deepspeed_rl"),
)

_OPERATIONS: dict[str, Callable[..., Any]] = {
    **UNARY_OPERATIONS,
    **{
        name: getattr(operator, f"__{name}__")
        for name in (*ARITHMETIC, *IN_PLACE, *ORDERINGS, *_ITEM_OPERATIONS, "contains", "eq")
    },
    "call": lambda function, args, keywords: function(*args, **dict(keywords)),
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "isinstance": isinstance,
    "issubclass": issubclass,
    "type": type,
    "bases": lambda kind: _list_bases(kind),
    "enter": lambda manager: manager.__enter__(),
    "exit": lambda manager, error: manager.__exit__(error and type(error), error, None),
    "await": lambda coroutine: __import__("asyncio").run(coroutine),
}


class Handle:
    """Stands for an object in the other process, and forwards what is done to it.

    This class has the special methods that every object has. A subclass adds those of the object's
    own class, so that `callable`, `hasattr` and `isinstance(x, Sized)` answer as they would for it.
    """

    __slots__ = ("_class_", "_connection_", "_has_equality_", "_key_", "_name_")
    _class_: type
    _connection_: Connection
    _has_equality_: bool
    _key_: int
    _name_: str

    def __init__(self, connection: Connection, key: int, has_equality: bool, kind: type) -> None:
        object.__setattr__(self, "_class_", kind)
        object.__setattr__(self, "_connection_", connection)
        object.__setattr__(self, "_has_equality_", has_equality)
        object.__setattr__(self, "_key_", key)
        object.__setattr__(self, "_name_", "")

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Lets a test check for a library's class, as in `isinstance(result, plt.Axes)`."""
        return type(self) if self._class_ is Handle else self._class_

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self._connection_.apply("getattr", self, "__doc__")

    @property
    def __bases__(self) -> tuple[type, ...]:
        """Lets a test check for a library's base, as in `issubclass(Color, Enum)`."""
        return (_find_class(self._connection_.apply("bases", self)), object)

    def __getattr__(self, name: str) -> Any:
        # Libraries look for hooks such as `__array_ufunc__`, which would decide a comparison.
        if name.startswith(("__", "_pytest")) and name != "__name__":
            is_from_tests = sys._getframe(1).f_code.co_filename == "<tests>"
            # A class has its instances' special methods as plain attributes.
            is_offered = name in ("__dict__", "__members__") or name in _OPTIONAL_METHODS
            if not is_offered or not is_from_tests:
                raise AttributeError(name)
        return self._connection_.apply("getattr", self, name)

    def __instancecheck__(self, value: object) -> bool:
        own = self._connection_.find_handle(value)
        return own is not None and self._connection_.apply("isinstance", own, self)

    def __subclasscheck__(self, kind: object) -> bool:
        return isinstance(kind, Handle) and self._connection_.apply("issubclass", kind, self)

    def __hash__(self) -> int:
        return self._connection_.find_hash(self) if self._has_equality_ else self._key_


def _build_method(operation: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Handle, *operands: Any) -> Any:
        ordered = (*operands, self) if is_reflected else (self, *operands)
        return self._connection_.apply(operation, *ordered)

    return method


def _call(self: Handle, /, *args: Any, **keywords: Any) -> Any:
    return self._connection_.apply("call", self, args, tuple(keywords.items()))


def _exit(self: Handle, kind: object, error: BaseException | None, traceback: object) -> bool:
    is_handled = self._connection_.apply("exit", self, error)
    # The other side must not swallow a failed assertion, or the error of a wrong result.
    return bool(is_handled) and self._connection_.may_suppress(error)


_COMMON_OPERATIONS = ("str", "repr", "format", "eq", "setattr", "delattr", *ORDERINGS)
for _name in _COMMON_OPERATIONS:
    setattr(Handle, f"__{_name}__", _build_method(_name))

_OPTIONAL_METHODS: dict[str, Callable[..., Any]] = {
    **{
        f"__{name}__": _build_method(name)
        for name in (*UNARY_OPERATIONS, *ARITHMETIC, *IN_PLACE, *_ITEM_OPERATIONS)
        if name not in _COMMON_OPERATIONS
    },
    **{f"__r{name}__": _build_method(name, is_reflected=True) for name in ARITHMETIC},
    "__contains__": _build_method("contains"),
    "__enter__": _build_method("enter"),
    "__exit__": _exit,
    "__call__": _call,
    "__hash__": Handle.__hash__,
}
_HANDLE_CLASSES: dict[object, type[Handle]] = {}


def _list_special_methods(value: object) -> dict[str, bool]:
    """Returns the optional methods of a value's class, with False for one that is set to None."""
    methods = {
        name: vars(base)[name] is not None
        for base in reversed(type(value).__mro__)
        for name in vars(base).keys() & _OPTIONAL_METHODS.keys()
    }
    if issubclass(type(value), type) and hasattr(value, "__class_getitem__"):
        methods["__class_getitem__"] = True
    return methods


def _get_class_attribute(self: Handle, name: str) -> Any:
    if name in ("__getitem__", "__iter__"):
        raise AttributeError(name)  # `__getattr__` then asks the class itself.
    return object.__getattribute__(self, name)


def _get_handle_class(methods: dict[str, bool], classes: list[list[str]]) -> type[Handle]:
    abstract_bases = tuple(name for module, name in classes if module == "collections.abc")
    key = (frozenset(methods.items()), abstract_bases)
    if key not in _HANDLE_CLASSES:
        members: dict[str, object] = {
            name: method if methods[name] else None
            for name, method in _OPTIONAL_METHODS.items()
            if name in methods
        }
        if "__class_getitem__" in methods:
            # This serves `Stack[int]`. Python would take `__getitem__` alone for a way to iterate.
            members.setdefault("__iter__", None)
            members["__getitem__"] = _OPTIONAL_METHODS["__getitem__"]
            members["__getattribute__"] = _get_class_attribute
        # Every class gets a `__doc__` of its own, which would hide the property.
        members |= {"__slots__": (), "__doc__": vars(Handle)["__doc__"]}
        # Python's errors quote this name, and the feedback must not blame a class of ours.
        _HANDLE_CLASSES[key] = type("<not a plain value>", (Handle,), members)
        for name in abstract_bases:
            # A class is a `Sequence` or a `Mapping` by descent, and not by its methods.
            _get_imported("_collections_abc", name).register(_HANDLE_CLASSES[key])
    return _HANDLE_CLASSES[key]


def _is_error_class(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def _list_error_fields(error: BaseException) -> list[str]:
    built_in = [base for base in type(error).__mro__ if base.__module__ == "builtins"]
    return [name for name in _ERROR_FIELDS if any(name in vars(base) for base in built_in)]


def _build_error_class(name: str, bases: tuple[type, ...]) -> Any:
    """Returns a class whose exceptions can keep the message that the other side has written."""

    def get_message(error: BaseException) -> Any:
        if _SENT_MESSAGE in vars(error):
            return vars(error)[_SENT_MESSAGE]
        return super(error_class, error).__str__()

    error_class: Any = type(name, bases, {"__str__": get_message})
    return error_class


def _build_error(error_class: Any, args: Any, attributes: Any, fields: Any) -> BaseException:
    """Restores an exception without its `__init__`, whose parameters may not be its `args`."""
    is_group = issubclass(error_class, getattr(builtins, "BaseExceptionGroup", ()))
    error = error_class.__new__(error_class, *(args if is_group else ()))
    error.args = args
    set_attributes(error, attributes)
    for name, value in fields:
        if value is not None and name in _list_error_fields(error):
            setattr(error, name, value)
    return error


def _read_message(error: BaseException) -> str | None:
    """Returns None if the class writes it from state that is not sent, as some of numpy's do."""
    try:
        return str(error)
    except Exception:
        return None


def find_member(kind: Any, name: str, value: object) -> Any:
    """Returns an enum's member. A combination of flags has no name of its own."""
    return kind[name] if name in kind.__members__ else kind(value)


def import_owner(path: str) -> Any:
    """Returns the object that has a dotted path's last name, or None if there is none."""
    try:
        return __import__("pkgutil").resolve_name(path.rpartition(".")[0])
    except (ImportError, AttributeError):
        return None


def _get_imported(module: str, name: str) -> Any:
    """Returns a module's attribute, or None. This runs no code, since the other side names it."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def _find_library_error(module: str, name: str) -> type | None:
    error_class = _get_imported(module, name)
    if not _is_error_class(error_class):
        return None
    owners = {base.__module__.partition(".")[0] for base in error_class.__mro__}
    # pytest's outcomes claim to be built-ins, and are not `Exception`s.
    is_plain = issubclass(error_class, Exception) and error_class.__module__ != "builtins"
    return error_class if is_plain and owners.isdisjoint(_UNCLAIMABLE_ERRORS) else None


def _list_classes(value: object) -> list[list[str]]:
    """Returns the module and the name of each class of a value, apart from the program's own."""
    if isinstance(value, type(_ for _ in ())):
        return [["types", "GeneratorType"]]
    return _list_bases(type(value))


def _list_bases(kind: type) -> list[list[str]]:
    bases = kind.__mro__[:-1]
    return [[base.__module__, base.__name__] for base in bases if base.__module__ != "solution"]


def _find_class(classes: list[list[str]]) -> type:
    """Returns the first class that this process has imported, and that a handle may pose as."""
    for module, name in classes:
        kind = _get_imported(module, name)
        if kind is type(_ for _ in ()):
            return kind
        if issubclass(type(kind), type) and kind is not object:
            owners = {base.__module__.partition(".")[0] for base in kind.__mro__[:-1]}
            is_tensor = any(base.__name__ == "Tensor" for base in kind.__mro__)
            if owners.isdisjoint(_UNCLAIMABLE_PACKAGES) and not is_tensor:
                return kind
    return Handle


class Connection(ValueCodec):
    """One end of a pair of pipes. A subclass says what its side allows."""

    def __init__(self, read_fd: int, write_fd: int, sign: int) -> None:
        super().__init__(sign)
        self._reader = os.fdopen(read_fd, "rb")
        self._writer = os.fdopen(write_fd, "wb")
        self._lock = _thread.RLock()  # type: ignore[attr-defined,unused-ignore]
        self._exported: dict[int, Any] = {}
        self._imported: dict[int, Any] = {}
        self._imported_keys: dict[int, int] = {}

    def abort(self, reason: str) -> NoReturn:
        """Ends this process. An exception would not do, since a test could catch it."""
        os._exit(1)

    def may_suppress(self, error: BaseException | None) -> bool:
        return True

    def find_error_class(self, module: str, name: str) -> type | None:
        """Returns this side's class for one of the other side's exceptions, if it has one."""
        return _find_library_error(module, name)

    def find_handle(self, value: object) -> Handle | None:
        """Returns the handle of the other side's object that a value stands for, if any."""
        return value if isinstance(value, Handle) else None

    def find_hash(self, handle: Handle) -> int:
        """Returns the hash of an object that defines `==`. Equal objects must have one hash."""
        return 0

    def get_context(self, operation: str) -> Any:
        """Returns what goes with each request, besides its operands."""
        return None

    def perform(self, operation: str, operands: tuple[Any, ...], context: Any) -> Any:
        """Carries out the other side's request."""
        return _OPERATIONS[operation](*operands)

    def apply(self, operation: str, *operands: Any) -> Any:
        """Has the other side carry out an operation. Returns its result, or raises its error."""
        with self._lock:
            self.send("request", operation, operands, self.get_context(operation))
            kind, result = self.serve()
        if kind == "raise":
            raise result
        return result

    def serve(self) -> tuple[str, Any]:
        """Answers requests until a reply arrives, and returns that."""
        while True:
            (kind, *fields), mutables = self._receive()
            if kind == "return" and fields:
                return kind, fields[0]
            if kind == "raise" and fields and isinstance(fields[0], BaseException):
                return kind, fields[0]
            if kind != "request":
                self.abort("the program sent something that is not a reply")
            try:
                reply = ("return", self.perform(*fields))
            except BaseException as error:
                reply = ("raise", error)
            # The operands go back as well, because they may have been changed in place.
            self.send(*reply, mutables)

    def send(self, *fields: Any) -> None:
        try:
            self._writer.write(dumps(self.encode_message(fields)).encode() + b"\n")
            self._writer.flush()
        except BaseException as error:
            self.abort(f"a value could not be sent to the program ({type(error).__name__})")

    def _receive(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        try:
            line = self._reader.readline()
            if not line:
                self.abort("the program exited")
            (kind, *fields), mutables = self.decode_message(loads(line.decode()))
        except BaseException as error:
            self.abort(f"the program's reply could not be read ({type(error).__name__})")
        return (kind, *fields), mutables

    def encode_reference(self, value: Any) -> list[Any]:
        if id(value) in self._imported_keys:
            return ["yours", self._imported_keys[id(value)]]
        if isinstance(value, BaseException):
            attributes = tuple(item for item in vars(value).items() if item[0][0] != "_")
            fields = tuple((name, getattr(value, name)) for name in _list_error_fields(value))
            state = self._encode((value.args, attributes, fields))
            return ["error", self.encode_reference(type(value)), state, str(value)]
        if isinstance(value, type):
            name = value.__name__
            if PLAIN_TYPES.get(name) is value:
                return ["type", name]
            if _is_error_class(value) and getattr(builtins, name, None) is value:
                return ["builtin error", name]
        self._exported[id(value)] = value
        if _is_error_class(value):
            bases = filter(_is_error_class, value.__bases__)
            path = [value.__module__, value.__name__]
            return ["error class", id(value), path, [*map(self.encode_reference, bases)]]
        tag = "coroutine" if type(value).__name__ == "coroutine" else "handle"
        has_equality = type(value).__eq__ is not object.__eq__
        return [tag, id(value), has_equality, _list_classes(value), _list_special_methods(value)]

    def decode_reference(self, tag: str, *fields: Any) -> Any:
        key = fields[0]
        if tag == "yours":
            return self._exported[key]
        if tag == "type":
            return PLAIN_TYPES[key]
        if tag == "builtin error" and _is_error_class(getattr(builtins, key)):
            return getattr(builtins, key)
        if tag == "error":
            return self._decode_error(*fields)
        if tag == "coroutine":
            return self._await(self.decode_reference("handle", *fields))
        if tag not in ("handle", "error class") or type(key) is not int:
            raise ValueError("It is not a reference.")
        if key not in self._imported:
            if tag == "error class":
                module, name = fields[1]
                own_class = self.find_error_class(module, name)
                if own_class:
                    return own_class
                bases = tuple(map(self._decode_error_class, fields[2]))
                self._imported[key] = _build_error_class(name, bases or (Exception,))
            else:
                kind = _get_handle_class(fields[3], fields[2])
                self._imported[key] = kind(self, key, bool(fields[1]), _find_class(fields[2]))
            self._imported_keys[id(self._imported[key])] = key
        return self._imported[key]

    async def _await(self, coroutine: Handle) -> Any:
        return self.apply("await", coroutine)

    def _decode_error_class(self, encoded: list[Any]) -> Any:
        error_class = self.decode_reference(*encoded)
        if not _is_error_class(error_class):
            raise TypeError("It is not a class of exceptions.")
        return error_class

    def _decode_error(self, encoded_class: list[Any], state: Any, text: str) -> BaseException:
        error_class = self._decode_error_class(encoded_class)
        args, attributes, fields = self._decode(state)
        error = _build_error(error_class, args, attributes, fields)
        message = _read_message(error)
        if message == text:
            return error
        if id(error_class) in self._imported_keys:
            vars(error)[_SENT_MESSAGE] = text
        elif message is None:
            # A test may ask for the exact class, so a subclass is the last resort.
            subclass = _build_error_class(error_class.__name__, (error_class,))
            subclass.__module__ = error_class.__module__
            error = _build_error(subclass, args, attributes, fields)
            vars(error)[_SENT_MESSAGE] = text
        else:
            # An argument's copy may print otherwise than the argument did.
            error.args = (text,)
            if _read_message(error) != text:
                error.args = args
        return error
