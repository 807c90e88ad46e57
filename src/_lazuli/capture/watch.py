"""The observer of a captured call, which adds what is particular to tensors and to PyTorch."""

import inspect
import types
from typing import Any

import torch
import torch.utils.checkpoint

from _lazuli import _C
from _lazuli.capture.arguments import Arguments, check_dense, is_on_device
from _lazuli.capture.observer import Observer
from _lazuli.capture.replay import argument_leaves
from _lazuli.capture.variables import Variable
from _lazuli.observe.places import at, place_of

_PASS_IN = "Do that outside the captured function, and pass in the result as a device tensor"
_GRADIENT = ("grad", "_grad")
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
_PLACED = ("storage_offset", "untyped_storage", "set_", "as_strided")
_SEEDING = inspect.unwrap(torch.manual_seed).__code__
_SAVING_GENERATORS = (
    "torch.random",
    "contextlib",
    "lazuli._device_module",
    "_lazuli.replicated_draws",
)


def _layout_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    memory = tensor.untyped_storage()._cdata, tensor.storage_offset()
    return *memory, tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad


def _active_modes() -> tuple[Any, ...]:
    """Each `with torch.device(...)` makes a new mode, which is known by its device."""
    functions = torch.overrides._get_current_function_mode_stack()
    return (
        *[mode.device if type(mode).__name__ == "DeviceContext" else mode for mode in functions],
        *torch.utils._python_dispatch._get_current_dispatch_mode_stack(),
        *(torch._C._autograd._top_saved_tensors_default_hooks(True) or ()),
    )


_storage_id = torch._C._storage_id  # type: ignore[attr-defined]
# What operators depend on, without any Python asking for it.
_SETTINGS: list[tuple[Any, ...]] = [
    (torch.is_grad_enabled,),
    (torch.is_inference_mode_enabled,),
    *[(torch.is_autocast_enabled, device) for device in ("lazuli", "cpu")],
    *[(torch.get_autocast_dtype, device) for device in ("lazuli", "cpu")],
    (torch.is_autocast_cache_enabled,),
    (torch.get_default_dtype,),
    (torch._C._get_fp32_precision_getter, "mkldnn", "matmul"),
    (torch.is_anomaly_enabled,),
    (torch._C._get_deterministic_algorithms,),
    (torch._C._get_flash_sdp_enabled,),
    (torch._C._get_math_sdp_enabled,),
    *[(setting.get,) for setting in _C.settings() if setting.name in ("dropout", "draws")],
]


