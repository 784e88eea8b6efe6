"""What crosses between the pytest process and a child: a typed question, and one reply to it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, get_args

import msgspec

from vllm_conformance.core import errors
from vllm_conformance.core.places import Thrown

Value = TypeVar("Value")
RAISABLE: Mapping[str, type[Exception]] = {
    kind.__name__: kind for kind in (errors.UsageError, errors.SuiteError, errors.Crash, errors.Timeout)
}


class Question(msgspec.Struct, Generic[Value], tag=True):
    """Each subclass of `Question[V]` is one thing that a child can be asked, and is answered with a V."""

    @classmethod
    def value_type(cls) -> Any:
        return get_args(cls.__orig_bases__[0])[0]  # type: ignore[attr-defined]


class Done(msgspec.Struct, tag=True):
    # Decoded by the side that knows the question.
    value: msgspec.Raw

    @classmethod
    def of(cls, value: object) -> Done:
        return cls(msgspec.Raw(encode(value)))

    def opened(self, value_type: Any) -> Any:
        return decode(self.value, value_type)


class Raised(msgspec.Struct, tag=True):
    kind: str
    lines: list[str]
    thrown: tuple[Thrown, ...] = ()

    @classmethod
    def of(cls, error: Exception) -> Raised:
        kind = next(name for name, raisable in RAISABLE.items() if isinstance(error, raisable))
        ended = error if isinstance(error, errors.Outcome) else errors.SuiteError(str(error))
        lines = [line.encode(errors="backslashreplace").decode() for line in (ended.record.clause, *ended.details)]
        return cls(kind, lines, ended.thrown)

    def opened(self, value_type: Any) -> Any:
        error = RAISABLE[self.kind](*self.lines)
        if isinstance(error, errors.Outcome) and self.thrown:
            raise error.amended(thrown=self.thrown, place=self.thrown[0].origin.place)
        raise error


class Beat(msgspec.Struct, tag=True):
    """The child is still at work."""


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_from_numpy)


def decode(data: bytes | msgspec.Raw, message_type: Any) -> Any:
    # Not strict, as a check may well compute a count as 3.0.
    return msgspec.msgpack.decode(data, type=message_type, dec_hook=_to_array, strict=False)


# NumPy is imported late, so that a launcher's forks start their thread pools under their own environment.
def _from_numpy(value: object) -> object:
    import numpy as np

    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, value.tobytes()
    raise NotImplementedError(f"{type(value).__name__} cannot cross to another process")


def _to_array(_: type, parts: Any) -> object:
    import numpy as np

    dtype, shape, content = parts
    return np.frombuffer(content, dtype).reshape(shape).copy()
