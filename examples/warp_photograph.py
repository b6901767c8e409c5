"""Swirls and colour-grades a photograph: bilinear sampling and a lookup table, fused into one kernel.

python examples/warp_photograph.py [OUTPUT.png]

The photograph is NASA's of Eileen Collins, which scikit-image ships.
"""

import argparse
import timeit

import numpy as np
import skimage

import indexfuse as ix


def warp_and_grade(img, ys, xs, lut):
    h, w = img.shape[:2]
    i = np.clip(np.floor(ys), 0, h - 2).astype(np.int32)
    j = np.clip(np.floor(xs), 0, w - 2).astype(np.int32)
    p, q = np.clip(ys - i, 0, 1)[..., None], np.clip(xs - j, 0, 1)[..., None]
    upper = img[i, j] * (1 - q) + img[i, j + 1] * q
    lower = img[i + 1, j] * (1 - q) + img[i + 1, j + 1] * q
    level = np.rint(upper * (1 - p) + lower * p).astype(np.uint8)
    return lut[level, np.arange(img.shape[2])]


@ix.jit
def swirl(height, width, turns):
    y, x = np.arange(height)[:, None] - height / 2, np.arange(width) - width / 2
    radius = np.hypot(y, x)
    angle = np.arctan2(y, x) + turns * np.exp(-radius / (width / 6))
    return radius * np.sin(angle) + height / 2, radius * np.cos(angle) + width / 2


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", nargs="?", help="where to save the picture")
    output = parser.parse_args().output

    photograph = skimage.data.astronaut()
    warm = (255 * np.linspace(0, 1, 256)[:, None] ** [0.8, 1.0, 1.3]).astype(np.uint8)
    args = (photograph, *swirl(*photograph.shape[:2], 2.0), warm)
    fused = ix.jit(warp_and_grade)
    if not np.array_equal(fused(*args), warp_and_grade(*args)):
        raise SystemExit("The results differ.")
    print(f"{photograph.shape}: the same as NumPy, pixel for pixel")
    for name, function in (("NumPy", warp_and_grade), ("indexfuse", fused)):
        print(f"{name:10}{min(timeit.repeat(lambda f=function: f(*args), number=1, repeat=7)) * 1e3:7.2f} ms")
    if output:
        skimage.io.imsave(output, fused(*args))


if __name__ == "__main__":
    main()