class Watch(Observer):
    def __init__(self, recording: _C.Recording, arguments: Arguments) -> None:
        super().__init__()
        self.leaves: dict[int, torch.Tensor] = {}  # Those whose gradients matter.
        self.gradients: list[torch.Tensor | None] = []  # Theirs, before the call.
        self.tensors: list[torch.Tensor] = []  # From outside, and on the device.
        self.pinned: set[int] = set()
        self.rivals: set[int] = set()
        self.uses_offsets = self.is_differentiating = False
        self._recording, self._arguments = recording, arguments
        self._operands: list[tuple[torch.Tensor, tuple[Any, ...]]] = []
        self._versions: list[tuple[torch.Tensor, int]] = []
        for tensor in arguments.tensors:
            self._add_operand(tensor, "an argument")
        for leaf in argument_leaves(arguments):
            self._follow_gradient(leaf)
        for get, *args in _SETTINGS:
            self.setting(get, tuple(args))
        modes = self.read(_active_modes, (), None, "an active mode", is_sequence=True)
        for value in (*modes.before, *arguments.others):
            self.adopt(value)

    def _add_operand(self, tensor: torch.Tensor, role: str) -> None:
        check_dense(tensor, role)
        self._recording.add_argument(tensor)
        self._operands.append((tensor, _layout_of(tensor)))
        self._note_version(tensor)

    def _note_version(self, tensor: torch.Tensor) -> None:
        with torch._C.DisableTorchFunction():
            if torch._C._has_storage(tensor) and not tensor.is_inference():
                self._versions.append((tensor, tensor._version))

    def with_same_version(self) -> list[torch.Tensor]:
        """Autograd has heard of no write to their memory. It hears of none through `data`, and of
        none to BatchNorm's statistics."""
        with torch._C.DisableTorchFunction():
            seen = [(x, _storage_id(x), x._version != version) for x, version in self._versions]
        written = {memory for _, memory, has_changed in seen if has_changed}
        return [tensor for tensor, memory, _ in seen if memory not in written]

    def operands(self) -> list[torch.Tensor]:
        """The arguments, and then the gradients that were there before the call."""
        return [tensor for tensor, _ in self._operands]

    def keeps_layouts(self) -> bool:
        """Whether the operands, and the tensors from outside, differ only in their contents."""
        are_kept = all(_layout_of(tensor) == layout for tensor, layout in self._operands)
        return are_kept and self._recording.is_undisturbed()

    def obstruct(self, what: str) -> None:
        """It may be another thread, which has to find the values of this one's tensors."""
        self._note_obstacle(what)
        self.stop()
        self._recording.give_up(self.obstacle)

    def _note_obstacle(self, what: str) -> None:
        if not self.obstacle:
            place = at(place_of(self.frame))
            self.obstacle = f"it uses {what}{place}, which a replay cannot check. {_PASS_IN}"

    def ignores(self, code: types.CodeType) -> bool:
        # It raises, after all that it does for other devices.
        return code is _SEEDING or super().ignores(code)

    def use_generator(self, name: str) -> None:
        """The recording goes on, and raises if there is a draw that it cannot repeat."""
        frame = self.frame
        while frame is not None and frame.f_code.co_filename != torch.utils.checkpoint.__file__:
            frame = frame.f_back if frame.f_globals.get("__name__") in _SAVING_GENERATORS else None
        # Checkpointing puts back what it has saved.
        if frame is None:
            self._note_obstacle(f"a generator's {name}()")

    def meet_outside(self, value: object) -> None:
        self.identify(value)
        super().meet_outside(value)

    def identify(self, value: object) -> None:
        if self._arguments.has(value):
            self.pinned.add(id(value))

    def compare(self, first: object, second: object) -> None:
        for one, other in ((first, second), (second, first)):
            if self._arguments.has(one) and id(other) in self.outside:
                self.rivals.add(id(other))

    def meet_tensor(self, tensor: torch.Tensor) -> None:
        self._recording.note(tensor)
        with torch._C.DisableTorchFunction():
            if is_on_device(tensor):
                self.tensors.append(tensor)
                self._note_version(tensor)
            elif tensor.requires_grad:
                self.use_tensor(tensor, "grad")
            if self.is_differentiating:
                self._follow_leaf(tensor)

    def use_tensor(self, tensor: torch.Tensor, name: str) -> None:
        descriptor: Any = getattr(torch._C.TensorBase, name, None)
        is_attribute = type(descriptor) is types.GetSetDescriptorType
        with torch._C.DisableTorchFunction():
            if tensor.is_cpu and not is_attribute:
                self._recording.note_contents(tensor)
            elif name.startswith(_PLACED):
                self.uses_offsets = True
            elif self._is_older(tensor) and not self._is_implied(tensor, name):
                self.adopt(tensor)
                if name in _GRADIENT and not tensor.is_cpu:
                    self._follow_gradient(tensor)
                elif is_attribute:
                    self.read(descriptor.__get__, (tensor,), tensor, name, (id(tensor), name))

    def _is_older(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self.outside or self._arguments.has(tensor)

    def _is_implied(self, tensor: torch.Tensor, name: str) -> bool:
        """Whether a replay knows the attribute without knowing which tensor this is."""
        if name in _GRADIENT:
            return id(tensor) in self.leaves
        return name == "grad_fn" and self._arguments.has(tensor) and tensor.is_leaf

    def differentiate(self) -> None:
        self.is_differentiating = True
        with torch._C.DisableTorchFunction():
            for tensor in self.tensors:
                self._follow_leaf(tensor)

    def _follow_leaf(self, tensor: torch.Tensor) -> None:
        if tensor.requires_grad and tensor.is_leaf and is_on_device(tensor):
            self._follow_gradient(tensor)
            for name in _HOOKS:
                self.use_tensor(tensor, name)
                hooks = getattr(tensor, name)
                self.consume(hooks, is_deep=False)
                for hook in hooks.values() if hooks else ():
                    self.call(hook, ())

    def _follow_gradient(self, leaf: torch.Tensor) -> None:
        if id(leaf) not in self.leaves:
            gradient = _C.gradients_of([leaf]).get(0)
            if gradient is not None:
                self._add_operand(gradient, "a gradient")
            self.leaves[id(leaf)] = leaf
            self.gradients.append(gradient)

    def short_name(self, variable: Variable) -> str:
        if isinstance(variable.key, str) and variable.key:
            return variable.key
        _, _, key = self.outside.get(id(variable.holder), (None, None, None))
        return key if isinstance(key, str) and key else "a container"
