"""The modules that hold quantized weights, and what they save and load."""

import zlib
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from _lazuli.quantization.packed import as_packed
from _lazuli.quantization.words import dequantize, shape_of

VERSION = 2
_ANCHOR = "anchor"


def checksum(*tensors: Tensor) -> int:
    crc = 0
    for tensor in tensors:
        crc = (
            0
            if tensor.is_meta
            else zlib.crc32(tensor.detach().cpu().contiguous().numpy().data, crc)
        )
    return crc


def version_fault(version: object) -> str:
    if version in range(1, VERSION + 1):
        return ""
    return f"has version {version} of the format, and this Lazuli reads versions 1 to {VERSION}"


class QuantizedWeight(torch.nn.Module):
    """Tied layers share the module, so `to` cannot part them."""

    keys: tuple[str, ...] = ("words", "format")  # Of its buffers.
    words: Tensor
    format: Tensor  # Five numbers, from the version to the other buffers' CRC-32.
    # The float parameter that has taken its place, if any. In a tuple it is not registered.
    successor: tuple[torch.nn.Parameter, ...] = ()

    def __init__(self, dtype: torch.dtype, fields: list[int], **buffers: Tensor) -> None:
        super().__init__()
        self.dtype = dtype  # That of the weight which it stands for.
        self.is_shared = False
        self._last_missing_keys: list[str] | None = None
        buffers["format"] = torch.tensor(fields, device=buffers["words"].device)
        for key, buffer in buffers.items():
            self.register_buffer(key, buffer)
        self.settle()

    def float_shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def dequantized(self, words: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        raise NotImplementedError

    def version_fault(self, version: object) -> str:
        raise NotImplementedError

    def fault_of_contents(self, fields: list[int], *tensors: Tensor) -> str:
        raise NotImplementedError

    def adopt(self, format: Tensor) -> None:
        """Takes on what a sound saved weight has chosen for itself."""
        raise NotImplementedError

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.settle()

    def settle(self) -> None:
        """After its buffers have been made or replaced."""
        for key in self.keys:
            setattr(self, key, as_packed(getattr(self, key)))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("words", "dtype") and _ANCHOR in self._parameters:
            self.add_anchor()

    def add_anchor(self) -> None:
        """An empty parameter, for code that takes a model's device and type from its first."""
        empty = torch.empty(0, dtype=self.dtype, device=self.words.device)
        self.register_parameter(_ANCHOR, torch.nn.Parameter(empty, requires_grad=False))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        like = fn(torch.empty(0, dtype=self.dtype, device=self.words.device))
        if not like.is_floating_point():
            raise TypeError(f"a quantized weight cannot be cast to {like.dtype}")
        # `Module.type` casts integers too.
        casts = fn(torch.empty(0, dtype=torch.int32, device=self.words.device)).dtype != torch.int32
        for key in self.keys:
            buffer = getattr(self, key)
            setattr(self, key, as_packed(buffer.to(like.device) if casts else fn(buffer)))
        if like.dtype != self.dtype:
            # Another object, so that views of the old weight part from the new.
            self.words, self.dtype = self.words.detach(), like.dtype
        return self

    def fault_of(self, *saved: Any) -> str:
        """Why these tensors, one for each key, cannot be this weight, if they cannot."""
        for key, tensor in reversed(list(zip(self.keys, saved, strict=True))):
            if not isinstance(tensor, Tensor):
                return f"lacks its {key}"
        *tensors, format = saved
        if format.is_meta:
            return ""
        fields = format.tolist() if format.dtype == torch.int64 and format.dim() == 1 else []
        if fields and (fault := self.version_fault(fields[0])):
            return fault
        if len(fields) != 5:
            return f"is damaged: its format is {format.dtype} {list(format.shape)}"
        return self.fault_of_contents(fields, *tensors)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """A shared matrix stands once, since safetensors refuses tensors that share memory."""
        storage = self.words.untyped_storage()
        earlier = (value for key, value in destination.items() if key.endswith(".words"))
        if not (self.is_shared and any(x.untyped_storage() is storage for x in earlier)):
            super()._save_to_state_dict(destination, prefix, keep_vars)
            destination.pop(prefix + _ANCHOR, None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *args: Any) -> None:
        *_, missing_keys, _, errors = args
        # The list is all that tells one call of `load_state_dict` from the next.
        was_visited, self._last_missing_keys = self._last_missing_keys is missing_keys, missing_keys
        saved = [state_dict.get(prefix + key) for key in self.keys]
        is_absent = all(tensor is None for tensor in saved)
        if not is_absent and (fault := self.fault_of(*saved)):
            errors.append(f"the saved {prefix[:-1]} {fault}")
        elif not (is_absent and was_visited):
            if not is_absent and not saved[-1].is_meta:
                self.adopt(saved[-1])
            with torch._C.DisableTorchFunctionSubclass():
                super()._load_from_state_dict(state_dict, prefix, *args)
            if prefix + _ANCHOR in missing_keys:
                missing_keys.remove(prefix + _ANCHOR)
            self.settle()


class QuantizedMatrix(QuantizedWeight):
    """One matrix, or a stack of them."""

    format: Tensor  # The version, the bits, the group size, the columns, and the words' CRC-32.
    # Nobody has asked for its group size, so a saved matrix brings its own.
    has_default_size = False

    def __init__(
        self, words: Tensor, bits: int, group_size: int, columns: int, dtype: torch.dtype
    ) -> None:
        super().__init__(dtype, [VERSION, bits, group_size, columns, checksum(words)], words=words)
        self.bits, self.group_size, self.columns = bits, group_size, columns

    def settle(self) -> None:
        # Version 1 has the same words. On the device, asking would end the step.
        if self.format.is_cpu and self.format[0] != VERSION:
            self.format = torch.cat([self.format.new_tensor([VERSION]), self.format[1:]])
        super().settle()

    @classmethod
    def blank(cls, like: Tensor, bits: int, group_size: int) -> Self:
        """On the meta device, to be loaded."""
        *rows, columns = like.shape
        shape = (*rows, *shape_of(columns, bits, group_size))
        words = torch.empty(shape, dtype=torch.int32, device="meta")
        return cls(words, bits, group_size, columns, like.dtype)

    def extra_repr(self) -> str:
        return f"int{self.bits}, group_size={self.group_size}"

    def dequantized(self, words: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Of its words, or of some rows of them."""
        return dequantize(words, self.bits, self.columns).to(dtype or self.dtype).contiguous()

    def float_shape(self) -> tuple[int, ...]:
        return *self.words.shape[:-2], self.columns

    def _shape_of_words(self, group_size: int) -> tuple[int, ...]:
        return *self.words.shape[:-2], *shape_of(self.columns, self.bits, group_size)

    def version_fault(self, version: object) -> str:
        return version_fault(version)

    def fault_of_contents(self, fields: list[int], *tensors: Tensor) -> str:
        (_, bits, group_size, columns, crc), words = fields, tensors[0]
        may_differ = self.has_default_size and group_size > 0 and group_size % 8 == 0
        if bits != self.bits or not (group_size == self.group_size or may_differ):
            return (
                f"is int{bits} with group_size={group_size}, but the model was quantized to "
                f"int{self.bits} with group_size={self.group_size}"
            )
        shapes = [*words.shape[:-2], columns], list(self.float_shape())
        if shapes[0] != shapes[1]:
            return f"is a matrix of {shapes[0]}, but the model's is {shapes[1]}"
        if words.dtype != torch.int32 or words.shape != self._shape_of_words(group_size):
            return (
                f"is damaged: its words are {words.dtype} {list(words.shape)}, "
                f"and should be torch.int32 {list(self._shape_of_words(group_size))}"
            )
        return "" if checksum(words) == crc else "is damaged: its checksum does not match"

    def adopt(self, format: Tensor) -> None:
        if (group_size := format.tolist()[2]) != self.group_size:
            self.group_size = group_size
            self.words = self.words.new_empty(self._shape_of_words(group_size))
