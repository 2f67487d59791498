"""A dataset's exception on its way to the trainer, with its fields and its sample's index."""

import bdb
import contextlib
import io
import pickle
import sys
import traceback
from types import MemberDescriptorType
from typing import Any, NoReturn

from shmloader._compat.messages import ExceptionWrapper, sendable_base
from shmloader._errors import warn

# A larger field is more likely a whole dataset than a fact about the error.
_MOST_FIELD_BYTES = 1 << 24
# An AttributeError's `obj` is often the dataset too. Notes are in the traceback's text already.
_NOT_FIELDS = ("obj", "__notes__", "__weakref__")
NO_DEBUGGER = (
    "a debugger was started. A worker has no stdin, so use num_workers=0 to stop at a breakpoint"
)


class SampleError(ExceptionWrapper):  # type: ignore[misc]
    """Make it in an `except` block. It raises what torch's wrapper raises, and adds to that.

    `context` says what the worker was doing, as in "While loading sample index 7".
    """

    def __init__(self, worker: int, context: str) -> None:
        super().__init__(where=f"in DataLoader worker process {worker}")
        error = sys.exc_info()[1]
        self.exc_type: type[BaseException] = sendable_base(self.exc_type)
        self.cause = f"{type(error).__name__}: {_text_of(error)}".removesuffix(": ")
        self.context = context
        if isinstance(error, bdb.BdbQuit):
            self.context = f"{context or 'Here'}, {NO_DEBUGGER}"
        self.last_line: str = self.exc_msg.splitlines(keepends=True)[-1]
        self._fields = _pickle_fields(error)

    def reraise(self, note: str = "") -> NoReturn:
        if issubclass(self.exc_type, StopIteration):
            warn(
                f"the epoch ends early, as on stock. {self.context or 'While collating'}, the "
                "worker met StopIteration. Raise another exception if this is an error."
            )
        stock = ExceptionWrapper.__new__(ExceptionWrapper)
        vars(stock).update(vars(self))
        if self.context:
            # Programs read the first lines of stock's text, and its last. So we add to the middle.
            first, _, rest = self.exc_msg.partition("\n")
            stock.exc_msg = f"{first}\n  {self.context}{note and ', '}{note}:\n{rest}"
        raise _with_fields(stock, self.exc_type, self._fields) from None


def _text_of(error: object) -> str:
    with contextlib.suppress(Exception):
        return str(error)
    return ""


def _raised_by(wrapper: Any) -> BaseException:
    try:
        wrapper.reraise()
    except BaseException as error:
        error.__context__ = None  # Its frames would keep the iterator alive.
        return error.with_traceback(None)
    raise AssertionError("torch's wrapper did not raise")


def _pickle_fields(error: Any) -> dict[str, bytes]:
    """Each on its own, so that one which cannot be pickled does not take the others with it."""
    members = (
        name
        for cls in type(error).__mro__[:-2]
        for name, member in vars(cls).items()
        if isinstance(member, MemberDescriptorType)
    )
    fields = {}
    # A SyntaxError's traceback shows its `msg` in place of its text.
    left_out = _NOT_FIELDS + ("msg",) * isinstance(error, SyntaxError)
    for name in {*vars(error), *members}.difference(left_out):
        with contextlib.suppress(Exception):
            value = getattr(error, name)
            # A built-in field that was never set reads as None, and setting it changes str().
            if value is not None or name in vars(error):
                pickle.dump(value, file := _SmallFile(), 5)
                fields[name] = file.getvalue()
    return fields


class _SmallFile(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + memoryview(data).nbytes > _MOST_FIELD_BYTES:
            raise OverflowError
        return super().write(data)


def _with_fields(wrapper: Any, cls: type[BaseException], fields: dict[str, bytes]) -> BaseException:
    """An instance of `cls` that has the fields, and passes for stock's error in class and text.

    Where stock cannot construct `cls` from a message, it raises RuntimeError. Both must catch.
    """
    stock = _raised_by(wrapper)
    if type(stock) is cls and not fields:
        return stock
    text = _text_of(stock)
    with contextlib.suppress(Exception):
        if type(stock) is cls and str(error := _like(stock, cls, fields)) == text:
            return error
    members = {
        "__module__": cls.__module__,
        "__qualname__": cls.__qualname__,
        "__str__": lambda _: text,
        "__reduce__": lambda _: stock.__reduce__(),  # A class that is made here has no name.
    }
    with contextlib.suppress(Exception):
        bases = (cls,) if issubclass(cls, type(stock)) else (cls, type(stock))
        return _like(stock, type(cls.__name__, bases, members), fields)
    return _raised_by(wrapper)  # Not `stock`, which the class holds until a collection.


def _like(
    stock: BaseException, cls: type[BaseException], fields: dict[str, bytes]
) -> BaseException:
    error = cls.__new__(cls)
    error.args = stock.args
    vars(error).update(vars(stock))
    if isinstance(error, SyntaxError):
        error.msg = _text_of(stock)
    for name, data in fields.items():
        with contextlib.suppress(Exception):
            object.__setattr__(error, name, pickle.loads(data))
    # These raise if the class cannot do without a field that did not arrive.
    repr(error), getattr(error, "__notes__", None), traceback.format_exception(error)
    return error
