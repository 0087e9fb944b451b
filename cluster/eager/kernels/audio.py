"""The front end of speech models: WAV files, spectrograms and cepstra. Sums are in float64."""

import io
import wave
from typing import Any

import numpy as np

from cluster.core.dtypes import Array
from cluster.core.errors import InvalidArgumentError
from cluster.eager.kernels._indexing import read_int, require_scalar
from cluster.eager.kernels.nn_inputs import require_rank
from cluster.eager.table import Namespace, kernel

_LEAST_ENERGY = 1e-12


@kernel("DecodeWav", host_only=True)
def decode_wav(
    xp: Namespace, contents: Array, *, desired_channels: int, desired_samples: int
) -> tuple[Array, Any]:
    require_scalar(contents, "contents")
    try:
        with wave.open(io.BytesIO(contents.item())) as file:
            header = file.getparams()
            frames = file.readframes(header.nframes)
    except (wave.Error, EOFError, RuntimeError) as error:
        raise InvalidArgumentError(f"the contents are not a PCM WAV file: {error}") from None
    if header.sampwidth != 2 or len(frames) != 2 * header.nframes * header.nchannels:
        raise InvalidArgumentError("the WAV file must be whole, and have 16 bits to a sample")
    samples = np.frombuffer(frames, np.int16).reshape(-1, header.nchannels)
    length = header.nframes if desired_samples == -1 else desired_samples
    channels = header.nchannels if desired_channels == -1 else desired_channels
    audio = np.zeros((length, channels), np.float32)
    sources = np.minimum(np.arange(channels), header.nchannels - 1)
    audio[: len(samples)] = samples[:length, sources] / 32768
    return audio, np.int32(header.framerate)


@kernel("AudioSpectrogram", host_only=True)
def spectrogram(
    xp: Namespace, audio: Array, *, window_size: int, stride: int, magnitude_squared: bool
) -> Any:
    require_rank(2, input=audio)
    if window_size < 2 or stride < 1:
        raise InvalidArgumentError("window_size must be at least 2, and stride at least 1")
    offsets = np.arange(window_size)
    starts = np.arange(0, len(audio) - window_size + 1, stride)
    hann = 0.5 - 0.5 * np.cos(2 * np.pi * offsets / window_size)
    bins = np.fft.rfft(
        audio.T[:, starts[:, None] + offsets] * hann, 1 << (window_size - 1).bit_length()
    )
    power = (bins.real**2 + bins.imag**2).astype(np.float32)
    return power if magnitude_squared else np.sqrt(power)


def _mel(hertz: Any) -> Any:
    return 1127 * np.log1p(hertz / 700)


def _filter_bank(bins: int, rate: int, low: float, high: float, channels: int) -> Array:
    """Shape (bins, channels): overlapping triangles, evenly spaced in mels."""
    spacing = 0.5 * rate / (bins - 1)
    edges = np.linspace(_mel(low), _mel(high), channels + 2)
    at = np.arange(bins)[:, None]
    weights = 1 - np.abs(_mel(at * spacing) - edges[1:-1]) / (edges[1] - edges[0])
    in_band = (at >= int(1.5 + low / spacing)) & (at <= int(high / spacing))
    return np.where(in_band, np.maximum(weights, 0), 0)


@kernel("Mfcc", host_only=True)
def mfcc(
    xp: Namespace,
    power: Array,
    sample_rate: Array,
    *,
    upper_frequency_limit: float,
    lower_frequency_limit: float,
    filterbank_channel_count: int,
    dct_coefficient_count: int,
) -> Any:
    require_rank(3, spectrogram=power)
    rate, channels = read_int(sample_rate, "sample_rate"), filterbank_channel_count
    low, high = lower_frequency_limit, upper_frequency_limit
    if power.shape[2] < 2 or not 0 <= low < high <= rate / 2:
        raise InvalidArgumentError(
            f"need two bins or more, and a band within 0 to {rate / 2} Hz, not {low} to {high}"
        )
    if not 1 <= dct_coefficient_count <= channels:
        raise InvalidArgumentError(f"dct_coefficient_count must be from 1 to {channels}")
    bank = _filter_bank(power.shape[2], rate, low, high, channels)
    energies = np.maximum(np.sqrt(power, dtype=np.float64) @ bank, _LEAST_ENERGY)
    angles = np.outer(np.arange(channels) + 0.5, np.arange(dct_coefficient_count)) * np.pi
    return (np.log(energies) @ np.cos(angles / channels) * (2 / channels) ** 0.5).astype(np.float32)
