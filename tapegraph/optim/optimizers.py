"""The optimizers. ``step()`` records the update as commands."""

import warnings
from typing import Any

import numpy as np

from tapegraph import autograd
from tapegraph.arguments import as_float
from tapegraph.opcodes.dtypes import FLOAT32, FLOAT64, INT64, Array
from tapegraph.opcodes.errors import TapeError
from tapegraph.opcodes.native import optimizers as steps
from tapegraph.opcodes.operands import Ref
from tapegraph.opcodes.tape_data import Kind, Phase
from tapegraph.optim.groups import Group, Parameters, given_groups, non_negative
from tapegraph.tape_builder import check_name
from tapegraph.tensor import recorder_of


class Optimizer:
    """Its tensors are ``lr``, ``step`` and ``<parameter>.<state>``, behind ``<name>.`` if it has a name."""

    def __init__(self, params: Parameters, name: str | None, **defaults: Any) -> None:
        self._groups: list[Group] = []
        for number, (parameters, settings) in enumerate(given_groups(params, defaults)):
            settings |= {key: non_negative(settings[key], key) for key in ("lr", "weight_decay")}
            self._groups.append(Group(number, parameters, self._checked(settings), settings["lr"], settings["lr"]))
        self._parameters = [parameter for group in self._groups for parameter in group.parameters]
        if not self._parameters:
            raise TapeError("the optimizer was given no parameters")
        self._builder = self._parameters[0]._builder
        seen: set[str] = set()
        for parameter in self._parameters:
            declared = self._builder.data.tensors.get(parameter.id)
            if declared is None or declared.kind not in (Kind.PARAMETER, Kind.FROZEN):
                raise TapeError(f"an optimizer updates parameters of one tape, and {parameter.id!r} is not one")
            if parameter.id in seen:
                raise TapeError(f"the parameter {parameter.id!r} is given twice")
            seen.add(parameter.id)
        if name is not None:
            check_name(name, "an optimizer's name")
        self._name = name
        self._has_stepped = False
        # Those whose steps have been recorded.
        self._schedulers: list[object] = []

    def step(self) -> None:
        """Record an update of every parameter that has a gradient, which is used up."""
        recorder = recorder_of(*self._parameters)
        ids = {parameter.id for parameter in self._parameters}
        if recorder.optimizers.setdefault(self._name, ids) != ids:
            raise TapeError(
                f"two optimizers of different parameters would share the tensors {self._id('lr')!r} and "
                f"{self._id('step')!r}: give each its own name="
            )
        rates = [self._rate(group) for group in self._groups]
        step = self._tensor("step", np.zeros((), INT64))
        updates = []
        for group, lr in zip(self._groups, rates, strict=True):
            for parameter in group.parameters:
                # A frozen parameter may still have the tensor in which earlier programs accumulate its gradient.
                trained = parameter.requires_grad or parameter.id in recorder.gradients.present
                if trained and (grad := autograd.gradient_of(recorder, parameter._ref)) is not None:
                    shared = {key: group.settings[key] for key in ("weight_decay", "maximize")}
                    updates.append(self._update(group, parameter._ref, grad=grad, lr=lr, step=step, **shared))
        self._has_stepped = True
        if not updates and any(parameter.requires_grad for parameter in self._parameters):
            warnings.warn(
                f"{type(self).__name__}.step() records no update, as no parameter has a gradient: call backward() "
                "before it, or backward(accumulate=True) in a program that is recorded earlier",
                stacklevel=2,
            )
        # When the recording ends, assign_step_counts gives another count to any parameter that sits out some steps.
        with recorder.section(Phase.UPDATE):
            for command in [steps.CountStep(step=step), *updates] if updates else []:
                recorder.emit(command)
            for parameter in self._parameters:
                autograd.discard_gradient(recorder, parameter._ref)

    def zero_grad(self) -> None:
        """Discard the parameters' gradients."""
        recorder = recorder_of(*self._parameters)
        with recorder.section(Phase.UPDATE):
            for parameter in self._parameters:
                if autograd.discard_gradient(recorder, parameter._ref):
                    recorder.gradients.discarded.add(parameter.id)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        """A group's settings. Adam's first beta is among them as ``momentum``."""
        raise NotImplementedError

    def _update(self, group: Group, parameter: Ref, **operands: Any) -> steps.Update:
        raise NotImplementedError

    def _rate(self, group: Group) -> Ref:
        return self._set_anew(group.rate_id, self._scalar(group.settings["lr"]))

    def _momentum(self, group: Group) -> Any:
        """A tensor if a scheduler cycles it, and otherwise a number."""
        momentum = group.settings["momentum"]
        return (
            self._set_anew(f"{group.rate_id}.momentum", self._scalar(momentum)) if group.cycles_momentum else momentum
        )

    def _momentum_buffer(self, group: Group, parameter: Ref) -> Ref | None:
        needed = group.cycles_momentum or group.settings["momentum"]
        return self._state(parameter, "momentum_buffer") if needed else None

    def _scalar(self, value: float) -> Array:
        return np.array(value, FLOAT64 if any(each.dtype == FLOAT64 for each in self._parameters) else FLOAT32)

    def _set_anew(self, suffix: str, value: Array) -> Ref:
        ref = self._tensor(suffix, value)
        self._builder.data.values[ref.id] = value
        return ref

    def _id(self, suffix: str) -> str:
        return suffix if self._name is None else f"{self._name}.{suffix}"

    def _tensor(self, suffix: str, initial: Array) -> Ref:
        tensor_id, kind = self._id(suffix), type(self).__name__
        found = self._builder.data.tensors.get(tensor_id)
        if found and (found.metadata.get("optimizer"), *found.ref.type) == (kind, initial.shape, initial.dtype):
            return found.ref
        try:
            self._builder.check_new_id(tensor_id, persistent=True)
        except TapeError as error:
            raise TapeError(f"{kind}: {error}; give this optimizer its own name=") from None
        return self._builder.persist(tensor_id, initial, Kind.OPTIMIZER, {"optimizer": kind})

    def _state(self, parameter: Ref, state: str) -> Ref:
        return self._tensor(f"{parameter.id}.{state}", np.zeros(parameter.sizes, parameter.dtype))


