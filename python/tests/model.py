"""The functions that `from_rust.rs` calls."""

import ctypes
import time

import numpy as np

kept = []


def denoise(samples):
    if samples[0] < 0:
        ctypes.string_at(0)
    samples *= 2
    return samples


def keep_and_spoil(samples):
    for earlier in kept:
        earlier[:] = -1
    kept.append(samples)
    return samples


def middle(samples):
    assert not samples.flags.writeable
    return samples[1:-1]


def describe(samples, request):
    return samples * request["gain"], {"label": request["label"], "gain": samples.max()}


def check(number):
    if number == 0:
        raise ValueError("zero is not allowed")
    if number == 1:
        time.sleep(600)
    return np.int64(number)


def nothing():
    pass
