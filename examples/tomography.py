"""Reconstructs an image from noisy X-ray projections, and saves a picture.

python examples/tomography.py [tomography.png]

From left to right, the picture shows the true image, its projections, the image after two damped
sweeps, and the same with x >= 0.
"""

import struct
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from scipy import sparse

from allsum.linalg import kaczmarz

SIZE, VIEWS, NOISE = 128, 180, 0.01

# Shepp and Logan's head, in Toft's higher contrast: density, half axes, centre, degrees turned.
ELLIPSES = [
    (1.0, 0.69, 0.92, 0, 0, 0),
    (-0.8, 0.6624, 0.874, 0, -0.0184, 0),
    (-0.2, 0.11, 0.31, 0.22, 0, -18),
    (-0.2, 0.16, 0.41, -0.22, 0, 18),
    (0.1, 0.21, 0.25, 0, 0.35, 0),
    (0.1, 0.046, 0.046, 0, 0.1, 0),
    (0.1, 0.046, 0.046, 0, -0.1, 0),
    (0.1, 0.046, 0.023, -0.08, -0.605, 0),
    (0.1, 0.023, 0.023, 0, -0.606, 0),
    (0.1, 0.023, 0.046, 0.06, -0.605, 0),
]


def phantom(size):
    """Return the head as a square image."""
    centres = (np.arange(size) + 0.5) * 2 / size - 1
    points = centres[None, :] - 1j * centres[:, None]
    image = np.zeros((size, size))
    for density, width, height, x, y, degrees in ELLIPSES:
        turned = (points - complex(x, y)) * np.exp(-1j * np.radians(degrees))
        image += density * (np.hypot(turned.real / width, turned.imag / height) <= 1)
    return image


def projector(size, views):
    """Return the length of each ray within each pixel. A view has `size` parallel rays."""
    centres = np.arange(size) - (size - 1) / 2
    x, y = (grid.ravel() for grid in np.meshgrid(centres, -centres))
    pixels = np.tile(np.arange(size**2, dtype=np.int32), 2)
    blocks = []
    for angle in np.arange(views) * np.pi / views:
        narrow, wide = sorted(np.abs([np.cos(angle), np.sin(angle)]))
        # A pixel's shadow on the detector is a trapezoid, which at most two rays meet.
        shadows = np.tile(x * np.cos(angle) + y * np.sin(angle) + (size - 1) / 2, 2)
        rays = np.floor(shadows).astype(np.int32)
        rays[size**2 :] += 1
        inside = (wide + narrow) / 2 - np.abs(rays - shadows)
        lengths = np.clip(inside / max(narrow, 1e-9), 0, 1) / wide
        hit = (lengths > 1e-4) & (rays >= 0) & (rays < size)
        blocks.append(sparse.csr_array((lengths[hit], (rays[hit], pixels[hit])), (size, size**2)))
    return sparse.vstack(blocks, format="csr")


def save_png(path, image):
    """Save shades from 0 (black) to 1 (white)."""

    def chunk(kind, data):
        check = struct.pack(">I", zlib.crc32(kind + data))
        return struct.pack(">I", len(data)) + kind + data + check

    shades = np.round(255 * image.clip(0, 1)).astype(np.uint8)
    header = struct.pack(">IIBBBBB", shades.shape[1], shades.shape[0], 8, 0, 0, 0, 0)
    lines = zlib.compress(np.pad(shades, ((0, 0), (1, 0))).tobytes())
    body = chunk(b"IHDR", header) + chunk(b"IDAT", lines) + chunk(b"IEND", b"")
    Path(path).write_bytes(b"\x89PNG\r\n\x1a\n" + body)


def main():
    truth, a = phantom(SIZE), projector(SIZE, VIEWS)
    clean = a @ truth.ravel()
    noise = np.random.default_rng(0).standard_normal(clean.size)
    b = clean + NOISE * np.linalg.norm(clean) / np.linalg.norm(noise) * noise
    print(f"{a.shape[0]} rays through {a.shape[1]} pixels, with {NOISE:.0%} noise")

    views = b.reshape(VIEWS, SIZE)[np.arange(SIZE) * VIEWS // SIZE]
    panels = [2 * truth, views / views.max()]
    for label, bounds in (("two sweeps", None), ("two sweeps, x >= 0", (0, None))):
        # Solving to the end would fit the noise as well. Stopping early smooths it.
        start = time.perf_counter()
        result = kaczmarz(a, b, method="shuffle", maxiter=2, relaxation=0.5, bounds=bounds, seed=0)
        seconds = time.perf_counter() - start
        image = result.x.reshape(SIZE, SIZE)
        error = np.linalg.norm(image - truth) / np.linalg.norm(truth)
        print(f"{label}: image error {error:.1%} in {seconds * 1e3:.0f} ms")
        panels.append(2 * image)

    path = sys.argv[1] if len(sys.argv) > 1 else "tomography.png"
    strip = np.hstack([np.pad(panel, 2, constant_values=1) for panel in panels])
    save_png(path, np.kron(strip, np.ones((2, 2))))
    print(f"saved {path}")


if __name__ == "__main__":
    main()
