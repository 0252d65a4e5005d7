"""Reads a frame's code without calling any audit hook, since a hook is bytecode and lets threads switch.

`f_code` calls the hooks, and in newer Pythons so does every call through ctypes. So the C API's own
function is made into a built-in method of frames, which is never added to their class.
"""

import ctypes
from collections.abc import Callable
from types import CodeType, FrameType

_METH_NOARGS = 0x0004


class _MethodDef(ctypes.Structure):
    """PyMethodDef, which is part of the stable ABI."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _as_method_of_frames(function: str) -> Callable[[FrameType], CodeType]:
    address = ctypes.cast(ctypes.pythonapi[function], ctypes.c_void_p)
    definition = _MethodDef(function.encode(), address, _METH_NOARGS, None)
    # The method points into it, and a daemon thread may still call that while Python frees its modules.
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(definition)
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.POINTER(_MethodDef))
    new_method = signature(("PyDescr_NewMethod", ctypes.pythonapi))
    method: Callable[[FrameType], CodeType] = new_method(FrameType, ctypes.byref(definition))
    return method


code_of = _as_method_of_frames("PyFrame_GetCode")
