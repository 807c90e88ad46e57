"""The generator that DTensors on the device draw from.

Replicas agree only while every rank's generator does. The CPU's, which the device's other tensors
use, also serves each rank's own data. So DTensors have a second one, which follows its seed.
"""

import hashlib

import torch

# Where a CPU generator's state holds its position and its table, of 32-bit words in 64 bits each.
_TABLE_WORDS = 624
_TABLE = slice(24, 24 + 8 * _TABLE_WORDS)

_seed = 0
_state: torch.Tensor | None = None  # None until it is used after `_seed` was set.


def branch(origin: torch.Tensor, offset: int) -> torch.Tensor:
    """The state of a stream of its own. A Mersenne Twister cannot skip, so its table is a hash."""
    if offset == 0:
        return origin
    key = origin[: _TABLE.stop].numpy().tobytes() + offset.to_bytes(8, "little", signed=True)
    words = bytearray(hashlib.shake_128(key).digest(4 * _TABLE_WORDS))
    generator = torch.Generator().set_state(origin)
    # Seeding drops the position, and any normal number that was kept for the next draw.
    state = generator.manual_seed(generator.initial_seed()).get_state()
    state[_TABLE].view(torch.int64).copy_(torch.frombuffer(words, dtype=torch.uint32))
    return state


def _used_state() -> torch.Tensor | None:
    return _state if _state is not None and _seed == torch.initial_seed() else None


def get_state() -> torch.Tensor:
    if (state := _used_state()) is not None:
        return state.clone()
    return branch(torch.Generator().manual_seed(torch.initial_seed()).get_state(), -1)


def set_state(state: torch.Tensor | None) -> None:
    """With None it starts again from the CPU's seed."""
    global _seed, _state
    if state is not None:
        _seed, _state = torch.initial_seed(), state.to("cpu", copy=True)
    elif _state is not None:  # To a capture, any assignment is a change.
        _state = None


def get_both_states() -> torch.Tensor:
    """The CPU's state, followed by this one if it has been used."""
    cpu, state = torch.get_rng_state(), _used_state()
    return cpu if state is None else torch.cat([cpu, state])


def set_both_states(states: torch.Tensor) -> None:
    size = len(torch.get_rng_state())
    has_both = len(states) == 2 * size
    torch.set_rng_state(states[:size].clone() if has_both else states)
    set_state(states[size:] if has_both else None)
