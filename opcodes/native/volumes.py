"""Convolution and pooling of volumes: (batch, channels, depth, rows, columns).

Each opcode has the operands, the rules and the lowering of the one for images, with one more spatial axis.
"""

from tapegraph.opcodes.instruction import opcode
from tapegraph.opcodes.native import adaptive_pooling, convolution, pooling
from tapegraph.opcodes.native.images import Imaged


class OnVolumes(Imaged):
    dims = 3
    # Those of the opcode for images must not be inherited.
    backward_opcodes = ()


@opcode(4623, "BIAS3D_BACKWARD")
class Bias3dBackward(OnVolumes, convolution.BiasBackward):
    """``BIAS_BACKWARD`` for volumes."""


@opcode(4620, "CONV3D")
class Conv3d(OnVolumes, convolution.Conv2d):
    """``CONV2D`` for volumes."""

    bias_backward = Bias3dBackward


@opcode(4621, "CONV3D_BACKWARD_DATA", gradient_of=Conv3d)
class Conv3dBackwardData(OnVolumes, convolution.Conv2dBackwardData):
    """``CONV2D_BACKWARD_DATA`` for volumes."""


@opcode(4622, "CONV3D_BACKWARD_WEIGHT", gradient_of=Conv3d)
class Conv3dBackwardWeight(OnVolumes, convolution.Conv2dBackwardWeight):
    """``CONV2D_BACKWARD_WEIGHT`` for volumes."""


@opcode(4624, "CONV_TRANSPOSE3D")
class ConvTranspose3d(OnVolumes, convolution.ConvTranspose2d):
    """``CONV_TRANSPOSE2D`` for volumes."""

    bias_backward = Bias3dBackward


@opcode(4625, "CONV_TRANSPOSE3D_BACKWARD_DATA", gradient_of=ConvTranspose3d)
class ConvTranspose3dBackwardData(OnVolumes, convolution.ConvTranspose2dBackwardData):
    """``CONV_TRANSPOSE2D_BACKWARD_DATA`` for volumes."""


@opcode(4626, "CONV_TRANSPOSE3D_BACKWARD_WEIGHT", gradient_of=ConvTranspose3d)
class ConvTranspose3dBackwardWeight(OnVolumes, convolution.ConvTranspose2dBackwardWeight):
    """``CONV_TRANSPOSE2D_BACKWARD_WEIGHT`` for volumes."""


@opcode(4730, "MAX_POOL3D")
class MaxPool3d(OnVolumes, pooling.MaxPool2d):
    """``MAX_POOL2D`` for volumes."""


@opcode(4731, "MAX_POOL3D_BACKWARD", gradient_of=MaxPool3d)
class MaxPool3dBackward(OnVolumes, pooling.MaxPool2dBackward):
    """``MAX_POOL2D_BACKWARD`` for volumes."""


@opcode(4732, "AVG_POOL3D")
class AvgPool3d(OnVolumes, pooling.AvgPool2d):
    """``AVG_POOL2D`` for volumes."""


@opcode(4733, "AVG_POOL3D_BACKWARD", gradient_of=AvgPool3d)
class AvgPool3dBackward(OnVolumes, pooling.AvgPool2dBackward):
    """``AVG_POOL2D_BACKWARD`` for volumes."""


@opcode(4736, "ADAPTIVE_AVG_POOL3D")
class AdaptiveAvgPool3d(OnVolumes, adaptive_pooling.AdaptiveAvgPool2d):
    """``ADAPTIVE_AVG_POOL2D`` for volumes."""


@opcode(4737, "ADAPTIVE_AVG_POOL3D_BACKWARD", gradient_of=AdaptiveAvgPool3d)
class AdaptiveAvgPool3dBackward(OnVolumes, adaptive_pooling.AdaptiveAvgPool2dBackward):
    """``ADAPTIVE_AVG_POOL2D_BACKWARD`` for volumes."""


@opcode(4738, "ADAPTIVE_MAX_POOL3D")
class AdaptiveMaxPool3d(OnVolumes, adaptive_pooling.AdaptiveMaxPool2d):
    """``ADAPTIVE_MAX_POOL2D`` for volumes."""


@opcode(4739, "ADAPTIVE_MAX_POOL3D_BACKWARD", gradient_of=AdaptiveMaxPool3d)
class AdaptiveMaxPool3dBackward(OnVolumes, adaptive_pooling.AdaptiveMaxPool2dBackward):
    """``ADAPTIVE_MAX_POOL2D_BACKWARD`` for volumes."""
