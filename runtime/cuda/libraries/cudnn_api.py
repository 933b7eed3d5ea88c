"""Checked calls into cuDNN's backend API. The names and numbers are those of cudnn_graph.h, without their prefixes."""

import ctypes
from contextlib import ExitStack
from ctypes import byref, c_char, c_float, c_int, c_int64, c_size_t, c_void_p
from enum import Enum, IntEnum
from importlib import metadata
from typing import Any, TypeAlias

from cuda import pathfinder

from tapegraph.runtime.cuda.libraries.library import LibraryError
from tapegraph.runtime.cuda.planning.cudnn import LibraryConvolution
from tapegraph.runtime.cuda.probe import CUDNN_PACKAGE


class Kind(IntEnum):
    """cudnnBackendDescriptorType_t."""

    CONVOLUTION = 1
    ENGINE = 2
    ENGINECFG = 3
    ENGINEHEUR = 4
    EXECUTION_PLAN = 5
    OPERATION_CONVOLUTION_FORWARD = 10
    OPERATION_CONVOLUTION_BACKWARD_FILTER = 11
    OPERATION_CONVOLUTION_BACKWARD_DATA = 12
    OPERATIONGRAPH = 15
    VARIANT_PACK = 16
    TENSOR = 17
    DEVICEPROP = 38


class Type(Enum):
    """cudnnBackendAttributeType_t, and the C type of an element."""

    HANDLE = 0, c_void_p
    DATA_TYPE = 1, c_int
    INT64 = 3, c_int64
    FLOAT = 4, c_float
    VOID_PTR = 6, c_void_p
    CONVOLUTION_MODE = 7, c_int
    HEUR_MODE = 8, c_int
    NUMERICAL_NOTE = 11, c_int
    BACKEND_DESCRIPTOR = 15, c_void_p
    CHAR = 24, c_char

    def __init__(self, number: int, element: Any) -> None:
        self.number, self.element = number, element


class Attribute(Enum):
    """cudnnBackendAttributeName_t, and the type of its elements."""

    CONVOLUTION_COMP_TYPE = 100, Type.DATA_TYPE
    CONVOLUTION_CONV_MODE = 101, Type.CONVOLUTION_MODE
    CONVOLUTION_DILATIONS = 102, Type.INT64
    CONVOLUTION_FILTER_STRIDES = 103, Type.INT64
    CONVOLUTION_POST_PADDINGS = 104, Type.INT64
    CONVOLUTION_PRE_PADDINGS = 105, Type.INT64
    CONVOLUTION_SPATIAL_DIMS = 106, Type.INT64
    ENGINEHEUR_MODE = 200, Type.HEUR_MODE
    ENGINEHEUR_OPERATION_GRAPH = 201, Type.BACKEND_DESCRIPTOR
    ENGINEHEUR_RESULTS = 202, Type.BACKEND_DESCRIPTOR
    ENGINEHEUR_DEVICEPROP = 204, Type.BACKEND_DESCRIPTOR
    ENGINECFG_ENGINE = 300, Type.BACKEND_DESCRIPTOR
    EXECUTION_PLAN_HANDLE = 400, Type.HANDLE
    EXECUTION_PLAN_ENGINE_CONFIG = 401, Type.BACKEND_DESCRIPTOR
    EXECUTION_PLAN_WORKSPACE_SIZE = 402, Type.INT64
    EXECUTION_PLAN_DEVICEPROP = 407, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_FORWARD_ALPHA = 700, Type.FLOAT
    OPERATION_CONVOLUTION_FORWARD_BETA = 701, Type.FLOAT
    OPERATION_CONVOLUTION_FORWARD_CONV_DESC = 702, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_FORWARD_W = 703, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_FORWARD_X = 704, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_FORWARD_Y = 705, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_DATA_ALPHA = 706, Type.FLOAT
    OPERATION_CONVOLUTION_BWD_DATA_BETA = 707, Type.FLOAT
    OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC = 708, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_DATA_W = 709, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_DATA_DX = 710, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_DATA_DY = 711, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_FILTER_ALPHA = 712, Type.FLOAT
    OPERATION_CONVOLUTION_BWD_FILTER_BETA = 713, Type.FLOAT
    OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC = 714, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_FILTER_DW = 715, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_FILTER_X = 716, Type.BACKEND_DESCRIPTOR
    OPERATION_CONVOLUTION_BWD_FILTER_DY = 717, Type.BACKEND_DESCRIPTOR
    OPERATIONGRAPH_HANDLE = 800, Type.HANDLE
    OPERATIONGRAPH_OPS = 801, Type.BACKEND_DESCRIPTOR
    TENSOR_BYTE_ALIGNMENT = 900, Type.INT64
    TENSOR_DATA_TYPE = 901, Type.DATA_TYPE
    TENSOR_DIMENSIONS = 902, Type.INT64
    TENSOR_STRIDES = 903, Type.INT64
    TENSOR_UNIQUE_ID = 906, Type.INT64
    VARIANT_PACK_UNIQUE_IDS = 1000, Type.INT64
    VARIANT_PACK_DATA_POINTERS = 1001, Type.VOID_PTR
    VARIANT_PACK_WORKSPACE = 1003, Type.VOID_PTR
    ENGINE_NUMERICAL_NOTE = 1303, Type.NUMERICAL_NOTE
    DEVICEPROP_HANDLE = 2701, Type.HANDLE
    DEVICEPROP_JSON_REPRESENTATION = 2702, Type.CHAR

    def __init__(self, number: int, element_type: Type) -> None:
        self.number, self.type = number, element_type


