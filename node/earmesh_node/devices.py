"""Finds and opens capture devices. The only module that touches PortAudio."""

import re
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from earmesh_protocol.errors import InputError

_BUFFER_S = 0.1
"""How long the host may stall before the card loses samples. ALSA delivers it in quarters."""


class Device(NamedTuple):
    number: int
    name: str
    n_channels: int
    rate_hz: int
    is_default: bool

    @property
    def lasting_name(self) -> str:
        """The name without ALSA's card number, which changes when a device is plugged in again.

        >>> Device(0, "Array: USB Audio (hw:2,0)", 6, 16000, False).lasting_name
        'Array: USB Audio (hw:,0)'
        """
        return re.sub(r"(?<=\(hw:)\d+", "", self.name)


def list_devices() -> list[Device]:
    """The capture devices as they are now. Ends any stream that is open."""
    sounddevice = _sounddevice()
    sounddevice._terminate()  # PortAudio looks for devices only when it starts
    sounddevice._initialize()
    default = sounddevice.default.device[0]
    return [
        Device(
            number=number,
            name=device["name"],
            n_channels=device["max_input_channels"],
            rate_hz=round(device["default_samplerate"]),
            is_default=number == default,
        )
        for number, device in enumerate(sounddevice.query_devices())
        if device["max_input_channels"]
    ]


def choose(devices: list[Device], name: str | None) -> Device:
    """The device with this name, or the only one whose name holds it; for None, the default."""
    if name is None:
        found = [device for device in devices if device.is_default]
    else:
        found = [device for device in devices if name == device.name][:1]
        found = found or [device for device in devices if name.lower() in device.name.lower()]
    if len(found) == 1:
        return found[0]
    names = ", ".join(repr(device.name) for device in found or devices)
    if found:
        raise InputError(f"--device {name!r} matches several devices: {names}")
    what = "no default capture device" if name is None else f"no capture device named {name!r}"
    raise InputError(f"{what}; there are: {names or 'none'} (one that is in use is not listed)")


def open_stream(
    device: Device, n_channels: int, rate_hz: int, callback: Callable[..., None]
) -> Any:
    """A running ``sounddevice.InputStream`` of float32."""
    sounddevice = _sounddevice()
    try:
        stream = sounddevice.InputStream(
            device=device.number,
            channels=n_channels,
            samplerate=rate_hz,
            dtype="float32",
            blocksize=0,  # as the driver delivers; regrouping would blur the times
            latency=_BUFFER_S,
            callback=callback,
        )
        stream.start()
    except sounddevice.PortAudioError as error:
        cause = f"cannot capture {n_channels} channels at {rate_hz} Hz: {error.args[0]}"
        raise InputError(f"{device.name}: {cause}") from None
    return stream


def _sounddevice() -> ModuleType:
    try:
        import sounddevice
    except OSError:
        raise InputError(
            "PortAudio is missing; on Debian and Raspberry Pi OS: sudo apt install libportaudio2"
        ) from None
    return sounddevice