class SGD(Optimizer):
    """Stochastic gradient descent, optionally with momentum."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        name: str | None = None,
    ) -> None:
        settings = {"momentum": momentum, "dampening": dampening, "nesterov": nesterov}
        super().__init__(params, name, lr=lr, weight_decay=weight_decay, maximize=maximize, **settings)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        momentum, dampening = settings["momentum"], settings["dampening"]
        checked = {"momentum": non_negative(momentum, "momentum"), "dampening": as_float(dampening, "dampening")}
        if settings["nesterov"] and (not momentum or dampening):
            raise TapeError(f"nesterov needs a momentum and no dampening, not {momentum} and {dampening}")
        return settings | checked

    def _update(self, group: Group, parameter: Ref, **operands: Any) -> steps.Update:
        return (steps.SgdCycledStep if group.cycles_momentum else steps.SgdStep)(
            parameter=parameter,
            momentum_buffer=self._momentum_buffer(group, parameter),
            momentum=self._momentum(group),
            dampening=group.settings["dampening"],
            nesterov=group.settings["nesterov"],
            **operands,
        )


class Adam(Optimizer):
    """Adam. Its weight decay is an L2 penalty that is added to the gradient."""

    _decoupled = False

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        name: str | None = None,
    ) -> None:
        settings = {"betas": betas, "eps": eps, "amsgrad": amsgrad}
        super().__init__(params, name, lr=lr, weight_decay=weight_decay, maximize=maximize, **settings)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(betas := settings["betas"], tuple | list) or len(betas) != 2:
            raise TapeError(f"betas must be a pair of numbers, not {betas!r}")
        first, second = (non_negative(beta, "each of the betas", below=1) for beta in betas)
        return settings | {"momentum": first, "beta2": second, "eps": non_negative(settings["eps"], "eps")}

    def _update(self, group: Group, parameter: Ref, **operands: Any) -> steps.Update:
        return (steps.AdamCycledStep if group.cycles_momentum else steps.AdamStep)(
            parameter=parameter,
            exp_avg=self._state(parameter, "exp_avg"),
            exp_avg_sq=self._state(parameter, "exp_avg_sq"),
            max_exp_avg_sq=self._state(parameter, "max_exp_avg_sq") if group.settings["amsgrad"] else None,
            beta1=self._momentum(group),
            beta2=group.settings["beta2"],
            eps=group.settings["eps"],
            decoupled=self._decoupled,
            **operands,
        )


class AdamW(Adam):
    """Adam with weight decay that is applied to the parameter directly."""

    _decoupled = True

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        name: str | None = None,
    ) -> None:
        super().__init__(params, lr, betas, eps, weight_decay, amsgrad, maximize=maximize, name=name)


class RMSprop(Optimizer):
    """Divides the gradient by the root of a running mean of its square."""

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        name: str | None = None,
    ) -> None:
        settings = {"alpha": alpha, "eps": eps, "momentum": momentum, "centered": centered}
        super().__init__(params, name, lr=lr, weight_decay=weight_decay, maximize=maximize, **settings)

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        return settings | {key: non_negative(settings[key], key) for key in ("alpha", "eps", "momentum")}

    def _update(self, group: Group, parameter: Ref, **operands: Any) -> steps.Update:
        return (steps.RmspropCycledStep if group.cycles_momentum else steps.RmspropStep)(
            parameter=parameter,
            square_avg=self._state(parameter, "square_avg"),
            grad_avg=self._state(parameter, "grad_avg") if group.settings["centered"] else None,
            momentum_buffer=self._momentum_buffer(group, parameter),
            alpha=group.settings["alpha"],
            eps=group.settings["eps"],
            momentum=self._momentum(group),
            **operands,
        )