class Note(IntEnum):
    """cudnnBackendNumericalNote_t."""

    TENSOR_CORE = 0
    STRICT_NAN_PROP = 9


DATA_FLOAT, CROSS_CORRELATION, HEUR_MODE_A = 0, 1, 3
# A status of this category means that the library works, but has nothing for this problem.
STATUS_NOT_SUPPORTED = 3000

# An attribute, and then its elements.
Setting: TypeAlias = tuple[Attribute, *tuple[Any, ...]]

_MOST_JSON_BYTES = 1 << 16
_PROTOTYPES = {
    "cudnnCreate": [c_void_p],
    "cudnnSetStream": [c_void_p, c_void_p],
    "cudnnGetLastErrorString": [c_void_p, c_size_t],
    "cudnnBackendCreateDescriptor": [c_int, c_void_p],
    "cudnnBackendDestroyDescriptor": [c_void_p],
    "cudnnBackendSetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p],
    "cudnnBackendGetAttribute": [c_void_p, c_int, c_int, c_int64, c_void_p, c_void_p],
    "cudnnBackendFinalize": [c_void_p],
    "cudnnBackendExecute": [c_void_p, c_void_p, c_void_p],
}


class NotSupportedError(LibraryError):
    pass


class Api:
    """A descriptor is its address, and lives until the ``scope`` that it was made in is closed."""

    def __init__(self) -> None:
        self.library = ctypes.CDLL(_library_path())
        for name, argument_types in _PROTOTYPES.items():
            getattr(self.library, name).argtypes = argument_types

    def call(self, name: str, *arguments: object) -> None:
        if status := getattr(self.library, name)(*arguments):
            reason = ctypes.create_string_buffer(512)
            self.library.cudnnGetLastErrorString(reason, len(reason))
            message = f"{name} gave status {status} {reason.value.decode(errors='replace')}".strip()
            kind = NotSupportedError if status // 1000 * 1000 == STATUS_NOT_SUPPORTED else LibraryError
            raise kind(LibraryConvolution.library, message)

    def create(self, scope: ExitStack, kind: Kind) -> int:
        descriptor = c_void_p()
        self.call("cudnnBackendCreateDescriptor", kind, byref(descriptor))
        scope.callback(self.library.cudnnBackendDestroyDescriptor, descriptor)
        return descriptor.value or 0

    def build(self, scope: ExitStack, kind: Kind, *settings: Setting) -> int:
        descriptor = self.create(scope, kind)
        for attribute, *values in settings:
            elements = (attribute.type.element * len(values))(*values)
            self.call(
                "cudnnBackendSetAttribute", descriptor, attribute.number, attribute.type.number, len(values), elements
            )
        self.call("cudnnBackendFinalize", descriptor)
        return descriptor

    def values(self, descriptor: int, attribute: Attribute, most: int = 1) -> Any:
        elements = (attribute.type.element * most)()
        return elements[: self._get(descriptor, attribute, elements)]

    def descriptors(self, scope: ExitStack, descriptor: int, attribute: Attribute, kind: Kind, most: int) -> list[int]:
        """The library fills in descriptors that the caller has made."""
        made = [self.create(scope, kind) for _ in range(most)]
        return made[: self._get(descriptor, attribute, (c_void_p * most)(*made))]

    def device_json(self, device: int) -> str:
        text: bytes = self.values(device, Attribute.DEVICEPROP_JSON_REPRESENTATION, _MOST_JSON_BYTES)
        return text.rstrip(b"\0").decode()

    def _get(self, descriptor: int, attribute: Attribute, elements: "ctypes.Array[Any]") -> int:
        count, numbers = c_int64(), (attribute.number, attribute.type.number)
        self.call("cudnnBackendGetAttribute", descriptor, *numbers, len(elements), byref(count), elements)
        return count.value


def _library_path() -> str:
    try:
        return str(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except pathfinder.DynamicLibUnknownError:
        # The cuda-pathfinder that PyTorch brought may not know cuDNN. On Linux the wheel finds its own parts.
        return str(metadata.distribution(CUDNN_PACKAGE).locate_file("nvidia/cudnn/lib/libcudnn.so.9"))
