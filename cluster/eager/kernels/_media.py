"""PNG and WAV files, as summaries hold them."""

import struct
import zlib

import numpy as np

from cluster.core.dtypes import Array

_COLOR_TYPES = {1: 0, 3: 2, 4: 6}  # PNG's, by the number of channels


def png(pixels: Array) -> bytes:
    """From uint8 of shape (height, width, channels)."""
    height, width, channels = pixels.shape
    header = struct.pack(">2I5B", width, height, 8, _COLOR_TYPES[channels], 0, 0, 0)
    lines = np.pad(pixels.reshape(height, -1), [(0, 0), (1, 0)])  # each starts with "no filter"
    chunks = b"IHDR" + header, b"IDAT" + zlib.compress(lines.tobytes()), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def wav(samples: Array, rate: int) -> bytes:
    """16-bit PCM, from floats of shape (frames, channels) between -1 and 1."""
    scaled, frame = samples.astype(np.float64) * 32768, 2 * samples.shape[1]
    data = np.trunc(scaled + np.copysign(0.5, scaled)).clip(-32768, 32767).astype("<i2").tobytes()
    form = struct.pack("<I2H2I2H", 16, 1, samples.shape[1], rate, rate * frame, frame, 16)
    body = b"WAVEfmt " + form + b"data" + struct.pack("<I", len(data)) + data
    return b"RIFF" + struct.pack("<I", len(body)) + body
